//! One forward and backward pass on the host, and the naive reference of its results.

use std::fmt;

use sparsefuse_core::accuracy::{Expected, Sum, accumulator_roundoff};
use sparsefuse_core::{Activation, DType};
use sparsefuse_ops_gemm::reference::{Product, activate, activation_tolerance, slope};

use crate::array::{Array, Storage, coordinates};
use crate::values::round;

/// No activation's first or second derivative is larger.
const STEEPEST: f64 = 1.2;

/// Which call runs each gradient.
#[derive(Clone, Copy, Debug)]
pub enum Finish {
    Run,
    RunInto(Storage),
    /// Into the variable itself, as in a step of gradient descent.
    AddInto,
}

/// Weights are `[.., N, K]`. The result has the shape and storage of `dy`.
#[derive(Clone)]
pub struct Case {
    pub a: Array,
    pub w: Array,
    pub bias: Option<Array>,
    pub w2: Option<Array>,
    pub bias2: Option<Array>,
    pub c: Option<Array>,
    pub residual: Option<Array>,
    pub dy: Array,
    pub alpha: f64,
    pub activation: Activation,
    /// The weights have two zeros in each group, and are packed as 2:4.
    pub sparse: bool,
    pub scale: f64,
    pub finish: Finish,
}

pub fn random(shape: &[usize]) -> Array {
    Array::random(shape, &[], 1.0)
}

impl Case {
    pub fn new(extents: [usize; 3]) -> Self {
        Self::batched([&[], &[], &[]], extents)
    }

    /// With the batch dimensions of A, of the weights and of the result.
    pub fn batched([a, w, out]: [&[usize]; 3], [m, n, k]: [usize; 3]) -> Self {
        Self {
            a: random(&[a, &[m, k]].concat()),
            w: random(&[w, &[n, k]].concat()),
            bias: Some(random(&[n])),
            w2: None,
            bias2: None,
            c: None,
            residual: None,
            dy: random(&[out, &[m, n]].concat()),
            // Spreads the pre-activation over the part where the activations bend.
            alpha: 4.0 / (k.max(1) as f64).sqrt(),
            activation: Activation::Gelu,
            sparse: false,
            scale: 1.0,
            finish: Finish::Run,
        }
    }

    pub fn gated(self) -> Self {
        let w2 = random(&self.w.shape).stored(self.w.storage);
        Self { w2: Some(w2), bias2: Some(random(&[self.extents()[1]])), c: None, ..self }
    }

    pub fn pruned(mut self) -> Self {
        let k = self.extents()[2];
        for w in [&mut self.w].into_iter().chain(&mut self.w2) {
            for group in w.block.chunks_mut(k.max(1)).flat_map(|row| row.chunks_mut(4)) {
                let kept = [fastrand::usize(..4), fastrand::usize(..4)];
                (0..group.len()).filter(|at| !kept.contains(at)).for_each(|at| group[at] = 0.0);
            }
        }
        Self { sparse: true, ..self }
    }

    pub fn rounded(mut self, dtype: DType) -> Self {
        let optional = [&mut self.bias, &mut self.w2, &mut self.bias2, &mut self.c];
        let optional = optional.into_iter().chain([&mut self.residual]).flatten();
        for array in [&mut self.a, &mut self.w, &mut self.dy].into_iter().chain(optional) {
            *array = array.rounded(dtype);
        }
        self
    }

