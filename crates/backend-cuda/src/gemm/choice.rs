//! Picks the plan that the cost model likes best. The same call always gets the same plan.

use sparsefuse_core::{Error, Result};

use super::cost;
use super::kernels::{self, Family, Kernel, Variant};
use super::parameters::Layout;
use super::plan::{Access, Plan, Schedule, Shared};
use super::warp_tiles::{self, Shares, WARPS};
use super::work::{Cut, Work};
use crate::device::Facts;

/// Below this K, a plain FMA loop is more accurate than sums of parts on tensor cores.
const LEAST_K_FOR_PARTS: usize = 128;

/// A second launch is tried only for products at least this long, in cycles.
const LEAST_TIME_TO_DIVIDE: f32 = 50_000.0;

/// A `forced` kernel takes the product as it is given.
pub(super) fn choose(work: &Work, facts: &Facts, forced: Option<&str>) -> Result<Schedule> {
    let mut best = cheapest_schedule(work, facts, forced);
    if forced.is_none() && work.may_gain_by_transposing() {
        let Cheapest { cost, choice } = cheapest_schedule(&work.transposed(), facts, None);
        choice.into_iter().for_each(|it| best.offer(cost, Schedule { transposed: true, ..it }));
    }
    best.choice.ok_or_else(|| {
        let kernel = forced.unwrap_or("any CUDA kernel");
        let (form, [m, n, k]) = (if work.sparse { "2:4" } else { "dense" }, work.extents());
        Error::Unsupported(format!("{kernel} on {form} {} of {m} x {n} x {k}", work.dtype))
    })
}

fn cheapest_schedule(work: &Work, facts: &Facts, forced: Option<&str>) -> Cheapest<Schedule> {
    let schedule = |main, tail| Schedule { transposed: false, main, tail, exact: None };
    let wanted = |kernel: &Kernel| match forced {
        Some(name) => kernel.name == name,
        None => is_worth_costing(kernel, work, facts),
    };
    let (mut whole, mut divided) = (Cheapest::default(), [(); 2].map(|()| Cheapest::default()));
    let mut consider = |plan: Plan| {
        let (preparation, product) =
            (cost::preparation(&plan, work, facts), cost::product(&plan, work, facts));
        whole.offer(preparation + product, schedule(plan, None));
        if product > LEAST_TIME_TO_DIVIDE {
            // Planning every tail would cost more than it saves, so first guess at a slower rate.
            for (best, cut) in divided.iter_mut().zip(cuts_after_whole_rounds(&plan, work, facts)) {
                let Some((cut, share)) = cut else { continue };
                let head = cost::product(&plan, &work.divided(cut, work.size())[0], facts);
                best.offer(
                    preparation + head * (1.0 + 1.3 * (1.0 - share) / share),
                    (plan, cut, preparation + head),
                );
            }
        }
    };
    for_each_plan(work, facts, wanted, |plan| {
        consider(plan);
        if forced.is_none() && may_gain_by_copying_weights(&plan, work) {
            consider(Plan { weights: Access::Repacked, ..plan });
        }
    });
    for (main, cut, head) in divided.into_iter().filter_map(|best| best.choice) {
        let [_, rest] = work.divided(cut, work.size());
        let wanted =
            |kernel: &Kernel| kernel.family.is_hopper() && is_worth_costing(kernel, &rest, facts);
        for_each_plan(&rest, facts, wanted, |tail| {
            let in_parts = |plan: Plan| plan.kernel.family == Family::Parts;
            if (tail.x, tail.weights, in_parts(tail)) == (main.x, main.weights, in_parts(main)) {
                whole.offer(
                    head + cost::product(&tail, &rest, facts),
                    schedule(main, Some((cut, tail))),
                );
            }
        });
    }
    if let Some(chosen) = whole.choice.as_mut().filter(|it| it.main.kernel.family == Family::Parts)
    {
        chosen.exact = exact_f32(work, facts);
    }
    whole
}

/// A kernel that takes any layout pays for a slow one in each tile of tokens, and a copy pays once.
fn may_gain_by_copying_weights(plan: &Plan, work: &Work) -> bool {
    plan.kernel.family.has_warp_tiles()
        && work.may_copy_weights()
        && plan.grid(work)[0] >= 4
        && warp_tiles::layouts(plan, work)[1] != Layout::AlignedRows
}

fn exact_f32(work: &Work, facts: &Facts) -> Option<Plan> {
    let mut best = Cheapest::default();
    let wanted = |kernel: &Kernel| matches!(kernel.family, Family::Wide | Family::Fma);
    for_each_plan(work, facts, wanted, |plan| best.offer(cost::product(&plan, work, facts), plan));
    best.choice
}

struct Cheapest<T> {
    cost: f32,
    choice: Option<T>,
}

impl<T> Default for Cheapest<T> {
    fn default() -> Self {
        Self { cost: f32::INFINITY, choice: None }
    }
}

impl<T> Cheapest<T> {
    fn offer(&mut self, cost: f32, choice: T) {
        if cost < self.cost {
            *self = Self { cost, choice: Some(choice) };
        }
    }
}

