use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use ::safetensors::tensor::{Metadata as Header, TensorInfo};
use sparsefuse_core::Element;

use super::{
    CHUNK_BYTES, MAX_ENTRIES, MAX_HEADER, Metadata, Reader, TensorSpec, sparse24, stored_type,
};
use crate::error::{naming, zeroed};
use crate::{FileError, OutputFile, Result};

/// A safetensors file under construction. It appears, whole, on [`finish`](Self::finish).
///
/// The tensors are declared first and then written in any order, whole or a part at a time.
#[derive(Debug)]
pub struct Writer {
    file: OutputFile,
    /// Where the next byte goes, unless a write has failed.
    position: Option<u64>,
    /// The tensors still to write, and the bytes of the file that each has yet to fill.
    pending: HashMap<String, (TensorSpec, Range<u64>)>,
}

impl Writer {
    /// Writes the header. If `tensors` include 2:4 weights, `metadata` gains the layout's version.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// Writer::create(&path, Vec::new(), [("format".into(), "pt".into())].into())?.finish()?;
    /// assert_eq!(Reader::open(&path)?.metadata()["format"], "pt");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn create(
        path: impl AsRef<Path>,
        tensors: Vec<TensorSpec>,
        metadata: Metadata,
    ) -> Result<Self> {
        Self::start(OutputFile::create(path)?, tensors, metadata)
    }

    pub(super) fn start(
        mut file: OutputFile,
        mut tensors: Vec<TensorSpec>,
        mut metadata: Metadata,
    ) -> Result<Self> {
        let path = file.path().to_owned();
        naming(&path, || {
            sparse24::stamp_version(&tensors, &mut metadata);
            // Widest elements first, which aligns every tensor for readers that map the file.
            tensors.sort_by_key(|spec| Reverse(spec.stored_type.bitsize()));
            let header = encode_header(&tensors, metadata)?;
            let (mut pending, mut start) = (HashMap::new(), header.len() as u64);
            for spec in tensors {
                let end = start.saturating_add(spec.bytes() as u64);
                pending.insert(spec.name.clone(), (spec, start..end));
                start = end;
            }
            file.write_all(&header)?;
            Ok(Self { file, position: Some(header.len() as u64), pending })
        })
    }

    /// Writes the row-major elements of a declared tensor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let tensors = vec![TensorSpec::new("w", DType::F32, [2])];
    /// let mut writer = Writer::create(&path, tensors, Metadata::new())?;
    /// writer.write("w", &[1.0f32, 2.0])?;
    /// writer.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        self.append_elements(name, values, true)
    }

    /// Writes the next row-major elements of a declared tensor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let tensors = vec![TensorSpec::new("w", DType::F32, [2])];
    /// let mut writer = Writer::create(&path, tensors, Metadata::new())?;
    /// writer.append("w", &[1.0f32])?;
    /// writer.append("w", &[2.0f32])?;
    /// writer.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn append<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        self.append_elements(name, values, false)
    }

    /// Copies a declared tensor of any type from another file, without holding it in memory.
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
    /// let mut copy = Writer::create(folder.path().join("copy"), file.tensors().into(), Metadata::new())?;
    /// copy.copy("w", &file)?;
    /// copy.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn copy(&mut self, name: &str, source: &Reader) -> Result<()> {
        let given = source.tensor(name)?;
        let mut buffer = zeroed::<u8>(given.bytes().min(CHUNK_BYTES))?;
        (0..given.bytes().max(1)).step_by(CHUNK_BYTES).try_for_each(|start| {
            let chunk = &mut buffer[..CHUNK_BYTES.min(given.bytes() - start)];
            source.fill(name, start, chunk)?;
            self.append_exactly(given, chunk)
        })
    }

    /// Puts the file in place. A declared tensor that was not written in full is an error.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let tensors = vec![TensorSpec::new("w", DType::F32, [2])];
    /// let mut writer = Writer::create(&path, tensors, Metadata::new())?;
    /// assert!(writer.finish().is_err() && !path.exists()); // `w` was never written
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn finish(self) -> Result<()> {
        self.into_file()?.commit()
    }

    pub(super) fn into_file(self) -> Result<OutputFile> {
        match self.pending.keys().min() {
            Some(name) => {
                Err(FileError::Format(format!("`{name}` was not written"))
                    .in_file(self.file.path()))
            }
            None => Ok(self.file),
        }
    }

    pub(super) fn is_pending(&self, name: &str) -> bool {
        self.pending.contains_key(name)
    }

    fn append_elements<T: Element>(&mut self, name: &str, values: &[T], whole: bool) -> Result<()> {
        let fits = |declared: &TensorSpec| {
            declared.stored_type == stored_type(T::DTYPE)
                && (!whole || declared.bytes() == size_of_val(values))
        };
        let given = TensorSpec::new(name, T::DTYPE, [values.len()]);
        self.fill(&given, &fits, bytemuck::cast_slice(values))
    }

    /// Writes the next bytes of a tensor that must have been declared just as `given` says.
    pub(super) fn append_exactly(&mut self, given: &TensorSpec, bytes: &[u8]) -> Result<()> {
        self.fill(given, &|declared| declared == given, bytes)
    }

    fn fill(
        &mut self,
        given: &TensorSpec,
        fits: &dyn Fn(&TensorSpec) -> bool,
        bytes: &[u8],
    ) -> Result<()> {
        let mut fill = || {
            let name = &given.name;
            let Some((declared, rest)) = self.pending.get_mut(name) else {
                return Err(FileError::Format(format!(
                    "`{name}` is undeclared or already written"
                )));
            };
            if !fits(declared) {
                return Err(FileError::Format(format!("found {given}, expected {declared}")));
            }
            if bytes.len() as u64 > rest.end - rest.start {
                return Err(FileError::Format(format!("found more data than {declared} holds")));
            }
            if self.position.take() != Some(rest.start) {
                self.file.seek(rest.start)?;
            }
            self.file.write_all(bytes)?;
            rest.start += bytes.len() as u64;
            self.position = Some(rest.start);
            if rest.is_empty() {
                self.pending.remove(name);
            }
            Ok(())
        };
        fill().map_err(|error| error.in_file(self.file.path()))
    }
}

/// The header's length, and then its JSON, padded to a multiple of eight bytes.
fn encode_header(tensors: &[TensorSpec], metadata: Metadata) -> Result<Vec<u8>> {
    if tensors.len() >= MAX_ENTRIES || metadata.len() > MAX_ENTRIES {
        return Err(FileError::Format(format!("the header passes {MAX_ENTRIES} entries")));
    }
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
