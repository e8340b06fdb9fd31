//! One product: its operands on the host, the call that they make, and the result it must give.

use std::fmt;

use sparsefuse_core::{Activation, DType};
use sparsefuse_ops_gemm::reference::{Expected, Product, activation_tolerance};
use sparsefuse_ops_sparse::reference::{decompress24, prune24};

use super::subject::{By, Call, Finish, HostWeights, Source};
use crate::array::{Array, Storage, coordinates};
use crate::values::Values;

/// The periods of random operands along M and N.
pub const PERIODS: [usize; 2] = [61, 67];

/// How the weights reach the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Dense,
    Prepacked,
    Pruned,
    PrunedInto,
    Imported,
}

impl Form {
    pub fn is_sparse(self) -> bool {
        !matches!(self, Self::Dense | Self::Prepacked)
    }

    pub fn weights(self, weights: &Array, dtype: DType) -> HostWeights {
        match self {
            Self::Dense => HostWeights::Dense(weights.store(dtype)),
            Self::Prepacked => HostWeights::Prepacked(weights.store(dtype)),
            _ => HostWeights::Sparse24(self.source(weights, dtype).into()),
        }
    }

    pub fn source(self, weights: &Array, dtype: DType) -> Source {
        match self {
            Self::PrunedInto => {
                let earlier = Array::random(&weights.shape, &[5, 37], 1.0);
                Source::PruneInto(earlier.store(dtype), weights.store(dtype), By::Magnitude)
            }
            Self::Imported => {
                let shape = [weights.shape[0], weights.shape[1]];
                let pruned = prune24(&weights.rounded(dtype).corner(&[], shape), shape);
                let (values, metadata) = pruned.expect("a whole matrix").into_parts();
                Source::Import(shape, Values::narrow(dtype, &values), metadata)
            }
            _ => Source::Prune(weights.store(dtype), By::Magnitude),
        }
    }
}

#[derive(Clone)]
pub struct Case {
    /// `[.., M, K]`.
    pub a: Array,
    /// `[.., N, K]`.
    pub weights: Array,
    pub alpha: f64,
    pub beta: Option<f64>,
    pub c: Option<Array>,
    pub bias: Option<Array>,
    pub activation: Activation,
    /// Laid out as the weights are, whatever its own storage.
    pub gating: Option<Array>,
    pub gating_bias: Option<Array>,
    pub residual: Option<Array>,
    /// 16-bit operands give an f32 result. Other types keep their own.
    pub f32_output: bool,
    pub allow_tf32: bool,
    pub finish: Finish,
    /// What the output holds before the call.
    pub out: Array,
    /// No sum rounds, so that only the activation may err.
    pub exact: bool,
}

impl Case {
    /// A bare product of random, packed operands.
    pub fn new([m, n, k]: [usize; 3]) -> Self {
        Self::batched(&[], &[], [m, n, k])
    }

    pub fn batched(a_batches: &[usize], weight_batches: &[usize], [m, n, k]: [usize; 3]) -> Self {
        // Sums stay near 1, where the activations bend.
        let scale = (3.0 / (k as f64).sqrt()).clamp(1.0 / 128.0, 1.0);
        Self::of(
            Array::random(&[a_batches, &[m, k]].concat(), &[PERIODS[0], k], 1.0),
            Array::random(&[weight_batches, &[n, k]].concat(), &[PERIODS[1], k], scale),
        )
    }

    /// A bare product into a guarded output full of NaN.
    pub fn of(a: Array, weights: Array) -> Self {
        let extent = |array: &Array, depth| array.shape.iter().rev().nth(depth).map_or(1, |&x| x);
        let mut shape = vec![extent(&weights, 1), extent(&a, 1)];
        for depth in 2..a.shape.len().max(weights.shape.len()) {
            let own = extent(&a, depth);
            shape.push(if own == 1 { extent(&weights, depth) } else { own });
        }
        shape.reverse();
        Self {
            a,
            weights,
            alpha: 1.0,
            beta: None,
            c: None,
            bias: None,
            activation: Activation::None,
            gating: None,
            gating_bias: None,
            residual: None,
            f32_output: false,
            allow_tf32: false,
            finish: Finish::RunInto,
            out: Array::random(&shape, &PERIODS, 1.0).filled(f64::NAN).stored(Storage::GUARDED),
            exact: false,
        }
    }

