//! What a checkpoint's `config.json` and tensor names say of how its weights are compressed.

use serde_json::{Map, Value, json};

use super::TensorSpec;
use crate::{FileError, Result};

/// Where transformers keeps the description, and where early compressed-tensors did.
const KEYS: [&str; 2] = ["quantization_config", "compression_config"];
const METHOD: &str = "compressed-tensors";
const PACKED: &str = "sparse-24-bitmask";

/// Parameters that only other layouts have.
const FOREIGN_PARAMETERS: [(&str, &str); 9] = [
    ("scale_packed", "quantised weights (marlin-24)"),
    ("B_24", "quantised weights (gptq_marlin_24)"),
    ("weight_packed", "quantised weights (pack-quantized)"),
    ("weight_scale", "quantised weights (int-quantized or float-quantized)"),
    ("weight_scale_inv", "quantised weights (fp8)"),
    ("qweight", "quantised weights (gptq or awq)"),
    ("absmax", "quantised weights (bitsandbytes)"),
    ("SCB", "quantised weights (bitsandbytes)"),
    ("row_offsets", "unstructured sparse weights (sparse-bitmask)"),
];

pub(super) fn refuse(found: impl std::fmt::Display) -> FileError {
    FileError::Format(format!("found {found}, expected dense or {PACKED} weights, not quantised"))
}

/// Refuses the layouts that a tensor's name gives away.
pub(super) fn check_names<'a>(tensors: impl Iterator<Item = &'a TensorSpec>) -> Result<()> {
    let foreign = |spec: &'a TensorSpec| {
        let parameter = spec.name.rsplit_once('.')?.1;
        Some((FOREIGN_PARAMETERS.iter().position(|(name, _)| *name == parameter)?, &spec.name))
    };
    // Layouts share parameters, and the first in the table is the most telling.
    match tensors.filter_map(foreign).min() {
        Some((index, name)) => Err(refuse(format!("{} in `{name}`", FOREIGN_PARAMETERS[index].1))),
        None => Ok(()),
    }
}

/// The text of a `config.json`. It is parsed only where it must be, since Python may write
/// `Infinity` there, which is not JSON.
#[derive(Debug)]
pub(super) struct Config(pub String);

impl Config {
    fn parse(&self) -> Result<Map<String, Value>> {
        serde_json::from_str(&self.0).map_err(|error| FileError::Format(error.to_string()))
    }

    fn describes_compression(&self) -> bool {
        KEYS.iter().any(|key| self.0.contains(key))
    }

    /// Refuses every compression but 2:4.
    pub fn check(&self) -> Result<()> {
        if !self.describes_compression() {
            return Ok(());
        }
        let config = self.parse()?;
        for section in KEYS.iter().filter_map(|key| config.get(*key)) {
            let other = |name: &Value, known: &[&str]| {
                name.as_str().filter(|name| !known.contains(name)).map(str::to_owned)
            };
            let has_schemes = section["config_groups"].as_object().is_some_and(|g| !g.is_empty());
            let quantiser = other(&section["quant_method"], &[METHOD])
                .or_else(|| other(&section["format"], &["dense", PACKED]))
                .or_else(|| has_schemes.then(|| "config_groups".into()));
            if let Some(name) = quantiser {
                return Err(refuse(format!("quantised weights ({name})")));
            }
            if let Some(name) = other(&section["sparsity_config"]["format"], &["dense", PACKED]) {
                return Err(refuse(format!("another sparse layout ({name})")));
            }
        }
        Ok(())
    }

    /// The same configuration for a checkpoint that packs just these layers.
    pub fn with_packed(&self, layers: &[&str]) -> Result<String> {
        if layers.is_empty() && !self.describes_compression() {
            return Ok(self.0.clone());
        }
        let mut config = self.parse()?;
        config.retain(|key, _| !KEYS.contains(&key.as_str()));
        if !layers.is_empty() {
            let sparsity = json!({
                "format": PACKED,
                "sparsity_structure": "2:4",
                "targets": layers,
                "ignore": [],
            });
            let section = json!({ "quant_method": METHOD, "sparsity_config": sparsity });
            config.insert(KEYS[0].into(), section);
        }
        Ok(format!("{:#}\n", Value::Object(config)))
    }
}
