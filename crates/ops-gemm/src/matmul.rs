use sparsefuse_core::ops::{GemmOps, GemmOutput};
use sparsefuse_core::{Activation, Element, Result, Tensor, View, ViewMut, Weights};

use crate::epilogue::Earlier;
use crate::terms::{AsOutput, Terms};

/// `activation(alpha·A·B + beta·C + bias) + residual`, ready for more terms or to run.
#[must_use = "a product does nothing until it is run"]
pub struct Matmul<'a, T: Element, D: GemmOps, O: Element = T> {
    pub(crate) terms: Terms<'a, T, D>,
    output: AsOutput<T, O, D>,
}

impl<'a, T: Element, D: GemmOps> Matmul<'a, T, D> {
    #[inline]
    pub(crate) fn new(terms: Terms<'a, T, D>) -> Self {
        Self { terms, output: |out| GemmOutput::Same(out) }
    }

    /// Keeps the result of f16 or bf16 operands in f32. Other operands give an error when run.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[bf16::from_f32(255.0)], [1, 1])?;
    /// assert_eq!(dev.matmul(&x, &x).f32_output().run()?.to_vec()?, [65025.0f32]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn f32_output(self) -> Matmul<'a, T, D, f32> {
        Matmul { terms: Terms { widened: true, ..self.terms }, output: |out| GemmOutput::F32(out) }
    }
}

