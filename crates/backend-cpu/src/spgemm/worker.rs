//! One thread's part: choose an accumulator for each row of a task, and stage the entries.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::{Algorithm, Result};

use super::arithmetic::Arithmetic;
use super::dense::Dense;
use super::esc::List;
use super::hash::Table;
use super::operands::{Operands, Row, SLACK, Sink};
use super::plan::{Plan, Task};
use super::simd::{BLOCK, Simd};
use crate::buffer::{CpuBuffer, Pool};

/// A window this wide stays in the L2 cache, and is scanned in no time.
const CACHED_WINDOW: usize = 1 << 17;
/// Up to this many products, sorting beats even a cached window.
const ALWAYS_SORTED: usize = 32;
/// Clearing a window costs about one product for this many columns, once for each worker.
const WINDOW_COLUMNS_PER_PRODUCT: usize = 8;
/// Hashing beats sorting everything where this many products fall on each entry.
const MIN_PRODUCTS_PER_HASHED_ENTRY: usize = 3;
/// B's rows are prefetched once it has more entries than the L2 cache holds.
const CACHED_ENTRIES: usize = 64 << 10;

/// What the workers of one product share.
pub(super) struct Job<'a, M: Arithmetic> {
    pub pool: &'a Arc<Pool>,
    pub simd: Simd,
    pub plan: &'a Plan<'a>,
    pub operands: Operands<'a, M>,
    pub algorithm: Algorithm,
    /// Entries of a smaller magnitude are dropped.
    pub least_kept: u64,
}

/// A task's entries, before their place in the result is known.
pub(super) struct Staging<M: Arithmetic> {
    pub columns: CpuBuffer<u32>,
    pub sums: CpuBuffer<M::Sum>,
    pub len: usize,
}

impl<M: Arithmetic> Staging<M> {
    pub fn new(job: &Job<M>) -> Result<Self> {
        let capacity = job.plan.task_entries + SLACK;
        let columns = CpuBuffer::unspecified(job.pool, capacity)?;
        Ok(Self { columns, sums: CpuBuffer::unspecified(job.pool, capacity)?, len: 0 })
    }

