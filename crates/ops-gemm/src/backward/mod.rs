//! The backward pass of the fused product.
//!
//! With `Z = alpha·A·B + beta·C + bias`, one element-wise kernel gives `dZ = dY ⊙ act′(Z)`. Every
//! gradient is then a product: `alpha·dZ·Bᵀ`, `alpha·Aᵀ·dZ`, and `1ᵀ·dZ` for the bias.

mod gradient;
mod saved;
mod sums;

use sparsefuse_core::ops::GemmOps;
use sparsefuse_core::{Device, Element, Error, Layout, Result, Shape, Tensor, View, Weights};

pub use self::gradient::Gradient;
use self::gradient::{Factors, Products};
use self::saved::Forward;
pub use self::saved::Saved;
use crate::epilogue::check_shape;
use crate::terms::weights_shape;

/// One product, or two in the gated form.
type Summands<'a, T, D> = (Factors<'a, T, D>, Option<Factors<'a, T, D>>);

/// A product's backward pass, from [`Saved::backward`]. Each gradient is computed only if it is run.
///
/// A gradient has its operand's shape: it is summed over the batches that the operand was
/// broadcast to.
#[derive(Debug)]
pub struct Backward<'a, T: Element, D: Device> {
    forward: &'a Forward<D>,
    /// The gradients of the two pre-activations.
    main: View<'a, T, D>,
    gate: Option<View<'a, T, D>>,
    ones: Option<&'a Tensor<T, D>>,
}

impl<'a, T: Element, D: GemmOps> Backward<'a, T, D> {
    /// The gradient of A. `b` is the forward call's B, dense or 2:4.
    ///
    /// 2:4 weights are expanded into a temporary tensor, since their groups do not run along the
    /// axis that this product sums. In place of prepacked weights, pass the dense ones.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let w24 = dev.prune24(&dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?).run()?;
    /// dev.matmul(&dev.zeros([1, 4])?, w24.t()).run_saving(&mut saved)?;
    /// let dy = dev.upload(&[2.0], [1, 1])?;
    /// let dx = saved.backward(&dy)?.grad_a(w24.t()).run()?;
    /// assert_eq!(dx.to_vec()?, [0.0, -6.0, 4.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_a<'g>(&self, b: impl Into<Weights<'g, T, D>>) -> Gradient<'g, T, D>
    where
        'a: 'g,
    {
        let factors = match self.gate {
            None => self.through("b", self.main, b.into()),
            Some(_) => Err(Error::invalid("b", "one of two", "both weights, in grad_a_gated()")),
        };
        self.gradient(self.forward.a, factors.map(|factors| (factors, None)))
    }

