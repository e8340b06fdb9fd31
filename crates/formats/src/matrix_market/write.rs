//! The writer's pipeline: one thread writes a batch of pieces while the others format the next.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use flate2::write::GzEncoder;
use rayon::prelude::*;
use sparsefuse_core::{Device, Element};
use sparsefuse_ops_sparse::{Csr, CsrMatrix};

use crate::blocks::{Rows, Tally};
use crate::error::{naming, reserve};
use crate::{OutputFile, Result};

/// Entries in one formatting task.
const PIECE: usize = 16 << 10;
const PIECES_PER_THREAD: usize = 4;

/// Two indices of ten digits, a value of 24 characters, and three separators.
const LONGEST_LINE: usize = 47;

/// How a file's text is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// As it is.
    None,
    /// As a series of gzip members, which every gzip reader joins.
    Gzip,
}

impl Compression {
    /// Gzip for a name that ends in `.gz`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
    /// assert!(matches!(Compression::for_path("a.mtx.gz".as_ref()), Compression::Gzip));
    /// ```
    pub fn for_path(path: &Path) -> Self {
        let is_gzip = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz"));
        if is_gzip { Self::Gzip } else { Self::None }
    }

    fn apply(self, text: &mut Vec<u8>) -> Result<()> {
        if self == Self::Gzip {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::new(2));
            encoder.write_all(text)?;
            *text = encoder.finish()?;
        }
        Ok(())
    }
}

/// Writes `coordinate real general`, whole or not at all, and as gzip if `path` ends in `.gz`.
///
/// Each value has the fewest digits that read back as exactly that value in `f64`.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("file");
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// matrix_market::write(&path, &matrix)?;
/// assert_eq!(matrix_market::read::<f64>(&path)?, matrix);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn write<T: Element>(path: impl AsRef<Path>, matrix: &CsrMatrix<T>) -> Result<()> {
    let path = path.as_ref();
    let mut file = OutputFile::create(path)?;
    naming(path, || write_to(&mut file, matrix, Compression::for_path(path)))?;
    file.commit()
}

/// As [`write()`], to any stream.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// let mut text = Vec::new();
/// matrix_market::write_to(&mut text, &matrix, Compression::None)?;
/// assert!(text.ends_with(b"2 3 2\n1 3 5\n2 1 7\n"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn write_to<T: Element>(
    sink: impl Write + Send,
    matrix: &CsrMatrix<T>,
    compression: Compression,
) -> Result<()> {
    let mut writer = BlockWriter::new(sink, matrix.shape(), matrix.nnz() as u64, compression)?;
    let rows = writer.tally.take_matrix(matrix);
    writer.write_rows(&rows)?;
    writer.finish()
}

/// Writes a matrix that comes as consecutive blocks of rows, so that it need not fit in memory.
///
/// The text is that of [`write_to`]. It starts with the number of entries, which
/// [`RowBlocks::nnz`](sparsefuse_ops_sparse::RowBlocks::nnz) gives for a product.
#[derive(Debug)]
pub struct BlockWriter<W> {
    sink: W,
    compression: Compression,
    tally: Tally,
}

