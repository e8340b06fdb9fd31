//! One way to run a product, and the geometry that follows from it.

use std::fmt;

use sparsefuse_core::DType;

use super::kernels::{Family, Kernel, PANEL, Variant};
use super::parameters::Strided;
use super::tensor_map::TensorMap;
use super::warp_tiles;
use super::work::{Cut, Work};
use crate::device::Facts;
use crate::sparse24::block_bytes;

/// Sums per token in shared memory, with their padding.
const STAGED_PITCH: usize = PANEL + 4;
const BARRIER_BYTES: usize = 512;
/// One chunk of a persistent kernel's output.
const BUFFER_BYTES: usize = 8192;

/// How a kernel gets at an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    /// Where it lies.
    Direct,
    /// Where it lies, which is across K.
    Across,
    /// From a copy in scratch.
    Repacked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub kernel: &'static Kernel,
    pub x: Access,
    pub weights: Access,
    /// Blocks, or the stream kernel's warps, that share a tile's K.
    pub splits: usize,
    /// What each pair of a persistent kernel's blocks loads only once.
    pub shared: Option<Shared>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shared {
    X,
    Weights,
}

/// How a block divides its dynamic shared memory.
#[derive(Clone, Copy, Default)]
pub(super) struct SharedMemory {
    pub stages: usize,
    /// Output buffers of each warpgroup.
    pub buffers: usize,
    pub bytes: usize,
}

impl Plan {
    /// `kernel` with nothing shared, if it can run `work`.
    pub fn new(kernel: &'static Kernel, work: &Work) -> Option<Self> {
        let ([m, n, k], size) = (work.extents(), work.size());
        let is_f32 = work.dtype == DType::F32;
        let suits = match kernel.family {
            Family::Cluster | Family::Turns | Family::Joint | Family::Mma => size == 2,
            Family::Parts => is_f32 && !work.sparse_x,
            Family::Fma => is_f32,
            Family::Tf32 => is_f32 && work.allow_tf32,
            Family::Wide if kernel.variant == Variant::Twin => is_f32,
            Family::Wide => size > 2,
            Family::Stream => size > 2 || (!work.sparse && kernel.tokens == 1),
            Family::Direct | Family::Dots => true,
            Family::Shallow => (1..=warp_tiles::shallow_step(size)).contains(&k),
        };
        let single = work.problem.sources() == 1 && !work.sparse;
        let refuses = (k == 0 && kernel.family.is_hopper())
            || (kernel.is_boxed() && !work.suits_boxes())
            || (kernel.has_single_slabs() && work.problem.sources() > 1)
            || (kernel.is_shifted()
                && !(single && TensorMap::suits_row_classes(&work.problem.weights[0], n)));
        if !suits || refuses {
            return None;
        }
        let access = |matrices: &[Strided], rows, may_cross: bool| {
            let all = |test: &dyn Fn(&Strided) -> bool| matrices.iter().all(test);
            match kernel.family {
                family if family.has_warp_tiles() || family == Family::Stream => Access::Direct,
                Family::Mma if k == 0 || all(&|matrix| matrix.has_aligned_rows(8, 2)) => {
                    Access::Direct
                }
                Family::Mma | Family::Parts => Access::Repacked,
                _ if all(&|matrix| TensorMap::suits(matrix, rows, size)) => Access::Direct,
                _ if may_cross
                    && all(&|matrix| TensorMap::suits(&matrix.transposed(), k, size)) =>
                {
                    Access::Across
                }
                _ => Access::Repacked,
            }
        };
        let may_cross = size == 2 && !kernel.is_shifted();
        let x = match work.sparse_x {
            true => Access::Repacked,
            false => access(&[work.problem.x], m, may_cross && kernel.tokens.is_multiple_of(64)),
        };
        let weights = match kernel.family {
            Family::Parts | Family::Tf32 if work.sparse => Access::Repacked,
            _ if work.sparse || kernel.is_shifted() => Access::Direct,
            _ => access(work.weights(), n, may_cross && kernel.tokens.is_multiple_of(32)),
        };
        Some(Self { kernel, x, weights, splits: 1, shared: None })
    }

    /// Whether the product kernel itself reads 2:4 weights.
    pub fn reads_sparse(&self, work: &Work) -> bool {
        work.sparse && self.weights == Access::Direct
    }

