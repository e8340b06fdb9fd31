//! Expand, sort, compress: list a row's products, sort them by column, and sum equal columns.
//!
//! What is sorted is a key, the column above the product's place in the list, so the order among
//! equal columns is A's. Short rows sort in vector registers, many at a time, so that each of the three
//! steps is one long loop. Long rows sort by radix. A row that overflows the list is compressed in
//! between, and goes on from its partial sums.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::operands::{Reads, Row, SLACK, Sink, is_slender, is_thin};
use super::simd::{MAX_SHORT_SORT, ShortRows, Simd, Sorted};
use crate::buffer::{CpuBuffer, Pool};

const MAX_DIGIT_BITS: u32 = 11;
const MIN_RADIX_SORT: usize = 64;

/// Entries in no order, and the room to sort them.
pub(super) struct List<M: Arithmetic> {
    pub columns: CpuBuffer<u32>,
    pub sums: CpuBuffer<M::Sum>,
    keys: CpuBuffer<u64>,
}

impl<M: Arithmetic> Default for List<M> {
    fn default() -> Self {
        let (columns, sums, keys) = Default::default();
        Self { columns, sums, keys }
    }
}

impl<M: Arithmetic> List<M> {
    #[inline(always)]
    fn capacity(&self) -> usize {
        (self.keys.len() / 2).saturating_sub(SLACK)
    }

    /// Makes room for `len` entries, and for no more than `limit` unless `len` is.
    #[inline]
    pub fn reserve(&mut self, pool: &Arc<Pool>, len: usize, limit: usize) -> Result<()> {
        if len <= self.capacity() {
            return Ok(());
        }
        self.grow(pool, (4 * len).min(limit).max(len))
    }

    #[cold]
    fn grow(&mut self, pool: &Arc<Pool>, len: usize) -> Result<()> {
        *self = Self::default();
        self.columns = CpuBuffer::unspecified(pool, len + MAX_SHORT_SORT)?;
        self.sums = CpuBuffer::unspecified(pool, len + SLACK)?;
        self.keys = CpuBuffer::unspecified(pool, 2 * (len + SLACK))?;
        Ok(())
    }

    /// Computes `row` and returns its length. The list holds all of its products, or else twice its
    /// entries.
    pub fn accumulate(&mut self, simd: Simd, row: &Row<M>, sink: Sink<M::Sum>) -> usize {
        if row.products > self.capacity() {
            return self.accumulate_in_batches(simd, row, sink);
        }
        self.expand(simd, row);
        self.sort_and_compress(simd, row.products, &row.span, sink)
    }

    /// Computes consecutive short rows, given as one row with all of their terms, and returns their
    /// number of entries. `lengths` has each one's products, and gets where its entries end.
    pub fn accumulate_short(
        &mut self,
        simd: Simd,
        rows: &Row<M>,
        lengths: &mut [u32],
        sink: Sink<M::Sum>,
    ) -> usize {
        self.expand(simd, rows);
        self.sort_short_and_compress(simd, rows.products, lengths, &rows.span, sink)
    }

    /// As [`accumulate_short`](Self::accumulate_short), for rows of one term at most, which are in
    /// order already.
    pub fn copy_short(
        &mut self,
        simd: Simd,
        rows: &Row<M>,
        lengths: &mut [u32],
        sink: Sink<M::Sum>,
    ) -> usize {
        self.expand(simd, rows);
        sink.columns[..rows.products].copy_from_slice(&self.columns[..rows.products]);
        for (sum, &product) in sink.sums.iter_mut().zip(&self.sums[..rows.products]) {
            *sum = M::add(M::EMPTY, product);
        }
        (1..lengths.len()).for_each(|row| lengths[row] += lengths[row - 1]);
        rows.products
    }

    /// Lists the products of `row`.
    #[inline(never)]
    pub fn expand(&mut self, simd: Simd, row: &Row<M>) {
        simd.with_wide_vectors(
            #[inline(always)]
            || match is_thin(row.products, &row.terms) {
                true => self.list_products::<2>(row),
                false if is_slender(row.products, &row.terms) => self.list_products::<4>(row),
                false => self.list_products::<8>(row),
            },
        );
    }

    /// Copies rows of B in whole steps of `STEP` entries, so that most take no branch.
    #[inline(always)]
    fn list_products<const STEP: usize>(&mut self, row: &Row<M>) {
        assert!(row.products <= self.capacity());
        let (b_columns, b_values) = (row.operands.b.columns, row.operands.b_values);
        let (columns, sums) = (self.columns.as_mut_ptr(), self.sums.as_mut_ptr());
        let mut len = 0;
        row.walk(
            Reads { step: STEP, ..Reads::ENTRIES },
            #[inline(always)]
            |scale, _, entries| {
                let count = entries.end - entries.start;
                // SAFETY: the reads are checked against B's length or lie in its row. The list holds
                // the row's products and more than a step of slack.
                unsafe {
                    if entries.end + STEP <= b_columns.len() {
                        let mut done = 0;
                        loop {
                            let (from, to) = (entries.start + done, len + done);
                            let values: [M::Value; STEP] =
                                b_values.as_ptr().add(from).cast::<[_; STEP]>().read();
                            let products = values.map(|value| M::multiply(scale, value));
                            sums.add(to).cast::<[_; STEP]>().write(products);
                            columns
                                .add(to)
                                .copy_from_nonoverlapping(b_columns.as_ptr().add(from), STEP);
                            done += STEP;
                            if done >= count {
                                break;
                            }
                        }
                    } else {
                        for (to, from) in (len..).zip(entries) {
                            columns.add(to).write(b_columns[from]);
                            sums.add(to).write(M::multiply(scale, b_values[from]));
                        }
                    }
                }
                len += count;
            },
        );
    }

