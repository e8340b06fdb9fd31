//! The boundary between builders and backends: the op traits, and the descriptions they receive.
//!
//! The `ops-*` crates check a call and then describe it with these plain structs. A backend trusts
//! the description, bounds included, so no crate that programs depend on re-exports the structs.
//! [`Backend`](crate::Backend) lets any program call the methods, so each one that a backend must
//! trust takes such a struct.
//!
//! The builders prune weights and expand them again like this:
//!
//! ```
//! # use sparsefuse_backend_cpu::prelude::*;
//! use sparsefuse_core::ops::{Matrix, MatrixMut, Ranking, Sparse24Ops};
//!
//! let dev = Cpu::new();
//! let (w, mut out) = (dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?, dev.zeros([1, 4])?);
//! let packed = dev.launch_prune24(Matrix::new("weights", w.view())?, Ranking::Magnitude)?;
//! dev.launch_decompress24::<f32>(&packed, MatrixMut::new("out", out.view_mut())?)?;
//! assert_eq!(out.to_vec()?, [0.0, -3.0, 2.0, 0.0]);
//! # Ok::<(), Error>(())
//! ```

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
