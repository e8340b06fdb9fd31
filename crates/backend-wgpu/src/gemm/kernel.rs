//! The GEMM kernels, and the model that picks one and a split of K for a product.

use std::fmt;

use sparsefuse_core::{DType, Error, Result};
use sparsefuse_shaders::{Constant, Shader};

use crate::capabilities::{Capabilities, sum_size};
use crate::strided::{CHUNK_BYTES, Extent};

/// Splits of K start at multiples of this, which suits every tile and the 2:4 storage.
pub(super) const K_GRANULE: usize = 256;
/// No workgroup sums more of K, so that none runs for long.
const LONGEST_SPLIT: usize = 1 << 15;

#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub(super) dtype: DType,
    /// Batches, M and N.
    pub(super) extent: Extent,
    pub(super) k: usize,
    pub(super) sparse: bool,
    pub(super) gated: bool,
}

impl Problem {
    pub(super) fn sides(&self) -> usize {
        1 + usize::from(self.gated)
    }

    /// Elements in a chunk.
    pub(super) fn chunk(&self) -> usize {
        CHUNK_BYTES / self.dtype.size()
    }

    /// Dense chunks that one load of weights stands for.
    fn unit_chunks(&self) -> usize {
        1 + usize::from(self.sparse)
    }
}

#[derive(Clone, Copy, Debug)]
enum Design {
    Stream,
    /// `quads` is each thread's share of the tile, in fours. `k` is for 4-byte sums.
    Tiled {
        tile: [usize; 2],
        quads: [usize; 2],
        k: usize,
    },
    /// Along M, N and K: the subgroups, and the fragments of each.
    Cooperative {
        warps: [usize; 3],
        fragments: [usize; 3],
        ahead: usize,
    },
}

#[derive(Clone, Copy, Debug)]
struct Kernel {
    name: &'static str,
    design: Design,
    /// A core's cycles for each weight of a tile, whatever the number of tokens.
    staging: f64,
    /// Multiply-adds in a core's cycle beyond that.
    rate: f64,
    /// The workgroups that a core needs for that rate.
    groups_per_core: f64,
}

const KERNELS: [Kernel; 7] = [
    Kernel {
        name: "stream",
        design: Design::Stream,
        staging: 0.08,
        rate: 70.0,
        groups_per_core: 8.0,
    },
    Kernel {
        name: "tiled-thin",
        design: Design::Tiled { tile: [16, 128], quads: [1, 1], k: 16 },
        staging: 0.1,
        rate: 60.0,
        groups_per_core: 3.0,
    },
    Kernel {
        name: "tiled-small",
        design: Design::Tiled { tile: [64, 64], quads: [1, 1], k: 16 },
        staging: 0.1,
        rate: 62.0,
        groups_per_core: 3.0,
    },
    Kernel {
        name: "tiled-large",
        design: Design::Tiled { tile: [128, 128], quads: [2, 2], k: 8 },
        staging: 0.1,
        rate: 90.0,
        groups_per_core: 1.5,
    },
    Kernel {
        name: "cooperative-thin",
        design: Design::Cooperative { warps: [1, 1, 4], fragments: [1, 2, 1], ahead: 4 },
        staging: 0.15,
        rate: 500.0,
        groups_per_core: 3.5,
    },
    Kernel {
        name: "cooperative-small",
        design: Design::Cooperative { warps: [2, 2, 1], fragments: [2, 2, 4], ahead: 2 },
        staging: 0.15,
        rate: 500.0,
        groups_per_core: 2.0,
    },
    Kernel {
        name: "cooperative-large",
        design: Design::Cooperative { warps: [2, 4, 1], fragments: [4, 2, 4], ahead: 2 },
        staging: 0.1,
        rate: 700.0,
        groups_per_core: 1.0,
    },
];

/// A second buffer saves a barrier, but past this it costs more in workgroups that no longer fit a core.
const DOUBLE_BUFFER_BYTES: usize = 20 << 10;

pub(super) fn names(can: &Capabilities) -> Vec<&'static str> {
    let plain = Problem { dtype: DType::F16, extent: [1; 3], k: 1, sparse: false, gated: false };
    let runs = |kernel: &&Kernel| kernel.design.fit(can, &plain).is_some();
    KERNELS.iter().filter(runs).map(|kernel| kernel.name).collect()
}

