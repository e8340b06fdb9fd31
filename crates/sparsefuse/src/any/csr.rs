use sparsefuse_core::ops::{
    CsrArrays, CsrOps, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows, Spmm,
};
use sparsefuse_core::{Element, Result};

use super::buffer::{Boxed, operand, output};
use super::matmul::epilogue;
use super::spgemm::{AnyPlan, arrays, pattern};
use super::{AnyBuffer, AnyDevice};

impl CsrOps for AnyDevice {
    type SpmmPlan = AnyPlan;

    fn plan_spmm(&self, any: CsrPattern<'_, Self>) -> Result<Option<AnyPlan>> {
        with_device!(self, device => {
            let plan = device.plan_spmm(pattern(device, "a", any)?)?;
            Ok(plan.map(|plan| AnyPlan(Boxed(Box::new(plan)))))
        })
    }

    fn launch_spmm<T: Element>(&self, call: Spmm<'_, T, Self>) -> Result<()> {
        with_device!(self, device => device.launch_spmm(Spmm {
            a: arrays(device, "a", call.a)?,
            plan: call.plan.map(|plan| plan.0.open(device, "a")).transpose()?,
            n: call.n,
            x: operand(device, "x", &call.x)?,
            epilogue: epilogue(device, call.epilogue)?,
            out: output(device, call.out)?,
        }))
    }

    fn launch_diagonal<T: Element>(
        &self,
        matrix: CsrArrays<'_, T, Self>,
        out: Output<'_, T, Self>,
    ) -> Result<()> {
        with_device!(self, device => {
            device.launch_diagonal(arrays(device, "matrix", matrix)?, output(device, out)?)
        })
    }

    fn launch_scale_rows<T: Element>(
        &self,
        call: ScaleRows<'_, T, Self>,
        values: &mut AnyBuffer<T>,
    ) -> Result<()> {
        with_device!(self, device => {
            let call = ScaleRows {
                matrix: arrays(device, "matrix", call.matrix)?,
                factors: operand(device, "factors", &call.factors)?,
                divide: call.divide,
            };
            device.launch_scale_rows(call, values.open_mut(device, "out")?)
        })
    }

    fn unite_patterns(&self, [a, b]: [CsrPattern<'_, Self>; 2]) -> Result<PatternBuffers<Self>> {
        with_device!(self, device => {
            let union = device.unite_patterns([pattern(device, "a", a)?, pattern(device, "b", b)?])?;
            Ok(PatternBuffers {
                nnz: union.nnz,
                offsets: AnyBuffer::new(device, union.offsets),
                columns: AnyBuffer::new(device, union.columns),
            })
        })
    }

    fn launch_csr_sum<T: Element>(
        &self,
        call: CsrSum<'_, T, Self>,
        values: &mut AnyBuffer<T>,
    ) -> Result<()> {
        let [a, b] = call.terms;
        with_device!(self, device => {
            let call = CsrSum {
                scales: call.scales,
                terms: [arrays(device, "a", a)?, arrays(device, "b", b)?],
                pattern: pattern(device, "out", call.pattern)?,
            };
            device.launch_csr_sum(call, values.open_mut(device, "out")?)
        })
    }
}
