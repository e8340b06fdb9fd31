//! A product with its element type erased, cut into tasks of equal work.
//!
//! A task is a run of rows with a fixed number of entries and row ends. It goes block by block, and
//! across each block strip by strip. A giant row is cut into pieces that idle threads can share.

use std::ops::Range;

use sparsefuse_core::ops::{Addend, Operand, Spmm};
use sparsefuse_core::{Activation, Element};

use super::kernels::{Kernel, Kernels, Rows};
use super::offsets_of;
use super::order::{BLOCK_ROWS, Block, RowOrder};
use crate::Cpu;
use crate::gemm::tasks::Team;
use crate::gemm::{KernelSet, Sums, Term, Terms, blocks};
use crate::simd::{self, Grid, LINE, Lines, Scalar};

/// The sums of a block stay within this many cache lines.
const SUM_LINES: usize = 512;
/// The lines of the widest strip.
const STRIP_LINES: usize = 8;
/// A row is cut into pieces of at least this many entries, and at most [`MOST_PIECES`].
const PIECE_ENTRIES: usize = 8 << 10;
const MOST_PIECES: usize = SUM_LINES / STRIP_LINES;
/// Several tasks for each thread let them end together. But finding a task takes two searches, and
/// one that another thread takes over is not in that thread's cache.
const TASKS_PER_WORKER: usize = 8;
const TASK_CYCLES: usize = 10_000;
/// Up to this size, enough of a thread's share of a matrix stays in its own cache that prefetches
/// only cost.
const CACHED_BYTES: usize = 2 << 20;
const PAGE_BYTES: usize = 4096;
/// Stores this far behind are still in flight.
const SHADOW_BYTES: usize = 2 * LINE;

/// An [`Spmm`]. Its grids are valid while the call that it was made from is borrowed.
pub struct Product<'a> {
    offsets: &'a [u64],
    columns: &'a [u32],
    values: &'a [u8],
    order: Option<&'a RowOrder>,
    n: usize,
    x: Grid,
    terms: Terms,
    pub kernels: &'static Kernels,
    dense: &'static KernelSet,
}

/// What a task keeps from block to block.
struct Task {
    /// Whether the matrix is too large for the cache.
    streams: bool,
    /// The rows whose widest strip fits [`SUM_LINES`].
    at_once: usize,
    lines: Grid,
    is_bare: bool,
    shadows_x: bool,
}

