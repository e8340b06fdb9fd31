//! Conversions between sparsefuse and other crates, each behind the feature of its name.
//!
//! | Feature | Dense, through [`AsDense`] | Sparse, through [`AsSparse`] and [`Export`] |
//! | --- | --- | --- |
//! | `ndarray` | Arrays and views of up to six dimensions | |
//! | `faer` | `Mat`, `Col` and their views | `SparseColMat`, `SparseRowMat` and their views |
//! | `sprs` | | `CsMatI` and its views, by rows or by columns |
//! | `nalgebra-sparse` | | `CsrMatrix` and `CscMatrix` |
//!
//! On the CPU an operand is borrowed where its layout allows, and copied where not.

#![cfg_attr(
    not(all(feature = "faer", feature = "ndarray")),
    allow(dead_code, reason = "each feature uses only a part of what they share")
)]

mod dense;
#[cfg(feature = "faer")]
mod from_faer;
#[cfg(feature = "nalgebra-sparse")]
mod from_nalgebra;
#[cfg(feature = "ndarray")]
mod from_ndarray;
#[cfg(feature = "sprs")]
mod from_sprs;
mod sparse;

use std::sync::LazyLock;

pub use dense::{AsDense, AsDenseMut, Dense};
#[cfg(feature = "faer")]
pub use from_faer::{AsFaer, ToFaer};
#[cfg(feature = "ndarray")]
pub use from_ndarray::{AsNdarray, ToNdarray};
pub use sparse::{AsSparse, Export, Sparse, SparseIndex, SparseTarget};
use sparsefuse_backend_cpu::Cpu;
use sparsefuse_pages::try_with_capacity;

/// The conversion calls.
pub mod prelude {
    pub use crate::{AsDense, AsDenseMut, AsSparse, Export};
    #[cfg(feature = "faer")]
    pub use crate::{AsFaer, ToFaer};
    #[cfg(feature = "ndarray")]
    pub use crate::{AsNdarray, ToNdarray};
}

/// Shorter arrays are copied on the calling thread.
const LEAST_SHARED: usize = 1 << 16;

/// Makes views, which then serve on any `Cpu`, and keeps the memory of recent copies: fresh pages
/// take longer than the copying.
static HOST: LazyLock<Cpu> = LazyLock::new(|| Cpu::with_pool_limit(64 << 20));