impl<'a, T: Element, D: GemmOps, O: Element> Matmul<'a, T, D, O> {
    /// Scales `A·B`. The default is 1.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// assert_eq!(dev.matmul(&x, w.t()).alpha(0.5).run()?.to_vec()?, [5.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.terms.epilogue.alpha = alpha;
        self
    }

    /// Scales C. The default is 1; at 0, C is not read.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let c = dev.upload(&[100.0], [1, 1])?;
    /// assert_eq!(dev.matmul(&x, w.t()).c(&c).beta(2.0).run()?.to_vec()?, [211.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn beta(mut self, beta: f64) -> Self {
        self.terms.epilogue.beta = Some(beta);
        self
    }

    /// Adds `beta·c` before the activation. `c` broadcasts to the output.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let c = dev.upload(&[-20.0], [1, 1])?;
    /// let y = dev.matmul(&x, w.t()).c(&c).activation(Activation::Relu).run()?;
    /// assert_eq!(y.to_vec()?, [0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn c(mut self, c: impl Into<View<'a, T, D>>) -> Self {
        self.terms.epilogue.c = Some(c.into());
        self
    }

    /// Adds `bias`, `[N]`, to every row before the activation.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let bias = dev.upload(&[0.5], [1])?;
    /// assert_eq!(dev.matmul(&x, w.t()).bias(&bias).run()?.to_vec()?, [11.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn bias(mut self, bias: impl Into<View<'a, T, D>>) -> Self {
        self.terms.epilogue.bias = Some(bias.into());
        self
    }

    /// Applies `activation` to each element.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let y = dev.matmul(&x, w.t()).activation(Activation::Sigmoid).run()?;
    /// assert!((y.to_vec()?[0] - 0.99998).abs() < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn activation(mut self, activation: Activation) -> Self {
        self.terms.epilogue.activation = activation;
        self
    }

    /// Multiplies the activation's result by `alpha·A·b2`, as SwiGLU and GeGLU do.
    ///
    /// `b2` has the kind (dense, prepacked or 2:4), shape and order of B. The gated form takes no C.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let up = dev.upload(&[0.0, 1.0], [1, 2])?;
    /// let y = dev.matmul(&x, w.t()).activation(Activation::Relu).gated(up.t()).run()?;
    /// assert_eq!(y.to_vec()?, [11.0 * 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn gated(mut self, b2: impl Into<Weights<'a, T, D>>) -> Self {
        self.terms.b2 = Some(b2.into());
        self
    }

    /// Adds `bias`, `[N]`, to every row of the [`gated`](Self::gated) factor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let bias = dev.upload(&[-1.0], [1])?;
    /// let y = dev.matmul(&x, w.t()).gated(w.t()).gated_bias(&bias).run()?;
    /// assert_eq!(y.to_vec()?, [11.0 * 10.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn gated_bias(mut self, bias: impl Into<View<'a, T, D>>) -> Self {
        self.terms.bias2 = Some(bias.into());
        self
    }

    /// Adds `residual` after the activation. It broadcasts to the output.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let r = dev.upload(&[-20.0], [1, 1])?;
    /// let y = dev.matmul(&x, w.t()).activation(Activation::Relu).residual(&r).run()?;
    /// assert_eq!(y.to_vec()?, [-9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn residual(mut self, residual: impl Into<View<'a, T, D>>) -> Self {
        self.terms.epilogue.residual = Some(residual.into());
        self
    }

    /// Lets the device round f32 operands to TF32's 11 significant bits, where that is faster.
    /// Sums stay in f32. Other types, and devices without such hardware, keep their precision.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// assert_eq!(dev.matmul(&x, w.t()).allow_tf32().run()?.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn allow_tf32(mut self) -> Self {
        self.terms.allow_tf32 = true;
        self
    }

    /// Forces one of the device's [`kernels`](crate::MatmulExt::matmul_kernels). If it cannot run
    /// this product, running gives [`Error::Unsupported`](sparsefuse_core::Error::Unsupported).
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// assert_eq!(dev.matmul(&x, w.t()).kernel("portable-outer").run()?.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn kernel(mut self, name: &'a str) -> Self {
        self.terms.kernel = Some(name);
        self
    }

    /// Queues the product into a new tensor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// assert_eq!(dev.matmul(&x, w.t()).run()?.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Tensor<O, D>> {
        let shape = self.terms.check(Earlier::Nothing)?;
        let mut out = Tensor::allocate(self.terms.device, shape)?;
        self.terms.describe(&shape, out.view_mut(), self.output, Earlier::Nothing, |call| {
            self.terms.device.launch_gemm(call)
        })?;
        Ok(out)
    }

    /// Queues the product into `out`, whose contents are not read.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let mut y = dev.upload(&[f32::NAN], [1, 1])?;
    /// dev.matmul(&x, w.t()).run_into(&mut y)?;
    /// assert_eq!(y.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn run_into<'o>(&self, out: impl Into<ViewMut<'o, O, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Nothing)
    }

    /// Queues the product into `out`, whose contents are the residual.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let mut y = dev.upload(&[100.0], [1, 1])?;
    /// dev.matmul(&x, w.t()).add_into(&mut y)?;
    /// assert_eq!(y.to_vec()?, [111.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add_into<'o>(&self, out: impl Into<ViewMut<'o, O, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Residual)
    }

    /// Queues the product into `out`, whose contents are C, as in BLAS.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let mut c = dev.upload(&[100.0], [1, 1])?;
    /// dev.matmul(&x, w.t()).alpha(2.0).beta(0.5).update(&mut c)?;
    /// assert_eq!(c.to_vec()?, [72.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn update<'o>(&self, out: impl Into<ViewMut<'o, O, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::C)
    }

    /// The kernel that [`run_into`](Self::run_into) would launch, with its parameters. Nothing runs.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let kernel = dev.matmul(&x, w.t()).explain(&mut dev.zeros([1, 1])?)?;
    /// assert!(dev.matmul_kernels().iter().any(|name| kernel.starts_with(name)));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn explain<'o>(&self, out: impl Into<ViewMut<'o, O, D>>) -> Result<String> {
        let mut kernel = String::from("none");
        let shape = self.terms.check(Earlier::Nothing)?;
        self.terms.describe(&shape, out.into(), self.output, Earlier::Nothing, |call| {
            kernel = self.terms.device.choose_gemm(call)?;
            Ok(())
        })?;
        Ok(kernel)
    }

    #[inline]
    pub(crate) fn launch(&self, out: ViewMut<'_, O, D>, earlier: Earlier) -> Result<()> {
        let shape = self.terms.check(earlier)?;
        self.terms
            .describe(&shape, out, self.output, earlier, |call| self.terms.device.launch_gemm(call))
    }
}
