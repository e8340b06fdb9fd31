//! Generates text from a Llama-style model, on candle's own layers and on sparsefuse's, dense and
//! pruned to 2:4, and reports the speed and the perplexity of each.

mod hub;
mod llama;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{self as theirs, Config, LlamaConfig, LlamaEosToks};
use clap::{Parser, ValueEnum};
use sparsefuse_candle::Checkpoint;
use tokenizers::Tokenizer;

use crate::llama::{Llama, Source, Treatment};

/// Tokens in a passage of the calibration or evaluation text.
const PASSAGE: usize = 512;

#[derive(Parser)]
#[command(about = "Generate text from a Llama-style model, dense and pruned to 2:4")]
struct Args {
    /// A folder, or the name of a model on Hugging Face
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,

    #[arg(long, default_value = "The most surprising thing about the ocean is")]
    prompt: String,

    /// The most tokens to generate
    #[arg(long, default_value_t = 64)]
    tokens: usize,

    /// The layers to run on [default: candle, stored, magnitude, and with --calibration scaled]
    #[arg(long, value_delimiter = ',')]
    layers: Vec<Layers>,

    /// A text whose activations guide `scaled`
    #[arg(long, value_name = "FILE", required_if_eq("layers", "scaled"))]
    calibration: Option<PathBuf>,

    /// Another text, to measure perplexity on
    #[arg(long, value_name = "FILE")]
    evaluation: Option<PathBuf>,

    /// The most passages of 512 tokens to take from each text
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    passages: u16,

    /// f16, bf16 or f32 [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long)]
    dtype: Option<DType>,

