//! Which kernel runs a product, and which way round. Costs are counted in vector multiplies.

use sparsefuse_core::{Activation, Error, Result};

use super::Order;
use super::copy::FEW_ROWS;
use super::kernel_set::{KernelSet, Method};
use super::kernels::DOT_COLUMNS;
use super::problem::{Problem, Side};
use crate::simd::is_amd;

/// Moving one vector as it is.
const MOVE: f32 = 2.0;
/// Moving one vector through a transposition.
const TRANSPOSE: f32 = 5.0;
/// Packing one vector of weights, and waiting for it with no multiplies to hide the wait.
pub const PACK: f32 = 10.0;
/// Moving one value on its own.
const SCATTER: f32 = 1.5;
/// Starting on a row, in a copy or in the epilogue.
const ROW: f32 = 4.0;
/// Adding up the lanes of one sum.
const FOLD: f32 = 4.0;
/// A step of a tile takes this long however few its sums are, since each waits for the last.
const LATENCY: f32 = 4.0;
/// Rows of fewer vectors than this are worth joining, if there are this many of them.
const SHORT_ROW: usize = 4;
pub const JOINED_ROWS: usize = 16;
/// From this many columns on, [`Method::Dot`] saves more conversions than a copy of its rows costs.
const DOT_COLUMNS_TO_COPY: usize = 80;
/// The most rows that share one copy of the panels. It bounds the scratch memory for their sums.
pub const MAX_ROWS: usize = 1056;

/// A way to run a product.
#[derive(Clone, Copy)]
pub struct Choice {
    pub set: &'static KernelSet,
    pub method: Method,
    /// Whether the lanes are tokens and the rows are the weights', not the other way round.
    pub swapped: bool,
    /// Of one batch.
    pub cost: f32,
}

/// The fastest way, with the kernel that the call names if it does.
#[inline]
pub fn choose(problem: &Problem, [tokens, weights]: [&Side; 2]) -> Result<Choice> {
    // Each method, and whether it is swapped.
    let ways: &[_] = match weights.order {
        Order::Rows => &[
            (Method::Outer, false),
            (Method::Dot, false),
            (Method::Outer, true),
            (Method::Dot, true),
        ],
        Order::Single | Order::Pairs => &[(Method::Outer, false)],
        Order::Sparse24 => &[(Method::Permute24, false), (Method::Gather24, true)],
    };
    let mut best: Option<Choice> = None;
    for set in KernelSet::supported(problem.dtype) {
        let costs = Costs::new(set, problem);
        for &(method, swapped) in ways {
            let sides = if swapped { [weights, tokens] } else { [tokens, weights] };
            let named = problem.kernel.is_none_or(|name| set.name(method) == Some(name));
            if !(named && can_run(set, method, sides[1], problem.k)) {
                continue;
            }
            let least = best.map_or(f32::INFINITY, |best| best.cost);
            if let Some(cost) = costs.total_below(least, method, sides) {
                best = Some(Choice { set, method, swapped, cost });
            }
        }
        // Pairs do not suit every layout, but no later set is better than one of single values.
        if best.is_some() && set.copy_pairs.is_none() {
            break;
        }
    }
    best.ok_or_else(|| {
        let name = problem.kernel.unwrap_or("this processor");
        Error::Unsupported(format!(
            "{name} cannot multiply {} weights in this layout",
            problem.dtype
        ))
    })
}

#[inline]
fn can_run(set: &KernelSet, method: Method, lanes: &Side, k: usize) -> bool {
    let pairs = set.copy_pairs.is_some();
    match method {
        Method::Outer => lanes.order == Order::Rows || (lanes.order == Order::Pairs) == pairs,
        Method::Dot => lanes.along_k && reads_whole(set, method, k),
        Method::Permute24 => true,
        Method::Gather24 => !set.gather24.is_empty(),
    }
}

/// Whether the sums must be transposed before they meet the output.
#[inline]
pub fn turns([rows, lanes]: [&Side; 2]) -> bool {
    !lanes.along_out && rows.along_out && rows.extent > 1
}

/// Whether the output's rows are short and abut, so that the epilogue can take many as one.
#[inline]
pub fn joins_sums(set: &KernelSet, problem: &Problem, [rows, lanes]: [&Side; 2]) -> bool {
    lanes.extent < SHORT_ROW * set.lanes
        && rows.extent >= JOINED_ROWS
        && lanes.along_out
        && rows.out_pitch == lanes.extent * problem.out_size()
}