    /// The operands that have a gradient.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &Array)> {
        let all = [Some(&self.a), Some(&self.w), self.bias.as_ref(), self.w2.as_ref()];
        let names = ["a", "w", "bias", "w2", "bias2"].into_iter();
        names
            .zip(all.into_iter().chain([self.bias2.as_ref()]))
            .filter_map(|(name, it)| Some((name, it?)))
    }

    pub fn variable_mut(&mut self, index: usize) -> &mut Array {
        let optional = [&mut self.bias, &mut self.w2, &mut self.bias2].into_iter().flatten();
        [&mut self.a, &mut self.w].into_iter().chain(optional).nth(index).expect("a variable")
    }

    fn extents(&self) -> [usize; 3] {
        let ([.., m, k], [.., n]) = (&self.a.shape[..], &self.dy.shape[..]) else {
            panic!("matrices")
        };
        [*m, *n, *k]
    }

    /// The result, and then each variable's gradient as `finish` leaves it, all row-major.
    pub fn expected(&self, dtype: DType) -> Vec<Vec<Expected>> {
        let extents @ [m, n, k] = self.extents();
        let batches = &self.dy.shape[..self.dy.shape.len() - 2];
        let totals = |array: &Array| vec![Total::default(); array.block.len()];
        let mut da = totals(&self.a);
        let mut branches = [(); 2].map(|()| (totals(&self.w), vec![Total::default(); n]));
        let mut y = Vec::new();

        for position in 0..batches.iter().product() {
            let batch = coordinates(batches, position);
            let any =
                |array: &Option<Array>, shape| array.as_ref().map(|it| it.corner(&batch, shape));
            let (a, w) = (self.a.corner(&batch, [m, k]), self.w.corner(&batch, [n, k]));
            let (bias, bias2) = (any(&self.bias, [1, n]), any(&self.bias2, [1, n]));
            let (c, residual) = (any(&self.c, [m, n]), any(&self.residual, [m, n]));
            let (w2, dy) = (any(&self.w2, [n, k]), self.dy.corner(&batch, [m, n]));
            let bare = Product { alpha: self.alpha, ..Product::new(dtype, extents, &a, &w) };
            let main = Product { bias: bias.as_deref(), c: c.as_deref(), ..bare };
            let gate =
                w2.as_deref().map(|weights| Product { weights, bias: bias2.as_deref(), ..bare });
            let whole = Product {
                activation: self.activation,
                gating: w2.as_deref(),
                gating_bias: bias2.as_deref(),
                residual: residual.as_deref(),
                ..main
            };
            y.extend(whole.elements());

            let (in_a, in_w) = (matrix_of(&self.a, &batch) * m, matrix_of(&self.w, &batch) * n);
            for (row, column) in (0..m * n).map(|index| (index / n, index % n)) {
                let (z, factor) =
                    (main.element(row, column), gate.map(|it| it.element(row, column)));
                let steps = self.step_back(dtype, z, factor, dy[row * n + column]);
                let weights = [Some(&w), w2.as_ref()].into_iter().flatten();
                for ((dz, w), (dw, dbias)) in steps.into_iter().zip(weights).zip(&mut branches) {
                    dbias[column].push(1.0, dz);
                    for i in 0..k {
                        da[(in_a + row) * k + i].push(self.alpha * w[column * k + i], dz);
                        dw[(in_w + column) * k + i].push(self.alpha * a[row * k + i], dz);
                    }
                }
            }
        }

        let [(dw, dbias), (dw2, dbias2)] = branches;
        let present = [true, true, self.bias.is_some(), self.w2.is_some(), self.bias2.is_some()];
        let totals = [da, dw, dbias, dw2, dbias2].into_iter().zip(present).filter(|it| it.1);
        let gradients = totals.zip(self.variables()).map(|((totals, _), (_, variable))| {
            let earlier = |value| if matches!(self.finish, Finish::AddInto) { value } else { 0.0 };
            let pairs = totals.iter().zip(&variable.block);
            pairs.map(|(total, &value)| total.expected(dtype, self.scale, earlier(value))).collect()
        });
        [y].into_iter().chain(gradients).collect()
    }

    /// The gradients of one element's pre-activation and gate, once rounded to `dtype`.
    fn step_back(
        &self,
        dtype: DType,
        z: Expected,
        gate: Option<Expected>,
        dy: f64,
    ) -> [Expected; 2] {
        let activation = self.activation;
        let sums = if dtype == DType::F64 { dtype } else { DType::F32 };
        let slope_error = match activation {
            Activation::None => 0.0,
            Activation::Relu => f64::from(z.value.abs() < z.tolerance),
            _ => STEEPEST * z.tolerance + 2.0 * activation_tolerance(sums, activation, z.value),
        };
        let (slope, gate) = (slope(activation, z.value), gate.unwrap_or(Expected::new(1.0, 0.0)));
        let dz_error =
            slope_error * gate.value.abs() + (slope.abs() + slope_error) * gate.tolerance;
        let value_error = STEEPEST * z.tolerance + activation_tolerance(dtype, activation, z.value);
        [(slope * gate.value, dz_error), (activate(activation, z.value), value_error)].map(
            |(value, error)| {
                let value = value * dy;
                let error = error * dy.abs() + 2.0 * accumulator_roundoff(dtype) * value.abs();
                let [mut low, mut high] = [value - error, value + error].map(|it| round(dtype, it));
                // Subnormals may flush.
                if dtype == DType::F16 && value.abs() - error < 2f64.powi(-14) {
                    (low, high) = (low.min(0.0), high.max(0.0));
                }
                Expected::new(low.midpoint(high), (high - low) / 2.0)
            },
        )
    }
}

/// Which of an array's matrices serves `batch`.
fn matrix_of(array: &Array, batch: &[usize]) -> usize {
    let own = &array.shape[..array.shape.len() - 2];
    let indices = own.iter().zip(&batch[batch.len() - own.len()..]);
    indices.fold(0, |matrix, (extent, index)| matrix * extent + index % extent)
}

/// A sum of products that each have one uncertain factor.
#[derive(Clone, Copy, Default)]
struct Total {
    sum: Sum,
    magnitude: f64,
    slack: f64,
}

impl Total {
    fn push(&mut self, exact: f64, uncertain: Expected) {
        self.sum.push(exact * uncertain.value);
        self.magnitude += (exact * uncertain.value).abs();
        self.slack += exact.abs() * uncertain.tolerance;
    }

    /// `earlier + scale·total`. Its parts are scaled and added to `earlier` one at a time.
    fn expected(&self, dtype: DType, scale: f64, earlier: f64) -> Expected {
        let sum = self.sum.expected(dtype);
        let roundings =
            8.0 * accumulator_roundoff(dtype) * (scale.abs() * self.magnitude + earlier.abs());
        Expected::new(
            earlier + scale * sum.value,
            scale.abs() * (sum.tolerance + self.slack) + roundings,
        )
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { activation, alpha, sparse, scale, finish, dy, .. } = self;
        write!(f, "{activation}, alpha {alpha}, 2:4 {sparse}, scale {scale}, {finish:?}, dy {dy}")?;
        let addends = [("c", &self.c), ("residual", &self.residual)].into_iter();
        let addends = addends.filter_map(|(name, array)| Some((name, array.as_ref()?)));
        self.variables().chain(addends).try_for_each(|(name, array)| write!(f, ", {name} {array}"))
    }
}
