//! Dense and 2:4 weights in safetensors files, read and written one tensor at a time.
//!
//! ```
//! use sparsefuse_formats::safetensors::{Reader, save_sparse24};
//! use sparsefuse_ops_sparse::Sparse24Matrix;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("weights.safetensors");
//! let weights = Sparse24Matrix::new([1, 8], vec![-3.0f32, 2.0, 0.3, 0.4], vec![0xC6])?;
//! save_sparse24(&path, &[("up.weight", &weights)])?;
//! assert_eq!(Reader::open(&path)?.read_sparse24::<f32>("up.weight")?, weights);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checkpoint;
mod checkpoint_writer;
mod config;
mod header;
mod reader;
mod sparse24;
mod writer;

use std::collections::{BTreeMap, HashMap, hash_map};
use std::fmt;
use std::path::Path;

pub use ::safetensors::Dtype as StoredType;
pub use checkpoint::{Checkpoint, Entry};
pub use checkpoint_writer::CheckpointWriter;
pub use reader::Reader;
pub use sparse24::{SPARSE24_VERSION, SPARSE24_VERSION_KEY, save_sparse24};
use sparsefuse_core::{DType, Error};
pub use writer::Writer;

use crate::{FileError, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are copied as little-endian bytes");

/// Our limit on the bytes of a header or an index. The format allows four times as many, but an
/// error that quotes the text can take a dozen times its size.
const MAX_HEADER: u64 = 25_000_000;

/// Our limit on the tensors, and on the free-form strings, of one header or index.
const MAX_ENTRIES: usize = 250_000;

/// How much of a tensor passes through memory at a time.
const CHUNK_BYTES: usize = 1 << 20;

/// The free-form strings in a file's header.
pub type Metadata = BTreeMap<String, String>;

/// What a file's header says of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// The tensor's key.
    pub name: String,
    /// The type of its elements.
    pub stored_type: StoredType,
    /// Its extents, outermost first.
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// A tensor of one of sparsefuse's element types.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// assert_eq!(TensorSpec::new("w", DType::BF16, [2, 3]).stored_type, StoredType::BF16);
    /// ```
    pub fn new(name: impl Into<String>, dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self { name: name.into(), stored_type: stored_type(dtype), shape: shape.as_ref().to_vec() }
    }

    /// The element type, if sparsefuse computes in it.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// assert_eq!(TensorSpec::new("w", DType::BF16, [2, 3]).dtype(), Some(DType::BF16));
    /// ```
    pub fn dtype(&self) -> Option<DType> {
        DType::ALL.into_iter().find(|&dtype| stored_type(dtype) == self.stored_type)
    }

    /// The size of the data, or `usize::MAX / 8` if that overflows.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// assert_eq!(TensorSpec::new("w", DType::BF16, [2, 3]).bytes(), 12);
    /// ```
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.stored_type.bitsize(), |bits, &n| bits.saturating_mul(n)) / 8
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` as {} {:?}", self.name, self.stored_type, self.shape)
    }
}

fn stored_type(dtype: DType) -> StoredType {
    match dtype {
        DType::F16 => StoredType::F16,
        DType::BF16 => StoredType::BF16,
        DType::F32 => StoredType::F32,
        DType::F64 => StoredType::F64,
    }
}

/// A map by tensor name, in which no name may come twice.
fn unique<T>(items: impl Iterator<Item = (String, T)>) -> Result<HashMap<String, T>> {
    let mut map = HashMap::with_capacity(items.size_hint().0);
    for (name, item) in items {
        match map.entry(name) {
            hash_map::Entry::Vacant(place) => place.insert(item),
            hash_map::Entry::Occupied(taken) => {
                return Err(FileError::Format(format!("two tensors are named `{}`", taken.key())));
            }
        };
    }
    Ok(map)
}

fn missing(name: &str, path: &Path) -> FileError {
    FileError::Format(format!("no tensor is named `{name}`")).in_file(path)
}

/// Names the tensor whose values break a matrix's rules.
fn in_tensor(name: &str) -> impl Fn(Error) -> FileError {
    move |error| match error {
        Error::Invalid { .. } => FileError::Format(format!("`{name}`: {error}")),
        other => other.into(),
    }
}
