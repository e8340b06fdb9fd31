//! A small model of how long a plan takes, in cycles of an H100. Only the order of its answers matters.
//!
//! A plan is bound by the chip's memory or by its busiest multiprocessor, and that in turn by its math
//! or by the bytes that reach it. The constants are a least-squares fit to timings of every kernel.

use super::kernels::{Family, PANEL};
use super::parameters::Strided;
use super::plan::{Access, Plan, Shared};
use super::portable_cost;
use super::work::Work;
use crate::device::Facts;

const CYCLES_PER_SECOND: f32 = 1.755e9;
/// The share of the memory's peak that a kernel reaches.
const MEMORY_EFFICIENCY: f32 = 0.81;
const LAUNCH: f32 = 4630.0;
/// The launch that copies operands.
const COPY_LAUNCH: f32 = 3490.0;

/// Hopper's pipeline.
mod hopper {
    /// The time that its copies from memory take, against ordinary loads.
    pub const MEMORY: f32 = 0.789;
    /// How much more memory delivers when several tiles read each weight.
    pub const PASSES: f32 = 1.33;
    /// The same for x, unless a pair of blocks shares it.
    pub const X_PASSES: f32 = 1.18;
    /// The launch of a persistent kernel and of clusters, and what the latter saves if the next has
    /// idle multiprocessors to start on.
    pub const START: f32 = 4500.0;
    pub const CLUSTER_START: f32 = 3100.0;
    pub const ROOMY: f32 = 190.0;
    /// Per token of a panel's dense step. A sparse one takes half.
    pub const MATH: f32 = 3.47;
    /// How much more a stage of f32 parts takes.
    pub const PARTS: f32 = 1.43;
    /// Sparse steps and parts are bound by shared memory, where weights count as this many tokens.
    pub const SPARSE_TOKENS: f32 = 49.7;
    /// How much longer math takes when the whole chip draws power.
    pub const HEAT: f32 = 0.201;
    /// Per row of 128 bytes, into one multiprocessor; and out of L2, while all of them ask.
    pub const INTAKE_PER_ROW: f32 = 1.79;
    pub const L2_PER_ROW: f32 = 3.52;
    /// Reads of one line at one time are partly merged: a row counts for this power of its readers.
    pub const MERGING: f32 = -0.177;
    /// The rows that one counts for in L2, if a pair of blocks loads it once; if it straddles two
    /// lines; and if it is shifted too.
    pub const SHARED: f32 = 0.242;
    pub const STRADDLING: f32 = 1.63;
    pub const SHIFTED: f32 = 2.3;
    /// What a shifted row counts for in a multiprocessor, and what its eight maps add to a launch.
    pub const SHIFTED_INTAKE: f32 = 3.43;
    pub const SHIFTED_START: f32 = 2830.0;
    /// The least that a step takes, on dense and 2:4 weights.
    pub const SHORTEST_STEP: [f32; 2] = [407.0, 361.0];
    /// The least that a step takes where the copy engine fills in part of each row of a box.
    pub const RAGGED_STEP: f32 = 672.0;
    /// What is left of a cluster's main loop if it starts beside the kernel before it.
    pub const HEAD_START: f32 = 0.828;
    /// What a second block adds to a multiprocessor's time, as a share of the first.
    pub const SECOND_BLOCK: f32 = 0.888;
    /// A warpgroup's epilogue per token, in boxes and staged.
    pub const BOXED: f32 = 12.4;
    pub const STAGED: f32 = 36.3;
    /// The share that a slow activation adds to a boxed epilogue, and to a staged one.
    pub const ACTIVATION: [f32; 2] = [0.988, 0.608];
    /// How much longer a staged one takes if it is not plain; if it writes aligned columns; and
    /// if it writes each output apart.
    pub const GENERAL: f32 = 3.14;
    pub const COLUMNS: f32 = 5.44;
    pub const SCATTERED: f32 = 5.56;
    /// The share of an epilogue that still shows under the other warpgroup's math.
    pub const UNHIDDEN: f32 = 0.0921;
    pub const PER_TILE: f32 = 1900.0;
    pub const PER_PAIR: f32 = 187.0;
    /// The end of a cluster's tile: if it is split, per block after the first, and per token.
    pub const SPLIT: f32 = 632.0;
    pub const PER_SPLIT: f32 = 254.0;
    pub const PER_TOKEN: f32 = 22.2;
    /// Per token of a split tile, and per token that one block finishes.
    pub const PER_SPLIT_TOKEN: f32 = 31.8;
    pub const PER_OWN_TOKEN: f32 = 8.58;
}

