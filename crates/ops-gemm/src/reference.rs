//! The naive fused product, in f64. It defines what every kernel computes, and how closely.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

pub use sparsefuse_core::accuracy::Expected;
use sparsefuse_core::accuracy::{Sum, accumulator_roundoff};
use sparsefuse_core::{Activation, DType};

/// No activation is steeper: GELU's slope peaks at 1.13.
const STEEPEST_SLOPE: f64 = 1.2;

/// `activation(x)`, with its limit at either infinity and NaN for NaN.
///
/// ```
/// # use sparsefuse_core::prelude::*;
/// # use sparsefuse_ops_gemm::reference::*;
/// assert_eq!(activate(Activation::Sigmoid, 0.0), 0.5);
/// ```
pub fn activate(activation: Activation, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let gated = |gate: f64| if gate == 0.0 { 0.0 } else { x * gate };
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::None | Activation::Relu => x,
        Activation::Gelu => gated(libm::erfc(-x * FRAC_1_SQRT_2) / 2.0),
        // (1 + tanh(u))/2 is sigmoid(2u), which does not cancel.
        Activation::GeluTanh => gated(sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3)))),
        Activation::Silu => gated(sigmoid(x)),
        Activation::Sigmoid => sigmoid(x),
        Activation::Tanh => x.tanh(),
    }
}

/// The derivative of `activation` at `x`, with its limit at either infinity. ReLU's is 0 at 0.
///
/// NaN gives NaN, except with no activation.
///
/// ```
/// use sparsefuse_core::Activation;
/// use sparsefuse_ops_gemm::reference::slope;
///
/// assert_eq!(slope(Activation::Sigmoid, 0.0), 0.25);
/// ```
pub fn slope(activation: Activation, x: f64) -> f64 {
    // Every slope has reached its limit by here.
    let x = x.clamp(-1e3, 1e3);
    let sigmoid = |x: f64| activate(Activation::Sigmoid, x);
    let bell = |x: f64| sigmoid(x) * sigmoid(-x);
    match activation {
        Activation::None => 1.0,
        Activation::Relu if x.is_nan() => x,
        Activation::Relu => f64::from(x > 0.0),
        Activation::Gelu => {
            libm::erfc(-x * FRAC_1_SQRT_2) / 2.0 + x * (-x * x / 2.0).exp() / TAU.sqrt()
        }
        Activation::GeluTanh => {
            let scaled = |cubic: f64| 2.0 * FRAC_2_PI.sqrt() * (x + cubic * 0.044715 * x.powi(3));
            sigmoid(scaled(1.0)) + scaled(3.0) * bell(scaled(1.0))
        }
        Activation::Silu => sigmoid(x) + x * bell(x),
        Activation::Sigmoid => bell(x),
        Activation::Tanh => 4.0 * bell(2.0 * x),
    }
}

/// The error that a kernel's `activation` may have at `x`: ε·max(1, |x|).
///
/// ```
/// # use sparsefuse_core::prelude::*;
/// # use sparsefuse_ops_gemm::reference::*;
/// assert_eq!(activation_tolerance(DType::F16, Activation::Gelu, 2.0), 2.0 / 2048.0);
/// ```
pub fn activation_tolerance(dtype: DType, activation: Activation, x: f64) -> f64 {
    if matches!(activation, Activation::None | Activation::Relu) || !x.is_finite() {
        return 0.0;
    }
    let bits = match dtype {
        DType::F16 | DType::BF16 => 11,
        DType::F32 => 21,
        DType::F64 => 50,
    };
    x.abs().max(1.0) / (1u64 << bits) as f64
}

/// `activation(alpha·a·weightsᵀ + beta·c + bias) + residual`, on packed row-major host arrays.
///
/// ```
/// use sparsefuse_core::DType;
/// use sparsefuse_ops_gemm::reference::Product;
///
/// let bare = Product::new(DType::F32, [1, 1, 2], &[1.0, 2.0], &[3.0, 4.0]);
/// let expected = Product { bias: Some(&[0.5]), ..bare }.element(0, 0);
/// assert!(expected.accepts(11.5f32) && !expected.accepts(11.501f32));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// The type that the kernel works in. The arrays hold values of this type, widened.
    pub dtype: DType,
    /// `[M, N, K]`.
    pub extents: [usize; 3],
    /// `[M, K]`.
    pub a: &'a [f64],
    /// `[N, K]`.
    pub weights: &'a [f64],
    /// Scales the product.
    pub alpha: f64,
    /// Scales `c`. At 0, `c` is not read.
    pub beta: f64,
    /// `[M, N]`.
    pub c: Option<&'a [f64]>,
    /// `[N]`.
    pub bias: Option<&'a [f64]>,
    /// Applied to the sum of the terms above.
    pub activation: Activation,
    /// `[N, K]`. With it, `alpha·a·gatingᵀ + gating_bias` multiplies the activation's result.
    pub gating: Option<&'a [f64]>,
    /// `[N]`.
    pub gating_bias: Option<&'a [f64]>,
    /// `[M, N]`, added last.
    pub residual: Option<&'a [f64]>,
}

