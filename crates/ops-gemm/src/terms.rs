//! Checks a product's operands against each other, and describes it to the backend.

use sparsefuse_core::ops::{
    Addend, Epilogue, Gating, Gemm, GemmOps, GemmOutput, GemmWeights, Operand, Output, Packed,
    Placement, output_memory,
};
use sparsefuse_core::{Activation, Element, Error, Result, Shape, View, ViewMut, Weights};

use crate::broadcast::{self, Launches, check_broadcasts, product_shape};

/// What a [`Matmul`](crate::Matmul) has collected.
pub(crate) struct Terms<'a, T: Element, D: GemmOps> {
    pub(crate) device: &'a D,
    pub(crate) a: View<'a, T, D>,
    pub(crate) b: Weights<'a, T, D>,
    pub(crate) b2: Option<Weights<'a, T, D>>,
    pub(crate) alpha: f64,
    pub(crate) beta: Option<f64>,
    pub(crate) c: Option<View<'a, T, D>>,
    pub(crate) bias: Option<View<'a, T, D>>,
    pub(crate) bias2: Option<View<'a, T, D>>,
    pub(crate) activation: Activation,
    pub(crate) residual: Option<View<'a, T, D>>,
    pub(crate) kernel: Option<&'a str>,
    pub(crate) allow_tf32: bool,
    pub(crate) widened: bool,
}

/// Tells a backend that an output has the element type `O`.
pub(crate) type AsOutput<T, O, D> = for<'o> fn(Output<'o, O, D>) -> GemmOutput<'o, T, D>;

/// What the output's earlier contents stand for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Earlier {
    Nothing,
    C,
    Residual,
}

impl<'a, T: Element, D: GemmOps> Terms<'a, T, D> {
    #[inline]
    pub(crate) fn new(device: &'a D, a: View<'a, T, D>, b: Weights<'a, T, D>) -> Self {
        Self {
            device,
            a,
            b,
            b2: None,
            alpha: 1.0,
            beta: None,
            c: None,
            bias: None,
            bias2: None,
            activation: Activation::None,
            residual: None,
            kernel: None,
            allow_tf32: false,
            widened: false,
        }
    }

