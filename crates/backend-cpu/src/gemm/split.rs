//! How a product is shared out as tasks.

use std::ops::Range;

use super::choice::{MAX_ROWS, PACK};
use super::kernel_set::Method;
use super::plan::{DEEPEST_CHUNK, Drain, Plan};
use super::problem::{Problem, Side};
use super::tasks::{Team, even_part};

/// The most parts that K is cut into.
pub const MAX_SEGMENTS: usize = 64;
/// A shorter K stays whole.
const DEPTH_TO_CUT: usize = 4 * DEEPEST_CHUNK;
/// Bounds the memory for the segments' sums: this many cells for each worker.
const MAX_PARTIAL_CELLS: usize = 8192;
/// From this many cycles for each worker on, spare tasks even out their speeds.
const CYCLES_TO_BALANCE: usize = 2_000_000;

/// An extent, cut into parts of about as many units each.
#[derive(Clone, Copy)]
pub struct Cut {
    pub parts: usize,
    extent: usize,
    unit: usize,
    units: usize,
}

impl Cut {
    #[inline]
    fn whole(extent: usize) -> Self {
        Self { parts: 1, extent, unit: extent, units: 1 }
    }

    fn in_units(self, unit: usize) -> Self {
        Self { unit, units: self.extent.div_ceil(unit), ..self }
    }

    #[inline]
    pub fn part(&self, index: usize) -> Range<usize> {
        if self.parts == 1 {
            return 0..self.extent;
        }
        // The longer parts come last, since the last unit may be short.
        let later = even_part(self.units, self.parts, self.parts - 1 - index);
        let [start, end] = [later.end, later.start].map(|units| (self.units - units) * self.unit);
        start..self.extent.min(end)
    }

    /// Counts the last unit as whole.
    #[inline]
    pub fn longest(&self) -> usize {
        if self.parts == 1 {
            return self.extent;
        }
        self.extent.min(self.units.div_ceil(self.parts) * self.unit)
    }

    fn mean(&self) -> f32 {
        self.extent as f32 / self.parts as f32
    }
}

/// The tasks of a batch. If K has several segments, their sums are added in a second round.
#[derive(Clone, Copy)]
pub struct Split {
    pub rows: Cut,
    pub cells: Cut,
    pub segments: Cut,
    pub team: Team,
}

impl Split {
    /// One task for each batch, on the calling thread.
    #[inline]
    pub fn whole(rows: usize, cells: usize, k: usize) -> Self {
        let [rows, cells, segments] = [Cut::whole(rows), Cut::whole(cells), Cut::whole(k)];
        Self { rows, cells, segments, team: Team { workers: 1, wakes: false } }
    }

    #[inline]
    pub fn tasks(&self) -> usize {
        self.rows.parts * self.cells.parts * self.segments.parts
    }

    /// Cuts up the plan's whole split, of `cycles` in all, so that the last worker finishes soonest.
    /// Smaller tasks balance better, and larger ones fetch each operand fewer times.
    pub fn search(plan: &Plan, problem: &Problem, cycles: usize, max_cells: usize) -> Self {
        let (team, batches, k) = (Team::new(cycles), problem.batches, problem.k);
        let (workers, whole) = (team.workers, plan.split.in_units(plan, team.workers, max_cells));
        let fewest_down = whole.rows.units.div_ceil(MAX_ROWS / whole.rows.unit);
        let fewest_across = whole.cells.units.div_ceil(max_cells / whole.cells.unit);
        let balances = workers > 1 && cycles / workers >= CYCLES_TO_BALANCE;
        let prices = Prices::new(plan, problem, if balances { workers } else { 1 });

        let partial_cells =
            (batches * problem.products() * plan.rows).saturating_mul(whole.cells.extent);
        let most_segments = match k {
            ..DEPTH_TO_CUT => 1,
            _ => (MAX_PARTIAL_CELLS * workers / partial_cells).min(whole.segments.units / 2),
        };
        let most_segments = most_segments.min(workers).clamp(1, MAX_SEGMENTS);

        let (mut best, mut least) = (whole, f32::INFINITY);
        // Counts of parts that can fill whole rounds of workers.
        let fits = |parts: usize| (2 * workers).is_multiple_of(parts);
        for deep in (1..=most_segments).filter(|&deep| deep == most_segments || fits(deep)) {
            let downs = (fewest_down..=whole.rows.units).take(2 * workers / deep);
            let likely = |&down: &usize| {
                down < fewest_down + 3 || down == whole.rows.units || fits(down * deep)
            };
            for down in downs.filter(likely) {
                let stacked = batches * down * deep;
                let fewest = (stacked * fewest_across).div_ceil(workers);
                let rounds = [fewest, fewest + 1, 2 * fewest + 2, 4 * fewest + 4];
                for rounds in rounds.into_iter().take(if balances { 4 } else { 1 }) {
                    let mut split = whole;
                    (split.rows.parts, split.segments.parts) = (down, deep);
                    split.cells.parts = whole.cells.units.min(rounds * workers / stacked);
                    let tasks = stacked * split.cells.parts;
                    split.team = Team { workers: workers.min(tasks), ..team };
                    let cost = prices.total(&split, tasks.div_ceil(workers));
                    if cost < least {
                        (best, least) = (split, cost);
                    }
                }
            }
        }
        best
    }

