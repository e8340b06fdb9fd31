//! The activations on vectors, each within ε·max(1, |x|) of the exact value.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use sparsefuse_core::Activation;

use crate::simd::{Lanes, Scalar, Vector};

/// The approximations' constants for one precision. Polynomials start at their highest power.
struct Precision {
    fraction_bits: u32,
    /// Past ±this, eˣ is as good as infinite or zero, and yet far from overflow and subnormals.
    exp_limit: f64,
    /// (eʳ − 1 − r)/r² for |r| ≤ ln(2)/2.
    exp_series: &'static [f64],
    /// Past this, the normal distribution's tail is below the tolerance.
    tail_limit: f64,
    /// A minimax fit, up to `tail_limit`, to the eighth root of that tail, erfc(t/√2)/2. The root
    /// is flat enough for one short polynomial, so GELU needs neither eˣ nor a division.
    tail_root: &'static [f64],
    /// Its higher terms, if it is long: `tail_root` continues Horner's rule from their value.
    tail_root_head: Option<Adapted>,
}

/// A polynomial in Eve's adapted form (Knuth, TAOCP 4.6.4), which trades half of the multiplications
/// for additions. Many processors add on ports that a matrix product leaves idle.
struct Adapted {
    /// The variable is y = x + `shift`.
    shift: f64,
    /// The sum starts as `line[0]`·y + `line[1]`.
    line: [f64; 2],
    /// Each `[a, b]` turns it into sum·(y² + a) + b.
    stages: &'static [[f64; 2]],
}

/// 1/12! to 1/2!.
const INVERSE_FACTORIALS: [f64; 11] = {
    let (mut series, mut power, mut factorial) = ([0.0; 11], 2, 1.0);
    while power <= 12 {
        factorial *= power as f64;
        series[12 - power] = 1.0 / factorial;
        power += 1;
    }
    series
};

const SINGLE: Precision = Precision {
    fraction_bits: 23,
    exp_limit: 60.0,
    exp_series: INVERSE_FACTORIALS.split_at(6).1,
    tail_limit: 5.25,
    tail_root: &[
        3.744455e-06,
        -4.150796e-05,
        -1.3784061e-05,
        0.0015716385,
        -0.0007226841,
        -0.03190918,
        -0.0914602,
        0.9170041,
    ],
    tail_root_head: None,
};

const DOUBLE: Precision = Precision {
    fraction_bits: 52,
    exp_limit: 600.0,
    exp_series: &INVERSE_FACTORIALS,
    tail_limit: 8.25,
    tail_root: &[
        2.8135417395300476e-05,
        0.0015117357688212434,
        -0.0006776165247959856,
        -0.03192562763040537,
        -0.09145792103336049,
        0.9170040432046713,
    ],
    tail_root_head: Some(Adapted {
        shift: 1.5,
        line: [6.623807506700545e-18, -5.711319975134681e-16],
        stages: &[
            [2989.7284637954385, 1.408668975112807e-12],
            [312.117751137168, 5.2112535719182326e-11],
            [99.22843658940933, 1.7650504061169724e-09],
            [42.19558263896164, 3.573793945623968e-08],
            [21.910710271784318, 4.0343510976788625e-07],
            [2.2388073603112577, 3.885738403114309e-06],
            [-0.08117017578144613, -6.0670142739944566e-05],
        ],
    }),
};

/// ln 2 as a part whose multiples are exact in `f32`, and the rest.
const LN_2_HIGH: f64 = 355.0 / 512.0;
const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;
const _: () = assert!(LN_2_HIGH + LN_2_LOW == LN_2);

impl<V: Vector, const N: usize> Lanes<V, N> {
    const PRECISION: Precision = if V::Scalar::BITS == 32 { SINGLE } else { DOUBLE };

