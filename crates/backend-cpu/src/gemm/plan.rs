//! How a product is cut into blocks, and which operands are copied on the way.
//!
//! The loop nest knows two sides. *Lanes* fill the vectors, and *rows* are broadcast. The lanes are
//! the output's columns and the rows are tokens, unless the plan swaps them.

use std::fmt;

use sparsefuse_core::{DType, Result};

use super::Order;
use super::choice::{
    Choice, MAX_ROWS, choose, converts_rows, joins_rows, joins_sums, reads_whole, turns,
};
use super::kernel_set::{Family, KernelSet, Method};
use super::kernels::GATHER_DEPTH;
use super::problem::{Problem, Side};
use super::split::Split;
use super::tasks::Team;
use crate::simd::{LINE, is_amd, second_level_bytes};
use crate::sparse24::Chunk;

/// What the first-level cache holds with ease.
pub const NEAR_BYTES: usize = 32 << 10;
/// Up to this many strips of rows, memory delivers weights about as fast as they are used.
const FEW_STRIPS: usize = 12;
/// Up to this many strips, a copy of the weights costs more than reading them awkwardly.
const CHEAP_STRIPS: usize = 4;
/// Rows that are transposed together: whole vectors, and whole strips of any kernel.
const TRANSPOSED_BAND: usize = 48;
/// A call of a kernel should multiply at least this many cells, to be worth its preparation.
const CALL_WORK: usize = 8192;
/// Only a call of one strip prefetches the next, which is worth more if rows span this much memory.
const FAR_CALL_WORK: usize = 3000;
const FAR_ROWS_BYTES: usize = 4 << 20;
/// What a tile costs beyond its depth, in steps.
const TILE_STEPS: usize = 16;
/// A tile of this depth takes as long as a fetch from memory.
const DEPTH_TO_HIDE: usize = 64;
/// Starting on a task takes about this long.
const TASK_CYCLES: usize = 300;
/// As many runs as memory serves well side by side.
const SWEPT_STREAMS: usize = 32;
/// Runs that lie a multiple of this apart crowd into a few sets of a cache.
const CROWDING_BYTES: usize = 2048;
/// The lanes of one or two tiles, and of the widest task.
pub const NARROW_CELLS: usize = 4;
const WIDEST_CELLS: usize = 128;
/// A block of K must start where a chunk of 2:4 weights does, in any type.
pub const DEEPEST_CHUNK: usize = Chunk::new(DType::F64).depth();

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

/// How the sums reach the output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drain {
    /// The kernel keeps them there, since there is no epilogue and no rounding.
    Direct,
    /// Through the epilogue.
    Finished,
    /// Through a transposition, and then the epilogue.
    Turned,
}

pub struct Plan {
    pub set: &'static KernelSet,
    pub method: Method,
    pub family: Family,
    pub swapped: bool,
    pub feed: Feed,
    pub drain: Drain,
    /// The extents of the two sides.
    pub rows: usize,
    pub lanes: usize,
    /// How much of K is multiplied at a time.
    pub depth: usize,
    /// Rows in a tile.
    pub strip: usize,
    /// Rows in a call of a kernel: one strip, unless that would be very little work.
    pub call_rows: usize,
    /// Rows that are copied, and finished, together.
    pub band: usize,
    /// Bytes in a value as the kernel multiplies it, and in one of the rows as it reads it.
    step_size: usize,
    pub row_size: usize,
    /// The fewest steps in a block of [`Feed::Swept`].
    streams: usize,
    pub copies_rows: bool,
    /// Whether the copied rows abut, and whether the rows of sums do.
    pub joins_rows: bool,
    pub joins_sums: bool,
    pub far: Far,
    pub split: Split,
}

/// What comes from outside the nearest caches, in a way that the processor does not foresee.
#[derive(Clone, Copy, Default)]
pub struct Far {
    pub rows: bool,
    /// Panels under [`Feed::Swept`].
    pub sweep: bool,
    /// Sums, this many rows ahead.
    pub sums: Option<usize>,
    pub output: bool,
    /// Panels in place, of batches so small that each ends before the processor sees a pattern.
    pub batches: bool,
}

