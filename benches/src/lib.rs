//! What the benchmarks share: sparse inputs, and the cases that the peer scripts ask for.

pub mod cases;
mod dense_cases;
#[cfg(feature = "gemm-peer")]
mod gemm_peer;
#[path = "../../crates/sparsefuse/examples/names/made_up.rs"]
mod made_up;
pub mod matrices;
mod sparse_cases;
mod spmm_cases;
pub mod strided;
pub mod surroundings;
#[path = "../../crates/sparsefuse/examples/names/tf_idf.rs"]
mod tf_idf;

/// A result whose error is only ever printed.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
