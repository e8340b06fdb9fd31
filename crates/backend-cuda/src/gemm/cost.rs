//! A small model of how long a plan takes. Only the order of its answers matters.
//!
//! A plan is bound by the chip's memory or by its busiest multiprocessor, and that in turn by its
//! math or by the bytes that reach it. The rates are an H100's.

use sparsefuse_core::DType;

use super::kernels::{Family, PANEL};
use super::plan::{Access, Plan};
use super::work::Work;
use crate::device::Facts;

const CYCLES_PER_MICROSECOND: f32 = 1700.0;
const MEMORY_BYTES_PER_CYCLE: f32 = 1750.0;
/// From L2 into one multiprocessor.
const INTAKE_BYTES_PER_CYCLE: f32 = 56.0;
const LAUNCH_CYCLES: f32 = 2500.0;

pub(super) fn microseconds(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let [m, n, k] = work.extents().map(|extent| extent as f32);
    let size = work.size() as f32;
    let x_bytes = work.batches_of(&work.problem.x) as f32 * m * k * size;
    let matrices: usize = work.weights().iter().map(|weights| work.batches_of(weights)).sum();
    let weight_bytes = matrices as f32 * n * k * size;
    let repacked = |access, bytes| if access == Access::Repacked { bytes } else { 0.0 };
    let copied = repacked(plan.x, x_bytes) + repacked(plan.weights, weight_bytes);
    let preparation = match plan.kernel.family {
        Family::Parts => 3.0 * LAUNCH_CYCLES + 2.5 * copied / MEMORY_BYTES_PER_CYCLE,
        _ if copied > 0.0 => LAUNCH_CYCLES + 2.0 * copied / MEMORY_BYTES_PER_CYCLE,
        _ => 0.0,
    };
    let stored = if plan.reads_sparse(work) { 0.56 } else { 1.0 };
    let memory = (x_bytes + stored * weight_bytes) / MEMORY_BYTES_PER_CYCLE;
    let (main, tail) = busiest_multiprocessor(plan, work, facts);
    // Two limits that are close do not overlap perfectly.
    (preparation + main.max(memory) + 0.1 * main.min(memory) + tail) / CYCLES_PER_MICROSECOND
}

/// The cycles of its main loops, and of what follows the last one.
fn busiest_multiprocessor(plan: &Plan, work: &Work, facts: &Facts) -> (f32, f32) {
    let (kernel, sparse) = (plan.kernel, plan.reads_sparse(work));
    let multiprocessors = facts.multiprocessors as usize;
    let (tokens, panels, splits) = (kernel.tokens as f32, kernel.panels as f32, plan.splits as f32);
    let tiles = plan.tiles(work);
    let steps = plan.steps(work).div_ceil(plan.splits) as f32;
    let intake = plan.stage_bytes(work) as f32 / INTAKE_BYTES_PER_CYCLE;
    let math = tokens * if sparse { 2.4 } else { 4.0 };
    let live_tokens = tokens.min(work.problem.m as f32);
    let epilogue = live_tokens * if work.problem.epilogue.plain != 0 { 35.0 } else { 60.0 };
    match kernel.family {
        Family::Persistent | Family::Parts | Family::Tf32 => {
            let rounds = tiles.div_ceil((multiprocessors / plan.sharers).max(1)) as f32;
            let from_l2 =
                (plan.stage_bytes(work) - 128 * kernel.tokens * (plan.sharers - 1) / 2) as f32;
            let tile = steps * ((panels * math).max(intake) + from_l2 / 400.0);
            let round = if kernel.panels == 1 {
                tile.max((tile + epilogue) / 2.0)
            } else {
                tile + epilogue
            };
            ((rounds - 1.0) * round + tile, epilogue + 1500.0)
        }
        Family::Cluster => {
            // Clusters of over two blocks leave some multiprocessors out.
            let usable = if plan.splits > 2 && kernel.tokens > 64 {
                multiprocessors * 9 / 10
            } else {
                multiprocessors
            };
            let rounds = (tiles * plan.splits).div_ceil(usable.max(1)) as f32;
            let tail = 1000.0
                + 0.6 * epilogue / splits
                + if plan.splits > 1 { 500.0 + 8.0 * live_tokens } else { 0.0 };
            (rounds * steps * (1.1 * math).max(intake).max(200.0) + (rounds - 1.0) * tail, tail)
        }
        Family::Mma | Family::Wide => {
            let rounds = (tiles * plan.splits).div_ceil(multiprocessors) as f32;
            let step = match (kernel.family, work.dtype) {
                (Family::Mma, _) => 2.0 * math + 350.0,
                (_, DType::F64) => 16.0 * tokens + 250.0,
                _ => 19.0 * tokens + 250.0,
            };
            let merge =
                if plan.splits > 1 { 2000.0 + splits * (300.0 + 5.0 * tokens) } else { 0.0 };
            (rounds * (steps * step + epilogue + 1000.0), merge)
        }
        Family::Stream => {
            let weights = &work.problem.weights[0];
            let scattered = !sparse && weights.column > 1;
            let read = if scattered {
                150.0
            } else if sparse {
                25.0
            } else {
                16.0
            };
            let step = 8.0 * (read + tokens * 2.0 * (work.size() as f32).max(4.0));
            let rounds = tiles.div_ceil(multiprocessors) as f32;
            let waits = tiles.div_ceil(2 * multiprocessors) as f32 * steps * 400.0;
            ((rounds * (steps * step + 300.0 + 40.0 * tokens)).max(waits), PANEL as f32 * 8.0)
        }
    }
}
