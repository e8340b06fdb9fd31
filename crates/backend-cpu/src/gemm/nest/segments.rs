//! Products whose K is shared among tasks. Each segment leaves its sums in shared memory. In a second
//! round the same tasks each add up a part of their block, in the order of the segments, and finish it.

use sparsefuse_core::DType;

use super::Task;
use crate::gemm::kernels::{Ahead, Tile};
use crate::gemm::plan::{Drain, Plan};
use crate::gemm::problem::Problem;
use crate::gemm::split::MAX_SEGMENTS;
use crate::gemm::tasks::even_part;
use crate::gemm::{KernelSet, blocks};
use crate::simd::{Grid, LINE, odd_lines};

/// The sums of each batch, product and segment, as rows of lanes.
#[derive(Clone, Copy)]
pub struct Partials {
    first: Grid,
    /// Bytes from one segment's sums to the next's.
    stride: usize,
    pub bytes: usize,
}

impl Partials {
    #[inline]
    pub fn new(problem: &Problem, plan: &Plan, start: *mut u8) -> Self {
        let (segments, size) = (plan.split.segments.parts, plan.set.sum_size());
        let row = if segments > 1 { (plan.lanes * size).next_multiple_of(LINE) } else { 0 };
        let stride = odd_lines(plan.rows * row);
        let bytes = stride * segments * problem.products() * problem.batches;
        Self { first: Grid { start, row, column: size }, stride, bytes }
    }
}

impl Task<'_> {
    /// The task's block of the sums of one product over one segment.
    fn partial(&self, partials: Partials, product: usize, segment: usize) -> Grid {
        let product = self.batch * self.problem.products() + product;
        let offset = (product * self.plan.split.segments.parts + segment) * partials.stride;
        let first = partials.first.from(self.rows.start, self.lanes.start);
        Grid { start: first.start.wrapping_add(offset), ..first }
    }

    /// The first round. The task has its segment's block of `partials` to itself.
    pub(super) unsafe fn multiply_segment(&self, partials: Partials) {
        let all = std::iter::once(self.problem.weights).chain(self.problem.gating);
        for (product, weights) in all.enumerate() {
            // SAFETY: the task's promises carry over.
            unsafe { self.multiply(weights, self.partial(partials, product, self.segment), false) };
        }
    }

    /// The second round. Every task of the first must have ended.
    pub(super) unsafe fn add_segments(mut self, partials: Partials) {
        self.narrow();
        let direct = self.plan.drain == Drain::Direct;
        for band in blocks(self.rows.clone(), self.plan.band).take_while(|_| self.cells > 0) {
            let first = band.start - self.rows.start;
            let sums = if direct { self.out().from(first, 0) } else { self.buffers.sums };
            let totals = [sums, self.buffers.gating.from(first, 0)];
            // SAFETY: the task's promises carry over, and the plan sized the buffers for a band.
            unsafe {
                for (product, totals) in
                    totals.into_iter().enumerate().take(self.problem.products())
                {
                    let terms = self.partial(partials, product, 0).from(first, 0);
                    for row in 0..band.len() {
                        let terms =
                            Grid { start: terms.at(row, 0), row: partials.stride, column: LINE };
                        self.add_up(terms, totals.from(row, 0));
                    }
                }
                if !direct {
                    self.finish(sums, &band);
                }
            }
        }
    }

    /// Keeps this segment's part of the block.
    fn narrow(&mut self) {
        let part = |count| even_part(count, self.plan.split.segments.parts, self.segment);
        if self.rows.len() >= self.cells {
            let (rows, start) = (part(self.rows.len()), self.rows.start);
            self.rows = start + rows.start..start + rows.end;
        } else {
            let (cells, width, start) =
                (part(self.cells), self.plan.set.cell_width(), self.lanes.start);
            self.lanes = start + cells.start * width..self.lanes.end.min(start + cells.end * width);
            self.cells = cells.len();
        }
    }

    /// Sums a row of the task's lanes from each segment, as the product with a row of ones.
    unsafe fn add_up(&self, terms: Grid, total: Grid) {
        static ONES: ([f32; MAX_SEGMENTS], [f64; MAX_SEGMENTS]) = ([1.0; _], [1.0; _]);
        let (dtype, ones) = match self.problem.dtype {
            DType::F64 => (DType::F64, ONES.1.as_ptr().cast::<u8>()),
            _ => (DType::F32, ONES.0.as_ptr().cast()),
        };
        let (set, segments) = (KernelSet::best(dtype), self.plan.split.segments.parts);
        let mut tile = Tile {
            rows: Grid { start: ones.cast_mut(), row: 0, column: dtype.size() },
            row_count: 1,
            panels: terms,
            lane_count: self.lanes.len(),
            depth: segments,
            ragged: segments,
            sums: total,
            started: false,
            far: None,
            ahead: Ahead::NOTHING,
        };
        // SAFETY: the caller vouches for the terms and the total, and there is a one for each segment.
        unsafe { set.cover(set.outer, &mut tile) };
    }
}
