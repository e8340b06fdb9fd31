//! The cost model of the kernels that take any layout, in cycles of an H100.
//!
//! The constants are fitted to timings of random products on every such kernel.
//! Each family's sum starts with its launch. Tables are by the size of an element: 2, 4 and 8 bytes.

use super::cost::{bound, memory_cycles, traffic};
use super::kernels::{Family, Variant};
use super::parameters::Layout;
use super::plan::Plan;
use super::warp_tiles::{self, Shares, WARPS};
use super::work::Work;
use crate::device::Facts;

/// What the product kernel takes.
pub(super) fn product(plan: &Plan, work: &Work, facts: &Facts) -> f32 {
    let bytes = traffic(plan, work).iter().sum();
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
                Layout::AlignedRows => [63.3, 73.5, 85.1],
                Layout::Rows => [165.0, 131.0, 109.0],
                Layout::Packed => [227.0, 129.28, 114.0],
                _ => [208.0, 115.0, 152.0],
            })
        };
        let (rows, tokens) = (kernel.rows as f32 / 8.0, kernel.tokens as f32 / 8.0);
        let math = rows * tokens / 2.0 * self.by_size([16.0, 1.96, 6.2]);
        let runs = warp_tiles::direct_step(self.plan, size) / self.by_size([32, 16, 16]);
        let step = runs as f32 * (rows * load(self.weights) + tokens * load(self.x) + math);
        let steps = self.plan.steps(self.work) as f32 / splits as f32;
        let outputs = kernel.rows * kernel.tokens.min(m);
        let chunks = outputs.div_ceil(128) as f32 / splits.min(WARPS) as f32;
        // Adding sums through scratch takes time for each chunk, and once at the end.
        let [chunk, merge] = match splits / WARPS {
            blocks @ 2.. => [2680.0, 917.0 + 86.0 * blocks as f32],
            _ => [0.0; 2],
        };
        let busy = 2000.0
            + steps * step
            + chunks
                * (chunk
                    + self.epilogue([
                        [54.7, 106.0, 96.8],
                        [55.9, 99.5, 408.0],
                        [132.0, 421.0, 763.0],
                    ]));
        let alone = 1.43 * busy + 583.0 * steps.ceil() + 26.5 * chunks.ceil();
        // Small tiles ask L2 for each row many times.
        let row_bytes = (k * size) as f32 / self.facts.multiprocessors as f32;
        let from_l2 = tiles as f32 * (kernel.rows.min(n) + kernel.tokens.min(m)) as f32 * row_bytes;
        let memory = 0.821 * self.memory + 0.0226 * from_l2;
        465.0 + self.warps(tiles * splits, Warp { busy, alone }, memory) + merge
    }

    fn shallow(&self) -> f32 {
        let (joined, tiles) = warp_tiles::shallow_tiles(self.plan, self.work, self.facts);
        // Per eight tokens, and for the weights. Only the columns that exist are loaded.
        let depth = self.work.problem.k as f32 / warp_tiles::shallow_step(self.work.size()) as f32;
        let load = match self.x {
            Layout::AlignedRows => 13.4 + 268.0 * depth,
            Layout::Rows => 294.0 + depth * self.by_size([535.0, 69.1, 80.8]),
            _ => 287.0 + depth * self.by_size([244.0, 88.4, 84.3]),
        };
        let eight_tokens = load
            + self.by_size([303.0, 106.0, 264.0])
            + self.epilogue([
                [240.0, 217.0, 594.0],
                [389.0, 582.0, 1410.0],
                [2300.0, 4000.0, 3120.0],
            ]);
        let start = match self.weights {
            Layout::AlignedRows => 894.0 + 423.0 * depth,
            Layout::Packed => self.by_size([2480.0, 1290.0, 1190.0]),
            Layout::Rows => 1000.0 + depth * self.by_size([1840.0, 204.0, 241.0]),
            _ => 995.0 + depth * self.by_size([1460.0, 110.0, 203.0]),
        };
        let busy = start + joined as f32 * eight_tokens;
        let alone = 1.23 * busy + 498.0 * joined as f32;
        760.0 + self.warps(tiles, Warp { busy, alone }, 1.13 * self.memory)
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
        let busy = 298.0
            + self.epilogue([[105.0, 114.0, 328.0], [46.9, 50.8, 117.0], [404.0, 457.0, 415.0]])
            + steps
                * (149.0 + 4.1 * lines + if self.weights == Layout::Packed { 47.5 } else { 0.0 });
        let alone = 0.443 * busy + 158.0 + steps * self.by_size([208.0, 300.0, 655.0]);
        1820.0
            + self.warps(
                self.plan.tiles(self.work).div_ceil(32),
                Warp { busy, alone },
                2.84 * self.memory,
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
            true => 93.9,
            false if is_strided(layout) => 501.0,
            false => 107.0,
        };
        let (tokens, expand) = (kernel.tokens as f32, if self.work.sparse { 49.7 } else { 0.0 });
        let step = (4.0 * (load(self.weights) + expand) + tokens * load(self.x))
            * self.by_size([1.0, 1.0, 1.47]);
        let steps = self.plan.steps(self.work).div_ceil(splits) as f32;
        let busy = 1330.0 + 70.9 * tokens + steps * step;
        let wait = match is_whole {
            true => 212.0,
            false if is_strided(self.x) || is_strided(self.weights) => 322.0,
            false => 362.0,
        };
        let alone = 0.927 * busy + 1480.0 + steps * wait;
        837.0
            + self.warps(
                self.plan.tiles(self.work) * WARPS,
                Warp { busy, alone },
                1.07 * self.memory,
            )
    }

    fn wide(&self) -> f32 {
        let (kernel, m, size) = (self.plan.kernel, self.work.problem.m as usize, self.work.size());
        let (rows, tokens, is_f64) = (kernel.rows as f32, kernel.tokens as f32, size == 8);
        // Warps past the last token rest.
        let working = if 2 * m <= kernel.tokens { 0.625 } else { 1.0 };
        let rate = if kernel.family == Family::Fma { 1.64 } else { 1.0 };
        let math = 130.0 + rows * tokens / size as f32 * working * rate;
        // Per row, in f32 and f64.
        let copy = |layout| match layout {
            Layout::AlignedRows | Layout::AlignedColumns => [5.74, 3.96],
            Layout::Packed => [6.14, 6.76],
            _ => [2.11, 5.86],
        }[usize::from(is_f64)];
        let copies = 79.5 + rows * copy(self.weights) + tokens * copy(self.x);
        let step = bound(math.powi(2), copies.powi(2)).sqrt();
        let warp_rows = warp_tiles::warp_rows(self.plan) as f32;
        let warp_tokens = rows * tokens / WARPS as f32 / warp_rows;
        let per_output = if is_f64 { 2.12 } else { 2.86 }
            + self.epilogue([[0.0, 1.97, 5.92], [0.0, 4.05, 8.39], [0.0, 11.7, 7.97]]);
        let finish = 1120.0 + warp_rows * warp_tokens.min(m as f32) * per_output;

        let Shares { blocks, whole_tiles, span, stretch } =
            Shares::new(self.plan, self.work, self.facts);
        let rounds = whole_tiles.div_ceil(self.facts.multiprocessors as usize) as f32;
        let steps = self.plan.steps(self.work).max(1) as f32;
        // Twins fill each other's waits, and have fewer registers.
        let together = blocks.div_ceil(self.facts.multiprocessors as usize);
        let [math_share, finish_share] = match (kernel.variant, together) {
            (Variant::Twin, 2..) => [1.12, 0.643],
            (Variant::Twin, _) => [1.15, 0.965],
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
                556.0 + finish + kibibytes * (107.0 * written as f32 + 8.96 * read as f32)
            }
        };
        let start = if kernel.variant == Variant::Twin { 4860.0 } else { 3350.0 };
        start + bound(main, 1.08 * self.memory) + merge
    }
}