    /// Checks the inputs against each other, and returns the output's shape.
    pub(crate) fn check(&self, earlier: Earlier) -> Result<Shape> {
        let a = self.a.layout().shape();
        let transposed = |[n, k]: [usize; 2]| [k, n];
        let shape = match &self.b {
            Weights::Dense(b) => product_shape(a, b.layout().shape()),
            Weights::Prepacked(b) => product_shape(a, &transposed(b.shape())),
            Weights::Sparse24(b) => product_shape(a, &transposed(b.shape())),
        }?;
        let n = shape[shape.len() - 1];
        for (name, bias) in [("bias", &self.bias), ("gated_bias", &self.bias2)] {
            if let Some(bias) = bias.as_ref().filter(|bias| *bias.layout().shape() != [n]) {
                return Err(Error::invalid(
                    name,
                    format_args!("shape {:?}", bias.shape()),
                    format_args!("[{n}]"),
                ));
            }
        }
        match &self.b2 {
            Some(b2) => self.check_gating(b2, earlier)?,
            None if self.bias2.is_some() => {
                return Err(Error::invalid("gated_bias", "no weights", "weights from gated()"));
            }
            None => {}
        }
        if self.widened && size_of::<T>() != 2 {
            return Err(Error::invalid("a", T::DTYPE, "f16 or bf16, for f32_output()"));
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

    fn check_gating(&self, b2: &Weights<'a, T, D>, earlier: Earlier) -> Result<()> {
        if self.c.is_some() || earlier == Earlier::C {
            return Err(Error::invalid("c", "a C", "none in the gated form"));
        }
        if let Some((b, b2)) = dense(&self.b)
            .zip(dense(b2))
            .filter(|(b, b2)| b.layout().shape() != b2.layout().shape())
        {
            return Err(Error::invalid(
                "gated",
                format_args!("shape {:?}", b2.shape()),
                format_args!("b's {:?}", b.shape()),
            ));
        }
        let (expected, found) = (form(&self.b), form(b2));
        if found == expected {
            return Ok(());
        }
        let words = |(kind, shape, strides)| match kind {
            "dense" => format!("dense weights of shape {shape:?} with strides {strides:?}"),
            _ => format!("{kind} weights of shape {shape:?}"),
        };
        Err(Error::invalid("gated", words(found), format_args!("{}, like b", words(expected))))
    }

    /// Hands `visit` the description of each launch that fills `out`.
    pub(crate) fn describe<O: Element>(
        &self,
        shape: &Shape,
        out: ViewMut<'_, O, D>,
        output: AsOutput<T, O, D>,
        earlier: Earlier,
        mut visit: impl FnMut(Gemm<'_, T, D>) -> Result<()>,
    ) -> Result<()> {
        if !out.layout().shape().iter().eq(shape.iter()) {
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
        let b2 = self.b2.as_ref().and_then(dense);
        let mut layouts = [Some(&self.a), dense(&self.b), c, self.residual.as_ref(), b2, None]
            .map(|view| view.map(View::layout));
        layouts[broadcast::OUT] = Some(out.layout());
        let a_shape = self.a.layout().shape();
        let k = a_shape[a_shape.len() - 1];
        if k == 0 {
            // An empty view may point anywhere.
            [layouts[broadcast::A], layouts[broadcast::B], layouts[broadcast::GATING]] = [None; 3];
        }
        let launches = Launches::new(shape, k, layouts);
        let [batches, m, n, k] = launches.extents();

        let memory = output_memory(out);
        (0..launches.count()).try_for_each(|launch| {
            let operand = |view: &View<'a, T, D>, index| Operand {
                memory: view.memory(),
                at: launches.placement(launch, index),
            };
            let addend = |view: Option<&View<'a, T, D>>, index, from_output: bool| {
                view.map(|view| Addend::Operand(operand(view, index)))
                    .or(from_output.then_some(Addend::Output))
            };
            let bias = |bias: &View<'a, T, D>| Operand {
                memory: bias.memory(),
                at: Placement::new(
                    bias.layout().offset(),
                    [1, 1, n],
                    [0, 0, bias.layout().strides()[0]],
                ),
            };
            let weights = |weights: &Weights<'a, T, D>, index| match weights {
                Weights::Dense(view) => GemmWeights::Dense(operand(view, index)),
                Weights::Prepacked(packed) => GemmWeights::Prepacked(*packed),
                Weights::Sparse24(packed) => GemmWeights::Sparse24(*packed),
            };
            visit(Gemm {
                batches,
                m,
                n,
                k,
                a: operand(&self.a, broadcast::A),
                weights: weights(&self.b, broadcast::B),
                gating: self.b2.as_ref().map(|b2| Gating {
                    weights: weights(b2, broadcast::GATING),
                    bias: self.bias2.as_ref().map(bias),
                }),
                epilogue: Epilogue {
                    alpha: self.alpha,
                    beta,
                    c: addend(c, broadcast::C, earlier == Earlier::C && beta != 0.0),
                    bias: self.bias.as_ref().map(bias),
                    activation: self.activation,
                    residual: addend(
                        self.residual.as_ref(),
                        broadcast::RESIDUAL,
                        earlier == Earlier::Residual,
                    ),
                },
                out: output(Output {
                    memory: &mut *memory,
                    at: launches.placement(launch, broadcast::OUT),
                }),
                allow_tf32: self.allow_tf32,
                kernel: self.kernel,
            })
        })
    }
}

fn dense<'w, 'a, T: Element, D: GemmOps>(
    weights: &'w Weights<'a, T, D>,
) -> Option<&'w View<'a, T, D>> {
    match weights {
        Weights::Dense(view) => Some(view),
        _ => None,
    }
}

/// What two sets of weights must share to run in one kernel: kind, `[K, N]` and the strides along them.
fn form<T: Element, D: GemmOps>(
    weights: &Weights<'_, T, D>,
) -> (&'static str, [usize; 2], [usize; 2]) {
    let transposed = |[n, k]: [usize; 2]| [k, n];
    match weights {
        Weights::Dense(view) => {
            let (shape, strides) = broadcast::last_two(view.layout());
            ("dense", shape, strides)
        }
        Weights::Prepacked(packed) => ("prepacked", transposed(packed.shape()), [0; 2]),
        Weights::Sparse24(packed) => ("2:4", transposed(packed.shape()), [0; 2]),
    }
}
