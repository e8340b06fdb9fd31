//! Writes a changed copy of a checkpoint.

use std::fs::File;
use std::io;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::checkpoint::{CONFIG, Folder};
use super::sparse24::packed_layers;
use super::{Checkpoint, Metadata, Reader, TensorSpec, Writer};
use crate::error::naming;
use crate::output::OutputFolder;
use crate::{FileError, OutputFile, Result};

/// Files that hold the weights again, as they were before the change.
const OTHER_WEIGHTS: [&str; 11] = [
    ".safetensors",
    ".index.json",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".gguf",
];

/// A checkpoint under construction, laid out like another. It appears, whole, on
/// [`finish`](Self::finish).
#[derive(Debug)]
pub struct CheckpointWriter {
    /// One for each shard of the original, or one for all.
    writers: Vec<Writer>,
    /// The folder, and its files that are not shards.
    folder: Option<(OutputFolder, Vec<OutputFile>)>,
    left_out: Vec<String>,
}

impl CheckpointWriter {
    /// Starts a copy of `original` that has, for each of its shards, these tensors and metadata.
    ///
    /// The copy is one file if the original is, or if `path` ends in `.safetensors`. Otherwise it
    /// is a new folder with the original's other files, and an index and a configuration that
    /// describe the new tensors.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// let shard = (vec![TensorSpec::new("w", DType::F32, [1])], Metadata::new());
    /// let mut copy = CheckpointWriter::create(folder.path().join("copy"), &model, vec![shard])?;
    /// copy.shard(0).expect("one shard").write("w", &[1.0f32])?;
    /// copy.finish()?;
    /// assert!(Checkpoint::open(folder.path().join("copy"))?.entry("w").is_ok());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn create(
        path: impl AsRef<Path>,
        original: &Checkpoint,
        shards: Vec<(Vec<TensorSpec>, Metadata)>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let (found, expected) = (shards.len(), original.shards().len());
        if found != expected {
            let cause = format!("found {found} shards, expected {expected}");
            return Err(FileError::Format(cause).in_file(path));
        }
        match &original.folder {
            Some(folder) if path.extension().is_none_or(|ending| ending != "safetensors") => {
                Self::create_folder(path, original, folder, shards)
            }
            _ => {
                let (tensors, metadata): (Vec<_>, Vec<_>) = shards.into_iter().unzip();
                let metadata = metadata.into_iter().flatten().collect();
                let writers = vec![Writer::create(path, tensors.concat(), metadata)?];
                Ok(Self { writers, folder: None, left_out: Vec::new() })
            }
        }
    }

    fn create_folder(
        path: &Path,
        original: &Checkpoint,
        source: &Folder,
        shards: Vec<(Vec<TensorSpec>, Metadata)>,
    ) -> Result<Self> {
        let mut folder = OutputFolder::create(path)?;
        let file_name =
            |shard: &Reader| shard.path.file_name().map(|name| name.display().to_string());
        let shard_names: Vec<_> = original.shards().iter().filter_map(file_name).collect();
        let (mut files, mut left_out) = (Vec::new(), Vec::new());
        for name in source.names.iter().filter(|name| !shard_names.contains(name)) {
            let from = original.path.join(name);
            let mut contents: Box<dyn io::Read> = if source.index.as_ref() == Some(name) {
                Box::new(io::Cursor::new(index(&shard_names, &shards)))
            } else if let Some(config) = source.config.as_ref().filter(|_| name == CONFIG) {
                let layers = packed_layers(shards.iter().flat_map(|(tensors, _)| tensors));
                Box::new(io::Cursor::new(naming(&from, || config.with_packed(&layers))?))
            } else if from.is_file() && !OTHER_WEIGHTS.iter().any(|end| name.ends_with(end)) {
                Box::new(naming(&from, || Ok(File::open(&from)?))?)
            } else {
                left_out.push(name.clone());
                continue;
            };
            let mut file = folder.file(name)?;
            naming(&path.join(name), || Ok(io::copy(&mut contents, &mut file)?))?;
            files.push(file);
        }
        let start = |(name, (tensors, metadata)): (&String, _)| {
            Writer::start(folder.file(name)?, tensors, metadata)
        };
        let writers = shard_names.iter().zip(shards).map(start).collect::<Result<_>>()?;
        Ok(Self { writers, folder: Some((folder, files)), left_out })
    }

    /// The writer of the tensors that were declared for shard `index`, if there is such a shard.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// let shard = (vec![TensorSpec::new("w", DType::F32, [1])], Metadata::new());
    /// let mut copy = CheckpointWriter::create(folder.path().join("copy"), &model, vec![shard])?;
    /// copy.shard(0).expect("one shard").write("w", &[1.0f32])?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn shard(&mut self, index: usize) -> Option<&mut Writer> {
        self.writers.get_mut(if self.folder.is_some() { index } else { 0 })
    }

    /// What the original folder has and the copy lacks: subfolders, and weights in other formats.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// let shard = (vec![TensorSpec::new("w", DType::F32, [1])], Metadata::new());
    /// let mut copy = CheckpointWriter::create(folder.path().join("copy"), &model, vec![shard])?;
    /// assert!(copy.left_out().is_empty());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn left_out(&self) -> &[String] {
        &self.left_out
    }

    /// Puts the checkpoint in place. A declared tensor that was not written is an error.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// let shard = (vec![TensorSpec::new("w", DType::F32, [1])], Metadata::new());
    /// let mut copy = CheckpointWriter::create(folder.path().join("copy"), &model, vec![shard])?;
    /// assert!(copy.finish().is_err()); // `w` was never written
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn finish(self) -> Result<()> {
        let shards = self.writers.into_iter().map(Writer::into_file);
        let shards = shards.collect::<Result<Vec<_>>>()?;
        match self.folder {
            Some((folder, files)) => folder.commit(shards.into_iter().chain(files).collect()),
            None => shards.into_iter().try_for_each(OutputFile::commit),
        }
    }
}

fn index(names: &[String], shards: &[(Vec<TensorSpec>, Metadata)]) -> String {
    let (mut homes, mut total_size) = (Map::new(), 0usize);
    for (name, (tensors, _)) in names.iter().zip(shards) {
        for spec in tensors {
            homes.insert(spec.name.clone(), Value::from(name.as_str()));
            total_size = total_size.saturating_add(spec.bytes());
        }
    }
    format!("{:#}\n", json!({ "metadata": { "total_size": total_size }, "weight_map": homes }))
}
