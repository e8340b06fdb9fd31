//! Runs the three products on the best device present, and checks them against the naive references.
//!
//! `cargo run --release --example tour [auto|cpu|cuda|wgpu]`

use std::error::Error;
use std::time::Duration;

use sparsefuse::prelude::*;
use sparsefuse::reference::{self, Product};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let dev = AnyDevice::open(std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?)?;
    println!("device: {}", dev.name());
    // Tensor cores want 16-bit operands.
    match dev.kind() {
        DeviceKind::Cuda => linear_layer::<bf16>(&dev)?,
        _ => linear_layer::<f32>(&dev)?,
    }
    laplacian_squared(&dev)
}

/// `gelu(x·wᵀ + bias) + residual` in one kernel, on dense weights and then on 2:4 ones.
fn linear_layer<T: Element>(dev: &impl Backend) -> Result<()> {
    let (tokens, n, k) = (16, 4096, 2048);
    let [x_host, w_host, b_host, r_host] = [tokens * k, n * k, n, tokens * n].map(noise::<T>);
    let x = dev.upload(&x_host, [tokens, k])?;
    let w = dev.upload(&w_host, [n, k])?;
    let (b, r) = (dev.upload(&b_host, [n])?, dev.upload(&r_host, [tokens, n])?);
    let mut y = dev.zeros([tokens, n])?;

    let w24 = dev.prune24(&w).run()?;
    let pruned_host = reference::decompress24(&reference::prune24(&w_host, [n, k])?);

    for (name, weights, weights_host) in
        [("dense", w.t().into(), &w_host), ("2:4", w24.t(), &pruned_host)]
    {
        let layer = dev.matmul(&x, weights).bias(&b).activation(Activation::Gelu).residual(&r);
        let time = median(dev.time(15, &mut || layer.run_into(&mut y))?);

        let [x, w, b, r] = [&x_host, weights_host, &b_host, &r_host].map(|values| widen(values));
        let expected = Product {
            bias: Some(&b),
            activation: Activation::Gelu,
            residual: Some(&r),
            ..Product::new(T::DTYPE, [tokens, n, k], &x, &w)
        };
        check(name, expected.elements().iter().zip(y.to_vec()?).all(|(want, y)| want.accepts(y)))?;
        let kernel = layer.explain(&mut y)?;
        println!(
            "{name:>6}: {tokens} × {n} × {k} in {}, {time:.1?} on {kernel}; checked",
            T::DTYPE
        );
    }
    Ok(())
}

/// The square of the five-point Laplacian on a grid.
fn laplacian_squared(dev: &impl Backend) -> Result<()> {
    let side = 300u32;
    let (mut offsets, mut columns, mut values) = (vec![0], Vec::new(), Vec::<f32>::new());
    for (y, x) in (0..side).flat_map(|y| (0..side).map(move |x| (y, x))) {
        for (dy, dx, value) in
            [(-1, 0, -1.0), (0, -1, -1.0), (0, 0, 4.0), (0, 1, -1.0), (1, 0, -1.0)]
        {
            let (y, x) = (y.wrapping_add_signed(dy), x.wrapping_add_signed(dx));
            if y < side && x < side {
                columns.push(y * side + x);
                values.push(value);
            }
        }
        offsets.push(columns.len() as u64);
    }
    let points = offsets.len() - 1;
    let a_host = CsrMatrix::new([points, points], offsets, columns, values)?;
    let a = dev.upload_csr(&a_host)?;

    let square = dev.spgemm(&a, &a).run()?.to_host()?;
    let row_is_right = |row: usize| {
        let expected = reference::spgemm_row(&a_host, &a_host, row);
        let entries = square.offsets()[row] as usize..square.offsets()[row + 1] as usize;
        entries.len() == expected.len()
            && entries.zip(expected).all(|(entry, (column, want))| {
                square.columns()[entry] == column && want.accepts(square.values()[entry])
            })
    };
    check("SpGEMM", (0..points).all(row_is_right))?;
    println!("SpGEMM: {points} rows, {} entries squared to {}; checked", a.nnz(), square.nnz());
    Ok(())
}

fn check(name: &str, right: bool) -> Result<()> {
    if right {
        Ok(())
    } else {
        Err(format!("{name}: the result differs from the reference").into())
    }
}

/// Scattered values in ±0.25.
fn noise<T: Element>(len: usize) -> Vec<T> {
    (0..len)
        .map(|index| T::from_f64(((index * (index + len)) % 10_007) as f64 / 20_014.0 - 0.25))
        .collect()
}

fn widen<T: Element>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_f64()).collect()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
