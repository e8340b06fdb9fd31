//! A product with its element type erased, cut into tasks of equal work.
//!
//! A task is a run of rows with a fixed number of entries and row ends. It goes block by block, and
//! across each block strip by strip. A giant row is cut into pieces that idle threads can share.

use std::ops::Range;

use sparsefuse_core::ops::{Addend, Operand, Spmm};
use sparsefuse_core::{Activation, Element};

use super::kernels::{Kernel, Kernels, Rows};
use super::offsets_of;
use super::order::{BLOCK_ROWS, LIGHT_BLOCK, RowOrder};
use crate::Cpu;
use crate::gemm::tasks::Team;
use crate::gemm::{KernelSet, Sums, Term, Terms, blocks};
use crate::simd::{Grid, LINE, Lines, Scalar};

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
const TASK_CYCLES: usize = 40_000;
/// A thread's share of a matrix stays in its own cache up to this size.
const CACHED_BYTES: usize = 1 << 20;

/// An [`Spmm`]. Its grids are valid while the call that it was made from is borrowed.
pub struct Product<'a> {
    offsets: &'a [u64],
    columns: &'a [u32],
    values: &'a [u8],
    order: Option<&'a RowOrder>,
    n: usize,
    x: Grid,
    terms: Terms,
    kernels: &'static Kernels,
    dense: &'static KernelSet,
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
            kernels: Kernels::choose(T::DTYPE, call.n),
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
            let [mut row, end] =
                [task, task + 1].map(|task| self.row_at(task * items.div_ceil(tasks)));
            while row < end {
                let block = row..end.min((row + 1).next_multiple_of(BLOCK_ROWS));
                row = block.end;
                // SAFETY: the caller's promises carry over, and tasks have separate rows.
                unsafe { self.multiply_block(block, streams) };
            }
        });
    }

    fn cycles(&self, items: usize, columns: usize) -> usize {
        let steps =
            if self.is_by_column() { columns } else { columns.div_ceil(self.kernels.lanes) };
        items.saturating_mul(1 + steps)
    }

    /// The row at which a task starts if it should start at `item`.
    fn row_at(&self, item: usize) -> usize {
        let rows = self.offsets.len() - 1;
        let (mut row, mut end) = (0, rows);
        while row < end {
            let middle = row.midpoint(end);
            (row, end) = match middle + (self.offsets[middle + 1] as usize) < item {
                true => (middle + 1, end),
                false => (row, middle),
            };
        }
        let first = row - row % BLOCK_ROWS;
        let block_end = self.offsets.get(first + BLOCK_ROWS);
        if block_end.is_some_and(|end| end - self.offsets[first] <= LIGHT_BLOCK) {
            first
        } else {
            row
        }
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
            && (self.is_by_column() || out.grid.column == size)
    }

    unsafe fn multiply_block(&self, block: Range<usize>, streams: bool) {
        let entries =
            |rows: Range<usize>| (self.offsets[rows.end] - self.offsets[rows.start]) as usize;
        let is_giant = |row: &usize| entries(*row..row + 1) >= 2 * PIECE_ENTRIES;
        let mut start = block.start;
        // SAFETY: the caller's promises carry over.
        unsafe {
            if entries(block.clone()) >= 2 * PIECE_ENTRIES {
                for row in block.clone().filter(is_giant) {
                    self.multiply_rows(start..row, streams);
                    self.multiply_giant(row);
                    start = row + 1;
                }
            }
            self.multiply_rows(start..block.end, streams);
        }
    }

    /// The rows lie in one block.
    unsafe fn multiply_rows(&self, rows: Range<usize>, streams: bool) {
        let (mut lines, sum_size) = (Lines::<SUM_LINES>::new(), self.dense.sum_size());
        let is_bare = self.is_bare();
        // Every strip of a few rows comes before the next rows, while their entries and the lines of
        // x that they share are in the cache.
        let widest = self.strip(0).1 * sum_size;
        for rows in blocks(rows, (SUM_LINES * LINE / widest).min(BLOCK_ROWS)) {
            let order = self.order.filter(|_| rows.len() == BLOCK_ROWS);
            let order = order.and_then(|order| order.of_block(rows.start)).map(std::ptr::from_ref);
            let offsets = &self.offsets[rows.start..=rows.end];
            let mut column = 0;
            while column < self.n {
                let (kernel, width) = self.strip(column);
                let sums = match is_bare {
                    true => self.terms.out.grid.from(rows.start, column),
                    false => Grid { row: width * sum_size, ..lines.grid(0, sum_size) },
                };
                // SAFETY: the caller's promises carry over, and the lines hold the widest strip.
                unsafe {
                    kernel(&Rows { order, streams, ..self.rows(offsets, column, width, sums) });
                    if !is_bare {
                        self.finish(sums, [rows.start, column], [rows.len(), width]);
                    }
                }
                column += width;
            }
        }
    }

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
            order: None,
            streams: false,
            columns: self.columns.as_ptr(),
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

#[cfg(test)]
mod tests {
    use sparsefuse_core::ops::{CsrArrays, Epilogue, Output, Placement};
    use sparsefuse_core::{DType, with_element};

    use super::super::kernels::SUPPORTED;
    use super::*;

    /// The values are small integers, so every order of summation is exact.
    fn check<T: Element>(kernels: &'static Kernels, n: usize, pitch: usize) {
        let (offsets, k) = ([0, 3, 3, 30, 31], 31);
        let columns: Vec<u32> = (0..k as u32).collect();
        let numbers =
            |len: usize| Vec::from_iter((0..len).map(|i| T::from_f64((i * i % 5) as f64 - 2.0)));
        let (values, x, mut out) = (numbers(k), numbers(k * pitch), numbers(4 * n));
        let at = |rows, pitch| Placement::new(0, [1, rows, n], [0, pitch, 1]);
        let (alpha, beta, activation) = (1.0, 0.0, Activation::None);
        let mut call = Spmm::<T, Cpu> {
            a: CsrArrays {
                shape: [4, k],
                nnz: k,
                offsets: &offsets,
                columns: &columns,
                values: &values,
            },
            plan: None,
            n,
            x: Operand { memory: &x, at: at(k, pitch) },
            epilogue: Epilogue { alpha, beta, c: None, bias: None, activation, residual: None },
            out: Output { memory: &mut out, at: at(4, n) },
        };
        // SAFETY: the call is valid, and the processor supports the kernels.
        unsafe { Product { kernels, ..Product::new(&mut call) }.multiply() };
        for (index, actual) in out.iter().enumerate() {
            let entries = offsets[index / n] as usize..offsets[index / n + 1] as usize;
            let product =
                |entry: usize| values[entry].to_f64() * x[entry * pitch + index % n].to_f64();
            let expected: f64 = entries.map(product).sum();
            assert_eq!(actual.to_f64(), expected, "{} lanes, {n} of {}", kernels.lanes, T::DTYPE);
        }
    }

    #[test]
    fn every_instruction_set_multiplies_every_width() {
        for (set, dtype) in SUPPORTED.iter().flat_map(|set| set.iter().zip(DType::ALL)) {
            for (n, padding) in (1..200).flat_map(|n| [(n, 0), (n, 3)]) {
                with_element!(dtype, T => check::<T>(set, n, n + padding));
            }
        }
    }
}
