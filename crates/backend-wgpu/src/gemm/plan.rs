//! The model that picks, for a product, a kernel, a split of K, and which factors to copy.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use sparsefuse_core::{Error, Result};
use sparsefuse_shaders::Constant;

use super::kernel::{Costs, KERNELS, Kernel, Tiling};
use super::problem::{Access, K_GRANULE, Problem};
use crate::capabilities::{Capabilities, sum_size};
use crate::device::lock;

/// No workgroup sums more of K, so that none runs for long.
const LONGEST_SPLIT: usize = 1 << 15;
const MOST_KEPT_PLANS: usize = 1024;

/// Recent choices, since making one takes as long as a small product.
#[derive(Default)]
pub(crate) struct Plans(Mutex<HashMap<Problem, Arc<Plan>>>);

impl Plans {
    pub(super) fn get(
        &self,
        can: &Capabilities,
        problem: Problem,
        forced: Option<&str>,
    ) -> Result<Arc<Plan>> {
        if forced.is_some() {
            return Plan::choose(can, problem, forced).map(Arc::new);
        }
        let mut plans = lock(&self.0);
        if let Some(plan) = plans.get(&problem) {
            return Ok(Arc::clone(plan));
        }
        if plans.len() == MOST_KEPT_PLANS {
            plans.clear();
        }
        let plan = Arc::new(Plan::choose(can, problem, None)?);
        plans.insert(problem, Arc::clone(&plan));
        Ok(plan)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// As the kernel sees it: flipped or not, and with the copies decided.
    pub(super) problem: Problem,
    pub(super) flipped: bool,
    name: &'static str,
    pub(super) tiling: Tiling,
    /// Each workgroup's share of K: a multiple of [`K_GRANULE`].
    pub(super) split_k: usize,
    cycles: f64,
}

/// `problem` with each choice of the loose factors that are copied.
fn with_copies(problem: Problem) -> impl Iterator<Item = Problem> {
    let [a, weights] = problem.access.map(|access| {
        [access, Access::Copied].into_iter().take(1 + usize::from(access.is_loose()))
    });
    a.flat_map(move |a| weights.clone().map(move |it| Problem { access: [a, it], ..problem }))
}

impl Plan {
    fn choose(can: &Capabilities, problem: Problem, forced: Option<&str>) -> Result<Self> {
        can.element(problem.dtype)?;
        let mut plans = Vec::new();
        for kernel in KERNELS.iter().filter(|it| forced.is_none_or(|name| name == it.name)) {
            for (flipped, turned) in [(false, Some(problem)), (true, problem.flipped())] {
                let ways = turned.into_iter().flat_map(with_copies);
                plans.extend(ways.filter_map(|way| Self::new(can, way, flipped, kernel)));
            }
        }
        plans.into_iter().min_by(|left, right| left.cycles.total_cmp(&right.cycles)).ok_or_else(
            || {
                let name = forced.unwrap_or("any");
                Error::Unsupported(format!("kernel {name} cannot multiply {}", problem.dtype))
            },
        )
    }

    fn new(can: &Capabilities, problem: Problem, flipped: bool, kernel: &Kernel) -> Option<Self> {
        let tiling = kernel.fit(can, &problem)?;
        let granules = problem.k.div_ceil(K_GRANULE).max(1);
        let shares = (0..10).map(|halvings| granules.div_ceil(1 << halvings) * K_GRANULE);
        let timed = shares
            .map(|share| share.min(LONGEST_SPLIT))
            .map(|split_k| (split_k, cycles(can, &problem, kernel.costs, &tiling, split_k)));
        let (split_k, cycles) = timed.min_by(|left, right| left.1.total_cmp(&right.1))?;
        Some(Self { problem, flipped, name: kernel.name, tiling, split_k, cycles })
    }

