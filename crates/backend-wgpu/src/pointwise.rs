//! An activation or its derivative over saved sums.

use sparsefuse_core::ops::{Addend, Pointwise, PointwiseOps};
use sparsefuse_core::{Activation, DType, Element, Result};
use sparsefuse_shaders::Shader;

use crate::Wgpu;
use crate::commands::ITEM_THREADS;
use crate::device::Gpu;
use crate::strided::{Extent, Strided, blocks, excess};

/// A call without its types.
struct Formula<'a> {
    dtype: DType,
    extent: Extent,
    activation: Activation,
    derivative: bool,
    /// The sums, gate, factor, residual and output. The first and last are always present.
    operands: [Option<Strided<'a>>; 5],
    adds_to_output: bool,
}

impl PointwiseOps for Wgpu {
    fn launch_pointwise<T: Element, S: Element>(
        &self,
        call: Pointwise<'_, T, S, Self>,
    ) -> Result<()> {
        let formula = Formula {
            dtype: T::DTYPE,
            extent: call.extents,
            activation: call.activation,
            derivative: call.derivative,
            operands: [
                Some(Strided::of("saved", &call.sums)?),
                call.gate.map(|gate| Strided::of("saved", &gate)).transpose()?,
                call.factor.map(|factor| Strided::of("dy", &factor)).transpose()?,
                match &call.residual {
                    Some(Addend::Operand(residual)) => Some(Strided::of("residual", residual)?),
                    _ => None,
                },
                Some(Strided::new::<T>("out", call.out.memory, call.out.at)?),
            ],
            adds_to_output: matches!(call.residual, Some(Addend::Output)),
        };
        self.0.call(|gpu| formula.launch(gpu))
    }
}

impl Formula<'_> {
    fn launch(&self, gpu: &Gpu) -> Result<()> {
        let constants = gpu.can.element(self.dtype)?;
        let [batches, rows, columns] = self.extent;
        let widened = self.operands.map(|it| it.and_then(|it| it.widened(4 * it.size, columns)));
        let quads = widened.iter().flatten().count() == self.operands.iter().flatten().count();
        let (operands, columns) =
            if quads { (widened, columns / 4) } else { (self.operands, columns) };
        let present = |operand: usize| usize::from(operands[operand].is_some());
        let terms =
            present(1) | present(2) << 1 | present(3) << 2 | usize::from(self.adds_to_output) << 3;

        let most_items = gpu.can.most_groups().saturating_mul(ITEM_THREADS).min(1 << 30);
        let overflow = |step| {
            let mut all = operands.iter().flatten();
            all.find_map(|it| it.overflow(step, gpu.can.binding_bytes)).or(excess(step, most_items))
        };
        for (start, block) in blocks([batches, rows, columns], overflow) {
            let mut dispatch = gpu
                .dispatch(Shader::Pointwise, &constants)
                .with("QUADS", quads)
                .with("HALF_OUT", self.dtype.size() == 2);
            let options = [self.activation as usize, self.derivative.into(), terms, 0];
            let mut params: Vec<_> = block.iter().chain(&options).map(|&it| it as u32).collect();
            for (operand, slot) in operands.iter().zip([1, 2, 3, 4, 8]) {
                let (window, at) = operand.map(|it| it.from(start).bind(block)).unzip();
                params.extend(at.unwrap_or_default());
                dispatch = match window {
                    Some(window) if slot == 8 => dispatch.write(slot, window),
                    _ => dispatch.read(slot, window),
                };
            }
            dispatch.run_items(block.iter().product(), &params)?;
        }
        Ok(())
    }
}
