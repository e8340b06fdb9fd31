use sparsefuse_core::ops::{CsrArrays, CsrBuffers, Spgemm, SpgemmOps};
use sparsefuse_core::{Device, Element, Result};

use super::{AnyBuffer, AnyDevice};

impl SpgemmOps for AnyDevice {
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
}

fn spgemm<'a, T: Element, D: Device>(
    device: &D,
    call: Spgemm<'a, T, AnyDevice>,
) -> Result<Spgemm<'a, T, D>> {
    let arrays = |name, any: CsrArrays<'a, T, AnyDevice>| {
        Ok(CsrArrays {
            shape: any.shape,
            nnz: any.nnz,
            offsets: any.offsets.open(device, name)?,
            columns: any.columns.open(device, name)?,
            values: any.values.open(device, name)?,
        })
    };
    let Spgemm { a, b, algorithm, drop_tolerance, scratch_budget } = call;
    Ok(Spgemm { a: arrays("a", a)?, b: arrays("b", b)?, algorithm, drop_tolerance, scratch_budget })
}
