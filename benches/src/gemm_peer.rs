//! The `gemm` crate, which candle multiplies with, as a CPU peer.

use sparsefuse::prelude::*;
use sparsefuse_cli::timing::{Method, NormalMatrix};

use crate::Result;

/// The median microseconds of the bare `x[M, K] · W[N, K]ᵀ` on all cores.
pub(crate) fn time(dtype: DType, extents: [usize; 3], method: Method) -> Result<f64> {
    match dtype {
        DType::F32 => time_as::<f32>(extents, method),
        DType::F64 => time_as::<f64>(extents, method),
        _ => Err("the gemm crate is timed in f32 and f64 only".into()),
    }
}

fn time_as<T: Element>([m, n, k]: [usize; 3], method: Method) -> Result<f64> {
    let x = NormalMatrix::<T>::new([m, k], 1.0, 1).to_vec()?;
    let w = NormalMatrix::<T>::new([n, k], 1.0, 2).to_vec()?;
    let weights = vec![w; method.copies(n * k * size_of::<T>())];
    let mut out = vec![T::default(); m * n];
    let (zero, one, threads) = (T::default(), T::from_f64(1.0), gemm::Parallelism::Rayon(0));
    let median_us = method.time_queued(&Cpu::new(), weights.len(), &mut |copy| {
        let (out, x, w) = (out.as_mut_ptr(), x.as_ptr(), weights[copy].as_ptr());
        let (out_stride, stride) = (n as isize, k as isize);
        // SAFETY: each pointer is to a packed matrix of the extents and strides given.
        unsafe {
            gemm::gemm(
                m, n, k, out, 1, out_stride, false, x, 1, stride, w, stride, 1, zero, one, false,
                false, false, threads,
            );
        }
        Ok(())
    })?;
    let last_rows = x.iter().rev().zip(weights[0].iter().rev()).take(k);
    let expected: f64 = last_rows.map(|(x, w)| x.to_f64() * w.to_f64()).sum();
    let right =
        out.last().is_some_and(|last| (last.to_f64() - expected).abs() < 1e-3 * (k as f64).sqrt());
    right.then_some(median_us).ok_or_else(|| "the gemm crate's result is wrong".into())
}
