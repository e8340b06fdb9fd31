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
    Stream {
        quads: usize,
        threads: usize,
        unroll: usize,
    },
    /// `quads` is each thread's share of the tile, in fours. `k` is for 4-byte sums.
    Tiled {
        tile: [usize; 2],
        quads: [usize; 2],
        k: usize,
        unroll: usize,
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
    /// Multiply-adds in a core's cycle, at best.
    rate: f64,
    /// The workgroups that a core needs for that.
    groups_per_core: f64,
}

const KERNELS: [Kernel; 7] = [
    Kernel {
        name: "stream",
        design: Design::Stream { quads: 1, threads: 64, unroll: 0 },
        rate: 50.0,
        groups_per_core: 8.0,
    },
    Kernel {
        name: "tiled-thin",
        design: Design::Tiled { tile: [16, 128], quads: [1, 1], k: 16, unroll: 8 },
        rate: 45.0,
        groups_per_core: 4.0,
    },
    Kernel {
        name: "tiled-small",
        design: Design::Tiled { tile: [64, 64], quads: [1, 1], k: 16, unroll: 8 },
        rate: 60.0,
        groups_per_core: 3.0,
    },
    Kernel {
        name: "tiled-large",
        design: Design::Tiled { tile: [128, 128], quads: [2, 2], k: 16, unroll: 8 },
        rate: 90.0,
        groups_per_core: 2.0,
    },
    Kernel {
        name: "cooperative-thin",
        design: Design::Cooperative { warps: [1, 1, 8], fragments: [1, 4, 1], ahead: 2 },
        rate: 250.0,
        groups_per_core: 2.0,
    },
    Kernel {
        name: "cooperative-small",
        design: Design::Cooperative { warps: [2, 2, 1], fragments: [2, 2, 4], ahead: 1 },
        rate: 400.0,
        groups_per_core: 3.0,
    },
    Kernel {
        name: "cooperative-large",
        design: Design::Cooperative { warps: [2, 2, 1], fragments: [4, 4, 4], ahead: 1 },
        rate: 650.0,
        groups_per_core: 2.0,
    },
];

pub(super) fn names(can: &Capabilities) -> Vec<&'static str> {
    let plain = Problem { dtype: DType::F16, extent: [1; 3], k: 1, sparse: false, gated: false };
    let runs = |kernel: &&Kernel| kernel.design.fit(can, &plain).is_some();
    KERNELS.iter().filter(runs).map(|kernel| kernel.name).collect()
}

