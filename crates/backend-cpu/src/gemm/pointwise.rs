//! An activation or its derivative over saved sums, one vector at a time.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};
use std::marker::PhantomData;

use sparsefuse_core::ops::{Addend, Operand, Placement, Pointwise, PointwiseOps};
use sparsefuse_core::{Activation, Element, Result};

use super::{KernelSet, tasks};
use crate::Cpu;
use crate::simd::{Format, Grid, Lanes, Native, Routine, Vector};

/// The elements of one task, which take about as many cycles.
const TASK_ELEMENTS: usize = 1 << 14;

/// `out = f(sums)·gate·factor + residual`. Every grid holds `shape` items, and `out` is either the
/// same as `residual` or apart from the others.
pub struct Patch {
    shape: [usize; 2],
    activation: Activation,
    derivative: bool,
    sums: Grid,
    gate: Option<Grid>,
    factor: Option<Grid>,
    residual: Option<Grid>,
    out: Grid,
}

/// A batch of matrices: the first, and the bytes from one to the next.
#[derive(Clone, Copy)]
struct Batches(Grid, usize);

impl Batches {
    fn new<T>(memory: *const T, at: Placement) -> Self {
        Self(Grid::new(memory, at), at.batch * size_of::<T>())
    }

    fn of<T: Element>(operand: &Operand<'_, T, Cpu>) -> Self {
        Self::new(operand.memory.as_ptr(), operand.at)
    }

    fn from(self, [batch, row, column]: [usize; 3]) -> Grid {
        Grid { start: self.0.at(row, column).wrapping_add(batch * self.1), ..self.0 }
    }
}

impl PointwiseOps for Cpu {
    fn launch_pointwise<T: Element, S: Element>(
        &self,
        call: Pointwise<'_, T, S, Self>,
    ) -> Result<()> {
        let Pointwise { extents: [batches, rows, columns], activation, derivative, .. } = call;
        let out = Batches::new(call.out.memory.as_mut_ptr(), call.out.at);
        let (sums, gate) = (Batches::of(&call.sums), call.gate.as_ref().map(Batches::of));
        let factor = call.factor.as_ref().map(Batches::of);
        let residual = call.residual.as_ref().map(|addend| match addend {
            Addend::Operand(operand) => Batches::of(operand),
            Addend::Output => out,
        });

        let width = columns.min(TASK_ELEMENTS);
        let height = TASK_ELEMENTS / width;
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        let run = KernelSet::best(T::DTYPE).pointwise;
        tasks::run(
            tasks::workers_for(batches * rows * columns),
            batches * down * across,
            &|_, task| {
                let (row, column) = (task / across % down * height, task % across * width);
                let part = |all: Batches| all.from([task / across / down, row, column]);
                let patch = Patch {
                    shape: [height.min(rows - row), width.min(columns - column)],
                    activation,
                    derivative,
                    sums: part(sums),
                    gate: gate.map(part),
                    factor: factor.map(part),
                    residual: residual.map(part),
                    out: part(out),
                };
                // SAFETY: the call's placements lie within its memory, it has borrowed its output, and
                // no two tasks share an element of that.
                unsafe { run(&patch) }
            },
        );
        Ok(())
    }
}

pub struct Apply<V, F>(PhantomData<(V, F)>);

impl<V: Vector, F: Format<V>> Routine for Apply<V, F> {
    type Args = Patch;

    #[inline(always)]
    unsafe fn run(patch: &Patch) {
        let [rows, columns] = patch.shape;
        for row in 0..rows {
            for column in (0..columns).step_by(V::LANES) {
                let (at, count) = ([row, column], V::LANES.min(columns - column));
                // SAFETY: every grid holds these values.
                unsafe {
                    let mut x = load::<V, Native>(patch.sums, at, count);
                    x = match patch.derivative {
                        true => x.slope(patch.activation),
                        false => x.activate(patch.activation),
                    };
                    if let Some(gate) = patch.gate {
                        x = x * load::<V, Native>(gate, at, count);
                    }
                    if let Some(factor) = patch.factor {
                        x = x * load::<V, F>(factor, at, count);
                    }
                    if let Some(residual) = patch.residual {
                        x = x + load::<V, F>(residual, at, count);
                    }
                    F::scatter(x.0[0], patch.out.at(row, column), patch.out.column, count);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn load<V: Vector, F: Format<V>>(grid: Grid, at: [usize; 2], count: usize) -> Lanes<V, 1> {
    // SAFETY: the caller vouches that the grid holds these values.
    Lanes([unsafe { F::gather(grid.at(at[0], at[1]), grid.column, count) }])
}

impl<V: Vector> Lanes<V, 1> {
    /// The activation's derivative. It is found at −|x|, where nothing cancels, and then mirrored.
    #[inline(always)]
    fn slope(self, activation: Activation) -> Self {
        let (zero, one) = (self.constant(0.0), self.constant(1.0));
        // Every tail has vanished by here, and the cap keeps infinity out of the products.
        let size = self.abs().at_most(self.constant(1e3));
        // The logistic function's argument, and `size` times that argument's derivative.
        let (argument, growth) = match activation {
            Activation::None => return one,
            // The second term is 0, or NaN for NaN.
            Activation::Relu => return (zero - self).by_sign(one, zero) + size * zero,
            Activation::Gelu => (size * size * self.constant(0.5), size),
            Activation::GeluTanh => {
                let linear = size * self.constant(SQRT_2 * FRAC_2_SQRT_PI);
                let cubic = linear * size * size * self.constant(0.044715);
                (linear + cubic, cubic.mul_add(self.constant(3.0), linear))
            }
            Activation::Silu | Activation::Sigmoid => (size, size),
            Activation::Tanh => (size + size, size),
        };
        let tail = (zero - argument).activate(Activation::Sigmoid);
        let bell = tail * (one - tail);
        let below = match activation {
            Activation::Sigmoid => return bell,
            Activation::Tanh => return bell * self.constant(4.0),
            Activation::Gelu => {
                let density = tail / (one - tail) * self.constant(FRAC_2_SQRT_PI / SQRT_2 / 2.0);
                size.normal_tail() - size * density
            }
            _ => tail - growth * bell,
        };
        self.by_sign(below, one - below)
    }
}