/// Two limits that are close do not overlap perfectly.
pub(super) fn bound(first: f32, second: f32) -> f32 {
    (f64::from(first).powi(4) + f64::from(second).powi(4)).sqrt().sqrt() as f32
}

pub(super) fn memory_cycles(bytes: f32, facts: &Facts) -> f32 {
    bytes * CYCLES_PER_SECOND / (MEMORY_EFFICIENCY * facts.memory_bytes_per_second as f32)
}

/// The bytes of x and of the weights, as dense matrices.
pub(super) fn operand_bytes(work: &Work) -> [f32; 2] {
    let [m, n, k] = work.extents().map(|extent| extent as f32);
    let matrices: usize = work.weights().iter().map(|weights| work.batches_of(weights)).sum();
    [work.batches_of(&work.problem.x) as f32 * m, matrices as f32 * n]
        .map(|rows| rows * k * work.size() as f32)
}

/// What the copies of operands take.
pub(super) fn preparation(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let [x_bytes, weight_bytes] = operand_bytes(work);
    let repacked = |access, bytes| if access == Access::Repacked { bytes } else { 0.0 };
    let copied = repacked(plan.x, x_bytes) + repacked(plan.weights, weight_bytes);
    match plan.kernel.family {
        Family::Parts => 3.47 * COPY_LAUNCH + memory_cycles(2.24 * copied, facts),
        _ if copied > 0.0 => COPY_LAUNCH + memory_cycles(2.55 * copied, facts),
        _ => 0.0,
    }
}

/// What the product kernel takes.
pub(super) fn product(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let ([m, n, _], [x_bytes, weight_bytes]) = (work.extents(), operand_bytes(work));
    let stored = if plan.reads_sparse(work) { 0.56 } else { 1.0 };
    let out_bytes = (work.batches as f32)
        * m as f32
        * (n * work.size()) as f32
        * if work.addend().is_some() { 1.79 } else { 1.0 };
    let x_passes = if plan.grid(work)[1] > 1 { hopper::X_PASSES } else { 1.0 };
    let passes = if m > plan.tokens() { hopper::PASSES } else { 1.0 };
    // Small blocks fetch 2:4 weights while the kernel before them ends.
    let early = match plan.kernel.family {
        Family::Cluster if plan.reads_sparse(work) && plan.blocks_per_multiprocessor(work) > 1 => {
            0.1 * ((plan.tiles(work) * plan.splits) as f32 / facts.multiprocessors as f32).min(1.45)
        }
        _ => 0.0,
    };
    let bytes = x_passes * x_bytes + passes * stored * weight_bytes + out_bytes;
    let memory = (1.0 - early) * memory_cycles(bytes, facts);
    let (main, tail) = match plan.kernel.family {
        Family::Cluster => cluster(plan, work, facts),
        Family::Turns | Family::Joint | Family::Parts | Family::Tf32 => {
            persistent(plan, work, facts)
        }
        Family::Mma => block_tiles(plan, work, facts),
        _ => return portable_cost::product(plan, work, facts),
    };
    match plan.kernel.family.is_hopper() {
        true => bound(main, hopper::MEMORY * memory) + tail,
        false => bound(main, memory) + tail + LAUNCH,
    }
}