    /// The blocks that take a tile together.
    pub fn sharers(&self) -> usize {
        1 + usize::from(self.shared.is_some())
    }

    pub fn sharers_of(&self, operand: Shared) -> usize {
        1 + usize::from(self.shared == Some(operand))
    }

    /// Tokens in a tile, over all the blocks that share its weights.
    pub fn tokens(&self) -> usize {
        self.kernel.tokens * self.sharers_of(Shared::Weights)
    }

    /// Rows of weights in a tile, over all the blocks that share its tokens.
    pub fn weight_rows(&self) -> usize {
        match self.kernel.family {
            Family::Stream => self.kernel.rows / self.splits,
            _ => self.kernel.rows * self.sharers_of(Shared::X),
        }
    }

    /// Tiles along the tokens and along the features.
    pub fn grid(&self, work: &Work) -> [usize; 2] {
        let [m, n, _] = work.extents();
        // A tile of one output takes both sets of weights.
        let features = self.weight_rows().div_ceil(work.problem.sources());
        [m.div_ceil(self.tokens()), n.div_ceil(features)]
    }

    pub fn tiles(&self, work: &Work) -> usize {
        let [down, across] = self.grid(work);
        (down * across).saturating_mul(work.batches)
    }

    /// Steps of the main loop along all of K.
    pub fn steps(&self, work: &Work) -> usize {
        let [.., k] = work.extents();
        match self.kernel.family {
            Family::Cluster | Family::Turns | Family::Joint | Family::Mma => k.div_ceil(64),
            Family::Parts => k.div_ceil(64) * 3,
            Family::Tf32 => k.div_ceil(32),
            Family::Wide | Family::Fma => k.div_ceil(128 / work.size()),
            Family::Direct => k.div_ceil(warp_tiles::direct_step(self, work.size())),
            Family::Shallow => 1,
            Family::Dots => k.div_ceil(4),
            Family::Stream => k.div_ceil(128),
        }
    }

    /// What one step of a tensor-core pipeline brings into a block's shared memory.
    pub fn stage_bytes(&self, work: &Work) -> usize {
        let slab = if self.reads_sparse(work) {
            block_bytes(2)
        } else if self.kernel.is_shifted() {
            64 * 144
        } else {
            64 * 128
        };
        128 * self.kernel.tokens + self.kernel.rows / 64 * slab
    }

    /// Blocks that one multiprocessor can hold, as the kernels' launch bounds have it.
    pub fn blocks_per_multiprocessor(&self, work: &Work) -> usize {
        let tokens = self.kernel.tokens;
        let two = match self.kernel.family {
            Family::Dots => return 6,
            Family::Turns | Family::Joint | Family::Parts | Family::Tf32 => false,
            Family::Cluster => tokens <= 64,
            Family::Mma => true,
            Family::Wide | Family::Fma => self.kernel.variant == Variant::Twin,
            Family::Direct | Family::Shallow => true,
            Family::Stream => tokens * work.size() <= 16,
        };
        1 + usize::from(two)
    }

    /// The blocks that the whole chip can hold.
    pub fn resident_blocks(&self, work: &Work, facts: &Facts) -> usize {
        facts.multiprocessors as usize * self.blocks_per_multiprocessor(work)
    }

    /// A block's share of shared memory, of which the driver keeps 1 KiB.
    pub fn shared_bytes_per_block(&self, work: &Work, facts: &Facts) -> usize {
        (facts.shared_bytes as usize + 1024) / self.blocks_per_multiprocessor(work) - 1024
    }

    /// Whether each block of a cluster kernel keeps its multiprocessor to itself, for a deeper ring.
    ///
    /// Otherwise the next kernel can start beside it, but may put two blocks on an idle
    /// multiprocessor. That costs a long block more than the early start saves.
    pub fn is_alone(&self, work: &Work, facts: &Facts) -> bool {
        let bytes = self.steps(work).div_ceil(self.splits) * self.stage_bytes(work);
        let is_long = self.kernel.tokens > 32 || bytes >= 640 << 10;
        self.tiles(work) * if is_long { 1 } else { 2 } <= self.clusters_at_once(1, facts)
    }

