//! 2:4 weights and CSR products of sparsefuse: builders, checks and naive references.

#![forbid(unsafe_code)]

mod algebra;
mod csr;
mod csr_import;
mod csr_matrix;
mod csr_sort;
mod pattern;
mod prune24;
pub mod reference;
pub mod schedule;
mod sparse24;
mod sparse24_matrix;
mod spgemm;

pub use algebra::{CsrExt, CsrSum, Diagonal, ScaleRows, Spmm};
pub use csr::{Csr, CsrView};
pub use csr_matrix::CsrMatrix;
pub use prune24::Prune24;
pub use sparse24::{Sparse24, Sparse24Ext};
pub use sparse24_matrix::Sparse24Matrix;
pub use spgemm::{RowBlock, RowBlocks, Spgemm, SpgemmExt, SpgemmPlan};

/// The names that 2:4 weights and CSR products need.
pub mod prelude {
    pub use crate::{
        Csr, CsrExt, CsrMatrix, CsrSum, CsrView, Diagonal, Prune24, RowBlock, RowBlocks, ScaleRows,
        Sparse24, Sparse24Ext, Sparse24Matrix, Spgemm, SpgemmExt, SpgemmPlan, Spmm,
    };
}
