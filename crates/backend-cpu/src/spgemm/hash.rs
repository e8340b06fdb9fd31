//! The hash accumulator, for rows too wide for a dense window whose products mostly coincide.
//!
//! An open-addressed table maps each column to its place in a list of sums, and only that list is
//! sorted. The table is at most half full.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::esc::List;
use super::operands::{Row, Sink};
use super::simd::Simd;
use crate::buffer::{CpuBuffer, Pool};

const VACANT: u32 = u32::MAX;
/// 2³² divided by the golden ratio, which spreads runs and strides of columns evenly.
const MULTIPLIER: u32 = 0x9E37_79B9;

#[derive(Default)]
pub(super) struct Table {
    places: CpuBuffer<u32>,
}

impl Table {
    /// Computes `row` and returns its length. `list` has room for its entries.
    #[inline(never)]
    pub fn accumulate<M: Arithmetic>(
        &mut self,
        pool: &Arc<Pool>,
        simd: Simd,
        row: &Row<M>,
        list: &mut List<M>,
        sink: Sink<M::Sum>,
    ) -> Result<usize> {
        let slots = (2 * row.max_entries()).next_power_of_two();
        if self.places.len() < slots {
            self.places = CpuBuffer::unspecified(pool, slots)?;
        }
        let places = &mut self.places[..slots];
        places.fill(VACANT);
        let shift = u32::BITS - slots.ilog2();
        let (listed, sums, mut len) = (&mut list.columns[..], &mut list.sums[..], 0);
        row.for_each_segment(|scale, columns, values| {
            for (&column, &value) in columns.iter().zip(values) {
                let product = M::multiply(scale, value);
                let mut slot = (column.wrapping_mul(MULTIPLIER) >> shift) as usize;
                loop {
                    let place = places[slot];
                    if place == VACANT {
                        (places[slot], listed[len], sums[len]) = (len as u32, column, product);
                        len += 1;
                        break;
                    }
                    if listed[place as usize] == column {
                        sums[place as usize] = M::add(sums[place as usize], product);
                        break;
                    }
                    slot = (slot + 1) & (slots - 1);
                }
            }
        });
        Ok(list.sort_and_compress(simd, len, &row.span, sink))
    }
}
