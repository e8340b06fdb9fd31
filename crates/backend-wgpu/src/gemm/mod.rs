//! The fused product. This file strips a call of its types, `plan` picks one of the kernels
//! in `kernel`, and `launch` cuts it to the device's limits and queues it.

mod finishing;
mod kernel;
mod launch;
mod plan;
mod problem;

use std::marker::PhantomData;
use std::sync::Arc;

use sparsefuse_core::ops::{Gemm, GemmOps, GemmOutput, GemmWeights, Matrix, Packed};
use sparsefuse_core::{Element, Result};

use self::finishing::Term;
pub(crate) use self::finishing::{Finishing, Params, scalar_words};
use self::launch::{Product, access};
use self::plan::Plan;
pub(crate) use self::plan::Plans;
use self::problem::Problem;
use crate::Wgpu;
use crate::buffer::WgpuBuffer;
use crate::device::Gpu;
use crate::strided::{CHUNK_BYTES, Strided};

/// Prepacked or 2:4 weights on wgpu.
///
/// The parameters keep safe code from passing weights off as those of another type or kind.
#[derive(Debug)]
pub struct WgpuWeights<T, const SPARSE: bool>(pub(crate) PackedRows, PhantomData<T>);

impl<T: Element, const SPARSE: bool> Packed for WgpuWeights<T, SPARSE> {
    fn shape(&self) -> [usize; 2] {
        self.0.shape
    }
}

/// The contents of [`WgpuWeights`]: rows of aligned 16-byte chunks.
#[derive(Debug)]
pub(crate) struct PackedRows {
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

    pub(crate) fn typed<T, const SPARSE: bool>(self) -> WgpuWeights<T, SPARSE> {
        WgpuWeights(self, PhantomData)
    }
}

/// A call's factors and output without their types.
struct Operands<'a> {
    a: Strided<'a>,
    weights: Strided<'a>,
    gating: Option<Strided<'a>>,
    out: Strided<'a>,
}

fn plan<'a, T: Element>(
    gpu: &Gpu,
    call: &'a Gemm<'_, T, Wgpu>,
) -> Result<(Arc<Plan>, Operands<'a>)> {
    let (a, weights) = (Strided::of("a", &call.a)?, weights(&call.weights)?);
    let gating = call.gating.as_ref().map(|it| self::weights(&it.weights)).transpose()?;
    let out = match &call.out {
        GemmOutput::Same(out) => Strided::new::<T>("out", out.memory, out.at)?,
        GemmOutput::F32(out) => Strided::new::<f32>("out", out.memory, out.at)?,
    };
    let access = [(a, None, call.m), (weights, gating, call.n)].map(|(first, second, rows)| {
        access(&gpu.can, T::DTYPE, [first].into_iter().chain(second), [rows, call.k], out.buffer)
    });
    let problem = Problem {
        dtype: T::DTYPE,
        extent: [call.batches, call.m, call.n],
        k: call.k,
        sparse: matches!(call.weights, GemmWeights::Sparse24(_)),
        gated: gating.is_some(),
        access,
        out_runs: [1, 2].map(|axis| out.strides[axis] == 1),
    };
    Ok((gpu.plans.get(&gpu.can, problem, call.kernel)?, Operands { a, weights, gating, out }))
}

fn weights<'a, T: Element>(weights: &GemmWeights<'a, T, Wgpu>) -> Result<Strided<'a>> {
    match weights {
        GemmWeights::Dense(dense) => Strided::of("b", dense),
        GemmWeights::Prepacked(packed) => Ok(packed.0.chunks()),
        GemmWeights::Sparse24(packed) => Ok(packed.0.chunks()),
    }
}

impl GemmOps for Wgpu {
    type Prepacked<T: Element> = WgpuWeights<T, false>;
    type Packed24<T: Element> = WgpuWeights<T, true>;

    fn gemm_kernels(&self) -> Vec<&'static str> {
        kernel::names(&self.0.can)
    }

    fn choose_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<String> {
        plan(&self.0, &call).map(|(plan, _)| plan.to_string())
    }

    fn launch_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<()> {
        let (plan, Operands { mut a, mut weights, gating, out }) = plan(&self.0, &call)?;
        let mut finishing = Finishing::new(&call.epilogue, out)?;
        if let Some(gating) = &call.gating {
            finishing.terms[0] = Term::bias(&gating.bias)?;
        }
        if plan.flipped {
            (a, weights) = (weights, a);
            finishing.transpose();
        }
        let product = Product { plan: &plan, a, weights, gating, finishing };
        self.0.call(|gpu| product.launch(gpu))
    }

    fn launch_prepack<T: Element>(
        &self,
        weights: Matrix<'_, T, Self>,
    ) -> Result<WgpuWeights<T, false>> {
        let [n, k] = weights.shape;
        let source = Strided::of("weights", &weights.elements)?;
        self.0.call(|gpu| {
            let packed = PackedRows::allocate(gpu, [n, k], k.div_ceil(CHUNK_BYTES / source.size))?;
            gpu.repack_into(source, [1, n, k], packed.chunks())?;
            Ok(packed.typed())
        })
    }
}
