//! Criterion benchmarks of the three products, on each device that this build has and finds.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use sparsefuse::prelude::*;
use sparsefuse_benches::Result;
use sparsefuse_benches::matrices::{Source, converted};
use sparsefuse_cli::timing::NormalMatrix;

const SHAPES: [[usize; 3]; 4] =
    [[1, 4096, 4096], [16, 4096, 4096], [512, 3072, 768], [1023, 1025, 1027]];

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    all::<f32>(&mut criterion, DeviceKind::Cpu)?;
    all::<bf16>(&mut criterion, DeviceKind::Cuda)?;
    all::<f16>(&mut criterion, DeviceKind::Wgpu)?;
    criterion.final_summary();
    Ok(())
}

fn all<T: Element>(criterion: &mut Criterion, kind: DeviceKind) -> Result<()> {
    let name = &kind.to_string();
    match AnyDevice::open(kind) {
        Ok(device) => {
            matmul::<T, _>(criterion, name, &device)?;
            spgemm(criterion, name, &device)?;
        }
        Err(error) => eprintln!("skipping {name}: {error}"),
    }
    Ok(())
}

fn matmul<T: Element, D: Backend>(criterion: &mut Criterion, name: &str, device: &D) -> Result<()> {
    let mut group = criterion.benchmark_group(format!("{name}/matmul/{}", T::DTYPE));
    for [m, n, k] in SHAPES {
        let normal = |shape, seed| NormalMatrix::<T>::new(shape, 1.0, seed).upload(device);
        let (x, dense, residual) = (normal([m, k], 1)?, normal([n, k], 2)?, normal([m, n], 3)?);
        let bias = device.upload(&NormalMatrix::<T>::new([1, n], 1.0, 4).to_vec()?, [n])?;
        let (pruned, mut out) = (device.prune24(&dense).run()?, device.zeros::<T>([m, n])?);
        group.throughput(Throughput::Elements((2 * m * n * k) as u64));
        for (form, weights) in [("dense", Weights::from(dense.t())), ("sparse24", pruned.t())] {
            let product = device
                .matmul(&x, weights)
                .bias(&bias)
                .activation(Activation::Gelu)
                .residual(&residual);
            group.bench_function(format!("{form}/{m}x{n}x{k}"), |bencher| {
                bencher.iter_custom(|calls| {
                    let mut run = || (0..calls).try_for_each(|_| product.run_into(&mut out));
                    device.time(1, &mut run).expect("the product runs")[0]
                });
            });
        }
    }
    group.finish();
    Ok(())
}

fn spgemm<D: Backend>(criterion: &mut Criterion, name: &str, device: &D) -> Result<()> {
    let mut group = criterion.benchmark_group(format!("{name}/spgemm/f32"));
    for (family, source) in [
        ("stencil27-32", Source::Stencil { side: 32, axes: 3, diagonals: true }),
        ("uniform-128K-8", Source::Uniform { rows: 1 << 17, per_row: 8 }),
        ("rmat-13-8", Source::Rmat { scale: 13, per_row: 8 }),
    ] {
        let a = device.upload_csr(&converted::<_, f32>(source.matrix()?)?)?;
        group.bench_function(family, |bencher| {
            bencher.iter(|| device.spgemm(&a, &a).run().expect("the product runs"));
        });
    }
    group.finish();
    Ok(())
}
