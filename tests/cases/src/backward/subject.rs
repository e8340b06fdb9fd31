//! A forward and a backward pass on a device, through its public API, with the types erased.

use std::marker::PhantomData;
use std::sync::Arc;

use sparsefuse_core::{Activation, Backend, DType, Element, Result, Tensor, Weights, with_element};
use sparsefuse_ops_gemm::{Gradient, MatmulExt, Saved};
use sparsefuse_ops_sparse::Sparse24Ext;

use super::case::{Case, Finish, random};
use crate::array::{Array, Stored};
use crate::matmul::subject::Uploaded;
use crate::report::Report;
use crate::runner::Typed;

pub trait Subject: Send + Sync {
    /// The result, and then the gradients in the order of [`Case::variables`].
    fn pass(&self, case: &Case) -> Result<Vec<Stored>>;
}

pub fn subjects<D: Backend>(device: &D) -> [Arc<Typed<dyn Subject>>; 4] {
    DType::ALL.map(|dtype| {
        let subject: Box<dyn Subject> =
            with_element!(dtype, T => Box::new(On::<T, D>(device.clone(), PhantomData)));
        Typed::new(dtype, subject, |subject, _| subject.pass(&Case::new([1, 1, 1])).map(drop))
    })
}

struct On<T, D>(D, PhantomData<T>);

impl<T: Element, D: Backend> On<T, D> {
    fn upload(&self, array: &Array) -> Result<Uploaded<T, D>> {
        Uploaded::new(&self.0, &array.store(T::DTYPE))
    }

    fn upload_any(&self, array: &Option<Array>) -> Result<Option<Uploaded<T, D>>> {
        array.as_ref().map(|array| self.upload(array)).transpose()
    }

    fn finish(&self, case: &Case, gradient: Gradient<T, D>, variable: &Array) -> Result<Stored> {
        let gradient = gradient.scale(case.scale);
        match case.finish {
            Finish::Run => {
                let tensor = gradient.run()?;
                Ok(Stored::packed(&tensor.shape(), tensor.to_vec()?))
            }
            Finish::RunInto(storage) => {
                let mut out = self.upload(&variable.clone().filled(f64::NAN).stored(storage))?;
                gradient.run_into(out.view_mut()?).and_then(|()| out.download())
            }
            Finish::AddInto => {
                let mut out = self.upload(variable)?;
                gradient.add_into(out.view_mut()?).and_then(|()| out.download())
            }
        }
    }
}

impl<T: Element, D: Backend> Subject for On<T, D> {
    fn pass(&self, case: &Case) -> Result<Vec<Stored>> {
        let dev = &self.0;
        let (a, w, dy) = (self.upload(&case.a)?, self.upload(&case.w)?, self.upload(&case.dy)?);
        let (bias, bias2) = (self.upload_any(&case.bias)?, self.upload_any(&case.bias2)?);
        let (c, residual) = (self.upload_any(&case.c)?, self.upload_any(&case.residual)?);
        let w2 = self.upload_any(&case.w2)?;
        let dense = [&w].into_iter().chain(&w2).map(Uploaded::view).collect::<Result<Vec<_>>>()?;
        let packed = dense.iter().filter(|_| case.sparse).map(|w| dev.compress24(w));
        let packed = packed.collect::<Result<Vec<_>>>()?;
        let b = |index: usize| -> Weights<T, D> {
            packed.get(index).map_or(dense[index].t().into(), |packed| packed.t())
        };

        let a = a.view()?;
        let mut layer = dev.matmul(a, b(0)).alpha(case.alpha).activation(case.activation);
        if let Some(bias) = &bias {
            layer = layer.bias(bias.view()?);
        }
        if let Some(c) = &c {
            layer = layer.c(c.view()?);
        }
        if let Some(residual) = &residual {
            layer = layer.residual(residual.view()?);
        }
        if w2.is_some() {
            layer = layer.gated(b(1));
        }
        if let Some(bias) = &bias2 {
            layer = layer.gated_bias(bias.view()?);
        }
        let mut saved = Saved::new();
        let mut y =
            self.upload(&random(&case.dy.shape).filled(f64::NAN).stored(case.dy.storage))?;
        layer.run_saving_into(&mut saved, y.view_mut()?)?;

        let back = saved.backward(dy.view()?)?;
        let gradients = [
            Some(if w2.is_some() { back.grad_a_gated(b(0), b(1)) } else { back.grad_a(b(0)) }),
            Some(back.grad_b(a).t()),
            bias.as_ref().map(|_| back.grad_bias()),
            w2.as_ref().map(|_| back.grad_gated(a).t()),
            bias2.as_ref().map(|_| back.grad_gated_bias()),
        ];
        let mut results = vec![y.download()?];
        for (gradient, (_, variable)) in gradients.into_iter().flatten().zip(case.variables()) {
            results.push(self.finish(case, gradient, variable)?);
        }
        Ok(results)
    }
}