impl<'a> Product<'a> {
    pub fn new<T: Element>(call: &'a mut Spmm<'_, T, Cpu>) -> Self {
        let out = Term { grid: Grid::new(call.out.memory.as_mut_ptr(), call.out.at), wide: false };
        let term = |operand: &Operand<'_, T, Cpu>| Term {
            grid: Grid::new(operand.memory.as_ptr(), operand.at),
            wide: false,
        };
        let addend = |addend: &Addend<'_, T, Cpu>| match addend {
            Addend::Operand(operand) => term(operand),
            Addend::Output => out,
        };
        let epilogue = &call.epilogue;
        Self {
            offsets: offsets_of(call.a.pattern()),
            columns: &call.a.columns[..call.a.nnz],
            values: bytemuck::cast_slice(&call.a.values[..call.a.nnz]),
            order: call.plan,
            n: call.n,
            x: term(&call.x).grid,
            terms: Terms {
                alpha: epilogue.alpha,
                beta: epilogue.beta,
                activation: epilogue.activation,
                c: epilogue.c.as_ref().map(addend),
                bias: epilogue.bias.as_ref().map(term),
                gating_bias: None,
                residual: epilogue.residual.as_ref().map(addend),
                out,
            },
            kernels: Kernels::choose(T::DTYPE, if call.x.at.column == 1 { call.n } else { 1 }),
            dense: KernelSet::best(T::DTYPE),
        }
    }

    /// The matrix and grids must be valid, and nothing else may use the output.
    pub unsafe fn multiply(&self) {
        let rows = self.offsets.len() - 1;
        let items = rows + self.offsets[rows] as usize;
        let team = Team::new(self.cycles(items, self.n));
        let each =
            (self.cycles(items, self.n) / TASK_CYCLES / team.workers).clamp(1, TASKS_PER_WORKER);
        let tasks = if team.workers > 1 { team.workers * each } else { 1 };
        let streams = self.values.len() + size_of_val(self.columns) > CACHED_BYTES * team.workers;
        team.run(tasks, &|_, task| {
            let own = [task, task + 1].map(|task| task * items.div_ceil(tasks));
            let (mut lines, sum_size) = (Lines::<SUM_LINES>::new(), self.dense.sum_size());
            let task = &Task {
                streams,
                at_once: SUM_LINES * LINE / (self.strip(0).1 * sum_size),
                lines: lines.grid(0, sum_size),
                is_bare: self.is_bare(),
                shadows_x: self.shadows_x(),
            };
            // SAFETY: the caller's promises carry over, and tasks have separate rows.
            let multiply = |(rows, plan)| unsafe { self.multiply_block(task, rows, plan) };
            match self.order {
                Some(order) => {
                    let bounds = order.bounds();
                    let [first, end] =
                        own.map(|item| self.nearest(item, bounds.len(), |at| bounds[at]));
                    (first..end)
                        .map(|index| order.block(index, streams))
                        .map(|(rows, plan)| (rows, Some(plan)))
                        .for_each(multiply);
                }
                None => {
                    let [first, end] = own.map(|item| self.nearest(item, rows + 1, |row| row));
                    blocks(first..end, BLOCK_ROWS).map(|rows| (rows, None)).for_each(multiply);
                }
            }
        });
    }

    fn cycles(&self, items: usize, columns: usize) -> usize {
        let steps =
            if self.is_by_column() { columns } else { columns.div_ceil(self.kernels.lanes) };
        items.saturating_mul(1 + steps)
    }

    /// Which of `count` rising rows, from the first to the end of the last, starts nearest to `item`.
    fn nearest(&self, item: usize, count: usize, row: impl Fn(usize) -> usize) -> usize {
        let start = |index| row(index) + self.offsets[row(index)] as usize;
        let (mut low, mut high) = (0, count - 1);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = match start(middle).midpoint(start(middle + 1)) < item {
                true => (middle + 1, high),
                false => (low, middle),
            };
        }
        low
    }

    fn is_by_column(&self) -> bool {
        self.n == 1 || self.x.column != self.dense.dtype.size()
    }

    /// The kernel for the strip that starts at `column`, and its width.
    fn strip(&self, column: usize) -> (Kernel, usize) {
        match self.is_by_column() {
            false => self.kernels.strip(self.n - column),
            true if self.x.row == self.dense.dtype.size() => (self.kernels.packed_column, 1),
            true => (self.kernels.strided_column, 1),
        }
    }

    /// Whether the sums are the result, and a kernel can store them there.
    fn is_bare(&self) -> bool {
        let Terms { alpha, activation, c, bias, residual, out, .. } = self.terms;
        let size = self.dense.dtype.size();
        (alpha, activation, size) == (1.0, Activation::None, self.dense.sum_size())
            && c.or(bias).or(residual).is_none()
            && size == if self.is_by_column() { out.grid.row } else { out.grid.column }
    }

    /// Whether each row of the output lies at about the same place in its page as that row of x. A
    /// load that follows a store to the same place waits for it, which would leave the rows of a
    /// banded matrix no overlap. AMD's processors lose less by that than by a copy.
    fn shadows_x(&self) -> bool {
        let (x, out) = (self.x, self.terms.out.grid);
        let ahead = out.start.addr().wrapping_sub(x.start.addr());
        !simd::is_amd()
            && x.row == out.row
            && x.row <= SHADOW_BYTES
            && ahead.wrapping_add(SHADOW_BYTES) % PAGE_BYTES <= 2 * SHADOW_BYTES
    }

    unsafe fn multiply_block(&self, task: &Task, block: Range<usize>, plan: Option<&Block>) {
        let entries =
            |rows: Range<usize>| (self.offsets[rows.end] - self.offsets[rows.start]) as usize;
        let is_giant = |row: &usize| entries(*row..row + 1) >= 2 * PIECE_ENTRIES;
        let mut start = block.start;
        // SAFETY: the caller's promises carry over.
        unsafe {
            if entries(block.clone()) >= 2 * PIECE_ENTRIES {
                for row in block.clone().filter(is_giant) {
                    self.multiply_rows(task, start..row, None);
                    self.multiply_giant(row);
                    start = row + 1;
                }
            }
            // With a plan, a giant row is a block of its own.
            self.multiply_rows(task, start..block.end, plan);
        }
    }

    /// The rows lie in one block. Unless there are none, they are all of a planned one.
    unsafe fn multiply_rows(&self, task: &Task, rows: Range<usize>, plan: Option<&Block>) {
        let &Task { streams, at_once, lines, is_bare, shadows_x } = task;
        let is_banded = || plan.is_some_and(|plan| plan.runs().next().is_some());
        // The sums wait there for the epilogue, unless they go straight to the output.
        let lines = (!is_bare || shadows_x && is_banded()).then_some(lines);
        // Every strip of a few rows comes before the next rows, while their entries and the lines of
        // x that they share are in the cache.
        let block = plan.filter(|_| rows.len() <= at_once).map(std::ptr::from_ref);
        for rows in blocks(rows, at_once) {
            if streams && lines.is_some() {
                self.prefetch_terms(&rows);
            }
            let offsets = &self.offsets[rows.start..=rows.end];
            let mut column = 0;
            while column < self.n {
                let (kernel, width) = self.strip(column);
                let sums = match lines {
                    None => self.terms.out.grid.from(rows.start, column),
                    Some(lines) => Grid { row: width * lines.column, ..lines },
                };
                // SAFETY: the caller's promises carry over, and the lines hold the widest strip.
                unsafe {
                    kernel(&Rows { block, streams, ..self.rows(offsets, column, width, sums) });
                    if lines.is_some() {
                        self.finish(sums, [rows.start, column], [rows.len(), width]);
                    }
                }
                column += width;
            }
        }
    }

    /// Asks for the narrow terms of `rows`. The epilogue would meet all their misses at once.
    fn prefetch_terms(&self, rows: &Range<usize>) {
        let Terms { c, residual, out, .. } = self.terms;
        let grids = [c, residual, Some(out)].into_iter().flatten().map(|term| term.grid);
        for grid in grids.filter(|grid| grid.row <= LINE) {
            let lines = (0..rows.len() * grid.row).step_by(LINE);
            lines.for_each(|bytes| simd::prefetch(grid.at(rows.start, 0).wrapping_add(bytes)));
        }
    }

    #[inline(never)]
    unsafe fn multiply_giant(&self, row: usize) {
        let (start, length) = (self.offsets[row], self.offsets[row + 1] - self.offsets[row]);
        let pieces = (length as usize / PIECE_ENTRIES).min(MOST_PIECES);
        let mut lines = Lines::<SUM_LINES>::new();
        let sums = lines.grid(STRIP_LINES, self.dense.sum_size());
        let mut column = 0;
        while column < self.n {
            let (kernel, width) = self.strip(column);
            Team::new(self.cycles(length as usize, width)).run(pieces, &|_, piece| {
                let ends =
                    [piece, piece + 1].map(|piece| start + length * piece as u64 / pieces as u64);
                // SAFETY: a piece is a part of a valid row, and has its own lines.
                unsafe { kernel(&self.rows(&ends, column, width, sums.from(piece, 0))) };
            });
            // SAFETY: the kernel has filled the lines with sums of this size.
            unsafe {
                match sums.column {
                    4 => add_to_first_row::<f32>(sums, [pieces, width]),
                    _ => add_to_first_row::<f64>(sums, [pieces, width]),
                }
                self.finish(sums, [row, column], [1, width]);
            }
            column += width;
        }
    }

    fn rows(&self, offsets: &[u64], column: usize, width: usize, sums: Grid) -> Rows {
        Rows {
            offsets: offsets.as_ptr(),
            count: offsets.len() - 1,
            block: None,
            streams: false,
            columns: self.columns.as_ptr(),
            end: self.columns.as_ptr_range().end,
            values: self.values.as_ptr(),
            x: self.x.from(0, column),
            width,
            sums,
        }
    }

    /// Runs the epilogue on the sums for a part of the output.
    unsafe fn finish(&self, sums: Grid, [row, column]: [usize; 2], mut shape: [usize; 2]) {
        let size = self.dense.dtype.size();
        let Terms { c, bias, residual, out, .. } = self.terms;
        // The epilogue's vectors lie along rows, so a single column goes as a row, and rows with
        // nothing between them as one.
        let is_column = shape[1] == 1;
        let mut all = [c, bias, residual, Some(out)].into_iter().flatten();
        if is_column || all.all(|term| (term.grid.row, term.grid.column) == (shape[1] * size, size))
        {
            shape = [1, shape[0] * shape[1]];
        }
        let part = |term: Term| {
            let grid = term.grid.from(row, column);
            Term { grid: if is_column { grid.t() } else { grid }, ..term }
        };
        let (c, bias, residual) = (c.map(part), bias.map(part), residual.map(part));
        let terms = Terms { c, bias, residual, out: part(out), ..self.terms };
        // SAFETY: the caller vouches for the sums and the part.
        unsafe { (self.dense.finish)(&Sums { sums, gating: None, shape, ahead: None, terms }) };
    }
}

/// The grid must hold `[rows, columns]` values of `S`.
unsafe fn add_to_first_row<S: Scalar>(grid: Grid, [rows, columns]: [usize; 2]) {
    for column in 0..columns {
        let at = |row| grid.at(row, column).cast::<S>();
        // SAFETY: as the caller promises.
        unsafe { at(0).write((1..rows).fold(at(0).read(), |sum, row| sum + at(row).read())) };
    }
}
