//! The cost model of Hopper's pipeline, in cycles of an H100.
//!
//! The constants are fitted together with those of the other kernels, to timings of random products
//! on an H100 and an H200.

use super::cost::{bound, memory_cycles, traffic};
use super::kernels::{Family, PANEL};
use super::parameters::Strided;
use super::plan::{Access, Plan, Shared};
use super::work::Work;
use crate::device::Facts;

/// The time that its copies from memory take, against ordinary loads.
const MEMORY: f32 = 0.852;
/// How much more memory delivers when several tiles read each weight.
const PASSES: f32 = 1.27;
/// The same for x.
const X_PASSES: f32 = 1.26;
/// The launch of a persistent kernel and of clusters, and what the latter saves if the next has
/// idle multiprocessors to start on.
const START: f32 = 4460.0;
const CLUSTER_START: f32 = 3100.0;
const ROOMY: f32 = 202.0;
/// Per token of a panel's dense step. A sparse one takes half.
const MATH: f32 = 3.78;
/// How much more a stage of f32 parts takes.
const PARTS: f32 = 1.32;
/// Sparse steps and parts are bound by shared memory, where weights count as this many tokens.
const SPARSE_TOKENS: f32 = 50.5;
/// How much longer math takes when the whole chip draws power.
const HEAT: f32 = 0.0937;
/// Per row of 128 bytes, into one multiprocessor; and out of L2, while all of them ask.
const INTAKE_PER_ROW: f32 = 1.8;
const L2_PER_ROW: f32 = 2.86;
/// Reads of one line at one time are partly merged: a row counts for this power of its readers.
const MERGING: f32 = -0.126;
/// The rows that one counts for in L2, if a pair of blocks loads it once; if it straddles two
/// lines; and if it is shifted too.
const SHARED: f32 = 0.4;
const STRADDLING: f32 = 1.92;
const SHIFTED: f32 = 2.9;
/// What a shifted row counts for in a multiprocessor, and what its eight maps add to a launch.
const SHIFTED_INTAKE: f32 = 1.69;
const SHIFTED_START: f32 = 3530.0;
/// The least that a step takes, on dense and 2:4 weights.
const SHORTEST_STEP: [f32; 2] = [409.0, 362.0];
/// The least that a step takes where the copy engine fills in part of each row of a box.
const RAGGED_STEP: f32 = 716.0;
/// Between two waves of clusters.
const NEXT_WAVE: f32 = 3890.0;
/// What is left of a cluster's main loop if it starts beside the kernel before it.
const HEAD_START: f32 = 0.832;
/// What a second block adds to a multiprocessor's time, against the first. Clusters are placed
/// unevenly, and wait for their slowest block.
const SECOND_BLOCK: f32 = 1.92;
/// A warpgroup's epilogue per token, in boxes and staged.
const BOXED: f32 = 12.3;
const STAGED: f32 = 38.5;
/// The share that a slow activation adds to a boxed epilogue, and to a staged one.
const ACTIVATION: [f32; 2] = [0.973, 0.691];
/// How much longer a staged one takes if it is not plain; if it writes aligned columns; and
/// if it writes each output apart.
const GENERAL: f32 = 3.29;
const COLUMNS: f32 = 5.57;
const SCATTERED: f32 = 6.0;
/// The share of an epilogue that still shows under the other warpgroup's math.
const UNHIDDEN: f32 = 0.0422;
const PER_TILE: f32 = 2070.0;
const PER_PAIR: f32 = 174.0;
/// The end of a cluster's tile: if it is split, per block after the first, and per token.
const SPLIT: f32 = 843.0;
const PER_SPLIT: f32 = 215.0;
const PER_TOKEN: f32 = 20.8;
/// Per token of a split tile, and per token that one block finishes.
const PER_SPLIT_TOKEN: f32 = 32.2;
const PER_OWN_TOKEN: f32 = 5.87;

