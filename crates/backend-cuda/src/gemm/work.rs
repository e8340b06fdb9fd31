//! A product with its types erased: device addresses, and the facts that kernel choice goes by.

use std::mem::swap;

use sparsefuse_core::ops::{Gemm, GemmOutput, GemmWeights};
use sparsefuse_core::{Activation, DType, Element, Error, Result};

use super::kernels::PANEL;
use super::parameters::{Epilogue, Problem, Strided, scalar};
use super::tensor_map::TensorMap;
use crate::Cuda;
use crate::call::Call;

/// Kernels index with 32 bits, and tiles overhang the end.
const MAX_EXTENT: usize = (1 << 31) - (1 << 16);

const MOST_OPTIONAL_SCRATCH: usize = 64 << 20;

pub(crate) fn extent(name: &'static str, extent: usize) -> Result<u32> {
    if extent > MAX_EXTENT {
        return Err(Error::Unsupported(format!(
            "{name} of {extent} on CUDA: the most is {MAX_EXTENT}"
        )));
    }
    Ok(extent as u32)
}

/// Where an output is divided in two: before a row, or before a column that starts a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cut {
    Tokens(usize),
    Features(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Work {
    pub dtype: DType,
    pub sparse: bool,
    /// Whether 2:4 weights have taken the place of x. No kernel reads them there, so they are expanded.
    pub sparse_x: bool,
    pub allow_tf32: bool,
    pub batches: usize,
    /// With the operands and extents filled in.
    pub problem: Problem,
}

impl Work {
    /// Asks for every operand.
    pub fn new<'a, T: Element>(call: &mut Call<'a>, gemm: Gemm<'a, T, Cuda>) -> Result<Self> {
        let (out, wide_out) = match gemm.out {
            GemmOutput::Same(output) => {
                (Strided::new::<T>(call.write("out", output.memory)?, output.at), false)
            }
            GemmOutput::F32(output) => {
                (Strided::new::<f32>(call.write("out", output.memory)?, output.at), true)
            }
        };
        let x = Strided::read(call, "a", &gemm.a)?;
        let gating_bias = gemm.gating.as_ref().and_then(|gating| gating.bias.as_ref());
        let epilogue = Epilogue {
            gating_bias: Strided::read_optional(call, "gated_bias", gating_bias)?,
            ..Epilogue::new(call, &gemm.epilogue, out, wide_out)?
        };

        let mut locate = |name, weights: &GemmWeights<'a, T, Cuda>| -> Result<Strided> {
            let place = match weights {
                GemmWeights::Dense(dense) => Strided::read(call, name, dense)?,
                GemmWeights::Prepacked(packed) => {
                    Strided::rows(call.read(name, &packed.rows)?, packed.pitch())
                }
                GemmWeights::Sparse24(packed) => {
                    Strided::rows(call.read(name, &packed.blocks)?, packed.slab_bytes())
                }
            };
            // Weights with no columns are never read, but must not look absent.
            Ok(if gemm.k == 0 { Strided::rows(256, 0) } else { place })
        };
        let weights = [
            locate("b", &gemm.weights)?,
            gemm.gating
                .as_ref()
                .map_or(Ok(Strided::default()), |gating| locate("gated", &gating.weights))?,
        ];

        let (batches, m, n, k) = (gemm.batches, gemm.m, gemm.n, gemm.k);
        let (m, n, k) = (extent("M", m)?, extent("N", n)?, extent("K", k)?);
        let mut work = Self {
            dtype: T::DTYPE,
            sparse: matches!(gemm.weights, GemmWeights::Sparse24(_)),
            sparse_x: false,
            allow_tf32: gemm.allow_tf32,
            batches: extent("a batch", batches)? as usize,
            problem: Problem { x, weights, epilogue, m, n, k, ..Problem::default() },
        };
        work.problem.epilogue.plain = work.has_plain_epilogue().into();
        Ok(work)
    }

    /// Kernels write along the features, and their tiles have more features than tokens.
    pub fn may_gain_by_transposing(&self) -> bool {
        let ([m, n, k], Epilogue { out, c, bias, .. }) = (self.extents(), &self.problem.epilogue);
        let is_possible =
            self.problem.sources() == 1 && k > 0 && (bias.address == 0 || c.address == 0);
        is_possible
            && (!self.sparse || self.may_copy_weights())
            && (out.lies_by_columns() || (n < m && n < 4 * PANEL))
    }

    /// Whether the weights are few enough for a dense copy that only saves time.
    pub fn may_copy_weights(&self) -> bool {
        let [_, n, k] = self.extents();
        let matrices: usize = self.weights().iter().map(|weights| self.batches_of(weights)).sum();
        k > 0 && (n * k).saturating_mul(matrices * self.size()) <= MOST_OPTIONAL_SCRATCH
    }

    /// With x and the weights exchanged. A bias then runs along the tokens, so it takes C's place.
    pub fn transposed(mut self) -> Self {
        let Problem { x, weights: [weights, _], epilogue, m, n, .. } = &mut self.problem;
        swap(x, weights);
        swap(m, n);
        swap(&mut self.sparse, &mut self.sparse_x);
        if epilogue.bias.address != 0 {
            swap(&mut epilogue.bias, &mut epilogue.c);
            epilogue.beta = scalar(1.0, self.dtype);
        }
        for matrix in [&mut epilogue.out, &mut epilogue.c, &mut epilogue.residual] {
            *matrix = matrix.transposed();
        }
        self.problem.epilogue.plain = self.has_plain_epilogue().into();
        self
    }

    fn has_plain_epilogue(&self) -> bool {
        let Epilogue { out, c, residual, bias, wide_out, .. } = self.problem.epilogue;
        [out, residual, bias].iter().all(|matrix| matrix.address == 0 || matrix.column == 1)
            && wide_out == 0
            && c.address == 0
            && self.problem.sources() == 1
    }

    /// The product with only what kernel choice may depend on: of each address, its place in a line.
    pub fn anonymous(mut self) -> Self {
        let activation =
            if self.has_slow_activation() { Activation::Gelu } else { Activation::None };
        let Problem { x, weights: [first, second], epilogue: terms, .. } = &mut self.problem;
        (terms.alpha, terms.beta, terms.activation) = (0, 0, activation as u32);
        let Epilogue { out, c, residual, bias, gating_bias, .. } = terms;
        for matrix in [x, first, second, out, c, residual, bias, gating_bias] {
            if matrix.address != 0 {
                matrix.address = 128 + matrix.address % 128;
            }
        }
        self
    }

    /// The products before and after `cut`. The strides of x and of dense weights count `unit` bytes.
    pub fn divided(&self, cut: Cut, unit: usize) -> [Self; 2] {
        let (mut head, mut tail, size) = (self.problem, self.problem, self.size());
        let corner @ [row, column] = match cut {
            Cut::Tokens(row) => [row, 0],
            Cut::Features(column) => [0, column],
        };
        (tail.m, tail.n) = (head.m - row as u32, head.n - column as u32);
        match cut {
            Cut::Tokens(_) => head.m -= tail.m,
            Cut::Features(_) => head.n -= tail.n,
        }
        tail.x = tail.x.skipping([row, 0], unit);
        tail.weights = tail.weights.map(|weights| match self.sparse {
            true => weights.skipping([column / 64, 0], 1),
            false => weights.skipping([column, 0], unit),
        });
        let terms = &mut tail.epilogue;
        for (matrix, wide) in [
            (&mut terms.out, terms.wide_out),
            (&mut terms.c, terms.wide_c),
            (&mut terms.residual, terms.wide_residual),
            (&mut terms.bias, 0),
            (&mut terms.gating_bias, 0),
        ] {
            *matrix = matrix.skipping(corner, if wide != 0 { 4 } else { size });
        }
        [head, tail].map(|problem| Self { problem, ..*self })
    }

    /// C or the residual, if the call has either.
    pub fn addend(&self) -> Option<&Strided> {
        let Epilogue { c, residual, .. } = &self.problem.epilogue;
        [c, residual].into_iter().find(|matrix| matrix.address != 0)
    }

    /// Whether Hopper's copy engine can move the output and the addend, as `hopper_boxes.cuh` has it.
    pub fn suits_boxes(&self) -> bool {
        let ([m, n, _], epilogue) = (self.extents(), &self.problem.epilogue);
        let one_addend = epilogue.c.address == 0 || epilogue.residual.address == 0;
        let suits = |matrix| TensorMap::suits(matrix, m, 2);
        self.size() == 2
            && epilogue.wide_out == 0
            && one_addend
            && n.is_multiple_of(8)
            && suits(&epilogue.out)
            && self.addend().is_none_or(suits)
    }

    /// Whether the activation takes an exponential or the like.
    pub fn has_slow_activation(&self) -> bool {
        self.problem.epilogue.activation > Activation::Relu as u32
    }

    /// Whether a token's outputs lie apart.
    pub fn writes_across(&self) -> bool {
        self.problem.epilogue.out.column > 1 && self.problem.n > 1
    }

    /// `[M, N, K]`.
    pub fn extents(&self) -> [usize; 3] {
        [self.problem.m, self.problem.n, self.problem.k].map(|extent| extent as usize)
    }

    pub fn weights(&self) -> &[Strided] {
        &self.problem.weights[..self.problem.sources()]
    }

    /// The bytes of an operand's element.
    pub fn size(&self) -> usize {
        self.dtype.size()
    }

    /// How many distinct matrices an operand has.
    pub fn batches_of(&self, matrix: &Strided) -> usize {
        if matrix.batch == 0 { 1 } else { self.batches }
    }
}
