//! Tells from names and shapes which tensors are linear layers, and which axis is their input.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use glob::Pattern;
use sparsefuse::DType;
use sparsefuse::formats::safetensors::TensorSpec;

/// Embedding tables whose names do not say so.
const EMBEDDINGS: [&str; 4] = ["wte", "wpe", "shared", "relative_attention_bias"];

/// Modules that hold an output head, beside those named `*head`.
const HEADS: [&str; 12] = [
    "cls",
    "classifier",
    "pre_classifier",
    "class_labels_classifier",
    "bbox_predictor",
    "score",
    "qa_outputs",
    "vocab_transform",
    "vocab_projector",
    "output_layer",
    "output_projection",
    "lm_loss",
];

/// Names that are an output head at the top of a model, and a plain layer further in.
const TOP_LEVEL_HEADS: [&str; 2] = ["output", "proj_out"];

/// GPT-2 stores the layers of these names `[in, out]`. Other models use them for `[out, in]`.
const GPT2_LAYERS: [&str; 4] = ["c_attn", "c_fc", "c_proj", "q_attn"];

/// The order of a stored weight matrix's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    OutIn,
    InOut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub dtype: DType,
    pub order: Order,
    /// `[out, in]`, whatever the stored order.
    pub features: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Prune(Layer),
    /// A matrix that is copied, and why.
    Spare(&'static str),
    /// Not a matrix.
    Other,
}

/// A two-dimensional tensor, named `<module>.<parameter>`.
struct Matrix<'a> {
    name: &'a str,
    module: &'a str,
    parameter: &'a str,
    shape: [usize; 2],
    dtype: Option<DType>,
}

impl<'a> Matrix<'a> {
    fn new(tensor: &'a TensorSpec) -> Option<Self> {
        let (name, shape) = (tensor.name.as_str(), tensor.shape[..].try_into().ok()?);
        let (module, parameter) = name.rsplit_once('.').unwrap_or(("", name));
        Some(Self { name, module, parameter, shape, dtype: tensor.dtype() })
    }

    /// The names of the enclosing modules, innermost first, without list indices.
    fn modules(&self) -> impl Iterator<Item = &str> {
        self.module.rsplit('.').filter(|part| part.parse::<u32>().is_err())
    }

    fn layer_name(&self) -> &str {
        self.modules().next().unwrap_or_default()
    }

    fn matches(&self, pattern: &Pattern) -> bool {
        pattern.matches(self.name) || self.parameter == "weight" && pattern.matches(self.module)
    }

    /// Why this is not a linear layer to prune unasked.
    fn reason_to_spare(&self, has_convolutions: bool) -> Option<&'static str> {
        let layer = self.layer_name().to_lowercase();
        let has_word = |starts: &[&str]| {
            layer.split('_').any(|word| starts.iter().any(|start| word.starts_with(start)))
        };
        let is_embedding = (has_word(&["emb"]) || layer.contains("embed"))
            && !has_word(&["proj", "mapping", "linear"]);
        let is_head = self.modules().any(|part| part.ends_with("head") || HEADS.contains(&part))
            || TOP_LEVEL_HEADS.contains(&self.module)
            || has_convolutions && self.module == "fc";
        if !self.parameter.ends_with("weight") {
            Some("not a layer's weight")
        } else if is_embedding || EMBEDDINGS.contains(&layer.as_str()) {
            Some("embedding")
        } else {
            is_head.then_some("output head")
        }
    }

    fn has_gpt2_name(&self) -> bool {
        GPT2_LAYERS.iter().any(|name| self.layer_name().starts_with(name))
    }

    /// The order as this layer itself shows it: by its bias, or else by whether it must widen.
    fn evident_order(&self, shapes: &HashMap<&str, &[usize]>) -> Option<Order> {
        let [rows, columns] = self.shape;
        if rows == columns {
            return None;
        }
        let bias = self.name.strip_suffix("weight").map(|stem| format!("{stem}bias"));
        let layer = self.layer_name();
        let outputs = match bias.and_then(|bias| shapes.get(bias.as_str()).copied()) {
            Some(&[len]) if len == rows || len == columns => len,
            _ if layer.starts_with("c_attn") || layer.starts_with("c_fc") => rows.max(columns),
            _ if self.module.ends_with("mlp.c_proj") => rows.min(columns),
            _ => return None,
        };
        Some(if outputs == rows { Order::OutIn } else { Order::InOut })
    }
}