/// A design, fitted to a problem and a device.
#[derive(Clone, Debug)]
pub(super) struct Tiling {
    pub(super) shader: Shader,
    /// Whether the operands are bound as writable. `gemm/operands.wgsl` says why.
    pub(super) pinned: bool,
    /// Rows and columns of the output.
    pub(super) tile: [usize; 2],
    /// A tile's start and end cost as much as this much of K.
    overhead_k: usize,
    sizes: Vec<(&'static str, usize)>,
}

// A driver on the CPU takes seconds to compile long straight code, so it gets less unrolling and
// fewer variants.
impl Design {
    fn fit(self, can: &Capabilities, problem: &Problem) -> Option<Tiling> {
        match self {
            Self::Stream => Some(stream(can, problem)),
            Self::Tiled { tile, quads, k } => tiled(can, problem, tile, quads, k),
            Self::Cooperative { warps, fragments, ahead } => {
                cooperative(can, problem, warps, fragments, ahead)
            }
        }
    }
}

fn stream(can: &Capabilities, problem: &Problem) -> Tiling {
    let tokens = problem.extent[1].min(4).next_power_of_two();
    let units = problem.k / problem.chunk() / problem.unit_chunks();
    let threads = match (can.hardware, units, tokens) {
        (false, ..) | (_, ..128, _) => 32,
        (_, 256.., 1) => 256,
        _ => 128,
    };
    let narrowest = can.subgroups.map_or(1, |[narrowest, _]| narrowest.max(1));
    let sizes = vec![
        ("THREADS", threads),
        ("PICKS", (problem.sparse && tokens <= 2).into()),
        ("UNIT_GROUPS", problem.chunk() / 2),
        ("SUBGROUPS", can.subgroups.is_some().into()),
        ("MOST_SUBGROUPS", threads.div_ceil(narrowest)),
    ];
    // Each thread's part in the final sum costs about a quarter of a load.
    let overhead_k = threads * problem.chunk() / 4;
    Tiling { shader: Shader::Stream, pinned: false, tile: [tokens, 4], overhead_k, sizes }
}

fn tiled(
    can: &Capabilities,
    problem: &Problem,
    [m, n]: [usize; 2],
    quads: [usize; 2],
    k: usize,
) -> Option<Tiling> {
    let (sum, sides) = (sum_size(problem.dtype), problem.sides());
    let (tile, k) = ([m, n / sides], (k * 4 / sum).max(2 * problem.chunk()));
    let column_quads = quads[1].div_ceil(sides);
    let threads = m / (4 * quads[0]) * tile[1] / (4 * column_quads);
    let limit = can.workgroup_bytes.min(DOUBLE_BUFFER_BYTES);
    let fits = |[buffers, padding]: &[usize; 2]| buffers * k * (m + n + padding) * sum <= limit;
    let [buffers, padding] = [[2, 4], [1, 4], [1, 0]].into_iter().find(fits)?;
    let mut sizes = staging(can, problem, [tile[0], tile[1], k], threads, 0);
    sizes.extend([
        ("BUFFERS", buffers),
        ("TILE_K", k),
        ("PADDING", padding),
        ("ROW_QUADS", quads[0]),
        ("COLUMN_QUADS", column_quads),
        ("UNROLL", if can.hardware { k } else { 1 }),
    ]);
    Some(Tiling { shader: Shader::Tiled, pinned: false, tile, overhead_k: 64, sizes })
}

fn cooperative(
    can: &Capabilities,
    problem: &Problem,
    warps: [usize; 3],
    mut fragments: [usize; 3],
    ahead: usize,
) -> Option<Tiling> {
    let side = can.fragment_side.filter(|_| problem.dtype == DType::F16)?;
    let [narrowest, widest] = can.subgroups?;
    fragments[1] /= problem.sides();
    let [m, n, k] = [0, 1, 2].map(|axis| warps[axis] * fragments[axis] * side);
    let warp_count: usize = warps.iter().product();
    let threads = warp_count * widest;
    let bytes = (m + problem.sides() * n) * (2 * k + CHUNK_BYTES) + warp_count * side * side * 4;
    if bytes > can.workgroup_bytes || threads > can.workgroup_threads {
        return None;
    }
    let (ahead, batch) = if can.hardware { (ahead, 4) } else { (ahead / 2, 1) };
    let mut sizes = staging(can, problem, [m, n, k], threads, ahead);
    sizes.extend(["WARPS_M", "WARPS_N", "WARPS_K"].into_iter().zip(warps));
    sizes.extend(["FRAGMENTS_M", "FRAGMENTS_N", "FRAGMENTS_K"].into_iter().zip(fragments));
    sizes.extend([
        ("BUFFERS", 1),
        ("SIDE", side),
        ("SIDE_16", (side == 16).into()),
        ("BATCH", batch.min(fragments[0] * fragments[1])),
        ("SUBGROUPS", 1),
        ("FIXED_SUBGROUPS", (narrowest == widest).into()),
        ("THREAD_QUADS", (warps[0] * warps[1] * side * side / 4).div_ceil(threads)),
    ]);
    Some(Tiling { shader: Shader::Cooperative, pinned: true, tile: [m, n], overhead_k: 256, sizes })
}

/// The sizes of `gemm/stage.wgsl`.
fn staging(
    can: &Capabilities,
    problem: &Problem,
    [m, n, k]: [usize; 3],
    threads: usize,
    ahead: usize,
) -> Vec<(&'static str, usize)> {
    let chunks = k / problem.chunk();
    let even = can.hardware && problem.k.is_multiple_of(k * ahead.max(1));
    vec![
        ("THREADS", threads),
        ("TILE_CHUNKS", chunks),
        ("A_LOADS", (m * chunks).div_ceil(threads)),
        ("WEIGHT_LOADS", (n * chunks / problem.unit_chunks()).div_ceil(threads)),
        ("AHEAD", ahead),
        ("RAGGED", (!even).into()),
    ]
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) problem: Problem,
    name: &'static str,
    pub(super) tiling: Tiling,
    /// Each workgroup's share of K: a multiple of [`K_GRANULE`].
    pub(super) split_k: usize,
    cycles: f64,
}

