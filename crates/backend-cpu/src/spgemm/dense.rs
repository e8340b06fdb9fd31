//! The dense accumulator: a window of sums indexed by column, and two levels of marks.
//!
//! Each product adds to its sum and marks its column and its block of 64 columns. The marks are
//! bytes, so marking is a plain store that waits for nothing. Scanning the block marks and then the
//! marked blocks yields the columns in order. Between rows all sums are empty and all marks clear,
//! unless the window serves given columns.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::operands::{Reads, Row, SLACK, Sink};
use super::simd::{BLOCK, Blocks, Simd};
use super::tasks::MANY_TERMS;
use super::tiles::{TILE, TiledRow};
use crate::buffer::{CpuBuffer, Pool};

/// With this many products for each block, scanning every block costs less than marking blocks.
const PRODUCTS_PER_UNMARKED_BLOCK: usize = 3;

/// A piece of a row of many terms tests each entry of a row of B shorter than this, in place of a search.
const TESTED_ROW: usize = 16;
/// The products that pass are added this many at a time.
const PICKED: usize = 512;

pub(super) struct Dense<M: Arithmetic> {
    simd: Simd,
    sums: CpuBuffer<M::Sum>,
    marks: CpuBuffer<u8>,
    block_marks: CpuBuffer<u8>,
    marked_blocks: CpuBuffer<u32>,
}

impl<M: Arithmetic> Dense<M> {
    pub fn new(simd: Simd) -> Self {
        let (sums, marks, block_marks, marked_blocks) = Default::default();
        Self { simd, sums, marks, block_marks, marked_blocks }
    }

    /// Makes the window hold any span of `width` columns, and not much wider than `limit`.
    #[inline]
    pub fn reserve(&mut self, pool: &Arc<Pool>, width: usize, limit: usize) -> Result<()> {
        let width = width + 2 * TILE;
        if width <= self.sums.len() {
            return Ok(());
        }
        self.grow(pool, (2 * self.sums.len()).min(limit).max(width))
    }

