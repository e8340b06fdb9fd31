//! Checks a product's operands against each other, and describes it to the backend.

use sparsefuse_core::ops::{
    Gating, Gemm, GemmOps, GemmOutput, GemmWeights, Operand, Output, Packed, output_memory,
};
use sparsefuse_core::{Element, Error, Result, Shape, View, ViewMut, Weights};

use crate::broadcast::{self, Launches, product_shape};
use crate::epilogue::{Earlier, EpilogueTerms, bias_operand, check_bias, check_output};

/// What a [`Matmul`](crate::Matmul) has collected.
pub(crate) struct Terms<'a, T: Element, D: GemmOps> {
    pub(crate) device: &'a D,
    pub(crate) a: View<'a, T, D>,
    pub(crate) b: Weights<'a, T, D>,
    pub(crate) b2: Option<Weights<'a, T, D>>,
    pub(crate) bias2: Option<View<'a, T, D>>,
    pub(crate) epilogue: EpilogueTerms<'a, T, D>,
    pub(crate) kernel: Option<&'a str>,
    pub(crate) allow_tf32: bool,
    pub(crate) widened: bool,
}

/// Tells a backend that an output has the element type `O`.
pub(crate) type AsOutput<T, O, D> = for<'o> fn(Output<'o, O, D>) -> GemmOutput<'o, T, D>;

impl<'a, T: Element, D: GemmOps> Terms<'a, T, D> {
    #[inline]
    pub(crate) fn new(device: &'a D, a: View<'a, T, D>, b: Weights<'a, T, D>) -> Self {
        Self {
            device,
            a,
            b,
            b2: None,
            bias2: None,
            // The constant alone would be copied whole, with the room for its absent views.
            epilogue: EpilogueTerms { c: None, bias: None, residual: None, ..EpilogueTerms::NONE },
            kernel: None,
            allow_tf32: false,
            widened: false,
        }
    }

    /// Checks the inputs against each other, and returns the output's shape.
    #[inline]
    pub(crate) fn check(&self, earlier: Earlier) -> Result<Shape> {
        let a = self.a.layout().shape();
        let transposed = |[n, k]: [usize; 2]| [k, n];
        let shape = match &self.b {
            Weights::Dense(b) => product_shape(a, b.layout().shape()),
            Weights::Prepacked(b) => product_shape(a, &transposed(b.shape())),
            Weights::Sparse24(b) => product_shape(a, &transposed(b.shape())),
        }?;
        let n = shape[shape.len() - 1];
        check_bias("gated_bias", self.bias2.as_ref(), n)?;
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
        self.epilogue.check(&shape, n, earlier)?;
        if let Some(name) = self.kernel.filter(|name| !self.device.gemm_kernels().contains(name)) {
            let names = self.device.gemm_kernels().join(", ");
            return Err(Error::invalid("kernel", name, format_args!("one of {names}")));
        }
        Ok(shape)
    }

    fn check_gating(&self, b2: &Weights<'a, T, D>, earlier: Earlier) -> Result<()> {
        if self.epilogue.has_c(earlier) {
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
        check_output(out.layout().shape(), shape)?;
        if shape.count() == 0 {
            return Ok(());
        }
        let EpilogueTerms { beta, c, residual, .. } = &self.epilogue;
        let c = c.as_ref().filter(|_| *beta != Some(0.0));
        let b2 = self.b2.as_ref().and_then(dense);
        let mut layouts = [Some(&self.a), dense(&self.b), c, residual.as_ref(), b2, None]
            .map(|view| view.map(View::layout));
        layouts[broadcast::OUT] = Some(out.layout());
        let a_shape = self.a.layout().shape();
        let k = a_shape[a_shape.len() - 1];
        if k == 0 {
            // An empty view may point anywhere.
            [layouts[broadcast::A], layouts[broadcast::B], layouts[broadcast::GATING]] = [None; 3];
        }
        let launches = Launches::new(shape, k, layouts);
        let memory = output_memory(out);
        (0..launches.count()).try_for_each(|launch| {
            let out =
                Output { memory: &mut *memory, at: launches.placement(launch, broadcast::OUT) };
            self.describe_one(&launches, launch, output(out), earlier, &mut visit)
        })
    }

    /// Out of line, or the compiler prepares every operand for a loop that mostly runs once.
    #[inline(never)]
    fn describe_one(
        &self,
        launches: &Launches,
        launch: usize,
        out: GemmOutput<'_, T, D>,
        earlier: Earlier,
        visit: &mut impl FnMut(Gemm<'_, T, D>) -> Result<()>,
    ) -> Result<()> {
        let [batches, m, n, k] = launches.extents();
        let operand = |view: &View<'a, T, D>, index| Operand {
            memory: view.memory(),
            at: launches.placement(launch, index),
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
                bias: self.bias2.as_ref().map(|bias| bias_operand(bias, n)),
            }),
            epilogue: self.epilogue.describe(
                n,
                earlier,
                |_| launches.placement(launch, broadcast::C),
                |_| launches.placement(launch, broadcast::RESIDUAL),
            ),
            out,
            allow_tf32: self.allow_tf32,
            kernel: self.kernel,
        })
    }
}

/// `[.., K, N]`.
pub(crate) fn weights_shape<T: Element, D: GemmOps>(weights: &Weights<'_, T, D>) -> Result<Shape> {
    dense(weights).map_or_else(|| Shape::new(&form(weights).1), |view| Ok(view.shape()))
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
