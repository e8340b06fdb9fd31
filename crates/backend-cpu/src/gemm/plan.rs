//! How a product is cut into blocks and tasks, and which operands are copied on the way.
//!
//! The loop nest knows two sides. *Lanes* fill the vectors, and *rows* are broadcast. The lanes are
//! the output's columns and the rows are tokens, except under [`Method::Gather24`], which swaps them.

use std::fmt;

use sparsefuse_core::{Activation, Result};

use super::choice::{PACK, choose};
use super::kernel_set::{Family, KernelSet, Method};
use super::kernels::GATHER_DEPTH;
use super::problem::{Problem, Source};
use super::tasks;
use crate::simd::{Grid, LINE};

/// What the first-level cache holds with ease.
const NEAR_BYTES: usize = 32 << 10;
/// Up to this many strips of rows, a product is paced by the stream of weights from memory.
pub const FEW_STRIPS: usize = 12;
/// Rows that are transposed together: whole vectors, and whole strips of any kernel.
const TRANSPOSED_BAND: usize = 48;
const MAX_ROWS: usize = 1056;

pub struct Plan {
    pub set: &'static KernelSet,
    pub method: Method,
    pub family: Family,
    /// The extents of the two sides.
    pub rows: usize,
    pub lanes: usize,
    /// A task's share of them.
    pub task_rows: usize,
    pub task_cells: usize,
    /// How much of K is multiplied at a time.
    pub depth: usize,
    /// Rows in a tile.
    pub strip: usize,
    /// Rows that are copied, and finished, together.
    pub band: usize,
    /// Bytes in a value of the rows, as the kernel reads it.
    pub row_size: usize,
    pub copies_rows: bool,
    pub copies_panels: bool,
    /// The tasks in a batch, along rows and along lanes.
    pub splits: [usize; 2],
    pub workers: usize,
}

/// `dividend.div_ceil(divisor)`, without the slow division that a small product would notice.
#[inline]
fn parts(dividend: usize, divisor: usize) -> usize {
    if dividend <= divisor { 1 } else { dividend.div_ceil(divisor) }
}

/// The size of each of the fewest equal blocks, of at most about `limit`, that cover `extent`.
#[inline]
fn even_block(extent: usize, limit: usize, unit: usize) -> usize {
    if extent <= limit {
        extent
    } else {
        extent.div_ceil(extent.div_ceil(limit)).next_multiple_of(unit)
    }
}

impl Plan {
    pub fn new(problem: &Problem) -> Result<Self> {
        let (set, method) = choose(problem)?;
        let &Problem { m, n, k, .. } = problem;
        let (size, width) = (problem.dtype.size(), set.cell_width());
        let (sum_size, pairs) = (size.max(4), set.copy_pairs.is_some());
        let [rows, lanes] = if method == Method::Gather24 { [n, m] } else { [m, n] };
        let cells = (lanes + width - 1) >> width.ilog2();

        let tallest = |family: Family| family[family.len() - 1].rows;
        let few = rows <= FEW_STRIPS * tallest(set.outer);
        let copies_panels = match (method, problem.weights) {
            (Method::Gather24, _) => true,
            (Method::Outer, Source::Packed(_)) => size < sum_size && !pairs && !few,
            (Method::Outer, Source::Plain(weights)) => {
                let whole_cells = weights.first.row == size && lanes == cells * width;
                let near = weights.first.column.saturating_mul(k) <= NEAR_BYTES && size == sum_size;
                pairs || !(whole_cells && (near || rows <= tallest(set.outer)))
            }
            _ => false,
        };
        let family = match method {
            Method::Outer if copies_panels || pairs => set.outer,
            Method::Outer => set.outer_on_elements,
            Method::Dot => set.dot,
            Method::Permute24 => set.permute24,
            Method::Gather24 => set.gather24,
        };
        let strip = tallest(family);

        let row_size = if pairs || method == Method::Dot { size } else { sum_size };
        let read_together = if method == Method::Permute24 { 4 } else { 1 + usize::from(pairs) };
        let contiguous = problem.a.first.column == size;
        let in_place = contiguous && row_size == size && k & (read_together - 1) == 0;
        let band = match method {
            Method::Gather24 => 4 * strip,
            _ if contiguous => strip,
            _ => TRANSPOSED_BAND,
        };

        // The bytes of a row that are read at a time, and the cells that go with them.
        let (row_bytes, max_cells) = match (method, problem.weights) {
            (Method::Gather24, _) => (GATHER_DEPTH * sum_size, family[0].cells),
            (Method::Dot, _) if rows <= strip => (NEAR_BYTES, 4),
            (Method::Dot, _) => (4096, 2),
            // Rows of `[K, N]` weights stream well only if few are read at a time, and far.
            (_, Source::Plain(weights))
                if !copies_panels && weights.first.column.saturating_mul(k) > NEAR_BYTES =>
            {
                (0, 128)
            }
            (_, Source::Packed(_)) if rows <= strip => (NEAR_BYTES / 2, 16),
            (_, Source::Packed(_)) if few => (1024, 8),
            _ => {
                let row_bytes = set.cache_bytes / 256;
                (
                    row_bytes,
                    (set.cache_bytes / LINE * row_size
                        / k.saturating_mul(row_size).clamp(256, row_bytes))
                    .min(16 * sum_size / 4),
                )
            }
        };
        let depth = if row_bytes == 0 {
            16
        } else {
            even_block(k, row_bytes >> row_size.ilog2(), 64).max(1)
        };

        let mut plan = Self {
            set,
            method,
            family,
            rows,
            lanes,
            task_rows: rows,
            task_cells: cells,
            depth,
            strip,
            band,
            row_size,
            copies_rows: !in_place && method != Method::Gather24,
            copies_panels,
            splits: [1, 1],
            workers: tasks::workers_for(cycles(set, problem)),
        };
        if plan.workers > 1 || rows > MAX_ROWS || cells > max_cells {
            plan.split(problem.batches, max_cells);
        }
        Ok(plan)
    }

