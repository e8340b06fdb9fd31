use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The function applied to each element of a product, after the bias and before the residual.
///
/// Each maps finite values to finite ones, infinities to its limits and NaN to NaN. GPU kernels
/// receive the discriminant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Activation {
    /// `x`.
    #[default]
    None = 0,
    /// `max(x, 0)`.
    Relu = 1,
    /// `x·(1 + erf(x/√2))/2`.
    Gelu = 2,
    /// `x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2`.
    GeluTanh = 3,
    /// `x/(1 + e⁻ˣ)`.
    Silu = 4,
    /// `1/(1 + e⁻ˣ)`.
    Sigmoid = 5,
    /// `tanh(x)`.
    Tanh = 6,
}

impl Activation {
    /// Every activation.
    pub const ALL: [Self; 7] =
        [Self::None, Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu, Self::Sigmoid, Self::Tanh];

    /// The name that [`FromStr`] reads.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Activation::GeluTanh.name(), "gelu-tanh");
    /// ```
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Relu => "relu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu-tanh",
            Self::Silu => "silu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
        }
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Activation {
    type Err = Error;

    /// Ignores case, `-` and `_`, so `gelu-tanh`, `gelu_tanh` and `GeluTanh` are one name.
    fn from_str(name: &str) -> Result<Self, Error> {
        let letters = |name: &str| name.replace(['-', '_'], "").to_lowercase();
        let known = Self::ALL.into_iter().find(|known| letters(known.name()) == letters(name));
        known.ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid("activation", name, format_args!("one of {names}"))
        })
    }
}
