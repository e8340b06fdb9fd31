//! The one blocked loop nest, for dense and 2:4 weights.
//!
//! A task owns a block of the output and shares nothing with the others. For each block of K it
//! readies its panels, which then stay in cache while every band of rows passes over them. Sums wait
//! in scratch memory until the last block, and a band is finished while it is still in cache.

mod ahead;
mod segments;

use std::ops::Range;

use sparsefuse_core::{Device, Result};

use super::buffers::{Buffers, TURNED_LANES};
use super::choice::JOINED_ROWS;
use super::epilogue::Sums;
use super::kernel_set::Method;
use super::kernels::{Ahead, Tile};
use super::plan::{Drain, Feed, Plan, swap_if};
use super::problem::{Problem, Source};
use super::split::Cut;
use super::{Block, blocks};
use crate::Cpu;
use crate::simd::{Grid, LINE, Lines};
use segments::Partials;

const SMALL_STACK_BYTES: usize = 12 << 10;
const STACK_BYTES: usize = 64 << 10;

/// Runs the product. Its grids must be valid, and nothing else may use its output.
pub unsafe fn multiply(device: &Cpu, problem: &Problem) -> Result<()> {
    let plan = &Plan::new(problem)?;
    let bytes = Buffers::new(problem, plan, std::ptr::null_mut()).bytes;
    let (team, tasks) = (plan.split.team, problem.batches * plan.split.tasks());
    let run = |start: *mut u8| {
        let scratch = Grid { start, row: bytes, column: 0 };
        let task = move |worker, index| Task::new(problem, plan, scratch.at(worker, 0), index);
        // SAFETY: a worker has its scratch memory to itself, and a task its block of the output or
        // of the partial sums.
        unsafe {
            if plan.split.segments.parts == 1 {
                return team.run(tasks, &move |worker, index| task(worker, index).run());
            }
            let partials = Partials::new(problem, plan, scratch.at(team.workers, 0));
            team.run(tasks, &|worker, index| task(worker, index).multiply_segment(partials));
            team.run(tasks, &|worker, index| task(worker, index).add_segments(partials));
        }
    };
    match team.workers * bytes + Partials::new(problem, plan, std::ptr::null_mut()).bytes {
        total if total <= SMALL_STACK_BYTES => on_stack::<{ SMALL_STACK_BYTES / LINE }>(&run),
        total if total <= STACK_BYTES => on_stack::<{ STACK_BYTES / LINE }>(&run),
        total => run(device.allocate(total)?.as_mut_ptr()),
    }
    Ok(())
}

/// Out of line, since entering a frame touches each of its pages.
#[inline(never)]
fn on_stack<const LINES: usize>(run: &dyn Fn(*mut u8)) {
    run(Lines::<LINES>::new().grid(1, 0).start);
}

/// Its `unsafe` methods need the problem's grids to be valid, and sole use of the buffers and of
/// its block of the output.
struct Task<'a> {
    problem: &'a Problem<'a>,
    plan: &'a Plan,
    buffers: Buffers,
    batch: usize,
    segment: usize,
    rows: Range<usize>,
    lanes: Range<usize>,
    cells: usize,
}

impl<'a> Task<'a> {
    /// Tasks that read the same part of the larger operand are neighbours, so that they find it in
    /// cache. A worker then also has whole rows of a tall output to itself.
    #[inline(always)]
    fn new(problem: &'a Problem, plan: &'a Plan, scratch: *mut u8, mut index: usize) -> Self {
        let mut digit = |cut: &Cut| {
            if cut.parts == 1 {
                return 0;
            }
            let digit = index % cut.parts;
            index /= cut.parts;
            digit
        };
        let (split, width) = (&plan.split, plan.set.cell_width());
        let lanes_first = plan.swapped != (problem.m > problem.n);
        let [first, second] = swap_if(lanes_first, [&split.rows, &split.cells]);
        let [row, lane] = swap_if(lanes_first, [digit(first), digit(second)]);
        let (segment, cells) = (digit(&split.segments), split.cells.part(lane));
        Self {
            problem,
            plan,
            buffers: Buffers::new(problem, plan, scratch),
            batch: index,
            segment,
            rows: split.rows.part(row),
            lanes: cells.start * width..plan.lanes.min(cells.end * width),
            cells: cells.len(),
        }
    }

