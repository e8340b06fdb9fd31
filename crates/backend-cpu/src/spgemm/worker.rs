//! One thread's part: send each row of a task to its accumulator, and stage the entries.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::{Algorithm, Result};

use super::arithmetic::Arithmetic;
use super::choice::{Accumulator, Chooser};
use super::dense::Dense;
use super::esc::List;
use super::filter::{Filter, Sieve};
use super::given::{accumulate_masked, is_matched, match_short};
use super::hash::Table;
use super::kinship::kinship;
use super::operands::{Operands, Row, SLACK, Sink, Structure};
use super::plan::{Plan, Work};
use super::regions::Regions;
use super::repeat::{MAX_PRODUCTS, MIN_RUN, Repeater, Run};
use super::simd::Simd;
use super::tasks::{MANY_TERMS, Task};
use super::tiles::Tiles;
use crate::buffer::{CpuBuffer, Pool};

/// Short rows are sorted in batches that fit the L1 cache.
const BATCH_PRODUCTS: usize = 768;
pub(super) const BATCH_ROWS: usize = 128;
/// Rows of B this long are cut at the diagonal, if only the upper triangle stays.
const MIN_CLIPPED_SEGMENT: usize = 32;

/// What the workers of one product share.
pub(super) struct Job<'a, M: Arithmetic> {
    pub pool: &'a Arc<Pool>,
    pub simd: Simd,
    pub plan: &'a Plan<'a>,
    pub operands: Operands<'a, M>,
    pub tiles: Option<Tiles<M>>,
    pub regions: Option<Regions>,
    /// The most columns of a wide piece, or 0 if there are to be none.
    pub wide: usize,
    pub algorithm: Algorithm,
    pub filter: Filter<'a>,
}

/// A task's entries, before their place in the result is known.
pub(super) struct Staging<M: Arithmetic> {
    pub columns: CpuBuffer<u32>,
    pub sums: CpuBuffer<M::Sum>,
    pub len: usize,
}

/// Idle buffers for ordinary tasks, and for wide ones.
pub(super) type Spares<M> = [Vec<Staging<M>>; 2];

impl<M: Arithmetic> Staging<M> {
    /// Takes one of `spares`, or makes one with room for tasks like `task`.
    pub fn for_task(job: &Job<M>, task: &Task, spares: &mut Spares<M>) -> Result<Self> {
        if let Some(spare) = spares[usize::from(task.is_wide)].pop() {
            return Ok(spare);
        }
        // The pieces of a ranked row gather behind the best of those before.
        let longest = || job.plan.chunks.iter().map(|chunk| chunk.max_entries).max().unwrap_or(0);
        let best = job.filter.top_k.map_or(0, |top| longest().min(top.k as usize));
        let capacity = if task.is_wide { job.wide } else { job.plan.task_entries + best } + SLACK;
        let columns = CpuBuffer::unspecified(job.pool, capacity)?;
        Ok(Self { columns, sums: CpuBuffer::unspecified(job.pool, capacity)?, len: 0 })
    }
}

/// A task's entries while they are computed.
struct Output<'a, S> {
    columns: &'a mut [u32],
    sums: &'a mut [S],
    len: usize,
    /// For the rows still to come.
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

    /// Takes in rows that end this many entries from here.
    #[inline(always)]
    fn finish_batch(&mut self, ends: &[u32]) {
        let all = self.ends.split_off_mut(..ends.len()).unwrap_or_default();
        all.iter_mut().zip(ends).for_each(|(end, &own)| *end = self.len as u64 + u64::from(own));
        self.len += ends.last().map_or(0, |&entries| entries as usize);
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
    dense: Dense<M>,
    list: List<M>,
    table: Table,
    repeater: Repeater<M>,
    chooser: Chooser,
    sieve: Sieve,
    /// The products of each row of a batch, and then where its entries end.
    lengths: [u32; BATCH_ROWS],
}

impl<'a, M: Arithmetic> Worker<'a, M> {
    pub fn new(job: &'a Job<'a, M>) -> Self {
        let (list, table, repeater, sieve) = Default::default();
        let dense = Dense::new(job.simd);
        let chooser = Chooser::new(job.simd, job.algorithm, job.plan, job.operands.b.width);
        Self { job, dense, list, table, repeater, chooser, sieve, lengths: [0; _] }
    }

