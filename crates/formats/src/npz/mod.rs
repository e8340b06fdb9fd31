//! Sparse matrices in the `.npz` files of SciPy's `save_npz` and `load_npz`: zip archives of NumPy
//! arrays.
//!
//! ```
//! use sparsefuse_formats::npz::{self, Compression};
//! use sparsefuse_ops_sparse::CsrMatrix;
//!
//! let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[0.5, -3.0])?;
//! let mut written = Vec::new();
//! npz::write_to(&mut written, &matrix, Compression::Deflate)?;
//! assert_eq!(npz::read_from::<f64>(std::io::Cursor::new(written))?, matrix);
//! # Ok::<(), sparsefuse_formats::FileError>(())
//! ```

mod archive;
mod header;
mod read;
mod write;

pub use read::{read, read_from};
pub use write::{BlockWriter, Compression, write, write_to};
