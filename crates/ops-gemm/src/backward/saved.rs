//! The forward call that keeps its pre-activation.

use std::fmt;

use sparsefuse_core::ops::{GemmOps, PointwiseOps};
use sparsefuse_core::{
    Activation, Device, Element, Error, Result, Shape, Tensor, View, ViewMut, try_filled,
};

use super::Backward;
use super::sums::{Formula, Sums, resize};
use crate::Matmul;
use crate::epilogue::{Earlier, EpilogueTerms, check_output, check_shape};
use crate::terms::{Terms, weights_shape};

/// What a product keeps for its backward pass. It borrows none of the operands.
///
/// It holds the pre-activation and its gradient, and those of the gate. For f16 and bf16 the
/// pre-activation is in f32. A product with neither activation nor gate needs none of them.
/// Steps of the same shape reuse the memory.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// let dev = Cpu::new();
/// let x = dev.upload(&[1.0f32, 2.0], [1, 2])?;
/// let mut w = dev.upload(&[3.0, 4.0, -5.0, 1.0], [2, 2])?;
/// let mut saved = Saved::new();
///
/// let y = dev.matmul(&x, w.t()).activation(Activation::Relu).run_saving(&mut saved)?;
/// assert_eq!(y.to_vec()?, [11.0, 0.0]);
///
/// let dy = dev.upload(&[1.0, 1.0], [1, 2])?;
/// let back = saved.backward(&dy)?;
/// assert_eq!(back.grad_a(w.t()).run()?.to_vec()?, [3.0, 4.0]);
/// back.grad_b(&x).t().scale(-0.5).add_into(&mut w)?; // a step of gradient descent
/// assert_eq!(w.to_vec()?, [2.5, 3.0, -5.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Saved<T: Element, D: Device> {
    /// Absent until a forward call has succeeded.
    forward: Option<Forward<D>>,
    sums: Sums<T, D>,
    gradients: Vec<Tensor<T, D>>,
    /// One for each row. A product with them sums the columns of a gradient.
    ones: Option<Tensor<T, D>>,
}

/// The shapes and options of a forward call.
#[derive(Debug)]
pub(super) struct Forward<D> {
    pub device: D,
    pub a: Shape,
    pub b: Shape,
    pub out: Shape,
    pub alpha: f64,
    pub activation: Activation,
    pub gated: bool,
    /// Whether the product has a bias, and whether its gate has.
    pub biases: [bool; 2],
    pub allow_tf32: bool,
}

impl<D> Forward<D> {
    /// How many pre-activations the backward pass needs.
    fn kept(&self) -> usize {
        if self.gated { 2 } else { usize::from(self.activation != Activation::None) }
    }
}

impl<T: Element, D: Device> Saved<T, D> {
    /// Nothing saved yet, and no memory.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dy = Cpu::new().zeros::<f32>([1, 1])?;
    /// assert!(Saved::new().backward(&dy).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new() -> Self {
        Self { forward: None, sums: Sums::new(), gradients: Vec::new(), ones: None }
    }
}

impl<T: Element, D: GemmOps + PointwiseOps> Saved<T, D> {
    /// Queues the step back through the activation, from `dy`, the gradient of the result.
    ///
    /// The pre-activation stays, so this may be called again with another `dy`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (zero, dy) = (dev.zeros::<f32>([1, 1])?, dev.upload(&[8.0], [1, 1])?);
    /// let (bias, mut saved) = (dev.zeros([1])?, Saved::new());
    /// dev.matmul(&zero, &zero).bias(&bias).activation(Activation::Sigmoid).run_saving(&mut saved)?;
    /// assert_eq!(saved.backward(&dy)?.grad_bias().run()?.to_vec()?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn backward<'a>(&'a mut self, dy: impl Into<View<'a, T, D>>) -> Result<Backward<'a, T, D>> {
        let dy = dy.into();
        let forward = self.forward.as_ref().ok_or_else(|| {
            Error::invalid("saved", "no product", "one from a run_saving() that succeeded")
        })?;
        let Forward { ref device, out, activation, gated, .. } = *forward;
        check_shape("dy", &dy.shape(), &out)?;

