//! The cost model of the kernels that take any layout, in cycles of an H100.
//!
//! The constants are a least-squares fit to timings of random products on every such kernel.
//! Each family's sum starts with its launch. Tables are by the size of an element: 2, 4 and 8 bytes.

use super::cost::{bound, memory_cycles, operand_bytes};
use super::kernels::Family;
use super::parameters::Layout;
use super::plan::Plan;
use super::warp_tiles::{self, Shares, WARPS};
use super::work::Work;
use crate::device::Facts;

/// What the product kernel takes.
pub(super) fn product(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let ([m, n, _], [x_bytes, weight_bytes]) = (work.extents(), operand_bytes(work));
    let outputs = work.batches as f32 * m as f32 * n as f32;
    let bytes = x_bytes
        + weight_bytes * if work.sparse { 0.56 } else { 1.0 }
        + outputs * (work.size() * (1 + usize::from(work.addend().is_some()))) as f32;
    let [x, weights] = warp_tiles::layouts(work);
    let model = Model { plan, work, facts, x, weights, memory: memory_cycles(bytes, facts) };
    model.slow_f64()
        + match plan.kernel.family {
            Family::Direct => model.direct(),
            Family::Shallow => model.shallow(),
            Family::Dots => model.dots(),
            Family::Stream => model.stream(),
            _ => model.wide(),
        }
}

struct Model<'a> {
    plan: &'a Plan,
    work: &'a Work,
    facts: &'a Facts,
    x: Layout,
    weights: Layout,
    /// The time to move every operand once.
    memory: f32,
}

/// The cycles of a warp that needs no other.
struct Warp {
    /// Of its multiprocessor, for a block of such warps.
    busy: f32,
    /// From its start to its end, if it is alone.
    alone: f32,
}

