//! The one epilogue: each finished sum is loaded once, meets every term in registers, and is
//! rounded and stored once.

use std::marker::PhantomData;

use sparsefuse_core::Activation;

use super::runs::{Along, Edge, Run};
use crate::simd::{Format, Grid, Lanes, Native, Routine, Vector, move_values, opaque, prefetch};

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
    /// Neither bias is wide.
    pub bias: Option<Term>,
    pub gating_bias: Option<Term>,
    pub residual: Option<Term>,
    /// Either the same as `c` or `residual`, or apart from them.
    pub out: Term,
}

impl Terms {
    /// Swaps the rows and the columns of every term.
    #[inline]
    pub fn transpose(&mut self) {
        let transpose = |term: &mut Option<Term>| {
            if let Some(term) = term {
                term.grid = term.grid.t();
            }
        };
        transpose(&mut self.c);
        transpose(&mut self.bias);
        transpose(&mut self.gating_bias);
        transpose(&mut self.residual);
        self.out.grid = self.out.grid.t();
    }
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

impl Sums {
    /// Takes the rows as one if they abut in the sums, the addends and the output, so that short
    /// ones fill whole vectors. The bias is written out in `room`, which must hold the shape in
    /// abutting elements.
    pub unsafe fn join_rows(&mut self, sum_size: usize, room: Grid) {
        let ([rows, columns], terms) = (self.shape, &mut self.terms);
        let size = |term: &Term| if term.wide { sum_size } else { room.column };
        let abuts = |term: &Term| {
            term.grid.row == columns * size(term)
                && (term.grid.column == size(term) || columns == 1)
        };
        let all_abut = terms.c.iter().chain(&terms.residual).chain([&terms.out]).all(abuts);
        if !all_abut || self.sums.row != columns * sum_size || terms.gating_bias.is_some() {
            return;
        }
        for term in terms.c.iter_mut().chain(&mut terms.residual).chain([&mut terms.out]) {
            term.grid.column = size(term);
        }
        if let Some(Term { grid: bias, .. }) = &mut terms.bias {
            let mut done = if bias.row == 0 { 1 } else { rows };
            // SAFETY: the caller vouches that the bias and `room` hold the shape.
            unsafe {
                move_values([*bias, room], [done, columns], room.column);
                while done < rows {
                    let bytes = done.min(rows - done) * room.row;
                    room.at(done, 0).copy_from_nonoverlapping(room.start, bytes);
                    done *= 2;
                }
            }
            *bias = room;
        }
        self.shape = [1, rows * columns];
    }
}

/// `N` vectors go through the activation together.
pub struct Finish<V, F, const N: usize>(PhantomData<(V, F)>);

impl<V: Vector, F: Format<V>, const N: usize> Routine for Finish<V, F, N> {
    type Args = Sums;