/// The cuts that keep as much as fits in a persistent kernel's whole rounds, and the share they keep.
fn cuts_after_whole_rounds(plan: &Plan, work: &Work, facts: &Facts) -> [Option<(Cut, f32)>; 2] {
    if !matches!(plan.kernel.family, Family::Turns | Family::Joint | Family::Parts)
        || work.batches > 1
    {
        return [None; 2];
    }
    let ([m, n, _], [down, across]) = (work.extents(), plan.grid(work));
    let round = facts.multiprocessors as usize / plan.sharers();
    let tiles = down * across / round * round;
    let features = plan.weight_rows() / work.problem.sources();
    let cut = |at: usize, extent: usize, cut: fn(usize) -> Cut| {
        (0 < at && at < extent).then(|| (cut(at), at as f32 / extent as f32))
    };
    [
        cut(tiles / across * plan.tokens(), m, Cut::Tokens),
        cut(tiles / down * features, n, Cut::Features),
    ]
}

/// Spares the host the kernels that cannot win.
fn is_worth_costing(kernel: &Kernel, work: &Work, facts: &Facts) -> bool {
    let [m, _, k] = work.extents();
    match kernel.family {
        _ if kernel.is_shifted() && work.problem.weights[0].has_aligned_rows(8, 2) => false,
        _ if kernel.variant == Variant::Staged && work.suits_boxes() => false,
        Family::Mma => facts.capability != (9, 0) || k == 0,
        Family::Parts => k >= LEAST_K_FOR_PARTS,
        Family::Cluster => kernel.tokens < (2 * m).max(33) && 4 * kernel.tokens >= m.min(256),
        Family::Turns | Family::Joint => {
            kernel.tokens < 2 * m.max(64) && (m > 32 || work.batches > 1 || k < 1024)
        }
        _ => true,
    }
}

fn for_each_plan(
    work: &Work,
    facts: &Facts,
    wanted: impl Fn(&Kernel) -> bool,
    mut visit: impl FnMut(Plan),
) {
    for plan in kernels::on(facts)
        .filter(|kernel| wanted(kernel) && kernel.is_offered(work.dtype, facts))
        .filter_map(|kernel| Plan::new(kernel, work))
    {
        for_each_sharing(plan, work, facts, &mut visit);
    }
}

/// Visits the ways in which blocks may share the work of `plan`.
fn for_each_sharing(plan: Plan, work: &Work, facts: &Facts, mut visit: impl FnMut(Plan)) {
    let (tiles, steps) = (plan.tiles(work), plan.steps(work));
    // Splitting pays only while there are too few tiles to fill the chip a few times.
    let useful = (4 * facts.multiprocessors as usize / tiles).min(steps).max(1);
    let (splits, most): (&[usize], _) = match plan.kernel.family {
        Family::Cluster => (&[1, 2, 3, 4, 5, 6, 8], useful),
        Family::Mma => (&[1, 2, 3, 4, 6, 8, 12, 16, 32, 64], useful),
        Family::Wide | Family::Fma => {
            (&[1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 64], Shares::most_splits(&plan, work, facts))
        }
        // Warps without a step still help with the epilogue.
        Family::Direct => {
            let filling = 64 * facts.multiprocessors as usize / tiles;
            (&[1, 2, 4, 8, 16, 32, 64, 128, 256, 512], filling.min(steps).max(WARPS))
        }
        Family::Stream => (&[1, 2, 4, 8], steps.max(1)),
        Family::Turns | Family::Joint | Family::Parts | Family::Tf32 => (&[1], 1),
        Family::Shallow | Family::Dots => (&[1], 1),
    };
    let fits = |plan: &Plan| plan.tiles(work) < (1 << 31) / plan.splits;
    let split =
        splits.iter().take_while(|&&splits| splits <= most).map(|&splits| Plan { splits, ..plan });
    let shared = [Shared::X, Shared::Weights]
        .into_iter()
        .filter(|_| plan.kernel.family.is_persistent())
        .map(|operand| Plan { shared: Some(operand), ..plan });
    split.chain(shared).filter(fits).for_each(&mut visit);
}

#[cfg(test)]
mod tests {
    use sparsefuse_core::DType;

    use super::super::parameters::{Epilogue, Problem, Strided};
    use super::*;
    use crate::device::H100;
    use crate::workspace::COUNTERS;

    const RTX_3060: Facts = Facts {
        capability: (8, 6),
        multiprocessors: 28,
        shared_bytes: 99 << 10,
        memory_bytes_per_second: 360_000_000_000,
        has_fast_f64: false,
    };

    fn work(dtype: DType, sparse: bool, [m, n, k]: [u32; 3]) -> Work {
        let rows = |width| Strided::rows(1 << 20, width as usize);
        let epilogue = Epilogue { out: rows(n), plain: 1, ..Epilogue::default() };
        let weights = [rows(k), Strided::default()];
        let problem = Problem { x: rows(k), weights, epilogue, m, n, k, ..Problem::default() };
        Work { dtype, sparse, sparse_x: false, allow_tf32: false, batches: 1, problem }
    }

