//! The two ways in which the epilogue takes several vectors of a matrix at once.

use crate::simd::{Format, Grid, LINE, Lanes, Lines, Vector, move_values, prefetch};

/// A place for `N` vectors, the same in each matrix. The `unsafe` methods need a processor that
/// supports `V`, and a grid of `F` that holds the place.
pub trait Run: Copy {
    unsafe fn load<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) -> Lanes<V, N>;
    unsafe fn store<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid, values: Lanes<V, N>);
    fn prefetch<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid);
}

/// Whole vectors that follow each other in a row. Rows must be contiguous, or constant to load.
#[derive(Clone, Copy)]
pub struct Along {
    pub row: usize,
    pub column: usize,
}

impl Along {
    #[inline(always)]
    fn at(self, grid: Grid, size: usize, lane: usize) -> *mut u8 {
        grid.at(self.row, 0).wrapping_add((self.column + lane) * size)
    }
}

impl Run for Along {
    #[inline(always)]
    unsafe fn load<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) -> Lanes<V, N> {
        // SAFETY: the caller vouches that the grid holds the run.
        unsafe {
            if grid.column == 0 {
                return Lanes([F::splat(grid.at(self.row, 0)); N]);
            }
            let mut values = [V::zero(); N];
            for index in 0..N {
                values[index] = F::load(self.at(grid, F::SIZE, index * V::LANES), V::LANES);
            }
            Lanes(values)
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector, F: Format<V>, const N: usize>(
        self,
        grid: Grid,
        values: Lanes<V, N>,
    ) {
        for index in 0..N {
            // SAFETY: the caller vouches that the grid holds the run.
            unsafe {
                F::store(values.0[index], self.at(grid, F::SIZE, index * V::LANES), V::LANES)
            };
        }
    }

    #[inline(always)]
    fn prefetch<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) {
        for line in 0..(N * V::LANES * F::SIZE).div_ceil(LINE) {
            prefetch(self.at(grid, F::SIZE, line * LINE / F::SIZE));
        }
    }
}

/// Part of a vector in each of a few neighbouring rows, under any strides; or the end of one row
/// that is contiguous or constant. The last vector stands in for any that are missing.
#[derive(Clone, Copy)]
pub struct Edge {
    pub row: usize,
    pub column: usize,
    /// At most `N` rows and a vector's lanes, or one row and `N` vectors' lanes. Neither is 0.
    pub shape: [usize; 2],
}

impl Edge {
    /// Where each vector starts, and how many values it has.
    #[inline(always)]
    fn vectors<V: Vector, const N: usize>(self, part: Grid) -> [(*mut u8, usize); N] {
        let [rows, columns] = self.shape;
        let (last, step, lanes) = match columns > V::LANES {
            true => ((columns - 1) / V::LANES, V::LANES.wrapping_mul(part.column), V::LANES),
            false => (rows - 1, part.row, 0),
        };
        let mut vectors = [(part.start, 0); N];
        for index in 0..N {
            let place = index.min(last);
            let start = part.start.wrapping_add(place.wrapping_mul(step));
            vectors[index] = (start, V::LANES.min(columns - place * lanes));
        }
        vectors
    }
}

impl Run for Edge {
    #[inline(always)]
    unsafe fn load<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) -> Lanes<V, N> {
        let (mut part, mut lines) = (grid.from(self.row, self.column), Lines::<N>::new());
        // SAFETY: the caller vouches that the grid holds the run, and a line holds any vector.
        unsafe {
            let mut values = [V::zero(); N];
            if part.column == 0 {
                let vectors = self.vectors::<V, N>(part);
                for index in 0..N {
                    values[index] = F::splat(vectors[index].0);
                }
                return Lanes(values);
            }
            if part.column != F::SIZE {
                let staged = lines.grid(1, F::SIZE);
                move_values([part, staged], self.shape, F::SIZE);
                part = staged;
            }
            let vectors = self.vectors::<V, N>(part);
            for index in 0..N {
                values[index] = F::load(vectors[index].0, vectors[index].1);
            }
            Lanes(values)
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector, F: Format<V>, const N: usize>(
        self,
        grid: Grid,
        values: Lanes<V, N>,
    ) {
        let (part, mut lines) = (grid.from(self.row, self.column), Lines::<N>::new());
        let staged = lines.grid(1, F::SIZE);
        let vectors = self.vectors::<V, N>(if part.column == F::SIZE { part } else { staged });
        // SAFETY: the caller vouches that the grid holds the run, and a line holds any vector.
        unsafe {
            for index in 0..N {
                F::store(values.0[index], vectors[index].0, vectors[index].1);
            }
            if part.column != F::SIZE {
                move_values([staged, part], self.shape, F::SIZE);
            }
        }
    }

    #[inline(always)]
    fn prefetch<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) {
        for index in 0..N {
            prefetch(grid.at(self.row + index, self.column));
        }
    }
}
