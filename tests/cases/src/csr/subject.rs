//! The calls of a device, through its public API, with the types erased.

use std::marker::PhantomData;
use std::sync::Arc;

use sparsefuse_core::{Backend, DType, Element, Layout, Result, with_element};
use sparsefuse_ops_sparse::{Csr, CsrExt, CsrView, SpgemmExt};

use super::errors;
use crate::array::{Array, Stored};
use crate::matmul::subject::{Call, Finish, HostWeights, On, download};
use crate::report::Report;
use crate::runner::Typed;
use crate::spgemm::matrices::Sparse;

/// How a matrix reaches a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Given {
    Owned,
    /// As a view of the caller's arrays, for which no plan is kept.
    Borrowed,
    /// As the transposed view of its transpose.
    Transposed,
}

pub trait Subject: Send + Sync {
    /// `call` with `a` in place of its own A. With `as_vector`, operands lose their last axis.
    fn spmm(&self, a: &Sparse, given: Given, call: &Call, as_vector: bool) -> Result<Stored>;

    fn diagonal(&self, matrix: &Sparse, given: Given, out: Option<&Stored>) -> Result<Stored>;

    /// Overwrites `out` if there is one.
    fn scale_rows(
        &self,
        matrix: (&Sparse, Given),
        factors: &Stored,
        divide: bool,
        out: Option<&Sparse>,
    ) -> Result<Sparse>;

    /// Overwrites `out` if there is one.
    fn sum(&self, terms: [(f64, &Sparse, Given); 2], out: Option<&Sparse>) -> Result<Sparse>;

    fn transpose_into(&self, matrix: &Sparse, given: Given, out: &Sparse) -> Result<Sparse>;

    fn errors(&self, report: &mut Report) -> Result<()>;
}

pub type Subjects = [Arc<Typed<dyn Subject>>; 4];

pub fn subjects<D: Backend>(device: &D) -> Subjects {
    DType::ALL.map(|dtype| {
        let subject: Box<dyn Subject> =
            with_element!(dtype, T => Box::new(On::<T, D>(device.clone(), PhantomData)));
        Typed::new(dtype, subject, |subject, dtype| {
            let factors = Array::new(&[1], &[1.0]).store(dtype);
            subject
                .scale_rows((&Sparse::ones([1, 1]), Given::Owned), &factors, false, None)
                .map(drop)
        })
    })
}

/// A matrix on the device, stored as its way to a call needs.
struct Operand<T: Element, D: Backend>(Csr<T, D>, Given);

impl<T: Element, D: Backend> Operand<T, D> {
    fn new(device: &D, matrix: &Sparse, given: Given) -> Result<Self> {
        let matrix = matrix.typed::<T>()?;
        let stored = if given == Given::Transposed { matrix.transpose()? } else { matrix };
        Ok(Self(device.upload_csr(&stored)?, given))
    }

    fn view(&self) -> Result<CsrView<'_, T, D>> {
        let Self(stored, given) = self;
        match given {
            Given::Owned => Ok(stored.view()),
            Given::Transposed => Ok(stored.t()),
            Given::Borrowed => stored.device().view_csr(
                stored.shape(),
                stored.offsets(),
                stored.columns(),
                stored.values(),
            ),
        }
    }
}

/// A column as a vector, and a row of one element as a scalar.
fn without_last_axis(layout: Layout) -> Result<Layout> {
    let rank = layout.shape().len().saturating_sub(1);
    Ok(Layout::strided(&layout.shape()[..rank], &layout.strides()[..rank])?.at(layout.offset()))
}

