//! A product with its element type erased, so that all the code behind it is compiled once.

use sparsefuse_core::ops::{Addend, Gemm, GemmOutput, GemmWeights, Operand, Placement};
use sparsefuse_core::{Activation, DType, Element};

use super::PackedWeights;
use super::epilogue::{Term, Terms};
use crate::Cpu;
use crate::simd::Grid;

/// A matrix for each batch.
#[derive(Clone, Copy)]
pub struct Stack {
    pub first: Grid,
    stride: usize,
    /// Whether it is an output in the sums' type, rather than in the operands'.
    wide: bool,
}

impl Stack {
    fn new<T>(memory: *const T, at: Placement) -> Self {
        Self {
            first: Grid::new(memory, at),
            stride: at.batch.wrapping_mul(size_of::<T>()),
            wide: false,
        }
    }

    #[inline]
    pub fn batch(self, batch: usize) -> Grid {
        Grid { start: self.first.start.wrapping_add(batch.wrapping_mul(self.stride)), ..self.first }
    }
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// In the caller's layout, with K along the columns.
    Plain(Stack),
    Packed(&'a PackedWeights),
}

/// A [`Gemm`]. Its grids are valid while the call that it was made from is borrowed.
pub struct Problem<'a> {
    pub dtype: DType,
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Stack,
    pub weights: Source<'a>,
    /// The weights of the gated form's factor: of the same kind, shape and strides.
    pub gating: Option<Source<'a>>,
    pub kernel: Option<&'a str>,
    alpha: f64,
    beta: f64,
    pub activation: Activation,
    c: Option<Stack>,
    bias: Option<Stack>,
    gating_bias: Option<Stack>,
    residual: Option<Stack>,
    out: Stack,
}

impl<'a> Problem<'a> {
    #[inline]
    pub fn new<T: Element>(call: &'a mut Gemm<'_, T, Cpu>) -> Self {
        let out = match &mut call.out {
            GemmOutput::Same(out) => Stack::new(out.memory.as_mut_ptr(), out.at),
            GemmOutput::F32(out) => {
                Stack { wide: true, ..Stack::new(out.memory.as_mut_ptr(), out.at) }
            }
        };
        let (epilogue, gating) = (&call.epilogue, call.gating.as_ref());
        let stack = |operand: &Operand<'_, T, Cpu>| Stack::new(operand.memory.as_ptr(), operand.at);
        let addend = |addend: &Addend<'_, T, Cpu>| match addend {
            Addend::Operand(operand) => stack(operand),
            Addend::Output => out,
        };
        let source = |weights: &'a GemmWeights<'_, T, Cpu>| match weights {
            GemmWeights::Dense(weights) => Source::Plain(stack(weights)),
            GemmWeights::Prepacked(weights) => Source::Packed(&weights.0),
            GemmWeights::Sparse24(weights) => Source::Packed(&weights.0),
        };
        Self {
            dtype: T::DTYPE,
            batches: call.batches,
            m: call.m,
            n: call.n,
            k: call.k,
            a: stack(&call.a),
            weights: source(&call.weights),
            gating: gating.map(|gating| source(&gating.weights)),
            kernel: call.kernel,
            alpha: epilogue.alpha,
            beta: epilogue.beta,
            activation: epilogue.activation,
            c: epilogue.c.as_ref().map(addend),
            bias: epilogue.bias.as_ref().map(stack),
            gating_bias: gating.and_then(|gating| gating.bias.as_ref()).map(stack),
            residual: epilogue.residual.as_ref().map(addend),
            out,
        }
    }

    /// How many products each element of the output takes.
    #[inline]
    pub fn products(&self) -> usize {
        1 + usize::from(self.gating.is_some())
    }

    /// The epilogue of the part of a batch that starts at `[row, column]`.
    #[inline]
    pub fn terms(&self, batch: usize, [row, column]: [usize; 2]) -> Terms {
        let part =
            |stack: Stack| Term { grid: stack.batch(batch).from(row, column), wide: stack.wide };
        Terms {
            alpha: self.alpha,
            beta: self.beta,
            activation: self.activation,
            c: self.c.map(part),
            bias: self.bias.map(part),
            gating_bias: self.gating_bias.map(part),
            residual: self.residual.map(part),
            out: part(self.out),
        }
    }
}
