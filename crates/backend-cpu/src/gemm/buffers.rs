//! A worker's scratch memory.

use super::kernel_set::Method;
use super::plan::{Drain, Feed, Plan};
use super::problem::Problem;
use crate::simd::{Grid, LINE, odd_lines};

/// How many lanes of a band are transposed at a time.
pub const TURNED_LANES: usize = 64;

pub struct Buffers {
    /// The cells of a block of panels.
    pub panels: Grid,
    /// The cells of a band of rows.
    pub rows: Grid,
    /// The sums of a task, or of one band if K is a single block.
    pub sums: Grid,
    /// The task's sums of the gated form's factor.
    pub gating: Grid,
    /// The cells of part of a band of each, transposed.
    pub turned: [Grid; 2],
    /// The bias, once for each row of a band whose rows are joined.
    pub bias: Grid,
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
            bytes += (count * row).next_multiple_of(LINE);
            grid
        };
        let (set, cells) = (plan.set, plan.split.cells.longest());
        let task_rows = plan.split.rows.longest();
        let (width, band) = (set.cell_width(), plan.band.min(task_rows));

        let panels = if plan.method == Method::Gather24 {
            take(plan.depth.next_multiple_of(4), cells.next_power_of_two() * LINE, LINE)
        } else {
            let steps = if set.copy_pairs.is_some() { plan.depth.div_ceil(2) } else { plan.depth };
            take(usize::from(plan.feed == Feed::Copied) * cells, odd_lines(steps * LINE), LINE).t()
        };
        let row_bytes = odd_lines(set.cells(plan.depth) * width * plan.row_size);
        let rows = take(usize::from(plan.copies_rows) * band, row_bytes, width * plan.row_size);

        let kept_rows = match plan.drain {
            Drain::Direct => 0,
            _ if plan.depth < problem.k && plan.split.segments.parts == 1 => task_rows,
            _ => band,
        };
        let gated = problem.products() - 1;
        let pitch =
            if plan.joins_sums { plan.lanes * set.sum_size() } else { odd_lines(cells * LINE) };
        let sums = take(kept_rows, pitch, set.sum_size());
        let gating = take(gated * task_rows, sums.row, sums.column);

        let lanes = usize::from(plan.drain == Drain::Turned) * TURNED_LANES.min(cells * width);
        let row_bytes = odd_lines(band * set.sum_size());
        let turned = [take(lanes, row_bytes, LINE), take(gated * lanes, row_bytes, LINE)];
        let (repeats, size) = (plan.joins_sums && problem.bias.is_some(), set.dtype.size());
        let bias = take(usize::from(repeats) * band, plan.lanes.wrapping_mul(size), size);
        Self { panels, rows, sums, gating, turned, bias, bytes }
    }
}
