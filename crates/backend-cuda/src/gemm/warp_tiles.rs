//! The geometry of the kernels that take any layout, and whose warps finish their own outputs.

use super::kernels::Family;
use super::parameters::{Layout, Problem, Strided, WarpProblem};
use super::plan::{Access, Plan, SharedMemory};
use super::work::Work;
use crate::device::Facts;

/// Warps that multiply, in each block.
pub(super) const WARPS: usize = 8;
const MOST_STAGES: usize = 8;

impl Layout {
    fn of(matrix: &Strided, size: usize) -> Self {
        let is_aligned = |matrix: Strided| matrix.has_aligned_rows(16 / size, size);
        match matrix {
            _ if is_aligned(*matrix) => Self::AlignedRows,
            _ if is_aligned(matrix.transposed()) => Self::AlignedColumns,
            _ if matrix.column == 1 => Self::Rows,
            _ if matrix.lies_by_columns() => Self::Columns,
            _ => Self::Scattered,
        }
    }
}

/// The layouts in which a kernel finds x and the weights.
pub(super) fn layouts(plan: &Plan, work: &Work) -> [Layout; 2] {
    let of = |matrix| Layout::of(matrix, work.size());
    let weights = work.weights().iter().map(of).reduce(|first, second| match (first, second) {
        _ if first == second => first,
        (Layout::AlignedRows | Layout::Rows, Layout::AlignedRows | Layout::Rows) => Layout::Rows,
        (Layout::AlignedColumns | Layout::Columns, _) => Layout::Columns,
        _ => Layout::Scattered,
    });
    let weights = weights.filter(|_| !work.sparse).unwrap_or(Layout::Packed);
    [(plan.x, of(&work.problem.x)), (plan.weights, weights)].map(|(access, layout)| {
        if access == Access::Repacked { Layout::AlignedRows } else { layout }
    })
}

/// The columns in one step of a `direct` kernel.
pub(super) fn direct_step(plan: &Plan, size: usize) -> usize {
    match (size, plan.kernel.rows) {
        (2, 16) => 64,
        (2 | 4, _) => 32,
        _ => 16,
    }
}

/// The longest K of a `shallow` kernel.
pub(super) fn shallow_step(size: usize) -> usize {
    if size == 2 { 64 } else { 16 }
}

/// How many of its least tiles a `shallow` kernel joins along the tokens, and the tiles that leaves.
/// They fill the chip a whole number of times.
pub(super) fn shallow_tiles(plan: &Plan, work: &Work, facts: &Facts) -> (usize, usize) {
    const MOST_JOINED: usize = 32;
    let ([down, _], tiles) = (plan.grid(work), plan.tiles(work));
    let (columns, resident) = (tiles / down, WARPS * plan.resident_blocks(work, facts));
    let rounds = tiles.div_ceil(MOST_JOINED * resident).max(columns.div_ceil(resident));
    let joined = down.div_ceil(rounds * resident / columns);
    (joined, columns * down.div_ceil(joined))
}

/// How the persistent blocks of `gemm_wide.cu` divide the tiles. `WarpProblem` explains the fields.
pub(super) struct Shares {
    pub blocks: usize,
    pub whole_tiles: usize,
    pub span: usize,
    pub stretch: usize,
}

impl Shares {
    /// The last round's tiles are each cut in `plan.splits`, or if there are too few blocks for
    /// that, all blocks take equal stretches.
    pub fn new(plan: &Plan, work: &Work, facts: &Facts) -> Self {
        let (tiles, steps) = (plan.tiles(work), plan.steps(work).max(1));
        let most = plan.resident_blocks(work, facts);
        let rest = if plan.splits > 1 { tiles % most } else { 0 };
        let stretch = steps.div_ceil(plan.splits).max((rest * steps).div_ceil(most));
        let fits = rest * steps.div_ceil(stretch) <= most;
        let span = if fits { steps.next_multiple_of(stretch) } else { steps };
        let whole_tiles = tiles - rest;
        let blocks = whole_tiles.min(most).max((rest * span).div_ceil(stretch));
        Self { blocks, whole_tiles, span, stretch: if rest > 0 { stretch } else { 0 } }
    }