impl Model<'_> {
    fn by_size<T: Copy>(&self, table: [T; 3]) -> T {
        table[self.work.size().ilog2() as usize - 1]
    }

    /// What a full epilogue adds to a bare one.
    fn if_full(&self, table: [f32; 3]) -> f32 {
        let is_bare = self.work.problem.epilogue.plain != 0 && self.work.addend().is_none();
        if is_bare { 0.0 } else { self.by_size(table) }
    }

    /// What the tiles' products add on a chip with two f64 units in each multiprocessor.
    fn slow_f64(&self) -> f32 {
        if self.facts.has_fast_f64 || self.work.size() < 8 {
            return 0.0;
        }
        let ([.., k], plan) = (self.work.extents(), self.plan);
        let outputs =
            plan.tiles(self.work) as f32 * (plan.weight_rows() * plan.kernel.tokens) as f32;
        outputs * k as f32 / (2 * self.facts.multiprocessors) as f32
    }

    /// Independent warps are bound by their multiprocessor, by their own latency, or by memory.
    fn warps(&self, count: usize, warp: Warp, memory: f32) -> f32 {
        let blocks = count.div_ceil(WARPS).div_ceil(self.facts.multiprocessors as usize) as f32;
        let waves = (blocks / self.plan.blocks_per_multiprocessor(self.work) as f32).max(1.0);
        bound(bound(blocks * warp.busy, waves * warp.alone), memory)
    }

    fn direct(&self) -> f32 {
        let (Plan { kernel, splits, .. }, size) = (*self.plan, self.work.size());
        let ([m, n, k], tiles) = (self.work.extents(), self.plan.tiles(self.work));
        // Per run of eight rows.
        let load = |layout| {
            self.by_size(match layout {
                Layout::AlignedRows => [64.0, 79.0, 86.0],
                Layout::Rows => [140.0, 140.0, 120.0],
                Layout::Packed => [220.0, 120.0, 110.0],
                _ => [200.0, 140.0, 140.0],
            })
        };
        let (rows, tokens) = (kernel.rows as f32 / 8.0, kernel.tokens as f32 / 8.0);
        let math = rows * tokens / 2.0 * self.by_size([16.0, 6.2, 36.0]);
        let runs = warp_tiles::direct_step(self.plan, size) / self.by_size([32, 16, 16]);
        let step = runs as f32 * (rows * load(self.weights) + tokens * load(self.x) + math);
        let steps = self.plan.steps(self.work) as f32 / splits as f32;
        let outputs = kernel.rows * kernel.tokens.min(m);
        let chunks = outputs.div_ceil(128) as f32 / splits.min(WARPS) as f32;
        // Adding sums through scratch takes time for each chunk, and once at the end.
        let [chunk, merge] = match splits / WARPS {
            blocks @ 2.. => [2930.0, 880.0 + 74.0 * blocks as f32],
            _ => [0.0; 2],
        };
        let busy = 1480.0 + steps * step + chunks * (chunk + self.if_full([510.0, 300.0, 830.0]));
        let alone = 1.07 * busy + 580.0 * steps.ceil() + 39.0 * chunks.ceil();
        // Small tiles ask L2 for each row many times.
        let row_bytes = (k * size) as f32 / self.facts.multiprocessors as f32;
        let from_l2 = tiles as f32 * (kernel.rows.min(n) + kernel.tokens.min(m)) as f32 * row_bytes;
        let memory = 0.921 * self.memory + 0.017 * from_l2;
        1470.0 + self.warps(tiles * splits, Warp { busy, alone }, memory) + merge
    }

    fn shallow(&self) -> f32 {
        let (joined, tiles) = warp_tiles::shallow_tiles(self.plan, self.work, self.facts);
        let load = if self.x == Layout::AlignedRows { 15.0 } else { 240.0 };
        let eight_tokens =
            load + self.by_size([510.0, 51.0, 170.0]) + self.if_full([810.0, 550.0, 2220.0]);
        let start = if self.work.sparse { 1500.0 } else { 1320.0 };
        let busy = start + joined as f32 * eight_tokens;
        let alone = 1.2 * busy + 110.0 * joined as f32;
        1130.0 + self.warps(tiles, Warp { busy, alone }, 1.07 * self.memory)
    }

    fn dots(&self) -> f32 {
        let ([_, n, k], size) = (self.work.extents(), self.work.size());
        // The cache lines in one load of a warp, whose lanes run along the features.
        let lines = |layout, rows: f32| match layout {
            Layout::AlignedRows | Layout::Rows => rows * ((k * size) as f32 / 128.0).min(1.0),
            Layout::Packed => rows * size as f32 / 8.0,
            _ => 0.0,
        };
        let features = n.min(32) as f32;
        let lines = lines(self.weights, features) + lines(self.x, 32.0 / features);
        let steps = (self.plan.steps(self.work) * self.work.problem.sources()) as f32;
        let busy = 250.0 + self.if_full([46.0, 130.0, 530.0]) + steps * (180.0 + 7.7 * lines);
        let alone = 0.588 * busy + 210.0 + 210.0 * steps;
        1950.0
            + self.warps(
                self.plan.tiles(self.work).div_ceil(32),
                Warp { busy, alone },
                1.37 * self.memory,
            )
    }

    fn stream(&self) -> f32 {
        let (Plan { kernel, splits, .. }, [.., k]) = (*self.plan, self.work.extents());
        let is_whole = self.x == Layout::AlignedRows
            && matches!(self.weights, Layout::AlignedRows | Layout::Packed)
            && k >= 128 * splits;
        let is_strided =
            |layout| !matches!(layout, Layout::AlignedRows | Layout::Rows | Layout::Packed);
        let load = |layout| match is_whole {
            true => 82.0,
            false if is_strided(layout) => 390.0,
            false => 130.0,
        };
        let (tokens, expand) = (kernel.tokens as f32, if self.work.sparse { 41.0 } else { 0.0 });
        let step = (4.0 * (load(self.weights) + expand) + tokens * load(self.x))
            * self.by_size([1.0, 1.0, 1.65]);
        let steps = self.plan.steps(self.work).div_ceil(splits) as f32;
        let busy = 960.0 + 68.0 * tokens + steps * step;
        let wait = match is_whole {
            true => 93.0,
            false if is_strided(self.x) || is_strided(self.weights) => 230.0,
            false => 170.0,
        };
        let alone = 0.683 * busy + 1770.0 + steps * wait;
        1260.0
            + self.warps(
                self.plan.tiles(self.work) * WARPS,
                Warp { busy, alone },
                1.03 * self.memory,
            )
    }

    fn wide(&self) -> f32 {
        let (kernel, m, size) = (self.plan.kernel, self.work.problem.m as usize, self.work.size());
        let (rows, tokens, is_f64) = (kernel.rows as f32, kernel.tokens as f32, size == 8);
        // Warps past the last token rest.
        let working = if 2 * m <= kernel.tokens { 0.601 } else { 1.0 };
        let rate = if kernel.family == Family::Fma { 1.4 } else { 1.0 };
        let math = 150.0 + rows * tokens / size as f32 * working * rate;
        // Per row, in f32 and f64.
        let copy = |layout| match layout {
            Layout::AlignedRows | Layout::AlignedColumns => [3.2, 1.5],
            Layout::Packed => [5.1, 5.6],
            _ => [5.5, 3.0],
        }[usize::from(is_f64)];
        let copies = 270.0 + rows * copy(self.weights) + tokens * copy(self.x);
        let step = bound(math.powi(2), copies.powi(2)).sqrt();
        let warp_rows = warp_tiles::warp_rows(self.plan) as f32;
        let warp_tokens = rows * tokens / WARPS as f32 / warp_rows;
        let per_output = if is_f64 { 2.1 } else { 2.4 } + self.if_full([0.0, 4.6, 12.0]);
        let finish = 690.0 + warp_rows * warp_tokens.min(m as f32) * per_output;

        let Shares { whole_tiles, span, stretch, .. } =
            Shares::new(self.plan, self.work, self.facts);
        let rounds = whole_tiles.div_ceil(self.facts.multiprocessors as usize) as f32;
        let steps = self.plan.steps(self.work).max(1) as f32;
        let main = rounds * (steps * step + finish) + stretch as f32 * step;
        let merge = match stretch {
            0 => 0.0,
            _ => {
                let straddles = usize::from(span % stretch != 0);
                let (written, read) = (1 + straddles, span.div_ceil(stretch) + straddles);
                let kibibytes = rows * tokens * size as f32 / 1024.0;
                1880.0 + finish + kibibytes * (21.0 * written as f32 + 8.6 * read as f32)
            }
        };
        3250.0 + bound(main, 0.996 * self.memory) + merge
    }
}