impl<T: Element, D: Backend> Subject for On<T, D> {
    fn spmm(&self, a: &Sparse, given: Given, call: &Call, as_vector: bool) -> Result<Stored> {
        let HostWeights::Dense(x) = &call.weights else { unreachable!("x is dense") };
        let (device, a, x) =
            (&self.0, Operand::<T, D>::new(&self.0, a, given)?, self.upload::<T>(x)?);
        let shaped = |layout| if as_vector { without_last_axis(layout) } else { Ok(layout) };
        let c = self.upload_any::<T>(call.c.as_ref())?;
        let bias = self.upload_any::<T>(call.bias.as_ref())?;
        let residual = self.upload_any::<T>(call.residual.as_ref())?;
        let mut spmm = device.spmm(a.view()?, device.view(x.0.memory(), shaped(x.1.t())?)?);
        spmm = spmm.alpha(call.alpha).activation(call.activation);
        if let Some(beta) = call.beta {
            spmm = spmm.beta(beta);
        }
        if let Some(c) = &c {
            spmm = spmm.c(device.view(c.0.memory(), shaped(c.1)?)?);
        }
        if let Some(bias) = &bias {
            spmm = spmm.bias(bias.view()?);
        }
        if let Some(residual) = &residual {
            spmm = spmm.residual(device.view(residual.0.memory(), shaped(residual.1)?)?);
        }
        let Some(mut out) = self.upload_any::<T>(call.out.as_ref())? else {
            let out = spmm.run()?;
            let shape = [&out.shape()[..], &[1][..usize::from(as_vector)]].concat();
            return Ok(Stored::packed(&shape, out.to_vec()?));
        };
        let view = device.view_mut(out.0.memory_mut(), shaped(out.1)?)?;
        match call.finish {
            Finish::Run | Finish::RunInto => spmm.run_into(view)?,
            Finish::AddInto => spmm.add_into(view)?,
            Finish::Update => spmm.update(view)?,
        }
        out.download()
    }

    fn diagonal(&self, matrix: &Sparse, given: Given, out: Option<&Stored>) -> Result<Stored> {
        let matrix = Operand::<T, D>::new(&self.0, matrix, given)?;
        let diagonal = self.0.diagonal(matrix.view()?);
        let Some(mut out) = self.upload_any::<T>(out)? else { return download(&diagonal.run()?) };
        diagonal.run_into(self.0.view_mut(out.0.memory_mut(), out.1)?)?;
        out.download()
    }

    fn scale_rows(
        &self,
        (matrix, given): (&Sparse, Given),
        factors: &Stored,
        divide: bool,
        out: Option<&Sparse>,
    ) -> Result<Sparse> {
        let (matrix, factors) =
            (Operand::<T, D>::new(&self.0, matrix, given)?, self.upload(factors)?);
        let scaled = self.0.scale_rows(matrix.view()?, factors.view()?);
        let scaled = if divide { scaled.divide() } else { scaled };
        let Some(out) = out else { return Ok(scaled.run()?.to_host()?.into()) };
        let mut out = self.0.upload_csr(&out.typed()?)?;
        scaled.run_into(&mut out)?;
        Ok(out.to_host()?.into())
    }

    fn sum(&self, terms: [(f64, &Sparse, Given); 2], out: Option<&Sparse>) -> Result<Sparse> {
        let [a, b] = terms.map(|(_, matrix, given)| Operand::<T, D>::new(&self.0, matrix, given));
        let (a, b) = (a?, b?);
        let sum = self.0.add_csr(a.view()?, b.view()?).alpha(terms[0].0).beta(terms[1].0);
        let Some(out) = out else { return Ok(sum.run()?.to_host()?.into()) };
        let mut out = self.0.upload_csr(&out.typed()?)?;
        sum.run_into(&mut out)?;
        Ok(out.to_host()?.into())
    }

    fn transpose_into(&self, matrix: &Sparse, given: Given, out: &Sparse) -> Result<Sparse> {
        let mut out = self.0.upload_csr(&out.typed::<T>()?)?;
        self.0.transpose_csr_into(Operand::new(&self.0, matrix, given)?.view()?, &mut out)?;
        Ok(out.to_host()?.into())
    }

    fn errors(&self, report: &mut Report) -> Result<()> {
        errors::check::<T, D>(&self.0, report)
    }
}
