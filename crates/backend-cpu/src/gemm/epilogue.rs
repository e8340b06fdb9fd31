//! The one epilogue: each finished sum is loaded once, meets every term in registers, and is
//! rounded and stored once.

use std::marker::PhantomData;

use sparsefuse_core::Activation;

use crate::simd::{Format, Grid, Lanes, Native, Routine, Vector};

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
        for row in 0..rows {
            let mut column = 0;
            while column < bulk {
                // SAFETY: these columns lie within the shape, and are contiguous.
                unsafe { Self::finish::<TOGETHER>(args, [row, column], V::LANES) };
                column += TOGETHER * V::LANES;
            }
            while column < columns {
                let count = V::LANES.min(columns - column);
                // SAFETY: these columns lie within the shape.
                unsafe { Self::finish::<1>(args, [row, column], count) };
                column += V::LANES;
            }
        }
    }
}

impl<V: Vector, F: Format<V>> Finish<V, F> {
    /// Finishes `N` vectors of `count` values from `at`. Several must be whole and contiguous.
    #[inline(always)]
    unsafe fn finish<const N: usize>(args: &Sums, at: [usize; 2], count: usize) {
        let terms = &args.terms;
        // SAFETY: the caller vouches that every grid holds these values.
        unsafe {
            let mut x = Self::scaled::<N>(args.sums, terms.alpha, at, count);
            if let Some(c) = &terms.c {
                x = Self::load(c, at, count).mul_add(x.constant(terms.beta), x);
            }
            if let Some(bias) = &terms.bias {
                x = x + Self::load(bias, at, count);
            }
            x = x.activate(terms.activation);
            if let Some(gating) = args.gating {
                let mut factor = Self::scaled(gating, terms.alpha, at, count);
                if let Some(bias) = &terms.gating_bias {
                    factor = factor + Self::load(bias, at, count);
                }
                x = x * factor;
            }
            if let Some(residual) = &terms.residual {
                x = x + Self::load(residual, at, count);
            }
            if Self::size(&terms.out) == F::SIZE {
                Run::new::<V, F, N>(terms.out.grid, at).store::<V, F, N>(x, count);
            } else {
                Run::new::<V, Native, N>(terms.out.grid, at).store::<V, Native, N>(x, count);
            }
        }
    }

    #[inline(always)]
    fn size(term: &Term) -> usize {
        if term.wide { size_of::<V::Scalar>() } else { F::SIZE }
    }

    #[inline(always)]
    unsafe fn scaled<const N: usize>(
        sums: Grid,
        alpha: f64,
        at: [usize; 2],
        count: usize,
    ) -> Lanes<V, N> {
        let sums = Grid { column: size_of::<V::Scalar>(), ..sums };
        // SAFETY: the caller vouches that the grid holds these values.
        let x = unsafe { Run::new::<V, Native, N>(sums, at).load::<V, Native, N>(count) };
        if alpha == 1.0 { x } else { x * x.constant(alpha) }
    }

    #[inline(always)]
    unsafe fn load<const N: usize>(term: &Term, at: [usize; 2], count: usize) -> Lanes<V, N> {
        // SAFETY: the caller vouches that the grid holds these values.
        unsafe {
            if Self::size(term) == F::SIZE {
                Run::new::<V, F, N>(term.grid, at).load::<V, F, N>(count)
            } else {
                Run::new::<V, Native, N>(term.grid, at).load::<V, Native, N>(count)
            }
        }
    }
}

/// `N` vectors' worth of one row. Its `unsafe` methods need memory that holds them.
struct Run {
    start: *mut u8,
    stride: usize,
}

impl Run {
    #[inline(always)]
    fn new<V: Vector, F: Format<V>, const N: usize>(grid: Grid, [row, column]: [usize; 2]) -> Self {
        let stride = if N > 1 { F::SIZE } else { grid.column };
        Self { start: Grid { column: stride, ..grid }.at(row, column), stride }
    }

    #[inline(always)]
    unsafe fn load<V: Vector, F: Format<V>, const N: usize>(self, count: usize) -> Lanes<V, N> {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let mut values = [V::zero(); N];
            for index in 0..N {
                values[index] =
                    F::gather(self.start.add(index * V::LANES * F::SIZE), self.stride, count);
            }
            Lanes(values)
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector, F: Format<V>, const N: usize>(
        self,
        values: Lanes<V, N>,
        count: usize,
    ) {
        for index in 0..N {
            // SAFETY: the caller's promises carry over.
            unsafe {
                F::scatter(
                    values.0[index],
                    self.start.add(index * V::LANES * F::SIZE),
                    self.stride,
                    count,
                )
            };
        }
    }
}
