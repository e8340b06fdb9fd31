//! Which weights a task's kernels prefetch, so that memory works while they multiply.

use super::Task;
use crate::gemm::kernel_set::Method;
use crate::gemm::kernels::{Ahead, DOT_COLUMNS};
use crate::gemm::plan::Feed;
use crate::gemm::problem::Source;
use crate::simd::{Grid, LINE};

/// How far a kernel that reads each weight once prefetches ahead of itself, over all its streams.
const BYTES_IN_FLIGHT: usize = 8 << 10;

impl Task<'_> {
    /// What the strip from `row` prefetches. A few strips each fetch a share of the next block of
    /// weights, so that memory stays busy while they reuse this one.
    pub(super) fn ahead(
        &self,
        weights: Source,
        rows: Grid,
        panels: Grid,
        [row, next_depth]: [usize; 2],
    ) -> Ahead {
        let plan = self.plan;
        if plan.method == Method::Gather24 {
            return Ahead::by(plan.strip * rows.row);
        }
        let row = row - self.rows.start;
        match plan.feed {
            Feed::Swept if row == 0 => {
                return Ahead::by(plan.depth * panels.row);
            }
            Feed::Streamed if self.rows.len() <= plan.strip => {
                let widest = plan.family.iter().find(|kernel| kernel.rows >= self.rows.len());
                let streams = if plan.method == Method::Dot {
                    DOT_COLUMNS
                } else {
                    widest.map_or(1, |kernel| kernel.cells)
                };
                // The processor follows four long streams better alone, unless multiplies slow them.
                if plan.method != Method::Dot && streams >= 4 && self.rows.len() <= 4 {
                    return Ahead::NOTHING;
                }
                return Ahead::by(BYTES_IN_FLIGHT / streams);
            }
            Feed::Copied => {
                return self
                    .ahead_of_packing(weights, panels, [row, next_depth])
                    .unwrap_or(Ahead::NOTHING);
            }
            Feed::Streamed => {}
            _ => return Ahead::NOTHING,
        }
        let steps = match weights {
            Source::Packed(weights) => plan.depth >> weights.step_depth.ilog2(),
            Source::Plain(_) => plan.depth,
        };
        let (block, all) = (steps * panels.row, self.rows.len());
        let pace = (Ahead::FULL_PACE * plan.strip.min(all - row)).div_ceil(all);
        Ahead { distance: block + block * row / all, pace, stride: None }
    }

    /// The last strips fetch the rows of weights that are packed next, one row for each cell.
    fn ahead_of_packing(
        &self,
        weights: Source,
        panels: Grid,
        [row, next_depth]: [usize; 2],
    ) -> Option<Ahead> {
        let (Source::Plain(weights), set) = (weights, self.plan.set) else { return None };
        if next_depth == self.problem.k || weights.first.column != set.dtype.size() {
            return None;
        }
        let strips_left = (self.rows.len() - 1 - row) / self.plan.strip;
        let turn = (set.cell_width() - 1).checked_sub(strips_left)?;
        let next = weights.batch(self.batch).from(self.lanes.start + turn * self.cells, next_depth);
        let step_bytes = if set.converts() { set.dtype.size() } else { set.sum_size() };
        Some(Ahead {
            distance: next.start.addr().wrapping_sub(panels.start.addr()),
            pace: Ahead::FULL_PACE * step_bytes / LINE,
            stride: Some(next.row),
        })
    }
}