    /// A random array of the output's shape.
    pub fn addend(&self) -> Array {
        Array::random(&self.out.shape, &PERIODS, 1.0)
    }

    pub fn with_bias(self, activation: Activation) -> Self {
        let n = &self.out.shape[self.out.shape.len() - 1..];
        Self { bias: Some(Array::random(n, &PERIODS[1..], 1.0)), activation, ..self }
    }

    pub fn with_c(self) -> Self {
        Self { alpha: -0.7, beta: Some(1.3), c: Some(self.addend()), ..self }
    }

    pub fn with_residual(self) -> Self {
        Self { residual: Some(self.addend()), ..self }
    }

    pub fn gated(self) -> Self {
        let mut gating = self.weights.clone();
        fastrand::shuffle(&mut gating.block);
        Self { gating: Some(gating), ..self }
    }

    pub fn gated_with_biases(self, activation: Activation) -> Self {
        let mut case = self.gated().with_bias(activation);
        case.gating_bias = case.bias.take();
        case.with_bias(activation)
    }

    pub fn widened(self) -> Self {
        Self { f32_output: true, ..self }
    }

    /// Changes each value of the operands that are multiplied.
    fn map_factors(mut self, change: fn(f64) -> f64) -> Self {
        let arrays = [Some(&mut self.a), Some(&mut self.weights), self.gating.as_mut()];
        for value in arrays.into_iter().flatten().flat_map(|array| &mut array.block) {
            *value = change(*value);
        }
        self
    }

    pub fn made_positive(self) -> Self {
        self.map_factors(f64::abs)
    }

    /// Allows TF32, on operands that lose nothing by it.
    pub fn cut_to_tf32(self) -> Self {
        let cut = |value: f64| f64::from_bits(value.to_bits() & u64::MAX << 42);
        Self { allow_tf32: true, ..self.map_factors(cut) }
    }

    /// Of A, the weights and the output.
    pub fn element_count(&self) -> usize {
        [&self.a, &self.weights, &self.out].iter().map(|x| x.shape.iter().product::<usize>()).sum()
    }

    pub fn output_type(&self, dtype: DType) -> DType {
        if self.f32_output && dtype.size() == 2 { DType::F32 } else { dtype }
    }

    pub fn with_everything(self) -> Self {
        self.with_c().with_bias(Activation::Gelu).with_residual()
    }

    pub fn finished_by(self, finish: Finish) -> Self {
        let out = match finish {
            Finish::Run => self.out.stored(Storage::PACKED),
            Finish::RunInto => self.out,
            Finish::AddInto | Finish::Update => self.addend().stored(self.out.storage),
        };
        Self { finish, out, ..self }
    }

    /// One of the epilogues that programs use, by `turn`.
    pub fn with_epilogue(self, turn: usize) -> Self {
        let activation = Activation::ALL[(turn + 1) % Activation::ALL.len()];
        match turn % 6 {
            0 => self.with_bias(activation),
            1 => self.with_bias(activation).with_residual(),
            2 => self.finished_by(Finish::Run),
            3 => self.with_bias(activation).finished_by(Finish::AddInto),
            4 => self.with_everything(),
            _ => Self { alpha: 0.6, beta: Some(-1.1), ..self }.finished_by(Finish::Update),
        }
    }

