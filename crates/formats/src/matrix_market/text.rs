//! Cuts a stream into whole lines, which end in LF, CRLF or a bare CR.

use std::io::Read;

use memchr::{memchr2, memrchr2};

use super::decode::{Stream, decode};
use crate::error::reserve;
use crate::{FileError, Result};

/// The longest line that is certain to be read.
const MAX_LINE: usize = 1 << 20;

/// The text of a stream, in blocks of whole lines.
pub(super) struct Blocks<'a> {
    source: Stream<'a>,
    /// The start of a line that the last block cut off.
    carry: Vec<u8>,
    /// The most bytes of text that the stream can hold.
    pub capacity: u64,
}

impl<'a> Blocks<'a> {
    /// `stored_len` is the stream's length before any decompression, if it is known.
    pub fn new(source: &'a mut (dyn Read + Send), stored_len: Option<u64>) -> Result<Self> {
        let (source, inflation) = decode(Box::new(source))?;
        let capacity = stored_len.map_or(u64::MAX, |len| len.saturating_mul(inflation));
        Ok(Self { source, carry: Vec::new(), capacity })
    }

    /// Replaces `block` with about `len` more bytes, or with none at the end of the stream.
    pub fn next(&mut self, block: &mut Vec<u8>, len: usize) -> Result<()> {
        block.clear();
        block.append(&mut self.carry);
        loop {
            reserve(block, len)?;
            if self.source.by_ref().take(len as u64).read_to_end(block)? < len {
                return Ok(());
            }
            // A final CR may be half of a CRLF.
            if let Some(end) = memrchr2(b'\n', b'\r', block.strip_suffix(b"\r").unwrap_or(block)) {
                self.carry.extend_from_slice(&block[end + 1..]);
                block.truncate(end + 1);
                return Ok(());
            }
            if block.len() > MAX_LINE {
                let cause = format!("found a line of over {MAX_LINE} bytes, expected text");
                return Err(FileError::Format(cause));
            }
        }
    }
}

/// Splits `text` after the first line end at or past `from`, or at its end.
pub(super) fn split_after_line(text: &[u8], from: usize) -> (&[u8], &[u8]) {
    let end = text.get(from..).and_then(|tail| memchr2(b'\n', b'\r', tail));
    text.split_at(end.map_or(text.len(), |end| {
        from + end + if text[from + end..].starts_with(b"\r\n") { 2 } else { 1 }
    }))
}

/// The start of a word from the file, fit for an error message.
pub(super) fn quoted(word: &[u8]) -> String {
    const SHOWN: usize = 32;
    let ellipsis = if word.len() > SHOWN { "..." } else { "" };
    match word {
        [] => "the end of the line".into(),
        _ => format!("`{}{ellipsis}`", word[..word.len().min(SHOWN)].escape_ascii()),
    }
}