/// One `Saved` serves products of other shapes and forms in turn, and several `dy` for each.
pub fn reuse<D: Backend>(dev: &D, report: &mut Report) -> Result<()> {
    let mut saved = Saved::new();
    let (one, bias) = (dev.upload(&[1.0f32], [1, 1])?, dev.zeros([1])?);
    for (rows, activation, gated) in [
        (2, Activation::Relu, true),
        (5, Activation::Relu, false),
        (5, Activation::None, false),
        (3, Activation::Relu, true),
    ] {
        let column = |value: f32| dev.upload(&vec![value; rows], [rows, 1]);
        let x = column(2.0)?;
        let layer = dev.matmul(&x, &one).bias(&bias).activation(activation);
        if gated { layer.gated(&one) } else { layer }.run_saving(&mut saved)?;
        for dy in [1.0, -3.0] {
            let sum = saved.backward(&column(dy)?)?.grad_bias().run()?.to_vec()?;
            let wanted = rows as f32 * dy * if gated { 2.0 } else { 1.0 };
            report.expect(sum == [wanted], format_args!("{sum:?} is [{wanted}]"));
        }
    }
    Ok(())
}

pub fn errors<D: Backend>(dev: &D, report: &mut Report) -> Result<()> {
    let zeros = |shape: [usize; 2]| -> Result<Tensor<f32, D>> { dev.zeros(shape) };
    let (x, w, dy) = (zeros([2, 3])?, zeros([4, 3])?, zeros([2, 4])?);
    let (mut saved, mut wrong) = (Saved::new(), zeros([3, 3])?);
    report.expect_invalid(saved.backward(&dy), "saved", "no product");

    let layer = dev.matmul(&x, w.t()).activation(Activation::Tanh);
    layer.run_saving(&mut saved)?;
    report.expect_invalid(saved.backward(&x), "dy", "[2, 4]");
    let back = saved.backward(&dy)?;
    report.expect_invalid(back.grad_a(&w).run(), "b", "[3, 4]");
    report.expect_invalid(back.grad_a(dev.prepack(&w)?.t()).run(), "b", "prepacked");
    report.expect_invalid(back.grad_b(&w).run(), "a", "[2, 3]");
    report.expect_invalid(back.grad_b(&x).t().run_into(&mut wrong), "out", "[4, 3]");
    report.expect_invalid(back.grad_bias().run(), "saved", "no bias");
    report.expect_invalid(back.grad_gated(&x).run(), "saved", "no gate");
    report.expect_invalid(back.grad_a_gated(w.t(), w.t()).run(), "saved", "no gate");

    dev.matmul(&x, w.t()).gated(w.t()).run_saving(&mut saved)?;
    let back = saved.backward(&dy)?;
    report.expect_invalid(back.grad_a(w.t()).run(), "b", "grad_a_gated");
    report.expect_invalid(back.grad_gated_bias().run(), "saved", "no gated_bias");

    // A forward call that fails leaves nothing stale behind.
    report.expect_invalid(layer.run_saving_into(&mut saved, &mut wrong), "out", "[2, 4]");
    report.expect_invalid(saved.backward(&dy), "saved", "no product");
    Ok(())
}
