//! Matrix Market files, plain or compressed, read and written on all cores.
//!
//! ```
//! use sparsefuse_formats::matrix_market::{self, Compression};
//!
//! let text = "%%MatrixMarket matrix coordinate real symmetric\n2 2 2\n1 1 0.1\n2 1 -3\n";
//! let matrix = matrix_market::read_from::<f64>(text.as_bytes())?;
//! assert_eq!(matrix.values(), [0.1, -3.0, -3.0]);
//!
//! let mut written = Vec::new();
//! matrix_market::write_to(&mut written, &matrix, Compression::None)?;
//! assert!(written.ends_with(b"general\n2 2 3\n1 1 0.1\n1 2 -3\n2 1 -3\n"));
//! # Ok::<(), sparsefuse_formats::FileError>(())
//! ```

mod assemble;
mod decode;
mod entries;
mod header;
mod read;
mod text;
mod write;

pub use read::{read, read_from};
pub use write::{BlockWriter, Compression, write, write_to};
