use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ::safetensors::tensor::{Metadata as Header, TensorInfo};
use sparsefuse_core::Element;

use super::{MAX_HEADER, Metadata, Reader, TensorSpec, sparse24, stored_type};
use crate::error::naming;
use crate::{FileError, OutputFile, Result};

/// A safetensors file under construction. It appears, whole, on [`finish`](Self::finish).
///
/// The tensors are declared first and then written in any order, so only one need be in memory.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    file: OutputFile,
    /// Where the next byte goes, unless a write has failed.
    position: Option<u64>,
    /// The tensors still to write, and where each starts in the file.
    pending: HashMap<String, (TensorSpec, u64)>,
}

impl Writer {
    /// Writes the header. If `tensors` include 2:4 weights, `metadata` gains the layout's version.
    pub fn create(
        path: impl AsRef<Path>,
        mut tensors: Vec<TensorSpec>,
        mut metadata: Metadata,
    ) -> Result<Self> {
        let path = path.as_ref();
        naming(path, || {
            sparse24::stamp_version(&tensors, &mut metadata);
            // Widest elements first, which aligns every tensor for readers that map the file.
            tensors.sort_by_key(|spec| Reverse(spec.stored_type.bitsize()));
            let header = encode_header(&tensors, metadata)?;
            let (mut pending, mut start) = (HashMap::new(), header.len() as u64);
            for spec in tensors {
                let end = start.saturating_add(spec.bytes() as u64);
                pending.insert(spec.name.clone(), (spec, start));
                start = end;
            }
            let mut file = OutputFile::create(path)?;
            file.write_all(&header)?;
            Ok(Self { path: path.to_owned(), file, position: Some(header.len() as u64), pending })
        })
    }

    /// Writes the row-major elements of a declared tensor.
    pub fn write<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let fits = |declared: &TensorSpec| {
            declared.stored_type == stored_type(T::DTYPE) && declared.bytes() == size_of_val(values)
        };
        let given = TensorSpec::new(name, T::DTYPE, [values.len()]);
        self.fill(&given, &fits, &mut |file| Ok(file.write_all(bytemuck::cast_slice(values))?))
    }

    /// Copies a declared tensor of any type from another file, without holding it in memory.
    pub fn copy(&mut self, name: &str, source: &Reader) -> Result<()> {
        let given = source.tensor(name)?;
        self.fill(given, &|declared| declared == given, &mut |file| {
            source.with_data(name, |data| {
                if io::copy(data, &mut file.file())? < given.bytes() as u64 {
                    let cause = "the file shrank while it was read".into();
                    return Err(FileError::Format(cause).in_file(&source.path));
                }
                Ok(())
            })
        })
    }

    /// Puts the file in place. A declared tensor that was never written is an error.
    pub fn finish(self) -> Result<()> {
        match self.pending.keys().min() {
            Some(name) => {
                Err(FileError::Format(format!("`{name}` was not written")).in_file(&self.path))
            }
            None => self.file.commit(),
        }
    }

    /// Writes a tensor that must have been declared just as `given` says.
    pub(super) fn write_exactly(&mut self, given: &TensorSpec, bytes: &[u8]) -> Result<()> {
        self.fill(given, &|declared| declared == given, &mut |file| Ok(file.write_all(bytes)?))
    }

    fn fill(
        &mut self,
        given: &TensorSpec,
        fits: &dyn Fn(&TensorSpec) -> bool,
        write: &mut dyn FnMut(&mut OutputFile) -> Result<()>,
    ) -> Result<()> {
        naming(&self.path, || {
            let start = match self.pending.get(&given.name) {
                Some((declared, start)) if fits(declared) => *start,
                Some((declared, _)) => {
                    return Err(FileError::Format(format!("found {given}, expected {declared}")));
                }
                None => {
                    let cause = format!("`{}` is undeclared or already written", given.name);
                    return Err(FileError::Format(cause));
                }
            };
            if self.position.take() != Some(start) {
                self.file.seek(start)?;
            }
            write(&mut self.file)?;
            self.position = Some(start + given.bytes() as u64);
            self.pending.remove(&given.name);
            Ok(())
        })
    }
}

/// The header's length, and then its JSON, padded to a multiple of eight bytes.
fn encode_header(tensors: &[TensorSpec], metadata: Metadata) -> Result<Vec<u8>> {
    let (mut infos, mut end) = (Vec::new(), 0usize);
    let mut names = HashSet::from(["__metadata__"]);
    for spec in tensors {
        if !names.insert(&spec.name) {
            return Err(FileError::Format(format!("the name `{}` is taken", spec.name)));
        }
        let data_offsets = (end, end.saturating_add(spec.bytes()));
        let info = TensorInfo { dtype: spec.stored_type, shape: spec.shape.clone(), data_offsets };
        infos.push((spec.name.clone(), info));
        end = data_offsets.1;
    }
    let metadata = (!metadata.is_empty()).then(|| metadata.into_iter().collect());
    let header =
        Header::new(metadata, infos).map_err(|error| FileError::Format(error.to_string()))?;
    // Sorted keys make equal contents give equal files.
    let mut json = serde_json::to_value(header).map_err(io::Error::from)?;
    json.sort_all_objects();
    let mut json = json.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER {
        return Err(FileError::Format(format!("the header passes {MAX_HEADER} bytes")));
    }
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