/// What the product kernel takes.
pub(super) fn product(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let ([x, weights, out, addend], [down, across]) = (traffic(plan, work), plan.grid(work));
    let bytes = x * if across > 1 { X_PASSES } else { 1.0 }
        + weights * if down > 1 { PASSES } else { 1.0 }
        + out
        + 0.741 * addend;
    let blocks = (plan.tiles(work) * plan.splits) as f32 / facts.multiprocessors as f32;
    let streaming = match plan.kernel.family {
        // Each block opens other pages of memory for every dense row.
        Family::Cluster if !plan.reads_sparse(work) => 0.818 + 0.279 * blocks.min(1.21),
        // Small blocks fetch 2:4 weights while the kernel before them ends.
        Family::Cluster if plan.blocks_per_multiprocessor(work) > 1 => {
            1.0 - 0.176 * blocks.min(1.23)
        }
        _ => 1.0,
    };
    let (main, rest) = match plan.kernel.family {
        Family::Cluster => cluster(plan, work, facts),
        _ => persistent(plan, work, facts),
    };
    bound(main, MEMORY * streaming * memory_cycles(bytes, facts)) + rest
}

/// The tokens that a tile's instructions cover.
fn live_tokens(plan: &Plan, work: &Work) -> f32 {
    plan.kernel.tokens.min((work.problem.m as usize).next_multiple_of(16)) as f32
}

/// One step of the pipeline, while the share `busy` of the multiprocessors run, and the
/// busiest has the work of `load` blocks.
fn step(plan: &Plan, work: &Work, facts: &Facts, busy: f32, load: f32) -> f32 {
    let (kernel, sparse) = (plan.kernel, plan.reads_sparse(work));
    let (tokens, rows) = (live_tokens(plan, work), kernel.rows as f32);
    let work_per_panel = match kernel.family {
        Family::Parts => PARTS * (tokens + SPARSE_TOKENS),
        _ if sparse => (tokens + SPARSE_TOKENS) / 2.0,
        _ => tokens,
    };
    // Wider instructions draw less power.
    let thrift = if kernel.has_single_slabs() { 0.893 } else { 1.0 };
    let math = rows / PANEL as f32 * work_per_panel * MATH * thrift * (1.0 + HEAT * busy);

    let requests = |matrix: &Strided, access| match access == Access::Repacked
        || matrix.is_line_aligned(work.size())
    {
        true => 1.0,
        false => STRADDLING,
    };
    // Dense rows that do not exist are not loaded.
    let weights = if sparse {
        0.56 * rows
    } else {
        rows.min((work.problem.n as usize * work.problem.sources()) as f32)
    };
    let mut weight_requests = match (sparse, kernel.is_shifted()) {
        (true, _) => 1.0,
        (_, true) => SHIFTED,
        _ => requests(&work.problem.weights[0], plan.weights),
    };
    let mut x_requests = requests(&work.problem.x, plan.x);
    match plan.shared {
        Some(Shared::Weights) => weight_requests *= SHARED,
        // Neighbouring blocks' reads of aligned tokens are merged anyway.
        Some(Shared::X) => x_requests = (x_requests * SHARED).max(1.0),
        None => {}
    }
    let [down, across] = plan.grid(work).map(|tiles| tiles as f32);
    let x_readers = across.min(16.0);
    let at_once = facts.multiprocessors as f32 / plan.sharers() as f32;
    let weight_readers = down.min(at_once / x_readers).max(1.0);
    let l2_rows = weights * weight_requests * weight_readers.powf(MERGING)
        + tokens * x_requests * x_readers.powf(MERGING);

    let shifting = if kernel.is_shifted() { SHIFTED_INTAKE } else { 1.0 };
    let intake = INTAKE_PER_ROW * (weights * shifting + tokens);
    let is_ragged = |access, extent: u32| access == Access::Across && extent < 32;
    let shortest =
        match is_ragged(plan.x, work.problem.m) || is_ragged(plan.weights, work.problem.n) {
            true => RAGGED_STEP,
            false => SHORTEST_STEP[usize::from(sparse)],
        };
    bound(load * bound(math, L2_PER_ROW * busy * l2_rows), (load * intake).max(shortest))
}

