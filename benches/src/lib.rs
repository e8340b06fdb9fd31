//! What the benchmarks share: sparse inputs, and the cases that the peer scripts ask for.

pub mod cases;
mod dense_cases;
#[cfg(feature = "gemm-peer")]
mod gemm_peer;
pub mod matrices;
mod names;
mod sparse_cases;
pub mod strided;
pub mod surroundings;

/// A result whose error is only ever printed.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
