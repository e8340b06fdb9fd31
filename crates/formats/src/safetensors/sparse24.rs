//! The on-disk 2:4 layout, which is compressed-tensors' `sparse-24-bitmask`.
//!
//! `[N, K]` weights named `layer.weight` become three tensors: `layer.shape`, I64 `[2, 1]`;
//! `layer.compressed`, the exchange format's values; and `layer.bitmask`, U8 `[N, ⌈K/8⌉]`, its
//! metadata words as little-endian bytes, less those at the end of a row that hold no group.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use sparsefuse_core::{DType, Element, Shape};
use sparsefuse_ops_sparse::Sparse24Matrix;

use super::{Metadata, Reader, StoredType, TensorSpec, Writer};
use crate::error::{naming, zeroed};
use crate::{FileError, Result};

/// The version of the 2:4 layout that this release writes, and the newest that it reads.
pub const SPARSE24_VERSION: u32 = 1;

/// The metadata key of the 2:4 layout's version. Files from compressed-tensors lack it, and are 1.
pub const SPARSE24_VERSION_KEY: &str = "sparsefuse.sparse24.version";

impl TensorSpec {
    /// The three tensors that store `[N, K]` 2:4 weights. A final `.weight` in `name` is optional.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// let parts = TensorSpec::sparse24("up.weight", DType::F16, [8, 16]);
    /// assert!(parts.contains(&TensorSpec::new("up.compressed", DType::F16, [8, 8])));
    /// ```
    pub fn sparse24(name: &str, dtype: DType, [n, k]: [usize; 2]) -> [Self; 3] {
        let layer = name.strip_suffix(".weight").unwrap_or(name);
        let part = |part, stored_type, shape: [usize; 2]| Self {
            name: format!("{layer}.{part}"),
            stored_type,
            shape: shape.into(),
        };
        [
            part("shape", StoredType::I64, [2, 1]),
            part("compressed", super::stored_type(dtype), [n, 2 * k.div_ceil(4)]),
            part("bitmask", StoredType::U8, [n, k.div_ceil(8)]),
        ]
    }
}

pub(super) fn packed_layers<'a>(
    tensors: impl IntoIterator<Item = &'a TensorSpec, IntoIter: Clone>,
) -> Vec<&'a str> {
    let tensors = tensors.into_iter();
    let with_part = |part| tensors.clone().filter_map(move |spec| spec.name.strip_suffix(part));
    let masked: HashSet<_> = with_part(".bitmask").collect();
    with_part(".compressed").filter(|layer| masked.contains(layer)).collect()
}

pub(super) fn stamp_version(tensors: &[TensorSpec], metadata: &mut Metadata) {
    if !packed_layers(tensors).is_empty() {
        metadata.entry(SPARSE24_VERSION_KEY.into()).or_insert(SPARSE24_VERSION.to_string());
    }
}

/// Copies `rows` rows between two pitches: as much of each as both hold.
fn copy_rows(from: &[u8], to: &mut [u8], rows: usize) {
    if !from.is_empty() {
        let (from_pitch, to_pitch) = (from.len() / rows, to.len() / rows);
        let len = from_pitch.min(to_pitch);
        for (from, to) in from.chunks(from_pitch).zip(to.chunks_mut(to_pitch)) {
            to[..len].copy_from_slice(&from[..len]);
        }
    }
}

