use super::{Addend, Operand, Output};
use crate::{Activation, Device, Element, Result};

/// A backend's activations on their own, for products that keep their pre-activation.
pub trait PointwiseOps: Device {
    /// Queues the formula. `S` is f32 if `T` has 16 bits, and `T` otherwise.
    fn launch_pointwise<T: Element, S: Element>(
        &self,
        call: Pointwise<'_, T, S, Self>,
    ) -> Result<()>;
}

/// `out = f(sums)·gate·factor + residual`, computed in `S` and rounded once.
///
/// The result of a product, the gradient of its pre-activation and the gradient of its gate are
/// all of this form.
pub struct Pointwise<'a, T: Element, S: Element, D: Device> {
    /// The batches, rows and columns of every operand, each at least 1.
    pub extents: [usize; 3],
    /// The function `f`.
    pub activation: Activation,
    /// Whether `f` is the activation's derivative instead.
    pub derivative: bool,
    /// The pre-activation.
    pub sums: Operand<'a, S, D>,
    /// The second product of the gated form.
    pub gate: Option<Operand<'a, S, D>>,
    /// The gradient of the product's result.
    pub factor: Option<Operand<'a, T, D>>,
    /// Added last.
    pub residual: Option<Addend<'a, T, D>>,
    /// The result.
    pub out: Output<'a, T, D>,
}
