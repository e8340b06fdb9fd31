//! CSR times dense and the entry-wise CSR calls, on the kernels of `kernels/cuda/csr.cu`.

mod choice;
mod entries;
mod product;

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{
    CsrArrays, CsrOps, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows, Spmm,
};
use sparsefuse_core::{Element, Result};

use self::product::SpmmPlan;
use crate::Cuda;
use crate::call::Call;
use crate::gemm::extent;
use crate::launch::Launch;

const THREADS: usize = 256;

/// `Matrix` of `kernels/cuda/csr/matrix.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Matrix {
    offsets: u64,
    columns: u64,
    values: u64,
    rows: u64,
    nnz: u64,
}

impl Matrix {
    fn pattern<'a>(
        call: &mut Call<'a>,
        name: &'static str,
        pattern: CsrPattern<'a, Cuda>,
    ) -> Result<Self> {
        Ok(Self {
            offsets: call.read(name, pattern.offsets)?,
            columns: call.read(name, pattern.columns)?,
            values: 0,
            rows: pattern.shape[0] as u64,
            nnz: pattern.nnz as u64,
        })
    }

    fn read<'a, T: Element>(
        call: &mut Call<'a>,
        name: &'static str,
        matrix: CsrArrays<'a, T, Cuda>,
    ) -> Result<Self> {
        let values = call.read(name, matrix.values)?;
        Ok(Self { values, ..Self::pattern(call, name, matrix.pattern())? })
    }
}

/// A launch with a thread for each of `items`.
fn covering(items: usize, threads: usize) -> Result<Launch> {
    Ok(Launch::new(extent("a grid", items.div_ceil(threads))?, threads as u32))
}

impl CsrOps for Cuda {
    type SpmmPlan = SpmmPlan;

    fn plan_spmm(&self, pattern: CsrPattern<'_, Self>) -> Result<Option<SpmmPlan>> {
        product::plan(self, pattern)
    }

    fn launch_spmm<T: Element>(&self, call: Spmm<'_, T, Self>) -> Result<()> {
        product::multiply(&mut self.call()?, call)
    }

    fn launch_diagonal<T: Element>(
        &self,
        matrix: CsrArrays<'_, T, Self>,
        out: Output<'_, T, Self>,
    ) -> Result<()> {
        entries::diagonal(&mut self.call()?, matrix, out)
    }

    fn launch_scale_rows<T: Element>(
        &self,
        call: ScaleRows<'_, T, Self>,
        values: &mut CudaSlice<T>,
    ) -> Result<()> {
        entries::scale_rows(&mut self.call()?, call, values)
    }

    fn unite_patterns(&self, patterns: [CsrPattern<'_, Self>; 2]) -> Result<PatternBuffers<Self>> {
        entries::unite(self, patterns)
    }

    fn launch_csr_sum<T: Element>(
        &self,
        call: CsrSum<'_, T, Self>,
        values: &mut CudaSlice<T>,
    ) -> Result<()> {
        entries::sum(&mut self.call()?, call, values)
    }
}
