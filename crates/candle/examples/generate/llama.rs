//! A Llama-style decoder with a KV cache, whose projections all run on sparsefuse.

use std::f32::consts::TAU;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope_thd;
use candle_nn::{Embedding, RmsNorm};
use candle_transformers::models::llama::{Config, Llama3RopeType};
use sparsefuse_candle::{Activation, Checkpoint, Gated, Linear, Weights, load_tensor};

/// What is done to a block's weights as they load.
#[derive(Clone, Copy)]
pub enum Treatment<'a> {
    None,
    /// Pruning by magnitude.
    Magnitude,
    /// Pruning by magnitude times the norm of each input over these passages.
    Scaled(&'a [&'a [u32]]),
    /// Rounding to a quantised format and back, which has its quality but not its speed.
    Rounded(GgmlDType),
}

/// A model on disk, and where it should go.
pub struct Source<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a Config,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Source<'_> {
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        load_tensor(self.checkpoint, name, self.dtype, self.device)
    }

    fn weights(&self, name: &str) -> Result<Weights> {
        Weights::load(self.checkpoint, name, self.dtype, self.device)
    }

    fn norm(&self, name: &str) -> Result<RmsNorm> {
        Ok(RmsNorm::new(self.tensor(&format!("{name}.weight"))?, self.config.rms_norm_eps))
    }
}

/// What a block's projections read.
#[derive(Clone, Copy)]
enum Input {
    Attention,
    Attended,
    FeedForward,
    Hidden,
}

struct Block {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    feed_forward_norm: RmsNorm,
    gate_and_up: Gated,
    down: Linear,
}

impl Block {
    /// `weights` makes each projection from its name and its input.
    fn load(
        source: &Source<'_>,
        index: usize,
        weights: impl Fn(&str, Input) -> Result<Weights>,
    ) -> Result<Self> {
        let block = format!("model.layers.{index}");
        let linear =
            |name, input| weights(&format!("{block}.{name}.weight"), input).map(Linear::new);
        Ok(Self {
            attention_norm: source.norm(&format!("{block}.input_layernorm"))?,
            query: linear("self_attn.q_proj", Input::Attention)?,
            key: linear("self_attn.k_proj", Input::Attention)?,
            value: linear("self_attn.v_proj", Input::Attention)?,
            output: linear("self_attn.o_proj", Input::Attended)?,
            feed_forward_norm: source.norm(&format!("{block}.post_attention_layernorm"))?,
            gate_and_up: Gated::new(
                linear("mlp.gate_proj", Input::FeedForward)?.with_activation(Activation::Silu),
                linear("mlp.up_proj", Input::FeedForward)?,
            )?,
            down: linear("mlp.down_proj", Input::Hidden)?,
        })
    }

    /// Takes `[tokens, hidden]`. Also returns each [`Input`], in their order.
    fn forward(
        &self,
        x: &Tensor,
        at: &Positions,
        cache: &mut KvCache,
    ) -> Result<(Tensor, [Tensor; 4])> {
        let normed = self.attention_norm.forward(x)?;
        let [q, k, v] = [&self.query, &self.key, &self.value].map(|layer| layer.forward(&normed));
        let attended = at.attend(&q?, &k?, &v?, cache)?;
        let x = self.output.forward_add(&attended, x)?;
        let renormed = self.feed_forward_norm.forward(&x)?;
        let hidden = self.gate_and_up.forward(&renormed)?;
        Ok((self.down.forward_add(&hidden, &x)?, [normed, attended, renormed, hidden]))
    }

    /// Prunes by what this block sees of the `passages`, and then passes them through it, so that
    /// the next block is calibrated on what it will really get.
    fn calibrate(
        source: &Source<'_>,
        index: usize,
        passages: &mut [(Tensor, Positions)],
    ) -> Result<Self> {
        let run = |block: &Self, x: &Tensor, at: &Positions| {
            block.forward(x, at, &mut KvCache::new(1, x.dim(0)?))
        };
        let whole = Self::load(source, index, |name, _| source.weights(name))?;
        let mut squares: [Vec<Tensor>; 4] = Default::default();
        for (x, at) in &*passages {
            for (sums, input) in squares.iter_mut().zip(run(&whole, x, at)?.1) {
                sums.push(input.to_dtype(DType::F32)?.sqr()?.sum(0)?);
            }
        }
        let pruned = Self::load(source, index, |name, input| {
            let norms = Tensor::stack(&squares[input as usize], 0)?.sum(0)?.sqrt()?;
            Weights::prune_scaled(&source.tensor(name)?, &norms)
        })?;
        for (x, at) in passages {
            *x = run(&pruned, x, at)?.0;
        }
        Ok(pruned)
    }
}

/// The rotary angles and the causal mask of the tokens in one call.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Option<Tensor>,
}