    /// Stay on the CPU in a build with CUDA
    #[arg(long)]
    cpu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Layers {
    /// candle-transformers' Llama
    Candle,
    /// sparsefuse, on the checkpoint's weights as they are
    Stored,
    /// sparsefuse, pruned by magnitude
    Magnitude,
    /// sparsefuse, pruned by magnitude times the norm of each input
    Scaled,
    /// Dense, on weights rounded to Q8_0, to compare perplexity
    Q8,
    /// The same with Q4_0
    Q4,
}

/// The logits that follow these new tokens.
type Step<'a> = &'a mut dyn FnMut(&[u32]) -> candle_core::Result<Tensor>;

/// Takes the likeliest token each time. Gives the tokens, and their rate after the prompt.
fn generate(
    step: Step<'_>,
    prompt: &[u32],
    limit: usize,
    config: &Config,
) -> Result<(Vec<u32>, f64)> {
    let is_end = |token| match &config.eos_token_id {
        Some(LlamaEosToks::Single(end)) => *end == token,
        Some(LlamaEosToks::Multiple(ends)) => ends.contains(&token),
        None => false,
    };
    let mut likeliest = |new: &[u32]| step(new)?.flatten_all()?.argmax(0)?.to_scalar::<u32>();
    let mut tokens = vec![likeliest(prompt)?];
    let start = Instant::now();
    while let Some(&last) = tokens.last().filter(|&&last| tokens.len() < limit && !is_end(last)) {
        tokens.push(likeliest(&[last])?);
    }
    let rate = (tokens.len() - 1) as f64 / start.elapsed().as_secs_f64();
    Ok((tokens, rate))
}

fn generate_on_candle(
    source: &Source<'_>,
    prompt: &[u32],
    limit: usize,
) -> Result<(Vec<u32>, f64)> {
    let &Source { checkpoint, config, dtype, device } = source;
    let names = checkpoint.entries().iter().map(|entry| &entry.spec.name);
    let tensors = names.map(|name| Ok((name.clone(), source.tensor(name)?)));
    let tensors = tensors.collect::<Result<HashMap<_, _>>>()?;
    let model = theirs::Llama::load(VarBuilder::from_tensors(tensors, dtype, device), config)?;
    let (mut cache, mut seen) = (theirs::Cache::new(true, dtype, config, device)?, 0);
    let mut step = |new: &[u32]| {
        seen += new.len();
        model.forward(&Tensor::new(new, device)?.unsqueeze(0)?, seen - new.len(), &mut cache)
    };
    generate(&mut step, prompt, limit, config)
}

fn read_config(folder: &Path, checkpoint: &Checkpoint) -> Result<Config> {
    let json: serde_json::Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    let kind = &json["model_type"];
    ensure!(kind == "llama", "found the model type {kind}, expected \"llama\"");
    let has_bias = checkpoint.entries().iter().any(|entry| entry.spec.name.ends_with(".bias"));
    ensure!(!has_bias, "found layers with a bias, expected none");
    Ok(serde_json::from_value::<LlamaConfig>(json)?.into_config(false))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    // From outside a thread pool, each small operation on the CPU would wait for a thread to wake.
    device.with_context(|| run(&args, device.clone()))
}

fn run(args: &Args, device: Device) -> Result<()> {
    let dtype = args.dtype.unwrap_or(device.bf16_default_to_f32());
    let folder = hub::folder(&args.model)?;
    let checkpoint = Checkpoint::open(&folder)?;
    let config = read_config(&folder, &checkpoint).context("config.json")?;
    let source = Source { checkpoint: &checkpoint, config: &config, dtype, device: &device };

    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"));
    let tokenizer = tokenizer.map_err(Error::msg).context("tokenizer.json")?;
    let encode = |text: &str| tokenizer.encode(text, true).map_err(Error::msg);
    let read = |path: &Option<PathBuf>| -> Result<Vec<u32>> {
        let Some(path) = path else { return Ok(Vec::new()) };
        let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
        let tokens = encode(&text)?.get_ids().to_vec();
        ensure!(tokens.len() > 1, "{}: the text is too short", path.display());
        Ok(tokens)
    };
    let texts = [read(&args.calibration)?, read(&args.evaluation)?];
    let [calibration, evaluation] = texts.each_ref().map(|tokens| {
        let passages = tokens.chunks(PASSAGE).filter(|passage| passage.len() > 1);
        passages.take(args.passages.into()).collect::<Vec<_>>()
    });
    let prompt = encode(&args.prompt)?.get_ids().to_vec();
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let limit = args.tokens.min(config.max_position_embeddings.saturating_sub(prompt.len()));

    let is_wanted = |layers: &&Layers| match layers {
        _ if !args.layers.is_empty() => args.layers.contains(layers),
        Layers::Scaled => args.calibration.is_some(),
        // candle has no bf16 product on the CPU.
        Layers::Candle => device.is_cuda() || dtype != DType::BF16,
        Layers::Stored | Layers::Magnitude => true,
        Layers::Q8 | Layers::Q4 => false,
    };
    for layers in Layers::value_variants().iter().filter(is_wanted) {
        let treatment = match layers {
            Layers::Candle => None,
            Layers::Stored => Some(Treatment::None),
            Layers::Magnitude => Some(Treatment::Magnitude),
            Layers::Scaled => Some(Treatment::Scaled(&calibration)),
            Layers::Q8 => Some(Treatment::Rounded(GgmlDType::Q8_0)),
            Layers::Q4 => Some(Treatment::Rounded(GgmlDType::Q4_0)),
        };
        let model = treatment.map(|treatment| Llama::load(&source, treatment)).transpose()?;
        let (tokens, rate) = match &model {
            Some(model) => {
                let mut cache = model.cache(prompt.len() + limit);
                generate(&mut |new| model.forward(new, 1, &mut cache), &prompt, limit, &config)?
            }
            None => generate_on_candle(&source, &prompt, limit)?,
        };
        print!("{layers:?}, {dtype:?}: {rate:.1} tokens/s");
        if let Some(model) = model.filter(|_| !evaluation.is_empty()) {
            print!(", perplexity {:.2}", model.perplexity(&evaluation)?);
        }
        let text =
            tokenizer.decode(&[prompt.clone(), tokens].concat(), true).map_err(Error::msg)?;
        println!("\n{text}\n");
    }
    Ok(())
}
