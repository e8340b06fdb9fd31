//! Launches a plan: any copies of operands, then the product.

use sparsefuse_core::Result;

use super::kernels::Family;
use super::parameters::{Problem, Strided};
use super::plan::{Access, Plan, Schedule};
use super::repack::Copies;
use super::work::Work;
use super::{hopper, warp_tiles};
use crate::call::Call;
use crate::launch::Launch;

/// Scratch starts with the word that says whether f32 operands split into parts.
const FLAG_BYTES: usize = 256;

pub(super) fn run(call: &mut Call<'_>, work: &Work, schedule: &Schedule) -> Result<()> {
    let (plan, work) =
        (&schedule.main, &if schedule.transposed { work.transposed() } else { *work });
    let [m, n, k] = work.extents();
    let in_parts = plan.kernel.family == Family::Parts;
    let mut copies = Copies::new(k, work.size(), in_parts);
    let mut problem = work.problem;
    let sources = problem.sources();
    let Problem { x, weights: [first, second], .. } = &mut problem;
    let operands = [
        (x, plan.x, m, work.sparse_x),
        (first, plan.weights, n, work.sparse),
        (second, plan.weights, n, work.sparse),
    ];
    let mut copied = [None, None, None];
    for (slot, (matrix, access, rows, sparse)) in copied.iter_mut().zip(operands).take(1 + sources)
    {
        if access == Access::Repacked {
            *matrix = copies.add(*matrix, [work.batches_of(matrix), rows], sparse)?;
            *slot = Some(matrix);
        }
    }

    // Whether the parts are exact is known only on the device, so both products are queued.
    let facts = call.device.facts();
    let exact = schedule.exact;
    let bytes = copies.bytes.max(exact.map_or(0, |exact| exact.partial_sum_bytes(work, facts)));
    let row_form = copies.row_form();
    if bytes + plan.partial_sum_bytes(work, facts) > 0 {
        let scratch = call.scratch(FLAG_BYTES + bytes + plan.partial_sum_bytes(work, facts))?;
        let start = scratch.data + FLAG_BYTES as u64;
        copied.into_iter().flatten().for_each(|matrix| matrix.address += start);
        (problem.partial_sums, problem.arrivals) = (start + bytes as u64, scratch.counters);
        if in_parts {
            problem.condition = scratch.data;
            // SAFETY: the flag lies in this call's scratch.
            unsafe { call.zero(problem.condition, size_of::<u32>()) }?;
        }
        // SAFETY: the builder has checked the operands' bounds, and scratch holds their copies.
        unsafe { copies.launch(call, start, problem.condition) }?;
        if let Some(exact) = exact {
            let Problem { arrivals, condition, .. } = problem;
            let problem =
                Problem { partial_sums: start, arrivals, condition, run_if: 1, ..work.problem };
            launch(call, &Work { problem, ..*work }, &exact, row_form, false)?;
        }
    }
    let prepared = Work { problem, sparse: plan.reads_sparse(work), sparse_x: false, ..*work };
    let Some((cut, tail)) = &schedule.tail else {
        return launch(call, &prepared, plan, row_form, false);
    };
    let [head, rest] = prepared.divided(*cut, row_form.1);
    launch(call, &head, plan, row_form, false)?;
    launch(call, &rest, tail, row_form, true)
}

/// `row_form` is the length of the operands' rows and the size of their elements. An `independent`
/// launch may run beside the one before it.
fn launch(
    call: &mut Call<'_>,
    work: &Work,
    plan: &Plan,
    row_form: (usize, usize),
    independent: bool,
) -> Result<()> {
    let mut problem = work.problem;
    let (facts, family) = (call.device.facts(), plan.kernel.family);
    let multiprocessors = facts.multiprocessors as usize;
    let ([down, across], tiles) = (plan.grid(work), plan.tiles(work));
    let vectors = |matrix: &Strided| matrix.has_aligned_rows(4, work.size());
    problem.x_vectors = vectors(&problem.x).into();
    problem.weight_vectors = work.weights().iter().all(vectors).into();
    [problem.tiles, problem.token_tiles, problem.feature_tiles, problem.splits] =
        [tiles, down, across, plan.splits].map(|count| count as u32);
    problem.band = band(plan, work, across) as u32;

    let form = match plan.reads_sparse(work) {
        _ if family.has_warp_tiles() => "any",
        true => "sparse",
        false => "dense",
    };
    let symbol = format_args!("{}_{form}_{}", plan.kernel.symbol, work.dtype);
    let kernel = call.kernel(family.module(work.dtype), symbol)?;
    let (blocks, threads, cluster) = match family {
        Family::Turns | Family::Joint | Family::Parts | Family::Tf32 => {
            (tiles.min(multiprocessors / plan.sharers()) * plan.sharers(), 384, plan.sharers())
        }
        Family::Cluster => (tiles * plan.splits, 256, plan.splits),
        Family::Mma => (tiles * plan.splits, 256, 1),
        Family::Wide | Family::Fma | Family::Direct | Family::Shallow | Family::Dots => {
            let (blocks, threads) = warp_tiles::launch_shape(plan, work, facts);
            (blocks, threads, 1)
        }
        Family::Stream => (tiles, 256, 1),
    };
    let shared = plan.shared_memory(work, facts);
    problem.stages = shared.stages as u32;
    let launch = Launch {
        shared_bytes: shared.bytes as u32,
        cluster: cluster as u32,
        dependent: true,
        ..Launch::new(blocks as u32, threads)
    };
    if !family.is_hopper() {
        // Kernels that take a bare `Problem` find it at the start.
        let parameters = warp_tiles::parameters(plan, work, facts, problem);
        // SAFETY: the builder has checked the operands' bounds, and `run` has sized the scratch.
        return unsafe { call.launch(kernel, launch, &parameters) };
    }

    let parameters = hopper::parameters(work, plan, facts, problem, row_form, shared, independent)?;
    // SAFETY: as above, and the maps have the operands' extents.
    unsafe { call.launch(kernel, launch, &parameters) }
}

/// Feature tiles per band. The tiles in flight then cover about as many features as tokens, which
/// asks the least of memory; or more, if L2 holds their weights with ease. Bands are of even width.
fn band(plan: &Plan, work: &Work, feature_tiles: usize) -> usize {
    let rows = ((8 << 20) / (work.problem.k as usize * work.size()).max(1)).max(2048);
    let widest = if plan.kernel.family == Family::Stream { 1 } else { rows / plan.weight_rows() };
    feature_tiles.div_ceil(feature_tiles.div_ceil(widest))
}
