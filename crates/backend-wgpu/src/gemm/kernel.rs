//! The GEMM kernels, and how each is fitted to a problem and a device.

use sparsefuse_core::DType;
use sparsefuse_shaders::Shader;

use super::problem::{Access, K_GRANULE, Problem};
use crate::capabilities::{Capabilities, sum_size};
use crate::strided::CHUNK_BYTES;

#[derive(Clone, Copy, Debug)]
enum Design {
    Stream,
    Lookup,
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

/// A kernel's costs in a core's cycles, fitted to timings of random products on an H100.
#[derive(Clone, Copy, Debug)]
pub(super) struct Costs {
    /// Multiply-adds in a cycle, with 4-byte sums.
    pub(super) rate: f64,
    /// For each of a tile's sums.
    pub(super) finishing: f64,
    /// How long a workgroup waits in each turn, and how long at its start and end.
    pub(super) waits: [f64; 2],
    /// The workgroups that a core runs at once.
    pub(super) resident: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    pub(super) name: &'static str,
    design: Design,
    pub(super) costs: Costs,
}

pub(super) const KERNELS: [Kernel; 9] = [
    Kernel {
        name: "stream",
        design: Design::Stream,
        costs: Costs { rate: 58.0, finishing: 2.4, waits: [1600.0, 2100.0], resident: 6.0 },
    },
    Kernel {
        name: "lookup",
        design: Design::Lookup,
        costs: Costs { rate: 54.0, finishing: 2.4, waits: [1600.0, 2100.0], resident: 6.0 },
    },
    Kernel {
        name: "tiled-thin",
        design: Design::Tiled { tile: [16, 128], quads: [1, 1], k: 16 },
        costs: Costs { rate: 45.0, finishing: 0.6, waits: [720.0, 460.0], resident: 4.0 },
    },
    Kernel {
        name: "tiled-small",
        design: Design::Tiled { tile: [64, 64], quads: [1, 1], k: 16 },
        costs: Costs { rate: 63.0, finishing: 0.4, waits: [650.0, 770.0], resident: 3.0 },
    },
    Kernel {
        name: "tiled-large",
        design: Design::Tiled { tile: [128, 128], quads: [2, 2], k: 8 },
        costs: Costs { rate: 98.0, finishing: 0.3, waits: [1050.0, 1000.0], resident: 2.0 },
    },
    Kernel {
        name: "cooperative-tiny",
        design: Design::Cooperative { warps: [1, 1, 8], fragments: [1, 1, 1], ahead: 2 },
        costs: Costs { rate: 130.0, finishing: 4.1, waits: [700.0, 1560.0], resident: 2.0 },
    },
    Kernel {
        name: "cooperative-thin",
        design: Design::Cooperative { warps: [1, 1, 8], fragments: [1, 4, 1], ahead: 2 },
        costs: Costs { rate: 180.0, finishing: 4.1, waits: [280.0, 470.0], resident: 2.0 },
    },
    Kernel {
        name: "cooperative-small",
        design: Design::Cooperative { warps: [2, 2, 1], fragments: [2, 2, 4], ahead: 1 },
        costs: Costs { rate: 570.0, finishing: 0.8, waits: [970.0, 640.0], resident: 2.0 },
    },
    Kernel {
        name: "cooperative-large",
        design: Design::Cooperative { warps: [2, 2, 1], fragments: [4, 4, 2], ahead: 1 },
        costs: Costs { rate: 630.0, finishing: 0.1, waits: [1030.0, 15000.0], resident: 2.0 },
    },
];

/// A second buffer saves a barrier, but past this it costs more in workgroups that no longer fit a core.
const DOUBLE_BUFFER_BYTES: usize = 20 << 10;

pub(super) fn names(can: &Capabilities) -> Vec<&'static str> {
    let plain = Problem { sparse: true, ..Problem::packed(DType::F16, [1; 3], 1) };
    let runs = |kernel: &&Kernel| kernel.fit(can, &plain).is_some();
    KERNELS.iter().filter(runs).map(|kernel| kernel.name).collect()
}

