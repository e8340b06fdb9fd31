//! The files that sparsefuse reads and writes: [`matrix_market`] and [`npz`] for sparse
//! matrices, and [`safetensors`] for dense and 2:4 weights.

#![forbid(unsafe_code)]

mod blocks;
mod error;
mod limits;
pub mod matrix_market;
pub mod npz;
mod output;
pub mod safetensors;

pub use error::{FileError, Result};
pub use output::OutputFile;
