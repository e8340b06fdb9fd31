//! CSR times dense: the bare product into a given output, with row-major operands.

use serde_json::{Value, json};
use sparsefuse::prelude::*;
use sparsefuse::reference::{Product, spmm_row};
use sparsefuse::with_element;
use sparsefuse_cli::timing::{Method, NormalMatrix};

use crate::Result;

const CHECKED_ROWS: usize = 16;

/// The time for each dtype and width. They share a request, since a matrix is slow to make.
pub(crate) fn spmm(
    device: &AnyDevice,
    a: &CsrMatrix<f64>,
    cases: &[(String, usize)],
    method: Method,
) -> Result<Value> {
    let mut times = Vec::new();
    for same_type in cases.chunk_by(|left, right| left.0 == right.0) {
        with_element!(same_type[0].0.parse()?, T => {
            let values = a.values().iter().map(|&value| <T as Element>::from_f64(value)).collect();
            let a = CsrMatrix::new(a.shape(), a.offsets().to_vec(), a.columns().to_vec(), values)?;
            let on_device = device.upload_csr(&a)?;
            for &(_, n) in same_type {
                times.push(time::<T>(&a, &on_device, n, method)?);
            }
        });
    }
    Ok(json!({ "us": times }))
}

fn time<T: Element>(
    a: &CsrMatrix<T>,
    on_device: &Csr<T, AnyDevice>,
    n: usize,
    method: Method,
) -> Result<f64> {
    let (device, [m, k]) = (on_device.device(), a.shape());
    let x = NormalMatrix::<T>::new([k, n], 1.0, 1);
    let (dense, mut out) = (x.upload(device)?, device.zeros([m, n])?);
    let us = method
        .time_queued(device, 1, &mut |_| device.spmm(on_device, &dense).run_into(&mut out))?;

    for row in (0..m).rev().step_by(m.div_ceil(CHECKED_ROWS)) {
        // The row alone, and the rows of x that it meets.
        let entries = a.offsets()[row] as usize..a.offsets()[row + 1] as usize;
        let met = Vec::from_iter(a.columns()[entries.clone()].iter().map(|&it| x.row(it as usize)));
        let (len, values) = (met.len(), a.values()[entries].to_vec());
        let alone =
            CsrMatrix::new([1, len], vec![0, len as u64], (0..len as u32).collect(), values)?;
        let weights =
            Vec::from_iter((0..n * len).map(|index| met[index % len][index / len].to_f64()));
        let expected = spmm_row(&alone, &Product::new(T::DTYPE, [1, n, len], &[], &weights), 0);
        let actual = device.read(out.memory(), row * n..(row + 1) * n)?;
        if !expected.iter().zip(&*actual).all(|(expected, &actual)| expected.accepts(actual)) {
            return Err(format!("row {row} differs from the reference at width {n}").into());
        }
    }
    Ok(us)
}
