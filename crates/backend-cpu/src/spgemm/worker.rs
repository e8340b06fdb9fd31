//! One thread's part: send each row of a task to its accumulator, and stage the entries.

use std::sync::Arc;

use sparsefuse_core::{Algorithm, Result};

use super::arithmetic::Arithmetic;
use super::choice::{Accumulator, Chooser};
use super::dense::Dense;
use super::esc::List;
use super::hash::Table;
use super::operands::{Operands, Row, SLACK, Sink};
use super::plan::{Plan, Task, Work};
use super::repeat::{MAX_PRODUCTS, MIN_RUN, Repeater, Run};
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

/// A task's entries while they are computed.
struct Output<'a, S> {
    columns: &'a mut [u32],
    sums: &'a mut [S],
    len: usize,
    /// For the rows still to come, unless the caller wants no ends.
    ends: &'a mut [u64],
}

impl<S> Output<'_, S> {
    #[inline(always)]
    fn sink(&mut self) -> Sink<'_, S> {
        self.last_and_sink(0).1
    }

    /// The last `count` columns, and the room after them.
    #[inline(always)]
    fn last_and_sink(&mut self, count: usize) -> (&[u32], Sink<'_, S>) {
        let (done, columns) = self.columns.split_at_mut(self.len);
        (&done[self.len - count..], Sink { columns, sums: &mut self.sums[self.len..] })
    }

    /// Takes in `count` rows of `entries` each.
    #[inline(always)]
    fn finish_rows(&mut self, count: usize, entries: usize) {
        for (row, end) in (1..).zip(self.ends.split_off_mut(..count).unwrap_or_default()) {
            *end = (self.len + row * entries) as u64;
        }
        self.len += count * entries;
    }
}

pub(super) struct Worker<'a, M: Arithmetic> {
    job: &'a Job<'a, M>,
    dense: Dense<'a, M>,
    list: List<M>,
    table: Table,
    repeater: Repeater<M>,
    chooser: Chooser,
    /// The products of each row of a batch, and then where its entries end.
    lengths: [u32; BATCH_ROWS],
}

impl<'a, M: Arithmetic> Worker<'a, M> {
    pub fn new(job: &'a Job<'a, M>) -> Self {
        let (list, table, repeater) = Default::default();
        let dense = Dense::new(job.simd, job.tiles.as_ref());
        let chooser = Chooser::new(job.simd, job.algorithm, job.plan, job.operands.b.width);
        Self { job, dense, list, table, repeater, chooser, lengths: [0; _] }
    }

    /// Stages the entries of `task`. If `ends` is not empty, it gets where each of `task.rows` ends.
    pub fn run(&mut self, task: &Task, staging: &mut Staging<M>, ends: &mut [u64]) -> Result<()> {
        let (columns, sums) = (&mut staging.columns[..], &mut staging.sums[..]);
        let len = self.accumulate(task, Output { columns, sums, len: 0, ends })?;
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

    fn accumulate(&mut self, task: &Task, mut out: Output<M::Sum>) -> Result<usize> {
        let Job { operands, plan, tiles, .. } = self.job;
        let Operands { a, b, .. } = operands;
        let scattered = b.columns.len() > CACHED_ENTRIES && tiles.is_none();
        let row = |index, work: Work| Row {
            operands,
            terms: a.entries(index),
            products: work.products(),
            span: 0..b.width as u32,
            clipped: false,
            prefetch: scattered && work.shift().is_none(),
        };
        let mut next = task.rows.start;
        if let Some(piece) = &task.piece {
            let (products, span) = b.measure(a.row(next), piece);
            if products > 0 {
                let mut row = Row { products, span, clipped: true, ..row(next, plan.work[next]) };
                let accumulator = self.chooser.choose(&mut row, &[]);
                out.len = self.accumulate_row(accumulator, &row, out.sink())?;
            }
            out.ends.fill(out.len as u64);
            return Ok(out.len);
        }
        while let work @ [first, ..] = &plan.work[next..task.rows.end] {
            let mut row = row(next, *first);
            next += if row.products == 0 {
                let count = work.iter().take_while(|work| work.products() == 0).count();
                out.finish_rows(count, 0);
                count
            } else if let (count @ 1.., products) = self.gather_batch(work) {
                (row.terms.end, row.products) = (a.offsets[next + count] as usize, products);
                self.accumulate_batch(&row, count, &mut out)?;
                count
            } else {
                let accumulator = self.chooser.choose(&mut row, work);
                let entries = self.accumulate_row(accumulator, &row, out.sink())?;
                out.finish_rows(1, entries);
                let followers = if accumulator == Accumulator::Dense { &work[1..] } else { &[] };
                1 + self.accumulate_relatives(row, entries, next + 1, followers, &mut out)?
            };
        }
        Ok(out.len)
    }

    /// Computes the rows from `first` on that have the pattern of `row`, which has just left `entries`
    /// through the dense window. Returns how many there were.
    fn accumulate_relatives(
        &mut self,
        mut row: Row<M>,
        entries: usize,
        first: usize,
        work: &[Work],
        out: &mut Output<M::Sum>,
    ) -> Result<usize> {
        let mut done = 0;
        while let Some(shift) = work.get(done).and_then(|work| work.shift()) {
            let count = work[done..].iter().take_while(|work| work.shift() == Some(shift)).count();
            let rows = first + done..first + done + count;
            if count >= MIN_RUN && row.products <= MAX_PRODUCTS {
                let (above, sink) = out.last_and_sink(entries);
                self.repeater.accumulate(
                    self.job.pool,
                    row.operands,
                    &Run { rows, shift, above },
                    sink,
                )?;
                out.finish_rows(count, entries);
                row.shift_span(shift * count as u32);
            } else {
                for index in rows {
                    (row.terms, row.prefetch) = (row.operands.a.entries(index), false);
                    row.shift_span(shift);
                    let (above, sink) = out.last_and_sink(entries);
                    let columns = &mut sink.columns[..entries];
                    columns
                        .iter_mut()
                        .zip(above)
                        .for_each(|(column, above)| *column = above + shift);
                    self.dense.accumulate_known(&row, columns, sink.sums);
                    out.finish_rows(1, entries);
                }
            }
            done += count;
        }
        Ok(done)
    }

    /// Computes the `count` rows that [`gather_batch`](Self::gather_batch) noted.
    fn accumulate_batch(
        &mut self,
        rows: &Row<M>,
        count: usize,
        out: &mut Output<M::Sum>,
    ) -> Result<()> {
        self.list.reserve(self.job.pool, BATCH_PRODUCTS, BATCH_PRODUCTS)?;
        let lengths = &mut self.lengths[..count];
        let entries = self.list.accumulate_short(self.job.simd, rows, lengths, out.sink());
        for (end, own) in
            out.ends.split_off_mut(..count).unwrap_or_default().iter_mut().zip(lengths)
        {
            *end = out.len as u64 + u64::from(*own);
        }
        out.len += entries;
        self.chooser.observe(rows.products, entries);
        Ok(())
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
