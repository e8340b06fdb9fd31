//! What becomes of each tensor of a checkpoint.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use sparsefuse::DType;
use sparsefuse::formats::safetensors::{
    Checkpoint, Entry, Metadata, SPARSE24_VERSION_KEY, TensorSpec,
};

use super::Args;
use super::layers::{self, Order, Role};

/// The metadata key of the packed layers, as a JSON list, whose source was stored `[in, out]`.
const TRANSPOSED_KEY: &str = "sparsefuse.sparse24.transposed";

pub struct Step<'a> {
    pub source: &'a Entry,
    /// The tensor as a dense checkpoint stores it.
    pub dense: TensorSpec,
    pub role: Role,
    /// The tensors that stand for it in the output.
    outputs: Vec<TensorSpec>,
}

impl Step<'_> {
    pub fn is_transposed(&self) -> bool {
        matches!(self.role, Role::Prune(layer) if layer.order == Order::InOut)
    }
}

pub fn steps<'a>(
    args: &Args,
    input: &'a Checkpoint,
    dtype: Option<DType>,
) -> Result<Vec<Step<'a>>> {
    let mut transposed = HashSet::new();
    for list in input.shards().iter().filter_map(|shard| shard.metadata().get(TRANSPOSED_KEY)) {
        transposed.extend(serde_json::from_str::<Vec<String>>(list).context(TRANSPOSED_KEY)?);
    }
    let (mut dense, mut packed) = (Vec::new(), HashMap::new());
    for Entry { spec, is_packed, .. } in input.entries() {
        let mut stored = spec.clone();
        if *is_packed && transposed.contains(&spec.name) {
            stored.shape.reverse();
            packed.insert(spec.name.as_str(), Order::InOut);
        } else if *is_packed {
            packed.insert(spec.name.as_str(), Order::OutIn);
        }
        dense.push(stored);
    }
    let roles = layers::roles(&dense, &args.include, &packed)?;

    let step = |((source, dense), mut role): ((_, TensorSpec), _)| {
        let outputs = match &mut role {
            Role::Prune(layer) => {
                layer.dtype = dtype.unwrap_or(layer.dtype);
                if args.packed {
                    TensorSpec::sparse24(&dense.name, layer.dtype, layer.features).into()
                } else {
                    vec![TensorSpec::new(&dense.name, layer.dtype, &dense.shape)]
                }
            }
            Role::Spare(_) | Role::Other => vec![dense.clone()],
        };
        Step { source, dense, role, outputs }
    };
    let mut steps: Vec<_> = input.entries().iter().zip(dense).zip(roles).map(step).collect();
    if !args.packed {
        // The writer's own order, so that the output goes out front to back, as a pipe needs.
        steps.sort_by_key(|step| Reverse(step.outputs[0].stored_type.bitsize()));
    }
    Ok(steps)
}

/// The tensors and the metadata of each shard of the output.
pub fn shards(
    args: &Args,
    input: &Checkpoint,
    steps: &[Step<'_>],
) -> Vec<(Vec<TensorSpec>, Metadata)> {
    let transposed = steps.iter().filter(|step| args.packed && step.is_transposed());
    let transposed: Vec<_> = transposed.map(|step| step.dense.name.as_str()).collect();
    let mut shards = Vec::new();
    for shard in input.shards() {
        let mut metadata = shard.metadata().clone();
        metadata.retain(|key, _| key != TRANSPOSED_KEY && key != SPARSE24_VERSION_KEY);
        if !transposed.is_empty() {
            metadata.insert(TRANSPOSED_KEY.into(), serde_json::json!(transposed).to_string());
        }
        shards.push((Vec::new(), metadata));
    }
    for step in steps {
        shards[step.source.shard].0.extend_from_slice(&step.outputs);
    }
    shards
}