    /// With the units in which each extent is dealt out.
    fn in_units(mut self, plan: &Plan, workers: usize, max_cells: usize) -> Self {
        // Tasks should not write to the same cache line, nor transpose partial vectors.
        let width = plan.set.cell_width();
        self.rows =
            self.rows.in_units(match plan.drain == Drain::Turned || plan.band > plan.call_rows {
                true if width.is_multiple_of(plan.strip) => width,
                true => 3 * width,
                false => plan.strip,
            });
        // A tile of one cell is slow, and a few rows want the widest tile.
        let fitting = plan.family.iter().find(|kernel| kernel.rows >= plan.strip.min(plan.rows));
        self.cells =
            self.cells.in_units(max_cells.min(match fitting.map_or(1, |kernel| kernel.cells) {
                _ if plan.method == Method::Gather24 || self.cells.extent < workers => 1,
                cells if plan.rows < plan.strip => cells,
                cells => cells.min(2),
            }));
        self.segments = self.segments.in_units(DEEPEST_CHUNK);
        self
    }
}

/// What the parts of a task cost, in multiplies of single lanes.
struct Prices {
    width: f32,
    /// Fetching a row's value at one step of K.
    row: f32,
    /// Starting a step, in operands where each step is a run of its own.
    step: f32,
    /// The part of a task for which a worker that wakes late, or shares its core, holds up the rest.
    straggle: f32,
}

impl Prices {
    /// Starting a run of memory, whose first line also belongs to the task beside it.
    const RUN: f32 = 400.0;
    /// The same in the output, where the two tasks then fight over that line.
    const OUTPUT_RUN: f32 = 2000.0;
    /// Handing one sum of a segment to another core.
    const PARTIAL: f32 = 60.0;
    /// A second round of tasks.
    const ROUND: f32 = 200_000.0;

    /// Of `racing` workers whose speeds may differ. The more there are, the later the last one is.
    fn new(plan: &Plan, problem: &Problem, racing: usize) -> Self {
        let runs = problem.sides().into_iter().filter(Side::has_a_run_per_step).count();
        Self {
            width: plan.set.cell_width() as f32,
            row: match plan.method {
                Method::Gather24 => 0.6 * plan.set.lanes as f32,
                _ if plan.copies_rows => PACK,
                _ => 6.0,
            },
            step: Self::RUN * runs as f32,
            straggle: 0.1 * racing.ilog2() as f32,
        }
    }

    /// Until the end of `rounds` of tasks.
    fn total(&self, split: &Split, rounds: usize) -> f32 {
        let Split { rows, cells, segments, .. } = split;
        let (partial, round) =
            if segments.parts > 1 { (Self::PARTIAL, Self::ROUND) } else { (0.0, 0.0) };
        let task = |[height, cells, depth]: [f32; 3]| {
            let width = cells * self.width;
            (depth + 1.0) * (height * width + PACK * width + self.row * height + self.step)
                + height * (partial * width + Self::OUTPUT_RUN)
                + Self::RUN * width
        };
        let longest = task([rows, cells, segments].map(|cut| cut.longest() as f32));
        let mean = task([rows, cells, segments].map(Cut::mean));
        longest + ((rounds - 1) as f32 + self.straggle) * mean + round
    }
}
