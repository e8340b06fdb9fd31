use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Filter, Gather, Spgemm, SpgemmOps, Transposed,
};
use sparsefuse_core::{Device, Element, Result};

use super::buffer::Boxed;
use super::{AnyBuffer, AnyDevice};

/// A plan of the device inside an [`AnyDevice`].
pub struct AnyPlan(pub(super) Boxed);

impl SpgemmOps for AnyDevice {
    type SpgemmPlan = AnyPlan;

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        with_device!(self, device => device.count_spgemm(spgemm(device, call)?))
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        with_device!(self, device => {
            let product = device.launch_spgemm(spgemm(device, call)?)?;
            Ok(CsrBuffers {
                nnz: product.nnz,
                offsets: AnyBuffer::new(device, product.offsets),
                columns: AnyBuffer::new(device, product.columns),
                values: AnyBuffer::new(device, product.values),
            })
        })
    }

    fn plan_spgemm<T: Element>(
        &self,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
    ) -> Result<AnyPlan> {
        with_device!(self, device => {
            let plan = device.plan_spgemm(spgemm(device, call)?, pattern(device, "out", product)?);
            Ok(AnyPlan(Boxed(Box::new(plan?))))
        })
    }

    fn refill_spgemm<T: Element>(
        &self,
        plan: &mut AnyPlan,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
        values: &mut AnyBuffer<T>,
    ) -> Result<()> {
        with_device!(self, device => device.refill_spgemm(
            plan.0.open_mut(device, "plan")?,
            spgemm(device, call)?,
            pattern(device, "out", product)?,
            values.open_mut(device, "out")?,
        ))
    }

    fn transpose_pattern(&self, any: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        with_device!(self, device => {
            let transposed = device.transpose_pattern(pattern(device, "matrix", any)?)?;
            Ok(Transposed {
                offsets: AnyBuffer::new(device, transposed.offsets),
                columns: AnyBuffer::new(device, transposed.columns),
                sources: AnyBuffer::new(device, transposed.sources),
            })
        })
    }

    fn valid_entries(
        &self,
        shape: [usize; 2],
        offsets: &AnyBuffer<u64>,
        columns: &AnyBuffer<u32>,
    ) -> Result<Option<usize>> {
        with_device!(self, device => {
            let (offsets, columns) = (offsets.open(device, "offsets")?, columns.open(device, "columns")?);
            device.valid_entries(shape, offsets, columns)
        })
    }

    fn gather<T: Element>(&self, call: Gather<'_, T, Self>) -> Result<()> {
        let Gather { from, sources, to, len } = call;
        with_device!(self, device => device.gather::<T>(Gather {
            from: from.open(device, "matrix")?,
            sources: sources.open(device, "matrix")?,
            to: to.open_mut(device, "out")?,
            len,
        }))
    }
}

pub(super) fn pattern<'a, D: Device>(
    device: &D,
    name: &'static str,
    any: CsrPattern<'a, AnyDevice>,
) -> Result<CsrPattern<'a, D>> {
    let (offsets, columns) = (any.offsets.open(device, name)?, any.columns.open(device, name)?);
    Ok(CsrPattern { shape: any.shape, nnz: any.nnz, offsets, columns })
}

pub(super) fn arrays<'a, T: Element, D: Device>(
    device: &D,
    name: &'static str,
    any: CsrArrays<'a, T, AnyDevice>,
) -> Result<CsrArrays<'a, T, D>> {
    let CsrPattern { shape, nnz, offsets, columns } = pattern(device, name, any.pattern())?;
    Ok(CsrArrays { shape, nnz, offsets, columns, values: any.values.open(device, name)? })
}

fn spgemm<'a, T: Element, D: Device>(
    device: &D,
    call: Spgemm<'a, T, AnyDevice>,
) -> Result<Spgemm<'a, T, D>> {
    let Spgemm { a, b, algorithm, filter, scratch_budget } = call;
    let filter = Filter {
        mask: filter.mask.map(|mask| pattern(device, "mask", mask)).transpose()?,
        skip_diagonal: filter.skip_diagonal,
        upper_triangle: filter.upper_triangle,
        first_row: filter.first_row,
        drop_tolerance: filter.drop_tolerance,
        keep_above: filter.keep_above,
        top_k: filter.top_k,
    };
    Ok(Spgemm {
        a: arrays(device, "a", a)?,
        b: arrays(device, "b", b)?,
        algorithm,
        filter,
        scratch_budget,
    })
}