    /// The tiles that a cluster kernel takes at once, with `depth` blocks in each multiprocessor.
    pub fn clusters_at_once(&self, depth: usize, facts: &Facts) -> usize {
        const GROUP: usize = 16;
        let multiprocessors = facts.multiprocessors as usize;
        // A cluster of over two blocks lies within one group, and 12 of an H100's 132 are in none.
        let grouped = multiprocessors * 10 / 11;
        match self.splits {
            splits @ ..=2 => multiprocessors * depth / splits,
            splits => grouped / GROUP * (GROUP * depth / splits) + grouped % GROUP * depth / splits,
        }
        .max(1)
    }

    pub fn shared_memory(&self, work: &Work, facts: &Facts) -> SharedMemory {
        let (tokens, stage) = (self.kernel.tokens, self.stage_bytes(work));
        let staged = |tokens: usize| tokens * STAGED_PITCH * work.size().max(4);
        let share = self.shared_bytes_per_block(work, facts) - BARRIER_BYTES;
        let ring = |stages, buffers| SharedMemory {
            stages,
            buffers,
            bytes: stages * stage + 2 * buffers * BUFFER_BYTES + BARRIER_BYTES,
        };
        match self.kernel.family {
            Family::Turns | Family::Joint | Family::Parts | Family::Tf32 => {
                // A buffer for each chunk of a tile spares the epilogue any wait for its addend.
                let chunk = if self.kernel.has_single_slabs() { 64 } else { 32 };
                let chunks = if self.kernel.is_boxed() { tokens.div_ceil(chunk) } else { 2 };
                let stages_beside = |buffers: usize| (share - 2 * buffers * BUFFER_BYTES) / stage;
                let stages = stages_beside(2).min(stages_beside(chunks).max(5)).min(12);
                ring(stages, ((share - stages * stage) / (2 * BUFFER_BYTES)).min(chunks.max(2)))
            }
            Family::Cluster => {
                let useful =
                    self.steps(work).div_ceil(self.splits).max(staged(tokens).div_ceil(stage));
                let alone = self.is_alone(work, facts);
                let room = if alone { facts.shared_bytes as usize - BARRIER_BYTES } else { share };
                ring(useful.clamp(2, 16).min(room / stage), 0)
            }
            Family::Mma => ring(if tokens == 128 { 3 } else { 4 }, 0),
            Family::Wide | Family::Fma => warp_tiles::shared_memory(self, work, facts),
            Family::Direct | Family::Shallow | Family::Dots | Family::Stream => {
                SharedMemory::default()
            }
        }
    }

    /// Scratch for the sums of blocks that share tiles through global memory.
    pub fn partial_sum_bytes(&self, work: &Work, facts: &Facts) -> usize {
        if self.splits == 1 || self.kernel.family != Family::Mma {
            return warp_tiles::partial_sum_bytes(self, work, facts);
        }
        self.tiles(work) * self.splits * PANEL * self.kernel.tokens * work.size().max(4)
    }
}

/// A product as one launch, or as two where the first would leave most of its last round idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Schedule {
    /// Whether the plans are for [`Work::transposed`].
    pub transposed: bool,
    pub main: Plan,
    /// Takes what lies past the cut, and gets at its operands as `main` does.
    pub tail: Option<(Cut, Plan)>,
    /// Runs instead, if f32 operands turn out not to split into parts.
    pub exact: Option<Plan>,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.main, if self.transposed { " transposed" } else { "" })?;
        match self.tail {
            Some((Cut::Tokens(row), tail)) => write!(f, "; from row {row}, {tail}"),
            Some((Cut::Features(column), tail)) => write!(f, "; from column {column}, {tail}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kernel.name)?;
        if self.splits > 1 {
            write!(f, " splits={}", self.splits)?;
        }
        match self.shared {
            Some(Shared::X) => f.write_str(" shares=a")?,
            Some(Shared::Weights) => f.write_str(" shares=b")?,
            None => {}
        }
        for (name, access) in [("a", self.x), ("b", self.weights)] {
            match access {
                Access::Direct => {}
                Access::Across => write!(f, " {name}=across")?,
                Access::Repacked => write!(f, " {name}=repacked")?,
            }
        }
        Ok(())
    }
}