/// A design, fitted to a problem and a device.
#[derive(Clone, Debug)]
pub(super) struct Tiling {
    pub(super) shader: Shader,
    /// Rows and columns of the output.
    pub(super) tile: [usize; 2],
    sizes: Vec<(&'static str, usize)>,
}

impl Design {
    fn fit(self, can: &Capabilities, problem: &Problem) -> Option<Tiling> {
        let sides = problem.sides();
        match self {
            Self::Stream { quads, threads, unroll } => {
                let tile = [problem.extent[1].next_power_of_two().min(4), 4 * quads];
                let narrowest = can.subgroups.map_or(1, |[narrowest, _]| narrowest);
                let sizes = vec![
                    ("THREADS", threads),
                    ("COLUMN_QUADS", quads),
                    ("PIPELINED", unroll),
                    ("PICKS", (problem.sparse && tile[0] == 1).into()),
                    ("UNIT_GROUPS", problem.chunk() / 2),
                    ("SUBGROUPS", can.subgroups.is_some().into()),
                    ("MOST_SUBGROUPS", threads.div_ceil(narrowest.max(1))),
                ];
                Some(Tiling { shader: Shader::Stream, tile, sizes })
            }
            Self::Tiled { tile: [m, n], quads, k, unroll } => {
                let sum = sum_size(problem.dtype);
                let (tile, k) = ([m, n / sides], k * 4 / sum);
                let column_quads = quads[1].div_ceil(sides);
                let threads = m / (4 * quads[0]) * tile[1] / (4 * column_quads);
                let fits = |[buffers, padding]: &[usize; 2]| {
                    buffers * k * (m + n + padding) * sum <= can.workgroup_bytes
                };
                let [buffers, padding] = [[2, 4], [1, 4], [1, 0]].into_iter().find(fits)?;
                let mut sizes = staging(problem, tile, k, threads, buffers, 1);
                sizes.extend([
                    ("TILE_K", k),
                    ("PADDING", padding),
                    ("ROW_QUADS", quads[0]),
                    ("COLUMN_QUADS", column_quads),
                    // A driver on the CPU takes seconds to compile long straight code.
                    ("UNROLL", if can.hardware { unroll.min(k) } else { 1 }),
                ]);
                Some(Tiling { shader: Shader::Tiled, tile, sizes })
            }
            Self::Cooperative { warps, mut fragments, ahead } => {
                let side = can.fragment_side.filter(|_| problem.dtype == DType::F16)?;
                let [narrowest, widest] = can.subgroups?;
                fragments[1] /= sides;
                let [m, n, k] = [0, 1, 2].map(|axis| warps[axis] * fragments[axis] * side);
                let warp_count: usize = warps.iter().product();
                let threads = warp_count * widest;
                let landing = warp_count * side * side * 4;
                let fits = |buffers: &usize| {
                    buffers * (m + sides * n) * (2 * k + CHUNK_BYTES) + landing
                        <= can.workgroup_bytes
                };
                let buffers =
                    [2, 1].into_iter().find(fits).filter(|_| threads <= can.workgroup_threads)?;
                let mut sizes = staging(problem, [m, n], k, threads, buffers, ahead);
                sizes.extend(["WARPS_M", "WARPS_N", "WARPS_K"].into_iter().zip(warps));
                sizes.extend(
                    ["FRAGMENTS_M", "FRAGMENTS_N", "FRAGMENTS_K"].into_iter().zip(fragments),
                );
                sizes.extend([
                    ("SIDE", side),
                    ("SIDE_16", (side == 16).into()),
                    ("SUBGROUPS", 1),
                    ("FIXED_SUBGROUPS", (narrowest == widest).into()),
                    ("THREAD_QUADS", (warps[0] * warps[1] * side * side / 4).div_ceil(threads)),
                ]);
                Some(Tiling { shader: Shader::Cooperative, tile: [m, n], sizes })
            }
        }
    }
}

/// The sizes of `gemm/stage.wgsl`.
fn staging(
    problem: &Problem,
    [m, n]: [usize; 2],
    k: usize,
    threads: usize,
    buffers: usize,
    ahead: usize,
) -> Vec<(&'static str, usize)> {
    let chunks = k / problem.chunk();
    vec![
        ("THREADS", threads),
        ("TILE_CHUNKS", chunks),
        ("A_LOADS", (m * chunks).div_ceil(threads)),
        ("WEIGHT_LOADS", (n * chunks / problem.unit_chunks()).div_ceil(threads)),
        ("BUFFERS", buffers),
        ("AHEAD", ahead),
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
            .map(|split_k| (split_k, cycles(can, &problem, kernel, tiling.tile, split_k)));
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
    [m, n]: [usize; 2],
    split_k: usize,
) -> f64 {
    const BYTES_PER_CYCLE: f64 = 13.0;
    const DISPATCH_CYCLES: f64 = 5000.0;
    /// A tile's start and end cost as much as this much of K.
    const OVERHEAD_K: usize = 64;

    let [batches, rows, columns] = problem.extent;
    let splits = problem.k.div_ceil(split_k).max(1) as f64;
    let tiles = batches as f64 * rows.div_ceil(m) as f64 * columns.div_ceil(n) as f64;
    let per_core = (tiles * splits / can.cores as f64).ceil();
    // A stream's threads each take a slice of K, so a short K leaves most of them idle.
    let overhead = match kernel.design {
        Design::Stream { threads, .. } => threads * problem.chunk(),
        _ => OVERHEAD_K,
    };
    let weights = (n * problem.sides() * (split_k.min(problem.k) + overhead)) as f64;
    let weight_bytes = problem.dtype.size() as f64 * if problem.sparse { 0.5625 } else { 1.0 };
    let reading = weight_bytes / BYTES_PER_CYCLE / rows.div_ceil(m).min(3) as f64;
    let occupancy = (per_core / kernel.groups_per_core).min(1.0).sqrt();
    let product = per_core * weights * (m as f64 / kernel.rate).max(reading) / occupancy;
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
