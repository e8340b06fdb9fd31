use sparsefuse::reference::{decompress24, prune24};
use sparsefuse::{Backend, Element, Result, Shape, Sparse24Ext};

use super::{Method, NormalMatrix, sampled, wrong_result};

/// Pruning that was timed and found right.
#[derive(Clone, Copy, Debug)]
pub struct PruneTiming {
    /// The median microseconds of one call.
    pub median_us: f64,
    /// The bytes that one call has to read and write.
    pub bytes: usize,
}

/// Times the pruning and packing of `[N, K]` weights into existing storage.
///
/// ```
/// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
/// # let dev = Cpu::new();
/// let method = Method { rotation_bytes: 0, samples: 1, ..Method::default() };
/// assert_eq!(time_prune::<f32, _>(&dev, [2, 8], method)?.bytes, 64 + 32 + 2);
/// # Ok::<(), Error>(())
/// ```
pub fn time_prune<T: Element, D: Backend>(
    device: &D,
    [n, k]: [usize; 2],
    method: Method,
) -> Result<PruneTiming> {
    let host = NormalMatrix::<T>::new([n, k], 1.0, 1);
    let dense_bytes = Shape::new(&[n, k, size_of::<T>()])?.count();
    let dense = host.upload_copies(device, method.copies(dense_bytes))?;
    let mut packed: Vec<_> =
        dense.iter().map(|weights| device.prune24(weights).run()).collect::<Result<_>>()?;
    let mut call = |copy: usize| device.prune24(&dense[copy]).run_into(&mut packed[copy]);
    let median_us = method.time_queued(device, dense.len(), &mut call)?;

    drop(dense);
    let pruned = device.decompress24(&packed[0])?;
    for row in sampled(n) {
        let expected = decompress24(&prune24(&host.row(row), [1, k])?);
        if *device.read(pruned.memory(), row * k..(row + 1) * k)? != expected {
            return Err(wrong_result(format_args!("in row {row}")));
        }
    }
    Ok(PruneTiming { median_us, bytes: dense_bytes + dense_bytes / 2 + n * k / 8 })
}
