use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::Error;

/// An element type, named at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl DType {
    /// Every element type.
    pub const ALL: [Self; 4] = [Self::F16, Self::BF16, Self::F32, Self::F64];

    /// Bytes per element.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(DType::BF16.size(), 2);
    /// ```
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The Rust type's name.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(DType::BF16.name(), "bf16");
    /// ```
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|dtype| dtype.name() == name);
        known.ok_or_else(|| Error::invalid("dtype", name, "f16, bf16, f32 or f64"))
    }
}

/// Evaluates `$body` with the type `$element` bound to the one that a [`DType`] names.
///
/// ```
/// use sparsefuse_core::{DType, with_element};
///
/// assert_eq!(with_element!(DType::BF16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F16 => {
                type $element = $crate::f16;
                $body
            }
            $crate::DType::BF16 => {
                type $element = $crate::bf16;
                $body
            }
            $crate::DType::F32 => {
                type $element = f32;
                $body
            }
            $crate::DType::F64 => {
                type $element = f64;
                $body
            }
        }
    };
}

mod sealed {
    pub trait Sealed {}
}

/// A value that device memory can hold: an [`Element`], `u8`, `u32` or `u64`.
pub trait Plain:
    bytemuck::Pod + fmt::Debug + Default + PartialEq + Send + Sync + sealed::Sealed
{
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        impl sealed::Sealed for $type {}
        impl Plain for $type {}
    )*};
}
plain!(f16, bf16, f32, f64, u8, u32, u64);

/// A matrix element: [`f16`](struct@f16), [`bf16`], `f32` or `f64`.
pub trait Element: Plain + fmt::Display + PartialOrd {
    /// This type's name at run time.
    const DTYPE: DType;

    /// The nearest value of this type.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(<bf16 as Element>::from_f64(1.001), bf16::ONE);
    /// ```
    fn from_f64(value: f64) -> Self;

    /// The same value, exactly.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(0.5f32.to_f64(), 0.5);
    /// ```
    fn to_f64(self) -> f64;

    /// The bits with the sign cleared. They order values by magnitude, with NaN above infinity.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert!((-2.0f32).magnitude_bits() > 1.0f32.magnitude_bits());
    /// ```
    fn magnitude_bits(self) -> u64;
}

/// Narrows by rounding to odd, so that a second rounding to 16 bits equals a single one.
#[inline]
fn to_odd_f32(value: f64) -> f32 {
    let nearest = value as f32;
    if !nearest.is_finite() || f64::from(nearest) == value {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

macro_rules! element {
    ($type:ty, $dtype:ident, $narrow:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn from_f64(value: f64) -> Self {
                $narrow(value)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                self.into()
            }

            #[inline]
            fn magnitude_bits(self) -> u64 {
                (self.to_bits() << 1 >> 1).into()
            }
        }
    };
}
element!(f16, F16, |value| f16::from_f32(to_odd_f32(value)));
element!(bf16, BF16, |value| bf16::from_f32(to_odd_f32(value)));
element!(f32, F32, |value| value as f32);
element!(f64, F64, |value| value);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrowing_to_16_bits_rounds_once() {
        let nudge = 2f64.powi(-40);
        let f16_tie = 1.0 + 2f64.powi(-11);
        assert_eq!(<f16 as Element>::from_f64(f16_tie), f16::ONE);
        assert_eq!(<f16 as Element>::from_f64(f16_tie + nudge), f16::ONE + f16::EPSILON);
        let bf16_tie = 1.0 + 3.0 * 2f64.powi(-8);
        assert_eq!(<bf16 as Element>::from_f64(bf16_tie - nudge), bf16::ONE + bf16::EPSILON);
    }

    #[test]
    fn magnitude_ignores_the_sign_and_ranks_nan_highest() {
        assert_eq!((-0.0f32).magnitude_bits(), 0);
        assert!((-2.0f64).magnitude_bits() > 1.0f64.magnitude_bits());
        assert!(f16::NAN.magnitude_bits() > f16::NEG_INFINITY.magnitude_bits());
    }
}
