//! The feed-forward blocks of a real model, from the files that `prune` writes.
//!
//! `SPARSEFUSE_MINILM` names the weights of sentence-transformers/all-MiniLM-L6-v2, or a file with
//! some of its layers.

use sparsefuse::formats::safetensors::Reader;
use sparsefuse::prelude::*;
use sparsefuse::reference::{Product, decompress24, prune24};
use sparsefuse_cli::timing::NormalMatrix;

use crate::{Folder, device_name};

const TOKENS: usize = 19;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Original,
    PrunedDense,
    PrunedPacked,
}

struct Files {
    original: Reader,
    dense: Reader,
    packed: Reader,
}

fn widen<T: Element>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_f64()).collect()
}

impl Files {
    /// Runs one linear layer on the device and checks every element of its result.
    fn linear<T: Element, D: Backend>(
        &self,
        source: Source,
        layer: &str,
        x: &Tensor<T, D>,
        activation: Activation,
        residual: Option<&Tensor<T, D>>,
    ) -> anyhow::Result<Tensor<T, D>> {
        let (device, name) = (x.device(), format!("{layer}.weight"));
        let shape: [usize; 2] = self.original.tensor(&name)?.shape[..].try_into()?;
        let mut weights = self.original.read_rounded::<T>(&name)?;
        let bias = self.original.read_rounded::<T>(&format!("{layer}.bias"))?;

        let (dense, sparse);
        let stored = if source == Source::PrunedPacked {
            sparse = device.import24(&self.packed.read_sparse24::<T>(&name)?)?;
            sparse.t()
        } else {
            let file = if source == Source::Original { &self.original } else { &self.dense };
            dense = device.upload(&file.read_rounded::<T>(&name)?, shape)?;
            dense.t().into()
        };
        let device_bias = device.upload(&bias, [shape[0]])?;
        let product = device.matmul(x, stored).bias(&device_bias).activation(activation);
        let y = match residual {
            Some(residual) => product.residual(residual).run()?,
            None => product.run()?,
        };

        if source != Source::Original {
            weights = decompress24(&prune24(&weights, shape)?);
        }
        let (x, weights, bias) = (widen(&x.to_vec()?), widen(&weights), widen(&bias));
        let residual = residual.map(Tensor::to_vec).transpose()?.map(|values| widen(&values));
        let reference = Product {
            bias: Some(&bias),
            activation,
            residual: residual.as_deref(),
            ..Product::new(T::DTYPE, [TOKENS, shape[0], shape[1]], &x, &weights)
        };
        for (index, (expected, actual)) in reference.elements().iter().zip(y.to_vec()?).enumerate()
        {
            assert!(
                expected.accepts(actual),
                "{layer}, {source:?}, {index}: {actual}, not {expected:?}"
            );
        }
        Ok(y)
    }
}

fn check_model<T: Element>(device: &impl Backend, folder: &Folder) -> anyhow::Result<()> {
    folder.run(&format!("prune model -o dense --dtype {}", T::DTYPE));
    folder.run(&format!("prune model -o packed --packed --dtype {}", T::DTYPE));
    let open = |name| Reader::open(folder.path(name));
    let files = Files { original: open("model")?, dense: open("dense")?, packed: open("packed")? };
    let mut blocks = 0;
    for tensor in files.original.tensors() {
        let Some(block) = tensor.name.strip_suffix(".intermediate.dense.weight") else { continue };
        let (up, down) = (format!("{block}.intermediate.dense"), format!("{block}.output.dense"));
        let x = NormalMatrix::<T>::new([TOKENS, tensor.shape[1]], 1.0, blocks).upload(device)?;
        for source in [Source::Original, Source::PrunedDense, Source::PrunedPacked] {
            let hidden = files.linear(source, &up, &x, Activation::Gelu, None)?;
            files.linear(source, &down, &hidden, Activation::None, Some(&x))?;
        }
        blocks += 1;
    }
    assert!(blocks > 0, "the model has no feed-forward block");
    eprintln!("{blocks} blocks match the reference in {} on {}", T::DTYPE, device.name());
    Ok(())
}

#[test]
fn minilm_blocks_match_the_reference_dense_and_pruned() -> anyhow::Result<()> {
    let Some(model) = std::env::var_os("SPARSEFUSE_MINILM") else {
        eprintln!("skipped: SPARSEFUSE_MINILM does not name the model");
        return Ok(());
    };
    let (device, folder) = (AnyDevice::open(device_name().parse()?)?, Folder::new());
    std::fs::copy(model, folder.path("model"))?;
    check_model::<f32>(&device, &folder)?;
    check_model::<f16>(&device, &folder)?;
    check_model::<bf16>(&device, &folder)
}