    /// Picks the tasks that let the last worker finish first. Smaller tasks balance better, and
    /// larger ones fetch each operand fewer times.
    fn split(&mut self, batches: usize, max_cells: usize) {
        let (cells, width) = (self.task_cells, self.set.cell_width());
        let unit =
            if self.method == Method::Gather24 { 1 } else { self.family[0].cells.min(max_cells) };
        let (units, bands) = (parts(cells, unit), parts(self.rows, self.band));
        let fewest = [parts(self.rows, MAX_ROWS), parts(units, max_cells / unit)];
        let mut least = f32::INFINITY;
        for row_splits in (fewest[0]..=bands.max(fewest[0])).take(2 * self.workers) {
            let across = batches * row_splits;
            for spare_rounds in [0, 1, 3] {
                let rounds = parts(across * fewest[1], self.workers) + spare_rounds;
                let task_rows = parts(bands, row_splits) * self.band;
                let task_cells = parts(units, rounds * self.workers / across) * unit;
                let splits = [parts(self.rows, task_rows), parts(cells, task_cells)];
                let rounds = parts(batches * splits[0] * splits[1], self.workers);
                let (rows, lanes) =
                    (task_rows.min(self.rows) as f32, (task_cells.min(cells) * width) as f32);
                // Gathering pays for a broadcast however narrow the tile.
                let row_cost =
                    if self.method == Method::Gather24 { 0.6 * self.set.lanes as f32 } else { 4.0 };
                let straggler = if self.workers > 1 { 0.25 } else { 0.0 };
                let cost =
                    (rounds as f32 + straggler) * (rows * lanes + PACK * lanes + row_cost * rows);
                if cost < least {
                    least = cost;
                    (self.task_rows, self.task_cells, self.splits) =
                        (task_rows.min(self.rows), task_cells.min(cells), splits);
                }
            }
        }
        self.workers = self.workers.min(batches * self.splits[0] * self.splits[1]);
    }

    /// A worker's buffers from `start` on, and their total size.
    #[inline]
    pub fn buffers(&self, start: *mut u8, problem: &Problem) -> (Buffers, usize) {
        let mut used = 0;
        let mut take = |bytes: usize, row: usize, column: usize| {
            let grid = Grid { start: start.wrapping_add(used), row, column };
            used += bytes;
            grid
        };
        // An odd number of lines, so that neighbouring runs fall into different sets of the cache.
        let run = |bytes: usize| (bytes.div_ceil(LINE) | 1) * LINE;
        let (width, swapped) = (self.set.cell_width(), self.method == Method::Gather24);
        let sum_size = self.set.dtype.size().max(4);

        let steps = if self.set.copy_pairs.is_some() { self.depth.div_ceil(2) } else { self.depth };
        let panels = match (self.copies_panels, swapped) {
            (true, true) => take(
                steps.next_multiple_of(4) * self.task_cells.next_power_of_two() * LINE,
                0,
                LINE,
            ),
            (true, false) => take(self.task_cells * run(steps * LINE), LINE, run(steps * LINE)),
            _ => take(0, 0, 0),
        };
        let row = run((self.depth + width) * self.row_size);
        let rows =
            take(usize::from(self.copies_rows) * self.band * row, row, width * self.row_size);
        let (task_rows, gated) =
            (self.task_rows + self.strip, usize::from(problem.gating.is_some()));
        let kept_rows = if self.depth < problem.k { task_rows } else { self.band };
        let row = run(self.task_cells * LINE);
        let [sums, gating] =
            [kept_rows, gated * task_rows].map(|rows| take(rows * row, row, sum_size));
        let row = run(self.band * sum_size);
        let turned_bytes = usize::from(swapped) * self.task_cells * width * row;
        let turned = [1, gated].map(|count| take(count * turned_bytes, row, LINE));
        (Buffers { panels, rows, sums, gating, turned }, used)
    }
}

/// A worker's scratch memory.
pub struct Buffers {
    /// The cells of a block of panels.
    pub panels: Grid,
    /// The cells of a band of rows.
    pub rows: Grid,
    /// The sums of a task, or of one band if K is a single block.
    pub sums: Grid,
    /// The task's sums of the gated form's factor.
    pub gating: Grid,
    /// The cells of a band of each, transposed.
    pub turned: [Grid; 2],
}

/// Roughly how long the product takes on one core.
fn cycles(set: &KernelSet, problem: &Problem) -> usize {
    let epilogue =
        if matches!(problem.activation, Activation::None | Activation::Relu) { 4 } else { 20 };
    let per_column = (problem.m + 4).saturating_mul(problem.k.saturating_add(epilogue));
    let vectors = (problem.n + set.lanes - 1) >> set.lanes.ilog2();
    per_column
        .saturating_mul(vectors * problem.products())
        .saturating_add(200)
        .saturating_mul(problem.batches)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lanes = self.lanes.min(self.task_cells * self.set.cell_width());
        let [m, n] = if self.method == Method::Gather24 {
            [lanes, self.task_rows]
        } else {
            [self.task_rows, lanes]
        };
        let name = self.set.name(self.method).unwrap_or_default();
        write!(f, "{name} block={m}x{n}x{} threads={}", self.depth, self.workers)
    }
}
