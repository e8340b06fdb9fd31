//! Sums a row's products in given columns only: those of a mask, or of a planned product.
//!
//! Where the columns are few beside the products they are searched for, which skips most products.
//! Otherwise all products go to a dense window, of which only those columns are cleared and read.
//! Short masked rows are matched many at a time, each column against all products in vector compares.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::dense::Dense;
use super::esc::List;
use super::operands::{Row, Sink};
use super::simd::{COMPARED, equal_bits};
use super::worker::BATCH_ROWS;
use crate::buffer::Pool;

/// One step of a binary search costs about as much as this many products in a window.
const SEARCH_STEP_COST: usize = 2;
/// So short a row costs less in the window than weighing the two ways would.
const FEW_PRODUCTS: usize = 32;

/// In a row this long, so many guesses usually come within this many places of a column.
const GUESSED_ROW: usize = 4096;
const GUESSES: usize = 3;
const GUESS_MARGIN: usize = 16;

/// A row that is matched has at most this many products, and entries in its mask.
const MATCHED_PRODUCTS: usize = 2 * COMPARED;
const MATCHED_COLUMNS: usize = 12;

#[inline(always)]
pub(super) fn is_matched(products: usize, mask_entries: usize) -> bool {
    (products <= MATCHED_PRODUCTS) & (mask_entries <= MATCHED_COLUMNS)
}

/// Sums the listed products of consecutive short rows in the mask's columns, which start at `offsets`.
/// `lengths` has each row's products, and gets where its entries end.
///
/// One loop runs over the columns of all rows, since a loop for each would be mispredicted.
#[inline(never)]
pub(super) fn match_short<M: Arithmetic>(
    list: &List<M>,
    offsets: &[u64],
    mask: &[u32],
    lengths: &mut [u32],
    sink: Sink<M::Sum>,
) {
    let mask = &mask[offsets[0] as usize..offsets[lengths.len()] as usize];
    let place = |offset: u64| (offset - offsets[0]) as usize;
    // For each column, first its row's products as `start << 8 | count`, then the entries before it.
    let mut notes = [0u32; BATCH_ROWS * MATCHED_COLUMNS + 1];
    let mut listed = 0;
    for (&length, &offset) in lengths.iter().zip(offsets) {
        notes[place(offset)] = listed << 8 | length;
        listed += length;
    }
    let (columns, products) = (&list.columns[..], &list.sums[..]);
    let (mut row, mut entries) = (0, 0);
    for (note, &column) in notes.iter_mut().zip(mask) {
        // Only a row's first column has a note, and the notes never fall.
        row = row.max(std::mem::replace(note, entries as u32));
        let (start, count) = ((row >> 8) as usize, row & 255);
        let ([low, high], _) = columns[start..][..MATCHED_PRODUCTS].as_chunks() else { break };
        let equal = equal_bits(low, column) | equal_bits(high, column) << COMPARED;
        let mut hits = equal & ((1u64 << count) - 1) as u32;
        // With no hit this takes a value from the list's slack, and the next column overwrites it.
        let product = |hits: u32| products[start + hits.trailing_zeros() as usize];
        let (mut sum, is_entry) = (M::add(M::EMPTY, product(hits)), hits != 0);
        while hits & hits.wrapping_sub(1) != 0 {
            hits &= hits - 1;
            sum = M::add(sum, product(hits));
        }
        (sink.columns[entries], sink.sums[entries]) = (column, sum);
        entries += usize::from(is_entry);
    }
    notes[mask.len()] = entries as u32;
    lengths.iter_mut().zip(&offsets[1..]).for_each(|(end, &offset)| *end = notes[place(offset)]);
}

/// What it costs, in products, to search a row of so many `products` and `terms` for `columns`.
#[inline(always)]
pub(super) fn search_cost(products: usize, terms: usize, columns: usize) -> usize {
    let segment = products.div_ceil(terms.max(1));
    let steps = segment.min(columns) * ((segment.max(columns) | 1).ilog2() as usize + 1);
    (SEARCH_STEP_COST * steps).saturating_mul(terms)
}

