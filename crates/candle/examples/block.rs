//! Times the seven projections of a Llama-8B block, with their gate and residuals, on random
//! weights: candle's dense, Q8_0 and Q4_K layers beside sparsefuse's dense and 2:4 ones.

use std::time::{Duration, Instant};

use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use clap::Parser;
use sparsefuse_candle::{Activation, Gated, Linear, Weights};

const HIDDEN: usize = 4096;

/// The query, key, value, output, gate, up and down projections, `[out, in]`.
const SHAPES: [[usize; 2]; 7] = [
    [HIDDEN, HIDDEN],
    [1024, HIDDEN],
    [1024, HIDDEN],
    [HIDDEN, HIDDEN],
    [14336, HIDDEN],
    [14336, HIDDEN],
    [HIDDEN, 14336],
];

/// A layer repeats this many random rows, since quantising all of them would take minutes.
const DISTINCT_ROWS: usize = 64;

#[derive(Parser)]
#[command(about = "Time the projections of a Llama-8B block")]
struct Args {
    #[arg(long, value_delimiter = ',', default_value = "1,16,256")]
    tokens: Vec<usize>,

    /// How long to time each case
    #[arg(long, default_value_t = 300)]
    milliseconds: u64,

    /// Stay on the CPU in a build with CUDA
    #[arg(long)]
    cpu: bool,
}

#[derive(Clone, Copy, Debug)]
enum Layers {
    Candle,
    Quantised(GgmlDType),
    Dense,
    Pruned,
}

/// Attention itself is left out: the output projection reads the queries.
type Block = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

fn candle_block(layers: Vec<QMatMul>) -> Block {
    Box::new(move |x| {
        let [q, k, v, o, gate, up, down] = std::array::from_fn(|index| &layers[index]);
        let (queries, _, _) = (q.forward(x)?, k.forward(x)?, v.forward(x)?);
        let x = (o.forward(&queries)? + x)?;
        down.forward(&(gate.forward(&x)?.silu()? * up.forward(&x)?)?)? + x
    })
}

fn fused_block(weights: &[Weights]) -> Result<Block> {
    let [q, k, v, o, gate, up, down] = std::array::from_fn(|at| Linear::new(weights[at].clone()));
    let gated = Gated::new(gate.with_activation(Activation::Silu), up)?;
    Ok(Box::new(move |x| {
        let (queries, _, _) = (q.forward(x)?, k.forward(x)?, v.forward(x)?);
        let x = o.forward_add(&queries, x)?;
        down.forward_add(&gated.forward(&x)?, &x)
    }))
}

/// The block, and the bytes of its weights.
fn build(layers: Layers, rows: &[Tensor], dtype: DType, device: &Device) -> Result<(Block, usize)> {
    let each = || rows.iter().zip(SHAPES);
    let dense = each().map(|(rows, [n, _])| {
        rows.to_dtype(dtype)?.to_device(device)?.repeat((n / DISTINCT_ROWS, 1))
    });
    let fused = |pack: fn(&Tensor) -> Result<Weights>| {
        let weights = dense.clone().map(|weights| pack(&weights?)).collect::<Result<Vec<_>>>()?;
        Ok((fused_block(&weights)?, weights.iter().map(Weights::size_in_bytes).sum()))
    };
    match layers {
        Layers::Dense => fused(Weights::dense),
        Layers::Pruned => fused(Weights::prune),
        Layers::Candle => {
            let count: usize = SHAPES.iter().map(|[n, k]| n * k).sum();
            let layers = dense.map(|weights| weights.map(QMatMul::Tensor));
            Ok((candle_block(layers.collect::<Result<_>>()?), count * dtype.size_in_bytes()))
        }
        Layers::Quantised(format) => {
            let mut bytes = 0;
            let layers = each().map(|(rows, [n, k])| {
                let data = QTensor::quantize(rows, format)?.data()?.repeat(n / DISTINCT_ROWS);
                bytes += data.len();
                QMatMul::from_qtensor(qtensor_from_ggml(format, &data, vec![n, k], device)?)
            });
            Ok((candle_block(layers.collect::<Result<_>>()?), bytes))
        }
    }
}

/// The median wall time of a call, in microseconds, after a warm-up.
fn time(block: &Block, x: &Tensor, budget: Duration) -> Result<f64> {
    // A GPU is kept busy by queueing several calls before each wait.
    let calls = if x.device().is_cuda() { 16 } else { 1 };
    let sample = || {
        let start = Instant::now();
        (0..calls).try_for_each(|_| block(x).map(drop))?;
        x.device().synchronize().map(|()| start.elapsed())
    };
    sample()?;
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3 || start.elapsed() < budget {
        samples.push(sample()?);
    }
    samples.sort();
    Ok(samples[samples.len() / 2].as_secs_f64() * 1e6 / f64::from(calls))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    // From outside a thread pool, each small operation on the CPU would wait for a thread to wake.
    device.with_context(|| run(&args, device.clone()))
}

fn run(args: &Args, device: Device) -> Result<()> {
    let normal = |rows, k, deviation: f32| Tensor::randn(0.0, deviation, (rows, k), &Device::Cpu);
    let rows = SHAPES.iter().map(|&[_, k]| normal(DISTINCT_ROWS, k, (k as f32).powf(-0.5)));
    let rows = rows.collect::<Result<Vec<_>>>()?;
    let probe = normal(4, HIDDEN, 1.0)?;
    let inputs = args.tokens.iter().map(|&tokens| normal(tokens, HIDDEN, 1.0));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;

    // On the CPU candle has no bf16 product, and its quantised layers are fastest on f32.
    let native = device.bf16_default_to_f32();
    let mut cases = vec![(Layers::Candle, native)];
    cases.extend(device.is_cpu().then_some((Layers::Candle, DType::F16)));
    cases.extend([Layers::Dense, Layers::Pruned].map(|layers| (layers, native)));
    if device.is_cpu() {
        cases.extend([Layers::Dense, Layers::Pruned].map(|layers| (layers, DType::BF16)));
    }
    cases.extend([GgmlDType::Q8_0, GgmlDType::Q4K].map(|to| (Layers::Quantised(to), native)));

    let headings: String =
        args.tokens.iter().map(|n| format!("{:>14}", format!("{n} tokens"))).collect();
    println!("{:24}{:>6}{:>8}{headings}", "layers", "MB", "error");
    let mut first = None;
    for (layers, dtype) in cases {
        let (block, bytes) = build(layers, &rows, dtype, &device)?;
        let place = |x: &Tensor| x.to_dtype(dtype)?.to_device(&device);
        let found = block(&place(&probe)?)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        let expected = &*first.get_or_insert_with(|| found.clone());
        let error = ((found - expected)?.norm()? / expected.norm()?)?.to_scalar::<f32>()?;
        print!(
            "{:24}{:>6}{:>7.1}%",
            format!("{layers:?} {dtype:?}"),
            bytes / 1_000_000,
            100.0 * error
        );
        for x in &inputs {
            let x = place(x)?;
            print!("{:>11.0} µs", time(&block, &x, Duration::from_millis(args.milliseconds))?);
        }
        println!();
    }
    Ok(())
}