/// The tokens that a tile's instructions cover.
fn live_tokens(plan: &Plan, work: &Work) -> f32 {
    plan.kernel.tokens.min((work.problem.m as usize).next_multiple_of(16)) as f32
}

/// One step of Hopper's pipeline, while the share `busy` of the multiprocessors run.
fn hopper_step(plan: &Plan, work: &Work, facts: &Facts, busy: f32) -> f32 {
    let (kernel, sparse) = (plan.kernel, plan.reads_sparse(work));
    let (tokens, rows) = (live_tokens(plan, work), kernel.rows as f32);
    let work_per_panel = match kernel.family {
        Family::Parts => hopper::PARTS * (tokens + hopper::SPARSE_TOKENS),
        _ if sparse => (tokens + hopper::SPARSE_TOKENS) / 2.0,
        _ => tokens,
    };
    // Wider instructions draw less power.
    let thrift = if kernel.has_single_slabs() { 0.892 } else { 1.0 };
    let math =
        rows / PANEL as f32 * work_per_panel * hopper::MATH * thrift * (1.0 + hopper::HEAT * busy);

    let requests = |matrix: &Strided, access| match access == Access::Repacked
        || matrix.is_line_aligned(work.size())
    {
        true => 1.0,
        false => hopper::STRADDLING,
    };
    // Dense rows that do not exist are not loaded.
    let weights = if sparse {
        0.56 * rows
    } else {
        rows.min((work.problem.n as usize * work.problem.sources()) as f32)
    };
    let mut weight_requests = match (sparse, kernel.is_shifted()) {
        (true, _) => 1.0,
        (_, true) => hopper::SHIFTED,
        _ => requests(&work.problem.weights[0], plan.weights),
    };
    let mut x_requests = requests(&work.problem.x, plan.x);
    match plan.shared {
        Some(Shared::Weights) => weight_requests *= hopper::SHARED,
        // Neighbouring blocks' reads of aligned tokens are merged anyway.
        Some(Shared::X) => x_requests = (x_requests * hopper::SHARED).max(0.648),
        None => {}
    }
    let [down, across] = plan.grid(work).map(|tiles| tiles as f32);
    let x_readers = across.min(16.0);
    let at_once = facts.multiprocessors as f32 / plan.sharers() as f32;
    let weight_readers = down.min(at_once / x_readers).max(1.0);
    let l2_rows = weights * weight_requests * weight_readers.powf(hopper::MERGING)
        + tokens * x_requests * x_readers.powf(hopper::MERGING);

    let shifting = if kernel.is_shifted() { hopper::SHIFTED_INTAKE } else { 1.0 };
    let intake = hopper::INTAKE_PER_ROW * (weights * shifting + tokens);
    let is_ragged = |access, extent: u32| access == Access::Across && extent < 32;
    let shortest =
        match is_ragged(plan.x, work.problem.m) || is_ragged(plan.weights, work.problem.n) {
            true => hopper::RAGGED_STEP,
            false => hopper::SHORTEST_STEP[usize::from(sparse)],
        };
    bound(bound(math, hopper::L2_PER_ROW * busy * l2_rows), intake.max(shortest))
}

/// An epilogue's time against that of the simplest.
fn slowdown(plan: &Plan, work: &Work) -> f32 {
    let (epilogue, is_staged) = (&work.problem.epilogue, !plan.kernel.is_boxed());
    let stores = match work.writes_across() {
        false if is_staged && epilogue.plain == 0 => hopper::GENERAL,
        false => 1.0,
        true if epilogue.out.transposed().has_aligned_rows(4, work.size()) => hopper::COLUMNS,
        true => hopper::SCATTERED,
    };
    match work.has_slow_activation() {
        true => stores + hopper::ACTIVATION[usize::from(is_staged)],
        false => stores,
    }
}

