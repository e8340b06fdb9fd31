use sparsefuse_core::ops::{self, CsrOps, Operand, Output, SpgemmOps, output_memory};
use sparsefuse_core::{Activation, Element, Error, Result, Shape, Tensor, View, ViewMut};
use sparsefuse_ops_gemm::epilogue::{Earlier, EpilogueTerms, check_output};

use super::placement;
use crate::CsrView;

/// `activation(alpha·A·X + beta·C + bias) + residual` for a CSR matrix A, ready for more terms or to
/// run. A vector X gives a vector, and counts as one column.
///
/// The same call on the same device gives the same bits. The first product with a matrix analyses
/// its pattern and may wait for the device; later ones of the same width neither allocate nor wait.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// let dev = Cpu::new();
/// // One layer of a graph network: each node sums its neighbours' features.
/// let edges = CsrMatrix::from_triplets([2, 2], &[0, 1, 1], &[1, 0, 1], &[1.0f32; 3])?;
/// let edges = dev.upload_csr(&edges)?;
/// let (x, bias) = (dev.upload(&[1.0, 2.0, 3.0, -4.0], [2, 2])?, dev.upload(&[0.5, 3.0], [2])?);
/// let layer = dev.spmm(&edges, &x).bias(&bias).activation(Activation::Relu).residual(&x);
/// assert_eq!(layer.run()?.to_vec()?, [4.5, 2.0, 7.5, -3.0]);
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a product does nothing until it is run"]
pub struct Spmm<'a, T: Element, D: CsrOps> {
    device: &'a D,
    a: CsrView<'a, T, D>,
    x: View<'a, T, D>,
    epilogue: EpilogueTerms<'a, T, D>,
}

impl<'a, T: Element, D: CsrOps + SpgemmOps> Spmm<'a, T, D> {
    pub(super) fn new(device: &'a D, a: CsrView<'a, T, D>, x: View<'a, T, D>) -> Self {
        Self { device, a, x, epilogue: EpilogueTerms::NONE }
    }

