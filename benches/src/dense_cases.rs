//! Dense requests that the command's timing method does not cover.

use std::path::Path;

use sparsefuse::prelude::*;
use sparsefuse::reference::Product;
use sparsefuse_cli::timing::{Method, NormalMatrix};

use crate::Result;

/// The median microseconds of `batches` bare products, each with weights of its own.
pub fn batched<T: Element>(
    device: &AnyDevice,
    batches: usize,
    [m, n, k]: [usize; 3],
    method: Method,
) -> Result<f64> {
    let x = NormalMatrix::<T>::new([batches * m, k], 1.0, 1).to_vec()?;
    let w = NormalMatrix::<T>::new([batches * n, k], 1.0, 2).to_vec()?;
    let a = device.upload(&x, [batches, m, k])?;
    let copies = (0..method.copies(size_of_val(&*w))).map(|_| device.upload(&w, [batches, n, k]));
    let weights = copies.collect::<sparsefuse::Result<Vec<_>>>()?;
    let mut out = device.zeros::<T>([batches, m, n])?;
    let mut multiply = |copy: usize| device.matmul(&a, weights[copy].t()).run_into(&mut out);
    let us = method.time_queued(device, weights.len(), &mut multiply)?;

    let last = |values: &[T], len: usize| -> Vec<f64> {
        values[values.len() - len..].iter().map(|value| value.to_f64()).collect()
    };
    let expected = Product::new(T::DTYPE, [1, n, k], &last(&x, k), &last(&w, n * k)).elements();
    let actual = device.read(out.memory(), (batches * m - 1) * n..batches * m * n)?;
    if !expected.iter().zip(actual.iter()).all(|(expected, &actual)| expected.accepts(actual)) {
        return Err("wrong result in the last row".into());
    }
    Ok(us)
}

/// Multiplies the native f32 files `x` and `w` in `folder` into `y`, and names the kernel.
pub fn multiply_files(device: &AnyDevice, folder: &Path, [m, n, k]: [usize; 3]) -> Result<String> {
    let read = |name, rows| -> Result<_> {
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(&std::fs::read(folder.join(name))?);
        Ok(device.upload(&values, [rows, k])?)
    };
    let (x, w) = (read("x", m)?, read("w", n)?);
    let product = device.matmul(&x, w.t());
    let mut y = product.run()?;
    std::fs::write(folder.join("y"), bytemuck::cast_slice(&y.to_vec()?))?;
    Ok(product.explain(&mut y)?)
}