    /// The gradient of A in the gated form, from the forward call's B and gating weights.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let [x, w, w2, dy] = [2.0f32, 3.0, 5.0, 1.0].map(|value| dev.upload(&[value], [1, 1]));
    /// let (x, w, w2, dy) = (x?, w?, w2?, dy?);
    /// dev.matmul(&x, &w).activation(Activation::Relu).gated(&w2).run_saving(&mut saved)?;
    /// let dx = saved.backward(&dy)?.grad_a_gated(&w, &w2).run()?;
    /// assert_eq!(dx.to_vec()?, [60.0]); // y = 15x²
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_a_gated<'g>(
        &self,
        b: impl Into<Weights<'g, T, D>>,
        b2: impl Into<Weights<'g, T, D>>,
    ) -> Gradient<'g, T, D>
    where
        'a: 'g,
    {
        let factors = self.gate().and_then(|gate| {
            let second = self.through("gated", gate, b2.into())?;
            Ok((self.through("b", self.main, b.into())?, Some(second)))
        });
        self.gradient(self.forward.a, factors)
    }

    /// The gradient of B, `[.., K, N]`. `a` is the forward call's A.
    ///
    /// For `[N, K]` weights, add [`t`](Gradient::t). The gradient of 2:4 weights is dense:
    /// `refill24` takes the updated values at the positions that are kept.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let x = dev.upload(&[1.0f32; 4], [1, 4])?;
    /// let mut w = dev.upload(&[1.0, -3.0, 2.0, 0.5], [1, 4])?;
    /// let mut w24 = dev.prune24(&w).run()?;
    /// let y = dev.matmul(&x, w24.t()).run_saving(&mut saved)?;
    /// saved.backward(&y)?.grad_b(&x).t().scale(-0.5).add_into(&mut w)?; // descends on y²/2
    /// dev.refill24(&w, &mut w24)?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [0.0, -2.5, 2.5, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_b<'g>(&self, a: impl Into<View<'g, T, D>>) -> Gradient<'g, T, D>
    where
        'a: 'g,
    {
        self.of_weights(a.into(), Ok(self.main))
    }

    /// As [`grad_b`](Self::grad_b), for the gating weights.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let (x, w) = (dev.upload(&[2.0f32], [1, 1])?, dev.upload(&[3.0], [1, 1])?);
    /// dev.matmul(&x, &w).gated(&w).run_saving(&mut saved)?;
    /// let dy = dev.upload(&[1.0], [1, 1])?;
    /// assert_eq!(saved.backward(&dy)?.grad_gated(&x).run()?.to_vec()?, [12.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_gated<'g>(&self, a: impl Into<View<'g, T, D>>) -> Gradient<'g, T, D>
    where
        'a: 'g,
    {
        self.of_weights(a.into(), self.gate())
    }

    /// The gradient of the bias, `[N]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let (x, bias) = (dev.zeros::<f32>([2, 2])?, dev.zeros([2])?);
    /// dev.matmul(&x, &x).bias(&bias).run_saving(&mut saved)?;
    /// let dy = dev.upload(&[1.0, 2.0, 10.0, 20.0], [2, 2])?;
    /// assert_eq!(saved.backward(&dy)?.grad_bias().run()?.to_vec()?, [11.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_bias(&self) -> Gradient<'a, T, D> {
        self.of_bias("bias", self.forward.biases[0].then_some(self.main))
    }

    /// The gradient of the gate's bias, `[N]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let (x, bias) = (dev.upload(&[3.0f32], [1, 1])?, dev.zeros([1])?);
    /// dev.matmul(&x, &x).gated(&x).gated_bias(&bias).run_saving(&mut saved)?;
    /// let dy = dev.upload(&[1.0], [1, 1])?;
    /// assert_eq!(saved.backward(&dy)?.grad_gated_bias().run()?.to_vec()?, [9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_gated_bias(&self) -> Gradient<'a, T, D> {
        self.of_bias("gated_bias", self.gate.filter(|_| self.forward.biases[1]))
    }

    /// The gradient of the pre-activation, in the result's shape.
    ///
    /// That of C is `beta` times this, and that of the residual is `dy` itself.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let x = dev.upload(&[-1.0f32, 2.0], [2, 1])?;
    /// dev.matmul(&x, x.t()).activation(Activation::Relu).run_saving(&mut saved)?;
    /// let dy = dev.upload(&[5.0; 4], [2, 2])?;
    /// assert_eq!(saved.backward(&dy)?.grad_pre_activation().memory(), [5.0, 0.0, 0.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn grad_pre_activation(&self) -> View<'a, T, D> {
        self.main
    }

    fn gate(&self) -> Result<View<'a, T, D>> {
        self.gate.ok_or_else(|| Error::invalid("saved", "a product with no gate", "a gated one"))
    }

    fn gradient<'g>(&self, shape: Shape, factors: Result<Summands<'g, T, D>>) -> Gradient<'g, T, D>
    where
        'a: 'g,
    {
        let alpha = self.forward.alpha;
        let products = factors.map(|(first, second)| Products { shape, alpha, first, second });
        Gradient::new(self.forward, products)
    }

    /// `dz·bᵀ`.
    fn through<'g>(
        &self,
        name: &'static str,
        dz: View<'g, T, D>,
        b: Weights<'g, T, D>,
    ) -> Result<Factors<'g, T, D>> {
        check_shape(name, &weights_shape(&b)?, &self.forward.b)?;
        match b {
            Weights::Dense(b) => Ok(Factors::Dense(dz, b.t())),
            Weights::Sparse24(packed) => Ok(Factors::Sparse24(dz, packed)),
            Weights::Prepacked(_) => {
                Err(Error::invalid(name, "prepacked weights", "the dense ones that they came from"))
            }
        }
    }

    /// `aᵀ·dz`.
    fn of_weights<'g>(&self, a: View<'g, T, D>, dz: Result<View<'g, T, D>>) -> Gradient<'g, T, D>
    where
        'a: 'g,
    {
        let dz = check_shape("a", &a.shape(), &self.forward.a).and(dz);
        self.gradient(self.forward.b, dz.map(|dz| (Factors::Dense(a.t(), dz), None)))
    }

    /// `1ᵀ·dz`.
    fn of_bias(&self, name: &'static str, dz: Option<View<'a, T, D>>) -> Gradient<'a, T, D> {
        let Forward { device, out, .. } = self.forward;
        let products = || {
            let (dz, ones) = dz.zip(self.ones).ok_or_else(|| {
                Error::invalid("saved", format_args!("a product with no {name}"), "one that has it")
            })?;
            let (rows, columns) = out.split_at(out.len() - 1);
            let mut column = [1; sparsefuse_core::MAX_RANK];
            column[..rows.len()].copy_from_slice(rows);
            // With no columns there are no ones, and none is read.
            column[rows.len()] = columns[0].min(1);
            let ones = device.view(ones.memory(), Layout::packed(&column[..out.len()])?)?;
            let first = Factors::Dense(ones.t(), dz);
            Ok(Products { shape: Shape::new(columns)?, alpha: 1.0, first, second: None })
        };
        Gradient::new(self.forward, products())
    }
}