/// The role of each tensor. It is an error if there is nothing to prune, or an axis is in doubt.
///
/// Layers that arrive `packed` are pruned whatever their names, and their order is known.
pub fn roles(
    tensors: &[TensorSpec],
    include: &[Pattern],
    packed: &HashMap<&str, Order>,
) -> Result<Vec<Role>> {
    let matrices: Vec<_> = tensors.iter().map(Matrix::new).collect();
    for pattern in include {
        let mut prunable = matrices.iter().flatten().filter(|matrix| matrix.dtype.is_some());
        let is_used = prunable.any(|matrix| matrix.matches(pattern));
        ensure!(is_used, "--include '{pattern}' matches no f16, bf16, f32 or f64 matrix");
    }
    let shapes = tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape)).collect();
    let has_convolutions = tensors.iter().any(|tensor| tensor.shape.len() == 4);

    // The orders that are evident among layers without and with GPT-2's names.
    let mut seen = [Vec::new(), Vec::new()];
    for matrix in matrices.iter().flatten() {
        let orders = &mut seen[usize::from(matrix.has_gpt2_name())];
        orders.extend(matrix.evident_order(&shapes).filter(|order| !orders.contains(order)));
    }

    let role = |matrix: &Option<Matrix<'_>>| {
        let Some(matrix) = matrix else { return Ok(Role::Other) };
        let Some(dtype) = matrix.dtype else { return Ok(Role::Spare("not f16, bf16, f32 or f64")) };
        let reason = matrix.reason_to_spare(has_convolutions);
        let known = packed.get(matrix.name).copied();
        if let Some(reason) = reason
            && known.is_none()
            && !include.iter().any(|pattern| matrix.matches(pattern))
        {
            return Ok(Role::Spare(reason));
        }
        let is_gpt2 = matrix.has_gpt2_name();
        let evident = known.or_else(|| matrix.evident_order(&shapes));
        let order = match (evident, &seen[usize::from(is_gpt2)][..]) {
            (Some(order), _) => order,
            // Flax and Keras call their `[in, out]` weights kernels.
            _ if matrix.parameter == "kernel" => Order::InOut,
            (None, [] | [Order::OutIn]) if !is_gpt2 => Order::OutIn,
            (None, _) if reason.is_some() => Order::OutIn,
            (None, &[order]) if is_gpt2 => order,
            _ => bail!(
                "cannot tell whether `{}` is stored [out, in] or [in, out]: \
                 neither its bias nor the layers like it settle that",
                matrix.name
            ),
        };
        let [rows, columns] = matrix.shape;
        let features = if order == Order::OutIn { [rows, columns] } else { [columns, rows] };
        Ok(Role::Prune(Layer { dtype, order, features }))
    };
    let roles = matrices.iter().map(role).collect::<Result<Vec<_>>>()?;
    let has_layer = roles.iter().any(|role| matches!(role, Role::Prune(_)));
    ensure!(has_layer, "found no linear layer to prune; --include names other matrices");
    Ok(roles)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which the first tensor is pruned, if it is.
    fn first(tensors: &[(&str, &[usize])], include: &[&str]) -> Result<Option<Order>> {
        let linear = ("mlp.up_proj.weight", &[16, 4][..]);
        let spec = |(name, shape): &(&str, &[usize])| TensorSpec::new(*name, DType::F32, shape);
        let tensors: Vec<_> = tensors.iter().chain([&linear]).map(spec).collect();
        let include: Vec<_> = include.iter().map(|glob| Pattern::new(glob).unwrap()).collect();
        Ok(match roles(&tensors, &include, &HashMap::new())?[0] {
            Role::Prune(layer) => Some(layer.order),
            _ => None,
        })
    }

    #[test]
    fn embeddings_and_heads_are_spared_unless_included() {
        for name in [
            "embeddings.word_embeddings.weight",
            "model.embed_tokens.weight",
            "transformer.wte.weight",
            "shared.weight",
            "block.0.SelfAttention.relative_attention_bias.weight",
            "lm_head.weight",
            "lm_head.dense.weight",
            "cls.predictions.decoder.weight",
            "classifier.1.weight",
            "output.weight",
            "attn.relative_position_bias_table",
        ] {
            assert_eq!(first(&[(name, &[8, 4])], &[]).unwrap(), None, "{name}");
            assert_eq!(first(&[(name, &[8, 4])], &[name]).unwrap(), Some(Order::OutIn), "{name}");
        }
        assert!(first(&[], &["missing.*"]).is_err());
    }

    #[test]
    fn layers_with_similar_names_are_pruned() {
        for name in [
            "layer.0.output.dense.weight",
            "mlp.shared_expert.up_proj.weight",
            "encoder.embedding_hidden_mapping_in.weight",
            "time_emb_proj.weight",
            "multi_head_attention.in_proj_weight",
            "fc.weight",
            "0.weight",
        ] {
            assert_eq!(first(&[(name, &[8, 4])], &[]).unwrap(), Some(Order::OutIn), "{name}");
        }
    }

    #[test]
    fn square_gpt2_layers_follow_their_siblings_or_are_refused() {
        let square = ("h.0.attn.c_proj.weight", &[4, 4][..]);
        let conv1d = ("h.0.attn.c_attn.weight", &[4, 12][..]);
        let linear = ("h.0.mlp.c_fc.weight", &[16, 4][..]);
        assert_eq!(first(&[square, conv1d], &[]).unwrap(), Some(Order::InOut));
        assert_eq!(first(&[square, linear], &[]).unwrap(), Some(Order::OutIn));
        assert!(first(&[square], &[]).is_err() && first(&[square, conv1d, linear], &[]).is_err());
    }

    #[test]
    fn a_bias_shows_the_order_under_any_name() {
        let (weight, bias) = (("fc1.weight", &[4, 12][..]), ("fc1.bias", &[12][..]));
        let up_bias = ("mlp.up_proj.bias", &[16][..]);
        assert_eq!(first(&[weight, bias, up_bias], &[]).unwrap(), Some(Order::InOut));
        assert!(first(&[("fc2.weight", &[4, 4]), weight, bias, up_bias], &[]).is_err());
    }
}
