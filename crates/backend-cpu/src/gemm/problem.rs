//! A product with its element type erased, so that all the code behind it is compiled once.

use sparsefuse_core::ops::{Addend, Gemm, GemmOutput, GemmWeights, Operand, Placement};
use sparsefuse_core::{Activation, DType, Element};

use super::epilogue::{Term, Terms};
use super::plan::NEAR_BYTES;
use super::{Order, PackedWeights};
use crate::Cpu;
use crate::simd::{Grid, LINE};

/// A matrix for each batch.
#[derive(Clone, Copy)]
pub struct Stack {
    pub first: Grid,
    pub stride: usize,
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

impl<'a> Source<'a> {
    #[inline]
    pub fn packed(weights: &'a PackedWeights, dtype: DType) -> Self {
        match weights.order {
            Order::Rows => {
                Self::Plain(Stack { first: weights.rows(dtype.size()), stride: 0, wide: false })
            }
            _ => Self::Packed(weights),
        }
    }
}

/// What planning needs to know of the tokens, or of the weights.
#[derive(Clone, Copy)]
pub struct Side {
    /// M or N.
    pub extent: usize,
    /// [`Order::Rows`] stands for any strides.
    pub order: Order,
    /// Whether the operand is contiguous along K, and along its extent.
    pub along_k: bool,
    pub across: bool,
    /// Bytes from one step along K to the next, and from the first to the last.
    pub step: usize,
    pub span: usize,
    /// Whether those steps are distinct, and so close or so few that caches serve them in any order.
    pub near: bool,
    /// Whether the output is contiguous along this side.
    pub along_out: bool,
    /// Bytes from one of its rows to the next, and between them in the output.
    pub pitch: usize,
    pub out_pitch: usize,
}

impl Side {
    /// Whether each step along K is in a run of memory of its own.
    pub fn has_a_run_per_step(&self) -> bool {
        self.order == Order::Rows && !self.along_k && self.extent > 1
    }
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
    pub bias: Option<Stack>,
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
            GemmWeights::Prepacked(weights) => Source::packed(&weights.0, T::DTYPE),
            GemmWeights::Sparse24(weights) => match (&weights.0.dense_twin, call.kernel) {
                (Some(twin), None) => Source::packed(twin, T::DTYPE),
                _ => Source::Packed(&weights.0),
            },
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

    /// The tokens and the weights.
    #[inline]
    pub fn sides(&self) -> [Side; 2] {
        const FEW_STEPS: usize = 16;
        let (size, out_size) = (self.dtype.size(), self.out_size());
        let side = |source: Source, extent: usize, out_stride: usize| {
            let (order, [across, step]) = match source {
                Source::Plain(stack) => (Order::Rows, [stack.first.row, stack.first.column]),
                Source::Packed(weights) => (weights.order, [0, 0]),
            };
            let span = step.saturating_mul(self.k);
            Side {
                extent,
                order,
                along_k: step == size,
                across: across == size || extent == 1,
                step,
                span,
                near: step > 0 && (step <= 2 * LINE || span <= NEAR_BYTES || self.k <= FEW_STEPS),
                along_out: out_stride == out_size || extent == 1,
                pitch: across,
                out_pitch: out_stride,
            }
        };
        let out = self.out.first;
        [side(Source::Plain(self.a), self.m, out.row), side(self.weights, self.n, out.column)]
    }

    /// Bytes in an element of the output.
    #[inline]
    pub fn out_size(&self) -> usize {
        if self.out.wide { size_of::<f32>() } else { self.dtype.size() }
    }

    /// Whether the output is the sums themselves, in their own type.
    #[inline]
    pub fn is_bare_sum(&self) -> bool {
        let addends = self.c.is_some() | self.bias.is_some() | self.residual.is_some();
        let plain = self.alpha == 1.0 && self.activation == Activation::None;
        plain && !addends && self.gating.is_none() && (self.out.wide || self.dtype.size() > 2)
    }

    /// One batch of the output.
    #[inline]
    pub fn out(&self, batch: usize) -> Grid {
        self.out.batch(batch)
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
