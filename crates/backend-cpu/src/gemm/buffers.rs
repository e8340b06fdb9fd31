//! A worker's scratch memory.

use super::kernel_set::Method;
use super::plan::{Feed, Plan};
use super::problem::{Problem, Source};
use crate::simd::{Grid, LINE, odd_lines};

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
    /// The size of them all.
    pub bytes: usize,
}

impl Buffers {
    /// Lays the buffers out from `start` on.
    #[inline(always)]
    pub fn new(problem: &Problem, plan: &Plan, start: *mut u8) -> Self {
        let mut bytes = 0;
        let mut take = |count: usize, row: usize, column: usize| {
            let grid = Grid { start: start.wrapping_add(bytes), row, column };
            bytes += count * row;
            grid
        };
        let (set, cells) = (plan.set, plan.split.cells);
        let (width, swapped) = (set.cell_width(), plan.method == Method::Gather24);

        let panels = if swapped {
            take(plan.depth.next_multiple_of(4), cells.next_power_of_two() * LINE, LINE)
        } else {
            let ragged = matches!(problem.weights, Source::Plain(_))
                && plan.method == Method::Outer
                && plan.lanes & (width - 1) != 0;
            let steps = if set.copy_pairs.is_some() { plan.depth.div_ceil(2) } else { plan.depth };
            let count = if plan.feed == Feed::Copied || ragged { cells } else { 0 };
            take(count, odd_lines(steps * LINE), LINE).t()
        };
        let row_bytes = odd_lines((plan.depth + width) * plan.row_size);
        let rows =
            take(usize::from(plan.copies_rows) * plan.band, row_bytes, width * plan.row_size);

        // A kernel writes its whole height, even where the rows end sooner.
        let (task_rows, gated) = (plan.split.rows + plan.strip, problem.products() - 1);
        let kept_rows = if plan.depth < problem.k { task_rows } else { plan.band };
        let sums = take(kept_rows, odd_lines(cells * LINE), set.sum_size());
        let gating = take(gated * task_rows, sums.row, sums.column);

        let (tokens, row_bytes) =
            (usize::from(swapped) * cells * width, odd_lines(plan.band * set.sum_size()));
        let turned = [take(tokens, row_bytes, LINE), take(gated * tokens, row_bytes, LINE)];
        Self { panels, rows, sums, gating, turned, bytes }
    }
}