    /// The constants of the kernel itself, beyond those of the epilogue.
    pub(super) fn constants(&self) -> impl Iterator<Item = Constant> {
        let shared = [
            ("TILE_M", self.tiling.tile[0]),
            ("TILE_N", self.tiling.tile[1]),
            ("SPARSE", self.problem.sparse.into()),
            ("UNIT_CHUNKS", self.problem.unit_chunks()),
            ("LOOSE_A", self.problem.access[0].is_loose().into()),
            ("LOOSE_WEIGHTS", self.problem.access[1].is_loose().into()),
        ];
        shared
            .into_iter()
            .chain(self.tiling.sizes.iter().copied())
            .map(|(name, size)| (name, size as u32))
    }
}

/// What a core gets of memory's bandwidth.
const BYTES_PER_CYCLE: f64 = 12.6;
/// A further dispatch on the device, and the least that a call with one takes on the host.
const DISPATCH_CYCLES: f64 = 4800.0;
const HOST_CYCLES: f64 = 25000.0;
/// What an element costs beyond [`Costs`], if it is gathered, and if it is moved apart from others.
const GATHERING: f64 = 0.25;
const SCATTERING: f64 = 1.0;

/// The busiest core's cycles. The product is bound by arithmetic, by the waits of the workgroups that
/// run at once, or by memory. A copy of a factor and a split of K each add a pass over memory.
fn cycles(
    can: &Capabilities,
    problem: &Problem,
    costs: Costs,
    tiling: &Tiling,
    split_k: usize,
) -> f64 {
    let ([batches, rows, columns], [m, n]) = (problem.extent, tiling.tile);
    let (cores, sides, size) = (can.cores as f64, problem.sides(), problem.dtype.size() as f64);
    let splits = problem.k.div_ceil(split_k).max(1) as f64;
    let tiles = batches as f64 * rows.div_ceil(m) as f64 * columns.div_ceil(n) as f64;
    let groups = (tiles * splits / tiling.teams as f64 / cores).ceil();
    let turns = split_k.min(problem.k).div_ceil(tiling.turn_k) as f64;

    let gathered = [m, n * sides].into_iter().zip(problem.access).filter(|it| it.1.is_loose());
    let gathering = gathered.map(|(rows, access)| match access {
        Access::Transposed if tiling.along_k => rows as f64 * SCATTERING,
        _ => rows as f64 * GATHERING,
    });
    let gathering: f64 = gathering.sum();
    let (sums, sum_bytes) = ((m * n * sides) as f64, sum_size(problem.dtype) as f64);
    let column = gathering + sums * sum_bytes / 4.0 / costs.rate;
    let tile = turns * tiling.turn_k as f64 * column + sums * costs.finishing;
    let arithmetic = groups * tiling.teams as f64 * tile;
    let turn_wait = costs.waits[0] + gathering * (tiling.teams * tiling.turn_k) as f64;
    let waits = (groups / costs.resident).ceil() * (turns * turn_wait + costs.waits[1]);

    let pass = |bytes: f64| bytes / BYTES_PER_CYCLE / cores;
    let factor_bytes = |rows: f64| batches as f64 * rows * problem.k as f64 * size;
    let kept = if problem.sparse { 0.5 + 0.125 / size } else { 1.0 };
    let factors = [rows as f64, columns as f64 * sides as f64 * kept].map(factor_bytes);
    let outputs = batches as f64 * rows as f64 * columns as f64;
    let memory = pass(factors[0] + factors[1] + outputs * size);

    let mut cycles = arithmetic.hypot(waits).hypot(memory);
    if !problem.out_runs[1] {
        cycles += outputs * SCATTERING / cores;
    }
    let copied = factors.into_iter().zip(problem.access).filter(|it| it.1 == Access::Copied);
    let copies = copied.map(|(bytes, _)| pass(3.0 * bytes));
    let sum = splits * (135.0 + pass(outputs * sides as f64 * sum_bytes));
    let mut host = 0.0;
    for further in copies.chain((splits > 1.0).then_some(sum)) {
        cycles += DISPATCH_CYCLES + further;
        host += HOST_CYCLES;
    }
    cycles.max(host)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n] = self.tiling.tile;
        let splits = self.problem.k.div_ceil(self.split_k).max(1);
        write!(f, "{} tile={m}x{n} splits={splits}", self.name)?;
        let mut access = self.problem.access;
        if self.flipped {
            f.write_str(" flipped")?;
            access.reverse();
        }
        let factors = ["a", "b"].into_iter().zip(access);
        factors.filter(|it| it.1 != Access::Chunks).try_for_each(|(name, access)| {
            write!(f, " {name}={}", if access.is_loose() { "gathered" } else { "copied" })
        })
    }
}