/// Whether the same is true of the rows along K, and of their copy.
#[inline]
pub fn joins_rows(set: &KernelSet, rows: &Side, k: usize) -> bool {
    k < SHORT_ROW * set.lanes && rows.along_k && rows.pitch == rows.span
}

/// Whether the kernel reads no padding past K in its rows.
#[inline]
pub fn reads_whole(set: &KernelSet, method: Method, k: usize) -> bool {
    let pairs = set.copy_pairs.is_some();
    let together = if method == Method::Permute24 { 4 } else { 1 + usize::from(pairs) };
    k & (together - 1) == 0
}

/// Whether the kernel should widen 16-bit rows for each tile, rather than once in a copy.
#[inline]
pub fn converts_rows(set: &KernelSet, method: Method, [rows, lanes]: [&Side; 2], k: usize) -> bool {
    let few_tiles = match method {
        Method::Outer => {
            let whole_strip = rows.extent >= set.outer[set.outer.len() - 1].rows;
            lanes.extent <= 3 * set.cell_width() && whole_strip && !joins_rows(set, rows, k)
        }
        Method::Dot => lanes.extent < DOT_COLUMNS_TO_COPY,
        _ => false,
    };
    set.converts() && rows.along_k && few_tiles
}

/// The model of one product on one instruction set.
struct Costs<'a> {
    set: &'a KernelSet,
    problem: &'a Problem<'a>,
    pairs: bool,
}

impl<'a> Costs<'a> {
    #[inline]
    fn new(set: &'a KernelSet, problem: &'a Problem) -> Self {
        Self { set, problem, pairs: set.copy_pairs.is_some() }
    }

    #[inline]
    fn total_below(&self, least: f32, method: Method, sides: [&Side; 2]) -> Option<f32> {
        let (products, multiplies) =
            (float(self.problem.products()), self.multiplies(method, sides));
        if multiplies >= least {
            return None;
        }
        // Where two ways are close, lanes along the output are the safer one.
        let doubt = if sides[1].along_out { 1.0 } else { 1.03 };
        let total =
            doubt * (products * (multiplies + self.copies(method, sides)) + self.sums(sides));
        (total < least).then_some(total)
    }

    #[inline]
    fn multiplies(&self, method: Method, [rows, lanes]: [&Side; 2]) -> f32 {
        let (set, k, height) = (self.set, self.problem.k, float(rows.extent));
        let (vectors, share) =
            (self.cell_vectors(lanes.extent), if self.pairs { 0.5 } else { 1.0 });
        match method {
            Method::Outer => {
                // A narrow tile has more broadcasts to its multiplies, and hides their misses less.
                let broadcast = match rows.extent.saturating_mul(k) > set.cache_bytes {
                    _ if is_amd() => 0.1,
                    true => 0.7,
                    false => 0.25,
                };
                (height * (vectors + broadcast)).max(LATENCY) * share * float(k)
            }
            Method::Dot => {
                let converts = set.converts() && !is_amd();
                let steps = self.vectors(k >> usize::from(self.pairs));
                let sum = steps * if converts { 1.35 } else { 1.15 } + FOLD + steps / 16.0;
                (height * sum + ROW) * padded(lanes.extent, DOT_COLUMNS)
            }
            // Each of half the multiplies needs a shuffle, or a load and its share of a broadcast.
            Method::Permute24 => {
                // On AMD, half of the shuffles go to a port that does not multiply.
                let share = match (self.pairs, is_amd()) {
                    (true, _) => 0.7,
                    (_, true) if set.converts() => 0.9,
                    (_, true) => 0.8,
                    _ => 1.0,
                };
                (share * height * vectors).max(LATENCY / 2.0) * padded(k, 4)
            }
            Method::Gather24 => {
                let tiles = float(lanes.extent.div_ceil(set.gather24[0].cells * set.cell_width()));
                (0.6 * vectors + 0.35 * tiles)
                    * padded(rows.extent, set.cell_width())
                    * padded(k, 4)
            }
        }
    }

