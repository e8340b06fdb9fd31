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

use std::hint::black_box;

use super::copy::cell_width;
use crate::simd::{Grid, LINE, Routine, Vector, opaque, prefetch};

/// The work of a microkernel: `sums[row][lane] += Σₖ rows[row][k] · panels[k][lane]`.
///
/// A kernel covers any number of rows, and any multiple of its cells. Only the last cell may be partly
/// filled, and no sum outside the counts is touched.
#[derive(Clone, Copy)]
pub struct Tile {
    /// The values that are broadcast, with K along the columns. Those are contiguous, except that
    /// [`Outer`] takes any stride but 0.
    pub rows: Grid,
    pub row_count: usize,
    /// The values in the vectors' lanes. Its rows are steps along K, and its columns are cells.
    pub panels: Grid,
    pub lane_count: usize,
    /// The extent along K, in elements.
    pub depth: usize,
    /// In this many last steps, [`Outer`] may not read the last cell's spare lanes.
    pub ragged: usize,
    /// Each row is contiguous.
    pub sums: Grid,
    /// Whether `sums` holds values to add to.
    pub started: bool,
    /// How many rows further on the sums are worth prefetching, if at all.
    pub far: Option<usize>,
    pub ahead: Ahead,
}

/// A design of kernel, and the part of a tile that fits its registers.
pub trait Kernel {
    /// The rows of that part.
    const ROWS: usize;
    /// Its cells, and the lanes that they have.
    const CELLS: usize;
    const LANES: usize;

    /// Multiplies as many of the first rows and lanes as fit.
    ///
    /// # Safety
    ///
    /// As for [`Routine::run`].
    unsafe fn multiply(tile: &Tile);
}

/// Runs a [`Kernel`] over a tile of any size, a strip of rows at a time.
pub struct Cover<K>(K);

impl<K: Kernel> Routine for Cover<K> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run(whole: &Tile) {
        let fits = whole.lane_count <= K::LANES && whole.row_count <= K::ROWS;
        // A copy would wait for the caller's stores, which shows in a small product.
        let mut rest = if fits { None } else { Some(*whole) };
        loop {
            // Kept in memory, so that the kernel's inner loop has every register.
            let rest = black_box(&mut rest);
            // SAFETY: this is a part of the caller's tile.
            unsafe { K::multiply(rest.as_ref().unwrap_or(whole)) };
            match rest {
                Some(rest) if rest.lane_count > K::LANES => rest.skip(K::CELLS, K::LANES),
                Some(rest) if rest.row_count > K::ROWS => {
                    rest.row_count -= K::ROWS;
                    rest.rows.start = rest.rows.at(K::ROWS, 0);
                    rest.sums.start = whole.sums.at(whole.row_count - rest.row_count, 0);
                    (rest.panels.start, rest.lane_count) = (whole.panels.start, whole.lane_count);
                    rest.ahead.distance = whole.ahead.distance;
                }
                _ => return,
            }
        }
    }
}

/// The weights that a kernel prefetches while it reads its own.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// Bytes from the first weight read to the first one prefetched.
    pub distance: usize,
    /// The speed of the prefetches against that of the reads, in parts of [`Self::FULL_PACE`].
    pub pace: usize,
    /// Bytes between the streams that are prefetched, less those between the ones that are read.
    pub spread: usize,
}

impl Ahead {
    pub const FULL_PACE: usize = 256;
    pub const NOTHING: Self = Self { distance: 0, pace: 0, spread: 0 };

    /// As fast as the reads, in the same streams.
    pub const fn by(distance: usize) -> Self {
        Self { distance, pace: Self::FULL_PACE, spread: 0 }
    }

