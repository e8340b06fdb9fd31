//! The terms that follow a product, dense or sparse: their checks, and their description.
//!
//! This is for the crates that hold builders. Programs set the terms through those.

use sparsefuse_core::ops::{Addend, Epilogue, Operand, Placement};
use sparsefuse_core::{Activation, Device, Element, Error, Result, Shape, View};

use crate::broadcast::check_broadcasts;

/// What the output's earlier contents stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    /// They are not read.
    Nothing,
    /// They are C.
    C,
    /// They are the residual.
    Residual,
}

/// `activation(alpha·product + beta·c + bias) + residual`, as a builder has collected it.
pub struct EpilogueTerms<'a, T: Element, D: Device> {
    /// Scales the product.
    pub alpha: f64,
    /// Scales C, if it was given.
    pub beta: Option<f64>,
    /// Broadcasts to the output.
    pub c: Option<View<'a, T, D>>,
    /// One value per column.
    pub bias: Option<View<'a, T, D>>,
    /// Applied to the sum of the terms above.
    pub activation: Activation,
    /// Broadcasts to the output.
    pub residual: Option<View<'a, T, D>>,
}

impl<'a, T: Element, D: Device> EpilogueTerms<'a, T, D> {
    /// The bare product.
    pub const NONE: Self = Self {
        alpha: 1.0,
        beta: None,
        c: None,
        bias: None,
        activation: Activation::None,
        residual: None,
    };

    /// Checks the terms against an output of `shape` that has `n` columns.
    #[inline]
    pub fn check(&self, shape: &Shape, n: usize, earlier: Earlier) -> Result<()> {
        check_bias("bias", self.bias.as_ref(), n)?;
        let addends = [
            ("c", &self.c, Earlier::C, "update"),
            ("residual", &self.residual, Earlier::Residual, "add_into"),
        ];
        for (name, addend, role, call) in addends {
            let Some(addend) = addend else { continue };
            if earlier == role {
                let expected = format_args!("none, since {call} takes it from the output");
                return Err(Error::invalid(name, "an operand", expected));
            }
            check_broadcasts(name, addend.layout().shape(), shape)?;
        }
        if let Some(beta) = self.beta.filter(|&beta| beta != 0.0 && !self.has_c(earlier)) {
            let expected = "a C, from c() or update()";
            return Err(Error::invalid("beta", format_args!("{beta} with no C"), expected));
        }
        Ok(())
    }

    /// Whether there is a C, as an operand or in the output.
    #[inline]
    pub fn has_c(&self, earlier: Earlier) -> bool {
        self.c.is_some() || earlier == Earlier::C
    }

    /// The checked terms for `n` columns. `c_at` and `residual_at` say where those operands lie.
    #[inline(always)]
    pub fn describe(
        &self,
        n: usize,
        earlier: Earlier,
        c_at: impl FnOnce(&View<'a, T, D>) -> Placement,
        residual_at: impl FnOnce(&View<'a, T, D>) -> Placement,
    ) -> Epilogue<'a, T, D> {
        let beta = if self.has_c(earlier) { self.beta.unwrap_or(1.0) } else { 0.0 };
        let c = addend(self.c.as_ref(), c_at, earlier == Earlier::C);
        Epilogue {
            alpha: self.alpha,
            beta,
            c: c.filter(|_| beta != 0.0),
            bias: self.bias.as_ref().map(|bias| bias_operand(bias, n)),
            activation: self.activation,
            residual: addend(self.residual.as_ref(), residual_at, earlier == Earlier::Residual),
        }
    }
}

#[inline(always)]
fn addend<'a, T: Element, D: Device>(
    view: Option<&View<'a, T, D>>,
    at: impl FnOnce(&View<'a, T, D>) -> Placement,
    from_output: bool,
) -> Option<Addend<'a, T, D>> {
    view.map(|view| Addend::Operand(Operand { memory: view.memory(), at: at(view) }))
        .or(from_output.then_some(Addend::Output))
}

/// Fails unless the output has the `expected` shape.
#[inline]
pub fn check_output(found: &Shape, expected: &Shape) -> Result<()> {
    check_shape("out", found, expected)
}

/// Fails unless `operand` has the `expected` shape.
#[inline]
pub fn check_shape(operand: &'static str, found: &[usize], expected: &[usize]) -> Result<()> {
    if found.iter().eq(expected.iter()) {
        return Ok(());
    }
    Err(Error::invalid(operand, format_args!("shape {found:?}"), format_args!("{expected:?}")))
}

#[inline]
pub(crate) fn check_bias<T: Element, D: Device>(
    name: &'static str,
    bias: Option<&View<'_, T, D>>,
    n: usize,
) -> Result<()> {
    let Some(bias) = bias.filter(|bias| *bias.layout().shape() != [n]) else { return Ok(()) };
    Err(Error::invalid(name, format_args!("shape {:?}", bias.shape()), format_args!("[{n}]")))
}

#[inline]
pub(crate) fn bias_operand<'a, T: Element, D: Device>(
    bias: &View<'a, T, D>,
    n: usize,
) -> Operand<'a, T, D> {
    let (offset, stride) = (bias.layout().offset(), bias.layout().strides()[0]);
    Operand { memory: bias.memory(), at: Placement::new(offset, [1, 1, n], [0, 0, stride]) }
}
