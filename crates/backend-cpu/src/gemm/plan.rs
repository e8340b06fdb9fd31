//! How a product is cut into blocks, and which operands are copied on the way.
//!
//! The loop nest knows two sides. *Lanes* fill the vectors, and *rows* are broadcast. The lanes are
//! the output's columns and the rows are tokens, except under [`Method::Gather24`], which swaps them.

use std::fmt;

use sparsefuse_core::{Activation, DType, Result};

use super::choice::choose;
use super::kernel_set::{Family, KernelSet, Method};
use super::kernels::GATHER_DEPTH;
use super::problem::{Problem, Source};
use super::split::Split;
use super::tasks;
use crate::simd::{LINE, favours_16_bits};
use crate::sparse24::Chunk;

/// What the first-level cache holds with ease.
const NEAR_BYTES: usize = 32 << 10;
/// Up to this many strips of rows, memory delivers weights about as fast as they are used.
const FEW_STRIPS: usize = 12;
/// Up to this many strips, a copy of the weights costs more than reading them awkwardly.
const CHEAP_STRIPS: usize = 4;
/// Rows that are transposed together: whole vectors, and whole strips of any kernel.
const TRANSPOSED_BAND: usize = 48;
/// A block of K must start where a chunk of 2:4 weights does, in any type.
const DEEPEST_CHUNK: usize = Chunk::new(DType::F64).depth();

/// How the panels reach the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Feed {
    /// Packed into scratch memory, a block at a time.
    Copied,
    /// From where they lie, and then from cache so often that fetching them does not matter.
    Cached,
    /// From memory, in runs along K.
    Streamed,
    /// From memory, a few long rows of `[K, N]` weights at a time.
    Swept,
}

pub struct Plan {
    pub set: &'static KernelSet,
    pub method: Method,
    pub family: Family,
    pub feed: Feed,
    /// The extents of the two sides.
    pub rows: usize,
    pub lanes: usize,
    /// How much of K is multiplied at a time.
    pub depth: usize,
    /// Rows in a tile.
    pub strip: usize,
    /// Rows that are copied, and finished, together.
    pub band: usize,
    /// Bytes in a value of the rows, as the kernel reads it.
    pub row_size: usize,
    pub copies_rows: bool,
    /// Whether the rows are so many that each band comes from outside the nearest caches.
    pub prefetches_rows: bool,
    pub split: Split,
}

impl Plan {
    pub fn new(problem: &Problem) -> Result<Self> {
        let (set, method) = choose(problem)?;
        let &Problem { m, n, k, .. } = problem;
        let (size, pairs) = (problem.dtype.size(), set.copy_pairs.is_some());
        let [rows, lanes] = if method == Method::Gather24 { [n, m] } else { [m, n] };
        let feed = feed(set, method, problem);
        let family = match method {
            Method::Outer if feed == Feed::Copied || pairs => set.outer,
            Method::Outer => set.outer_on_elements,
            Method::Dot => set.dot,
            Method::Permute24 => set.permute24,
            Method::Gather24 => set.gather24,
        };
        let strip = family[family.len() - 1].rows;

        let row_size = if pairs || method == Method::Dot { size } else { set.sum_size() };
        let read_together = if method == Method::Permute24 { 4 } else { 1 + usize::from(pairs) };
        let contiguous = problem.a.first.column == size;
        let in_place = contiguous && row_size == size && k & (read_together - 1) == 0;
        let band = match method {
            Method::Gather24 => 4 * strip,
            _ if contiguous => strip,
            _ => TRANSPOSED_BAND,
        };

        let steps = |row_bytes: usize| row_bytes >> row_size.ilog2();
        let (max_depth, max_cells) = match (method, feed) {
            (Method::Gather24, _) => (GATHER_DEPTH, family[0].cells),
            (Method::Dot, _) if rows <= strip => (steps(NEAR_BYTES), 4),
            (Method::Dot, _) => (steps(4096), 2),
            (_, Feed::Swept) => (16, 128),
            (_, Feed::Streamed) if rows <= strip => (steps(NEAR_BYTES / 2), 16),
            (_, Feed::Streamed) => (steps(1024), 8 * row_size / size),
            _ => {
                // A block of panels fills the second-level cache: square, or wider if K is short.
                let depth = steps(set.cache_bytes / 256).next_multiple_of(DEEPEST_CHUNK);
                let panel_bytes = k.clamp(1, depth) * LINE * row_size / set.sum_size();
                (depth, (set.cache_bytes / panel_bytes).min(32))
            }
        };
        // Blocks of about equal depth.
        let depth = if k <= max_depth {
            k.max(1)
        } else {
            k.div_ceil(k.div_ceil(max_depth)).next_multiple_of(DEEPEST_CHUNK).min(max_depth)
        };

        let workers = tasks::workers_for(cycles(set, problem));
        let split = Split::whole(rows, (lanes + set.cell_width() - 1) >> set.cell_width().ilog2());
        let copies_rows = !in_place && method != Method::Gather24;
        let prefetches_rows = contiguous && rows > FEW_STRIPS * strip;
        let mut plan = Self {
            set,
            method,
            family,
            feed,
            rows,
            lanes,
            depth,
            strip,
            band,
            row_size,
            copies_rows,
            prefetches_rows,
            split,
        };
        plan.split = Split::new(&plan, problem.batches, workers, max_cells);
        Ok(plan)
    }
}

fn feed(set: &KernelSet, method: Method, problem: &Problem) -> Feed {
    let (size, pairs) = (problem.dtype.size(), set.copy_pairs.is_some());
    let strip = set.outer[set.outer.len() - 1].rows;
    let weights_bytes = problem.n.saturating_mul(problem.k).saturating_mul(size);
    let few = problem.m <= FEW_STRIPS * strip;
    // Converting as the kernel loads is paid for on every strip, and a copy only once.
    let widens_first = set.converts()
        && problem.m > if favours_16_bits() { FEW_STRIPS } else { CHEAP_STRIPS } * strip;
    match (method, problem.weights) {
        (Method::Gather24, _) => Feed::Copied,
        (Method::Outer, _) if widens_first => Feed::Copied,
        (Method::Outer, Source::Plain(weights)) => match weights.first {
            weights if pairs || weights.row != size => Feed::Copied,
            weights if weights.column.saturating_mul(problem.k) <= NEAR_BYTES => Feed::Cached,
            _ if problem.m <= CHEAP_STRIPS * strip => Feed::Swept,
            _ => Feed::Copied,
        },
        _ if few && weights_bytes > set.cache_bytes / 2 => Feed::Streamed,
        _ => Feed::Cached,
    }
}

/// Roughly how long the product takes on one core.
fn cycles(set: &KernelSet, problem: &Problem) -> usize {
    let epilogue =
        if matches!(problem.activation, Activation::None | Activation::Relu) { 4 } else { 20 };
    let per_column = (problem.m + 4).saturating_mul(problem.k.saturating_add(epilogue));
    let vectors = (problem.n + set.lanes - 1) >> set.lanes.ilog2();
    per_column
        .saturating_mul(vectors * problem.products())
        .saturating_add(500)
        .saturating_mul(problem.batches)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Split { rows, cells, workers, .. } = self.split;
        let lanes = self.lanes.min(cells * self.set.cell_width());
        let [m, n] = if self.method == Method::Gather24 { [lanes, rows] } else { [rows, lanes] };
        let name = self.set.name(self.method).unwrap_or_default();
        write!(f, "{name} block={m}x{n}x{} threads={workers}", self.depth)
    }
}
