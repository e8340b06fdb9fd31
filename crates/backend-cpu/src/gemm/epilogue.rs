//! The one epilogue: each finished sum is loaded once, meets every term in registers, and is
//! rounded and stored once.

use std::marker::PhantomData;
use std::ops::Range;

use sparsefuse_core::Activation;

use crate::simd::{Format, Grid, Lanes, Native, Routine, Vector, opaque, prefetch};

/// A matrix of the call's element type, or of the sums' type if it is `wide`.
#[derive(Clone, Copy)]
pub struct Term {
    pub grid: Grid,
    pub wide: bool,
}

/// `activation(alpha·sum + beta·c + bias)·(alpha·gating + gating_bias) + residual`.
#[derive(Clone, Copy)]
pub struct Terms {
    pub alpha: f64,
    pub beta: f64,
    pub activation: Activation,
    pub c: Option<Term>,
    pub bias: Option<Term>,
    pub gating_bias: Option<Term>,
    pub residual: Option<Term>,
    /// Either the same as `c` or `residual`, or apart from them.
    pub out: Term,
}

/// Sums to finish. Every grid holds `shape` items, and the rows of sums are contiguous.
pub struct Sums {
    pub sums: Grid,
    pub gating: Option<Grid>,
    pub shape: [usize; 2],
    /// How many rows and columns further on the next call's terms lie, if they are worth prefetching.
    pub ahead: Option<[usize; 2]>,
    pub terms: Terms,
}

pub struct Finish<V, F>(PhantomData<(V, F)>);

/// How many vectors go through the activation together.
const TOGETHER: usize = 4;

impl<V: Vector, F: Format<V>> Routine for Finish<V, F> {
    type Args = Sums;

    #[inline(always)]
    unsafe fn run(args: &Sums) {
        let ([rows, columns], terms) = (args.shape, &args.terms);
        let all =
            [&terms.c, &terms.bias, &terms.gating_bias, &terms.residual].into_iter().flatten();
        let contiguous = all.chain([&terms.out]).all(|term| term.grid.column == Self::size(term));
        let bulk = if contiguous { columns - columns % (TOGETHER * V::LANES) } else { 0 };
        let tall = if contiguous { rows - rows % TOGETHER } else { 0 };
        // Vectors go together along the rows, and then down the columns that are left.
        let mut runs = Runs { rows: 0..rows, columns: 0..bulk, step: [0, V::LANES] };
        loop {
            // SAFETY: these parts lie within the shape, and are contiguous.
            unsafe { Self::finish_all::<TOGETHER>(args, &runs) };
            if runs.step[0] == 1 || bulk == columns {
                break;
            }
            runs = Runs { rows: 0..tall, columns: bulk..columns, step: [1, 0] };
        }
        // SAFETY: this part lies within the shape.
        unsafe {
            Self::finish_all::<1>(
                args,
                &Runs { rows: tall..rows, columns: bulk..columns, step: [1, 0] },
            )
        };
    }
}

/// A part of the sums, to cover with runs of vectors that lie `step` rows and columns apart.
struct Runs {
    rows: Range<usize>,
    columns: Range<usize>,
    step: [usize; 2],
}

/// Where a run starts, how its vectors follow each other, and how many values each has.
#[derive(Clone, Copy)]
struct Run {
    at: [usize; 2],
    step: [usize; 2],
    count: usize,
}

impl<V: Vector, F: Format<V>> Finish<V, F> {
    /// Runs of several vectors must fit the part exactly, in grids that are contiguous.
    #[inline(always)]
    unsafe fn finish_all<const N: usize>(args: &Sums, Runs { rows, columns, step }: &Runs) {
        let mut row = rows.start;
        while row < rows.end {
            let mut column = columns.start;
            while column < columns.end {
                let run = Run {
                    at: [row, column],
                    step: *step,
                    count: V::LANES.min(columns.end - column),
                };
                // Hidden, or the compiler would keep and advance an address for every vector of every term.
                let args = opaque(std::ptr::from_ref(args).cast_mut().cast()).cast::<Sums>();
                // SAFETY: that is still the same reference, and the run lies within the part.
                unsafe { Self::finish::<N>(&*args, run) };
                column += V::LANES.max(N * step[1]);
            }
            row += (N * step[0]).max(1);
        }
    }

