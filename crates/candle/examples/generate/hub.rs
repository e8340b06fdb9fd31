//! Finds a model's folder, on disk or on Hugging Face.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sparsefuse::formats::OutputFile;

/// `model` itself if it is a folder, or else the folder that the model of that name is downloaded to.
pub fn folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let folder = env::home_dir().context("no home folder")?.join(".cache/sparsefuse").join(model);
    let get = |file: &str| {
        let path = folder.join(file);
        if !path.exists() {
            download(model, file, &path).with_context(|| {
                format!("{model} is not a folder, and downloading {file} failed")
            })?;
        }
        anyhow::Ok(path)
    };
    get("config.json")?;
    get("tokenizer.json")?;
    if let Err(unsharded) = get("model.safetensors") {
        let index = get("model.safetensors.index.json").map_err(|_| unsharded)?;
        let index: Value = serde_json::from_slice(&fs::read(index)?)?;
        let homes = index["weight_map"].as_object().context("the index has no weight_map")?;
        for shard in BTreeSet::from_iter(homes.values().filter_map(Value::as_str)) {
            get(shard)?;
        }
    }
    Ok(folder)
}

fn download(model: &str, file: &str, path: &Path) -> Result<()> {
    let is_plain = |part| matches!(part, Component::Normal(_));
    let is_name = |name| Path::new(name).components().all(is_plain);
    ensure!(is_name(model) && is_name(file), "expected a name such as owner/model");
    let mut request = ureq::get(&format!("https://huggingface.co/{model}/resolve/main/{file}"));
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    let mut contents = request.call()?.into_reader();
    eprintln!("downloading {}", path.display());
    fs::create_dir_all(path.with_file_name(""))?;
    let mut output = OutputFile::create(path)?;
    io::copy(&mut contents, &mut output)?;
    Ok(output.commit()?)
}