        resize(&mut self.gradients, device, out, forward.kept())?;
        let scaled = || Formula { factor: Some(dy), ..Formula::new(activation) };
        let formulas = [Formula { derivative: true, gated, ..scaled() }, scaled()];
        for (formula, gradient) in formulas.into_iter().zip(&mut self.gradients) {
            self.sums.finish(formula, gradient.view_mut())?;
        }

        let rows = out.count() / out[out.len() - 1].max(1);
        let has_enough = self.ones.as_ref().is_some_and(|ones| ones.shape()[0] >= rows);
        if forward.biases.contains(&true) && !has_enough {
            self.ones = Some(device.upload(&try_filled(T::from_f64(1.0), rows)?, [rows])?);
        }
        let gradient = |index: usize| self.gradients.get(index).map(Tensor::view);
        Ok(Backward {
            forward,
            main: gradient(0).unwrap_or(dy),
            gate: gradient(1),
            ones: self.ones.as_ref(),
        })
    }
}

impl<T: Element, D: Device> Default for Saved<T, D> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Element, D: Device> fmt::Debug for Saved<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Saved").field(&T::DTYPE).field(&self.forward).finish()
    }
}

impl<T: Element, D: GemmOps + PointwiseOps> Matmul<'_, T, D> {
    /// As [`run`](Self::run), and keeps in `saved` what the backward pass needs.
    ///
    /// The activation runs as a kernel of its own. The result is still rounded once.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[-1.0f32, 2.0], [2, 1])?;
    /// let mut saved = Saved::new();
    /// let y = dev.matmul(&x, x.t()).activation(Activation::Relu).run_saving(&mut saved)?;
    /// assert_eq!(y.to_vec()?, [1.0, 0.0, 0.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_saving(&self, saved: &mut Saved<T, D>) -> Result<Tensor<T, D>> {
        saved.forward = None;
        let (device, shape) = (self.terms.device, self.terms.check(Earlier::Nothing)?);
        let mut out = Tensor::allocate(device, shape)?;
        self.run_saving_into(saved, &mut out)?;
        Ok(out)
    }

    /// As [`run_into`](Self::run_into), and keeps in `saved` what the backward pass needs.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[-1.0f32, 2.0], [2, 1])?;
    /// let (mut saved, mut y) = (Saved::new(), dev.zeros([2, 2])?);
    /// dev.matmul(&x, x.t()).activation(Activation::Relu).run_saving_into(&mut saved, &mut y)?;
    /// assert_eq!(y.to_vec()?, [1.0, 0.0, 0.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_saving_into<'o>(
        &self,
        saved: &mut Saved<T, D>,
        out: impl Into<ViewMut<'o, T, D>>,
    ) -> Result<()> {
        self.save(saved, out.into())
    }

    fn save(&self, saved: &mut Saved<T, D>, out: ViewMut<'_, T, D>) -> Result<()> {
        saved.forward = None;
        let terms = &self.terms;
        let Terms { device, allow_tf32, .. } = *terms;
        let EpilogueTerms { alpha, bias, activation, residual, .. } = terms.epilogue;
        let forward = Forward {
            device: device.clone(),
            out: terms.check(Earlier::Nothing)?,
            a: terms.a.shape(),
            b: weights_shape(&terms.b)?,
            alpha,
            activation,
            gated: terms.b2.is_some(),
            biases: [bias.is_some(), terms.bias2.is_some()],
            allow_tf32,
        };
        check_output(&out.shape(), &forward.out)?;
        saved.sums.resize(device, forward.out, forward.kept())?;
        if forward.kept() == 0 {
            self.launch(out, Earlier::Nothing)?;
        } else {
            let gate = terms.b2.map(|b2| (b2, terms.bias2));
            for (index, (b, bias)) in [(terms.b, bias)].into_iter().chain(gate).enumerate() {
                let (activation, residual) = (Activation::None, None);
                let epilogue = EpilogueTerms { bias, activation, residual, ..terms.epilogue };
                let affine = Terms { b, b2: None, bias2: None, epilogue, ..*terms };
                saved.sums.fill(index, Matmul::new(affine), Earlier::Nothing)?;
            }
            let formula = Formula { gated: forward.gated, residual, ..Formula::new(activation) };
            saved.sums.finish(formula, out)?;
        }
        saved.forward = Some(forward);
        Ok(())
    }
}
