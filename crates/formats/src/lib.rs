//! The files that sparsefuse reads and writes: [`matrix_market`] for sparse matrices, and
//! [`safetensors`] for dense and 2:4 weights.

#![forbid(unsafe_code)]

mod error;
pub mod matrix_market;
mod output;
pub mod safetensors;

pub use error::{FileError, Result};
pub use output::OutputFile;
