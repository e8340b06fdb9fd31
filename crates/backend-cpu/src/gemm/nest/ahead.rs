//! What a task's kernels prefetch, so that memory works while they multiply.

use std::ops::Range;

use super::Task;
use crate::gemm::kernel_set::Method;
use crate::gemm::kernels::{Ahead, Tile};
use crate::gemm::plan::{Feed, NARROW_CELLS};
use crate::gemm::problem::Source;
use crate::simd::{Grid, LINE, prefetch};

/// How far a kernel that reads each weight once prefetches ahead of itself, over all its streams.
const BYTES_IN_FLIGHT: usize = 8 << 10;
/// How much of a row is read before the processor starts to prefetch the rest by itself.
const ROW_START_BYTES: usize = 512;

impl Task<'_> {
    /// What the tile from `row` prefetches.
    #[inline]
    pub(super) fn ahead(
        &self,
        [rows, lanes]: [Source; 2],
        tile: &Tile,
        row: usize,
        depth: &Range<usize>,
    ) -> Ahead {
        let plan = self.plan;
        if plan.method == Method::Gather24 {
            return Ahead::by(plan.strip * tile.rows.row);
        }
        if let (true, Source::Plain(lanes)) = (plan.far.batches, lanes)
            && lanes.stride > 0
        {
            return Ahead::by(lanes.stride);
        }
        if plan.call_rows > plan.strip {
            return Ahead::NOTHING;
        }
        if let (true, Source::Plain(rows)) = (plan.far.rows, rows) {
            let next = rows.batch(self.batch).from(row + plan.strip, depth.start);
            let bytes = depth.len() * next.column;
            if plan.method == Method::Outer
                && self.cells <= NARROW_CELLS
                && next.row <= bytes + LINE
            {
                // The next strip is one run, of which each cell fetches a part.
                let step = plan.strip * next.column / self.cells;
                return Ahead {
                    distance: next.start.addr().wrapping_sub(tile.panels.start.addr()),
                    pace: Ahead::FULL_PACE * step / tile.panels.row.max(1),
                    spread: (step * depth.len()).wrapping_sub(tile.panels.column),
                };
            }
            for row in 0..plan.strip {
                for byte in (0..bytes.min(ROW_START_BYTES)).step_by(LINE) {
                    prefetch(next.at(row, 0).wrapping_add(byte));
                }
            }
        }
        self.ahead_of_panels(lanes, tile.panels, [row - self.rows.start, depth.end])
    }

    /// A few strips each fetch a share of the next block of panels, so that memory stays busy while
    /// they reuse this one.
    fn ahead_of_panels(
        &self,
        weights: Source,
        panels: Grid,
        [row, next_depth]: [usize; 2],
    ) -> Ahead {
        let plan = self.plan;
        match plan.feed {
            Feed::Swept if row == 0 && plan.far.sweep => {
                return Ahead::by(plan.depth.wrapping_mul(panels.row));
            }
            Feed::Streamed if self.rows.len() <= plan.strip => {
                let widest = plan.family.iter().find(|kernel| kernel.rows >= self.rows.len());
                let streams = widest.map_or(1, |kernel| kernel.cells);
                // The processor follows four long streams better alone, unless multiplies slow them.
                if plan.method == Method::Dot || (streams >= 4 && self.rows.len() <= 4) {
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
        Ahead { distance: block + block * row / all, pace, spread: 0 }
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
            spread: next.row.wrapping_sub(panels.column),
        })
    }
}