impl<W: Write + Send> BlockWriter<W> {
    /// Writes the header of a matrix with `nnz` entries in all.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let (mut blocks, mut text) = (dev.spgemm(a, a.t()).blocks()?, Vec::new());
    /// let mut writer = BlockWriter::new(&mut text, blocks.shape(), blocks.nnz()?, Compression::None)?;
    /// for block in blocks {
    ///     writer.write(&block?.matrix)?;
    /// }
    /// writer.finish()?;
    /// assert!(text.ends_with(b"2 2 4\n"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(mut sink: W, shape: [usize; 2], nnz: u64, compression: Compression) -> Result<Self> {
        let ([rows, columns], banner) = (shape, "%%MatrixMarket matrix coordinate real general");
        let mut header = format!("{banner}\n{rows} {columns} {nnz}\n").into_bytes();
        compression.apply(&mut header)?;
        sink.write_all(&header)?;
        Ok(Self { sink, compression, tally: Tally::new(shape, nnz) })
    }

    /// Writes the next rows. A block on the CPU is not copied, and one on a GPU is read back.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// let mut writer = BlockWriter::new(Vec::new(), [4, 3], 4, Compression::None)?;
    /// writer.write(&matrix)?;
    /// writer.write(&matrix)?;
    /// writer.finish()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write<T: Element, D: Device>(&mut self, block: &Csr<T, D>) -> Result<()> {
        let rows = self.tally.take(block)?;
        self.write_rows(&rows)
    }

    /// Flushes the sink. It is an error if the blocks do not add up to what the header says.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
    /// let writer = BlockWriter::new(Vec::new(), [1, 1], 1, Compression::None)?;
    /// assert!(writer.finish().is_err()); // its one row is missing
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn finish(mut self) -> Result<()> {
        self.tally.check_complete()?;
        Ok(self.sink.flush()?)
    }

    fn write_rows<T: Element>(&mut self, rows: &Rows<T>) -> Result<()> {
        let format = |entries, text: &mut Vec<u8>| rows.format(entries, text);
        write_pieces(&mut self.sink, rows.columns.len(), &format, self.compression)
    }
}

type Format<'a> = dyn Fn(Range<usize>, &mut Vec<u8>) + Sync + 'a;

fn write_pieces(
    sink: &mut (dyn Write + Send),
    nnz: usize,
    format: &Format<'_>,
    compression: Compression,
) -> Result<()> {
    let batch_entries = PIECE * PIECES_PER_THREAD * rayon::current_num_threads();
    let mut write_batch =
        |texts: &[Vec<u8>]| texts.iter().try_for_each(|text| sink.write_all(text));
    let (mut ready, mut next) = (Vec::new(), Vec::new());
    for batch_start in (0..nnz).step_by(batch_entries) {
        next.resize_with(batch_entries.min(nnz - batch_start).div_ceil(PIECE), Vec::new);
        let format_piece = |(piece, text): (usize, &mut Vec<u8>)| {
            let start = batch_start + piece * PIECE;
            let entries = start..nnz.min(start + PIECE);
            text.clear();
            reserve(text, entries.len() * LONGEST_LINE)?;
            format(entries, text);
            compression.apply(text)
        };
        let (written, formatted) = rayon::join(
            || write_batch(&ready),
            || next.par_iter_mut().enumerate().try_for_each(format_piece),
        );
        written?;
        formatted?;
        std::mem::swap(&mut ready, &mut next);
    }
    Ok(write_batch(&ready)?)
}

impl<T: Element> Rows<'_, T> {
    fn format(&self, entries: Range<usize>, text: &mut Vec<u8>) {
        let (mut row_digits, mut digits) = (itoa::Buffer::new(), itoa::Buffer::new());
        let mut real_digits = zmij::Buffer::new();
        let Self { before, offsets, columns, values } = self;
        let (offsets, columns, values) = (&**offsets, &**columns, &**values);
        let mut start = entries.start;
        let mut row = offsets.partition_point(|&offset| offset <= start as u64);
        while start < entries.end {
            // Counted from 1, a row is the index of its own end.
            let end = entries.end.min(offsets[row] as usize);
            let row_text = row_digits.format(before + row).as_bytes();
            for (column, value) in columns[start..end].iter().zip(&values[start..]) {
                text.extend_from_slice(row_text);
                text.push(b' ');
                text.extend_from_slice(digits.format(column + 1).as_bytes());
                text.push(b' ');
                let value = value.to_f64();
                let whole = value as i32;
                let is_whole = f64::from(whole).to_bits() == value.to_bits();
                let value = if is_whole { digits.format(whole) } else { real_digits.format(value) };
                text.extend_from_slice(value.as_bytes());
                text.push(b'\n');
            }
            (start, row) = (end, row + 1);
        }
    }
}