    /// The most splits worth trying.
    pub fn most_splits(plan: &Plan, work: &Work, facts: &Facts) -> usize {
        let (tiles, steps) = (plan.tiles(work), plan.steps(work));
        let most = plan.resident_blocks(work, facts);
        // The kernel counts all shared steps in 32 bits.
        match tiles % most {
            rest @ 1.. if steps < (1 << 30) / most => (2 * most / rest).min(steps).max(1),
            _ => 1,
        }
    }
}

/// The rows of weights that each warp of `gemm_wide.cu` takes.
pub(super) fn warp_rows(plan: &Plan) -> usize {
    if plan.kernel.tokens == 128 { 64 } else { 32 }
}

fn sum_bytes(work: &Work) -> usize {
    work.size().max(4)
}

/// For `gemm_wide.cu`: barriers, each warp's staged sums, and the ring.
pub(super) fn shared_memory(plan: &Plan, work: &Work, facts: &Facts) -> SharedMemory {
    let (rows, tokens, size) = (plan.kernel.rows, plan.kernel.tokens, work.size());
    let band = |rows: usize| (rows * (128 + 4 * size)).max(128 * (rows + 32 / size));
    let stage = 2 * band(rows / 2) + band(tokens);
    let fixed = 128 + WARPS * 8 * (warp_rows(plan) * sum_bytes(work) + 16);
    let stages = ((plan.shared_bytes_per_block(work, facts) - fixed) / stage).min(MOST_STAGES);
    SharedMemory { stages, bytes: fixed + stages * stage, ..SharedMemory::default() }
}

/// Scratch for the sums of blocks that share tiles.
pub(super) fn partial_sum_bytes(plan: &Plan, work: &Work, facts: &Facts) -> usize {
    let slots = match plan.kernel.family {
        Family::Direct if plan.splits > WARPS => plan.tiles(work) * plan.splits / WARPS,
        Family::Wide | Family::Fma if plan.splits > 1 => {
            let shares = Shares::new(plan, work, facts);
            shares.blocks + plan.tiles(work) - shares.whole_tiles
        }
        _ => 0,
    };
    slots * plan.kernel.rows * plan.kernel.tokens * sum_bytes(work)
}

/// The blocks of a launch, and the threads of each.
pub(super) fn launch_shape(plan: &Plan, work: &Work, facts: &Facts) -> (usize, u32) {
    match plan.kernel.family {
        Family::Direct => ((plan.tiles(work) * plan.splits).div_ceil(WARPS), 256),
        Family::Shallow => (shallow_tiles(plan, work, facts).1.div_ceil(WARPS), 256),
        Family::Dots => (plan.tiles(work).div_ceil(256), 256),
        _ => (Shares::new(plan, work, facts).blocks, 384),
    }
}

pub(super) fn parameters(plan: &Plan, work: &Work, facts: &Facts, problem: Problem) -> WarpProblem {
    let [x, weights] = layouts(plan, work);
    let mut launch =
        WarpProblem { problem, x, weights, whole_tiles: 0, span: 0, stretch: 0, tokens: 0 };
    match plan.kernel.family {
        Family::Wide | Family::Fma => {
            let Shares { whole_tiles, span, stretch, .. } = Shares::new(plan, work, facts);
            [launch.whole_tiles, launch.span, launch.stretch] =
                [whole_tiles, span, stretch].map(|count| count as u32);
        }
        Family::Shallow => {
            let (joined, tiles) = shallow_tiles(plan, work, facts);
            launch.tokens = (joined * plan.kernel.tokens) as u32;
            launch.problem.token_tiles = problem.m.div_ceil(launch.tokens);
            launch.problem.tiles = tiles as u32;
        }
        _ => {}
    }
    launch
}
