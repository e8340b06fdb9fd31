//! Each element of each layer, against sparsefuse's naive reference.

use candle_core::{DType, Device, Module, Result, Tensor};
use sparsefuse::formats::safetensors::{Metadata, TensorSpec, Writer};
use sparsefuse::reference::{Product, Ranking, decompress24, prune24, prune24_by};
use sparsefuse::{Element, with_element};
use sparsefuse_candle::{Activation, Checkpoint, Gated, Linear, Weights, load_tensor};

use crate::{on_every_device, random, values};

on_every_device!(
    layers_match_the_reference,
    operands_may_be_strided_and_batched,
    pruning_keeps_what_the_reference_keeps,
    checkpoints_load_as_they_are_stored,
    threads_share_a_layer,
    mistakes_are_errors
);

const DTYPES: [(DType, sparsefuse::DType); 4] = [
    (DType::F16, sparsefuse::DType::F16),
    (DType::BF16, sparsefuse::DType::BF16),
    (DType::F32, sparsefuse::DType::F32),
    (DType::F64, sparsefuse::DType::F64),
];

#[track_caller]
fn assert_matches(actual: &Tensor, product: Product<'_>) -> Result<()> {
    let (actual, expected) = (values(actual)?, product.elements());
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        let Product { dtype, extents, .. } = product;
        let is_right =
            with_element!(dtype, T => expected.accepts(<T as Element>::from_f64(actual)));
        assert!(is_right, "{dtype} {extents:?}, element {index}: {actual}, expected {expected:?}");
    }
    Ok(())
}

/// The weights, and the values that they must multiply by.
fn pack(dense: &Tensor, is_sparse: bool) -> Result<(Weights, Vec<f64>)> {
    if !is_sparse {
        return Ok((Weights::dense(dense)?, values(dense)?));
    }
    let pruned = prune24(&values(dense)?, dense.dims2()?.into()).unwrap();
    Ok((Weights::prune(dense)?, decompress24(&pruned)))
}

fn layers_match_the_reference(device: &Device) -> Result<()> {
    for (dtype, element) in DTYPES {
        for extents @ [m, n, k] in [[1, 96, 256], [7, 33, 70], [72, 64, 128], [0, 8, 8]] {
            let draw = |seed, shape: &[usize]| random(seed, shape, dtype, device);
            let (x, residual) = (draw(1, &[m, k])?, draw(2, &[m, n])?);
            let (bias, up_bias) = (draw(3, &[n])?, draw(4, &[n])?);
            let [a, r, b, b2] = [&x, &residual, &bias, &up_bias].map(|t| values(t).unwrap());
            for is_sparse in [false, true] {
                let (gate, w) = pack(&draw(5, &[n, k])?, is_sparse)?;
                let (up, w2) = pack(&draw(6, &[n, k])?, is_sparse)?;
                let plain = Product::new(element, extents, &a, &w);
                assert_matches(&Linear::new(gate.clone()).forward(&x)?, plain)?;

                let activation = Activation::Silu;
                let gate = Linear::new(gate).with_bias(bias.clone())?.with_activation(activation);
                let full = Product { bias: Some(&b), activation, residual: Some(&r), ..plain };
                assert_matches(&gate.forward_add(&x, &residual)?, full)?;

                let gated = Gated::new(gate, Linear::new(up).with_bias(up_bias.clone())?)?;
                let full = Product { gating: Some(&w2), gating_bias: Some(&b2), ..full };
                assert_matches(&gated.forward_add(&x, &residual)?, full)?;
                assert_matches(&gated.forward(&x)?, Product { residual: None, ..full })?;
            }
        }
    }
    Ok(())
}

fn operands_may_be_strided_and_batched(device: &Device) -> Result<()> {
    let draw = |seed, shape: &[usize]| random(seed, shape, DType::BF16, device);
    let x = draw(1, &[5, 3, 43])?.transpose(0, 1)?.narrow(2, 3, 40)?;
    let residual = draw(2, &[25])?.narrow(0, 1, 24)?;
    let (a, r) = (values(&x)?, values(&residual)?.repeat(15));
    for is_sparse in [false, true] {
        let (weights, w) = pack(&draw(3, &[40, 24])?.t()?, is_sparse)?;
        let y = Linear::new(weights).forward_add(&x, &residual)?;
        assert_eq!((y.dims(), y.device().same_device(device)), (&[3, 5, 24][..], true));
        let product = Product::new(sparsefuse::DType::BF16, [15, 24, 40], &a, &w);
        assert_matches(&y, Product { residual: Some(&r), ..product })?;
    }
    Ok(())
}

