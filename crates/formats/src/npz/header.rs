//! The start of a `.npy` array: a magic string, a version, and a Python dictionary such as
//! `{'descr': '<f8', 'fortran_order': False, 'shape': (3,), }`.

use std::io::{self, Read, Write};

use crate::{FileError, Result};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_DICTIONARY: u32 = 10_000;
/// The data starts at a multiple of this many bytes.
const ALIGNMENT: usize = 64;

pub(super) struct Header {
    /// NumPy's letter: `b` for bool, `i`, `u`, `f`, `c` for complex, `S` and `U` for text.
    pub kind: char,
    /// Bytes in each element.
    pub size: usize,
    pub is_big_endian: bool,
    /// Whether the first index runs fastest.
    pub is_fortran: bool,
    pub shape: Vec<usize>,
}

impl Header {
    pub fn read(source: &mut dyn Read) -> Result<Self> {
        let (mut start, mut len) = ([0; 8], [0; 4]);
        source.read_exact(&mut start)?;
        let len_bytes = match start.split_first_chunk() {
            Some((MAGIC, [1, 0])) => 2,
            Some((MAGIC, [2 | 3, 0])) => 4,
            _ => return Err(FileError::Format("expected a NumPy array of version 1 to 3".into())),
        };
        source.read_exact(&mut len[..len_bytes])?;
        let mut text = Vec::new();
        source.take(u32::from_le_bytes(len).min(MAX_DICTIONARY).into()).read_to_end(&mut text)?;
        let is_whole = text.len() == u32::from_le_bytes(len) as usize;
        let text = String::from_utf8_lossy(&text);
        Self::parse(&text).filter(|_| is_whole).ok_or_else(|| {
            let found = text.trim();
            FileError::Format(format!("found the header {found:.80}, expected an array of numbers"))
        })
    }

    fn parse(dictionary: &str) -> Option<Self> {
        let text: String = dictionary.replace('"', "'").split_whitespace().collect();
        let after = |key: &str| text.split_once(&format!("'{key}':")).map(|(_, rest)| rest);
        let mut descr = after("descr")?.strip_prefix('\'')?.split_once('\'')?.0.chars();
        let (order, kind) = (descr.next()?, descr.next()?);
        let size = descr.as_str().parse::<u16>().ok().filter(|&size| size > 0)?;
        let extents = after("shape")?.strip_prefix('(')?.split_once(')')?.0;
        // Python 2 ends a long integer with an L.
        let extent = |word: &str| word.trim_end_matches('L').parse().ok();
        Some(Self {
            kind,
            size: usize::from(size) * if kind == 'U' { 4 } else { 1 },
            is_big_endian: order == '>',
            is_fortran: after("fortran_order")?.starts_with("True"),
            shape: extents.split_terminator(',').map(extent).collect::<Option<_>>()?,
        })
    }

    /// The number of elements, which saturates.
    pub fn len(&self) -> usize {
        self.shape.iter().fold(1, |len, &extent| extent.saturating_mul(len))
    }
}

/// Starts a vector of `len` elements in this machine's byte order, or a scalar.
pub(super) fn write(sink: &mut dyn Write, kind: &str, len: Option<u64>) -> io::Result<()> {
    let order = if cfg!(target_endian = "big") { '>' } else { '<' };
    let shape = len.map(|len| format!("{len},")).unwrap_or_default();
    let text =
        format!("{{'descr': '{order}{kind}', 'fortran_order': False, 'shape': ({shape}), }}");
    let before = MAGIC.len() + 4;
    let len = (before + text.len() + 1).next_multiple_of(ALIGNMENT) - before;
    sink.write_all(&[MAGIC, &[1, 0][..], &(len as u16).to_le_bytes()].concat())?;
    writeln!(sink, "{text:0$}", len - 1)
}
