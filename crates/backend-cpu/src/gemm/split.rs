//! How a product's output is shared out as tasks.

use super::choice::PACK;
use super::kernel_set::Method;
use super::plan::{Feed, Plan};

/// Bounds the scratch memory that a task's sums take.
const MAX_ROWS: usize = 1056;

#[derive(Clone, Copy)]
pub struct Split {
    /// A task's share of the two sides.
    pub rows: usize,
    pub cells: usize,
    /// The tasks in a batch, along rows and along lanes.
    pub tasks: [usize; 2],
    pub workers: usize,
}

impl Split {
    /// One task for each batch, on the calling thread.
    pub fn whole(rows: usize, cells: usize) -> Self {
        Self { rows, cells, tasks: [1, 1], workers: 1 }
    }

    /// Cuts up the plan's whole split so that the last worker finishes soonest. Smaller tasks
    /// balance better, and larger ones fetch each operand fewer times.
    pub fn new(plan: &Plan, batches: usize, workers: usize, max_cells: usize) -> Self {
        let whole = plan.split;
        if workers == 1 && whole.rows <= MAX_ROWS && whole.cells <= max_cells {
            return whole;
        }
        // The cells that are dealt out together, and what fetching a row costs, in lanes.
        let (unit, row_cost) = match plan.method {
            Method::Gather24 => (1, 0.6 * plan.set.lanes as f32),
            _ if plan.feed == Feed::Swept => (plan.family[0].cells, 1000.0),
            // Short runs of the output are slow to fetch, which a short K does not hide.
            _ => (
                plan.family[0].cells.min(max_cells),
                if plan.copies_rows { 10.0 } else { 4.0 } + 1000.0 / plan.depth as f32,
            ),
        };
        let (units, bands) = (whole.cells.div_ceil(unit), whole.rows.div_ceil(plan.band));
        let fewest = [bands.div_ceil(MAX_ROWS / plan.band), units.div_ceil(max_cells / unit)];
        // A worker that wakes late, or shares its core, holds up the rest for part of a task.
        let straggle = if workers > 1 { 0.25 } else { 0.0 };

        let (mut best, mut least) = (whole, f32::INFINITY);
        for down in (fewest[0]..=bands).take(2 * workers) {
            let rows = (bands.div_ceil(down) * plan.band).min(whole.rows);
            let fewest_rounds = (batches * down * fewest[1]).div_ceil(workers);
            for rounds in
                [fewest_rounds, fewest_rounds + 1, 2 * fewest_rounds + 2, 4 * fewest_rounds + 4]
            {
                let across = rounds * workers / (batches * down);
                let cells = (units.div_ceil(across) * unit).min(whole.cells);
                let tasks = [whole.rows.div_ceil(rows), whole.cells.div_ceil(cells)];
                let count = batches * tasks[0] * tasks[1];
                let (height, width) = (rows as f32, (cells * plan.set.cell_width()) as f32);
                let each = height * width + PACK * width + row_cost * height;
                let cost = (count.div_ceil(workers) as f32 + straggle) * each;
                if cost < least {
                    (best, least) =
                        (Self { rows, cells, tasks, workers: workers.min(count) }, cost);
                }
            }
        }
        best
    }
}
