use sparsefuse::reference::spgemm_row;
use sparsefuse::{Backend, CsrMatrix, Element, Result, SpgemmExt};

use super::{Method, sampled, wrong_result};

/// A sparse product that was timed and found right.
#[derive(Clone, Copy, Debug)]
pub struct SpgemmTiming {
    /// The median microseconds from operands on the device to the sorted result there.
    pub median_us: f64,
    /// The entries of the result.
    pub nnz: usize,
    /// The multiplications that it takes.
    pub products: u64,
}

/// Times `a · a`, or `a · aᵀ` if `a` is not square, with default options and allocation included.
///
/// ```
/// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
/// # let dev = Cpu::new();
/// let timed = time_spgemm(&dev, &CsrMatrix::<f64>::identity(8)?, Method::default())?;
/// assert_eq!((timed.nnz, timed.products), (8, 8));
/// # Ok::<(), Error>(())
/// ```
pub fn time_spgemm<T: Element, D: Backend>(
    device: &D,
    a: &CsrMatrix<T>,
    method: Method,
) -> Result<SpgemmTiming> {
    let [rows, columns] = a.shape();
    let transposed = (rows != columns).then(|| a.transpose()).transpose()?;
    let left = device.upload_csr(a)?;
    let right = transposed.as_ref().map(|b| device.upload_csr(b)).transpose()?;
    let (median_us, product) = method.time_blocking(|| {
        let product = device.spgemm(&left, right.as_ref().unwrap_or(&left)).run()?;
        device.synchronize().map(|()| product)
    })?;

    let b = transposed.as_ref().unwrap_or(a);
    for row in sampled(rows) {
        let ends = device.read(product.offsets(), row..row + 2)?;
        let entries = ends[0] as usize..ends[1] as usize;
        let columns = device.read(product.columns(), entries.clone())?;
        let values = device.read(product.values(), entries)?;
        let expected = spgemm_row(a, b, row);
        if !expected.iter().map(|(column, _)| column).eq(columns.iter())
            || !expected.iter().zip(&*values).all(|((_, expected), &value)| expected.accepts(value))
        {
            return Err(wrong_result(format_args!("in row {row}")));
        }
    }
    let row_len = |&row: &u32| b.offsets()[row as usize + 1] - b.offsets()[row as usize];
    let products = a.columns().iter().map(row_len).sum();
    Ok(SpgemmTiming { median_us, nnz: product.nnz(), products })
}
