//! Products kept unrounded, and the element-wise formula that turns them into results.

use sparsefuse_core::ops::{
    Addend, GemmOps, Operand, Output, Placement, Pointwise, PointwiseOps, output_memory,
};
use sparsefuse_core::{Activation, Device, Element, Result, Shape, Tensor, View, ViewMut};

use crate::Matmul;
use crate::broadcast::{self, Launches};
use crate::epilogue::Earlier;

/// Leaves `count` tensors of `shape`, with unspecified contents. Those that fit are kept.
pub(super) fn resize<T: Element, D: Device>(
    tensors: &mut Vec<Tensor<T, D>>,
    device: &D,
    shape: Shape,
    count: usize,
) -> Result<()> {
    tensors.retain(|tensor| tensor.shape() == shape);
    tensors.truncate(count);
    while tensors.len() < count {
        tensors.push(Tensor::allocate(device, shape)?);
    }
    Ok(())
}

/// A product, and its gate if it has one, in the type that products of `T` are summed in.
pub(super) enum Sums<T: Element, D: Device> {
    Same(Vec<Tensor<T, D>>),
    F32(Vec<Tensor<f32, D>>),
}

/// `f(product)·gate·factor + residual`, of the products that a [`Sums`] holds.
pub(super) struct Formula<'a, T: Element, D: Device> {
    pub activation: Activation,
    pub derivative: bool,
    pub gated: bool,
    pub factor: Option<View<'a, T, D>>,
    pub residual: Option<View<'a, T, D>>,
    pub earlier: Earlier,
}

impl<T: Element, D: Device> Formula<'_, T, D> {
    /// The activation alone.
    pub fn new(activation: Activation) -> Self {
        Self {
            activation,
            derivative: false,
            gated: false,
            factor: None,
            residual: None,
            earlier: Earlier::Nothing,
        }
    }
}

impl<T: Element, D: Device> Sums<T, D> {
    pub fn new() -> Self {
        if size_of::<T>() == 2 { Self::F32(Vec::new()) } else { Self::Same(Vec::new()) }
    }

    pub fn resize(&mut self, device: &D, shape: Shape, count: usize) -> Result<()> {
        match self {
            Self::Same(tensors) => resize(tensors, device, shape, count),
            Self::F32(tensors) => resize(tensors, device, shape, count),
        }
    }
}

impl<T: Element, D: GemmOps + PointwiseOps> Sums<T, D> {
    /// Queues `product` into tensor `index`.
    pub fn fill(
        &mut self,
        index: usize,
        product: Matmul<'_, T, D>,
        earlier: Earlier,
    ) -> Result<()> {
        match self {
            Self::Same(tensors) => product.launch(tensors[index].view_mut(), earlier),
            Self::F32(tensors) => product.f32_output().launch(tensors[index].view_mut(), earlier),
        }
    }

    /// Queues `formula` into `out`, which has the sums' shape. Its operands broadcast to that.
    pub fn finish(&self, formula: Formula<'_, T, D>, out: ViewMut<'_, T, D>) -> Result<()> {
        match self {
            Self::Same(tensors) => finish(tensors, formula, out),
            Self::F32(tensors) => finish(tensors, formula, out),
        }
    }
}

fn finish<T: Element, S: Element, D: PointwiseOps>(
    sums: &[Tensor<S, D>],
    formula: Formula<'_, T, D>,
    out: ViewMut<'_, T, D>,
) -> Result<()> {
    use broadcast::{A as SUMS, C as FACTOR, OUT, RESIDUAL};

    let (shape, product) = (out.shape(), sums[0].view());
    if shape.count() == 0 {
        return Ok(());
    }
    let mut layouts = [None; 6];
    layouts[SUMS] = Some(product.layout());
    layouts[FACTOR] = formula.factor.as_ref().map(View::layout);
    layouts[RESIDUAL] = formula.residual.as_ref().map(View::layout);
    layouts[OUT] = Some(out.layout());
    let launches = Launches::new(&shape, shape[shape.len() - 1], layouts);
    let [batches, rows, columns, _] = launches.extents();
    // Rows that follow each other evenly in every operand become one, so short ones fill vectors.
    let flat = [SUMS, FACTOR, RESIDUAL, OUT].into_iter().all(|operand| {
        let at = launches.placement(0, operand);
        columns > 1 && at.column.checked_mul(columns) == Some(at.row)
    });
    let extents = if flat { [batches, 1, rows * columns] } else { [batches, rows, columns] };

    let memory = output_memory(out);
    (0..launches.count()).try_for_each(|launch| {
        let at = |operand| {
            let Placement { offset, batch, row, column } = launches.placement(launch, operand);
            Placement::new(offset, extents, [batch, row, column])
        };
        let saved = |index: usize| Operand { memory: sums[index].memory(), at: at(SUMS) };
        let residual = formula
            .residual
            .map(|view| Addend::Operand(Operand { memory: view.memory(), at: at(RESIDUAL) }));
        sums[0].device().launch_pointwise(Pointwise::<T, S, D> {
            extents,
            activation: formula.activation,
            derivative: formula.derivative,
            sums: saved(0),
            gate: formula.gated.then(|| saved(1)),
            factor: formula.factor.map(|view| Operand { memory: view.memory(), at: at(FACTOR) }),
            residual: residual.or((formula.earlier == Earlier::Residual).then_some(Addend::Output)),
            out: Output { memory: &mut *memory, at: at(OUT) },
        })
    })
}
