use std::fmt::Display;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operand or option breaks the call's contract.
    #[error("{operand}: found {found}, expected {expected}")]
    Invalid {
        /// The operand or option at fault.
        operand: &'static str,
        /// What it has.
        found: String,
        /// What the call needs.
        expected: String,
    },
    /// The call is valid, but this device or the forced kernel cannot run it.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// An allocation failed. The device stays usable.
    #[error("out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// The size asked for, or `usize::MAX` if even that overflows.
        bytes: usize,
    },
    /// There is no such device, or no driver for it.
    #[error("no device: {0}")]
    NoDevice(String),
    /// The driver reported a fault, or the device was lost.
    #[error("device error: {0}")]
    Device(String),
    /// The caller's progress function stopped the call.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// An [`Error::Invalid`].
    ///
    /// ```
    /// # use sparsefuse_core::{Error, try_filled};
    /// assert_eq!(Error::invalid("bias", 3, 4).to_string(), "bias: found 3, expected 4");
    /// ```
    #[cold]
    pub fn invalid(operand: &'static str, found: impl Display, expected: impl Display) -> Self {
        Self::Invalid { operand, found: found.to_string(), expected: expected.to_string() }
    }

    /// An [`Error::OutOfMemory`] for `len` values of `T`.
    ///
    /// ```
    /// # use sparsefuse_core::{Error, try_filled};
    /// assert_eq!(Error::out_of_memory::<f32>(10), Error::OutOfMemory { bytes: 40 });
    /// ```
    #[cold]
    pub fn out_of_memory<T>(len: usize) -> Self {
        Self::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) }
    }
}

/// `vec![value; len]` that reports exhausted memory instead of aborting.
///
/// ```
/// # use sparsefuse_core::{Error, try_filled};
/// assert_eq!(try_filled(7, 2), Ok(vec![7, 7]));
/// assert!(try_filled(7, usize::MAX).is_err());
/// ```
pub fn try_filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::out_of_memory::<T>(len))?;
    values.resize(len, value);
    Ok(values)
}