    #[cold]
    fn grow(&mut self, pool: &Arc<Pool>, width: usize) -> Result<()> {
        *self = Self::new(self.simd);
        let blocks = width.div_ceil(BLOCK);
        let mut grown = Self {
            simd: self.simd,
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
    pub fn accumulate(&mut self, row: &Row<M>, sink: Sink<M::Sum>) -> usize {
        let (simd, start) = (self.simd, window_start(row));
        let blocks = ((row.span.end - start) as usize).div_ceil(BLOCK);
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
        let sums = &mut self.sums[..];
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
        let (sums, start) = (&mut self.sums[..], window_start(row));
        for (column, sum) in columns.iter().zip(out) {
            *sum = std::mem::replace(&mut sums[(column - start) as usize], M::EMPTY);
        }
    }

    /// Writes every column of the row's span, those without a product too, which needs no marks.
    #[inline(never)]
    pub fn accumulate_whole(&mut self, row: &Row<M>, sink: &mut Sink<M::Sum>) {
        self.scatter::<0>(row);
        let sums =
            &mut self.sums[(row.span.start - window_start(row)) as usize..][..row.span.len()];
        sink.sums[..sums.len()].copy_from_slice(sums);
        sums.fill(M::EMPTY);
        sink.columns.iter_mut().zip(row.span.clone()).for_each(|(slot, column)| *slot = column);
    }

    /// Calls `take` with the place of each of `columns`, which lie in the row's span, and its sum. With
    /// one level of marks, also with whether any product reached it.
    ///
    /// This clears those columns first and leaves the window dirty, so no other method may follow.
    #[inline(always)]
    pub fn accumulate_given<const LEVELS: usize>(
        &mut self,
        row: &Row<M>,
        columns: &[u32],
        mut take: impl FnMut(usize, M::Sum, bool),
    ) {
        let start = window_start(row);
        let places = columns.iter().map(|column| (column - start) as usize);
        let (sums, marks) = (&mut self.sums[..], &mut self.marks[..]);
        for place in places.clone() {
            sums[place] = M::EMPTY;
            if LEVELS > 0 {
                marks[place] = 0;
            }
        }
        self.scatter::<LEVELS>(row);
        let (sums, marks) = (&self.sums[..], &self.marks[..]);
        for (index, place) in places.enumerate() {
            take(index, sums[place], LEVELS > 0 && marks[place] != 0);
        }
    }

    /// Adds the products to their sums, and sets `LEVELS` levels of marks.
    #[inline(always)]
    fn scatter<const LEVELS: usize>(&mut self, row: &Row<M>) {
        assert!(row.span.len() + 2 * TILE <= self.sums.len());
        let window = Window::<M, LEVELS> {
            start: window_start(row) as usize,
            sums: self.sums.as_mut_ptr(),
            marks: self.marks.as_mut_ptr(),
            block_marks: self.block_marks.as_mut_ptr(),
        };
        if row.clipped && row.terms.len() >= MANY_TERMS {
            // SAFETY: the window holds the row's span.
            return unsafe { window.add_piece(row) };
        }
        let Some(tiles) = row.tiles.filter(|_| !row.clipped) else {
            // SAFETY: the columns are those of the row's products.
            return row.for_each_segment(
                #[inline(always)]
                |scale, columns, values| unsafe { window.add_entries(scale, columns, values) },
            );
        };
        let (columns, values) = (row.operands.b.columns, row.operands.b_values);
        self.simd.with_wide_vectors(
            #[inline(always)]
            move || {
                row.for_each_term(
                    #[inline(always)]
                    |scale, term, entries| {
                        // SAFETY: the columns are those of the row's products, or tiles around them.
                        unsafe {
                            match tiles
                                .row(term, entries.start)
                                .filter(|_| M::ignores_padding(scale))
                            {
                                Some(tiled) => window.add_tiles(scale, tiled),
                                None => window.add_entries(
                                    scale,
                                    &columns[entries.clone()],
                                    &values[entries],
                                ),
                            }
                        }
                    },
                );
            },
        );
    }
}

/// The column of the window's first sum. Tiles are aligned within the window as they are within B.
#[inline(always)]
fn window_start<M: Arithmetic>(row: &Row<M>) -> u32 {
    row.span.start & !(TILE as u32 - 1)
}

/// The arrays of a [`Dense`] that is borrowed exclusively and holds every tile of a row's span.
struct Window<M: Arithmetic, const LEVELS: usize> {
    start: usize,
    sums: *mut M::Sum,
    marks: *mut u8,
    block_marks: *mut u8,
}

impl<M: Arithmetic, const LEVELS: usize> Window<M, LEVELS> {
    /// # Safety
    /// The columns must lie in the row's span.
    #[inline(always)]
    unsafe fn add_entries(&self, scale: M::Sum, columns: &[u32], values: &[M::Value]) {
        for (&column, &value) in columns.iter().zip(values) {
            // SAFETY: the column lies in the span.
            unsafe { self.add(column, M::multiply(scale, value)) };
        }
    }

    /// # Safety
    /// The column must lie in the row's span.
    #[inline(always)]
    unsafe fn add(&self, column: u32, product: M::Sum) {
        let place = column as usize - self.start;
        // SAFETY: the arrays cover the span.
        unsafe {
            let sum = self.sums.add(place);
            *sum = M::add(*sum, product);
            if LEVELS >= 1 {
                *self.marks.add(place) = u8::MAX;
            }
            if LEVELS == 2 {
                *self.block_marks.add(place / BLOCK) = u8::MAX;
            }
        }
    }

    /// Adds the products of a clipped row. They are picked without a branch and added in one long loop,
    /// so that the window's cache misses overlap.
    ///
    /// # Safety
    /// The window must be that of `row`.
    #[inline(never)]
    unsafe fn add_piece(&self, row: &Row<M>) {
        let (columns, values) = (row.operands.b.columns, row.operands.b_values);
        let (start, width) = (row.span.start, row.span.len() as u32);
        let (mut picked, mut len) = ([(0, M::EMPTY); PICKED], 0);
        let add_all = |picked: &[(u32, M::Sum)]| {
            // SAFETY: only columns in the span are picked.
            picked.iter().for_each(|&(column, product)| unsafe { self.add(column, product) });
        };
        row.walk(
            Reads { unclipped_below: TESTED_ROW, ..Reads::ENTRIES },
            #[inline(always)]
            |scale, _, entries| {
                for (&column, &value) in columns[entries.clone()].iter().zip(&values[entries]) {
                    if len >= PICKED {
                        add_all(&picked);
                        len = 0;
                    }
                    picked[len] = (column, M::multiply(scale, value));
                    len += usize::from(column.wrapping_sub(start) < width);
                }
            },
        );
        add_all(&picked[..len]);
    }

    /// # Safety
    /// Each tile must have a column in the row's span.
    #[inline(always)]
    unsafe fn add_tiles(&self, scale: M::Sum, row: TiledRow<M::Value>) {
        for ((&column, &marks), &values) in row.starts.iter().zip(row.marks).zip(row.values) {
            let place = column as usize - self.start;
            // SAFETY: the arrays cover every tile of the span, and start on a cache line.
            unsafe {
                let sums = &mut *self.sums.add(place).cast::<[M::Sum; TILE]>();
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum = M::add(*sum, M::multiply(scale, value));
                }
                if LEVELS >= 1 {
                    *self.marks.add(place).cast::<u64>() |= u64::from_ne_bytes(marks);
                }
                if LEVELS == 2 {
                    *self.block_marks.add(place / BLOCK) = u8::MAX;
                }
            }
        }
    }
}