    #[inline]
    fn copies(&self, method: Method, [rows, lanes]: [&Side; 2]) -> f32 {
        let (k, whole) = (self.problem.k, reads_whole(self.set, method, self.problem.k));
        let rows_stay = match method {
            Method::Gather24 => true,
            Method::Dot if self.set.converts() => converts_rows(self.set, method, [rows, lanes], k),
            Method::Dot => rows.along_k,
            _ if self.pairs => rows.along_k && whole,
            Method::Permute24 => rows.along_k && !self.set.converts() && whole,
            Method::Outer if self.set.converts() => {
                !lanes.across && converts_rows(self.set, method, [rows, lanes], k)
            }
            Method::Outer => rows.along_k || rows.near,
        };
        let rows_copy = if rows_stay {
            0.0
        } else if joins_rows(self.set, rows, k) && whole {
            MOVE * self.vectors(rows.extent.saturating_mul(k))
        } else {
            self.copy([rows.extent, k], [rows.across, rows.along_k], TRANSPOSE)
        };
        let panels_copy = match method {
            _ if lanes.order != Order::Rows => 0.0,
            Method::Dot => 0.0,
            Method::Outer if lanes.across && self.pairs => {
                PACK * self.cell_vectors(lanes.extent) * float(k.div_ceil(2))
            }
            Method::Outer if lanes.across => self.cell_vectors(lanes.extent) * float(k),
            _ => {
                let steps = k >> usize::from(self.pairs && lanes.along_k);
                let cached = lanes.extent.saturating_mul(lanes.span) <= self.set.cache_bytes;
                self.copy(
                    [steps, lanes.extent],
                    [lanes.along_k, lanes.across],
                    if cached { TRANSPOSE } else { PACK },
                )
            }
        };
        rows_copy + panels_copy * (1.0 + float(rows.extent) / MAX_ROWS as f32)
    }

    /// Storing the sums, and taking them through the epilogue.
    #[inline]
    fn sums(&self, sides @ [rows, lanes]: [&Side; 2]) -> f32 {
        let finish = match self.problem.activation {
            Activation::None | Activation::Relu => 3.0,
            _ => 16.0,
        };
        let (height, width) = (float(rows.extent), float(lanes.extent));
        let ragged = if lanes.extent & (self.set.lanes - 1) == 0 { 0.0 } else { MOVE };
        let stores = height * (MOVE * self.cell_vectors(lanes.extent) + ragged);
        stores
            + if turns(sides) {
                self.copy([lanes.extent, rows.extent], [true, false], TRANSPOSE)
                    + width * (finish * self.vectors(rows.extent) + ROW)
            } else if !lanes.along_out {
                height * (finish * self.vectors(lanes.extent) + SCATTER * width + ROW)
            } else if self.problem.is_bare_sum() {
                0.0
            } else if joins_sums(self.set, self.problem, sides) {
                finish * self.vectors(rows.extent.saturating_mul(lanes.extent))
            } else {
                height * (finish * self.vectors(lanes.extent) + ROW)
            }
    }

    /// Copying a block into rows of cells. `contiguous` says along which axes its source is.
    #[inline]
    fn copy(&self, [rows, columns]: [usize; 2], contiguous: [bool; 2], transpose: f32) -> f32 {
        match contiguous {
            [_, true] => float(rows) * (MOVE * self.cell_vectors(columns) + ROW),
            [true, _] if rows > FEW_ROWS => {
                // A square of which half is used takes half the shuffles.
                let share = if 2 * rows <= self.set.lanes { 0.7 } else { 1.0 };
                share * transpose * padded(rows, self.set.lanes) * self.cell_vectors(columns)
            }
            _ => float(rows) * (SCATTER * float(columns) + PACK * self.cell_vectors(columns)),
        }
    }

    #[inline]
    fn vectors(&self, values: usize) -> f32 {
        float(values.saturating_add(self.set.lanes - 1) >> self.set.lanes.ilog2())
    }

    /// The vectors in the whole cells that hold `values`.
    #[inline]
    fn cell_vectors(&self, values: usize) -> f32 {
        float((self.set.cells(values) * self.set.cell_width()) >> self.set.lanes.ilog2())
    }
}

/// Extents fit an `isize`, which converts in one instruction.
#[inline]
fn float(extent: usize) -> f32 {
    extent as isize as f32
}

/// `extent`, rounded up to a multiple of a power of two.
#[inline]
fn padded(extent: usize, unit: usize) -> f32 {
    float(extent) + float(extent.wrapping_neg() & (unit - 1))
}