/// Whether a window of at most `window` columns beats a search for `columns`, which are not empty. If
/// so, fits the row's span to it.
#[inline]
pub(super) fn takes_window<M: Arithmetic>(
    row: &mut Row<M>,
    columns: &[u32],
    window: usize,
) -> bool {
    if row.products <= FEW_PRODUCTS
        && columns.len() <= FEW_PRODUCTS
        && !row.clipped
        && row.span.len() <= window
    {
        return true;
    }
    if search_cost(row.products, row.terms.len(), columns.len()) < row.products + columns.len() {
        return false;
    }
    let span = columns[0]..columns[columns.len() - 1] + 1;
    let clips = row.clipped || row.span.len() > window;
    let fits = !clips || span.len() <= window;
    if clips && fits {
        (row.span, row.clipped) = (span, true);
    }
    fits
}

/// Where `column` is among `columns`. In a long row each step of a binary search misses the cache,
/// so a guess from the row's density comes first.
#[inline(always)]
fn find(columns: &[u32], column: u32) -> Option<usize> {
    let (&first, &last) = (columns.first()?, columns.last()?);
    if !(first..=last).contains(&column) {
        return None;
    }
    let mut places = 0..columns.len();
    if columns.len() >= GUESSED_ROW {
        let density = columns.len() as f32 / (last - first) as f32;
        let guess = (0..GUESSES).fold(0, |place: usize, _| {
            let further = (i64::from(column) - i64::from(columns[place])) as f32 * density;
            place.saturating_add_signed(further as isize).min(columns.len() - 1)
        });
        let near = guess.saturating_sub(GUESS_MARGIN)..columns.len().min(guess + GUESS_MARGIN);
        if (columns[near.start]..=columns[near.end - 1]).contains(&column) {
            places = near;
        }
    }
    Some(places.start + columns[places].binary_search(&column).ok()?)
}

/// Calls `add` with each product that lies in `columns`, in order, and its place among them.
#[inline(always)]
pub(super) fn search<M: Arithmetic>(
    row: &Row<M>,
    columns: &[u32],
    mut add: impl FnMut(usize, M::Sum),
) {
    row.for_each_segment(|scale, own, values| {
        if own.len() <= columns.len() {
            for (column, &value) in own.iter().zip(values) {
                if let Some(place) = find(columns, *column) {
                    add(place, M::multiply(scale, value));
                }
            }
        } else {
            for (place, column) in columns.iter().enumerate() {
                if let Some(entry) = find(own, *column) {
                    add(place, M::multiply(scale, values[entry]));
                }
            }
        }
    });
}

/// Computes the entries of `row` that `mask` also has, and returns their number. `sink` has room for
/// the whole mask.
pub(super) fn accumulate_masked<M: Arithmetic>(
    pool: &Arc<Pool>,
    dense: &mut Dense<M>,
    window: usize,
    mut row: Row<M>,
    mask: &[u32],
    sink: Sink<M::Sum>,
) -> Result<usize> {
    if mask.is_empty() {
        return Ok(0);
    }
    let (columns, sums, mut len) =
        (&mut sink.columns[..mask.len()], &mut sink.sums[..mask.len()], 0);
    if takes_window(&mut row, mask, window) {
        dense.reserve(pool, row.span.len(), window)?;
        dense.accumulate_given::<1>(&row, mask, |place, sum, reached| {
            (columns[len], sums[len]) = (mask[place], sum);
            len += usize::from(reached);
        });
        return Ok(len);
    }
    // Until the last loop, `columns` holds 1 for each place that a product has reached.
    columns.fill(0);
    sums.fill(M::EMPTY);
    search(&row, mask, |place, product| {
        (columns[place], sums[place]) = (1, M::add(sums[place], product))
    });
    for (place, &column) in mask.iter().enumerate() {
        let step = columns[place] as usize;
        (columns[len], sums[len]) = (column, sums[place]);
        len += step;
    }
    Ok(len)
}
