//! Expand, sort, compress: list a row's products, sort them by column, and sum equal columns.
//!
//! What is sorted is a key, the column above the product's place in the list, so the order among
//! equal columns is A's. Short lists sort in vector registers, and long ones by radix. A row that
//! overflows the list is compressed in between, and goes on from its partial sums.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::operands::{Row, SLACK, Sink};
use super::simd::{MAX_SHORT_SORT, Simd};
use crate::buffer::{CpuBuffer, Pool};

/// Rows of B are copied in whole steps of this many entries, so most take no branch.
const STEP: usize = 8;
const MAX_DIGIT_BITS: u32 = 11;
const MIN_RADIX_SORT: usize = 64;

/// Entries in no order, and the room to sort them.
pub(super) struct List<M: Arithmetic> {
    pub columns: CpuBuffer<u32>,
    pub sums: CpuBuffer<M::Sum>,
    keys: CpuBuffer<u64>,
    short_keys: [u32; MAX_SHORT_SORT],
}

impl<M: Arithmetic> Default for List<M> {
    fn default() -> Self {
        let (columns, sums, keys) = Default::default();
        Self { columns, sums, keys, short_keys: [0; _] }
    }
}

impl<M: Arithmetic> List<M> {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.keys.len() / 2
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
        self.keys = CpuBuffer::unspecified(pool, 2 * len)?;
        Ok(())
    }

    /// Computes `row` and returns its length. The list holds all of its products, or else twice its
    /// entries.
    #[inline(always)]
    pub fn accumulate(&mut self, simd: Simd, row: &Row<M>, sink: Sink<M::Sum>) -> usize {
        if row.products > self.capacity() {
            return self.accumulate_in_batches(simd, row, sink);
        }
        let (b_columns, b_values) = (row.operands.b.columns, row.operands.b_values);
        let (columns, sums) = (self.columns.as_mut_ptr(), self.sums.as_mut_ptr());
        let mut len = 0;
        row.for_each_term(
            #[inline(always)]
            |scale, entries| {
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
        self.sort_and_compress(simd, len, &row.span, sink)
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
    #[inline(always)]
    pub fn sort_and_compress(
        &mut self,
        simd: Simd,
        len: usize,
        span: &Range<u32>,
        sink: Sink<M::Sum>,
    ) -> usize {
        let Some(place_bits) = simd.short_sort_place_bits(len, span.len()) else {
            return self.sort_long_and_compress(len, span, sink);
        };
        simd.sort_short(&self.columns, len, span.start, place_bits, &mut self.short_keys);
        let places = (1 << place_bits) - 1;
        let keys = self.short_keys[..len].iter().map(|key| (key >> place_bits, key & places));
        compress::<M>(keys, &self.sums, span.start, sink)
    }

    #[inline(never)]
    fn sort_long_and_compress(
        &mut self,
        len: usize,
        span: &Range<u32>,
        sink: Sink<M::Sum>,
    ) -> usize {
        let (keys, spare) = self.keys[..2 * len].split_at_mut(len);
        for (place, (key, column)) in (0..).zip(keys.iter_mut().zip(&self.columns[..len])) {
            *key = u64::from(column - span.start) << 32 | place;
        }
        let keys = sort_long(keys, spare, span.len().next_power_of_two().ilog2());
        let keys = keys.iter().map(|&key| ((key >> 32) as u32, key as u32));
        compress::<M>(keys, &self.sums, span.start, sink)
    }
}

/// Sums runs of equal columns, with no branch on where they end.
#[inline(always)]
fn compress<M: Arithmetic>(
    sorted: impl Iterator<Item = (u32, u32)>,
    products: &[M::Sum],
    first_column: u32,
    sink: Sink<M::Sum>,
) -> usize {
    let (mut len, mut previous) = (0, u32::MAX);
    sink.sums[0] = M::EMPTY;
    for (column, place) in sorted {
        len += usize::from(column != previous);
        previous = column;
        sink.sums[len] = M::EMPTY;
        sink.sums[len - 1] = M::add(sink.sums[len - 1], products[place as usize]);
        sink.columns[len - 1] = first_column + column;
    }
    len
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
