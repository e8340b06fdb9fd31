//! A model's weights: one file, or a folder of shards with their index and configuration.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use sparsefuse_core::ops::Sparse24Ops;
use sparsefuse_core::{DType, Element, Shape, Tensor};
use sparsefuse_ops_sparse::{Sparse24, Sparse24Ext};

use super::config::{self, Config};
use super::header::Strings;
use super::sparse24::{PackedLayer, packed_layers};
use super::{CHUNK_BYTES, MAX_HEADER, Reader, TensorSpec};
use crate::error::{naming, zeroed};
use crate::{FileError, Result};

pub(super) const CONFIG: &str = "config.json";
const MAX_CONFIG: u64 = 8 << 20;
const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// One tensor of a [`Checkpoint`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The tensor as a model sees it. Packed weights are one `[N, K]` tensor named `layer.weight`.
    pub spec: TensorSpec,
    /// Whether it is stored in the 2:4 layout.
    pub is_packed: bool,
    /// Which of the [`shards`](Checkpoint::shards) holds its values.
    pub shard: usize,
}

/// A model's weights, dense or 2:4, which load one tensor at a time. Only headers stay in memory.
///
/// ```
/// use sparsefuse_backend_cpu::prelude::*;
/// use sparsefuse_formats::safetensors::{Checkpoint, save_sparse24};
///
/// # let folder = tempfile::tempdir()?;
/// # let folder = folder.path();
/// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
/// save_sparse24(folder.join("model.safetensors"), &[("up.weight", &weights)])?;
///
/// let (dev, model) = (Cpu::new(), Checkpoint::open(folder)?);
/// let w24 = model.load24::<f32, _>(&dev, "up.weight")?;
/// let x = dev.upload(&[1.0, 1.0, 2.0, 1.0], [1, 4])?;
/// assert_eq!(dev.matmul(&x, w24.t()).run()?.to_vec()?, [1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    pub(super) path: PathBuf,
    pub(super) folder: Option<Folder>,
    shards: Vec<Reader>,
    /// The shard of each stored tensor.
    homes: HashMap<String, usize>,
    entries: Vec<Entry>,
    /// The index in `entries` of each name.
    places: HashMap<String, usize>,
}

/// What a folder holds beside its shards.
#[derive(Debug)]
pub(super) struct Folder {
    /// Every name in it, sorted.
    pub names: Vec<String>,
    pub index: Option<String>,
    pub config: Option<Config>,
}

impl Checkpoint {
    /// Opens a safetensors file, or a folder that has one such file or an index of shards.
    ///
    /// Quantised weights, and sparse layouts other than 2:4, are refused by name.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// assert_eq!(model.entries().len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        naming(path, || {
            let (folder, files) = if path.is_dir() {
                Folder::open(path).map(|(folder, files)| (Some(folder), files))?
            } else {
                (None, vec![path.to_owned()])
            };
            let shards = files.iter().map(Reader::open).collect::<Result<Vec<_>>>()?;
            config::check_names(shards.iter().flat_map(Reader::tensors))?;
            let homes = shards.iter().enumerate().flat_map(|(index, shard)| {
                shard.tensors().iter().map(move |spec| (spec.name.clone(), index))
            });
            let homes = super::unique(homes)?;
            let (entries, places) = Default::default();
            let mut this = Self { path: path.to_owned(), folder, shards, homes, entries, places };
            this.entries = this.list()?;
            let names = this.entries.iter().map(|entry| entry.spec.name.clone());
            this.places = super::unique(names.zip(0..))?;
            Ok(this)
        })
    }

    fn list(&self) -> Result<Vec<Entry>> {
        let stored = || self.shards.iter().flat_map(Reader::tensors);
        let layers: HashSet<_> = packed_layers(stored()).into_iter().collect();
        let mut entries = Vec::new();
        for spec in stored() {
            let shard = self.homes[&spec.name];
            match spec.name.rsplit_once('.').filter(|(layer, _)| layers.contains(layer)) {
                Some((_, "shape" | "bitmask")) => {}
                Some((layer, "compressed")) => {
                    let quantised = || config::refuse(format_args!("quantised values in {spec}"));
                    let dtype = spec.dtype().ok_or_else(quantised)?;
                    let name = format!("{layer}.weight");
                    let spec = TensorSpec::new(&name, dtype, self.packed(&name, dtype)?.shape);
                    entries.push(Entry { spec, is_packed: true, shard });
                }
                _ => entries.push(Entry { spec: spec.clone(), is_packed: false, shard }),
            }
        }
        Ok(entries)
    }

    /// The open files.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// assert_eq!(model.shards()[0].sparse24_layers(), ["up"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn shards(&self) -> &[Reader] {
        &self.shards
    }

    /// Every tensor, in the order of the shards and their data.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// assert_eq!(model.entries()[0].spec, TensorSpec::new("up.weight", DType::F32, [2, 4]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor of this name.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// assert!(model.entry("up.weight")?.is_packed);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn entry(&self, name: &str) -> Result<&Entry> {
        let index = self.places.get(name).ok_or_else(|| super::missing(name, &self.path))?;
        Ok(&self.entries[*index])
    }

    /// Copies a tensor to `device`, rounded to `T`. Packed weights are expanded.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// assert_eq!(model.load::<bf16, _>(&Cpu::new(), "up.weight")?.shape(), [2, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load<T: Element, D: Sparse24Ops>(&self, device: &D, name: &str) -> Result<Tensor<T, D>> {
        let spec = &self.entry(name)?.spec;
        self.load_rows(device, name, 0..spec.shape.first().copied().unwrap_or(1))
    }

    /// As [`load`](Self::load), for a range of the outermost dimension.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// let second = model.load_rows::<f32, _>(&Cpu::new(), "up.weight", 1..2)?;
    /// assert_eq!(second.to_vec()?, [1.0, 0.0, 0.0, 4.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load_rows<T: Element, D: Sparse24Ops>(
        &self,
        device: &D,
        name: &str,
        rows: Range<usize>,
    ) -> Result<Tensor<T, D>> {
        let Entry { spec, is_packed, shard } = self.entry(name)?;
        naming(&self.shards[*shard].path, || {
            let mut shape = spec.shape.clone();
            if rows.start > rows.end || rows.end > shape.first().copied().unwrap_or(1) {
                return Err(FileError::Format(format!("{spec} has no rows {rows:?}")));
            }
            if let Some(dtype) = spec.dtype().filter(|_| *is_packed) {
                let weights = self.packed(name, dtype)?.read(rows)?;
                return Ok(device.decompress24(&device.import24(&weights)?)?);
            }
            let first = rows.start * Shape::new(&shape)?.iter().skip(1).product::<usize>();
            shape.iter_mut().take(1).for_each(|extent| *extent = rows.len());
            let mut tensor = Tensor::allocate(device, shape)?;
            let len = tensor.shape().count();
            let step = CHUNK_BYTES / size_of::<T>();
            let mut buffer = zeroed::<T>(len.min(step))?;
            for start in (0..len).step_by(step) {
                let chunk = &mut buffer[..step.min(len - start)];
                self.shards[*shard].read_rounded_into(name, first + start, chunk)?;
                device.write(tensor.memory_mut(), start, chunk)?;
            }
            Ok(tensor)
        })
    }

    /// Copies 2:4 weights to `device`, rounded to `T`, whether they are packed or dense with zeros.
    ///
    /// Nothing is pruned: a group with more than two non-zeros is an error.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::safetensors::*;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let weights = Sparse24Matrix::new([2, 4], vec![-3.0f32, 2.0, 1.0, 4.0], vec![0b0110, 0b1001])?;
    /// # save_sparse24(&path, &[("up.weight", &weights)])?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, packed, of shape [2, 4]
    /// assert_eq!(model.load24::<f16, _>(&Cpu::new(), "up.weight")?.shape(), [2, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load24<T: Element, D: Sparse24Ops>(
        &self,
        device: &D,
        name: &str,
    ) -> Result<Sparse24<T, D>> {
        let Entry { spec, is_packed, shard } = self.entry(name)?;
        naming(&self.shards[*shard].path, || match spec.dtype().filter(|_| *is_packed) {
            Some(dtype) => Ok(device.import24(&self.packed(name, dtype)?.read(0..spec.shape[0])?)?),
            None => device.compress24(&self.load(device, name)?).map_err(super::in_tensor(name)),
        })
    }

    /// A layer's three tensors may lie in different shards.
    fn packed<'a>(&'a self, name: &'a str, dtype: DType) -> Result<PackedLayer<'a>> {
        PackedLayer::find(name, dtype, &|part| {
            let shard = self.homes.get(part).ok_or_else(|| super::missing(part, &self.path))?;
            Ok(&self.shards[*shard])
        })
    }
}