    /// Drops the small entries from `start` on.
    fn drop_below(&mut self, start: usize, end: usize, least_kept: u64) {
        let (columns, sums) = (&mut self.columns[..end], &mut self.sums[..end]);
        for entry in start..end {
            (columns[self.len], sums[self.len]) = (columns[entry], sums[entry]);
            self.len += usize::from(M::magnitude(M::round(sums[entry])) >= least_kept);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Accumulator {
    Copy,
    Esc,
    Hash,
    Dense,
}

pub(super) struct Worker<'a, M: Arithmetic> {
    job: &'a Job<'a, M>,
    dense: Dense<M>,
    list: List<M>,
    table: Table,
    /// The widest window that fits the budget and repays its clearing.
    window: usize,
    /// Whether the last wide row would have been better hashed. Neighbouring rows tend to be alike.
    hashing_pays: bool,
}

impl<'a, M: Arithmetic> Worker<'a, M> {
    pub fn new(job: &'a Job<'a, M>) -> Self {
        let repaid =
            (job.plan.products / job.plan.workers).saturating_mul(WINDOW_COLUMNS_PER_PRODUCT);
        let window = job.plan.window.min(repaid).min(job.operands.b.width);
        let (dense, list, table) = Default::default();
        Self { job, dense, list, table, window, hashing_pays: false }
    }

    /// Stages the entries of `task`. If `ends` is not empty, it gets where each of `task.rows` ends.
    pub fn run(&mut self, task: &Task, staging: &mut Staging<M>, ends: &mut [u64]) -> Result<()> {
        let len = self.accumulate(task, &mut staging.columns, &mut staging.sums, ends)?;
        let least_kept = self.job.least_kept;
        if least_kept == 0 {
            staging.len = len;
            return Ok(());
        }
        staging.len = 0;
        let mut start = 0;
        for end in ends {
            staging.drop_below(start, *end as usize, least_kept);
            start = std::mem::replace(end, staging.len as u64) as usize;
        }
        staging.drop_below(start, len, least_kept);
        Ok(())
    }

    fn accumulate(
        &mut self,
        task: &Task,
        columns: &mut [u32],
        sums: &mut [M::Sum],
        ends: &mut [u64],
    ) -> Result<usize> {
        let Job { operands, plan, .. } = self.job;
        let Operands { a, b, .. } = operands;
        let (clipped, prefetch) = (task.piece.is_some(), b.columns.len() > CACHED_ENTRIES);
        let rows = task.rows.start..task.rows.end.max(task.rows.start + 1);
        let work = &plan.work[rows.clone()];
        let mut len = 0;
        // The entries and the span of the row above, if it went through the dense window.
        let mut above: Option<(Range<usize>, Range<u32>)> = None;
        for (index, (row, &row_work)) in rows.zip(work).enumerate() {
            let (products, span) = match &task.piece {
                None => (row_work.products(), 0..b.width as u32),
                Some(piece) => b.measure(a.row(row), piece),
            };
            let terms = a.entries(row);
            let mut row = Row { operands, terms, products, span, clipped, prefetch };
            if let (Some(shift), Some((entries, span))) = (row_work.shift(), above.take()) {
                let (done, known) = columns.split_at_mut(len);
                let known = &mut known[..entries.len()];
                known.iter_mut().zip(&done[entries]).for_each(|(new, old)| *new = old + shift);
                row.span = span.start + shift..span.end.saturating_add(shift);
                row.prefetch = false;
                self.dense.accumulate_known(&row, known, &mut sums[len..]);
                above = Some((len..len + known.len(), row.span));
                len += known.len();
            } else if products > 0 {
                let repeats = work.get(index + 1).is_some_and(|next| next.shift().is_some());
                let accumulator = self.choose(&mut row, repeats);
                let sink = Sink { columns: &mut columns[len..], sums: &mut sums[len..] };
                let entries = len..len + self.accumulate_row(accumulator, &row, sink)?;
                len = entries.end;
                above = (accumulator == Accumulator::Dense).then_some((entries, row.span));
            }
            if let Some(end) = ends.get_mut(index) {
                *end = len as u64;
            }
        }
        Ok(len)
    }

    /// Picks the cheapest accumulator, and narrows the row's span if the choice depends on it.
    /// `repeats` says that the next row has the same pattern, which a dense window can reuse.
    #[inline(always)]
    fn choose(&self, row: &mut Row<M>, repeats: bool) -> Accumulator {
        match self.job.algorithm {
            Algorithm::Esc => return Accumulator::Esc,
            Algorithm::Hash => return Accumulator::Hash,
            Algorithm::Auto if row.terms.len() == 1 => return Accumulator::Copy,
            Algorithm::Auto => {}
        }
        let products = row.products;
        let sorts_fast = |width| self.job.simd.short_sort_place_bits(products, width).is_some();
        if products <= ALWAYS_SORTED && !repeats && sorts_fast(row.span.len()) {
            return Accumulator::Esc;
        }
        let cached = CACHED_WINDOW.min(self.window);
        if row.span.len() > cached && !row.clipped {
            let Operands { a, b, .. } = row.operands;
            row.span = b.span(&a.columns[row.terms.clone()]);
        }
        let width = row.span.len();
        let scans_fast = width <= products * BLOCK * BLOCK;
        if width <= cached || width <= self.window && scans_fast && (repeats || !sorts_fast(width))
        {
            Accumulator::Dense
        } else if products > self.job.plan.task_entries || self.hashing_pays && !sorts_fast(width) {
            Accumulator::Hash
        } else {
            Accumulator::Esc
        }
    }

    #[inline(always)]
    fn accumulate_row(
        &mut self,
        accumulator: Accumulator,
        row: &Row<M>,
        sink: Sink<M::Sum>,
    ) -> Result<usize> {
        let &Job { pool, simd, plan, .. } = self.job;
        let list_limit = 2 * plan.task_entries;
        let len = match accumulator {
            Accumulator::Copy => {
                row.for_each_segment(|scale, columns, values| {
                    sink.columns[..columns.len()].copy_from_slice(columns);
                    let products = values.iter().map(|&value| M::multiply(scale, value));
                    sink.sums.iter_mut().zip(products).for_each(|(sum, product)| *sum = product);
                });
                row.products
            }
            Accumulator::Dense => {
                self.dense.reserve(pool, row.span.len(), self.window)?;
                self.dense.accumulate(simd, row, sink)
            }
            Accumulator::Esc => {
                self.list.reserve(pool, row.products.min(list_limit), list_limit)?;
                self.list.accumulate(simd, row, sink)
            }
            Accumulator::Hash => {
                self.list.reserve(pool, row.max_entries(), list_limit)?;
                self.table.accumulate(pool, simd, row, &mut self.list, sink)?
            }
        };
        self.hashing_pays = row.products >= MIN_PRODUCTS_PER_HASHED_ENTRY * len;
        Ok(len)
    }
}
