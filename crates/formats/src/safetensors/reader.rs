use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use positioned_io::ReadAt;
use sparsefuse_core::{DType, Element, with_element};

use super::{Metadata, TensorSpec, header};
use crate::error::{naming, zeroed};
use crate::{FileError, Result};

/// An open safetensors file. Only its header stays in memory.
#[derive(Debug)]
pub struct Reader {
    pub(super) path: PathBuf,
    file: File,
    metadata: Metadata,
    tensors: Vec<TensorSpec>,
    /// Each tensor's index in `tensors`, and where its data starts in the file.
    places: HashMap<String, (usize, u64)>,
}

impl Reader {
    /// Reads the header, and checks it against the file's length.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.read::<f32>("w")?, [1.0, 2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        naming(path, || {
            let file = File::open(path)?;
            let (metadata, placed) = header::read(&file)?;
            let places = placed.iter().enumerate();
            let places = places.map(|(index, (spec, start))| (spec.name.clone(), (index, *start)));
            let places = super::unique(places)?;
            let tensors = placed.into_iter().map(|(spec, _)| spec).collect();
            Ok(Self { path: path.to_owned(), file, metadata, tensors, places })
        })
    }

    /// The file's path.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.path(), path);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The header's free-form strings.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.metadata().get("format"), None);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the order of their data.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.tensors(), [TensorSpec::new("w", DType::F32, [2])]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn tensors(&self) -> &[TensorSpec] {
        &self.tensors
    }

    /// The tensor of this name.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.tensor("w")?.shape, [2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn tensor(&self, name: &str) -> Result<&TensorSpec> {
        self.place(name).map(|(spec, _)| spec)
    }

    /// The row-major elements of a tensor that is stored as `T`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.read::<f32>("w")?, [1.0, 2.0]);
    /// assert!(file.read::<f64>("w").is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        self.expect(&TensorSpec::new(name, T::DTYPE, &self.tensor(name)?.shape))?;
        self.read_rounded(name)
    }

    /// The row-major elements of an f16, bf16, f32 or f64 tensor, each rounded to the nearest `T`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// assert_eq!(file.read_rounded::<bf16>("w")?[0], bf16::ONE);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_rounded<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let (_, len) = self.float_elements(name)?;
        let mut values = naming(&self.path, || zeroed(len))?;
        self.read_rounded_into(name, 0, &mut values)?;
        Ok(values)
    }

    /// As [`read_rounded`](Self::read_rounded), for as many elements from `start` as fill `out`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let mut writer = Writer::create(&path, vec![TensorSpec::new("w", DType::F32, [2])], Metadata::new())?;
    /// # writer.write("w", &[1.0f32, 2.0])?;
    /// # writer.finish()?;
    /// let file = Reader::open(&path)?; // holds `w`, the f32 values 1 and 2
    /// let mut last = [0.0f64];
    /// file.read_rounded_into("w", 1, &mut last)?;
    /// assert_eq!(last, [2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_rounded_into<T: Element>(
        &self,
        name: &str,
        start: usize,
        out: &mut [T],
    ) -> Result<()> {
        naming(&self.path, || {
            let (dtype, len) = self.float_elements(name)?;
            if start.saturating_add(out.len()) > len {
                let cause = format!("`{name}` has {len} elements, not {} from {start}", out.len());
                return Err(FileError::Format(cause));
            }
            if dtype == T::DTYPE {
                return self.fill(name, start, out);
            }
            with_element!(dtype, Stored => {
                let mut stored = zeroed::<Stored>(out.len())?;
                self.fill(name, start, &mut stored)?;
                for (rounded, stored) in out.iter_mut().zip(stored) {
                    *rounded = T::from_f64(Element::to_f64(stored));
                }
            });
            Ok(())
        })
    }

    /// The type of a tensor's elements, and their number.
    fn float_elements(&self, name: &str) -> Result<(DType, usize)> {
        let spec = self.tensor(name)?;
        let cause = || FileError::Format(format!("found {spec}, expected F16, BF16, F32 or F64"));
        let dtype = spec.dtype().ok_or_else(|| cause().in_file(&self.path))?;
        Ok((dtype, spec.bytes() / dtype.size()))
    }

    /// Copies a tensor's data from element `start`, which also aligns it. The caller checks the range.
    pub(super) fn fill<T: Pod>(&self, name: &str, start: usize, out: &mut [T]) -> Result<()> {
        let position = self.place(name)?.1 + (start * size_of::<T>()) as u64;
        naming(&self.path, || {
            Ok(self.file.read_exact_at(position, bytemuck::cast_slice_mut(out))?)
        })
    }

    /// Fails unless a tensor is just as `expected` says.
    pub(super) fn expect(&self, expected: &TensorSpec) -> Result<()> {
        let found = self.tensor(&expected.name)?;
        if found == expected {
            return Ok(());
        }
        let TensorSpec { stored_type, shape, .. } = expected;
        let cause = format!("found {found}, expected {stored_type} {shape:?}");
        Err(FileError::Format(cause).in_file(&self.path))
    }

    fn place(&self, name: &str) -> Result<(&TensorSpec, u64)> {
        let &(index, start) =
            self.places.get(name).ok_or_else(|| super::missing(name, &self.path))?;
        Ok((&self.tensors[index], start))
    }
}
