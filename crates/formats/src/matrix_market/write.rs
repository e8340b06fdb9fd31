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
pub fn write<T: Element>(path: impl AsRef<Path>, matrix: &CsrMatrix<T>) -> Result<()> {
    let path = path.as_ref();
    let mut file = OutputFile::create(path)?;
    naming(path, || write_to(&mut file, matrix, Compression::for_path(path)))?;
    file.commit()
}

/// As [`write()`], to any stream.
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
    pub fn new(mut sink: W, shape: [usize; 2], nnz: u64, compression: Compression) -> Result<Self> {
        let ([rows, columns], banner) = (shape, "%%MatrixMarket matrix coordinate real general");
        let mut header = format!("{banner}\n{rows} {columns} {nnz}\n").into_bytes();
        compression.apply(&mut header)?;
        sink.write_all(&header)?;
        Ok(Self { sink, compression, tally: Tally::new(shape, nnz) })
    }

    /// Writes the next rows. A block on the CPU is not copied, and one on a GPU is read back.
    pub fn write<T: Element, D: Device>(&mut self, block: &Csr<T, D>) -> Result<()> {
        let rows = self.tally.take(block)?;
        self.write_rows(&rows)
    }

    /// Flushes the sink. It is an error if the blocks do not add up to what the header says.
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
