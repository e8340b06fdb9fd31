//! The files that sparsefuse reads and writes.

#![forbid(unsafe_code)]

mod error;
pub mod matrix_market;
mod output;

pub use error::{FileError, Result};
pub use output::OutputFile;
