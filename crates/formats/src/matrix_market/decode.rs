//! From a file's bytes to its text, by what they start with.

use std::io::{self, BufReader, Cursor, Read};

use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;

use crate::limits::MAX_INFLATION;
use crate::{FileError, Result};

pub(super) type Stream<'a> = Box<dyn Read + Send + 'a>;

/// A mark, its place, and what it stands for.
const REFUSED: [(&[u8], usize, &str); 5] = [
    (b"\xFD7zX", 0, "xz data"),
    (b"\x28\xB5\x2F\xFD", 0, "zstd data"),
    (b"PK\x03\x04", 0, "a zip or npz archive"),
    (b"\xFF\xFE\0\0", 0, "UTF-32"),
    (b"\0ustar", 256, "a tar archive"),
];

/// The text, and the most bytes of it that one byte of `source` can hold.
pub(super) fn decode(source: Stream<'_>) -> Result<(Stream<'_>, u64)> {
    let buffered = |source| BufReader::with_capacity(1 << 16, source);
    let (start, source) = peek(source)?;
    let (source, inflation): (Stream, _) = match start[..] {
        [0x1F, 0x8B, ..] => (Box::new(MultiGzDecoder::new(buffered(source))), MAX_INFLATION),
        [b'B', b'Z', b'h', ..] => (Box::new(MultiBzDecoder::new(buffered(source))), u64::MAX),
        _ => (source, 1),
    };
    let (start, source) = peek(source)?;
    let is_marked = |mark, place| start.get(place..).is_some_and(|rest| rest.starts_with(mark));
    if let Some((.., name)) = REFUSED.iter().find(|&&(mark, place, _)| is_marked(mark, place)) {
        let cause = format!("found {name}, expected Matrix Market text: plain, gzip or bzip2");
        return Err(FileError::Format(cause));
    }
    let unit = match start[..] {
        [0xFF, 0xFE, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] => u16::from_be_bytes,
        _ => return Ok((source, inflation)),
    };
    Ok((Box::new(Utf16 { source, unit, bytes: Vec::new() }), inflation))
}

/// The first bytes, and a stream that still has them.
fn peek(mut source: Stream<'_>) -> io::Result<(Vec<u8>, Stream<'_>)> {
    let mut start = Vec::new();
    source.by_ref().take(512).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(source))))
}

/// UTF-16, as Windows shells redirect text, narrowed to ASCII. Only a comment may hold more than that.
struct Utf16<'a> {
    source: Stream<'a>,
    unit: fn([u8; 2]) -> u16,
    bytes: Vec<u8>,
}

impl Read for Utf16<'_> {
    fn read(&mut self, text: &mut [u8]) -> io::Result<usize> {
        self.bytes.clear();
        self.source.by_ref().take(2 * text.len() as u64).read_to_end(&mut self.bytes)?;
        let (pairs, []) = self.bytes.as_chunks() else {
            return Err(io::Error::other("the UTF-16 text ends in half a character"));
        };
        for (letter, &pair) in text.iter_mut().zip(pairs) {
            *letter = match (self.unit)(pair) {
                0xFEFF => b' ',
                ascii @ ..128 => ascii as u8,
                _ => b'?',
            };
        }
        Ok(pairs.len())
    }
}
