//! Sorts parsed entries into CSR. A task counts and then fills one band of rows, which is small
//! enough to stay in the cache. It visits the pieces that reach its band in file order, so the result
//! does not depend on the thread count.

use std::ops::Range;

use rayon::prelude::*;
use sparsefuse_core::{Element, try_filled};
use sparsefuse_ops_sparse::CsrMatrix;

use super::entries::Entry;
use super::header::{Header, Symmetry};
use crate::Result;
use crate::error::zeroed;

const BAND_ENTRIES: u64 = 32 << 10;
/// With more, a shuffled piece would have too few entries in each to be read at speed.
const MAX_BANDS: u64 = 128;
/// A piece that reaches more bands than this is grouped by band, so that each reads only its part.
const MAX_SHARING_BANDS: usize = 3;

struct Piece {
    entries: Vec<Entry>,
    /// The mirror images that `entries` leaves out.
    symmetry: Symmetry,
    /// The bands that the entries and their mirror images span.
    bands: Range<usize>,
    /// Where each of those starts in `entries`, if the piece is grouped.
    starts: Option<Vec<usize>>,
}

/// Hands `visit` each entry, followed by its mirror image if it has one.
#[inline]
fn expand(entries: &[Entry], symmetry: Symmetry, mut visit: impl FnMut(Entry)) {
    for &entry @ Entry { row, column, value } in entries {
        visit(entry);
        if symmetry != Symmetry::General && row != column {
            let value = if symmetry == Symmetry::Skew { -value } else { value };
            visit(Entry { row: column, column: row, value });
        }
    }
}

impl Piece {
    /// A band has `1 << band_bits` rows.
    fn new(entries: Vec<Entry>, symmetry: Symmetry, band_bits: u32) -> Result<Self> {
        let band_of = |row: u32| (u64::from(row) >> band_bits) as usize;
        let (mut first, mut last) = (u32::MAX, 0);
        expand(&entries, symmetry, |Entry { row, .. }| {
            (first, last) = (first.min(row), last.max(row))
        });
        let bands = band_of(first)..band_of(last) + 1;
        if bands.len() <= MAX_SHARING_BANDS {
            return Ok(Self { entries, symmetry, bands, starts: None });
        }
        // Counts sit two places up, so that filling leaves each band's start in its own slot.
        let mut starts = try_filled(0, bands.len() + 2)?;
        expand(&entries, symmetry, |entry| starts[band_of(entry.row) - bands.start + 2] += 1);
        (2..starts.len()).for_each(|slot| starts[slot] += starts[slot - 1]);
        let mut grouped = try_filled(entries[0], starts[bands.len() + 1])?;
        expand(&entries, symmetry, |entry| {
            let next = &mut starts[band_of(entry.row) - bands.start + 1];
            grouped[*next] = entry;
            *next += 1;
        });
        Ok(Self { entries: grouped, symmetry: Symmetry::General, bands, starts: Some(starts) })
    }
}

/// Hands `visit` each entry of the full matrix that lies in `band`, with its row within the band.
fn visit_band(
    pieces: &[Piece],
    band: usize,
    band_bits: u32,
    mut visit: impl FnMut(usize, u32, f64),
) {
    for piece in pieces.iter().filter(|piece| piece.bands.contains(&band)) {
        let slot = band - piece.bands.start;
        let part = piece.starts.as_ref().map(|starts| starts[slot]..starts[slot + 1]);
        let entries = &piece.entries[part.unwrap_or(0..piece.entries.len())];
        expand(entries, piece.symmetry, |Entry { row, column, value }| {
            let within = (row as usize).wrapping_sub(band << band_bits);
            if within >> band_bits == 0 {
                visit(within, column, value);
            }
        });
    }
}

pub(super) fn assemble<T: Element>(
    header: &Header,
    pieces: Vec<Vec<Entry>>,
) -> Result<CsrMatrix<T>> {
    let (shape, symmetry) = (header.shape.map(|extent| extent as usize), header.banner.symmetry);
    let bands = (header.entries / BAND_ENTRIES).clamp(2, MAX_BANDS) as usize;
    let band_rows = shape[0].div_ceil(bands).next_power_of_two();
    let band_bits = band_rows.ilog2();
    let pieces = pieces.into_par_iter().map(|piece| Piece::new(piece, symmetry, band_bits));
    let pieces = pieces.collect::<Result<Vec<_>>>()?;

    // Each row's slot holds its length, then its next free place in the band, and last its end.
    let mut offsets = zeroed::<u64>(shape[0] + 1)?;
    let count_band = |(band, slots): (usize, &mut [u64])| {
        visit_band(&pieces, band, band_bits, |row, _, _| slots[row] += 1);
        slots.iter_mut().fold(0, |start, slot| start + std::mem::replace(slot, start)) as usize
    };
    let lens: Vec<_> = offsets[1..].par_chunks_mut(band_rows).enumerate().map(count_band).collect();

    let nnz = lens.iter().sum();
    let (mut columns, mut values) = (zeroed::<u32>(nnz)?, zeroed::<T>(nnz)?);
    rayon::scope(|scope| {
        let (mut columns, mut values, pieces) = (&mut columns[..], &mut values[..], &pieces);
        for (band, slots) in offsets[1..].chunks_mut(band_rows).enumerate() {
            let start = (nnz - columns.len()) as u64;
            let columns = columns.split_off_mut(..lens[band]).expect("the lengths sum to nnz");
            let values = values.split_off_mut(..lens[band]).expect("the lengths sum to nnz");
            scope.spawn(move |_| {
                visit_band(pieces, band, band_bits, |row, column, value| {
                    let place = slots[row] as usize;
                    (columns[place], values[place]) = (column, T::from_f64(value));
                    slots[row] += 1;
                });
                slots.iter_mut().for_each(|slot| *slot += start);
            });
        }
    });
    drop(pieces);
    Ok(CsrMatrix::new(shape, offsets, columns, values)?)
}
