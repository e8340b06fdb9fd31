//! Writes `csr`. An archive holds its arrays one after another, so while the columns of a block go
//! straight out, its offsets wait in memory and its values in a temporary file.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, cast_slice};
use sparsefuse_core::{Device, Element};
use sparsefuse_ops_sparse::{Csr, CsrMatrix};
use zip::write::{SimpleFileOptions, StreamWriter};
use zip::{CompressionMethod, ZipWriter};

use super::archive::damaged;
use super::header;
use crate::blocks::{Rows, Tally};
use crate::error::{naming, reserve};
use crate::{OutputFile, Result};

/// Elements that are converted at a time.
const PIECE: usize = 64 << 10;

/// How the arrays are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// As they are, which is many times faster.
    None,
    /// As with `compressed=True` in SciPy.
    Deflate,
}

/// Writes a file that SciPy loads as a `csr_array`, whole or not at all.
///
/// Indices take 32 bits if they fit. SciPy has no 16-bit values, so those are written as f32.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("file");
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// npz::write(&path, &matrix, Compression::None)?;
/// assert_eq!(npz::read::<f64>(&path)?, matrix);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn write<T: Element>(
    path: impl AsRef<Path>,
    matrix: &CsrMatrix<T>,
    compression: Compression,
) -> Result<()> {
    let mut file = OutputFile::create(&path)?;
    naming(path.as_ref(), || write_to(&mut file, matrix, compression))?;
    file.commit()
}

/// As [`write()`], to any stream.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// let mut bytes = Vec::new();
/// npz::write_to(&mut bytes, &matrix, Compression::None)?;
/// assert!(bytes.starts_with(b"PK"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn write_to<T: Element>(
    sink: impl Write,
    matrix: &CsrMatrix<T>,
    compression: Compression,
) -> Result<()> {
    let (shape, nnz) = (matrix.shape(), matrix.nnz() as u64);
    // A single block needs no temporary file.
    let mut writer = BlockWriter::new(sink, shape, nnz, compression, "")?;
    let rows = writer.tally.take_matrix(matrix);
    writer.write_rows(rows)?;
    writer.finish()
}

/// Writes a matrix that comes as consecutive blocks of rows, so that it need not fit in memory.
///
/// The arrays are those of [`write_to`].
pub struct BlockWriter<T, W: Write> {
    zip: ZipWriter<StreamWriter<Fuse<W>>>,
    options: SimpleFileOptions,
    tally: Tally,
    has_wide_indices: bool,
    offsets: Vec<u64>,
    spill_folder: PathBuf,
    spill: Option<File>,
    values: PhantomData<T>,
}

