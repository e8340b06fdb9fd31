//! The writer's pipeline: one thread writes a batch of pieces while the others format the next.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use flate2::write::GzEncoder;
use rayon::prelude::*;
use sparsefuse_core::Element;
use sparsefuse_ops_sparse::CsrMatrix;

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
    mut sink: impl Write + Send,
    matrix: &CsrMatrix<T>,
    compression: Compression,
) -> Result<()> {
    let ([rows, columns], nnz) = (matrix.shape(), matrix.nnz());
    let header = format!("%%MatrixMarket matrix coordinate real general\n{rows} {columns} {nnz}\n");
    let format = |entries, text: &mut Vec<u8>| format_entries(matrix, entries, text);
    write_pieces(&mut sink, header.into_bytes(), nnz, &format, compression)
}

type Format<'a> = dyn Fn(Range<usize>, &mut Vec<u8>) + Sync + 'a;

fn write_pieces(
    sink: &mut (dyn Write + Send),
    mut header: Vec<u8>,
    nnz: usize,
    format: &Format<'_>,
    compression: Compression,
) -> Result<()> {
    let batch_entries = PIECE * PIECES_PER_THREAD * rayon::current_num_threads();
    let mut write_batch =
        |texts: &[Vec<u8>]| texts.iter().try_for_each(|text| sink.write_all(text));
    compression.apply(&mut header)?;
    let (mut ready, mut next) = (vec![header], Vec::new());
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
    write_batch(&ready)?;
    Ok(sink.flush()?)
}

fn format_entries<T: Element>(matrix: &CsrMatrix<T>, entries: Range<usize>, text: &mut Vec<u8>) {
    let (mut row_digits, mut digits) = (itoa::Buffer::new(), itoa::Buffer::new());
    let mut real_digits = zmij::Buffer::new();
    let offsets = matrix.offsets();
    let mut start = entries.start;
    let mut row = offsets.partition_point(|&offset| offset <= start as u64);
    while start < entries.end {
        // Counted from 1, a row is the index of its own end.
        let end = entries.end.min(offsets[row] as usize);
        let row_text = row_digits.format(row).as_bytes();
        for (column, value) in matrix.columns()[start..end].iter().zip(&matrix.values()[start..]) {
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