#[cfg(test)]
mod tests {
    use sparsefuse_core::DType;

    use super::*;

    const DISCRETE: Capabilities = Capabilities {
        f64: true,
        immediates: true,
        subgroups: Some([32, 32]),
        fragment_side: Some(16),
        storage_bindings: 32,
        workgroup_bytes: 48 << 10,
        workgroup_threads: 1024,
        groups_per_dimension: 65535,
        binding_bytes: 1 << 30,
        buffer_bytes: 1 << 34,
        hardware: true,
        specialises: true,
        cores: 128,
        dispatch_work: 1 << 37,
    };

    #[test]
    fn the_kernel_follows_the_shape() {
        let cases = [
            (DType::F16, [1, 14336, 4096], "stream tile=1x4 splits=1"),
            (DType::F16, [1, 4096, 4096], "stream tile=1x4 splits=1"),
            (DType::F16, [2, 14336, 4096], "stream tile=2x4 splits=1"),
            (DType::F16, [16, 14336, 4096], "cooperative-thin tile=16x64 splits=1"),
            (DType::F16, [4096, 4096, 4096], "cooperative-large tile=128x128 splits=1"),
            (DType::BF16, [4096, 4096, 4096], "tiled-large tile=128x128 splits=1"),
            (DType::BF16, [1, 4096, 4096], "stream tile=1x4 splits=1"),
            (DType::F32, [4096, 4096, 4096], "tiled-large tile=128x128 splits=1"),
        ];
        for (dtype, [m, n, k], expected) in cases {
            for sparse in [false, true] {
                let problem = Problem { sparse, ..Problem::packed(dtype, [1, m, n], k) };
                let plan = Plan::choose(&DISCRETE, problem, None).unwrap();
                assert_eq!(plan.to_string(), expected, "{problem:?}");
            }
        }
    }

    #[test]
    fn a_few_tokens_look_up_2_4_weights_unless_matrix_units_take_them() {
        for m in [8, 16] {
            for (dtype, kernel) in [(DType::BF16, "lookup"), (DType::F16, "cooperative-thin")] {
                let dense = Problem::packed(dtype, [1, m, 14336], 4096);
                let plan =
                    Plan::choose(&DISCRETE, Problem { sparse: true, ..dense }, None).unwrap();
                assert_eq!(plan.name, kernel, "{m} tokens of {dtype}");
            }
        }
    }

    #[test]
    fn a_transposed_factor_is_not_gathered_along_k_by_many_tiles() {
        let access = [Access::Transposed, Access::Chunks];
        let packed = Problem::packed(DType::F32, [1, 64, 128], 3008);
        let plan =
            Plan::choose(&DISCRETE, Problem { access, sparse: true, ..packed }, None).unwrap();
        assert!(!plan.tiling.along_k || plan.problem.access[0] == Access::Copied, "{plan}");
    }

    #[test]
    fn a_loose_factor_is_copied_only_if_many_tiles_read_it() {
        for (m, expected) in [(1, "b=gathered"), (4096, "b=copied")] {
            let access = [Access::Chunks, Access::Transposed];
            let problem = Problem { access, ..Problem::packed(DType::F16, [1, m, 8192], 4096) };
            let plan = Plan::choose(&DISCRETE, problem, None).unwrap().to_string();
            assert!(plan.ends_with(expected), "{plan}");
        }
    }
}