    /// The task's block of the output, as the sums of a [`Drain::Direct`].
    fn out(&self) -> Grid {
        let out = self.problem.out(self.batch);
        let out = if self.plan.swapped { out.t() } else { out };
        Grid { column: self.plan.set.sum_size(), ..out.from(self.rows.start, self.lanes.start) }
    }

    unsafe fn run(&self) {
        let sums = if self.plan.drain == Drain::Direct { self.out() } else { self.buffers.sums };
        // SAFETY: the task's promises carry over.
        unsafe {
            if let Some(gating) = self.problem.gating {
                self.multiply(gating, self.buffers.gating, false);
            }
            self.multiply(self.problem.weights, sums, self.plan.drain != Drain::Direct);
        }
    }

    /// Fills `sums` with the task's block of one product, and `finishes` it if asked.
    unsafe fn multiply(&self, weights: Source, sums: Grid, finishes: bool) {
        let (plan, k) = (self.plan, self.problem.k);
        let sources @ [row_source, lane_source] =
            swap_if(plan.swapped, [Source::Plain(self.problem.a), weights]);
        let segment = plan.split.segments.part(self.segment);
        // With K = 0 one empty block writes sums of zero.
        for depth in blocks(segment.start..segment.end.max(1), plan.depth) {
            let depth = depth.start..depth.end.min(k);
            // SAFETY: the task's promises carry over, and every range lies within the task.
            unsafe {
                let (panels, ragged) = self.panels(lane_source, &depth);
                for band in blocks(self.rows.clone(), plan.band) {
                    let reused = finishes && plan.depth >= k;
                    let sums =
                        if reused { sums } else { sums.from(band.start - self.rows.start, 0) };
                    let rows = self.rows(row_source, &band, &depth);
                    let mut row = 0;
                    while row < band.len() {
                        // The rows past the last whole strip may suit a shorter kernel.
                        let row_count = match band.len() - row {
                            left if left >= plan.call_rows => plan.call_rows,
                            left if left > plan.strip => left - left % plan.strip,
                            left => left,
                        };
                        let mut tile = Tile {
                            rows: rows.from(row, 0),
                            row_count,
                            panels,
                            lane_count: self.lanes.len(),
                            depth: depth.len(),
                            ragged,
                            sums: sums.from(row, 0),
                            started: depth.start > segment.start,
                            far: plan.far.sums,
                            ahead: Ahead::NOTHING,
                        };
                        tile.ahead = self.ahead(sources, &tile, band.start + row, &depth);
                        plan.set.cover(plan.family, &mut tile);
                        row += row_count;
                    }
                    if finishes && depth.end == k {
                        self.finish(sums, &band);
                    }
                }
            }
        }
    }

