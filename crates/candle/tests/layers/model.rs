//! The example's model with small random weights, against candle-transformers' Llama.

use std::collections::HashMap;

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{self as theirs, Config, LlamaConfig};
use sparsefuse_candle::{Checkpoint, Weights};

use crate::llama::{Llama, Source, Treatment};
use crate::{on_every_device, random, values};

on_every_device!(logits_match_candles_own, calibration_saves_the_inputs_that_matter);

const TOKENS: [u32; 9] = [3, 41, 7, 7, 19, 0, 33, 12, 49];

type Tensors = HashMap<String, Tensor>;

fn config() -> Config {
    let json = r#"{
        "hidden_size": 64, "intermediate_size": 96, "vocab_size": 50, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 32,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    }"#;
    serde_json::from_str::<LlamaConfig>(json).unwrap().into_config(false)
}

fn random_tensors() -> Result<Tensors> {
    let mut shapes = vec![
        ("model.embed_tokens".to_owned(), &[50, 64][..]),
        ("model.norm".to_owned(), &[64]),
        ("lm_head".to_owned(), &[50, 64]),
    ];
    for block in 0..2 {
        let parts: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[64]),
            ("self_attn.q_proj", &[64, 64]),
            ("self_attn.k_proj", &[32, 64]),
            ("self_attn.v_proj", &[32, 64]),
            ("self_attn.o_proj", &[64, 64]),
            ("post_attention_layernorm", &[64]),
            ("mlp.gate_proj", &[96, 64]),
            ("mlp.up_proj", &[96, 64]),
            ("mlp.down_proj", &[64, 96]),
        ];
        shapes.extend(parts.map(|(part, shape)| (format!("model.layers.{block}.{part}"), shape)));
    }
    let draw = |(seed, (name, shape)): (u64, (String, _))| {
        Ok((name + ".weight", random(seed, shape, DType::F32, &Device::Cpu)?))
    };
    (0..).zip(shapes).map(draw).collect()
}

fn load(
    tensors: &Tensors,
    treatment: Treatment<'_>,
    dtype: DType,
    device: &Device,
) -> Result<Llama> {
    let folder = tempfile::tempdir()?;
    candle_core::safetensors::save(tensors, folder.path().join("model.safetensors"))?;
    let (checkpoint, config) = (&Checkpoint::open(&folder).unwrap(), &config());
    Llama::load(&Source { checkpoint, config, dtype, device }, treatment)
}

/// The largest difference, as a share of the largest expected value.
fn difference(actual: &Tensor, expected: &Tensor) -> Result<f64> {
    let (actual, expected) = (values(actual)?, values(expected)?);
    assert!(actual.len() == expected.len() && actual.iter().all(|value| value.is_finite()));
    let errors = actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).abs());
    Ok(errors.fold(0.0, f64::max) / expected.iter().fold(0.0, |most, value| value.abs().max(most)))
}

fn logits_match_candles_own(device: &Device) -> Result<()> {
    let (whole, config) = (random_tensors()?, config());
    let mut pruned = whole.clone();
    for (_, tensor) in pruned.iter_mut().filter(|(name, _)| name.contains("_proj")) {
        *tensor = Weights::prune(tensor)?.decompress()?;
    }
    // Ours load the first tensors, and must act as candle does on the second.
    for (ours, treatment, theirs, dtype, tolerance) in [
        (&whole, Treatment::None, &whole, DType::F32, 1e-5),
        (&whole, Treatment::Magnitude, &pruned, DType::F32, 1e-5),
        (&whole, Treatment::Rounded(GgmlDType::F16), &whole, DType::F32, 1e-2),
        (&whole, Treatment::None, &whole, DType::F16, 1e-2),
        (&pruned, Treatment::None, &pruned, DType::F16, 1e-2),
    ] {
        let ours = load(ours, treatment, dtype, device)?;
        let variables = VarBuilder::from_tensors(theirs.clone(), DType::F32, &Device::Cpu);
        let theirs = theirs::Llama::load(variables, &config)?;
        let mut their_cache = theirs::Cache::new(true, DType::F32, &config, &Device::Cpu)?;
        // Too small, so that it must grow.
        let mut cache = ours.cache(4);
        for step in [0..5, 5..6, 6..8, 8..9] {
            let new = &TOKENS[step.clone()];
            let batch = Tensor::new(new, &Device::Cpu)?.unsqueeze(0)?;
            let expected = theirs.forward(&batch, step.start, &mut their_cache)?;
            let error = difference(&ours.forward(new, 1, &mut cache)?, &expected)?;
            assert!(error < tolerance, "{dtype:?}, tokens {step:?}: off by {error}");
        }
    }
    Ok(())
}

/// If every other input of a layer is always zero, the right 2:4 pattern loses nothing.
fn calibration_saves_the_inputs_that_matter(device: &Device) -> Result<()> {
    let mut tensors = random_tensors()?;
    for (name, tensor) in &mut tensors {
        let parity = match name.rsplit('.').nth(1) {
            Some("input_layernorm" | "up_proj") => 0,
            Some("post_attention_layernorm" | "v_proj") => 1,
            _ => continue,
        };
        let rows = tensor.dim(0)?;
        let kept =
            Tensor::from_iter((0..rows).map(|row| f32::from(row % 2 == parity)), &Device::Cpu)?;
        *tensor = tensor.broadcast_mul(&kept.reshape(&[rows, 1][..tensor.rank()])?)?;
    }
    let perplexity =
        |treatment| load(&tensors, treatment, DType::F32, device)?.perplexity(&[&TOKENS]);
    let whole = perplexity(Treatment::None)?;
    let scaled = perplexity(Treatment::Scaled(&[&[1, 2, 3], &[4, 5]]))?;
    let magnitude = perplexity(Treatment::Magnitude)?;
    assert!((scaled / whole - 1.0).abs() < 1e-5, "{scaled}, expected {whole}");
    assert!((magnitude / whole - 1.0).abs() > 1e-3, "{magnitude} is too close to {whole}");
    Ok(())
}