impl<'a> Product<'a> {
    /// The product with no epilogue.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// # use sparsefuse_ops_gemm::reference::*;
    /// let product = Product::new(DType::F32, [1, 1, 2], &[1.0, 2.0], &[3.0, 4.0]);
    /// assert!(product.element(0, 0).accepts(11.0f32));
    /// ```
    pub fn new(dtype: DType, extents: [usize; 3], a: &'a [f64], weights: &'a [f64]) -> Self {
        Self {
            dtype,
            extents,
            a,
            weights,
            alpha: 1.0,
            beta: 1.0,
            c: None,
            bias: None,
            activation: Activation::None,
            gating: None,
            gating_bias: None,
            residual: None,
        }
    }

    /// Every element of the result, row-major.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// # use sparsefuse_ops_gemm::reference::*;
    /// let product = Product::new(DType::F32, [2, 1, 1], &[1.0, 2.0], &[3.0]);
    /// assert!(product.elements().iter().zip([3.0f32, 6.0]).all(|(want, got)| want.accepts(got)));
    /// ```
    ///
    /// # Panics
    ///
    /// If an array is shorter than the extents say.
    pub fn elements(&self) -> Vec<Expected> {
        let [m, n, _] = self.extents;
        (0..m * n).map(|index| self.element(index / n, index % n)).collect()
    }

    /// One element of the result.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// # use sparsefuse_ops_gemm::reference::*;
    /// let product = Product::new(DType::F32, [2, 1, 1], &[1.0, 2.0], &[3.0]);
    /// assert_eq!(product.element(1, 0).value, 6.0);
    /// ```
    ///
    /// # Panics
    ///
    /// If the element lies outside an array.
    pub fn element(&self, row: usize, column: usize) -> Expected {
        let at = |matrix: Option<&[f64]>| matrix.map_or(0.0, |x| x[row * self.extents[1] + column]);
        let roundoff = accumulator_roundoff(self.dtype);
        let c = if self.beta == 0.0 { 0.0 } else { self.beta * at(self.c) };
        let x = self.affine([row, column], self.weights, c, self.bias);
        let mut value = activate(self.activation, x.value);
        let mut error = STEEPEST_SLOPE * x.tolerance
            + activation_tolerance(self.dtype, self.activation, x.value);
        if let Some(gating) = self.gating {
            let factor = self.affine([row, column], gating, 0.0, self.gating_bias);
            error = error * factor.value.abs() + (value.abs() + error) * factor.tolerance;
            value *= factor.value;
            error += roundoff * value.abs();
        }
        value += at(self.residual);
        Expected::new(value, error + roundoff * value.abs())
    }

    /// One element of `alpha·a·weightsᵀ + addend + bias`.
    fn affine(
        &self,
        [row, column]: [usize; 2],
        weights: &[f64],
        addend: f64,
        bias: Option<&[f64]>,
    ) -> Expected {
        let (k, mut sum) = (self.extents[2], Sum::default());
        for (a, weight) in self.a[row * k..][..k].iter().zip(&weights[column * k..][..k]) {
            sum.push(a * weight);
        }
        let sum = sum.expected(self.dtype);
        let terms = [self.alpha * sum.value, addend, bias.map_or(0.0, |bias| bias[column])];
        // A term meets four roundings: of its scale, of its product and of two sums.
        let roundoff = 4.0 * accumulator_roundoff(self.dtype);
        let roundings: f64 = terms.iter().map(|term| roundoff * term.abs()).sum();
        Expected::new(terms.iter().sum(), self.alpha.abs() * sum.tolerance + roundings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_have_their_tabulated_values() {
        let at_one = [1.0, 1.0, 0.841344746, 0.841191991, 0.731058579, 0.731058579, 0.761594156];
        for (activation, value) in Activation::ALL.into_iter().zip(at_one) {
            assert!((activate(activation, 1.0) - value).abs() < 1e-9, "{activation}");
        }
    }

    #[test]
    fn slopes_match_finite_differences() {
        for activation in Activation::ALL {
            for x in (-40..40).map(|step| f64::from(step) / 4.0 + 0.1) {
                let rise = activate(activation, x + 1e-5) - activate(activation, x - 1e-5);
                assert!((slope(activation, x) - rise / 2e-5).abs() < 1e-9, "{activation} at {x}");
            }
        }
    }

    #[test]
    fn activations_reach_their_limits_and_keep_nan() {
        let below = [f64::NEG_INFINITY, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0];
        for (activation, limit) in Activation::ALL.into_iter().zip(below) {
            assert_eq!(activate(activation, f64::NEG_INFINITY), limit, "{activation}");
            assert!(activate(activation, f64::INFINITY) >= 1.0, "{activation}");
            assert!(activate(activation, f64::MAX).is_finite(), "{activation}");
            assert!(activate(activation, f64::NAN).is_nan(), "{activation}");
        }
    }
}
