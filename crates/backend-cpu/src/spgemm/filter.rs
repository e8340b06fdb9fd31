//! Drops entries from a row while it is still in the cache: by the diagonal, by value, then by rank.
//!
//! Most entries of a ranked row are far too small. Once some sum is known to fail, whole blocks of
//! smaller ones are passed over with a vector compare.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::ops::{self, TopK};
use sparsefuse_core::{Element, Result};
use sparsefuse_ops_sparse::schedule::{least_kept_magnitude, least_kept_rank};

use super::arithmetic::Arithmetic;
use super::operands::{Sink, Structure};
use crate::Cpu;
use crate::buffer::{CpuBuffer, Pool};

const BLOCK: usize = 16;

/// A call's filter, with its thresholds as the integers that [`Arithmetic`] compares.
#[derive(Clone, Copy, Default)]
pub(super) struct Filter<'a> {
    pub mask: Option<Structure<'a>>,
    pub skip_diagonal: bool,
    pub upper_triangle: bool,
    pub first_row: u32,
    pub least_magnitude: u64,
    pub least_rank: u64,
    pub top_k: Option<TopK>,
}

impl<'a> Filter<'a> {
    pub fn new<T: Element>(filter: &ops::Filter<'a, Cpu>) -> Self {
        let &ops::Filter { skip_diagonal, upper_triangle, first_row, top_k, .. } = filter;
        let least_magnitude = least_kept_magnitude::<T>(filter.drop_tolerance);
        let (mask, least_rank) =
            (filter.mask.map(Structure::new), least_kept_rank::<T>(filter.keep_above));
        Self { mask, skip_diagonal, upper_triangle, first_row, least_magnitude, least_rank, top_k }
    }

    pub fn keeps_all(&self) -> bool {
        self.mask.is_none() && !self.sifts()
    }

    /// Whether a [`Sieve`] has anything to do. The mask is applied earlier, by the accumulator.
    pub fn sifts(&self) -> bool {
        self.skip_diagonal || self.upper_triangle || self.looks_at_values()
    }

    pub fn looks_at_values(&self) -> bool {
        self.least_magnitude > 0 || self.least_rank > 0 || self.top_k.is_some()
    }

    /// Whether no empty sum would stay, were it an entry in a row of `sums` that lie right of
    /// [`first_column`](Self::first_column).
    pub fn drops_empty_sums<M: Arithmetic>(&self, sums: &[M::Sum]) -> bool {
        let zero = M::round(M::EMPTY);
        let is_outranked = |TopK { k, by_magnitude }| {
            let rank = |sum| M::rank(M::round(sum), by_magnitude);
            // One more than k, since one of them may be a skipped diagonal.
            sums.iter()
                .filter(|&&sum| {
                    rank(sum) > rank(M::EMPTY) && M::rank(M::round(sum), false) >= self.least_rank
                })
                .nth(k as usize)
                .is_some()
        };
        M::magnitude(zero) < self.least_magnitude
            || M::rank(zero, false) < self.least_rank
            || self.top_k.is_some_and(is_outranked)
    }

    /// No column left of this stays in `row`.
    #[inline(always)]
    pub fn first_column(&self, row: usize) -> u32 {
        if self.upper_triangle { self.first_row + row as u32 } else { 0 }
    }
}

/// Applies a [`Filter`].
#[derive(Default)]
pub(super) struct Sieve {
    ranks: CpuBuffer<u64>,
}

impl Sieve {
    /// Moves the `entries` of `row` that pass down to `start`, and returns where they end.
    #[inline]
    pub fn sift<M: Arithmetic>(
        &mut self,
        pool: &Arc<Pool>,
        filter: &Filter,
        row: usize,
        entries: Range<usize>,
        start: usize,
        all: &mut Sink<M::Sum>,
    ) -> Result<usize> {
        let (columns, sums) =
            (&mut all.columns[start..entries.end], &mut all.sums[start..entries.end]);
        let first_column = filter.first_column(row);
        let skipped = if filter.skip_diagonal { filter.first_row + row as u32 } else { u32::MAX };
        let placed = |column| (column >= first_column) & (column != skipped);
        let high_enough = |sum| M::rank(M::round(sum), false) >= filter.least_rank;
        let passes = |column, sum| {
            placed(column)
                & high_enough(sum)
                & (M::magnitude(M::round(sum)) >= filter.least_magnitude)
        };

        // Without `top_k` no row has more than k entries.
        let TopK { k, by_magnitude } =
            filter.top_k.unwrap_or(TopK { k: u32::MAX, by_magnitude: false });
        let (k, mut len) = (k as usize, 0);
        // No sum up to this can stay.
        let mut floor = None;
        for block in (entries.start - start..columns.len()).step_by(BLOCK) {
            // A bit for each entry of the block that may stay.
            let mut open: u32 = (1 << BLOCK.min(columns.len() - block)) - 1;
            if let (Some(floor), Some(sums)) = (floor, sums[block..].first_chunk::<BLOCK>()) {
                let is_beaten = |&sum| M::at_most(sum, floor, by_magnitude);
                if sums.iter().fold(true, |all, sum| all & is_beaten(sum)) {
                    continue;
                }
                open =
                    sums.iter().rev().fold(0, |bits, sum| bits << 1 | u32::from(!is_beaten(sum)));
            }
            while open != 0 {
                let entry = block + open.trailing_zeros() as usize;
                open &= open - 1;
                let (column, sum) = (columns[entry], sums[entry]);
                if !by_magnitude
                    && !high_enough(sum)
                    && !floor.is_some_and(|floor| M::at_most(sum, floor, false))
                {
                    floor = Some(sum);
                }
                (columns[len], sums[len]) = (column, sum);
                len += usize::from(passes(column, sum));
            }
            if len / 2 >= k {
                floor = Some(self.keep_highest::<M>(
                    pool,
                    k,
                    by_magnitude,
                    &mut columns[..len],
                    &mut sums[..len],
                )?);
                len = k;
            }
        }
        if len > k {
            self.keep_highest::<M>(pool, k, by_magnitude, &mut columns[..len], &mut sums[..len])?;
        }
        Ok(start + len.min(k))
    }

    /// Moves the `k` highest entries to the front, in their order, and returns the sum of the lowest.
    fn keep_highest<M: Arithmetic>(
        &mut self,
        pool: &Arc<Pool>,
        k: usize,
        by_magnitude: bool,
        columns: &mut [u32],
        sums: &mut [M::Sum],
    ) -> Result<M::Sum> {
        if self.ranks.len() < sums.len() {
            self.ranks = CpuBuffer::unspecified(pool, 2 * k + BLOCK)?;
        }
        let rank = |sum| M::rank(M::round(sum), by_magnitude);
        let ranks = &mut self.ranks[..sums.len()];
        ranks.iter_mut().zip(&*sums).for_each(|(slot, &sum)| *slot = rank(sum));
        let (_, &mut least, higher) = ranks.select_nth_unstable(sums.len() - k);
        let mut ties = k - higher.iter().filter(|&&rank| rank > least).count();
        let (mut len, mut lowest) = (0, M::EMPTY);
        for entry in 0..sums.len() {
            let (sum, own) = (sums[entry], rank(sums[entry]));
            let wins_tie = own == least && ties > 0;
            if wins_tie {
                (lowest, ties) = (sum, ties - 1);
            }
            (columns[len], sums[len]) = (columns[entry], sum);
            len += usize::from((own > least) | wins_tie);
        }
        Ok(lowest)
    }
}
