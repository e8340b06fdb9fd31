use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use sparsefuse_core::{DType, Element, with_element};

use super::{MAX_HEADER, Metadata, TensorSpec};
use crate::error::{naming, zeroed};
use crate::{FileError, Result};

/// An open safetensors file. Only its header stays in memory.
#[derive(Debug)]
pub struct Reader {
    pub(super) path: PathBuf,
    file: Mutex<File>,
    metadata: Metadata,
    tensors: Vec<TensorSpec>,
    /// Each tensor's index in `tensors`, and where its data starts in the file.
    places: HashMap<String, (usize, u64)>,
}

impl Reader {
    /// Reads the header, and checks it against the file's length.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        naming(path, || {
            let mut file = File::open(path)?;
            let header = read_header(&mut file)?;
            let data_start = file.stream_position()?;
            let mut infos: Vec<_> = header.tensors().into_iter().collect();
            infos.sort_by(|(a, left), (b, right)| {
                (left.data_offsets, a).cmp(&(right.data_offsets, b))
            });
            let (mut tensors, mut places) = (Vec::new(), HashMap::new());
            for (name, info) in infos {
                places
                    .insert(name.clone(), (tensors.len(), data_start + info.data_offsets.0 as u64));
                tensors.push(TensorSpec {
                    name,
                    stored_type: info.dtype,
                    shape: info.shape.clone(),
                });
            }
            let metadata = header.metadata().clone().into_iter().flatten().collect();
            Ok(Self { path: path.to_owned(), file: Mutex::new(file), metadata, tensors, places })
        })
    }

    /// The header's free-form strings.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the order of their data.
    pub fn tensors(&self) -> &[TensorSpec] {
        &self.tensors
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&TensorSpec> {
        self.place(name).map(|(spec, _)| spec)
    }

    /// The row-major elements of a tensor that is stored as `T`.
    pub fn read<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        self.read_exactly(&TensorSpec::new(name, T::DTYPE, &self.tensor(name)?.shape))
    }

    /// The row-major elements of an f16, bf16, f32 or f64 tensor, each rounded to the nearest `T`.
    pub fn read_rounded<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let (_, len) = self.float_elements(name)?;
        let mut values = naming(&self.path, || zeroed(len))?;
        self.read_rounded_into(name, 0, &mut values)?;
        Ok(values)
    }

    /// As [`read_rounded`](Self::read_rounded), for as many elements from `start` as fill `out`.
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

    fn fill<T: Pod>(&self, name: &str, start: usize, out: &mut [T]) -> Result<()> {
        self.with_data(name, |data| {
            data.seek(SeekFrom::Start((start * size_of::<T>()) as u64))?;
            Ok(data.read_exact(bytemuck::cast_slice_mut(out))?)
        })
    }

    /// The data of a tensor that must be just as `expected` says. Copying also aligns it.
    pub(super) fn read_exactly<T: Pod>(&self, expected: &TensorSpec) -> Result<Vec<T>> {
        naming(&self.path, || {
            let found = self.tensor(&expected.name)?;
            if found != expected {
                let TensorSpec { stored_type, shape, .. } = expected;
                let cause = format!("found {found}, expected {stored_type} {shape:?}");
                return Err(FileError::Format(cause));
            }
            let mut values = zeroed::<T>(found.bytes() / size_of::<T>())?;
            self.fill(&found.name, 0, &mut values)?;
            Ok(values)
        })
    }

    /// Hands `visit` the stretch of the file that holds a tensor.
    pub(super) fn with_data(
        &self,
        name: &str,
        visit: impl FnOnce(&mut Take<&File>) -> Result<()>,
    ) -> Result<()> {
        let (spec, start) = self.place(name)?;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start))?;
        visit(&mut (&*file).take(spec.bytes() as u64))
    }

    fn place(&self, name: &str) -> Result<(&TensorSpec, u64)> {
        let missing =
            || FileError::Format(format!("no tensor is named `{name}`")).in_file(&self.path);
        self.places
            .get(name)
            .map(|&(index, start)| (&self.tensors[index], start))
            .ok_or_else(missing)
    }
}

fn read_header(file: &mut File) -> Result<::safetensors::tensor::Metadata> {
    let refuse =
        |cause: String| FileError::Format(format!("not a valid safetensors file: {cause}"));
    let file_len = file.metadata()?.len();
    let Some(room) = file_len.checked_sub(8) else {
        return Err(refuse(format!("it has {file_len} bytes")));
    };
    let mut header_len = [0; 8];
    file.read_exact(&mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    if header_len > room.min(MAX_HEADER) {
        return Err(refuse(format!("it claims a header of {header_len} bytes")));
    }
    let mut json = zeroed::<u8>(header_len as usize)?;
    file.read_exact(&mut json)?;
    let header: ::safetensors::tensor::Metadata =
        serde_json::from_slice(&json).map_err(|error| refuse(error.to_string()))?;
    let (found, declared) = (room - header_len, header.data_len() as u64);
    if found != declared {
        return Err(refuse(format!("found {found} bytes of data, expected {declared}")));
    }
    Ok(header)
}
