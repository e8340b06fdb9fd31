//! Sorts parsed entries into CSR. Each thread counts and then fills one band of rows, visiting the
//! pieces that reach its band in file order, so the result does not depend on the thread count.

use std::ops::Range;

use rayon::prelude::*;
use sparsefuse_core::Element;
use sparsefuse_ops_sparse::CsrMatrix;

use super::entries::Entry;
use super::header::{Header, Symmetry};
use crate::Result;
use crate::error::zeroed;

/// Every band of an unsorted file reads all its entries, so more bands only add traffic.
const MAX_BANDS: usize = 8;

/// Entries, with the rows that they and their mirror images span.
struct Piece {
    entries: Vec<Entry>,
    rows: Range<usize>,
}

impl Piece {
    fn new(entries: Vec<Entry>, symmetry: Symmetry) -> Self {
        let (first, last) = entries.iter().fold((u32::MAX, 0), |(first, last), entry| {
            let mirror = if symmetry == Symmetry::General { entry.row } else { entry.column };
            (first.min(entry.row).min(mirror), last.max(entry.row).max(mirror))
        });
        Self { entries, rows: first as usize..last as usize + 1 }
    }
}

/// Hands `visit` each entry of the full matrix that lies in `band`, with its row within the band.
fn visit_band(
    pieces: &[Piece],
    symmetry: Symmetry,
    band: Range<usize>,
    mut visit: impl FnMut(usize, u32, f64),
) {
    let mut offer = |row: u32, column, value| {
        if band.contains(&(row as usize)) {
            visit(row as usize - band.start, column, value);
        }
    };
    let reaches = |piece: &&Piece| piece.rows.start < band.end && band.start < piece.rows.end;
    for piece in pieces.iter().filter(reaches) {
        for &Entry { row, column, value } in &piece.entries {
            offer(row, column, value);
            if symmetry != Symmetry::General && row != column {
                offer(column, row, if symmetry == Symmetry::Skew { -value } else { value });
            }
        }
    }
}

pub(super) fn assemble<T: Element>(
    header: &Header,
    pieces: Vec<Vec<Entry>>,
) -> Result<CsrMatrix<T>> {
    let (shape, symmetry) = (header.shape.map(|extent| extent as usize), header.banner.symmetry);
    let pieces: Vec<_> = pieces.into_par_iter().map(|piece| Piece::new(piece, symmetry)).collect();
    let band_rows = shape[0].div_ceil(rayon::current_num_threads().min(MAX_BANDS)).max(1);
    let rows_of = |band: usize, slots: &[u64]| band * band_rows..band * band_rows + slots.len();

    // Each row's slot holds its length, then its next free place in the band, and last its end.
    let mut offsets = zeroed::<u64>(shape[0] + 1)?;
    let count_band = |(band, slots): (usize, &mut [u64])| {
        visit_band(&pieces, symmetry, rows_of(band, slots), |row, _, _| slots[row] += 1);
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
                visit_band(pieces, symmetry, rows_of(band, slots), |row, column, value| {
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
