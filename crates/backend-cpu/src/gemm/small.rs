//! Products so small that planning them would take longer than the arithmetic. Each is one panel
//! and one band on the stack, through the same routines as the loop nest.

use super::epilogue::Sums;
use super::kernels::{Ahead, Tile};
use super::problem::{Problem, Source, Stack};
use super::{Block, KernelSet, blocks, tasks};
use crate::simd::{LINE, Lines};

/// The most rows, and the longest K.
const LIMIT: usize = 16;
/// Room for the rows that a kernel writes past the last one.
const SUM_ROWS: usize = LIMIT + 8;
/// A rough price for one product.
const CYCLES: usize = 500;

pub struct Small<'a> {
    pub set: &'static KernelSet,
    problem: &'a Problem<'a>,
    weights: Stack,
}

impl<'a> Small<'a> {
    #[inline]
    pub fn new(problem: &'a Problem) -> Option<Self> {
        let (Source::Plain(weights), None, None) =
            (problem.weights, problem.gating, problem.kernel)
        else {
            return None;
        };
        let set = KernelSet::supported(problem.dtype).find(|set| set.copy_pairs.is_none())?;
        let fits = problem.m <= LIMIT && problem.k <= LIMIT && problem.n <= set.cell_width();
        fits.then_some(Self { set, problem, weights })
    }

    /// The problem's grids must be valid, and nothing else may use its output.
    #[inline]
    pub unsafe fn multiply(&self) {
        let batches = self.problem.batches;
        let workers = tasks::workers_for(batches.saturating_mul(CYCLES));
        // SAFETY: the caller's promises carry over, and batches have separate outputs.
        tasks::run(workers, batches, &|_, batch| unsafe { self.multiply_batch(batch) });
    }

    unsafe fn multiply_batch(&self, batch: usize) {
        let (set, &Problem { m, n, k, .. }) = (self.set, self.problem);
        let (mut panel, mut widened) = (Lines::<LIMIT>::new(), Lines::<{ 2 * LIMIT }>::new());
        let mut sums = Lines::<SUM_ROWS>::new();
        let (panels, sums) = (panel.grid(1, LINE), sums.grid(1, set.sum_size()));
        let mut rows = self.problem.a.batch(batch);
        // SAFETY: the shape is within the limits that size the buffers, and a row of `LIMIT` values
        // fills at most two lines.
        unsafe {
            (set.widen)(&Block { from: self.weights.batch(batch).t(), to: panels, shape: [k, n] });
            if rows.column != set.sum_size() || set.dtype.size() != set.sum_size() {
                let to = widened.grid(2, LINE);
                (set.widen)(&Block { from: rows, to, shape: [m, k] });
                rows = to;
            }
            let kernel = &set.outer[set.outer.len() - 1];
            for strip in blocks(0..m, kernel.rows) {
                (kernel.run)(&Tile {
                    rows: rows.from(strip.start, 0),
                    row_count: strip.len(),
                    panels,
                    lane_count: n,
                    depth: k,
                    sums: sums.from(strip.start, 0),
                    started: false,
                    ahead: Ahead::NOTHING,
                });
            }
            let terms = self.problem.terms(batch, [0, 0]);
            (set.finish)(&Sums { sums, gating: None, ahead: None, shape: [m, n], terms });
        }
    }
}