impl Plan {
    pub(super) fn choose(
        can: &Capabilities,
        problem: Problem,
        forced: Option<&str>,
    ) -> Result<Self> {
        can.element(problem.dtype)?;
        let allowed = KERNELS.iter().filter(|kernel| forced.is_none_or(|name| name == kernel.name));
        let plans = allowed.filter_map(|kernel| Self::new(can, problem, kernel));
        plans.min_by(|left, right| left.cycles.total_cmp(&right.cycles)).ok_or_else(|| {
            let name = forced.unwrap_or("any");
            Error::Unsupported(format!("kernel {name} cannot multiply {}", problem.dtype))
        })
    }

    fn new(can: &Capabilities, problem: Problem, kernel: &Kernel) -> Option<Self> {
        let tiling = kernel.design.fit(can, &problem)?;
        let granules = problem.k.div_ceil(K_GRANULE).max(1);
        let shares = (0..8).map(|halvings| granules.div_ceil(1 << halvings) * K_GRANULE);
        let timed = shares
            .map(|share| share.min(LONGEST_SPLIT))
            .map(|split_k| (split_k, cycles(can, &problem, kernel, &tiling, split_k)));
        let (split_k, cycles) = timed.min_by(|left, right| left.1.total_cmp(&right.1))?;
        Some(Self { problem, name: kernel.name, tiling, split_k, cycles })
    }

    /// The constants of the kernel itself, beyond those of the epilogue.
    pub(super) fn constants(&self) -> impl Iterator<Item = Constant> {
        let shared = [
            ("TILE_M", self.tiling.tile[0]),
            ("TILE_N", self.tiling.tile[1]),
            ("SPARSE", self.problem.sparse.into()),
            ("UNIT_CHUNKS", self.problem.unit_chunks()),
        ];
        shared
            .into_iter()
            .chain(self.tiling.sizes.iter().copied())
            .map(|(name, size)| (name, size as u32))
    }
}

/// The busiest core's cycles. A workgroup takes the longer of its arithmetic and its reads, a core
/// with too few workgroups waits on memory, and a split K adds a pass over the partial sums.
fn cycles(
    can: &Capabilities,
    problem: &Problem,
    kernel: &Kernel,
    tiling: &Tiling,
    split_k: usize,
) -> f64 {
    const BYTES_PER_CYCLE: f64 = 13.0;
    const DISPATCH_CYCLES: f64 = 8000.0;

    let ([batches, rows, columns], [m, n]) = (problem.extent, tiling.tile);
    let splits = problem.k.div_ceil(split_k).max(1) as f64;
    let tiles = batches as f64 * rows.div_ceil(m) as f64 * columns.div_ceil(n) as f64;
    let per_core = (tiles * splits / can.cores as f64).ceil();
    let weights = (n * problem.sides() * (split_k.min(problem.k) + tiling.overhead_k)) as f64;
    let weight_bytes = problem.dtype.size() as f64 * if problem.sparse { 0.5625 } else { 1.0 };
    let reading = weight_bytes / BYTES_PER_CYCLE / rows.div_ceil(m).min(3) as f64;
    let occupancy = (per_core / kernel.groups_per_core).min(1.0).sqrt();
    let product =
        per_core * weights * (kernel.staging + m as f64 / kernel.rate).max(reading) / occupancy;
    if splits == 1.0 {
        return product;
    }
    let sum_bytes = tiles * (m.min(rows) * n * problem.sides() * sum_size(problem.dtype)) as f64;
    product + DISPATCH_CYCLES + splits * (40.0 + sum_bytes / BYTES_PER_CYCLE / can.cores as f64)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n] = self.tiling.tile;
        let splits = self.problem.k.div_ceil(self.split_k).max(1);
        write!(f, "{} tile={m}x{n} splits={splits}", self.name)
    }
}

#[cfg(test)]
mod tests {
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
        cores: 128,
        dispatch_work: 1 << 37,
    };

    #[test]
    fn the_kernel_follows_the_shape() {
        let cases = [
            (DType::F16, [1, 14336, 4096], "stream tile=1x4 splits=1"),
            (DType::F16, [1, 4096, 4096], "stream tile=1x4 splits=1"),
            (DType::F16, [4, 14336, 4096], "stream tile=4x4 splits=1"),
            (DType::F16, [16, 14336, 4096], "cooperative-thin tile=16x32 splits=1"),
            (DType::F16, [4096, 4096, 4096], "cooperative-large tile=128x128 splits=1"),
            (DType::F32, [4096, 4096, 4096], "tiled-large tile=128x128 splits=1"),
        ];
        for (dtype, [m, n, k], expected) in cases {
            for sparse in [false, true] {
                let problem = Problem { dtype, extent: [1, m, n], k, sparse, gated: false };
                let plan = Plan::choose(&DISCRETE, problem, None).unwrap();
                assert_eq!(plan.to_string(), expected, "{problem:?}");
            }
        }
    }
}