    /// A, the weights, C, the biases, the residual and the output, where present.
    pub fn arrays_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        let Self { a, weights, c, bias, gating_bias, residual, out, .. } = self;
        [
            Some(a),
            Some(weights),
            c.as_mut(),
            bias.as_mut(),
            gating_bias.as_mut(),
            residual.as_mut(),
            Some(out),
        ]
        .into_iter()
        .flatten()
    }

    pub fn call(&self, dtype: DType, form: Form) -> Call {
        let store = |array: &Option<Array>| array.as_ref().map(|array| array.store(dtype));
        Call {
            a: self.a.store(dtype),
            weights: form.weights(&self.weights, dtype),
            alpha: self.alpha,
            beta: self.beta,
            c: store(&self.c),
            bias: store(&self.bias),
            activation: self.activation,
            gating: self
                .gating
                .clone()
                .map(|x| form.weights(&x.stored(self.weights.storage), dtype)),
            gating_bias: store(&self.gating_bias),
            residual: store(&self.residual),
            f32_output: self.output_type(dtype) != dtype,
            allow_tf32: self.allow_tf32,
            finish: self.finish,
            out: (self.finish != Finish::Run).then(|| self.out.store(self.output_type(dtype))),
        }
    }

    /// The period of the result, and one block of it.
    pub fn expected(&self, dtype: DType, form: Form) -> (Vec<usize>, Vec<Expected>) {
        let rounded = |array: &Option<Array>| array.as_ref().map(|array| array.rounded(dtype));
        let earlier =
            |role| (self.finish == role).then(|| self.out.rounded(self.output_type(dtype)));
        let c = rounded(&self.c).or(earlier(Finish::Update));
        let residual = rounded(&self.residual).or(earlier(Finish::AddInto));
        let [bias, gating, gating_bias] =
            [&self.bias, &self.gating, &self.gating_bias].map(rounded);
        let (a, weights) = (self.a.rounded(dtype), self.weights.rounded(dtype));

        // Along an axis, each period is 1, the one in `PERIODS`, or the whole extent.
        let addends = || [&c, &bias, &gating_bias, &residual].into_iter().flatten();
        let m = addends().map(|array| array.period_at(1)).fold(a.period_at(1), usize::max);
        let n = addends().map(|array| array.period_at(0)).fold(weights.period_at(1), usize::max);
        let k = a.shape[a.shape.len() - 1];
        let batches = &self.out.shape[..self.out.shape.len() - 2];
        let (period, mut block) = ([batches, &[m, n]].concat(), Vec::new());
        if self.out.shape.contains(&0) {
            return (period, block);
        }
        for batch in (0..batches.iter().product()).map(|batch| coordinates(batches, batch)) {
            let corner = |array: &Option<Array>, rows| {
                array.as_ref().map(|array| array.corner(&batch, [rows, n]))
            };
            let (c, bias, residual) = (corner(&c, m), corner(&bias, 1), corner(&residual, m));
            let formed = |weights: &Array| {
                let dense = weights.corner(&batch, [n, k]);
                if !form.is_sparse() {
                    return dense;
                }
                decompress24(&prune24(&dense, [n, k]).expect("a whole matrix"))
            };
            let (a, weights) = (a.corner(&batch, [m, k]), formed(&weights));
            let (gating, gating_bias) = (gating.as_ref().map(formed), corner(&gating_bias, 1));
            block.extend(self.elements(Product {
                alpha: self.alpha,
                beta: self.beta.unwrap_or(1.0),
                c: c.as_deref(),
                bias: bias.as_deref(),
                activation: self.activation,
                gating: gating.as_deref(),
                gating_bias: gating_bias.as_deref(),
                residual: residual.as_deref(),
                ..Product::new(dtype, [m, n, k], &a, &weights)
            }));
        }
        (period, block)
    }

    fn elements(&self, product: Product) -> Vec<Expected> {
        let mut elements = product.elements();
        if self.exact {
            let inputs = Product { activation: Activation::None, residual: None, ..product };
            for (element, x) in elements.iter_mut().zip(inputs.elements()) {
                element.tolerance = activation_tolerance(product.dtype, self.activation, x.value);
            }
        }
        elements
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { a, weights, out, alpha, beta, activation, finish, .. } = self;
        write!(f, "a {a}; weights {weights}; out {out}\n    ")?;
        write!(f, "{finish:?}, alpha {alpha}, beta {beta:?}, activation {activation}")?;
        f.write_str(if self.gating.is_some() { ", gated" } else { "" })?;
        f.write_str(if self.f32_output { ", f32 output if 16-bit" } else { "" })?;
        f.write_str(if self.allow_tf32 { ", TF32 allowed" } else { "" })?;
        let terms = [
            ("c", &self.c),
            ("bias", &self.bias),
            ("gated bias", &self.gating_bias),
            ("residual", &self.residual),
        ];
        terms.into_iter().try_for_each(|(name, array)| {
            array.as_ref().map_or(Ok(()), |array| write!(f, "; {name} {array}"))
        })
    }
}
