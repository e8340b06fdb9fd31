//! One thread's part: send each row of a task to its accumulator, and stage the entries.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::{Algorithm, Result};

use super::arithmetic::Arithmetic;
use super::choice::{Accumulator, Chooser};
use super::dense::Dense;
use super::esc::List;
use super::hash::Table;
use super::operands::{Operands, Row, SLACK, Sink};
use super::plan::{Plan, Task, Work};
use super::simd::Simd;
use super::tiles::Tiles;
use crate::buffer::{CpuBuffer, Pool};

/// Short rows are sorted in batches that fit the L1 cache.
const BATCH_PRODUCTS: usize = 768;
const BATCH_ROWS: usize = 128;
/// B's rows are prefetched once it has more entries than the L2 cache holds.
const CACHED_ENTRIES: usize = 64 << 10;

/// What the workers of one product share.
pub(super) struct Job<'a, M: Arithmetic> {
    pub pool: &'a Arc<Pool>,
    pub simd: Simd,
    pub plan: &'a Plan<'a>,
    pub operands: Operands<'a, M>,
    pub tiles: Option<Tiles<M>>,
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

pub(super) struct Worker<'a, M: Arithmetic> {
    job: &'a Job<'a, M>,
    dense: Dense<'a, M>,
    list: List<M>,
    table: Table,
    chooser: Chooser,
    /// The products of each row of a batch, and then where its entries end.
    lengths: [u32; BATCH_ROWS],
}

impl<'a, M: Arithmetic> Worker<'a, M> {
    pub fn new(job: &'a Job<'a, M>) -> Self {
        let (list, table) = Default::default();
        let dense = Dense::new(job.simd, job.tiles.as_ref());
        let chooser = Chooser::new(job.simd, job.algorithm, job.plan, job.operands.b.width);
        Self { job, dense, list, table, chooser, lengths: [0; _] }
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
        let Job { operands, plan, tiles, .. } = self.job;
        let Operands { a, b, .. } = operands;
        let clipped = task.piece.is_some();
        let prefetch = b.columns.len() > CACHED_ENTRIES && tiles.is_none();
        let rows = task.rows.start..task.rows.end.max(task.rows.start + 1);
        let (mut next, mut len) = (rows.start, 0);
        // The entries and the span of the row above, if it went through the dense window.
        let mut above: Option<(Range<usize>, Range<u32>)> = None;
        while next < rows.end {
            let work = &plan.work[next..rows.end];
            let ends = ends.get_mut(next - rows.start..).unwrap_or_default();
            let (products, span) = match &task.piece {
                None => (work[0].products(), 0..b.width as u32),
                Some(piece) => b.measure(a.row(next), piece),
            };
            let mut row =
                Row { operands, terms: a.entries(next), products, span, clipped, prefetch };
            let (done, columns) = columns.split_at_mut(len);
            let sink = Sink { columns, sums: &mut sums[len..] };
            if let (Some(shift), Some((entries, span))) = (work[0].shift(), above.take()) {
                let known = &mut sink.columns[..entries.len()];
                known.iter_mut().zip(&done[entries]).for_each(|(new, old)| *new = old + shift);
                row.span = span.start + shift..span.end.saturating_add(shift);
                row.prefetch = false;
                self.dense.accumulate_known(&row, known, sink.sums);
                above = Some((len..len + known.len(), row.span));
                len += known.len();
            } else if !clipped && let (count @ 1.., products) = self.gather_batch(work) {
                (row.terms.end, row.products) = (a.offsets[next + count] as usize, products);
                self.list.reserve(self.job.pool, BATCH_PRODUCTS, BATCH_PRODUCTS)?;
                let lengths = &mut self.lengths[..count];
                let entries = self.list.accumulate_short(self.job.simd, &row, lengths, sink);
                ends.iter_mut()
                    .zip(lengths)
                    .for_each(|(end, own)| *end = len as u64 + u64::from(*own));
                self.chooser.observe(products, entries);
                (next, len) = (next + count, len + entries);
                continue;
            } else if products > 0 {
                let accumulator = self.chooser.choose(&mut row, work);
                let entries = len..len + self.accumulate_row(accumulator, &row, sink)?;
                len = entries.end;
                above = (accumulator == Accumulator::Dense).then_some((entries, row.span));
            }
            if let Some(end) = ends.first_mut() {
                *end = len as u64;
            }
            next += 1;
        }
        Ok(len)
    }

    /// Notes the lengths of the short rows that `work` starts with. Returns their number and their sum.
    #[inline(always)]
    fn gather_batch(&mut self, work: &[Work]) -> (usize, usize) {
        let (mut count, mut total) = (0, 0);
        while count < work.len().min(BATCH_ROWS) {
            let products = work[count].products();
            if total + products > BATCH_PRODUCTS || !self.chooser.batches(&work[count..]) {
                break;
            }
            self.lengths[count] = products as u32;
            (count, total) = (count + 1, total + products);
        }
        (count, total)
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
                    let products =
                        values.iter().map(|&value| M::add(M::EMPTY, M::multiply(scale, value)));
                    sink.sums.iter_mut().zip(products).for_each(|(sum, product)| *sum = product);
                });
                row.products
            }
            Accumulator::Dense => {
                self.dense.reserve(pool, row.span.len(), self.chooser.window)?;
                self.dense.accumulate(row, sink)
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
        self.chooser.observe(row.products, len);
        Ok(len)
    }
}
