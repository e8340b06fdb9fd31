//! The dense accumulator: a window of sums indexed by column, and two levels of marks.
//!
//! Each product adds to its sum and marks its column and its block of 64 columns. The marks are
//! bytes, so marking is a plain store that waits for nothing. Scanning the block marks and then the
//! marked blocks yields the columns in order. Between rows all sums are empty and all marks clear.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::operands::{Row, SLACK, Sink};
use super::simd::{BLOCK, Blocks, Simd};
use crate::buffer::{CpuBuffer, Pool};

/// With this many products for each block, scanning every block costs less than marking blocks.
const PRODUCTS_PER_UNMARKED_BLOCK: usize = 3;
/// Nearly dense rows of B are added in runs of this many consecutive columns.
const RUN: usize = 8;

pub(super) struct Dense<M: Arithmetic> {
    sums: CpuBuffer<M::Sum>,
    marks: CpuBuffer<u8>,
    block_marks: CpuBuffer<u8>,
    marked_blocks: CpuBuffer<u32>,
}

impl<M: Arithmetic> Default for Dense<M> {
    fn default() -> Self {
        let (sums, marks, block_marks, marked_blocks) = Default::default();
        Self { sums, marks, block_marks, marked_blocks }
    }
}

impl<M: Arithmetic> Dense<M> {
    /// Makes the window at least `width` wide, and not much wider than `limit`.
    #[inline]
    pub fn reserve(&mut self, pool: &Arc<Pool>, width: usize, limit: usize) -> Result<()> {
        if width <= self.sums.len() {
            return Ok(());
        }
        self.grow(pool, (2 * self.sums.len()).min(limit).max(width))
    }

    #[cold]
    fn grow(&mut self, pool: &Arc<Pool>, width: usize) -> Result<()> {
        *self = Self::default();
        let blocks = width.div_ceil(BLOCK);
        let mut grown = Self {
            sums: CpuBuffer::unspecified(pool, blocks * BLOCK)?,
            marks: CpuBuffer::unspecified(pool, blocks * BLOCK)?,
            block_marks: CpuBuffer::unspecified(pool, blocks.next_multiple_of(BLOCK))?,
            marked_blocks: CpuBuffer::unspecified(pool, blocks + SLACK)?,
        };
        grown.sums.fill(M::EMPTY);
        grown.marks.fill(0);
        grown.block_marks.fill(0);
        *self = grown;
        Ok(())
    }

    /// Computes `row` and returns its length.
    #[inline(never)]
    pub fn accumulate(&mut self, simd: Simd, row: &Row<M>, sink: Sink<M::Sum>) -> usize {
        let blocks = row.span.len().div_ceil(BLOCK);
        let marked = if row.products >= PRODUCTS_PER_UNMARKED_BLOCK * blocks {
            self.scatter::<1>(row);
            Blocks::First(blocks)
        } else {
            self.scatter::<2>(row);
            let all = Blocks::First(blocks.div_ceil(BLOCK));
            let count = simd.take_marks(&mut self.block_marks, all, &mut self.marked_blocks);
            Blocks::Listed(&self.marked_blocks[..count])
        };
        let len = simd.take_marks(&mut self.marks, marked, sink.columns);
        let (sums, start) = (&mut self.sums[..], row.span.start);
        for (column, sum) in sink.columns[..len].iter_mut().zip(&mut sink.sums[..len]) {
            // SAFETY: the place of a mark is a place in `sums`, which is as long as `marks`.
            let slot = unsafe { sums.get_unchecked_mut(*column as usize) };
            *sum = std::mem::replace(slot, M::EMPTY);
            *column += start;
        }
        len
    }

    /// Computes a row whose columns are known to be `columns`, which needs no marks.
    #[inline(never)]
    pub fn accumulate_known(&mut self, row: &Row<M>, columns: &[u32], out: &mut [M::Sum]) {
        self.scatter::<0>(row);
        let (sums, start) = (&mut self.sums[..], row.span.start);
        for (column, sum) in columns.iter().zip(out) {
            *sum = std::mem::replace(&mut sums[(column - start) as usize], M::EMPTY);
        }
    }

    /// Adds the products to their sums, and sets `LEVELS` levels of marks.
    #[inline(always)]
    fn scatter<const LEVELS: usize>(&mut self, row: &Row<M>) {
        assert!(row.span.len() <= self.sums.len());
        let start = row.span.start as usize;
        let sums = self.sums.as_mut_ptr();
        let (marks, block_marks) = (self.marks.as_mut_ptr(), self.block_marks.as_mut_ptr());
        // Adds `values` to consecutive columns. Its callers pass columns of the row's products.
        let add = |column: u32, scale: M::Sum, values: &[M::Value]| {
            let place = column as usize - start;
            // SAFETY: the columns lie in the span, which fits the window; nothing else refers to it.
            unsafe {
                let sums = std::slice::from_raw_parts_mut(sums.add(place), values.len());
                for (sum, &value) in sums.iter_mut().zip(values) {
                    *sum = M::add(*sum, M::multiply(scale, value));
                }
                if LEVELS >= 1 {
                    marks.add(place).write_bytes(u8::MAX, values.len());
                }
                if LEVELS == 2 {
                    block_marks.add(place / BLOCK).write(u8::MAX);
                }
            }
        };
        row.for_each_segment(
            #[inline(always)]
            |scale, mut columns, mut values| {
                if LEVELS < 2 && is_nearly_dense(columns) {
                    while let (Some(run), Some(&copy)) =
                        (columns.first_chunk::<RUN>(), values.first_chunk::<RUN>())
                    {
                        let step = if (run[RUN - 1] - run[0]) as usize == RUN - 1 {
                            add(run[0], scale, &copy);
                            RUN
                        } else {
                            add(run[0], scale, &copy[..1]);
                            1
                        };
                        (columns, values) = (&columns[step..], &values[step..]);
                    }
                }
                for (&column, &value) in columns.iter().zip(values) {
                    add(column, scale, &[value]);
                }
            },
        );
    }
}

#[inline(always)]
fn is_nearly_dense(columns: &[u32]) -> bool {
    let len = columns.len();
    len >= 4 * RUN && ((columns[len - 1] - columns[0]) as usize) < len + len / RUN
}