impl Positions {
    fn new(frequencies: &[f32], past: usize, tokens: usize, device: &Device) -> Result<Self> {
        let positions = past..past + tokens;
        let angles =
            positions.clone().flat_map(|at| frequencies.iter().map(move |f| at as f32 * f));
        let angles = Tensor::from_iter(angles, device)?.reshape((tokens, ()))?;
        let hide = |at| (0..past + tokens).map(move |seen| if seen > at { f32::MIN } else { 0.0 });
        let mask = (tokens > 1)
            .then(|| Tensor::from_iter(positions.flat_map(hide), device)?.reshape((tokens, ())));
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, mask: mask.transpose()? })
    }

    /// Grouped-query attention, in f32.
    fn attend(&self, q: &Tensor, k: &Tensor, v: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let (tokens, width, dtype) = (q.dim(0)?, 2 * self.cos.dim(1)?, q.dtype());
        let split = |x: &Tensor| x.to_dtype(DType::F32)?.reshape((1, tokens, (), width));
        let rotate = |x| rope_thd(&split(x)?, &self.cos, &self.sin);
        let by_head = |x: Tensor| x.squeeze(0)?.transpose(0, 1)?.contiguous();
        let (k, v) = cache.append(&by_head(rotate(k)?)?, &by_head(split(v)?)?)?;
        let (groups, seen, _) = k.dims3()?;
        // The heads that share keys become rows of one product, so the cache is never repeated.
        let q = (by_head(rotate(q)?)?.reshape((groups, (), width))? / (width as f64).sqrt())?;
        let mut scores = q.matmul(&k.t()?)?.reshape(((), tokens, seen))?;
        if let Some(mask) = &self.mask {
            scores = scores.broadcast_add(mask)?;
        }
        let mixed = softmax_last_dim(&scores)?.reshape((groups, (), seen))?.matmul(&v)?;
        mixed.reshape(((), tokens, width))?.transpose(0, 1)?.reshape((tokens, ()))?.to_dtype(dtype)
    }
}

fn rotary_frequencies(config: &Config) -> Vec<f32> {
    let width = config.hidden_size / config.num_attention_heads;
    let scaling = config.rope_scaling.as_ref();
    let scaling = scaling.filter(|scaling| matches!(scaling.rope_type, Llama3RopeType::Llama3));
    let frequency = |pair| {
        let plain = config.rope_theta.powf(2.0 * pair as f32 / width as f32).recip();
        // Llama 3 slows the waves that turn only a few times in its first context.
        scaling.map_or(plain, |scaling| {
            let turns = scaling.original_max_position_embeddings as f32 * plain / TAU;
            let (low, high) = (scaling.low_freq_factor, scaling.high_freq_factor);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            plain * (kept + (1.0 - kept) / scaling.factor)
        })
    };
    (0..width / 2).map(frequency).collect()
}

pub struct Llama {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
    frequencies: Vec<f32>,
}

impl Llama {
    /// The embedding and the output head are never pruned.
    pub fn load(source: &Source<'_>, treatment: Treatment<'_>) -> Result<Self> {
        const EMBEDDING: &str = "model.embed_tokens.weight";
        let config = source.config;
        let head = if config.tie_word_embeddings { EMBEDDING } else { "lm_head.weight" };
        let mut model = Self {
            embedding: Embedding::new(source.tensor(EMBEDDING)?, config.hidden_size),
            blocks: Vec::new(),
            norm: source.norm("model.norm")?,
            head: Linear::new(source.weights(head)?),
            frequencies: rotary_frequencies(config),
        };
        let mut passages = match treatment {
            Treatment::Scaled(text) => text.iter().map(|tokens| model.embed(tokens, 0)).collect(),
            _ => Ok(Vec::new()),
        }?;
        for index in 0..config.num_hidden_layers {
            model.blocks.push(match treatment {
                Treatment::None => Block::load(source, index, |name, _| source.weights(name)),
                Treatment::Magnitude => {
                    Block::load(source, index, |name, _| Weights::prune(&source.tensor(name)?))
                }
                Treatment::Rounded(format) => Block::load(source, index, |name, _| {
                    let quantised = QTensor::quantize(&source.tensor(name)?, format)?;
                    Weights::dense(&quantised.dequantize(source.device)?.to_dtype(source.dtype)?)
                }),
                Treatment::Scaled(_) => Block::calibrate(source, index, &mut passages),
            }?);
        }
        Ok(model)
    }

    /// An empty cache, with room for `tokens` before it must grow.
    pub fn cache(&self, tokens: usize) -> Vec<KvCache> {
        vec![KvCache::new(1, tokens); self.blocks.len()]
    }

    fn embed(&self, tokens: &[u32], past: usize) -> Result<(Tensor, Positions)> {
        let device = self.head.weights().device();
        let positions = Positions::new(&self.frequencies, past, tokens.len(), device)?;
        Ok((self.embedding.forward(&Tensor::new(tokens, device)?)?, positions))
    }

    /// Appends `tokens` to the cache, and gives the f32 logits that follow each of the `last` few.
    pub fn forward(&self, tokens: &[u32], last: usize, cache: &mut [KvCache]) -> Result<Tensor> {
        let past = cache.first().map_or(0, KvCache::current_seq_len);
        let (mut x, positions) = self.embed(tokens, past)?;
        for (block, cache) in self.blocks.iter().zip(cache) {
            x = block.forward(&x, &positions, cache)?.0;
        }
        let x = self.norm.forward(&x.narrow(0, tokens.len() - last, last)?)?;
        self.head.forward(&x)?.to_dtype(DType::F32)
    }

    /// The perplexity of passages of at least two tokens, each read from an empty cache.
    pub fn perplexity(&self, passages: &[&[u32]]) -> Result<f64> {
        let (mut surprise, mut count) = (0.0, 0);
        for passage in passages {
            let len = passage.len() - 1;
            let logits = self.forward(&passage[..len], len, &mut self.cache(len))?;
            let next = Tensor::new(&passage[1..], logits.device())?.unsqueeze(1)?;
            let chances = softmax_last_dim(&logits)?.gather(&next, D::Minus1)?;
            surprise -= f64::from(chances.log()?.sum_all()?.to_scalar::<f32>()?);
            count += len;
        }
        Ok((surprise / count as f64).exp())
    }
}
