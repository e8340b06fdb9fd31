//! A small model of how long a plan takes, in cycles of an H100. Only the order of its answers matters.
//!
//! A plan is bound by the chip's memory or by its busiest multiprocessor, and that in turn by its math
//! or by the bytes that reach it. `hopper_cost` and `portable_cost` model most families.

use super::kernels::Family;
use super::plan::{Access, Plan};
use super::work::Work;
use super::{hopper_cost, portable_cost};
use crate::device::Facts;

const CYCLES_PER_SECOND: f32 = 1.755e9;
/// The share of the memory's peak that a kernel reaches.
const MEMORY_EFFICIENCY: f32 = 0.81;
const LAUNCH: f32 = 3600.0;
/// The launch that copies operands.
const COPY_LAUNCH: f32 = 3340.0;

/// Two limits that are close do not overlap perfectly.
pub(super) fn bound(first: f32, second: f32) -> f32 {
    (f64::from(first).powi(4) + f64::from(second).powi(4)).sqrt().sqrt() as f32
}

pub(super) fn memory_cycles(bytes: f32, facts: &Facts) -> f32 {
    bytes * CYCLES_PER_SECOND / (MEMORY_EFFICIENCY * facts.memory_bytes_per_second as f32)
}

/// The bytes of x and of the weights, as dense matrices.
fn operand_bytes(work: &Work) -> [f32; 2] {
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
        Family::Parts => 3.46 * COPY_LAUNCH + memory_cycles(2.61 * copied, facts),
        _ if copied > 0.0 => COPY_LAUNCH + memory_cycles(2.7 * copied, facts),
        _ => 0.0,
    }
}

/// The bytes that a product kernel moves, of x, the weights, the output and an addend.
pub(super) fn traffic(plan: &Plan, work: &Work) -> [f32; 4] {
    let ([m, n, _], [x, weights]) = (work.extents(), operand_bytes(work));
    let out = work.batches as f32 * m as f32 * (n * work.size()) as f32;
    let stored = if plan.reads_sparse(work) { 0.56 } else { 1.0 };
    [x, stored * weights, out, work.addend().map_or(0.0, |_| out)]
}

/// What the product kernel takes.
pub(super) fn product(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    match plan.kernel.family {
        family if family.is_hopper() => hopper_cost::product(plan, work, facts),
        Family::Mma => block_tiles(plan, work, facts),
        _ => portable_cost::product(plan, work, facts),
    }
}

fn block_tiles(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let (tokens, splits) = (plan.kernel.tokens as f32, plan.splits as f32);
    let rounds = (plan.tiles(work) * plan.splits).div_ceil(facts.multiprocessors as usize) as f32;
    let step = 500.0 + tokens * if work.sparse { 6.0 } else { 9.0 };
    // A block that is alone on its multiprocessor waits more.
    let alone = if rounds < plan.blocks_per_multiprocessor(work) as f32 { 1.15 } else { 1.0 };
    let tile =
        plan.steps(work).div_ceil(plan.splits) as f32 * step * alone + 2000.0 + 50.0 * tokens;
    let merge = if plan.splits > 1 { 2000.0 + splits * (300.0 + 10.0 * tokens) } else { 0.0 };
    LAUNCH + bound(rounds * tile, memory_cycles(traffic(plan, work).iter().sum(), facts)) + merge
}
