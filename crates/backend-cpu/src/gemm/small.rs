//! Products so small that planning them would take longer than the arithmetic. Each is one panel
//! and one band on the stack, through the same routines as the loop nest.

use super::epilogue::Sums;
use super::kernel_set::Method;
use super::kernels::{Ahead, Tile};
use super::problem::{Problem, Source};
use super::tasks::Team;
use super::{Block, KernelSet, Order};
use crate::simd::{Grid, LINE, Lines};

/// The most rows, and the longest K.
const LIMIT: usize = 16;
/// A rough price for one product.
const CYCLES: usize = 300;

pub struct Small<'a> {
    set: &'static KernelSet,
    problem: &'a Problem<'a>,
}

impl<'a> Small<'a> {
    #[inline]
    pub fn new(problem: &'a Problem) -> Option<Self> {
        let plain = problem.gating.is_none() && problem.kernel.is_none();
        if !plain || problem.m > LIMIT || problem.k > LIMIT {
            return None;
        }
        if matches!(problem.weights, Source::Packed(weights) if weights.order != Order::Single) {
            return None;
        }
        let set = KernelSet::supported(problem.dtype).find(|set| set.copy_pairs.is_none())?;
        (problem.n <= set.cell_width()).then_some(Self { set, problem })
    }

    pub fn name(&self) -> &'static str {
        self.set.name(Method::Outer).unwrap_or_default()
    }

    /// The problem's grids must be valid, and nothing else may use its output.
    #[inline]
    pub unsafe fn multiply(&self) {
        let batches = self.problem.batches;
        let team = Team::new(batches.saturating_mul(CYCLES));
        // SAFETY: the caller's promises carry over, and batches have separate outputs.
        team.run(batches, &|_, batch| unsafe { self.multiply_batch(batch) });
    }

    unsafe fn multiply_batch(&self, batch: usize) {
        let (set, problem @ &Problem { m, n, k, .. }) = (self.set, self.problem);
        let (mut panel, mut widened) = (Lines::<LIMIT>::new(), Lines::<{ 2 * LIMIT }>::new());
        let (mut sums, size) = (Lines::<LIMIT>::new(), set.sum_size());
        let out = problem.out(batch);
        let direct = problem.is_bare_sum() && out.column == size;
        let sums = if direct { out } else { sums.grid(1, size) };
        let mut rows = problem.a.batch(batch);
        // SAFETY: the shape is within the limits that size the buffers, and a row of `LIMIT` values
        // fills at most two lines.
        unsafe {
            let (family, (panels, ragged)) = match problem.weights {
                Source::Packed(weights) => (set.outer_on_elements, (weights.panels(), 0)),
                Source::Plain(weights) => match weights.batch(batch).t() {
                    from if from.column == set.dtype.size() || n == 1 => {
                        (set.outer_on_elements, (from, k))
                    }
                    from => {
                        let to = panel.grid(1, LINE);
                        (set.widen)(&Block { from, to, shape: [k, n] });
                        (set.outer, (to, 0))
                    }
                },
            };
            if set.converts() || rows.column == 0 {
                let to = widened.grid(2, LINE);
                (set.widen)(&Block { from: rows, to, shape: [m, k] });
                rows = Grid { column: size, ..to };
            }
            set.cover(
                family,
                &mut Tile {
                    rows,
                    row_count: m,
                    panels,
                    lane_count: n,
                    depth: k,
                    ragged,
                    sums,
                    started: false,
                    far: None,
                    ahead: Ahead::NOTHING,
                },
            );
            if !direct {
                let terms = problem.terms(batch, [0, 0]);
                (set.finish)(&Sums { sums, gating: None, ahead: None, shape: [m, n], terms });
            }
        }
    }
}
