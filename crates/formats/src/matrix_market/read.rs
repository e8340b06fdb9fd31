//! The reader's pipeline: one thread fetches and inflates a block while the others parse the last.
//! Memory follows what the file holds, never what its header claims.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rayon::prelude::*;
use sparsefuse_core::Element;
use sparsefuse_ops_sparse::CsrMatrix;

use super::assemble::assemble;
use super::entries::{self, ArrayOrder, Entry};
use super::header::{Banner, Form, Header};
use super::text::{Blocks, split_after_line};
use crate::error::naming;
use crate::{FileError, Result};

/// Bytes of text in one parsing task.
const PIECE: usize = 128 << 10;
const PIECES_PER_THREAD: usize = 4;

/// Reads a real, integer or pattern matrix from a plain, gzip or bzip2 file.
///
/// A symmetry is expanded and repeated entries are summed. The coordinate form keeps its stored
/// zeros; the array form drops them.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("file");
/// std::fs::write(&path, "%%MatrixMarket matrix coordinate pattern general\n2 2 1\n2 1\n")?;
/// assert_eq!(matrix_market::read::<f32>(&path)?.values(), [1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read<T: Element>(path: impl AsRef<Path>) -> Result<CsrMatrix<T>> {
    naming(path.as_ref(), || {
        let mut file = File::open(&path)?;
        let metadata = file.metadata()?;
        let (header, pieces) =
            read_entries(&mut file, metadata.is_file().then_some(metadata.len()))?;
        assemble(&header, pieces)
    })
}

/// As [`read`], from any stream.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
/// let text = "%%MatrixMarket matrix array real general\n1 2\n0\n2.5\n";
/// assert_eq!(matrix_market::read_from::<f32>(text.as_bytes())?.values(), [2.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read_from<T: Element>(mut source: impl Read + Send) -> Result<CsrMatrix<T>> {
    let (header, pieces) = read_entries(&mut source, None)?;
    assemble(&header, pieces)
}

fn read_entries(
    source: &mut (dyn Read + Send),
    stored_len: Option<u64>,
) -> Result<(Header, Vec<Vec<Entry>>)> {
    let mut blocks = Blocks::new(source, stored_len)?;
    let (mut block, mut next_block) = (Vec::new(), Vec::new());
    let mut body = read_header(&mut blocks, &mut block)?;
    let block_len = PIECE * PIECES_PER_THREAD * rayon::current_num_threads();
    loop {
        let (fetched, parsed) =
            rayon::join(|| blocks.next(&mut next_block, block_len), || body.parse(&block));
        parsed.and(fetched)?;
        if next_block.is_empty() {
            return body.finish();
        }
        std::mem::swap(&mut block, &mut next_block);
    }
}

/// Reads through the size line, and leaves in `block` the text that follows it.
fn read_header(blocks: &mut Blocks<'_>, block: &mut Vec<u8>) -> Result<Body> {
    let (mut banner, mut line) = (None::<Banner>, 0);
    loop {
        blocks.next(block, PIECE)?;
        if block.is_empty() {
            let missing = if banner.is_some() { "the size line" } else { "a Matrix Market banner" };
            let cause = format!("found the end of the file, expected {missing}");
            return Err(FileError::Line { line: line + 1, cause });
        }
        let mut rest = &block[..];
        while !rest.is_empty() {
            let text;
            ((text, rest), line) = (split_after_line(rest, 0), line + 1);
            let text = text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text).trim_ascii();
            let at_line = |cause| FileError::Line { line, cause };
            match (banner, text) {
                (_, []) | (Some(_), [b'%', ..]) => {}
                (None, _) => banner = Some(Banner::parse(text).map_err(at_line)?),
                (Some(banner), _) => {
                    let header = banner.with_size(text, blocks.capacity).map_err(at_line)?;
                    block.drain(..block.len() - rest.len());
                    return Ok(Body::new(header, line));
                }
            }
        }
    }
}

/// The entries so far.
struct Body {
    header: Header,
    array_order: ArrayOrder,
    lines: u64,
    missing: u64,
    pieces: Vec<Vec<Entry>>,
}

impl Body {
    fn new(header: Header, lines: u64) -> Self {
        let array_order = ArrayOrder::new(&header);
        Self { header, array_order, lines, missing: header.entries, pieces: Vec::new() }
    }

    fn parse(&mut self, mut block: &[u8]) -> Result<()> {
        let mut texts = Vec::new();
        while !block.is_empty() {
            let text;
            (text, block) = split_after_line(block, PIECE);
            texts.push(text);
        }
        let parse = |text: &&[u8]| entries::parse(text, &self.header, self.missing).ok();
        let pieces: Vec<_> = texts.par_iter().map(parse).collect();
        for (text, piece) in texts.into_iter().zip(pieces) {
            let mut piece =
                match piece.filter(|piece| piece.entries.len() as u64 <= self.missing) {
                    Some(piece) => piece,
                    // Only now is the exact limit known, and with it the first line at fault.
                    None => entries::parse(text, &self.header, self.missing).map_err(|error| {
                        match error {
                            FileError::Line { line, cause } => {
                                FileError::Line { line: self.lines + line, cause }
                            }
                            other => other,
                        }
                    })?,
                };
            self.lines += piece.lines;
            self.missing -= piece.entries.len() as u64;
            if self.header.banner.form == Form::Array {
                self.array_order.place(&mut piece.entries);
            }
            if !piece.entries.is_empty() {
                self.pieces.push(piece.entries);
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<(Header, Vec<Vec<Entry>>)> {
        if self.missing > 0 {
            let (declared, found) = (self.header.entries, self.header.entries - self.missing);
            let cause = format!("the file is truncated after {found} of its {declared} entries");
            return Err(FileError::Line { line: self.lines, cause });
        }
        Ok((self.header, self.pieces))
    }
}
