//! Picks the plan that the cost model likes best. The same call always gets the same plan.

use sparsefuse_core::{Error, Result};

use super::cost::microseconds;
use super::kernels::{self, Family, Kernel};
use super::plan::Plan;
use super::work::Work;
use crate::device::Facts;

/// Below this K, a plain FMA loop is more accurate than sums of parts on tensor cores.
const LEAST_K_FOR_PARTS: usize = 128;

pub(super) fn choose(work: &Work, facts: &Facts, forced: Option<&str>) -> Result<Plan> {
    let wanted = |kernel: &&Kernel| match forced {
        Some(name) => kernel.name == name,
        None => is_worth_costing(kernel, work, facts),
    };
    cheapest(kernels::on(facts).filter(wanted), work, facts).ok_or_else(|| {
        let kernel = forced.unwrap_or("any CUDA kernel");
        let (form, [m, n, k]) = (if work.sparse { "2:4" } else { "dense" }, work.extents());
        Error::Unsupported(format!("{kernel} on {form} {} of {m} x {n} x {k}", work.dtype))
    })
}

/// The plan for f32 operands that turn out not to split into parts.
pub(super) fn exact_f32(work: &Work, facts: &Facts) -> Option<Plan> {
    cheapest(kernels::on(facts).filter(|kernel| kernel.family == Family::Wide), work, facts)
}

/// Spares the host the kernels that cannot win.
fn is_worth_costing(kernel: &Kernel, work: &Work, facts: &Facts) -> bool {
    let [m, _, k] = work.extents();
    match kernel.family {
        Family::Mma => facts.capability != (9, 0) || k == 0,
        Family::Parts => k >= LEAST_K_FOR_PARTS,
        Family::Cluster => kernel.tokens < 2 * m.max(8) && 4 * kernel.tokens >= m.min(256),
        Family::Persistent => kernel.tokens < 2 * m.max(64),
        Family::Tf32 | Family::Wide | Family::Stream => true,
    }
}

fn cheapest(
    kernels: impl Iterator<Item = &'static Kernel>,
    work: &Work,
    facts: &Facts,
) -> Option<Plan> {
    let mut best = (f32::INFINITY, None);
    for plan in kernels.filter_map(|kernel| Plan::new(kernel, work)) {
        for_each_sharing(plan, work, facts, |plan| {
            let cost = microseconds(&plan, work, facts);
            if cost < best.0 {
                best = (cost, Some(plan));
            }
        });
    }
    best.1
}

/// Visits the ways in which blocks may share the work of `plan`.
fn for_each_sharing(plan: Plan, work: &Work, facts: &Facts, mut visit: impl FnMut(Plan)) {
    let (tiles, steps) = (plan.tiles(work), plan.steps(work));
    // Splitting pays only while there are too few tiles to fill the chip a few times.
    let useful = (4 * facts.multiprocessors as usize / tiles).min(steps).max(1);
    let (splits, most): (&[usize], _) = match plan.kernel.family {
        Family::Cluster => (&[1, 2, 3, 4, 6, 8], useful),
        Family::Mma | Family::Wide => (&[1, 2, 3, 4, 6, 8, 12, 16, 32, 64], useful),
        Family::Stream => (&[1, 2, 4, 8], steps.max(1)),
        Family::Persistent | Family::Parts | Family::Tf32 => (&[1], 1),
    };
    let fits = |plan: &Plan| plan.tiles(work) < (1 << 31) / plan.splits;
    let split =
        splits.iter().take_while(|&&splits| splits <= most).map(|&splits| Plan { splits, ..plan });
    let shared = plan.kernel.family.is_persistent().then_some(Plan { sharers: 2, ..plan });
    split.chain(shared).filter(fits).for_each(&mut visit);
}