impl Plan {
    #[inline]
    pub fn new(problem: &Problem) -> Result<Self> {
        let [tokens, weights] = &problem.sides();
        let choice = choose(problem, [tokens, weights])?;
        let sides @ [rows, lanes] = swap_if(choice.swapped, [tokens, weights]);
        let mut plan = Self::unblocked(problem, choice, sides);
        let (k, cells) = (problem.k, plan.split.cells.longest());
        plan.depth = even_depth(k, plan.max_depth());
        let far_rows = rows.along_k
            && rows.span.saturating_mul(rows.extent.saturating_mul(problem.batches))
                > FAR_ROWS_BYTES;
        plan.call_rows = plan.rows_for_a_call(if far_rows { FAR_CALL_WORK } else { CALL_WORK });
        let transposes = plan.drain == Drain::Turned || (plan.copies_rows && !rows.along_k);
        plan.band = match plan.method {
            Method::Gather24 => plan.call_rows,
            _ if transposes => plan.call_rows.next_multiple_of(TRANSPOSED_BAND),
            _ => plan.call_rows,
        };

        // Each vector of the operands also has to arrive, and each of the output to leave.
        let values = (rows.extent + lanes.extent)
            .saturating_mul(k)
            .saturating_add(2 * problem.m * problem.n);
        let cycles = (choice.cost as usize)
            .saturating_add(2 * (values >> plan.set.lanes.ilog2()))
            .saturating_add(TASK_CYCLES)
            .saturating_mul(problem.batches);
        let max_cells = plan.max_cells();
        if Team::new(cycles).workers > 1 || plan.rows > MAX_ROWS || cells > max_cells {
            let max_depth = plan.max_depth();
            plan.split = Split::search(&plan, problem, cycles, max_cells);
            let max_depth = if plan.feed == Feed::Swept { plan.max_depth() } else { max_depth };
            plan.depth = even_depth(plan.split.segments.longest(), max_depth);
        }

        plan.joins_rows &= plan.depth >= k;
        plan.joins_sums = plan.drain == Drain::Finished
            && plan.depth >= k
            && plan.split.cells.parts == 1
            && joins_sums(plan.set, problem, sides);

        // How many values the workers' own caches hold.
        let room =
            (block_bytes(plan.set) * plan.split.team.workers) >> problem.dtype.size().ilog2();
        let output = problem.batches * problem.m * problem.n > room;
        plan.far = Far {
            rows: rows.along_k && plan.rows > FEW_STRIPS * plan.strip,
            sweep: lanes.span > plan.set.cache_bytes && !lanes.near,
            sums: match plan.drain {
                Drain::Direct if output && plan.depth < DEPTH_TO_HIDE => Some(plan.strip),
                Drain::Direct if output => Some(0),
                _ => (plan.depth < k && plan.feed != Feed::Swept).then_some(0),
            },
            output,
            batches: problem.batches > 1
                && plan.feed == Feed::Cached
                && plan.split.tasks() == 1
                && values.saturating_mul(problem.dtype.size()) <= 2 * NEAR_BYTES
                && values.saturating_mul(problem.batches) > room,
        };
        Ok(plan)
    }

    /// The kernels, and how the operands reach them, with the whole product as one block.
    #[inline]
    fn unblocked(problem: &Problem, choice: Choice, sides @ [rows, lanes]: [&Side; 2]) -> Self {
        let (Choice { set, method, swapped, .. }, k) = (choice, problem.k);
        let (size, pairs) = (problem.dtype.size(), set.copy_pairs.is_some());
        let feed = feed(set, method, sides, k);
        let converts_rows =
            (method == Method::Dot || feed == Feed::Copied) && converts_rows(set, method, sides, k);
        let family = match method {
            Method::Outer if converts_rows => set.outer_on_rows,
            Method::Outer if feed == Feed::Copied || pairs => set.outer,
            Method::Outer => set.outer_on_elements,
            Method::Dot if converts_rows => set.dot_on_rows,
            Method::Dot => set.dot,
            Method::Permute24 => set.permute24,
            Method::Gather24 => set.gather24,
        };
        let row_size = if pairs || converts_rows { size } else { set.sum_size() };
        let step_size = if pairs || method == Method::Dot { row_size } else { set.sum_size() };
        let readable = rows.along_k || (method == Method::Outer && !pairs && rows.near);
        let in_place = readable && row_size == size && reads_whole(set, method, k);
        Self {
            set,
            method,
            family,
            swapped,
            feed,
            drain: if turns(sides) {
                Drain::Turned
            } else if lanes.along_out && problem.is_bare_sum() {
                Drain::Direct
            } else {
                Drain::Finished
            },
            rows: rows.extent,
            lanes: lanes.extent,
            depth: k,
            strip: family[family.len() - 1].rows,
            call_rows: rows.extent,
            band: rows.extent,
            streams: if lanes.step.is_multiple_of(CROWDING_BYTES) {
                SWEPT_STREAMS / 2
            } else {
                SWEPT_STREAMS
            },
            step_size,
            row_size,
            copies_rows: !in_place && method != Method::Gather24,
            joins_rows: joins_rows(set, rows, k) && reads_whole(set, method, k),
            joins_sums: false,
            far: Far::default(),
            split: Split::whole(rows.extent, set.cells(lanes.extent), k),
        }
    }

    /// Bytes in a cell of the panels.
    #[inline]
    fn cell_bytes(&self) -> usize {
        self.step_size * self.set.cell_width()
    }

