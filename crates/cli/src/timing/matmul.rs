use sparsefuse::reference::{Product, decompress24, prune24};
use sparsefuse::{
    Activation, Backend, Element, MatmulExt, Prepacked, Result, Shape, Sparse24, Sparse24Ext,
    Tensor, View, Weights,
};

use super::{Method, NormalMatrix, sampled, wrong_result};

/// How the weights lie on the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WeightForm {
    /// Row-major `[N, K]`.
    #[default]
    Dense,
    /// Dense, in the order that the device likes best.
    Prepacked,
    /// Pruned to 2:4.
    Sparse24,
}

/// One `x[M, K] · W[N, K]ᵀ` to time.
#[derive(Clone, Copy, Debug, Default)]
pub struct MatmulCase<'a> {
    /// `[M, N, K]`.
    pub extents: [usize; 3],
    /// The form of `W`.
    pub weights: WeightForm,
    /// Whether a bias is added.
    pub bias: bool,
    /// The activation.
    pub activation: Activation,
    /// Whether the activation's result is multiplied by the product with a second `W`.
    pub gated: bool,
    /// Whether a residual is added.
    pub residual: bool,
    /// A kernel to force.
    pub kernel: Option<&'a str>,
}

/// A product that was timed and found right.
#[derive(Clone, Debug)]
pub struct MatmulTiming {
    /// The kernel that ran, with its parameters.
    pub kernel: String,
    /// The median microseconds of one call.
    pub median_us: f64,
    /// The largest absolute error among the sampled elements, whose size is about 1.
    pub max_error: f64,
}

/// The host's side of the operands. The weights' scale keeps the sums where activations curve.
struct Operands<T> {
    x: NormalMatrix<T>,
    weights: NormalMatrix<T>,
    gated_weights: Option<NormalMatrix<T>>,
    bias: Option<NormalMatrix<T>>,
    residual: Option<NormalMatrix<T>>,
}

/// `[N, K]` weights in one of the forms.
pub enum Stored<'a, T: Element, D: Backend> {
    /// Borrowed as they are.
    Dense(View<'a, T, D>),
    /// Reordered.
    Prepacked(Prepacked<T, D>),
    /// Pruned.
    Sparse24(Sparse24<T, D>),
}

impl<T: Element, D: Backend> Stored<'_, T, D> {
    /// The right operand of a product.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32; 4], [1, 4])?, dev.upload(&[1.0, -3.0, 2.0, 0.5], [1, 4])?);
    /// assert_eq!(dev.matmul(&x, Stored::Dense(w.view()).t()).run()?.to_vec()?, [0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(&self) -> Weights<'_, T, D> {
        match self {
            Self::Dense(weights) => weights.t().into(),
            Self::Prepacked(weights) => weights.t(),
            Self::Sparse24(weights) => weights.t(),
        }
    }
}

impl WeightForm {
    /// Brings dense `[N, K]` weights into this form.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32; 4], [1, 4])?, dev.upload(&[1.0, -3.0, 2.0, 0.5], [1, 4])?);
    /// let pruned = WeightForm::Sparse24.of(&dev, w.view())?;
    /// assert_eq!(dev.matmul(&x, pruned.t()).run()?.to_vec()?, [-1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn of<'a, T: Element, D: Backend>(
        self,
        device: &'a D,
        dense: View<'a, T, D>,
    ) -> Result<Stored<'a, T, D>> {
        match self {
            Self::Dense => Ok(Stored::Dense(dense)),
            Self::Prepacked => device.prepack(dense).map(Stored::Prepacked),
            Self::Sparse24 => device.prune24(dense).run().map(Stored::Sparse24),
        }
    }

    /// `copies` of the weights in this form, from each of `dense` in turn.
    fn copies_of<'a, T: Element, D: Backend>(
        self,
        dense: &'a [Tensor<T, D>],
        copies: usize,
    ) -> Result<Vec<Stored<'a, T, D>>> {
        dense.iter().cycle().take(copies).map(|w| self.of(w.device(), w.view())).collect()
    }

    /// One row of the weights that the product uses.
    fn row<T: Element>(self, weights: &NormalMatrix<T>, row: usize) -> Result<Vec<f64>> {
        let values = weights.row(row);
        Ok(match self {
            Self::Sparse24 => widen(&decompress24(&prune24(&values, [1, values.len()])?)),
            _ => widen(&values),
        })
    }
}

fn widen<T: Element>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_f64()).collect()
}