/// A kernel, fitted to a problem and a device.
#[derive(Clone, Debug)]
pub(super) struct Tiling {
    pub(super) shader: Shader,
    /// Whether the factors are bound as writable. `gemm/operands.wgsl` says why.
    pub(super) pinned: bool,
    /// Rows and columns of the output.
    pub(super) tile: [usize; 2],
    /// The tiles of one workgroup.
    pub(super) teams: usize,
    /// How much of K shares one wait for memory.
    pub(super) turn_k: usize,
    /// Whether neighbouring threads lie along K, even in a transposed factor.
    pub(super) along_k: bool,
    pub(super) sizes: Vec<(&'static str, usize)>,
}

impl Kernel {
    pub(super) fn fit(&self, can: &Capabilities, problem: &Problem) -> Option<Tiling> {
        match self.design {
            Design::Stream => Some(stream(can, problem)),
            Design::Lookup => lookup(problem),
            Design::Tiled { tile, quads, k } => tiled(can, problem, tile, quads, k),
            Design::Cooperative { warps, fragments, ahead } => {
                cooperative(can, problem, warps, fragments, ahead)
            }
        }
    }
}

fn stream(can: &Capabilities, problem: &Problem) -> Tiling {
    let [_, m, n] = problem.extent;
    let tokens = if can.specialises || m == 1 { m.min(4).next_power_of_two() } else { 4 };
    let unit_k = problem.chunk() * problem.unit_chunks();
    let across = problem.access[usize::from(n >= m)] == Access::Transposed;
    let (threads, lanes) = match (problem.k / unit_k, across) {
        _ if !can.specialises => (32, 32),
        (..=16, _) => (64, 4),
        (_, true) => (256, 32),
        (..=64, _) => (128, 16),
        (256.., _) if tokens == 1 => (256, 256),
        (128.., _) => (128, 128),
        _ => (32, 32),
    };
    let narrowest = can.subgroups.map_or(1, |[narrowest, _]| narrowest.max(1));
    let sizes = vec![
        ("THREADS", threads),
        ("LANES", lanes),
        ("ACROSS", across.into()),
        ("PICKS", (problem.sparse && tokens <= 2).into()),
        ("UNIT_GROUPS", problem.chunk() / 2),
        ("SUBGROUPS", (can.subgroups.is_some() && lanes == threads).into()),
        ("MOST_SUBGROUPS", threads.div_ceil(narrowest)),
    ];
    let (tile, teams, turn_k) = ([tokens, 4], threads / lanes, lanes * unit_k);
    let along_k = !across && lanes >= 16;
    Tiling { shader: Shader::Stream, pinned: false, tile, teams, turn_k, along_k, sizes }
}

fn lookup(problem: &Problem) -> Option<Tiling> {
    let token_quads = problem.extent[1].div_ceil(4).clamp(1, 2);
    (problem.sparse && problem.dtype.size() == 2 && problem.k > 0).then(|| Tiling {
        shader: Shader::Lookup,
        pinned: true,
        tile: [4 * token_quads, 16],
        teams: 1,
        turn_k: 64 * problem.chunk(),
        along_k: true,
        sizes: vec![("THREADS", 128), ("TOKEN_QUADS", token_quads)],
    })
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
    // A thin tile waits mostly for its weights. Where K is long, it loads twice as much, a turn ahead.
    let streams = n >= 8 * m && can.specialises && problem.k >= 16 * k;
    let streams = streams && 2 * k * (m + n) * sum <= can.workgroup_bytes;
    let k = k << usize::from(streams);
    let column_quads = quads[1].div_ceil(sides);
    let threads = m / (4 * quads[0]) * tile[1] / (4 * column_quads);
    let limit = can.workgroup_bytes.min(DOUBLE_BUFFER_BYTES);
    let fits = |[buffers, padding]: &[usize; 2]| buffers * k * (m + n + padding) * sum <= limit;
    let [buffers, padding] = [[2, 4], [1, 4], [1, 0]].into_iter().find(fits)?;
    let mut sizes = staging(can, problem, [tile[0], tile[1], k], threads, streams.into());
    sizes.extend([
        ("BUFFERS", buffers),
        ("TILE_K", k),
        ("PADDING", padding),
        ("ROW_QUADS", quads[0]),
        ("COLUMN_QUADS", column_quads),
        ("UNROLL", if can.specialises { k } else { 1 }),
    ]);
    Some(Tiling {
        shader: Shader::Tiled,
        pinned: streams,
        tile,
        teams: 1,
        turn_k: k,
        along_k: false,
        sizes,
    })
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
    fragments[1] = fragments[1].div_ceil(problem.sides());
    let [m, n, k] = [0, 1, 2].map(|axis| warps[axis] * fragments[axis] * side);
    let warp_count: usize = warps.iter().product();
    let threads = warp_count * widest;
    let bytes = (m + problem.sides() * n) * (2 * k + CHUNK_BYTES) + warp_count * side * side * 4;
    if bytes > can.workgroup_bytes || threads > can.workgroup_threads {
        return None;
    }
    let ahead = if can.specialises { ahead } else { 1 };
    let mut sizes = staging(can, problem, [m, n, k], threads, ahead);
    sizes.extend(["WARPS_M", "WARPS_N", "WARPS_K"].into_iter().zip(warps));
    sizes.extend(["FRAGMENTS_M", "FRAGMENTS_N", "FRAGMENTS_K"].into_iter().zip(fragments));
    sizes.extend([
        ("BUFFERS", 1),
        ("SIDE", side),
        ("SIDE_16", (side == 16).into()),
        ("SUBGROUPS", 1),
        ("FIXED_SUBGROUPS", (narrowest == widest).into()),
        ("THREAD_QUADS", (warps[0] * warps[1] * side * side / 4).div_ceil(threads)),
    ]);
    Some(Tiling {
        shader: Shader::Cooperative,
        pinned: true,
        tile: [m, n],
        teams: 1,
        turn_k: k * ahead,
        along_k: false,
        sizes,
    })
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
    let whole_turns = |length: usize| length.is_multiple_of(k * ahead.max(1));
    let even = can.specialises && whole_turns(problem.k) && whole_turns(K_GRANULE);
    vec![
        ("THREADS", threads),
        ("TILE_CHUNKS", chunks),
        ("A_LOADS", (m * chunks).div_ceil(threads)),
        ("WEIGHT_LOADS", (n * chunks / problem.unit_chunks()).div_ceil(threads)),
        ("AHEAD", ahead),
        ("RAGGED", (!even).into()),
    ]
}
