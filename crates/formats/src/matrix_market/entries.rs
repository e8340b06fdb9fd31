//! Parses a piece of the file's body. Pieces hold whole lines and are parsed independently.

use std::fmt::Display;

use super::header::{Field, Form, Header, Symmetry};
use super::text::{quoted, split_after_line};
use crate::error::reserve;
use crate::{FileError, Result};

/// An entry with indices from 0.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub row: u32,
    pub column: u32,
    pub value: f64,
}

/// The entries of a piece as the file stores them, and how many lines it has.
pub(super) struct Parsed {
    pub entries: Vec<Entry>,
    pub lines: u64,
}

/// Parses at most `limit` entries. Errors count lines from the start of `text`.
///
/// An array's entries come back at row and column 0, since only [`ArrayOrder`] knows their place.
pub(super) fn parse(text: &[u8], header: &Header, limit: u64) -> Result<Parsed> {
    let mut entries = Vec::new();
    // A bare CR ends a line too, but is too rare to be worth counting.
    reserve(&mut entries, memchr::memchr_iter(b'\n', text).count() + 1)?;
    let (mut scanner, mut lines) = (Scanner(text), 0);
    let room = entries.capacity().min(limit.try_into().unwrap_or(usize::MAX));
    while !scanner.0.is_empty() {
        lines += 1;
        if entries.len() < room
            && let Some((entry, rest)) = usual_line(scanner.0, header)
        {
            entries.push(entry);
            scanner.0 = rest;
            continue;
        }
        let at_line = |cause| FileError::Line { line: lines, cause };
        if scanner.end_line() {
            continue;
        }
        if entries.len() as u64 == limit {
            let cause =
                format!("more entries than the {} that the header declares", header.entries);
            return Err(at_line(cause));
        }
        reserve(&mut entries, 1)?;
        entries.push(scanner.entry(header).map_err(at_line)?);
    }
    Ok(Parsed { entries, lines })
}

/// A valid coordinate entry with single spaces and nothing else on its line, as programs write it,
/// and the text after it. [`Scanner`] takes every other line, and explains the faults.
#[inline(always)]
fn usual_line<'a>(text: &'a [u8], header: &Header) -> Option<(Entry, &'a [u8])> {
    let (row, rest) = short_number(text)?;
    let (column, rest) = short_number(rest.strip_prefix(b" ")?)?;
    let (value, rest) = match (header.banner.field, rest) {
        (Field::Pattern, _) => (1.0, rest),
        (field, [b' ', word @ ..]) => match short_number(word) {
            Some((number, rest @ [b'\n' | b'\r', ..])) => (number.into(), rest),
            _ if field == Field::Integer => return None,
            _ => fast_float2::parse_partial(word).map(|(value, len)| (value, &word[len..])).ok()?,
        },
        _ => return None,
    };
    let ([b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..]) = rest else { return None };
    let (row, column) = (row.wrapping_sub(1), column.wrapping_sub(1));
    let is_inside = row < header.shape[0] && column < header.shape[1];
    (is_inside && header.banner.form == Form::Coordinate)
        .then_some((Entry { row, column, value }, rest))
}

/// The first one to eight digits of `text` as a number, with no branch on how many there are.
#[inline(always)]
fn short_number(text: &[u8]) -> Option<(u32, &[u8])> {
    const BYTES: u64 = u64::MAX / 255;
    let digits = u64::from_le_bytes(*text.first_chunk()?) ^ (BYTES * u64::from(b'0'));
    // A byte above 9 gets its top bit set. A carry only reaches bytes after the first of those.
    let others = (digits.wrapping_add(BYTES * (127 - 9)) | digits) & (BYTES * 128);
    let len = others.trailing_zeros() / 8;
    let mut number = digits.checked_shl(64 - 8 * len)?;
    // Joins neighbouring digits, then pairs, then fours.
    for (bits, scale, mask) in
        [(8, 10, 0x00FF_00FF_00FF_00FF), (16, 100, 0xFFFF_0000_FFFF), (32, 10_000, u64::MAX)]
    {
        number = (number.wrapping_mul(scale << bits | 1) >> bits) & mask;
    }
    Some((number as u32, &text[len as usize..]))
}

/// The text that is still unread.
struct Scanner<'a>(&'a [u8]);

fn ends_word(rest: &[u8]) -> bool {
    matches!(rest.first(), None | Some(b' ' | b'\t' | b'\n' | b'\r' | b'%'))
}

