//! The operands as slices, and one row of the product as the rows of B that it sums.

use std::ops::Range;

use sparsefuse_core::ops::CsrPattern;

use super::arithmetic::Arithmetic;
use super::regions::Regions;
use super::simd::prefetch;
use super::tiles::Tiles;
use crate::Cpu;

/// The structure of a valid CSR matrix. The unchecked reads in this file rely on that validity.
#[derive(Clone, Copy)]
pub(super) struct Structure<'a> {
    pub width: usize,
    /// Exactly `rows + 1` offsets.
    pub offsets: &'a [u64],
    /// Exactly one column for each entry.
    pub columns: &'a [u32],
}

impl<'a> Structure<'a> {
    pub fn new(CsrPattern { shape, nnz, offsets, columns }: CsrPattern<'a, Cpu>) -> Self {
        Self { width: shape[1], offsets: &offsets[..=shape[0]], columns: &columns[..nnz] }
    }

    pub fn rows(&self) -> usize {
        self.offsets.len() - 1
    }

    #[inline(always)]
    pub fn entries(&self, row: usize) -> Range<usize> {
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [u32] {
        &self.columns[self.entries(row)]
    }

    /// The entries of `row` whose columns lie in `columns`.
    pub fn entries_within(&self, row: usize, columns: &Range<u32>) -> Range<usize> {
        let (start, all) = (self.offsets[row] as usize, self.row(row));
        let before = |bound| start + all.partition_point(|&column| column < bound);
        before(columns.start)..before(columns.end)
    }

    /// How many entries `rows` have in `columns`, and the least range that holds them.
    pub fn measure(&self, rows: &[u32], columns: &Range<u32>) -> (usize, Range<u32>) {
        let (mut count, mut start, mut end) = (0, columns.end, columns.start);
        for &row in rows {
            let inside = &self.columns[self.entries_within(row as usize, columns)];
            if let (Some(&first), Some(&last)) = (inside.first(), inside.last()) {
                (count, start, end) = (count + inside.len(), start.min(first), end.max(last + 1));
            }
        }
        (count, start.min(end)..end)
    }

    /// The least range that holds the columns of `rows`, which have at least one entry among them.
    #[inline]
    pub fn span(&self, rows: &[u32]) -> Range<u32> {
        let (mut first, mut last) = (u32::MAX, 0);
        for &row in rows {
            if let [head, ..] = self.row(row as usize) {
                first = first.min(*head);
                last = last.max(self.columns[self.offsets[row as usize + 1] as usize - 1]);
            }
        }
        first..last + 1
    }
}

/// A and B, where A has as many columns as B has rows and each has a value for every entry.
pub(super) struct Operands<'a, M: Arithmetic> {
    pub a: Structure<'a>,
    pub b: Structure<'a>,
    pub a_values: &'a [M::Value],
    pub b_values: &'a [M::Value],
}

/// A row of the product, the part of one that lies in a range of columns, or a batch of short ones.
pub(super) struct Row<'a, M: Arithmetic> {
    pub operands: &'a Operands<'a, M>,
    pub tiles: Option<&'a Tiles<M>>,
    /// Only for a clipped row, whose span is not empty.
    pub regions: Option<&'a Regions>,
    /// The row's entries in A.
    pub terms: Range<usize>,
    /// How many products it sums. Exact unless that is more than a task holds, or it is narrowed.
    pub products: usize,
    /// Holds the column of every product.
    pub span: Range<u32>,
    /// Whether B's rows must be cut to `span`.
    pub clipped: bool,
    /// Whether B's rows are likely to miss the cache.
    pub prefetch: bool,
}

/// What a kernel reads of each row of B, so that just that is prefetched.
#[derive(Clone, Copy)]
pub(super) struct Reads {
    pub columns: bool,
    /// It reads on to a multiple of this many entries.
    pub step: usize,
    /// It clips rows of fewer entries than this by itself.
    pub unclipped_below: usize,
}

impl Reads {
    pub const ENTRIES: Self = Self { columns: true, step: 1, unclipped_below: 0 };
}

/// B's rows are prefetched once it has more entries than the L2 cache holds.
const CACHED_ENTRIES: usize = 64 << 10;
/// Where most of them are empty or have one entry, only once it is likely to miss the L3 cache too.
const NEAR_ENTRIES: usize = 1 << 20;
/// Rows of B are requested this many terms ahead, and their offsets twice as far.
const PREFETCH_TERMS: usize = 12;
/// The hardware prefetches the rest of a longer row.
const PREFETCH_ENTRIES: usize = 24;
const LOCAL_TERMS: usize = 64;

/// Whether most of the terms meet a row of B with one entry or none.
#[inline(always)]
pub(super) fn is_thin(products: usize, terms: &Range<usize>) -> bool {
    2 * products < 3 * terms.len()
}

/// Whether most of the terms meet a row of B with four entries or fewer.
#[inline(always)]
pub(super) fn is_slender(products: usize, terms: &Range<usize>) -> bool {
    products <= 3 * terms.len()
}

/// Whether many terms seem to stay within a short stretch of B, which the hardware prefetches.
#[inline(always)]
fn is_local(terms: &[u32]) -> bool {
    let is_near = |third: usize| {
        terms[third * (terms.len() - 1) / 3].abs_diff(terms[0]) as usize <= terms.len()
    };
    terms.len() >= LOCAL_TERMS && (1..=3).all(is_near)
}

