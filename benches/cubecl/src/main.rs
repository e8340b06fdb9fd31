//! Times `x[M, K] · W[N, K]ᵀ` with CubeCL on Vulkan, under each strategy that its autotuner tries.
//!
//! Each argument is one product, as `f16:M:N:K` or `f32:M:N:K`. A last `:INDEX` picks one strategy.
//! They take seconds each to compile, so run several processes at once: they take turns to time.

use std::error::Error;
use std::fs::File;
use std::time::Instant;

use cubecl::device::WgpuDeviceKind;
use cubecl::prelude::*;
use cubecl::std::tensor::TensorHandle;
use cubecl::{client::Client, future::block_on};
use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::multi_level::Strategy;
use cubek_matmul::multi_level::routines::batch::ordered_double_buffering::OrderedSelectionArgs;
use cubek_matmul::multi_level::routines::batch::simple::SimpleArgs;
use cubek_matmul::{launch::launch_ref, routine::BlueprintStrategy::Inferred};
use cubek_std::InputBinding;
use half::f16;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The weights rotate through this many bytes, so that no cache holds them.
const ROTATION_BYTES: usize = 200 << 20;
const SAMPLES: usize = 5;

fn strategies(tokens: usize) -> Vec<Strategy> {
    let ordered = |rows| OrderedSelectionArgs {
        partition_k: Some(2),
        row_count: Some(rows),
        rows_per_plane: Some(2),
        ..Default::default()
    };
    let mut all = vec![
        Strategy::SimpleCyclicCmma(Default::default()),
        Strategy::SimpleCyclicCmma(Inferred(SimpleArgs { multi_rows: true, ..Default::default() })),
        Strategy::DoubleCyclicCmma(Default::default()),
        Strategy::SpecializedCyclicCmma(Default::default()),
        Strategy::OrderedDoubleCmma(Inferred(ordered(4))),
        Strategy::OrderedDoubleCmma(Inferred(ordered(8))),
        Strategy::SimpleUnit(Default::default()),
        Strategy::DoubleUnit(Default::default()),
    ];
    if tokens <= 16 {
        all.push(Strategy::SimpleVecMat(Default::default()));
        all.push(Strategy::DoubleVecMat(Default::default()));
        all.push(Strategy::Gemm(Default::default()));
    }
    all
}

/// Values in (-1, 1) that f16 holds exactly.
fn random(len: usize, seed: u64) -> Vec<f32> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1));
    let states = std::iter::successors(Some(seed), next).skip(2).take(len);
    states.map(|state| (state >> 53) as f32 / 1024.0 - 1.0).collect()
}

fn compare(client: &Client, half: bool, [m, n, k]: [usize; 3], only: Option<usize>) -> Result<()> {
    let dtype = if half { f16::elem_type_native() } else { f32::elem_type_native() };
    let encode = |values: &[f32]| -> Vec<u8> {
        match half {
            true => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            false => bytemuck::cast_slice(values).to_vec(),
        }
    };
    let upload = |bytes: &[u8], shape: [usize; 2], strides: [usize; 2]| {
        TensorHandle::new(client.create_from_slice(bytes), shape, strides, dtype)
    };
    let (x_host, w_host) = (random(m * k, 1), random(n * k, 2));
    let (x, w_bytes) = (upload(&encode(&x_host), [m, k], [k, 1]), encode(&w_host));
    let copies = ROTATION_BYTES.div_ceil(w_bytes.len()).min(64);
    let weights: Vec<_> = (0..copies).map(|_| upload(&w_bytes, [k, n], [1, k])).collect();
    let expected: f32 = x_host[..k].iter().zip(&w_host).map(|(x, w)| x * w).sum();
    let globals = MatmulGlobalElems { lhs: dtype, rhs: dtype, out: dtype };

    for strategy in
        strategies(m).into_iter().skip(only.unwrap_or(0)).take(only.map_or(usize::MAX, |_| 1))
    {
        let strategy = strategy.into();
        let out = upload(&vec![0; m * n * dtype.size()], [m, n], [n, 1]);
        let time = |calls: usize| -> Result<f64> {
            let start = Instant::now();
            for w in weights.iter().cycle().take(calls) {
                let [x, w] = [&x, w].map(|it| InputBinding::Normal(it.clone().binding(), dtype));
                let mut elements = MatmulElems::from_globals(&globals);
                launch_ref(&strategy, client, x, w, out.clone().binding(), &mut elements)
                    .map_err(|error| format!("{error:?}"))?;
            }
            block_on(client.sync()).map_err(|error| format!("{error:?}"))?;
            Ok(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
        };
        if time(1).is_err() {
            continue;
        }
        let turn = File::open(std::env::current_exe()?)?;
        turn.lock()?;
        let estimate = time(2)?;
        let calls = ((20e3 / estimate) as usize).clamp(2, 400);
        let mut samples = (0..SAMPLES).map(|_| time(calls)).collect::<Result<Vec<_>>>()?;
        samples.sort_by(f64::total_cmp);
        let Ok(bytes) = client.read_one(out.handle.clone()) else { continue };
        let first = match half {
            true => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            false => bytemuck::pod_read_unaligned(&bytes[..4]),
        };
        let verdict = if (first - expected).abs() < 0.1 { "" } else { "  WRONG" };
        println!("{dtype} {m}x{n}x{k} {:10.1} us  {strategy}{verdict}", samples[SAMPLES / 2]);
    }
    Ok(())
}

fn main() -> Result<()> {
    let client = cubecl::Device::vulkan(WgpuDeviceKind::default())?.client();
    for product in std::env::args().skip(1) {
        let [dtype @ ("f16" | "f32"), m, n, k, ref only @ ..] =
            product.split(':').collect::<Vec<_>>()[..]
        else {
            return Err(format!("found {product}, expected f16:M:N:K or f32:M:N:K").into());
        };
        compare(
            &client,
            dtype == "f16",
            [m.parse()?, n.parse()?, k.parse()?],
            only.first().map(|index| index.parse()).transpose()?,
        )?;
    }
    Ok(())
}