    /// Stages the entries of `task`, and notes in `ends` where each of `task.rows` ends.
    pub fn run(&mut self, task: &Task, staging: &mut Staging<M>, ends: &mut [u64]) -> Result<()> {
        let Job { pool, plan, filter, .. } = self.job;
        let first = task.rows.start;
        let mut all = Sink { columns: &mut staging.columns, sums: &mut staging.sums };
        let is_ranked_row = filter.top_k.is_some() && task.rows.len() == 1;
        let own_pieces = is_ranked_row.then(|| plan.pieces(&plan.chunk(first), 1, 0)).flatten();
        let mut len = 0;
        if task.piece.is_some() || own_pieces.is_some() {
            for piece in task.piece.clone().into_iter().chain(own_pieces.into_iter().flatten()) {
                let sink = Sink { columns: &mut all.columns[len..], sums: &mut all.sums[len..] };
                len += self.accumulate_piece(first, piece, sink)?;
                if filter.sifts() {
                    len = self.sieve.sift::<M>(pool, filter, first, 0..len, 0, &mut all)?;
                }
            }
            ends.fill(len as u64);
        } else {
            let out = Output { columns: all.columns, sums: all.sums, len: 0, ends };
            len = self.accumulate_rows(task.rows.clone(), out)?;
            if filter.sifts() {
                let mut start = 0;
                len = 0;
                for (row, end) in (first..).zip(ends) {
                    len = self.sieve.sift::<M>(
                        pool,
                        filter,
                        row,
                        start..*end as usize,
                        len,
                        &mut all,
                    )?;
                    start = std::mem::replace(end, len as u64) as usize;
                }
            }
        }
        staging.len = len;
        Ok(())
    }

