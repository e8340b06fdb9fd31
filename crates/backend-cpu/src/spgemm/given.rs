//! Sums a row's products in given columns only: those of a mask, or of a planned product.
//!
//! Where the columns are few beside the products they are searched for, which skips most products.
//! Otherwise all products go to a dense window, of which only those columns are cleared and read.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::dense::Dense;
use super::operands::{Row, Sink};
use crate::buffer::Pool;

/// One step of a binary search costs about as much as this many products in a window.
const SEARCH_STEP_COST: usize = 2;
/// So short a row costs less in the window than weighing the two ways would.
const FEW_PRODUCTS: usize = 32;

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
    let segment = row.products.div_ceil(row.terms.len().max(1));
    let steps = segment.min(columns.len()) * (segment.max(columns.len()).ilog2() as usize + 1);
    if (SEARCH_STEP_COST * steps).saturating_mul(row.terms.len()) < row.products + columns.len() {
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
                if let Ok(place) = columns.binary_search(column) {
                    add(place, M::multiply(scale, value));
                }
            }
        } else {
            for (place, column) in columns.iter().enumerate() {
                if let Ok(entry) = own.binary_search(column) {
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
