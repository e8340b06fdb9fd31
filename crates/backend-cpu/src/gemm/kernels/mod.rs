//! The microkernels. Each is one generic body that adds a few rows times a few panels to a tile of
//! sums; the tile's shape and the vector type are all that differ between instruction sets.

mod dot;
mod gather24;
mod outer;
mod permute24;

pub use dot::{DOT_COLUMNS, Dot};
pub use gather24::{GATHER_DEPTH, Gather24};
pub use outer::Outer;
pub use permute24::Permute24;

use super::copy::cell_width;
use crate::simd::{Grid, LINE, Vector, opaque, prefetch};

/// One call of a microkernel: `sums[row][lane] += Σₖ rows[row][k] · panels[k][lane]`.
///
/// A kernel of `ROWS` rows and some cells reads `row_count` rows, repeating the last one, and
/// writes `ROWS` rows of whole cells.
pub struct Tile {
    /// The values that are broadcast. Each row is contiguous along K.
    pub rows: Grid,
    pub row_count: usize,
    /// The values in the vectors' lanes. Its rows are steps along K, and its columns are cells.
    pub panels: Grid,
    /// How many lanes hold values. Panels of cells are padded, so only [`Dot`] asks.
    pub lane_count: usize,
    /// The extent along K, in elements.
    pub depth: usize,
    /// Each row is contiguous.
    pub sums: Grid,
    /// Whether `sums` holds values to add to.
    pub started: bool,
    pub ahead: Ahead,
}

/// The weights that a kernel prefetches while it reads its own.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// Bytes from the first weight read to the first one prefetched.
    pub distance: usize,
    /// The speed of the prefetches against that of the reads, in parts of [`Self::FULL_PACE`].
    pub pace: usize,
    /// Bytes between the streams that are prefetched, if they do not lie like those that are read.
    pub stride: Option<usize>,
}

impl Ahead {
    pub const FULL_PACE: usize = 256;
    pub const NOTHING: Self = Self { distance: 0, pace: 0, stride: None };

    /// As fast as the reads, in the same streams.
    pub const fn by(distance: usize) -> Self {
        Self { distance, pace: Self::FULL_PACE, stride: None }
    }

    /// Follows `streams`, which a kernel reads down their columns, a row at each step.
    #[inline(always)]
    fn cursor(self, streams: Grid) -> Cursor {
        let start = streams.start.wrapping_add(self.distance);
        Cursor(Grid {
            start,
            row: streams.row.wrapping_mul(self.pace) / Self::FULL_PACE,
            column: self.stride.unwrap_or(streams.column),
        })
    }
}

struct Cursor(Grid);

impl Cursor {
    #[inline(always)]
    fn step(&mut self, streams: usize) {
        for stream in 0..streams {
            prefetch(self.0.at(0, stream));
        }
        self.0.start = opaque(self.0.at(1, 0));
    }
}

impl Tile {
    #[inline(always)]
    fn row_starts<const ROWS: usize>(&self) -> [*const u8; ROWS] {
        std::array::from_fn(|row| self.rows.at(row.min(self.row_count - 1), 0).cast_const())
    }

    /// Asks for the earlier sums that [`add_sums`](Self::add_sums) will want.
    #[inline(always)]
    fn prefetch_sums<V: Vector, const ROWS: usize, const VECTORS: usize>(&self) {
        if self.started {
            for row in 0..ROWS {
                for cell in 0..locate::<V>(VECTORS)[0] {
                    prefetch(self.sums.at(row, 0).wrapping_add(cell * LINE));
                }
            }
        }
    }

    /// Adds a kernel's sums to those from `first_row` on.
    ///
    /// Adding last hides the wait for the earlier sums, and keeps the rounding error of a long K low.
    #[inline(always)]
    unsafe fn add_sums<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        first_row: usize,
        mut sums: [[V; VECTORS]; ROWS],
    ) {
        let target = Grid { column: size_of::<V>(), ..self.sums.from(first_row, 0) };
        // SAFETY: the tile's sums have room for the kernel's shape.
        unsafe {
            if self.started {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let earlier = V::load(target.at(row, vector), V::LANES);
                        sums[row][vector] = sums[row][vector].add(earlier);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector].store(target.at(row, vector), V::LANES);
                }
            }
        }
    }
}

/// The cell that a tile's `vector` lies in, and its first lane there.
#[inline(always)]
const fn locate<V: Vector>(vector: usize) -> [usize; 2] {
    [vector * V::LANES / cell_width::<V>(), vector * V::LANES % cell_width::<V>()]
}