    #[inline(always)]
    pub fn activate(self, activation: Activation) -> Self {
        let (zero, one) = (self.constant(0.0), self.constant(1.0));
        let exponent = match activation {
            Activation::None => return self,
            Activation::Relu => return self.at_least(zero),
            Activation::Gelu => return self.gelu(),
            // (1 + tanh(u))/2 is 1/(1 + e⁻²ᵘ).
            Activation::GeluTanh => {
                let slope = -SQRT_2 * FRAC_2_SQRT_PI;
                self * (self * self).mul_add(self.constant(0.044715 * slope), self.constant(slope))
            }
            Activation::Silu | Activation::Sigmoid => zero - self,
            Activation::Tanh => self + self,
        };
        let limit = self.constant(Self::PRECISION.exp_limit);
        let grown = exponent.at_most(limit).at_least(zero - limit).exp_minus_one();
        let numerator = match activation {
            Activation::Tanh => grown,
            Activation::Sigmoid => (limit - exponent).by_sign(zero, one),
            _ => (limit - exponent).by_sign(zero, self),
        };
        numerator / (grown + self.constant(2.0))
    }

    /// max(x, 0) − |x|·tail(|x|).
    #[inline(always)]
    fn gelu(self) -> Self {
        let (size, positive) = (self.abs(), self.at_least(self.constant(0.0)));
        let near = (self.constant(-0.0) - size).mul_add(size.near_tail(), positive);
        (size - self.constant(Self::PRECISION.tail_limit)).by_sign(near, positive)
    }

    /// The normal distribution's tail past a value that is not negative.
    #[inline(always)]
    pub fn normal_tail(self) -> Self {
        let past = self - self.constant(Self::PRECISION.tail_limit);
        past.by_sign(self.near_tail(), self.constant(0.0))
    }

    /// The same, up to `tail_limit` only.
    #[inline(always)]
    fn near_tail(self) -> Self {
        let root = match Self::PRECISION.tail_root_head {
            Some(head) => self.horner(self.adapted(&head), Self::PRECISION.tail_root),
            None => self.polynomial(Self::PRECISION.tail_root),
        };
        let square = (root * root).in_order();
        let fourth = (square * square).in_order();
        (fourth * fourth).in_order()
    }

    /// eˣ − 1 as 2ⁿ·(eʳ − 1) + (2ⁿ − 1), where x = n·ln 2 + r. It keeps its digits near 0.
    #[inline(always)]
    fn exp_minus_one(self) -> Self {
        let fraction_bits = Self::PRECISION.fraction_bits;
        let exponent_bias = (1u64 << (V::Scalar::BITS - fraction_bits - 2)) - 1;
        // Adding this rounds to an integer, and leaves the exponent field of 2ⁿ in the lowest bits.
        let rounder = self.constant(((3 << (fraction_bits - 1)) + exponent_bias) as f64);
        let rounded = self.mul_add(self.constant(LOG2_E), rounder);
        let (n, power) = (rounded - rounder, rounded.shift_left(fraction_bits));
        let r = n.mul_add(self.constant(-LN_2_LOW), n.mul_add(self.constant(-LN_2_HIGH), self));
        let small = (r * r).mul_add(r.polynomial(Self::PRECISION.exp_series), r);
        power.mul_add(small, power - self.constant(1.0))
    }

    #[inline(always)]
    fn polynomial(self, coefficients: &[f64]) -> Self {
        self.horner(self.constant(coefficients[0]), &coefficients[1..])
    }

    #[inline(always)]
    fn adapted(self, polynomial: &Adapted) -> Self {
        let y = self + self.constant(polynomial.shift);
        let square = (y * y).in_order();
        let mut sum =
            y.mul_add(self.constant(polynomial.line[0]), self.constant(polynomial.line[1]));
        for &[a, b] in polynomial.stages {
            sum = sum.mul_add(square + self.constant(a), self.constant(b)).in_order();
        }
        sum
    }

    #[inline(always)]
    fn horner(self, mut sum: Self, coefficients: &[f64]) -> Self {
        for &coefficient in coefficients {
            sum = sum.mul_add(self, self.constant(coefficient)).in_order();
        }
        sum
    }
}