    #[inline(always)]
    unsafe fn run(args: &Sums) {
        let ([rows, columns], terms) = (args.shape, &args.terms);
        let Terms { c, bias, gating_bias, residual, out, .. } = terms;
        let bare = c.is_none() & bias.is_none() & residual.is_none() & args.gating.is_none();
        if bare
            && terms.alpha == 1.0
            && terms.activation == Activation::None
            && out.grid.column == F::SIZE
            && Self::size(out) == F::SIZE
        {
            // SAFETY: the caller's promises carry over.
            return unsafe { Self::round(args) };
        }
        let straight = |term: &Option<Term>| {
            term.as_ref().is_none_or(|term| [0, Self::size(term)].contains(&term.grid.column))
        };
        let all_straight = out.grid.column == Self::size(out)
            && straight(c) & straight(bias) & straight(gating_bias) & straight(residual);
        // Vectors go together along the rows, and then down the columns that are left, unless
        // the rows are too few for that.
        let bulk = if all_straight { columns - columns % (N * V::LANES) } else { 0 };
        let (mut row, mut column) = (0, 0);
        while bulk > 0 && row < rows {
            // SAFETY: the run lies within the shape, in rows that are contiguous or constant.
            unsafe { Self::finish(args, Along { row, column }) };
            column += N * V::LANES;
            if column == bulk {
                (row, column) = (row + 1, 0);
            }
        }
        (row, column) = (0, bulk);
        let left = (columns - bulk).div_ceil(V::LANES);
        let [height, width] =
            if all_straight && rows < left { [1, N * V::LANES] } else { [N, V::LANES] };
        while bulk < columns && row < rows {
            let shape = [height.min(rows - row), width.min(columns - column)];
            // SAFETY: the run lies within the shape, and is wide only where rows are straight.
            unsafe { Self::finish(args, Edge { row, column, shape }) };
            column += width;
            if column >= columns {
                (row, column) = (row + height, bulk);
            }
        }
    }
}

impl<V: Vector, F: Format<V>, const N: usize> Finish<V, F, N> {
    /// Stores the sums as they are, in an output of contiguous elements.
    #[inline(always)]
    unsafe fn round(&Sums { sums, shape: [rows, columns], ahead, ref terms, .. }: &Sums) {
        let (out, whole) =
            (Grid { column: F::SIZE, ..terms.out.grid }, columns - columns % V::LANES);
        let sums = Grid { column: size_of::<V::Scalar>(), ..sums };
        let next = ahead.map(|[rows, columns]| out.from(rows, columns));
        for row in 0..rows {
            // SAFETY: the caller vouches that both grids hold the shape.
            unsafe {
                let mut column = 0;
                while column < whole {
                    F::store(
                        V::load(sums.at(row, column), V::LANES),
                        out.at(row, column),
                        V::LANES,
                    );
                    if let Some(next) = next {
                        prefetch(next.at(row, column));
                    }
                    column += V::LANES;
                }
                if whole < columns {
                    let count = columns - whole;
                    F::store(V::load(sums.at(row, whole), count), out.at(row, whole), count);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish(args: &Sums, run: impl Run) {
        // SAFETY: the caller vouches that every grid holds these values.
        unsafe {
            // Hidden, or the compiler would keep and advance an address for every vector of every term.
            let args = &*opaque(std::ptr::from_ref(args).cast_mut().cast()).cast::<Sums>();
            let terms = &args.terms;
            let mut x = Self::scaled(args.sums, terms.alpha, run);
            if let Some(c) = &terms.c {
                x = Self::load(c, run).mul_add(x.constant(terms.beta), x);
            }
            if let Some(bias) = &terms.bias {
                x = x + run.load::<V, F, N>(bias.grid);
            }
            x = x.activate(terms.activation);
            if let Some(gating) = args.gating {
                let mut factor = Self::scaled(gating, terms.alpha, run);
                if let Some(bias) = &terms.gating_bias {
                    factor = factor + run.load::<V, F, N>(bias.grid);
                }
                x = x * factor;
            }
            if let Some(residual) = &terms.residual {
                x = x + Self::load(residual, run);
            }
            if let Some([rows, columns]) = args.ahead {
                run.prefetch::<V, F, N>(terms.out.grid.from(rows, columns));
                if let Some(addend) = terms.residual.as_ref().or(terms.c.as_ref()) {
                    run.prefetch::<V, F, N>(addend.grid.from(rows, columns));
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
    unsafe fn scaled(sums: Grid, alpha: f64, run: impl Run) -> Lanes<V, N> {
        let sums = Grid { column: size_of::<V::Scalar>(), ..sums };
        // SAFETY: the caller vouches that the grid holds these values.
        let x = unsafe { run.load::<V, Native, N>(sums) };
        if alpha == 1.0 { x } else { x * x.constant(alpha) }
    }

    #[inline(always)]
    unsafe fn load(term: &Term, run: impl Run) -> Lanes<V, N> {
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