impl Folder {
    /// Also gives the paths of the shards.
    fn open(path: &Path) -> Result<(Self, Vec<PathBuf>)> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let mut names: Vec<_> =
            fs::read_dir(path)?.map(|entry| entry.map(name)).collect::<Result<_, _>>()?;
        names.sort();
        let config = names.iter().any(|name| name == CONFIG).then(|| {
            read_text(&path.join(CONFIG), MAX_CONFIG, |text| {
                let config = Config(text);
                config.check().map(|()| config)
            })
        });
        let config = config.transpose()?;
        let head = head(&names)?.clone();
        let index = head.ends_with(INDEX_SUFFIX).then(|| head.clone());
        let files = match index {
            Some(_) => read_text(&path.join(head), MAX_HEADER, |text| shard_names(&text, &names))?,
            None => BTreeSet::from([head]),
        };
        Ok((Self { names, index, config }, files.iter().map(|name| path.join(name)).collect()))
    }
}

/// The file to start from: by transformers' names and order, or else the only one of its kind.
fn head(names: &[String]) -> Result<&String> {
    let only = |suffix: &str| {
        let mut matching = names.iter().filter(|name| name.ends_with(suffix));
        matching.next().filter(|_| matching.next().is_none())
    };
    let usual = |suffix| names.iter().find(|name| name.strip_suffix(suffix) == Some("model"));
    let head = usual(".safetensors")
        .or_else(|| usual(INDEX_SUFFIX))
        .or_else(|| only(INDEX_SUFFIX))
        .or_else(|| only(".safetensors"));
    head.ok_or_else(|| {
        FileError::Format(format!("found neither model.safetensors nor model{INDEX_SUFFIX}"))
    })
}

/// The files that an index lists. Each must be among `present`, so none lies outside the folder.
fn shard_names(index: &str, present: &[String]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: Strings,
    }
    let Index { weight_map } =
        serde_json::from_str(index).map_err(|error| FileError::Format(error.to_string()))?;
    let check = |(tensor, shard): (String, String)| match present.binary_search(&shard) {
        Ok(_) => Ok(shard),
        Err(_) => Err(FileError::Format(format!("the shard of `{tensor}`, {shard}, is missing"))),
    };
    weight_map.0.into_iter().map(check).collect()
}

fn read_text<T>(path: &Path, limit: u64, parse: impl FnOnce(String) -> Result<T>) -> Result<T> {
    naming(path, || {
        let mut text = String::new();
        if File::open(path)?.take(limit + 1).read_to_string(&mut text)? as u64 > limit {
            return Err(FileError::Format(format!("it is longer than {limit} bytes")));
        }
        parse(text)
    })
}