impl MatmulCase<'_> {
    /// The bare product with dense weights.
    ///
    /// ```
    /// # use sparsefuse_cli::timing::*;
    /// assert_eq!(MatmulCase::new(2, 3, 4).weights, WeightForm::Dense);
    /// ```
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        Self { extents: [m, n, k], ..Self::default() }
    }

    /// Floating-point operations, counting pruned weights as a dense product would.
    ///
    /// ```
    /// # use sparsefuse_cli::timing::*;
    /// assert_eq!(MatmulCase::new(2, 3, 4).flops(), 48.0);
    /// ```
    pub fn flops(&self) -> f64 {
        let [m, n, k] = self.extents.map(|extent| extent as f64);
        2.0 * m * n * k * if self.gated { 2.0 } else { 1.0 }
    }

    /// Times the product into a given output. A result outside the reference's tolerance is an error.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let method = Method { rotation_bytes: 0, samples: 1, ..Method::default() };
    /// assert!(MatmulCase::new(2, 3, 4).time::<f32, _>(&dev, method)?.max_error < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn time<T: Element, D: Backend>(&self, device: &D, method: Method) -> Result<MatmulTiming> {
        let [m, n, k] = self.extents;
        let mut out = device.zeros::<T>([m, n])?;
        let weights = |seed| NormalMatrix::new([n, k], (k.max(1) as f64).sqrt().recip(), seed);
        let host = Operands::<T> {
            x: NormalMatrix::new([m, k], 1.0, 1),
            weights: weights(2),
            gated_weights: self.gated.then(|| weights(3)),
            bias: self.bias.then(|| NormalMatrix::new([1, n], 1.0, 4)),
            residual: self.residual.then(|| NormalMatrix::new([m, n], 1.0, 5)),
        };
        let elements = Shape::new(&[1 + usize::from(self.gated), n, k])?.count();
        let stored = if self.weights == WeightForm::Sparse24 { elements / 2 } else { elements };
        let copies = method.copies(stored.saturating_mul(size_of::<T>()));
        let uploads = if self.weights == WeightForm::Dense { copies } else { 1 };
        let upload = |weights: &NormalMatrix<T>| weights.upload_copies(device, uploads);
        let store = |dense| self.weights.copies_of(dense, copies);

        let (x, dense) = (host.x.upload(device)?, upload(&host.weights)?);
        let gated_dense = host.gated_weights.as_ref().map(upload).transpose()?;
        let (weights, gated_weights) =
            (store(&dense)?, gated_dense.as_deref().map(store).transpose()?);
        let bias =
            host.bias.as_ref().map(|bias| device.upload(&bias.to_vec()?, [n])).transpose()?;
        let residual = host.residual.as_ref().map(|matrix| matrix.upload(device)).transpose()?;
        let product = |copy: usize| {
            let mut product = device.matmul(&x, weights[copy].t()).activation(self.activation);
            if let Some(bias) = &bias {
                product = product.bias(bias);
            }
            if let Some(weights) = &gated_weights {
                product = product.gated(weights[copy].t());
            }
            if let Some(residual) = &residual {
                product = product.residual(residual);
            }
            if let Some(kernel) = self.kernel {
                product = product.kernel(kernel);
            }
            product
        };

        let kernel = product(0).explain(&mut out)?;
        let median_us =
            method.time_queued(device, copies, &mut |copy| product(copy).run_into(&mut out))?;
        Ok(MatmulTiming { kernel, median_us, max_error: self.check(&host, &out)? })
    }

    fn check<T: Element, D: Backend>(&self, host: &Operands<T>, out: &Tensor<T, D>) -> Result<f64> {
        let [m, n, k] = self.extents;
        let columns = sampled(n);
        let weight_rows = |weights| -> Result<Vec<f64>> {
            let rows = columns.iter().map(|&column| self.weights.row(weights, column));
            Ok(rows.collect::<Result<Vec<_>>>()?.concat())
        };
        let at_columns = |row: &[T]| columns.iter().map(|&column| row[column]).collect::<Vec<_>>();
        let weights = weight_rows(&host.weights)?;
        let gated_weights = host.gated_weights.as_ref().map(weight_rows).transpose()?;
        let bias = host.bias.as_ref().map(|bias| widen(&at_columns(&bias.row(0))));

        let mut max_error = 0f64;
        for row in sampled(m) {
            let x = widen(&host.x.row(row));
            let residual =
                host.residual.as_ref().map(|matrix| widen(&at_columns(&matrix.row(row))));
            let reference = Product {
                bias: bias.as_deref(),
                activation: self.activation,
                gating: gated_weights.as_deref(),
                residual: residual.as_deref(),
                ..Product::new(T::DTYPE, [1, columns.len(), k], &x, &weights)
            };
            let actual = at_columns(&out.device().read(out.memory(), row * n..(row + 1) * n)?);
            for ((column, actual), expected) in columns.iter().zip(actual).zip(reference.elements())
            {
                if !expected.accepts(actual) {
                    let value = expected.value;
                    return Err(wrong_result(format_args!(
                        "at [{row}, {column}]: {actual}, not {value}"
                    )));
                }
                max_error = max_error.max((actual.to_f64() - expected.value).abs());
            }
        }
        Ok(max_error)
    }
}