    #[inline(always)]
    unsafe fn finish<const N: usize>(args: &Sums, run: Run) {
        let terms = &args.terms;
        // SAFETY: the caller vouches that every grid holds these values.
        unsafe {
            let mut x = Self::scaled::<N>(args.sums, terms.alpha, run);
            if let Some(c) = &terms.c {
                x = Self::load(c, run).mul_add(x.constant(terms.beta), x);
            }
            if let Some(bias) = &terms.bias {
                x = x + Self::load(bias, run);
            }
            x = x.activate(terms.activation);
            if let Some(gating) = args.gating {
                let mut factor = Self::scaled(gating, terms.alpha, run);
                if let Some(bias) = &terms.gating_bias {
                    factor = factor + Self::load(bias, run);
                }
                x = x * factor;
            }
            if let Some(residual) = &terms.residual {
                x = x + Self::load(residual, run);
            }
            if let Some([rows, columns]) = args.ahead {
                let next = Run { at: [run.at[0] + rows, run.at[1] + columns], ..run };
                next.prefetch::<V, F, N>(terms.out.grid);
                if let Some(addend) = terms.residual.as_ref().or(terms.c.as_ref()) {
                    next.prefetch::<V, F, N>(addend.grid);
                }
            }
            if Self::size(&terms.out) == F::SIZE {
                run.store::<V, F, N>(terms.out.grid, x);
            } else {
                run.store::<V, Native, N>(terms.out.grid, x);
            }
        }
    }

    #[inline(always)]
    fn size(term: &Term) -> usize {
        if term.wide { size_of::<V::Scalar>() } else { F::SIZE }
    }

    #[inline(always)]
    unsafe fn scaled<const N: usize>(sums: Grid, alpha: f64, run: Run) -> Lanes<V, N> {
        let sums = Grid { column: size_of::<V::Scalar>(), ..sums };
        // SAFETY: the caller vouches that the grid holds these values.
        let x = unsafe { run.load::<V, Native, N>(sums) };
        if alpha == 1.0 { x } else { x * x.constant(alpha) }
    }

    #[inline(always)]
    unsafe fn load<const N: usize>(term: &Term, run: Run) -> Lanes<V, N> {
        // SAFETY: the caller vouches that the grid holds these values.
        unsafe {
            if Self::size(term) == F::SIZE {
                run.load::<V, F, N>(term.grid)
            } else {
                run.load::<V, Native, N>(term.grid)
            }
        }
    }
}

impl Run {
    /// The run's values in `grid`: its rows are the vectors.
    #[inline(always)]
    fn within<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) -> Grid {
        let grid = if N > 1 { Grid { column: F::SIZE, ..grid } } else { grid };
        let row = self.step[0] * grid.row + self.step[1] * grid.column;
        Grid { row, ..grid.from(self.at[0], self.at[1]) }
    }

    #[inline(always)]
    fn prefetch<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) {
        let run = self.within::<V, F, N>(grid);
        for index in 0..N {
            prefetch(run.at(index, 0));
        }
    }

    #[inline(always)]
    unsafe fn load<V: Vector, F: Format<V>, const N: usize>(self, grid: Grid) -> Lanes<V, N> {
        let from = self.within::<V, F, N>(grid);
        // SAFETY: the caller vouches that the grid holds the run.
        unsafe {
            let mut values = [V::zero(); N];
            for index in 0..N {
                values[index] = F::gather(from.at(index, 0), from.column, self.count);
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
        let to = self.within::<V, F, N>(grid);
        for index in 0..N {
            // SAFETY: the caller vouches that the grid holds the run.
            unsafe { F::scatter(values.0[index], to.at(index, 0), to.column, self.count) };
        }
    }
}
