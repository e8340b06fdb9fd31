//! How far a computed value may lie from a naive reference.

use crate::{DType, Element, bf16, f16};

/// A sum of products, in f64.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    value: f64,
    magnitude: f64,
    terms: usize,
}

impl Sum {
    /// Adds one product.
    ///
    /// ```
    /// # use sparsefuse_core::{DType, accuracy::*};
    /// let mut sum = Sum::default();
    /// sum.push(1.5);
    /// sum.push(2.0);
    /// assert_eq!(sum.expected(DType::F32).value, 3.5);
    /// ```
    #[inline]
    pub fn push(&mut self, product: f64) {
        self.value += product;
        self.magnitude += product.abs();
        self.terms += 1;
    }

    /// The sum as a kernel for `dtype` may accumulate it, in any order.
    ///
    /// Errors of random sign grow with √K. Those of tensor cores, which truncate, follow the sum's
    /// sign and grow with K. The worst case for every term, K·Σ|products|, would hide a lost term.
    ///
    /// ```
    /// # use sparsefuse_core::{DType, accuracy::*};
    /// let mut sum = Sum::default();
    /// sum.push(1.0);
    /// assert!(sum.expected(DType::F64).tolerance < sum.expected(DType::F32).tolerance);
    /// ```
    pub fn expected(&self, dtype: DType) -> Expected {
        let (roundoff, terms) = (accumulator_roundoff(dtype), self.terms as f64);
        let random = roundoff * 4.0 * terms.sqrt() * self.magnitude;
        Expected::new(self.value, random + roundoff * terms * self.value.abs())
    }
}

/// The relative error of one rounding in the type that sums products of `dtype`.
///
/// ```
/// # use sparsefuse_core::{DType, accuracy::*};
/// assert_eq!(accumulator_roundoff(DType::BF16), accumulator_roundoff(DType::F32));
/// ```
pub fn accumulator_roundoff(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::EPSILON / 2.0 } else { f64::from(f32::EPSILON) / 2.0 }
}

/// One element of a reference result, before it is rounded to its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expected {
    /// The value in f64.
    pub value: f64,
    /// The error allowed before the final rounding.
    pub tolerance: f64,
}

impl Expected {
    /// Infinities and NaN have no tolerance.
    ///
    /// ```
    /// # use sparsefuse_core::{DType, accuracy::*};
    /// assert_eq!(Expected::new(f64::INFINITY, 0.1).tolerance, 0.0);
    /// ```
    pub fn new(value: f64, tolerance: f64) -> Self {
        Self { value, tolerance: if value.is_finite() { tolerance } else { 0.0 } }
    }

    /// Whether `actual` is one rounding of a value within the tolerance. Subnormals may flush.
    ///
    /// ```
    /// # use sparsefuse_core::{DType, accuracy::*};
    /// let expected = Expected::new(1.0, 0.1);
    /// assert!(expected.accepts(1.05f32) && !expected.accepts(1.2f32));
    /// ```
    pub fn accepts<T: Element>(&self, actual: T) -> bool {
        if self.value.is_nan() {
            return actual.to_f64().is_nan();
        }
        let (low, high) = (self.value - self.tolerance, self.value + self.tolerance);
        (T::from_f64(low)..=T::from_f64(high)).contains(&actual)
            || (actual.magnitude_bits() == 0
                && self.value.abs() - self.tolerance < smallest_normal(T::DTYPE))
    }
}

fn smallest_normal(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::MIN_POSITIVE.into(),
        DType::BF16 => bf16::MIN_POSITIVE.into(),
        DType::F32 => f32::MIN_POSITIVE.into(),
        DType::F64 => f64::MIN_POSITIVE,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_roundings_of_the_interval_are_accepted() {
        let near_one = Expected::new(1.0001, 1e-6);
        assert!(near_one.accepts(f16::ONE));
        assert!(!near_one.accepts(f16::ONE + f16::EPSILON));
        assert!(!near_one.accepts(1.0f32) && !near_one.accepts(f32::NAN));
        assert!(Expected::new(7e4, 1.0).accepts(f16::INFINITY));
        assert!(!Expected::new(f64::INFINITY, f64::NAN).accepts(f64::MAX));
        assert!(Expected::new(f64::NAN, 0.0).accepts(f32::NAN));
        assert!(!Expected::new(f64::NAN, 0.0).accepts(0.0f32));
    }

    #[test]
    fn a_long_sum_still_shows_a_lost_term() {
        let mut sum = Sum::default();
        (0..8192).for_each(|term| sum.push(if term % 2 == 0 { 0.25 } else { -0.25 }));
        assert!(!sum.expected(DType::F32).accepts(0.25f32));
    }
}