/// An epilogue's time against that of the simplest.
fn slowdown(plan: &Plan, work: &Work) -> f32 {
    let (epilogue, is_staged) = (&work.problem.epilogue, !plan.kernel.is_boxed());
    let stores = match work.writes_across() {
        false if is_staged && epilogue.plain == 0 => GENERAL,
        false => 1.0,
        true if epilogue.out.transposed().has_aligned_rows(4, work.size()) => COLUMNS,
        true => SCATTERED,
    };
    match work.has_slow_activation() {
        true => stores + ACTIVATION[usize::from(is_staged)],
        false => stores,
    }
}

/// These two give the cycles of the busiest multiprocessor's main loops, and of all else.
fn cluster(plan: &Plan, work: &Work, facts: &Facts) -> (f32, f32) {
    let (multiprocessors, tiles) = (facts.multiprocessors as usize, plan.tiles(work));
    let depth = plan.blocks_per_multiprocessor(work);
    let waves = tiles.div_ceil(plan.clusters_at_once(depth, facts)) as f32;
    let rounds = (tiles.div_ceil(plan.clusters_at_once(1, facts)) as f32).min(waves * depth as f32);
    let blocks = tiles * plan.splits;
    let load = 1.0 + SECOND_BLOCK * (rounds / waves - 1.0).max(0.0);
    let busy = (blocks as f32 / multiprocessors as f32 / rounds).min(1.0);
    let left = if rounds > 1.0 || plan.is_alone(work, facts) { 1.0 } else { HEAD_START };
    let tile =
        plan.steps(work).div_ceil(plan.splits) as f32 * step(plan, work, facts, busy, load) * left;
    let tokens = plan.kernel.tokens.min(work.problem.m as usize) as f32;
    let finish = match plan.splits {
        1 => PER_TOKEN * tokens * slowdown(plan, work),
        splits => {
            SPLIT
                + PER_SPLIT * (splits - 1) as f32
                + tokens * (PER_SPLIT_TOKEN + PER_OWN_TOKEN * slowdown(plan, work) / splits as f32)
        }
    };
    let start = CLUSTER_START + if plan.kernel.is_shifted() { SHIFTED_START } else { 0.0 };
    let saved = if 2 * blocks <= multiprocessors { ROOMY } else { 0.0 };
    (
        waves * tile + (rounds - 1.0) * 0.188 * finish,
        start + finish + (waves - 1.0) * (0.775 * finish + NEXT_WAVE) - saved,
    )
}

fn persistent(plan: &Plan, work: &Work, facts: &Facts) -> (f32, f32) {
    let (kernel, tiles) = (plan.kernel, plan.tiles(work));
    let round = (facts.multiprocessors as usize / plan.sharers()).max(1);
    let rounds = tiles.div_ceil(round) as f32;
    let tile = plan.steps(work) as f32
        * step(plan, work, facts, tiles as f32 / round as f32 / rounds, 1.0);
    let per_token = if kernel.is_boxed() { BOXED } else { STAGED } * slowdown(plan, work);
    let epilogue = per_token * kernel.tokens.min(work.problem.m as usize) as f32;
    let (round, epilogue) = match kernel.family {
        Family::Turns | Family::Tf32 => {
            (tile.max((tile + epilogue) / 2.0) + UNHIDDEN * epilogue, epilogue)
        }
        _ => {
            // Both warpgroups finish at once, and slow each other.
            let epilogue = epilogue * kernel.rows as f32 / 173.0;
            (tile + epilogue, epilogue)
        }
    };
    (
        (rounds - 1.0) * (round + PER_TILE) + tile,
        START + epilogue + PER_PAIR * (plan.sharers() - 1) as f32,
    )
}
