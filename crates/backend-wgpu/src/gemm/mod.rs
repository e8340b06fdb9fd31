//! The fused product. This file strips a call of its types, `kernel` picks how to run it, and
//! `launch` cuts it to the device's limits and queues it.

mod finishing;
mod kernel;
mod launch;

use sparsefuse_core::ops::{Gemm, GemmOps, GemmOutput, GemmWeights, Matrix, Packed};
use sparsefuse_core::{Element, Result};

use self::finishing::Term;
pub(crate) use self::finishing::{Finishing, Params, scalar_words};
use self::kernel::{Plan, Problem};
use self::launch::Product;
use crate::Wgpu;
use crate::buffer::WgpuBuffer;
use crate::device::Gpu;
use crate::strided::{CHUNK_BYTES, Strided};

/// Prepacked or 2:4 weights on wgpu: rows of aligned 16-byte chunks.
#[derive(Debug)]
pub struct PackedRows {
    pub(crate) buffer: WgpuBuffer,
    pub(crate) shape: [usize; 2],
    pub(crate) row_chunks: usize,
}

impl PackedRows {
    pub(crate) fn allocate(gpu: &Gpu, shape: [usize; 2], row_chunks: usize) -> Result<Self> {
        let buffer =
            gpu.allocate(shape[0].saturating_mul(row_chunks).saturating_mul(CHUNK_BYTES))?;
        Ok(Self { buffer, shape, row_chunks })
    }

    pub(crate) fn chunks(&self) -> Strided<'_> {
        Strided {
            buffer: &self.buffer,
            size: CHUNK_BYTES,
            offset: 0,
            strides: [0, self.row_chunks, 1],
        }
    }
}

impl Packed for PackedRows {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }
}

fn problem<T: Element>(call: &Gemm<'_, T, Wgpu>) -> Problem {
    Problem {
        dtype: T::DTYPE,
        extent: [call.batches, call.m, call.n],
        k: call.k,
        sparse: matches!(call.weights, GemmWeights::Sparse24(_)),
        gated: call.gating.is_some(),
    }
}

fn weights<'a, T: Element>(weights: &GemmWeights<'a, T, Wgpu>) -> Result<Strided<'a>> {
    match weights {
        GemmWeights::Dense(dense) => Strided::of("b", dense),
        GemmWeights::Prepacked(packed) | GemmWeights::Sparse24(packed) => Ok(packed.chunks()),
    }
}

impl GemmOps for Wgpu {
    type Prepacked<T: Element> = PackedRows;
    type Packed24<T: Element> = PackedRows;

    fn gemm_kernels(&self) -> Vec<&'static str> {
        kernel::names(&self.0.can)
    }

    fn choose_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<String> {
        Plan::choose(&self.0.can, problem(&call), call.kernel).map(|plan| plan.to_string())
    }

    fn launch_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<()> {
        let plan = Plan::choose(&self.0.can, problem(&call), call.kernel)?;
        let out = match &call.out {
            GemmOutput::Same(out) => Strided::new::<T>("out", out.memory, out.at)?,
            GemmOutput::F32(out) => Strided::new::<f32>("out", out.memory, out.at)?,
        };
        let mut finishing = Finishing::new(&call.epilogue, out)?;
        if let Some(gating) = &call.gating {
            finishing.terms[0] = Term::bias(&gating.bias)?;
        }
        let product = Product {
            plan,
            a: Strided::of("a", &call.a)?,
            weights: weights(&call.weights)?,
            gating: call.gating.as_ref().map(|gating| weights(&gating.weights)).transpose()?,
            finishing,
        };
        self.0.call(|gpu| product.launch(gpu))
    }

    fn launch_prepack<T: Element>(&self, weights: Matrix<'_, T, Self>) -> Result<PackedRows> {
        let [n, k] = weights.shape;
        let source = Strided::of("weights", &weights.elements)?;
        self.0.call(|gpu| {
            let packed = PackedRows::allocate(gpu, [n, k], k.div_ceil(CHUNK_BYTES / source.size))?;
            gpu.repack_into(source, [1, n, k], packed.chunks())?;
            Ok(packed)
        })
    }
}
