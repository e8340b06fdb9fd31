//! Finds a model's folder, on disk or on Hugging Face.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hf_hub::api::sync::ApiBuilder;
use serde_json::Value;

/// `model` itself if it is a folder, or else the cached download of the model of that name.
pub fn folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let repository = ApiBuilder::from_env().build()?.model(model.into());
    let get = |file: &str| repository.get(file).with_context(|| format!("{model}: {file}"));
    let config = get("config.json")?;
    get("tokenizer.json")?;
    if let Err(unsharded) = get("model.safetensors") {
        let index = get("model.safetensors.index.json").map_err(|_| unsharded)?;
        let index: Value = serde_json::from_slice(&fs::read(index)?)?;
        let homes = index["weight_map"].as_object().context("the index has no weight_map")?;
        for shard in BTreeSet::from_iter(homes.values().filter_map(Value::as_str)) {
            get(shard)?;
        }
    }
    Ok(config.with_file_name(""))
}