    /// Scales `A·X`. The default is 1.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let x = dev.upload(&[1.0, -2.0], [2])?;
    /// assert_eq!(dev.spmm(&a, &x).alpha(3.0).run()?.to_vec()?, [3.0, -6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.epilogue.alpha = alpha;
        self
    }

    /// Scales C. The default is 1; at 0, C is not read.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let (x, c) = (dev.upload(&[1.0, -2.0], [2])?, dev.upload(&[10.0, 20.0], [2])?);
    /// assert_eq!(dev.spmm(&a, &x).c(&c).beta(0.5).run()?.to_vec()?, [6.0, 8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn beta(mut self, beta: f64) -> Self {
        self.epilogue.beta = Some(beta);
        self
    }

    /// Adds `beta·c` before the activation. `c` broadcasts to the output.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let (x, c) = (dev.upload(&[1.0, -2.0], [2])?, dev.upload(&[10.0, 20.0], [2])?);
    /// assert_eq!(dev.spmm(&a, &x).c(&c).run()?.to_vec()?, [11.0, 18.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn c(mut self, c: impl Into<View<'a, T, D>>) -> Self {
        self.epilogue.c = Some(c.into());
        self
    }

    /// Adds `bias`, `[N]`, to every row before the activation.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let (x, bias) = (dev.upload(&[1.0, -2.0], [2])?, dev.upload(&[10.0], [1])?);
    /// assert_eq!(dev.spmm(&a, &x).bias(&bias).run()?.to_vec()?, [11.0, 8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn bias(mut self, bias: impl Into<View<'a, T, D>>) -> Self {
        self.epilogue.bias = Some(bias.into());
        self
    }

    /// Applies `activation` to each element.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let x = dev.upload(&[1.0, -2.0], [2])?;
    /// assert_eq!(dev.spmm(&a, &x).activation(Activation::Relu).run()?.to_vec()?, [1.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn activation(mut self, activation: Activation) -> Self {
        self.epilogue.activation = activation;
        self
    }

    /// Adds `residual` after the activation. It broadcasts to the output.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let x = dev.upload(&[1.0, -2.0], [2])?;
    /// let y = dev.spmm(&a, &x).activation(Activation::Relu).residual(&x).run()?;
    /// assert_eq!(y.to_vec()?, [2.0, -2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn residual(mut self, residual: impl Into<View<'a, T, D>>) -> Self {
        self.epilogue.residual = Some(residual.into());
        self
    }

    /// Queues the product into a new tensor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let x = dev.upload(&[1.0, -2.0], [2])?;
    /// assert_eq!(dev.spmm(&a, &x).run()?.to_vec()?, [1.0, -2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Tensor<T, D>> {
        let shape = self.check(Earlier::Nothing)?;
        let mut out = Tensor::allocate(self.device, shape)?;
        self.run_into(&mut out)?;
        Ok(out)
    }

    /// Queues the product into `out`, whose contents are not read.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let (x, mut y) = (dev.upload(&[1.0, 2.0], [2])?, dev.zeros([2])?);
    /// dev.spmm(&a, &x).run_into(&mut y)?;
    /// assert_eq!(y.to_vec()?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Nothing)
    }

    /// Queues the product into `out`, whose contents are the residual.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let (x, mut y) = (dev.upload(&[1.0, 2.0], [2])?, dev.upload(&[10.0, 20.0], [2])?);
    /// dev.spmm(&a, &x).add_into(&mut y)?;
    /// assert_eq!(y.to_vec()?, [11.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Residual)
    }

    /// Queues the product into `out`, whose contents are C, as in BLAS.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let (x, mut y) = (dev.upload(&[1.0, 2.0], [2])?, dev.upload(&[10.0, 20.0], [2])?);
    /// dev.spmm(&a, &x).alpha(2.0).beta(0.5).update(&mut y)?;
    /// assert_eq!(y.to_vec()?, [7.0, 14.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn update<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::C)
    }

    /// Checks the inputs against each other, and returns the output's shape.
    fn check(&self, earlier: Earlier) -> Result<Shape> {
        let a @ [m, k] = self.a.shape();
        let (shape, n) = match *self.x.shape() {
            [rows] if rows == k => (Shape::new(&[m])?, 1),
            [rows, n] if rows == k => (Shape::new(&[m, n])?, n),
            _ => {
                let expected = format_args!("[{k}] or [{k}, N], since a has shape {a:?}");
                return Err(Error::invalid(
                    "x",
                    format_args!("shape {:?}", self.x.shape()),
                    expected,
                ));
            }
        };
        self.epilogue.check(&shape, n, earlier)?;
        Ok(shape)
    }

    fn launch(&self, out: ViewMut<'_, T, D>, earlier: Earlier) -> Result<()> {
        let shape = self.check(earlier)?;
        check_output(out.layout().shape(), &shape)?;
        if shape.count() == 0 {
            return Ok(());
        }
        let ([m, k], is_vector) = (self.a.shape(), shape.len() == 1);
        let n = if is_vector { 1 } else { shape[1] };
        let term_at = |term: &View<'a, T, D>| placement(term.layout(), [m, n], is_vector);
        let at = placement(out.layout(), [m, n], is_vector);
        let mut transpose = None;
        let a = self.a.upright(self.device, &mut transpose)?;
        self.device.launch_spmm(ops::Spmm {
            a: a.stored(),
            plan: a.pattern.owner.map_or(Ok(None), |pattern| pattern.spmm_plan(self.device))?,
            n,
            x: Operand {
                memory: self.x.memory(),
                at: placement(self.x.layout(), [k, n], is_vector),
            },
            epilogue: self.epilogue.describe(n, earlier, term_at, term_at),
            out: Output { memory: output_memory(out), at },
        })
    }
}