impl<'a, M: Arithmetic> Row<'a, M> {
    /// All the terms of `rows`.
    #[inline(always)]
    pub fn new(
        operands: &'a Operands<'a, M>,
        tiles: Option<&'a Tiles<M>>,
        rows: Range<usize>,
        products: usize,
    ) -> Self {
        let Operands { a, b, .. } = operands;
        let terms = a.offsets[rows.start] as usize..a.offsets[rows.end] as usize;
        let cached = if is_thin(products, &terms) { NEAR_ENTRIES } else { CACHED_ENTRIES };
        let prefetch =
            b.columns.len() > cached && tiles.is_none() && !is_local(&a.columns[terms.clone()]);
        let span = 0..b.width as u32;
        Self { operands, tiles, regions: None, terms, products, span, clipped: false, prefetch }
    }

    /// Leaves out the products outside `columns`, which are not empty, and does not count the rest.
    pub fn narrow(&mut self, columns: Range<u32>, regions: Option<&'a Regions>) {
        (self.span, self.clipped, self.regions) = (columns, true, regions);
        self.prefetch &= regions.is_none();
    }

    /// Leaves out the products outside `columns`.
    pub fn clip(&mut self, columns: &Range<u32>) {
        let Operands { a, b, .. } = self.operands;
        (self.products, self.span) = b.measure(&a.columns[self.terms.clone()], columns);
        self.clipped = true;
    }

    /// No more entries than this come out.
    #[inline(always)]
    pub fn max_entries(&self) -> usize {
        self.products.min(self.span.len())
    }

    /// Moves the span to the right. Its end saturates, since no column is `u32::MAX`.
    #[inline(always)]
    pub fn shift_span(&mut self, columns: u32) {
        self.span = self.span.start + columns..self.span.end.saturating_add(columns);
    }

    /// Calls `visit` with each value of A's row, in order, its row of B, and that row's entries.
    #[inline(always)]
    pub fn for_each_term(&self, visit: impl FnMut(M::Sum, usize, Range<usize>)) {
        self.walk(Reads::ENTRIES, visit);
    }

    /// Like [`for_each_term`](Self::for_each_term), for a `visit` that `reads` more or less than that.
    #[inline(always)]
    pub fn walk(&self, reads: Reads, mut visit: impl FnMut(M::Sum, usize, Range<usize>)) {
        let &Operands { a, b, a_values, b_values } = self.operands;
        let (clipped, prefetches) = (self.clipped, self.prefetch);
        let is_thin = is_thin(self.products, &self.terms);
        let misses = self.regions.map(|regions| regions.misses(&self.span));
        // SAFETY: it is called with columns of A, and B has an offset for each and one more.
        let offset = |row: usize| unsafe { *b.offsets.get_unchecked(row) as usize };
        let terms = a.columns[self.terms.clone()].iter().zip(&a_values[self.terms.clone()]);
        for (term, (&row, &scale)) in (self.terms.start..).zip(terms) {
            if prefetches && let Some(&far) = a.columns.get(term + 2 * PREFETCH_TERMS) {
                prefetch(b.offsets, far as usize);
                let near = a.columns[term + PREFETCH_TERMS] as usize;
                let first = offset(near);
                if reads.columns {
                    prefetch(b.columns, first);
                }
                prefetch(b_values, first);
                if !is_thin {
                    let count = (offset(near + 1) - first).clamp(1, PREFETCH_ENTRIES);
                    let last = first + count.next_multiple_of(reads.step) - 1;
                    if reads.columns {
                        prefetch(b.columns, last);
                    }
                    prefetch(b_values, (first + last) / 2);
                    prefetch(b_values, last);
                }
            }
            let row = row as usize;
            let entries = match clipped {
                false => offset(row)..offset(row + 1),
                true if misses.as_ref().is_some_and(|misses| misses(row)) => continue,
                true if offset(row + 1) - offset(row) < reads.unclipped_below => {
                    offset(row)..offset(row + 1)
                }
                true => b.entries_within(row, &self.span),
            };
            visit(M::widen(scale), row, entries);
        }
    }

    /// Like [`for_each_term`](Self::for_each_term), with the columns and values of the entries.
    #[inline(always)]
    pub fn for_each_segment(&self, mut visit: impl FnMut(M::Sum, &[u32], &[M::Value])) {
        let (columns, values) = (self.operands.b.columns, self.operands.b_values);
        self.for_each_term(
            #[inline(always)]
            |scale, _, entries| {
                // SAFETY: the entries are part of a row of B.
                let (columns, values) = unsafe {
                    (columns.get_unchecked(entries.clone()), values.get_unchecked(entries))
                };
                visit(scale, columns, values);
            },
        );
    }
}

/// Room for a row's entries, and [`SLACK`] more that a kernel may overwrite.
pub(super) struct Sink<'a, S> {
    pub columns: &'a mut [u32],
    pub sums: &'a mut [S],
}

/// Vector stores may run this many values past the last one that counts.
pub(super) const SLACK: usize = 64;

pub(super) const PROBES: usize = 64;

/// Places in `0..len` that tell what a matrix is like. Steps of the golden ratio fall in with no period.
pub(super) fn probes(len: usize) -> impl Iterator<Item = usize> {
    let fraction = |probe: u64| u128::from(probe.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    (1..=PROBES as u64).map(move |probe| ((fraction(probe) * len as u128) >> 64) as usize)
}
