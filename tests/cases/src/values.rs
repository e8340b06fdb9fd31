//! Host vectors whose element type is known only at run time.

use std::any::Any;

use sparsefuse_core::{DType, Element, with_element};

/// A `Vec<T>` for some [`Element`].
pub struct Values {
    dtype: DType,
    vec: Box<dyn Any + Send + Sync>,
}

impl Values {
    pub fn new<T: Element>(vec: Vec<T>) -> Self {
        Self { dtype: T::DTYPE, vec: Box::new(vec) }
    }

    /// Rounds each value. Quiet NaNs keep their sign and leading payload bits.
    pub fn narrow(dtype: DType, values: &[f64]) -> Self {
        with_element!(dtype, T => {
            Self::new(values.iter().map(|&value| <T as Element>::from_f64(value)).collect())
        })
    }

    pub fn widen(&self) -> Vec<f64> {
        with_element!(self.dtype, T => {
            self.as_slice::<T>().iter().map(|&value| Element::to_f64(value)).collect()
        })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn as_slice<T: Element>(&self) -> &[T] {
        self.vec.downcast_ref::<Vec<T>>().expect("values of the subject's type")
    }

    pub fn into_vec<T: Element>(self) -> Vec<T> {
        *self.vec.downcast().expect("values of the subject's type")
    }
}

/// The nearest value of `dtype`.
pub fn round(dtype: DType, value: f64) -> f64 {
    with_element!(dtype, T => Element::to_f64(<T as Element>::from_f64(value)))
}

/// The largest finite value of `dtype`.
pub fn largest(dtype: DType) -> f64 {
    with_element!(dtype, T => Element::to_f64(T::MAX))
}

/// The distance from 1 to the next value of `dtype`.
pub fn epsilon(dtype: DType) -> f64 {
    with_element!(dtype, T => Element::to_f64(T::EPSILON))
}

/// A NaN that arithmetic does not make, for memory that must be neither used nor changed.
pub fn poison<T: Element>() -> T {
    // An optimiser that narrows a constant NaN may keep other bits than the processor does.
    T::from_f64(std::hint::black_box(f64::from_bits(0xFFFA_A000_0000_0000)))
}

#[inline]
pub fn same_bits<T: Element>(left: T, right: T) -> bool {
    bytemuck::bytes_of(&left) == bytemuck::bytes_of(&right)
}

/// Either sign, with a full significand, and far enough from zero to stay normal in f16 when scaled.
pub fn random() -> f64 {
    let uniform = 2.0 * fastrand::f64() - 1.0;
    uniform + (1.0 / 64.0f64).copysign(uniform)
}

/// Any one of `choices`.
pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}
