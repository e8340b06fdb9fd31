//! The one blocked loop nest, for dense and 2:4 weights.
//!
//! A task owns a block of the output and shares nothing with the others. For each block of K it
//! readies its panels, which then stay in cache while every band of rows passes over them. Sums wait
//! in scratch memory until the last block, and a band is finished while it is still in cache.

mod ahead;

use std::ops::Range;

use sparsefuse_core::{Device, Result};

use super::buffers::Buffers;
use super::epilogue::Sums;
use super::kernel_set::Method;
use super::kernels::Tile;
use super::plan::{Feed, Plan};
use super::problem::{Problem, Source};
use super::split::Split;
use super::{Block, blocks, tasks};
use crate::Cpu;
use crate::simd::{Grid, LINE, Lines, prefetch};

const SMALL_STACK_BYTES: usize = 12 << 10;
const STACK_BYTES: usize = 64 << 10;
/// How much of a row is read before the processor starts to prefetch the rest by itself.
const ROW_START_BYTES: usize = 512;

/// Runs the product. Its grids must be valid, and nothing else may use its output.
pub unsafe fn multiply(device: &Cpu, problem: &Problem) -> Result<()> {
    let plan = Plan::new(problem)?;
    let bytes = Buffers::new(problem, &plan, std::ptr::null_mut()).bytes;
    let Split { tasks: [down, across], workers, .. } = plan.split;
    let run = |start: *mut u8| {
        let scratch = Grid { start, row: bytes, column: 0 };
        tasks::run(workers, problem.batches * down * across, &|worker, index| {
            let task = Task::new(problem, &plan, scratch.at(worker, 0), index);
            // SAFETY: a worker has its scratch memory to itself, and a task its block of the output.
            unsafe { task.run() };
        });
    };
    match workers * bytes {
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
    rows: Range<usize>,
    lanes: Range<usize>,
    first_cell: usize,
    cells: usize,
}

impl<'a> Task<'a> {
    /// Tasks that read the same weights are neighbours, so that they find them in the shared cache.
    fn new(problem: &'a Problem, plan: &'a Plan, scratch: *mut u8, index: usize) -> Self {
        let Split { rows, cells, tasks: [down, across], .. } = plan.split;
        let [batch, row, lane] = match plan.method {
            _ if down * across == 1 => [index, 0, 0],
            Method::Gather24 => [index / (down * across), index / across % down, index % across],
            _ => [index / (down * across), index % down, index / down % across],
        };
        let (width, first_cell) = (plan.set.cell_width(), lane * cells);
        let rows = row * rows..plan.rows.min((row + 1) * rows);
        let lanes = first_cell * width..plan.lanes.min((first_cell + cells) * width);
        let cells = (lanes.len() + width - 1) >> width.ilog2();
        let buffers = Buffers::new(problem, plan, scratch);
        Self { problem, plan, buffers, batch, rows, lanes, first_cell, cells }
    }

    unsafe fn run(&self) {
        // SAFETY: the task's promises carry over.
        unsafe {
            if let Some(gating) = self.problem.gating {
                self.multiply(gating, self.buffers.gating, false);
            }
            self.multiply(self.problem.weights, self.buffers.sums, true);
        }
    }

    /// Fills `sums` with the task's block of one product. If that is the `last`, finishes it too.
    unsafe fn multiply(&self, weights: Source, sums: Grid, last: bool) {
        let (plan, k) = (self.plan, self.problem.k);
        // With K = 0 one empty block writes sums of zero.
        for depth in blocks(0..k.max(1), plan.depth).map(|depth| depth.start..depth.end.min(k)) {
            // SAFETY: the task's promises carry over, and every range lies within the task.
            unsafe {
                let panels = self.panels(weights, &depth);
                for band in blocks(self.rows.clone(), plan.band) {
                    let reused = last && plan.depth >= k;
                    let sums =
                        if reused { sums } else { sums.from(band.start - self.rows.start, 0) };
                    let rows = self.rows(weights, &band, &depth);
                    for strip in blocks(0..band.len(), plan.strip) {
                        self.multiply_strip(&mut Tile {
                            rows: rows.from(strip.start, 0),
                            row_count: strip.len(),
                            panels,
                            lane_count: self.lanes.len(),
                            depth: depth.len(),
                            sums: sums.from(strip.start, 0),
                            started: depth.start > 0,
                            ahead: self.ahead(
                                weights,
                                rows,
                                panels,
                                [band.start + strip.start, depth.end],
                            ),
                        });
                    }
                    if last && depth.end == k {
                        self.finish(sums, &band);
                    }
                }
            }
        }
    }

    /// Covers the task's cells with the best-fitting microkernels, starting from `tile`.
    unsafe fn multiply_strip(&self, tile: &mut Tile) {
        let (width, mut cells, mut lanes) =
            (self.plan.set.cell_width(), self.cells, tile.lane_count);
        let rows = tile.row_count;
        for kernel in self.plan.family.iter().filter(|kernel| kernel.rows >= rows) {
            // A last cell on its own is slow, so two narrower tiles are better where there are such.
            while cells >= kernel.cells && (cells, kernel.cells) != (4, 3) {
                tile.lane_count = lanes.min(kernel.cells * width);
                // SAFETY: the panels and the sums have these cells, and the sums a whole strip.
                unsafe { (kernel.run)(tile) };
                (cells, lanes) = (cells - kernel.cells, lanes - tile.lane_count);
                if let Some(stride) = tile.ahead.stride {
                    let shift = kernel.cells.wrapping_mul(stride.wrapping_sub(tile.panels.column));
                    tile.ahead.distance = tile.ahead.distance.wrapping_add(shift);
                }
                tile.panels = tile.panels.from(0, kernel.cells);
                tile.sums = tile.sums.from(0, kernel.cells * width);
            }
        }
    }

    /// The task's panels over `depth`, where they lie or packed.
    unsafe fn panels(&self, weights: Source, depth: &Range<usize>) -> Grid {
        let (plan, set, mut to) = (self.plan, self.plan.set, self.buffers.panels);
        let shape = [depth.len(), self.lanes.len()];
        let part = |matrix: Grid| matrix.from(self.lanes.start, depth.start).t();
        // SAFETY: the operands hold these lanes and this depth, and the plan sized the buffer.
        unsafe {
            match weights {
                _ if plan.method == Method::Gather24 => {
                    to.row = self.cells.next_power_of_two() * LINE;
                    (set.widen)(&Block { from: part(self.problem.a.batch(self.batch)), to, shape });
                    to.at(depth.len(), 0).write_bytes(0, depth.len().wrapping_neg() % 4 * to.row);
                }
                Source::Plain(weights) => {
                    let from = part(weights.batch(self.batch));
                    if plan.feed == Feed::Copied {
                        set.pack(set.widen, &Block { from, to, shape });
                    } else if plan.method == Method::Outer && self.overruns(from, depth) {
                        (set.copy_bits)(&Block { from, to, shape });
                    } else {
                        return Grid { column: from.column.wrapping_mul(set.cell_width()), ..from };
                    }
                }
                Source::Packed(weights) => {
                    let panels = weights
                        .panels()
                        .from(depth.start >> weights.step_depth.ilog2(), self.first_cell);
                    if plan.feed != Feed::Copied {
                        return panels;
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
        to
    }

    /// Whether whole cells, read from `[K, N]` weights over `depth`, would pass their last element.
    /// Before that, spare lanes read memory within the same slice, and their sums are never used.
    fn overruns(&self, weights: Grid, depth: &Range<usize>) -> bool {
        let spare = self.cells * self.plan.set.cell_width() - self.lanes.len();
        (self.problem.k - depth.end) * weights.row < spare * weights.column
    }

    /// A band of rows over `depth`, where they lie or copied.
    unsafe fn rows(&self, weights: Source, band: &Range<usize>, depth: &Range<usize>) -> Grid {
        let (plan, set) = (self.plan, self.plan.set);
        if let (Method::Gather24, Source::Packed(weights)) = (plan.method, weights) {
            let shift = set.cell_width().ilog2();
            let panels = weights
                .panels()
                .from(depth.start >> weights.step_depth.ilog2(), band.start >> shift);
            return Grid { row: panels.column >> shift, ..panels };
        }
        let from = self.problem.a.batch(self.batch).from(band.start, depth.start);
        if plan.prefetches_rows {
            let bytes = ROW_START_BYTES.min(depth.len() * from.column);
            for row in band.len()..2 * band.len() {
                (0..bytes)
                    .step_by(LINE)
                    .for_each(|offset| prefetch(from.at(row, 0).wrapping_add(offset)));
            }
        }
        if !plan.copies_rows {
            return from;
        }
        let copy = if plan.row_size == set.dtype.size() { set.copy_bits } else { set.widen };
        // SAFETY: the operand holds this band and this depth, and the plan sized the buffer.
        unsafe { copy(&Block { from, to: self.buffers.rows, shape: [band.len(), depth.len()] }) };
        self.buffers.rows
    }

    unsafe fn finish(&self, mut sums: Grid, band: &Range<usize>) {
        let (set, mut sides) = (self.plan.set, [band, &self.lanes]);
        let mut gating =
            self.problem.gating.map(|_| self.buffers.gating.from(band.start - self.rows.start, 0));
        // SAFETY: the sums hold this band of the task's lanes, and the plan sized the buffers.
        unsafe {
            if self.plan.method == Method::Gather24 {
                sides.reverse();
                for (sums, to) in
                    std::iter::once(&mut sums).chain(&mut gating).zip(self.buffers.turned)
                {
                    (set.copy_sums)(&Block { from: sums.t(), to, shape: sides.map(Range::len) });
                    *sums = Grid { column: sums.column, ..to };
                }
            }
            let large = self.problem.m * self.problem.n * set.dtype.size() > set.cache_bytes;
            let swapped = self.plan.method == Method::Gather24;
            let ahead = large.then_some(if swapped { [0, band.len()] } else { [band.len(), 0] });
            let terms = self.problem.terms(self.batch, sides.map(|side| side.start));
            (set.finish)(&Sums { sums, gating, ahead, shape: sides.map(Range::len), terms });
        }
    }
}