impl<T: Element, W: Write> BlockWriter<T, W> {
    /// Starts a matrix with `nnz` entries in all. Until the last block comes, the values of the
    /// others wait in a file without a name in `spill_folder`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let mut blocks = dev.spgemm(a, a.t()).blocks()?;
    /// let (file, shape, nnz) = (std::fs::File::create(&path)?, blocks.shape(), blocks.nnz()?);
    /// let mut writer = BlockWriter::new(file, shape, nnz, Compression::None, folder.path())?;
    /// for block in blocks {
    ///     writer.write(&block?.matrix)?;
    /// }
    /// writer.finish()?;
    /// assert_eq!(npz::read::<f64>(&path)?.nnz(), 4);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(
        sink: W,
        shape: [usize; 2],
        nnz: u64,
        compression: Compression,
        spill_folder: impl Into<PathBuf>,
    ) -> Result<Self> {
        let options = SimpleFileOptions::default().large_file(true);
        let mut writer = Self {
            zip: ZipWriter::new_stream(Fuse { sink, has_failed: false }),
            options: match compression {
                Compression::None => options.compression_method(CompressionMethod::Stored),
                Compression::Deflate => options
                    .compression_method(CompressionMethod::Deflated)
                    .compression_level(Some(2)),
            },
            tally: Tally::new(shape, nnz),
            has_wide_indices: nnz.max(shape[0].max(shape[1]) as u64) > i32::MAX as u64,
            offsets: vec![0],
            spill_folder: spill_folder.into(),
            spill: None,
            values: PhantomData,
        };
        writer.start("format", "S3", None)?.write_all(b"csr")?;
        writer.start("_is_array", "b1", None)?.write_all(&[1])?;
        writer.start("shape", "i8", Some(2))?.write_all(cast_slice(&shape.map(|x| x as u64)))?;
        writer.start("indices", writer.index_type(), Some(nnz))?;
        Ok(writer)
    }

    /// Writes the next rows. A block on the CPU is not copied, and one on a GPU is read back.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// let mut writer = BlockWriter::new(Vec::new(), [4, 3], 4, Compression::None, std::env::temp_dir())?;
    /// writer.write(&matrix)?;
    /// writer.write(&matrix)?;
    /// writer.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write<D: Device>(&mut self, block: &Csr<T, D>) -> Result<()> {
        let rows = self.tally.take(block)?;
        self.write_rows(rows)
    }

    /// Ends the archive. It is an error if the blocks do not add up to what was declared.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
    /// let writer = BlockWriter::<f32, _>::new(Vec::new(), [1, 1], 1, Compression::None, ".")?;
    /// assert!(writer.finish().is_err()); // its one row is missing
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn finish(mut self) -> Result<()> {
        self.tally.check_complete()?;
        if self.tally.nnz == 0 {
            self.start_values()?;
        }
        let offsets = std::mem::take(&mut self.offsets);
        self.start("indptr", self.index_type(), Some(offsets.len() as u64))?;
        self.write_indices(&offsets)?;
        Ok(self.zip.finish().map_err(damaged)?.flush()?)
    }

    fn index_type(&self) -> &'static str {
        if self.has_wide_indices { "i8" } else { "i4" }
    }

    fn start(&mut self, name: &str, kind: &str, len: Option<u64>) -> Result<&mut dyn Write> {
        self.zip.start_file(format!("{name}.npy"), self.options).map_err(damaged)?;
        header::write(&mut self.zip, kind, len)?;
        Ok(&mut self.zip)
    }

    fn start_values(&mut self) -> Result<()> {
        let kind = if size_of::<T>() == 8 { "f8" } else { "f4" };
        self.start("data", kind, Some(self.tally.nnz))?;
        if let Some(mut spill) = self.spill.take() {
            spill.rewind()?;
            io::copy(&mut io::BufReader::with_capacity(1 << 20, spill), &mut self.zip)?;
        }
        Ok(())
    }

    fn write_indices<I: Copy + Into<u64>>(&mut self, indices: &[I]) -> io::Result<()> {
        match self.has_wide_indices {
            true => write_converted(&mut self.zip, indices, I::into),
            false => write_converted(&mut self.zip, indices, |index| index.into() as u32),
        }
    }

    fn write_rows(&mut self, rows: Rows<T>) -> Result<()> {
        let before = self.offsets[rows.before];
        reserve(&mut self.offsets, rows.offsets.len())?;
        self.offsets.extend(rows.offsets[1..].iter().map(|end| before + end));
        if rows.columns.is_empty() {
            return Ok(());
        }
        self.write_indices(&rows.columns)?;
        let sink: &mut dyn Write = if before + rows.columns.len() as u64 == self.tally.nnz {
            self.start_values()?;
            &mut self.zip
        } else {
            let create = || tempfile::tempfile_in(&self.spill_folder);
            let spill = self.spill.take().map_or_else(create, Ok)?;
            self.spill.insert(spill)
        };
        Ok(match size_of::<T>() {
            2 => write_converted(sink, &rows.values, |value| value.to_f64() as f32),
            _ => sink.write_all(cast_slice(&rows.values)),
        }?)
    }
}

fn write_converted<E: Copy, P: Pod>(
    sink: &mut dyn Write,
    elements: &[E],
    convert: impl Fn(E) -> P,
) -> io::Result<()> {
    elements.chunks(PIECE).try_for_each(|piece| {
        sink.write_all(cast_slice(&piece.iter().copied().map(&convert).collect::<Vec<_>>()))
    })
}

/// Discards what follows a failed write. A `ZipWriter` that is dropped tries to end its archive, and
/// would print a second error.
struct Fuse<W> {
    sink: W,
    has_failed: bool,
}

impl<W: Write> Write for Fuse<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.has_failed {
            self.sink.write_all(bytes).inspect_err(|_| self.has_failed = true)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
