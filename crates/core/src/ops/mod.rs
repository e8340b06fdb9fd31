//! The boundary between builders and backends: the op traits, and the descriptions they receive.
//!
//! The `ops-*` crates check a call and then describe it with these plain structs. A backend trusts
//! the description, bounds included, so no crate that programs depend on re-exports the structs.
//! [`Backend`](crate::Backend) lets any program call the methods, so each one that a backend must
//! trust takes such a struct.

mod csr;
mod gemm;
mod operand;
mod pointwise;
mod sparse24;
mod spgemm;

pub use csr::{CsrOps, CsrSum, PatternBuffers, ScaleRows, Spmm};
pub use gemm::{Addend, Epilogue, Gating, Gemm, GemmOps, GemmOutput, GemmWeights, Packed};
pub use operand::{Matrix, MatrixMut, Operand, Output, Placement, output_memory};
pub use pointwise::{Pointwise, PointwiseOps};
pub use sparse24::{Exchange, Ranking, Sparse24Ops};
pub use spgemm::{
    Algorithm, CsrArrays, CsrBuffers, CsrPattern, Filter, Gather, Spgemm, SpgemmOps, TopK,
    Transposed,
};