    fn on_h100(dtype: DType, sparse: bool, extents: [u32; 3]) -> Schedule {
        choose(&work(dtype, sparse, extents), &H100, None).unwrap()
    }

    #[test]
    fn every_product_has_a_schedule_that_fits_the_device() {
        let sizes = [1, 7, 64, 200, 4096, 4099, 300_000];
        for index in 0..sizes.len().pow(3) {
            let extents = [1, 7, 49].map(|place| sizes[index / place % 7]);
            for (dtype, sparse) in
                DType::ALL.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)])
            {
                for facts in [&H100, &RTX_3060] {
                    let work = work(dtype, sparse, extents);
                    let Schedule { main: plan, transposed, .. } =
                        choose(&work, facts, None).unwrap();
                    let work = if transposed { work.transposed() } else { work };
                    let context = format!("{plan} on {dtype} {extents:?}");
                    assert!(
                        plan.shared_memory(&work, facts).bytes <= facts.shared_bytes as usize,
                        "{context}"
                    );
                    let (counters, idle_splits) = match plan.kernel.family {
                        Family::Direct => (WARPS * plan.tiles(&work), WARPS),
                        Family::Wide | Family::Fma => {
                            (WARPS * plan.resident_blocks(&work, facts), 1)
                        }
                        _ => (WARPS * plan.tiles(&work), 1),
                    };
                    assert!(
                        plan.partial_sum_bytes(&work, facts) == 0 || counters <= COUNTERS,
                        "{context}"
                    );
                    assert!(plan.splits <= plan.steps(&work).max(idle_splits), "{context}");
                    assert_ne!(plan.kernel.family, Family::Tf32, "{context}");
                    assert!(
                        facts.capability == (9, 0) || !plan.kernel.family.is_hopper(),
                        "{context}"
                    );
                }
            }
        }
    }

    #[test]
    fn every_portable_kernel_fits_in_99_kib() {
        for kernel in kernels::on(&RTX_3060) {
            for (dtype, sparse) in
                DType::ALL.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)])
            {
                let work = work(dtype, sparse, [512; 3]);
                let bytes = Plan::new(kernel, &work)
                    .map_or(0, |plan| plan.shared_memory(&work, &RTX_3060).bytes);
                assert!(bytes <= (99 << 10) - 128, "{} takes {bytes} for {dtype}", kernel.name);
            }
        }
    }

    #[test]
    fn few_tokens_split_k_to_fill_the_chip() {
        let plan = on_h100(DType::BF16, true, [8, 4096, 4096]).main;
        assert_eq!(plan.kernel.name, "cluster_128x16");
        assert!(plan.splits >= 3, "{plan}");
    }

    #[test]
    fn few_tokens_read_weights_that_lie_across_k_in_place() {
        let mut work = work(DType::BF16, false, [1, 4096, 4096]);
        work.problem.weights[0] = work.problem.weights[0].transposed();
        assert_eq!(choose(&work, &H100, None).unwrap().main.weights, Access::Across);
    }

    #[test]
    fn outputs_that_lie_by_columns_are_written_along_them() {
        for sparse in [false, true] {
            let mut work = work(DType::F32, sparse, [4000, 2048, 64]);
            work.problem.epilogue.out = Strided::rows(1 << 20, 4000).transposed();
            work.problem.epilogue.plain = 0;
            assert!(choose(&work, &H100, None).unwrap().transposed);
        }
    }

    #[test]
    fn small_products_copy_no_operand() {
        for dtype in DType::ALL {
            let plan = on_h100(dtype, false, [37, 53, 71]).main;
            assert_eq!([plan.x, plan.weights], [Access::Direct; 2], "{plan}");
        }
    }

    #[test]
    fn blocks_share_a_ragged_round_of_f64_tiles() {
        let work = work(DType::F64, false, [1500, 3072, 2000]);
        let plan = choose(&work, &H100, None).unwrap().main;
        let Shares { blocks, whole_tiles, span, stretch } = Shares::new(&plan, &work, &H100);
        let shared = plan.tiles(&work) - whole_tiles;
        assert!(shared > 0 && whole_tiles.is_multiple_of(blocks), "{plan}");
        assert!(span >= plan.steps(&work) && blocks * stretch >= shared * span, "{plan}");
    }

    #[test]
    fn odd_rows_are_shifted_for_few_tokens_and_copied_for_many() {
        assert!(on_h100(DType::F16, false, [16, 4097, 4099]).main.kernel.is_shifted());
        assert_eq!(on_h100(DType::F16, false, [4095, 4097, 4099]).main.weights, Access::Repacked);
    }

    #[test]
    fn a_ragged_last_round_becomes_a_launch_of_its_own() {
        let cut = |extents| on_h100(DType::BF16, false, extents).tail.map(|(cut, _)| cut);
        assert!(matches!(cut([8480, 501, 4099]), Some(Cut::Tokens(_))));
        assert!(matches!(cut([512, 8704, 4096]), Some(Cut::Features(_))));
        assert_eq!(cut([1024, 4096, 4096]), None);
    }
}
