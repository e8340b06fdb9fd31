//! CSR times dense, and the entry-wise CSR calls.
//!
//! `order` cuts the rows into blocks and says how each is best taken, `product` shares them out, and
//! `kernels` goes through a block with the `sums` of each row. The dense product's epilogue finishes each block.

mod column;
mod entries;
mod kernels;
mod order;
mod product;
mod sums;
#[cfg(test)]
mod tests;

use sparsefuse_core::ops::{
    CsrArrays, CsrOps, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows, Spmm,
};
use sparsefuse_core::{Element, Result};

use self::order::RowOrder;
use self::product::Product;
use crate::Cpu;

/// The `rows + 1` offsets, without what else their memory holds.
fn offsets_of<'a>(pattern: CsrPattern<'a, Cpu>) -> &'a [u64] {
    &pattern.offsets[..=pattern.shape[0]]
}

impl CsrOps for Cpu {
    type SpmmPlan = RowOrder;

    fn plan_spmm(&self, pattern: CsrPattern<'_, Self>) -> Result<Option<RowOrder>> {
        RowOrder::new(offsets_of(pattern), &pattern.columns[..pattern.nnz]).map(Some)
    }

    fn launch_spmm<T: Element>(&self, mut call: Spmm<'_, T, Self>) -> Result<()> {
        // SAFETY: the matrix is valid, the call's placements lie within its memory, and it has
        // borrowed its output.
        unsafe { Product::new(&mut call).multiply() };
        Ok(())
    }

    fn launch_diagonal<T: Element>(
        &self,
        matrix: CsrArrays<'_, T, Self>,
        out: Output<'_, T, Self>,
    ) -> Result<()> {
        entries::diagonal(matrix, out);
        Ok(())
    }

    fn launch_scale_rows<T: Element>(
        &self,
        call: ScaleRows<'_, T, Self>,
        values: &mut [T],
    ) -> Result<()> {
        entries::scale_rows(call, values);
        Ok(())
    }

    fn unite_patterns(&self, patterns: [CsrPattern<'_, Self>; 2]) -> Result<PatternBuffers<Self>> {
        entries::unite(self, patterns)
    }

    fn launch_csr_sum<T: Element>(
        &self,
        call: CsrSum<'_, T, Self>,
        values: &mut [T],
    ) -> Result<()> {
        entries::sum(call, values);
        Ok(())
    }
}