    /// Follows `streams`, which a kernel reads down their columns, a row at each step.
    #[inline(always)]
    fn cursor(self, streams: Grid) -> Cursor {
        Cursor(Grid {
            start: streams.start.wrapping_add(self.distance),
            row: streams.row.wrapping_mul(self.pace) / Self::FULL_PACE,
            column: streams.column.wrapping_add(self.spread),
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
    /// Drops the first `cells`, which hold `lanes` values.
    #[inline(always)]
    pub fn skip(&mut self, cells: usize, lanes: usize) {
        self.panels = self.panels.from(0, cells);
        self.sums = self.sums.from(0, lanes);
        self.lane_count -= lanes;
        self.ahead.distance =
            self.ahead.distance.wrapping_add(self.ahead.spread.wrapping_mul(cells));
    }

    /// Where the rows start. The last one stands in for any that are missing.
    #[inline(always)]
    fn row_starts<const ROWS: usize>(&self) -> [*const u8; ROWS] {
        let mut starts = [self.rows.start.cast_const(); ROWS];
        for row in 1..ROWS {
            let stride = if row < self.row_count { self.rows.row } else { 0 };
            starts[row] = starts[row - 1].wrapping_add(stride);
        }
        starts
    }

    /// How many lanes of one of the tile's vectors hold values.
    #[inline(always)]
    fn lanes_of<V: Vector, const VECTORS: usize>(&self, vector: usize) -> usize {
        if locate::<V>(vector)[0] + 1 < locate::<V>(VECTORS)[0] {
            return V::LANES;
        }
        V::LANES.min(self.lane_count.saturating_sub(vector * V::LANES))
    }

    /// Asks for the lines that [`add_sums`](Self::add_sums) will want.
    #[inline(always)]
    fn prefetch_sums<V: Vector, const ROWS: usize, const VECTORS: usize>(&self) {
        if let Some(rows) = self.far {
            let mut line = self.sums.at(rows, 0);
            for _ in 0..ROWS {
                for cell in 0..locate::<V>(VECTORS)[0] {
                    prefetch(line.wrapping_add(cell * LINE));
                }
                line = opaque(line.wrapping_add(self.sums.row));
            }
        }
    }

    /// Adds a kernel's sums to those from `first_row` on, which must be one of the tile's rows.
    ///
    /// Adding last hides the wait for the earlier sums, and keeps the rounding error of a long K low.
    #[inline(always)]
    unsafe fn add_sums<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        first_row: usize,
        sums: [[V; VECTORS]; ROWS],
    ) {
        let (&Self { sums: grid, started, .. }, height) = (self, self.row_count - first_row);
        let mut counts = [0; VECTORS];
        for vector in 0..VECTORS {
            counts[vector] = self.lanes_of::<V, VECTORS>(vector);
        }
        let mut target = Grid { column: size_of::<V>(), ..grid.from(first_row, 0) };
        // The compiler would keep a loop that can end early, and so move the sums to memory.
        macro_rules! unrolled {
            ($($row:literal)*) => {$(
                if const { $row < ROWS } && ($row == 0 || $row < height) {
                    // SAFETY: the row is one of the tile's, and the counts stop at its last lane.
                    unsafe { add_row(sums[$row % ROWS], target, counts, started) };
                    target.start = opaque(target.at(1, 0));
                }
            )*};
        }
        const { assert!(ROWS <= 8) };
        unrolled!(0 1 2 3 4 5 6 7);
        let _ = target;
    }
}

/// Stores the first `counts` lanes of each vector in a row, added to those there if it has `started`.
#[inline(always)]
unsafe fn add_row<V: Vector, const VECTORS: usize>(
    mut sums: [V; VECTORS],
    row: Grid,
    counts: [usize; VECTORS],
    started: bool,
) {
    // SAFETY: the caller vouches for those lanes.
    unsafe {
        if started {
            for vector in 0..VECTORS {
                sums[vector] = sums[vector].add(V::load(row.at(0, vector), counts[vector]));
            }
        }
        for vector in 0..VECTORS {
            sums[vector].store(row.at(0, vector), counts[vector]);
        }
    }
}

/// The cell that a tile's `vector` lies in, and its first lane there.
#[inline(always)]
const fn locate<V: Vector>(vector: usize) -> [usize; 2] {
    [vector * V::LANES / cell_width::<V>(), vector * V::LANES % cell_width::<V>()]
}