fn pruning_keeps_what_the_reference_keeps(device: &Device) -> Result<()> {
    let (dense, scales) =
        (random(1, &[19, 36], DType::F32, device)?, random(2, &[36], DType::F32, &Device::Cpu)?);
    let ranking = Ranking::ColumnScales(&scales.to_vec1()?);
    let expected = prune24_by(&dense.flatten_all()?.to_vec1::<f32>()?, [19, 36], ranking).unwrap();
    let pruned = Weights::prune_scaled(&dense, &scales)?.decompress()?;
    assert_eq!(pruned.flatten_all()?.to_vec1::<f32>()?, decompress24(&expected));
    assert_eq!(values(&Weights::compress(&pruned)?.decompress()?)?, values(&pruned)?);
    Ok(())
}

fn checkpoints_load_as_they_are_stored(device: &Device) -> Result<()> {
    let (shape, stored) = ([6, 16], sparsefuse::DType::F64);
    // Exact in bf16, so that loading in that type changes nothing.
    let whole = values(&random(1, &shape, DType::BF16, device)?)?;
    let packed = prune24(&whole, shape).unwrap();
    let zeros = decompress24(&packed);
    let folder = tempfile::tempdir()?;
    let mut specs = Vec::from(TensorSpec::sparse24("packed", stored, shape));
    specs.extend(["whole.weight", "zeros.weight"].map(|name| TensorSpec::new(name, stored, shape)));
    let path = folder.path().join("model.safetensors");
    let mut writer = Writer::create(path, specs, Metadata::new()).unwrap();
    writer.write_sparse24("packed", &packed).unwrap();
    writer.write("whole.weight", &whole).unwrap();
    writer.write("zeros.weight", &zeros).unwrap();
    writer.finish().unwrap();

    let checkpoint = Checkpoint::open(&folder).unwrap();
    let x = random(2, &[3, 16], DType::BF16, device)?;
    for (name, w) in [("whole.weight", &whole), ("zeros.weight", &zeros), ("packed.weight", &zeros)]
    {
        assert_eq!(&values(&load_tensor(&checkpoint, name, DType::BF16, device)?)?, w);
        let weights = Weights::load(&checkpoint, name, DType::BF16, device)?;
        assert_eq!(weights.size_in_bytes(), if w == &whole { 192 } else { 108 }, "{name}");
        let y = Linear::new(weights).forward(&x)?;
        assert_matches(&y, Product::new(sparsefuse::DType::BF16, [3, 6, 16], &values(&x)?, w))?;
    }
    Ok(())
}

/// On CUDA each thread has its own stream.
fn threads_share_a_layer(device: &Device) -> Result<()> {
    let (weights, w) = pack(&random(0, &[16, 2048], DType::F16, device)?, true)?;
    let layer = Linear::new(weights);
    device.synchronize()?;
    let repeat = |seed| {
        let x = random(seed, &[2, 2048], DType::F16, device)?;
        let results = (0..4).map(|_| layer.forward(&x)).collect::<Result<Vec<_>>>()?;
        let a = values(&x)?;
        let product = Product::new(sparsefuse::DType::F16, [2, 16, 2048], &a, &w);
        results.iter().try_for_each(|y| assert_matches(y, product))
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || repeat(seed)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn mistakes_are_errors(device: &Device) -> Result<()> {
    #[track_caller]
    fn assert_refuses<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let draw = |shape: &[usize]| random(1, shape, DType::F32, device);
    let (w, x) = (draw(&[4, 8])?, draw(&[2, 8])?);
    let (dense, sparse) = (Linear::new(Weights::dense(&w)?), Linear::new(Weights::prune(&w)?));
    assert_refuses(dense.forward(&random(1, &[2, 8], DType::F16, device)?), "x: found F16");
    assert_refuses(dense.forward(&draw(&[2, 7])?), "7");
    assert_refuses(dense.forward(&draw(&[])?), "found shape []");
    assert_refuses(dense.forward_add(&x, &draw(&[3, 4])?), "residual");
    assert_refuses(dense.clone().with_bias(draw(&[5])?), "expected [4]");
    assert_refuses(Gated::new(dense.clone(), sparse), "like the gate");
    let active = dense.clone().with_activation(Activation::Relu);
    assert_refuses(Gated::new(dense.clone(), active), "expected none");
    assert_refuses(Weights::compress(&w), "more than two non-zeros");
    assert_refuses(Weights::prune_scaled(&w, &draw(&[4])?), "column_scales");
    assert_refuses(Weights::dense(&Tensor::zeros((4, 8), DType::U8, device)?), "found U8");
    assert_refuses(dense.weights().decompress(), "expected 2:4");
    if device.is_cuda() {
        assert_refuses(dense.forward(&x.to_device(&Device::Cpu)?), "on Cpu");
    }
    Ok(())
}