impl<'a> Scanner<'a> {
    #[inline]
    fn entry(&mut self, header: &Header) -> Result<Entry, String> {
        let [rows, columns] = header.shape;
        let (row, column) = match header.banner.form {
            Form::Coordinate => (self.index("row", rows)?, self.index("column", columns)?),
            Form::Array => (0, 0),
        };
        self.skip_blanks();
        let value = match header.banner.field {
            Field::Real => self.real().ok_or_else(|| self.unexpected("a real value"))?,
            Field::Integer => self.integer().ok_or_else(|| self.unexpected("a 64-bit integer"))?,
            Field::Pattern => 1.0,
        };
        if !self.end_line() {
            return Err(self.unexpected("the end of the entry"));
        }
        Ok(Entry { row, column, value })
    }

    #[inline]
    fn skip_blanks(&mut self) {
        while let [b' ' | b'\t', rest @ ..] = self.0 {
            self.0 = rest;
        }
    }

    /// Moves to the next line if no more than blanks and a comment are left on this one.
    #[inline]
    fn end_line(&mut self) -> bool {
        self.skip_blanks();
        match self.0 {
            [b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..] => self.0 = rest,
            [] | [b'\r' | b'%', ..] => self.0 = split_after_line(self.0, 0).1,
            _ => return false,
        }
        true
    }

    /// The next word and what follows it, if it is a whole number that `f64` is sure to hold.
    #[inline(always)]
    fn whole_number(&self) -> Option<(u64, &'a [u8])> {
        let digits = self.0.strip_prefix(b"+").unwrap_or(self.0);
        let (mut rest, mut number) = (digits, 0u64);
        while let [digit @ b'0'..=b'9', tail @ ..] = rest {
            (number, rest) = (number.wrapping_mul(10).wrapping_add((digit - b'0').into()), tail);
        }
        let len = digits.len() - rest.len();
        ((1..=f64::DIGITS as usize).contains(&len) && ends_word(rest)).then_some((number, rest))
    }

    #[inline(always)]
    fn index(&mut self, axis: &str, extent: u32) -> Result<u32, String> {
        self.skip_blanks();
        match self.whole_number() {
            Some((index, rest)) if (1..=extent.into()).contains(&index) => {
                self.0 = rest;
                Ok(index as u32 - 1)
            }
            _ => Err(self.unexpected(format_args!("a {axis} from 1 to {extent}"))),
        }
    }

    #[inline(always)]
    fn real(&mut self) -> Option<f64> {
        if let Some((number, rest)) = self.whole_number() {
            self.0 = rest;
            return Some(number as f64);
        }
        let (mut value, mut len) = fast_float2::parse_partial(self.0).ok()?;
        if !ends_word(&self.0[len..]) {
            (value, len) = (self.fortran_real(len)?, self.word().len());
        }
        self.0 = &self.0[len..];
        Some(value)
    }

    /// A value such as `1.0D+00`, whose exponent's letter is at `letter`.
    #[cold]
    fn fortran_real(&self, letter: usize) -> Option<f64> {
        let mut word = self.0[letter].eq_ignore_ascii_case(&b'd').then(|| self.word().to_vec())?;
        *word.get_mut(letter)? = b'e';
        fast_float2::parse(word).ok()
    }

    #[inline]
    fn integer(&mut self) -> Option<f64> {
        let mut ahead = Scanner(self.0);
        let value = ahead.real()?;
        (value == value as i64 as f64 || value == value as u64 as f64).then(|| {
            self.0 = ahead.0;
            value
        })
    }

    fn word(&self) -> &[u8] {
        &self.0[..(0..self.0.len()).take_while(|&len| !ends_word(&self.0[len..])).count()]
    }

    #[cold]
    fn unexpected(&self, expected: impl Display) -> String {
        format!("found {}, expected {expected}", quoted(self.word()))
    }
}

/// Walks an array's stored places: down each column, and with a symmetry below the diagonal only.
pub(super) struct ArrayOrder {
    rows: u32,
    symmetry: Symmetry,
    row: u32,
    column: u32,
}

impl ArrayOrder {
    pub fn new(header: &Header) -> Self {
        let symmetry = header.banner.symmetry;
        Self {
            rows: header.shape[0],
            symmetry,
            row: (symmetry == Symmetry::Skew).into(),
            column: 0,
        }
    }

    /// Gives the next entries their places, and drops the zeros.
    pub fn place(&mut self, entries: &mut Vec<Entry>) {
        entries.retain_mut(|entry| {
            if self.row == self.rows {
                self.column += 1;
                self.row = match self.symmetry {
                    Symmetry::General => 0,
                    Symmetry::Symmetric => self.column,
                    Symmetry::Skew => self.column + 1,
                };
            }
            (entry.row, entry.column) = (self.row, self.column);
            self.row += 1;
            entry.value != 0.0
        });
        entries.shrink_to_fit();
    }
}