/// These three give the cycles of the busiest multiprocessor's main loops, and of all else.
fn cluster(plan: &Plan, work: &Work, facts: &Facts) -> (f32, f32) {
    let (multiprocessors, tiles) = (facts.multiprocessors as usize, plan.tiles(work));
    let [rounds, waves] = [1, plan.blocks_per_multiprocessor(work)]
        .map(|depth| tiles.div_ceil(plan.clusters_at_once(depth, facts)) as f32);
    let blocks = tiles * plan.splits;
    let step = hopper_step(plan, work, facts, (blocks as f32 / multiprocessors as f32).min(1.0));
    let left = if rounds > 1.0 || plan.is_alone(work, facts) { 1.0 } else { hopper::HEAD_START };
    let tile = plan.steps(work).div_ceil(plan.splits) as f32 * step * left;
    let tokens = plan.kernel.tokens.min(work.problem.m as usize) as f32;
    let finish = match plan.splits {
        1 => hopper::PER_TOKEN * tokens * slowdown(plan, work),
        splits => {
            hopper::SPLIT
                + hopper::PER_SPLIT * (splits - 1) as f32
                + tokens
                    * (hopper::PER_SPLIT_TOKEN
                        + hopper::PER_OWN_TOKEN * slowdown(plan, work) / splits as f32)
        }
    };
    let (again, seconds) = (finish + LAUNCH, (rounds - waves).max(0.0));
    let start =
        hopper::CLUSTER_START + if plan.kernel.is_shifted() { hopper::SHIFTED_START } else { 0.0 };
    let saved = if 2 * blocks <= multiprocessors { hopper::ROOMY } else { 0.0 };
    (
        (waves + hopper::SECOND_BLOCK * seconds) * tile + (rounds - 1.0) * 0.103 * again,
        start + finish + (waves - 1.0) * 0.752 * again - saved,
    )
}

fn persistent(plan: &Plan, work: &Work, facts: &Facts) -> (f32, f32) {
    let (kernel, tiles) = (plan.kernel, plan.tiles(work));
    let round = (facts.multiprocessors as usize / plan.sharers()).max(1);
    let rounds = tiles.div_ceil(round) as f32;
    let tile = plan.steps(work) as f32
        * hopper_step(plan, work, facts, tiles as f32 / round as f32 / rounds);
    let per_token =
        if kernel.is_boxed() { hopper::BOXED } else { hopper::STAGED } * slowdown(plan, work);
    let epilogue = per_token * kernel.tokens.min(work.problem.m as usize) as f32;
    let (round, epilogue) = match kernel.family {
        Family::Turns | Family::Tf32 => {
            (tile.max((tile + epilogue) / 2.0) + hopper::UNHIDDEN * epilogue, epilogue)
        }
        _ => {
            // Both warpgroups finish at once, and slow each other.
            let epilogue = epilogue * kernel.rows as f32 / 171.0;
            (tile + epilogue, epilogue)
        }
    };
    (
        (rounds - 1.0) * (round + hopper::PER_TILE) + tile,
        hopper::START + epilogue + hopper::PER_PAIR * (plan.sharers() - 1) as f32,
    )
}

fn block_tiles(plan: &Plan, work: &Work, facts: &Facts) -> (f32, f32) {
    let (tokens, splits) = (plan.kernel.tokens as f32, plan.splits as f32);
    let rounds = (plan.tiles(work) * plan.splits).div_ceil(facts.multiprocessors as usize) as f32;
    let step = 500.0 + tokens * if work.sparse { 6.0 } else { 9.0 };
    // A block that is alone on its multiprocessor waits more.
    let alone = if rounds < plan.blocks_per_multiprocessor(work) as f32 { 1.15 } else { 1.0 };
    let tile =
        plan.steps(work).div_ceil(plan.splits) as f32 * step * alone + 2000.0 + 50.0 * tokens;
    (rounds * tile, if plan.splits > 1 { 2000.0 + splits * (300.0 + 10.0 * tokens) } else { 0.0 })
}
