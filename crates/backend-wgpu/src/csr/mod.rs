//! CSR times dense, and the entry-wise CSR calls.
//!
//! Where an array is larger than a binding, a call visits every combination of its operands' windows,
//! and the shaders pass over what lies outside them. So the host never needs the offsets for that.

mod entries;
mod product;

use std::ops::Range;

use sparsefuse_core::ops::{
    CsrArrays, CsrOps, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows, Spmm,
};
use sparsefuse_core::{Element, Result};

use self::product::Product;
use crate::Wgpu;
use crate::device::Gpu;
use crate::gemm::Finishing;
use crate::spgemm::{Csr, check_pattern};
use crate::strided::Strided;
use crate::transfer::pieces;

/// What wgpu keeps of a pattern for products with dense operands.
pub struct SpmmPlan {
    longest_row: usize,
}

/// The windows of `nnz` entries. There is always one.
fn entry_windows(gpu: &Gpu, nnz: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    pieces(0..nnz.max(1), gpu.can.window_len(8))
        .map(move |window| window.start..window.end.min(nnz))
}

impl CsrOps for Wgpu {
    type SpmmPlan = SpmmPlan;

    fn plan_spmm(&self, pattern: CsrPattern<'_, Self>) -> Result<Option<SpmmPlan>> {
        let offsets = self.0.read::<u64>(pattern.offsets, 0..pattern.shape[0] + 1)?;
        let longest_row = offsets.array_windows().map(|[start, end]| end - start).max();
        Ok(Some(SpmmPlan { longest_row: longest_row.unwrap_or(0) as usize }))
    }

    fn launch_spmm<T: Element>(&self, call: Spmm<'_, T, Self>) -> Result<()> {
        let out = Strided::new::<T>("out", call.out.memory, call.out.at)?;
        let product = Product {
            a: Csr::new("a", call.a)?,
            longest_row: call.plan.map_or(call.a.shape[1], |plan| plan.longest_row),
            x: Strided::of("x", &call.x)?,
            k: call.a.shape[1],
            n: call.n,
            finishing: Finishing::new(&call.epilogue, out)?,
        };
        self.0.call(|gpu| product.launch(gpu))
    }

    fn launch_diagonal<T: Element>(
        &self,
        matrix: CsrArrays<'_, T, Self>,
        out: Output<'_, T, Self>,
    ) -> Result<()> {
        let len = matrix.shape[0].min(matrix.shape[1]);
        let (matrix, out) =
            (Csr::new("matrix", matrix)?, Strided::new::<T>("out", out.memory, out.at)?);
        self.0.call(|gpu| entries::diagonal(gpu, T::DTYPE, matrix, out, len))
    }

    fn launch_scale_rows<T: Element>(
        &self,
        call: ScaleRows<'_, T, Self>,
        values: &mut wgpu::Buffer,
    ) -> Result<()> {
        let (matrix, factors) =
            (Csr::new("matrix", call.matrix)?, Strided::of("factors", &call.factors)?);
        self.0.call(|gpu| entries::scale_rows(gpu, T::DTYPE, matrix, factors, call.divide, values))
    }

    fn unite_patterns(&self, [a, b]: [CsrPattern<'_, Self>; 2]) -> Result<PatternBuffers<Self>> {
        check_pattern("a", a)?;
        check_pattern("b", b)?;
        entries::unite(self, a, b)
    }

    fn launch_csr_sum<T: Element>(
        &self,
        CsrSum { scales, terms: [a, b], pattern }: CsrSum<'_, T, Self>,
        values: &mut wgpu::Buffer,
    ) -> Result<()> {
        let CsrPattern { shape, nnz, offsets, columns } = pattern;
        let out = Csr::new::<T>("out", CsrArrays { shape, nnz, offsets, columns, values })?;
        let terms = [Csr::new("a", a)?, Csr::new("b", b)?];
        self.0.call(|gpu| entries::sum(gpu, T::DTYPE, scales, terms, out))
    }
}