    fn row(&self, index: usize) -> Row<'a, M> {
        self.joined(index..index + 1, self.job.plan.work[index].products())
    }

    /// Consecutive rows as one.
    #[inline(always)]
    fn joined(&self, rows: Range<usize>, products: usize) -> Row<'a, M> {
        let Job { operands, plan, tiles, .. } = self.job;
        let work = plan.work[rows.start];
        let mut row = Row::new(operands, tiles.as_ref(), rows, products);
        // Related rows walk steadily through B, which the hardware prefetches.
        row.prefetch &= work.shift().is_none();
        row
    }

    /// Computes the entries of a row that lie in `columns`, and returns their number.
    fn accumulate_piece(
        &mut self,
        index: usize,
        columns: Range<u32>,
        sink: Sink<M::Sum>,
    ) -> Result<usize> {
        let Job { pool, plan, regions, algorithm, filter, .. } = self.job;
        let columns = columns.start.max(filter.first_column(index)).min(columns.end)..columns.end;
        let mut row = self.row(index);
        if columns != row.span {
            let room = plan.task_entries.max(sink.columns.len().saturating_sub(SLACK));
            let fits_window = (1..=plan.window.min(room)).contains(&columns.len());
            let is_free = filter.mask.is_none() && *algorithm == Algorithm::Auto;
            // The window has no need of the count, which would take a second walk.
            if row.terms.len() >= MANY_TERMS && fits_window && is_free {
                self.dense.reserve(pool, columns.len(), plan.window)?;
                row.narrow(columns, regions.as_ref());
                return Ok(self.dense.accumulate(&row, sink));
            }
            row.clip(&columns);
        }
        if row.products == 0 {
            return Ok(0);
        }
        if let Some(mask) = &filter.mask {
            let entries = if row.clipped {
                mask.entries_within(index, &columns)
            } else {
                mask.entries(index)
            };
            let mask = &mask.columns[entries];
            return accumulate_masked(pool, &mut self.dense, plan.window, row, mask, sink);
        }
        let accumulator = self.chooser.choose(&mut row, &[]);
        self.accumulate_row(accumulator, &row, sink)
    }

    fn accumulate_rows(&mut self, rows: Range<usize>, mut out: Output<M::Sum>) -> Result<usize> {
        let Job { plan, filter, .. } = self.job;
        let mut next = rows.start;
        while let work @ [_, ..] = &plan.work[next..rows.end] {
            let mut row = self.row(next);
            let is_worth_clipping = row.products >= MIN_CLIPPED_SEGMENT * row.terms.len();
            next += if row.products == 0 {
                let count = work.iter().take_while(|work| work.products() == 0).count();
                out.finish_rows(count, 0);
                count
            } else if let Some(mask) = &filter.mask
                && let (count @ 1.., products) = self.gather_batch(work, |_, place| {
                    is_matched(work[place].products(), mask.entries(next + place).len())
                })
            {
                self.accumulate_masked_batch(next..next + count, products, mask, &mut out)?;
                count
            } else if filter.mask.is_some() || filter.upper_triangle && is_worth_clipping {
                let entries = self.accumulate_piece(next, row.span, out.sink())?;
                out.finish_rows(1, entries);
                1 + self.accumulate_masked_run(next, entries, &work[1..], &mut out)?
            } else if let (count @ 1.., products) =
                self.gather_batch(work, |chooser, place| chooser.batches(&work[place..]))
            {
                self.accumulate_batch(next..next + count, products, &mut out)?;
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
                self.repeater.reserve(self.job.pool)?;
                self.repeater.accumulate(row.operands, &Run { rows, shift, above }, sink);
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

    /// Computes the rows after `row`, which has just left `entries`, for as long as both their pattern
    /// and their mask follow from the row above. Returns how many there were.
    #[inline(always)]
    fn accumulate_masked_run(
        &mut self,
        row: usize,
        entries: usize,
        work: &[Work],
        out: &mut Output<M::Sum>,
    ) -> Result<usize> {
        let Job { pool, operands, filter, .. } = self.job;
        let (Some(mask), Some(shift)) = (&filter.mask, work.first().and_then(|work| work.shift()))
        else {
            return Ok(0);
        };
        let follows = |&(index, work): &(usize, &Work)| {
            work.shift() == Some(shift)
                && work.products() <= MAX_PRODUCTS
                && kinship(mask, index).shift() == Some(shift)
        };
        let count = (row + 1..).zip(work).take_while(follows).count();
        if count < MIN_RUN {
            return Ok(0);
        }
        let (above, sink) = out.last_and_sink(entries);
        self.repeater.reserve(pool)?;
        self.repeater.accumulate(
            operands,
            &Run { rows: row + 1..row + 1 + count, shift, above },
            sink,
        );
        out.finish_rows(count, entries);
        Ok(count)
    }

    /// Computes the rows that [`gather_batch`](Self::gather_batch) noted.
    fn accumulate_batch(
        &mut self,
        rows: Range<usize>,
        products: usize,
        out: &mut Output<M::Sum>,
    ) -> Result<()> {
        self.list.reserve(self.job.pool, BATCH_PRODUCTS, BATCH_PRODUCTS)?;
        let batch = &self.joined(rows.clone(), products);
        let (simd, lengths) = (self.job.simd, &mut self.lengths[..rows.len()]);
        let offsets = &batch.operands.a.offsets[rows.start..=rows.end];
        let entries = if batch.terms.len() <= rows.len()
            && offsets.array_windows().fold(0, |bits, [start, end]| bits | (end - start)) <= 1
        {
            self.list.copy_short(simd, batch, lengths, out.sink())
        } else {
            self.list.accumulate_short(simd, batch, lengths, out.sink())
        };
        out.finish_batch(lengths);
        self.chooser.observe(batch.products, entries);
        Ok(())
    }

    /// As [`accumulate_batch`](Self::accumulate_batch), for the entries that `mask` has too.
    fn accumulate_masked_batch(
        &mut self,
        rows: Range<usize>,
        products: usize,
        mask: &Structure,
        out: &mut Output<M::Sum>,
    ) -> Result<()> {
        self.list.reserve(self.job.pool, BATCH_PRODUCTS, BATCH_PRODUCTS)?;
        let batch = &self.joined(rows.clone(), products);
        let (simd, lengths) = (self.job.simd, &mut self.lengths[..rows.len()]);
        self.list.expand(simd, batch);
        let offsets = &mask.offsets[rows.start..=rows.end];
        match_short(&self.list, offsets, mask.columns, lengths, out.sink());
        out.finish_batch(lengths);
        Ok(())
    }

    /// Notes the lengths of the rows that `work` starts with, as long as their place `joins`. Returns
    /// their number and their sum.
    #[inline(always)]
    fn gather_batch(
        &mut self,
        work: &[Work],
        joins: impl Fn(&Chooser, usize) -> bool,
    ) -> (usize, usize) {
        let (mut count, mut total) = (0, 0);
        while count < work.len().min(BATCH_ROWS) {
            let products = work[count].products();
            if total + products > BATCH_PRODUCTS || !joins(&self.chooser, count) {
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
        mut sink: Sink<M::Sum>,
    ) -> Result<usize> {
        let &Job { pool, simd, plan, ref filter, .. } = self.job;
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
            Accumulator::Whole => {
                self.dense.reserve(pool, row.span.len(), plan.window)?;
                self.dense.accumulate_whole(row, &mut sink);
                let all_placed = row.clipped || !filter.upper_triangle;
                if filter.drops_empty_sums::<M>(if all_placed {
                    &sink.sums[..row.span.len()]
                } else {
                    &[]
                }) {
                    return Ok(row.span.len());
                }
                self.dense.accumulate(row, sink)
            }
            Accumulator::Dense => {
                self.dense.reserve(pool, row.span.len(), plan.window)?;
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