    /// The task's panels over `depth`, where they lie or packed, and how many steps are ragged.
    unsafe fn panels(&self, source: Source, depth: &Range<usize>) -> (Grid, usize) {
        let (plan, set, mut to) = (self.plan, self.plan.set, self.buffers.panels);
        let shape = [depth.len(), self.lanes.len()];
        // SAFETY: the operand holds these lanes and this depth, and the plan sized the buffer.
        unsafe {
            match source {
                Source::Plain(stack) => {
                    let from = stack.batch(self.batch).from(self.lanes.start, depth.start).t();
                    if plan.method == Method::Gather24 {
                        to.row = self.cells.next_power_of_two() * LINE;
                        (set.widen)(&Block { from, to, shape });
                        let padding = depth.len().wrapping_neg() % 4;
                        to.at(depth.len(), 0).write_bytes(0, padding * to.row);
                    } else if plan.feed == Feed::Copied {
                        set.pack(set.widen, &Block { from, to, shape });
                    } else {
                        return set.in_place(from, shape, self.problem.k - depth.end);
                    }
                }
                Source::Packed(weights) => {
                    let cell = self.lanes.start >> set.cell_width().ilog2();
                    let panels =
                        weights.panels().from(depth.start >> weights.step_depth.ilog2(), cell);
                    if plan.feed != Feed::Copied {
                        return (panels, 0);
                    }
                    for cell in 0..self.cells {
                        // A panel is contiguous before and after, so it moves as one long row. The
                        // stride between rows only sets how far ahead it is prefetched.
                        let from = Grid {
                            start: panels.at(0, cell),
                            row: 4 * LINE,
                            column: set.dtype.size(),
                        };
                        let to = Grid { column: LINE, ..to.from(0, cell) };
                        (set.widen)(&Block {
                            from,
                            to,
                            shape: [1, depth.len() * set.cell_width()],
                        });
                    }
                }
            }
        }
        (to, 0)
    }

    /// A band of rows over `depth`, where they lie or copied.
    unsafe fn rows(&self, source: Source, band: &Range<usize>, depth: &Range<usize>) -> Grid {
        let (plan, set) = (self.plan, self.plan.set);
        let from = match source {
            Source::Plain(stack) => stack.batch(self.batch).from(band.start, depth.start),
            Source::Packed(weights) => {
                let shift = set.cell_width().ilog2();
                let panels = weights
                    .panels()
                    .from(depth.start >> weights.step_depth.ilog2(), band.start >> shift);
                return Grid { row: panels.column >> shift, ..panels };
            }
        };
        if !plan.copies_rows {
            return from;
        }
        let copy = if plan.row_size == set.dtype.size() { set.copy_bits } else { set.widen };
        let to = self.buffers.rows;
        let (shape, pitch) = match plan.joins_rows {
            true => ([1, band.len() * depth.len()], depth.len() * plan.row_size),
            false => ([band.len(), depth.len()], to.row),
        };
        // SAFETY: the operand holds this band and this depth, and the plan sized the buffer.
        unsafe { copy(&Block { from, to, shape }) };
        Grid { start: to.start, row: pitch, column: plan.row_size }
    }

    unsafe fn finish(&self, sums: Grid, band: &Range<usize>) {
        let (plan, set, turns) = (self.plan, self.plan.set, self.plan.drain == Drain::Turned);
        let gating =
            self.problem.gating.map(|_| self.buffers.gating.from(band.start - self.rows.start, 0));
        let ahead = plan.far.output.then_some(swap_if(turns, [band.len(), 0]));
        for lanes in blocks(0..self.lanes.len(), if turns { TURNED_LANES } else { plan.lanes }) {
            let shape = swap_if(turns, [band.len(), lanes.len()]);
            let ready = |sums: Grid, to: Grid| {
                if !turns {
                    return sums;
                }
                let from = sums.from(0, lanes.start).t();
                // SAFETY: the sums hold this band of the task's lanes, and the plan sized the buffer.
                unsafe { (set.copy_sums)(&Block { from, to, shape }) };
                Grid { column: sums.column, ..to }
            };
            let sums = ready(sums, self.buffers.turned[0]);
            let gating = gating.map(|gating| ready(gating, self.buffers.turned[1]));
            let corner = swap_if(plan.swapped, [band.start, self.lanes.start + lanes.start]);
            let mut terms = self.problem.terms(self.batch, corner);
            if plan.swapped != turns {
                terms.transpose();
            }
            let mut sums = Sums { sums, gating, ahead, shape, terms };
            // SAFETY: every grid holds this shape, the task has its part of the output to itself,
            // and the plan sized the buffer for the bias.
            unsafe {
                if plan.joins_sums && band.len() >= JOINED_ROWS {
                    sums.join_rows(set.sum_size(), self.buffers.bias);
                }
                (set.finish)(&sums);
            }
        }
    }
}
