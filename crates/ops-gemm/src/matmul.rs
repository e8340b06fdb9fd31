use sparsefuse_core::ops::{
    Addend, Epilogue, Gemm, GemmOps, GemmWeights, Operand, Output, Packed, Placement,
};
use sparsefuse_core::{Activation, Element, Error, Result, Shape, Tensor, View, ViewMut, Weights};

use crate::broadcast::{self, Launches, check_broadcasts, product_shape};

/// `activation(alpha·A·B + beta·C + bias) + residual`, ready for more terms or to run.
#[must_use = "a product does nothing until it is run"]
pub struct Matmul<'a, T: Element, D: GemmOps> {
    device: &'a D,
    a: View<'a, T, D>,
    b: Weights<'a, T, D>,
    alpha: f64,
    beta: Option<f64>,
    c: Option<View<'a, T, D>>,
    bias: Option<View<'a, T, D>>,
    activation: Activation,
    residual: Option<View<'a, T, D>>,
    kernel: Option<&'a str>,
}

/// What the output's earlier contents stand for.
#[derive(Clone, Copy, PartialEq)]
enum Earlier {
    Nothing,
    C,
    Residual,
}

impl<'a, T: Element, D: GemmOps> Matmul<'a, T, D> {
    pub(crate) fn new(device: &'a D, a: View<'a, T, D>, b: Weights<'a, T, D>) -> Self {
        Self {
            device,
            a,
            b,
            alpha: 1.0,
            beta: None,
            c: None,
            bias: None,
            activation: Activation::None,
            residual: None,
            kernel: None,
        }
    }