    #[inline(never)]
    fn accumulate_in_batches(&mut self, simd: Simd, row: &Row<M>, sink: Sink<M::Sum>) -> usize {
        let mut len = 0;
        row.for_each_segment(|scale, columns, values| {
            for (&column, &value) in columns.iter().zip(values) {
                if len == self.capacity() {
                    let partial = Sink { columns: sink.columns, sums: sink.sums };
                    len = self.sort_and_compress(simd, len, &row.span, partial);
                    self.columns[..len].copy_from_slice(&sink.columns[..len]);
                    self.sums[..len].copy_from_slice(&sink.sums[..len]);
                }
                (self.columns[len], self.sums[len]) = (column, M::multiply(scale, value));
                len += 1;
            }
        });
        self.sort_and_compress(simd, len, &row.span, sink)
    }

    /// Writes the first `len` entries in order, with equal columns summed, and returns how many are left.
    pub fn sort_and_compress(
        &mut self,
        simd: Simd,
        len: usize,
        span: &Range<u32>,
        sink: Sink<M::Sum>,
    ) -> usize {
        if simd.sorts_short(len, span.len()) {
            return self.sort_short_and_compress(simd, len, &mut [len as u32], span, sink);
        }
        let (keys, spare) = self.keys[..2 * len].split_at_mut(len);
        for (place, (key, column)) in (0..).zip(keys.iter_mut().zip(&self.columns[..len])) {
            *key = u64::from(column - span.start) << 32 | place;
        }
        let (products, mut entries) = (&self.sums[..len], 0);
        let keys = sort_long(keys, spare, span.len().next_power_of_two().ilog2());
        for run in keys.chunk_by(|left, right| left >> 32 == right >> 32) {
            let run_products = run.iter().map(|&key| products[key as u32 as usize]);
            sink.sums[entries] = run_products.fold(M::EMPTY, M::add);
            sink.columns[entries] = span.start + (run[0] >> 32) as u32;
            entries += 1;
        }
        entries
    }

    #[inline(never)]
    fn sort_short_and_compress(
        &mut self,
        simd: Simd,
        len: usize,
        lengths: &mut [u32],
        span: &Range<u32>,
        sink: Sink<M::Sum>,
    ) -> usize {
        let (firsts, repeats) = bytemuck::cast_slice_mut(&mut self.keys).split_at_mut(len + SLACK);
        let rows = ShortRows {
            columns: &self.columns,
            lengths,
            first_column: span.start,
            width: span.len(),
        };
        let entries = simd.sort_short(rows, Sorted { columns: sink.columns, firsts, repeats });
        let (products, sums) = (&self.sums[..len], &mut sink.sums[..entries]);
        for (sum, &place) in sums.iter_mut().zip(&*firsts) {
            *sum = M::add(M::EMPTY, products[place as usize]);
        }
        for (earlier, &repeat) in repeats[..len - entries].iter().enumerate() {
            let sum = &mut sums[(repeat >> 16) as usize - earlier - 1];
            *sum = M::add(*sum, products[repeat as u16 as usize]);
        }
        entries
    }
}

/// Sorts keys whose low halves already rise, and whose high halves have `column_bits` bits.
fn sort_long<'a>(mut keys: &'a mut [u64], mut spare: &'a mut [u64], column_bits: u32) -> &'a [u64] {
    if keys.len() < MIN_RADIX_SORT {
        keys.sort_unstable();
        return keys;
    }
    let passes = column_bits.div_ceil(MAX_DIGIT_BITS.min(keys.len().ilog2() + 1));
    let digit_bits = column_bits.div_ceil(passes.max(1));
    let mut starts = [0u32; 1 << MAX_DIGIT_BITS];
    let starts = &mut starts[..1 << digit_bits];
    for pass in 0..passes {
        let digit =
            |key: u64| (key >> 32 >> (pass * digit_bits)) as usize & ((1 << digit_bits) - 1);
        starts.fill(0);
        keys.iter().for_each(|&key| starts[digit(key)] += 1);
        starts.iter_mut().fold(0, |total, start| total + std::mem::replace(start, total));
        for &key in keys.iter() {
            let next = &mut starts[digit(key)];
            spare[*next as usize] = key;
            *next += 1;
        }
        std::mem::swap(&mut keys, &mut spare);
    }
    keys
}
