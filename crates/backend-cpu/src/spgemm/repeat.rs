//! Computes a run of rows that repeat one pattern, several rows at a time.
//!
//! All rows of the run send their n-th product to their same entry, so that map is made once. The
//! rows then take the lanes of a vector, and no column of B is read again. Products that a mask
//! drops are left out of the map, and so never formed.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::operands::{Operands, Sink};
use crate::buffer::{CpuBuffer, Pool};

const LANES: usize = 4;
/// Shorter runs do not repay the map.
pub(super) const MIN_RUN: usize = 2 * LANES;
/// Keeps the map and the sums in the L1 cache.
pub(super) const MAX_PRODUCTS: usize = 2048;

/// Rows that each have the pattern of the row above, moved `shift` columns to the right.
pub(super) struct Run<'a> {
    pub rows: Range<usize>,
    pub shift: u32,
    /// The columns of the row above the first. Products in other columns are dropped.
    pub above: &'a [u32],
}

pub(super) struct Repeater<M: Arithmetic> {
    /// For each term with products, how many of its products stay. Then for each of those, its place in B's row and
    /// its entry.
    map: CpuBuffer<[u16; 2]>,
    sums: CpuBuffer<[M::Sum; LANES]>,
}

impl<M: Arithmetic> Default for Repeater<M> {
    fn default() -> Self {
        Self { map: CpuBuffer::default(), sums: CpuBuffer::default() }
    }
}

impl<M: Arithmetic> Repeater<M> {
    pub fn reserve(&mut self, pool: &Arc<Pool>) -> Result<()> {
        if self.map.is_empty() {
            self.sums = CpuBuffer::unspecified(pool, MAX_PRODUCTS)?;
            self.map = CpuBuffer::unspecified(pool, 2 * MAX_PRODUCTS)?;
        }
        Ok(())
    }

    /// Computes the rows of `run`, which have at most [`MAX_PRODUCTS`] products each. The sink's columns
    /// may be empty.
    #[inline(never)]
    pub fn accumulate(&mut self, operands: &Operands<M>, run: &Run, sink: Sink<M::Sum>) {
        let &Operands { a, b, a_values, b_values } = operands;
        let (terms, entries) = (a.row(run.rows.start - 1), run.above.len());
        let mut len = 0;
        for &term in terms {
            let (head, mut entry) = (len, 0);
            let columns = b.row(term as usize);
            if columns.is_empty() {
                continue;
            }
            len += 1;
            for (product, column) in (0..).zip(columns) {
                if run.above.get(entry) != Some(column) {
                    entry = run.above.partition_point(|above| above < column);
                    if run.above.get(entry) != Some(column) {
                        continue;
                    }
                }
                self.map[len] = [product, entry as u16];
                (len, entry) = (len + 1, entry + 1);
            }
            self.map[head] = [(len - head - 1) as u16, 0];
        }

        let sums = &mut self.sums[..entries];
        // The last group overlaps the one before it.
        for first in (0..run.rows.len()).step_by(LANES).map(|row| row.min(run.rows.len() - LANES)) {
            sums.fill([M::EMPTY; LANES]);
            let scales = lanes(
                &a_values[a.entries(run.rows.start + first).start..],
                terms.len(),
                terms.len(),
            );
            let mut map = &self.map[..];
            for (index, &term) in terms.iter().enumerate() {
                let scales = scales.map(|scales| M::widen(scales[index]));
                // Shifted rows of B have one length and follow each other; repeats use one row.
                let above = b.entries(term as usize);
                let (len, stride) = (above.len(), above.len() * run.shift as usize);
                if len == 0 {
                    continue;
                }
                let (kept, rest) = map[1..].split_at(map[0][0].into());
                let values = lanes(&b_values[above.start + (first + 1) * stride..], stride, len);
                for &[product, entry] in kept {
                    let sums = &mut sums[usize::from(entry)];
                    let products: [_; LANES] = std::array::from_fn(|lane| {
                        M::multiply(scales[lane], values[lane][usize::from(product)])
                    });
                    *sums = std::array::from_fn(|lane| M::add(sums[lane], products[lane]));
                }
                map = rest;
            }
            for lane in 0..LANES {
                let own = (first + lane) * entries..(first + lane + 1) * entries;
                let shift = (first + lane + 1) as u32 * run.shift;
                let columns =
                    sink.columns.get_mut(own.clone()).unwrap_or_default().iter_mut().zip(run.above);
                columns.for_each(|(column, above)| *column = above + shift);
                sink.sums[own].iter_mut().zip(&*sums).for_each(|(sum, lanes)| *sum = lanes[lane]);
            }
        }
    }
}

/// One slice of `len` values for each lane, `stride` apart.
#[inline(always)]
fn lanes<V>(values: &[V], stride: usize, len: usize) -> [&[V]; LANES] {
    std::array::from_fn(|lane| &values[lane * stride..][..len])
}
