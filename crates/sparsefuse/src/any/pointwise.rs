use sparsefuse_core::ops::{Pointwise, PointwiseOps};
use sparsefuse_core::{Element, Result};

use super::AnyDevice;
use super::buffer::{operand, output};
use super::matmul::addend;

impl PointwiseOps for AnyDevice {
    fn launch_pointwise<T: Element, S: Element>(
        &self,
        call: Pointwise<'_, T, S, Self>,
    ) -> Result<()> {
        with_device!(self, device => device.launch_pointwise(Pointwise::<T, S, _> {
            extents: call.extents,
            activation: call.activation,
            derivative: call.derivative,
            sums: operand(device, "saved", &call.sums)?,
            gate: call.gate.map(|any| operand(device, "saved", &any)).transpose()?,
            factor: call.factor.map(|any| operand(device, "dy", &any)).transpose()?,
            residual: call.residual.map(|any| addend(device, "residual", any)).transpose()?,
            out: output(device, call.out)?,
        }))
    }
}