    #[inline]
    fn max_depth(&self) -> usize {
        let (cells, cache_bytes) = (self.split.cells.longest(), self.set.cache_bytes);
        let steps = |row_bytes: usize| row_bytes >> self.step_size.ilog2();
        match (self.method, self.feed) {
            (Method::Gather24, _) => GATHER_DEPTH,
            (Method::Dot, Feed::Cached) if self.rows <= self.strip && self.copies_rows => {
                steps(NEAR_BYTES / self.rows.next_power_of_two())
            }
            (Method::Dot, _) if self.rows <= self.strip => steps(NEAR_BYTES),
            (Method::Dot, _) => steps(4096),
            (_, Feed::Swept) => (NEAR_BYTES / 2 / LINE / cells).max(self.streams),
            (_, Feed::Streamed) if self.rows <= self.strip => steps(NEAR_BYTES / 2),
            (_, Feed::Streamed) => steps(1024),
            // A strip meets so few tiles that it need not stay in cache, and long runs stream best.
            _ if cells <= NARROW_CELLS && !self.copies_rows => {
                cache_bytes >> (self.cell_bytes() * cells.next_power_of_two()).ilog2()
            }
            // A block of panels fills the second-level cache, and is about square.
            _ => steps(block_bytes(self.set) / 256).next_multiple_of(DEEPEST_CHUNK),
        }
    }

    #[inline]
    fn rows_for_a_call(&self, call_work: usize) -> usize {
        let (strip, cells) = (self.strip, self.split.cells.longest());
        let strip_work = (strip * (self.depth + TILE_STEPS)).saturating_mul(cells);
        if self.method == Method::Gather24 {
            return 4 * strip;
        }
        if self.rows <= strip || strip_work > call_work / 2 || self.feed == Feed::Swept {
            return strip;
        }
        let row_bytes = cells * LINE + usize::from(self.copies_rows) * self.depth * self.row_size;
        (call_work / strip_work).min(NEAR_BYTES / 2 / (strip * row_bytes)).max(1) * strip
    }

    /// A band's sums stay in the first-level cache, and reused panels in the second.
    #[inline]
    fn max_cells(&self) -> usize {
        let (cache_bytes, panel_bytes) = (self.set.cache_bytes, self.depth * self.cell_bytes());
        let near_cells = || NEAR_BYTES / 2 / LINE / self.band.min(self.rows);
        match (self.method, self.feed) {
            (Method::Gather24, _) => self.family[0].cells,
            (_, Feed::Swept) => WIDEST_CELLS,
            (_, Feed::Streamed | Feed::Cached) if self.rows <= self.strip => near_cells(),
            (Method::Dot, _) => (cache_bytes / 4 / panel_bytes).clamp(2, 32),
            (_, Feed::Streamed) => 8 * self.step_size / self.set.dtype.size(),
            _ => {
                let widest = if self.drain == Drain::Direct {
                    WIDEST_CELLS
                } else {
                    2 * near_cells().max(16)
                };
                (block_bytes(self.set) / panel_bytes).clamp(1, widest)
            }
        }
    }
}

/// The size of a block of panels: half of the second-level cache, if that is larger than usual.
#[inline]
fn block_bytes(set: &KernelSet) -> usize {
    set.cache_bytes.max((second_level_bytes() / 2).min(1 << 20))
}

/// The depth of about equal blocks of `k`.
#[inline]
fn even_depth(k: usize, most: usize) -> usize {
    if k <= most {
        return k.max(1);
    }
    k.div_ceil(k.div_ceil(most)).next_multiple_of(DEEPEST_CHUNK).min(most)
}

#[inline]
pub fn swap_if<T>(swapped: bool, [first, second]: [T; 2]) -> [T; 2] {
    if swapped { [second, first] } else { [first, second] }
}

#[inline]
fn feed(set: &KernelSet, method: Method, [rows, lanes]: [&Side; 2], k: usize) -> Feed {
    let strip = set.outer[set.outer.len() - 1].rows;
    let within = |strips: usize| rows.extent <= strips * strip;
    let bytes = lanes.extent.saturating_mul(k).saturating_mul(set.dtype.size());
    // Converting as the kernel loads is paid for on every strip, and a copy only once.
    let widens_first = set.converts() && !within(if is_amd() { FEW_STRIPS } else { CHEAP_STRIPS });
    match (method, lanes.order) {
        (Method::Gather24, _) => Feed::Copied,
        (Method::Outer, _) if widens_first => Feed::Copied,
        (Method::Outer, Order::Rows) => match lanes {
            _ if set.copy_pairs.is_some() || !lanes.across => Feed::Copied,
            lanes if lanes.span <= NEAR_BYTES => Feed::Cached,
            _ if within(if is_amd() { CHEAP_STRIPS } else { CHEAP_STRIPS / 2 }) => Feed::Swept,
            _ => Feed::Copied,
        },
        _ if within(FEW_STRIPS) && bytes > set.cache_bytes / 2 => Feed::Streamed,
        _ => Feed::Cached,
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Split { rows, cells, segments, team } = self.split;
        let lanes = self.lanes.min(cells.longest() * self.set.cell_width());
        let [m, n] = swap_if(self.swapped, [rows.longest(), lanes]);
        let (name, side) =
            (self.set.name(self.method).unwrap_or_default(), if self.swapped { "M" } else { "N" });
        write!(f, "{name} lanes={side} block={m}x{n}x{} threads={}", self.depth, team.workers)?;
        if segments.parts > 1 { write!(f, " segments={}", segments.parts) } else { Ok(()) }
    }
}