    /// Scales `A·B`. The default is 1.
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.alpha = alpha;
        self
    }

    /// Scales C. The default is 1; at 0, C is not read.
    pub fn beta(mut self, beta: f64) -> Self {
        self.beta = Some(beta);
        self
    }

    /// Adds `beta·c` before the activation. `c` broadcasts to the output.
    pub fn c(mut self, c: impl Into<View<'a, T, D>>) -> Self {
        self.c = Some(c.into());
        self
    }

    /// Adds `bias`, `[N]`, to every row before the activation.
    pub fn bias(mut self, bias: impl Into<View<'a, T, D>>) -> Self {
        self.bias = Some(bias.into());
        self
    }

    /// Applies `activation` to each element.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.activation = activation;
        self
    }

    /// Adds `residual` after the activation. It broadcasts to the output.
    pub fn residual(mut self, residual: impl Into<View<'a, T, D>>) -> Self {
        self.residual = Some(residual.into());
        self
    }

    /// Forces one of the device's [`kernels`](crate::MatmulExt::matmul_kernels). If it cannot run
    /// this product, running gives [`Error::Unsupported`].
    pub fn kernel(mut self, name: &'a str) -> Self {
        self.kernel = Some(name);
        self
    }

    /// Queues the product into a new tensor.
    pub fn run(&self) -> Result<Tensor<T, D>> {
        let shape = self.check(Earlier::Nothing)?;
        let mut out =
            Tensor::from_buffer(self.device, self.device.allocate(shape.count())?, shape)?;
        self.describe(&shape, out.view_mut(), Earlier::Nothing, |call| {
            self.device.launch_gemm(call)
        })?;
        Ok(out)
    }

    /// Queues the product into `out`, whose contents are not read.
    pub fn run_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Nothing)
    }

    /// Queues the product into `out`, whose contents are the residual.
    pub fn add_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Residual)
    }

    /// Queues the product into `out`, whose contents are C, as in BLAS.
    pub fn update<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::C)
    }

    /// The kernel that [`run_into`](Self::run_into) would launch, with its parameters. Nothing runs.
    pub fn explain<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<String> {
        let mut kernel = String::from("none");
        self.describe(&self.check(Earlier::Nothing)?, out.into(), Earlier::Nothing, |call| {
            kernel = self.device.choose_gemm(&call)?;
            Ok(())
        })?;
        Ok(kernel)
    }

    fn launch(&self, out: ViewMut<'_, T, D>, earlier: Earlier) -> Result<()> {
        self.describe(&self.check(earlier)?, out, earlier, |call| self.device.launch_gemm(call))
    }

    /// Checks the inputs against each other, and returns the output's shape.
    fn check(&self, earlier: Earlier) -> Result<Shape> {
        let a = self.a.layout().shape();
        let transposed = |[n, k]: [usize; 2]| [k, n];
        let shape = match self.b {
            Weights::Dense(b) => product_shape(a, b.layout().shape()),
            Weights::Prepacked(b) => product_shape(a, &transposed(b.shape())),
            Weights::Sparse24(b) => product_shape(a, &transposed(b.shape())),
        }?;
        let n = shape[shape.len() - 1];
        if let Some(bias) = self.bias.as_ref().filter(|bias| *bias.layout().shape() != [n]) {
            return Err(Error::invalid(
                "bias",
                format_args!("shape {:?}", bias.shape()),
                format_args!("[{n}]"),
            ));
        }
        let addends = [
            ("c", &self.c, Earlier::C, "update"),
            ("residual", &self.residual, Earlier::Residual, "add_into"),
        ];
        for (name, addend, role, call) in addends {
            let Some(addend) = addend else { continue };
            if earlier == role {
                return Err(Error::invalid(
                    name,
                    "an operand",
                    format_args!("none, since {call} takes it from the output"),
                ));
            }
            check_broadcasts(name, addend.layout().shape(), &shape)?;
        }
        if let Some(beta) =
            self.beta.filter(|&beta| beta != 0.0 && self.c.is_none() && earlier != Earlier::C)
        {
            return Err(Error::invalid(
                "beta",
                format_args!("{beta} with no C"),
                "a C, from c() or update()",
            ));
        }
        if let Some(name) = self.kernel.filter(|name| !self.device.gemm_kernels().contains(name)) {
            let names = self.device.gemm_kernels().join(", ");
            return Err(Error::invalid("kernel", name, format_args!("one of {names}")));
        }
        Ok(shape)
    }

    /// Hands `visit` the description of each launch that fills `out`.
    fn describe(
        &self,
        shape: &Shape,
        out: ViewMut<'_, T, D>,
        earlier: Earlier,
        mut visit: impl FnMut(Gemm<'_, T, D>) -> Result<()>,
    ) -> Result<()> {
        if **out.layout().shape() != **shape {
            return Err(Error::invalid(
                "out",
                format_args!("shape {:?}", out.shape()),
                format_args!("{shape:?}"),
            ));
        }
        if shape.count() == 0 {
            return Ok(());
        }
        let beta =
            if self.c.is_some() || earlier == Earlier::C { self.beta.unwrap_or(1.0) } else { 0.0 };
        let c = self.c.as_ref().filter(|_| beta != 0.0);
        let dense = match &self.b {
            Weights::Dense(b) => Some(b),
            _ => None,
        };
        let [a_layout, b_layout, c_layout, residual_layout] =
            [Some(&self.a), dense, c, self.residual.as_ref()].map(|view| view.map(View::layout));
        let a_shape = self.a.layout().shape();
        let layouts = [a_layout, b_layout, c_layout, residual_layout, Some(out.layout())];
        let launches = Launches::new(shape, a_shape[a_shape.len() - 1], layouts);
        let [batches, m, n, k] = launches.extents();

        let memory = out.into_memory();
        (0..launches.count()).try_for_each(|launch| {
            let operand = |view: &View<'a, T, D>, index| Operand {
                memory: view.memory(),
                at: launches.placement(launch, index),
            };
            let addend = |view: Option<&View<'a, T, D>>, index, from_output: bool| {
                view.map(|view| Addend::Operand(operand(view, index)))
                    .or(from_output.then_some(Addend::Output))
            };
            let bias = self.bias.as_ref().map(|bias| Operand {
                memory: bias.memory(),
                at: Placement::new(
                    bias.layout().offset(),
                    [1, 1, n],
                    [0, 0, bias.layout().strides()[0]],
                ),
            });
            visit(Gemm {
                batches,
                m,
                n,
                k,
                a: operand(&self.a, broadcast::A),
                weights: match &self.b {
                    Weights::Dense(b) => GemmWeights::Dense(operand(b, broadcast::B)),
                    Weights::Prepacked(b) => GemmWeights::Prepacked(*b),
                    Weights::Sparse24(b) => GemmWeights::Sparse24(*b),
                },
                epilogue: Epilogue {
                    alpha: self.alpha,
                    beta,
                    c: addend(c, broadcast::C, earlier == Earlier::C && beta != 0.0),
                    bias,
                    activation: self.activation,
                    residual: addend(
                        self.residual.as_ref(),
                        broadcast::RESIDUAL,
                        earlier == Earlier::Residual,
                    ),
                },
                out: Output {
                    memory: &mut *memory,
                    at: launches.placement(launch, broadcast::OUT),
                },
                kernel: self.kernel,
            })
        })
    }
}
