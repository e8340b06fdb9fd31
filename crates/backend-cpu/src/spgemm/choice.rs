//! Which accumulator a row gets. All give the same bits, so the choice is free to learn from the rows
//! before it.
//!
//! A register sort costs a few cycles for each product wherever the columns fall. A dense window costs
//! less for each product, but more for each entry and each row, and a wide one misses the cache. So
//! short rows and rows with few coinciding products sort; the others use the window if it is wide
//! enough, and else a radix sort or a hash table.

use sparsefuse_core::Algorithm;

use super::arithmetic::Arithmetic;
use super::kinship::MAX_SORTED_PRODUCTS;
use super::operands::{Operands, Row};
use super::plan::{Plan, Work};
use super::simd::{BLOCK, MAX_SHORT_SORT, Simd};

/// A window this wide stays in the L2 cache, and is scanned in no time.
const CACHED_WINDOW: usize = 1 << 17;
/// Up to this many products, sorting beats a window however many coincide.
const USUALLY_SORTED: usize = 48;
/// But a window this narrow costs almost nothing to scan, and wins from fewer products on.
const TINY_WINDOW: usize = 4 * BLOCK;
const ALWAYS_SORTED: usize = 16;
/// The products for each entry from which a window, or a hash table, beats sorting them all.
const DENSE_OVERLAP: f32 = 1.6;
const HASH_OVERLAP: f32 = 3.0;
/// The overlap is measured anew after this many products.
const OBSERVED_PRODUCTS: usize = 2048;
const TINY_RUN: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Accumulator {
    /// The row is one row of B, scaled.
    Copy,
    Esc,
    Hash,
    Dense,
    /// The dense window without marks, for a filter that is likely to drop the empty columns.
    Whole,
}

pub(super) struct Chooser {
    simd: Simd,
    algorithm: Algorithm,
    task_entries: usize,
    whole_from: usize,
    window: usize,
    /// The longest row worth sorting without a look at its span, where few products coincide.
    longest_batched: usize,
    /// Products for each entry, lately.
    overlap: f32,
    observed_products: usize,
    observed_entries: usize,
}

impl Chooser {
    pub fn new(simd: Simd, algorithm: Algorithm, plan: &Plan, width: usize) -> Self {
        let window = plan.window;
        let mut lengths = (0..=MAX_SHORT_SORT.ilog2()).rev().map(|log| 1 << log);
        let longest = lengths.find(|&len| simd.sorts_short(len, width)).unwrap_or(0);
        let longest_batched = match algorithm {
            Algorithm::Hash => 0,
            Algorithm::Auto if width <= TINY_WINDOW.min(window) => longest.min(ALWAYS_SORTED),
            Algorithm::Auto if width <= CACHED_WINDOW.min(window) => {
                (longest / 2).max(longest.min(USUALLY_SORTED))
            }
            _ => longest,
        };
        Self {
            simd,
            algorithm,
            task_entries: plan.task_entries,
            whole_from: plan.whole_from,
            window,
            longest_batched,
            overlap: 1.0,
            observed_products: 0,
            observed_entries: 0,
        }
    }

    /// Whether the first row of `work` joins a batch of short rows.
    #[inline(always)]
    pub fn batches(&self, work: &[Work]) -> bool {
        let products = work[0].products();
        let window_is_better =
            starts_run(work) | (products > USUALLY_SORTED) & (self.overlap >= DENSE_OVERLAP);
        (products <= self.longest_batched)
            & !(window_is_better & (self.algorithm == Algorithm::Auto))
    }

    /// The accumulator for `row`, the first of `work`. Narrows its span if the choice depends on that.
    #[inline(always)]
    pub fn choose<M: Arithmetic>(&self, row: &mut Row<M>, work: &[Work]) -> Accumulator {
        match self.algorithm {
            Algorithm::Esc => return Accumulator::Esc,
            Algorithm::Hash => return Accumulator::Hash,
            Algorithm::Auto if row.terms.len() == 1 => return Accumulator::Copy,
            Algorithm::Auto => {}
        }
        let cached = CACHED_WINDOW.min(self.window);
        if row.span.len() > cached && !row.clipped {
            let Operands { a, b, .. } = row.operands;
            row.span = b.span(&a.columns[row.terms.clone()]);
        }
        let (width, products) = (row.span.len(), row.products);
        let sorts_short = self.simd.sorts_short(products, width);
        let window_fits = width <= self.window && width / (BLOCK * BLOCK) <= products;
        let window_pays = !sorts_short || self.overlap >= DENSE_OVERLAP || starts_run(work);
        if width <= cached || window_fits && window_pays {
            if products >= self.whole_from { Accumulator::Whole } else { Accumulator::Dense }
        } else if products > self.task_entries || !sorts_short && self.overlap >= HASH_OVERLAP {
            Accumulator::Hash
        } else {
            Accumulator::Esc
        }
    }

    #[inline(always)]
    pub fn observe(&mut self, products: usize, entries: usize) {
        self.observed_products += products;
        self.observed_entries += entries;
        if self.observed_products >= OBSERVED_PRODUCTS {
            self.overlap = self.observed_products as f32 / self.observed_entries as f32;
            (self.observed_products, self.observed_entries) = (0, 0);
        }
    }
}

/// Whether enough rows repeat the first one's pattern: two, or many if it is tiny.
#[inline(always)]
fn starts_run(work: &[Work]) -> bool {
    matches!(work, [_, second, third, ..] if second.shift().is_some() & third.shift().is_some())
        && (work[0].products() > MAX_SORTED_PRODUCTS
            || work
                .get(1..=TINY_RUN)
                .is_some_and(|run| run.iter().all(|work| work.shift() == Some(1))))
}