/// Packed weights whose three tensors agree with each other.
pub(super) struct PackedLayer<'a> {
    name: &'a str,
    pub shape: [usize; 2],
    values: (&'a Reader, TensorSpec),
    bitmask: (&'a Reader, TensorSpec),
}

impl<'a> PackedLayer<'a> {
    /// Checks a layer that is stored as `dtype`. `home` gives the file of a tensor.
    pub fn find(
        name: &'a str,
        dtype: DType,
        home: &dyn Fn(&str) -> Result<&'a Reader>,
    ) -> Result<Self> {
        let locate = |spec: TensorSpec| {
            let file = home(&spec.name)?;
            file.check_version()?;
            file.expect(&spec).map(|()| (file, spec))
        };
        let [extents, ..] = TensorSpec::sparse24(name, dtype, [0, 0]);
        let ((file, extents), mut stored) = (locate(extents)?, [0i64; 2]);
        file.fill(&extents.name, 0, &mut stored)?;
        let [Ok(n), Ok(k)] = stored.map(usize::try_from) else {
            let cause = format!("`{name}`: found shape {stored:?}, expected no negative extent");
            return Err(FileError::Format(cause));
        };
        Shape::new(&[n, k]).map_err(super::in_tensor(name))?;
        let [_, values, bitmask] = TensorSpec::sparse24(name, dtype, [n, k]);
        Ok(Self { name, shape: [n, k], values: locate(values)?, bitmask: locate(bitmask)? })
    }

    /// Reads and checks `rows`, which lie within the layer, rounded to `T`.
    pub fn read<T: Element>(&self, rows: Range<usize>) -> Result<Sparse24Matrix<T>> {
        let (n, k) = (rows.len(), self.shape[1]);
        let (file, spec) = &self.values;
        let mut values = zeroed(n * spec.shape[1])?;
        file.read_rounded_into(&spec.name, rows.start * spec.shape[1], &mut values)?;
        let (file, spec) = &self.bitmask;
        let mut bitmask = zeroed(n * spec.shape[1])?;
        file.fill(&spec.name, rows.start * spec.shape[1], &mut bitmask)?;
        let mut metadata = zeroed::<u32>(n * k.div_ceil(32))?;
        copy_rows(&bitmask, bytemuck::cast_slice_mut(&mut metadata), n);
        Sparse24Matrix::new([n, k], values, metadata).map_err(|error| match rows.start {
            0 => super::in_tensor(self.name)(error),
            start => {
                FileError::Format(format!("`{}`, counting from row {start}: {error}", self.name))
            }
        })
    }
}

impl Reader {
    /// The layers that are stored as 2:4 weights, without a final `.weight`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// save_sparse24(&path, &[("up.weight", &weights)])?;
    /// assert_eq!(Reader::open(&path)?.sparse24_layers(), ["up"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn sparse24_layers(&self) -> Vec<&str> {
        packed_layers(self.tensors())
    }

    /// Reads and checks 2:4 weights that are stored as `T`. A final `.weight` in `name` is optional.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// save_sparse24(&path, &[("up.weight", &weights)])?;
    /// assert_eq!(Reader::open(&path)?.read_sparse24::<f32>("up")?, weights);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_sparse24<T: Element>(&self, name: &str) -> Result<Sparse24Matrix<T>> {
        naming(&self.path, || {
            let layer = PackedLayer::find(name, T::DTYPE, &|_| Ok(self))?;
            layer.read(0..layer.shape[0])
        })
    }

    fn check_version(&self) -> Result<()> {
        match self.metadata().get(SPARSE24_VERSION_KEY) {
            Some(version) if !matches!(version.parse(), Ok(1..=SPARSE24_VERSION)) => {
                Err(FileError::Format(format!(
                    "found 2:4 format version {version}, expected at most {SPARSE24_VERSION}; \
                     a newer sparsefuse may read it"
                ))
                .in_file(&self.path))
            }
            _ => Ok(()),
        }
    }
}

impl Writer {
    /// Writes 2:4 weights that were declared with [`TensorSpec::sparse24`].
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// let tensors = TensorSpec::sparse24("up", DType::F32, [1, 4]).into();
    /// let mut writer = Writer::create(&path, tensors, Metadata::new())?;
    /// writer.write_sparse24("up", &weights)?;
    /// writer.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write_sparse24<T: Element>(
        &mut self,
        name: &str,
        weights: &Sparse24Matrix<T>,
    ) -> Result<()> {
        self.append_sparse24(name, weights.shape(), weights)
    }

    /// Writes the next `rows` of 2:4 weights that were declared with this `shape`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// let tensors = TensorSpec::sparse24("up", DType::F32, [2, 4]).into();
    /// let mut writer = Writer::create(&path, tensors, Metadata::new())?;
    /// writer.append_sparse24("up", [2, 4], &weights)?;
    /// writer.append_sparse24("up", [2, 4], &weights)?;
    /// writer.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn append_sparse24<T: Element>(
        &mut self,
        name: &str,
        shape: [usize; 2],
        rows: &Sparse24Matrix<T>,
    ) -> Result<()> {
        let [n, k] = rows.shape();
        if k != shape[1] {
            let cause = format!("`{name}`: found rows of {k} weights, expected {}", shape[1]);
            return Err(FileError::Format(cause));
        }
        let [extents, values, bitmask] = TensorSpec::sparse24(name, T::DTYPE, shape);
        let mut mask_bytes = zeroed::<u8>(n * bitmask.shape[1])?;
        copy_rows(bytemuck::cast_slice(rows.metadata()), &mut mask_bytes, n);
        if self.is_pending(&extents.name) {
            self.append_exactly(&extents, bytemuck::bytes_of(&shape.map(|extent| extent as i64)))?;
        }
        self.append_exactly(&values, bytemuck::cast_slice(rows.values()))?;
        self.append_exactly(&bitmask, &mask_bytes)
    }
}

/// Saves named 2:4 weights, whole or not at all. [`Writer`] can mix them with other tensors.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::safetensors::*;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("file");
/// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
/// save_sparse24(&path, &[("up.weight", &weights)])?;
/// assert_eq!(Reader::open(&path)?.read_sparse24::<f32>("up.weight")?, weights);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn save_sparse24<T: Element>(
    path: impl AsRef<Path>,
    layers: &[(&str, &Sparse24Matrix<T>)],
) -> Result<()> {
    let specs =
        layers.iter().flat_map(|(name, layer)| TensorSpec::sparse24(name, T::DTYPE, layer.shape()));
    let mut writer = Writer::create(path, specs.collect(), Metadata::new())?;
    layers.iter().try_for_each(|(name, layer)| writer.write_sparse24(name, layer))?;
    writer.finish()
}
