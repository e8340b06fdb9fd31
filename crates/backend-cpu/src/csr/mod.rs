use sparsefuse_core::ops::{
    CsrArrays, CsrOps, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows, Spmm,
};
use sparsefuse_core::{Element, Error, Result};

use crate::Cpu;

fn unsupported<R>() -> Result<R> {
    Err(Error::Unsupported("this CSR call is not written yet".into()))
}

impl CsrOps for Cpu {
    type SpmmPlan = ();

    fn plan_spmm(&self, _: CsrPattern<'_, Self>) -> Result<Option<()>> {
        unsupported()
    }

    fn launch_spmm<T: Element>(&self, _: Spmm<'_, T, Self>) -> Result<()> {
        unsupported()
    }

    fn launch_diagonal<T: Element>(
        &self,
        _: CsrArrays<'_, T, Self>,
        _: Output<'_, T, Self>,
    ) -> Result<()> {
        unsupported()
    }

    fn launch_scale_rows<T: Element>(
        &self,
        _: ScaleRows<'_, T, Self>,
        _: &mut Self::Memory<T>,
    ) -> Result<()> {
        unsupported()
    }

    fn unite_patterns(&self, _: [CsrPattern<'_, Self>; 2]) -> Result<PatternBuffers<Self>> {
        unsupported()
    }

    fn launch_csr_sum<T: Element>(
        &self,
        _: CsrSum<'_, T, Self>,
        _: &mut Self::Memory<T>,
    ) -> Result<()> {
        unsupported()
    }
}
