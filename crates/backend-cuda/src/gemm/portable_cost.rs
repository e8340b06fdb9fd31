//! The cost model of the kernels that take any layout, in cycles of an H100.
//!
//! The constants are a least-squares fit to timings of random products on every such kernel.
//! Each family's sum starts with its launch. Tables are by the size of an element: 2, 4 and 8 bytes.

use super::cost::{bound, memory_cycles, operand_bytes};
use super::kernels::{Family, Variant};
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
        + weight_bytes * if plan.reads_sparse(work) { 0.56 } else { 1.0 }
        + outputs * (work.size() * (1 + usize::from(work.addend().is_some()))) as f32;
    let [x, weights] = warp_tiles::layouts(plan, work);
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

    /// What the epilogue adds to a bare one: for its terms, for a slow activation, and for an output
    /// that does not run along the features.
    fn epilogue(&self, tables: [[f32; 3]; 3]) -> f32 {
        let work = self.work;
        let has_terms = work.problem.epilogue.plain == 0 || work.addend().is_some();
        let parts = [has_terms, work.has_slow_activation(), work.writes_across()].into_iter();
        parts.zip(tables).filter(|&(applies, _)| applies).map(|(_, it)| self.by_size(it)).sum()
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
                Layout::AlignedRows => [62.2, 73.9, 87.4],
                Layout::Rows => [176.0, 135.0, 112.0],
                Layout::Packed => [204.0, 129.28, 117.0],
                _ => [203.0, 113.0, 151.0],
            })
        };
        let (rows, tokens) = (kernel.rows as f32 / 8.0, kernel.tokens as f32 / 8.0);
        let math = rows * tokens / 2.0 * self.by_size([16.0, 2.31, 7.83]);
        let runs = warp_tiles::direct_step(self.plan, size) / self.by_size([32, 16, 16]);
        let step = runs as f32 * (rows * load(self.weights) + tokens * load(self.x) + math);
        let steps = self.plan.steps(self.work) as f32 / splits as f32;
        let outputs = kernel.rows * kernel.tokens.min(m);
        let chunks = outputs.div_ceil(128) as f32 / splits.min(WARPS) as f32;
        // Adding sums through scratch takes time for each chunk, and once at the end.
        let [chunk, merge] = match splits / WARPS {
            blocks @ 2.. => [2870.0, 896.0 + 89.3 * blocks as f32],
            _ => [0.0; 2],
        };
        let busy = 1960.0
            + steps * step
            + chunks
                * (chunk
                    + self.epilogue([
                        [50.1, 119.0, 125.0],
                        [77.6, 98.1, 442.0],
                        [52.2, 394.0, 819.0],
                    ]));
        let alone = 1.43 * busy + 554.0 * steps.ceil() + 27.0 * chunks.ceil();
        // Small tiles ask L2 for each row many times.
        let row_bytes = (k * size) as f32 / self.facts.multiprocessors as f32;
        let from_l2 = tiles as f32 * (kernel.rows.min(n) + kernel.tokens.min(m)) as f32 * row_bytes;
        let memory = 0.814 * self.memory + 0.0225 * from_l2;
        562.0 + self.warps(tiles * splits, Warp { busy, alone }, memory) + merge
    }

    fn shallow(&self) -> f32 {
        let (joined, tiles) = warp_tiles::shallow_tiles(self.plan, self.work, self.facts);
        // Per eight tokens, and for the weights. Only the columns that exist are loaded.
        let depth = self.work.problem.k as f32 / warp_tiles::shallow_step(self.work.size()) as f32;
        let load = match self.x {
            Layout::AlignedRows => 13.8 + 221.0 * depth,
            Layout::Rows => 280.0 + depth * self.by_size([558.0, 76.8, 89.1]),
            _ => 225.0 + depth * self.by_size([248.0, 102.0, 89.1]),
        };
        let eight_tokens = load
            + self.by_size([346.0, 108.0, 263.0])
            + self.epilogue([
                [210.0, 225.0, 436.0],
                [356.0, 634.0, 1560.0],
                [1940.0, 4000.0, 3580.0],
            ]);
        let start = match self.weights {
            Layout::AlignedRows => 967.0 + 473.0 * depth,
            Layout::Packed => self.by_size([2520.0, 1360.0, 1260.0]),
            Layout::Rows => 1010.0 + depth * self.by_size([1480.0, 232.0, 267.0]),
            _ => 1020.0 + depth * self.by_size([1540.0, 124.0, 261.0]),
        };
        let busy = start + joined as f32 * eight_tokens;
        let alone = 1.21 * busy + 369.0 * joined as f32;
        821.0 + self.warps(tiles, Warp { busy, alone }, 1.11 * self.memory)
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
        let busy = 276.0
            + self.epilogue([[110.0, 121.0, 301.0], [50.9, 48.8, 118.0], [389.0, 384.0, 371.0]])
            + steps
                * (154.0 + 3.92 * lines + if self.weights == Layout::Packed { 49.9 } else { 0.0 });
        let alone = 0.548 * busy + 166.0 + steps * self.by_size([213.0, 266.0, 624.0]);
        1820.0
            + self.warps(
                self.plan.tiles(self.work).div_ceil(32),
                Warp { busy, alone },
                2.65 * self.memory,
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
            true => 95.8,
            false if is_strided(layout) => 511.0,
            false => 115.0,
        };
        let (tokens, expand) = (kernel.tokens as f32, if self.work.sparse { 50.1 } else { 0.0 });
        let step = (4.0 * (load(self.weights) + expand) + tokens * load(self.x))
            * self.by_size([1.0, 1.0, 1.49]);
        let steps = self.plan.steps(self.work).div_ceil(splits) as f32;
        let busy = 1250.0 + 63.8 * tokens + steps * step;
        let wait = match is_whole {
            true => 205.0,
            false if is_strided(self.x) || is_strided(self.weights) => 312.0,
            false => 359.0,
        };
        let alone = 0.927 * busy + 1380.0 + steps * wait;
        975.0
            + self.warps(
                self.plan.tiles(self.work) * WARPS,
                Warp { busy, alone },
                1.05 * self.memory,
            )
    }

    fn wide(&self) -> f32 {
        let (kernel, m, size) = (self.plan.kernel, self.work.problem.m as usize, self.work.size());
        let (rows, tokens, is_f64) = (kernel.rows as f32, kernel.tokens as f32, size == 8);
        // Warps past the last token rest.
        let working = if 2 * m <= kernel.tokens { 0.62 } else { 1.0 };
        let rate = if kernel.family == Family::Fma { 1.65 } else { 1.0 };
        let math = 143.0 + rows * tokens / size as f32 * working * rate;
        // Per row, in f32 and f64.
        let copy = |layout| match layout {
            Layout::AlignedRows | Layout::AlignedColumns => [5.59, 3.81],
            Layout::Packed => [5.85, 6.29],
            _ => [2.21, 5.98],
        }[usize::from(is_f64)];
        let copies = 102.0 + rows * copy(self.weights) + tokens * copy(self.x);
        let step = bound(math.powi(2), copies.powi(2)).sqrt();
        let warp_rows = warp_tiles::warp_rows(self.plan) as f32;
        let warp_tokens = rows * tokens / WARPS as f32 / warp_rows;
        let per_output = if is_f64 { 1.88 } else { 2.8 }
            + self.epilogue([[0.0, 2.23, 5.72], [0.0, 4.44, 8.81], [0.0, 10.6, 8.26]]);
        let finish = 1080.0 + warp_rows * warp_tokens.min(m as f32) * per_output;

        let Shares { blocks, whole_tiles, span, stretch } =
            Shares::new(self.plan, self.work, self.facts);
        let rounds = whole_tiles.div_ceil(self.facts.multiprocessors as usize) as f32;
        let steps = self.plan.steps(self.work).max(1) as f32;
        // Twins fill each other's waits, and have fewer registers.
        let together = blocks.div_ceil(self.facts.multiprocessors as usize);
        let [math_share, finish_share] = match (kernel.variant, together) {
            (Variant::Twin, 2..) => [0.9, 0.55],
            (Variant::Twin, _) => [1.05, 1.05],
            _ => [1.0; 2],
        };
        let (step, shown) = (step * math_share, finish * finish_share);
        let main = rounds * (steps * step + shown) + (together * stretch) as f32 * step;
        let merge = match stretch {
            0 => 0.0,
            _ => {
                let straddles = usize::from(span % stretch != 0);
                let (written, read) = (1 + straddles, span.div_ceil(stretch) + straddles);
                let kibibytes = rows * tokens * size as f32 / 1024.0;
                597.0 + finish + kibibytes * (104.0 * written as f32 + 8.96 * read as f32)
            }
        };
        let start = if kernel.variant == Variant::Twin { 3400.0 } else { 3320.0 };
        start + bound(main, 1.06 * self.memory) + merge
    }
}
