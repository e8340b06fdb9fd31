//! The CSR calls of a device, through its public API, with the types erased.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::sync::Arc;

use sparsefuse_core::ops::SpgemmOps;
use sparsefuse_core::{Algorithm, DType, Element, Result, with_element};
use sparsefuse_ops_sparse::{CsrView, SpgemmExt};

use super::calls::Calls;
use super::matrices::Sparse;
use crate::runner::Typed;
use crate::values::Values;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub algorithm: Algorithm,
    pub drop_tolerance: Option<f64>,
    pub scratch_budget: Option<usize>,
    /// The operands are views of the caller's arrays, which run on past the matrix.
    pub borrowed: bool,
}

pub trait Subject: Calls + Send + Sync {
    fn spgemm(&self, a: &Sparse, b: &Sparse, options: Options) -> Result<Sparse>;

    fn count(&self, a: &Sparse, b: &Sparse, options: Options) -> Result<u64>;

    /// `(a · a) · a`, with the square left on the device.
    fn cube(&self, a: &Sparse) -> Result<Sparse>;
}

pub type Subjects = [Arc<Typed<dyn Subject>>; 4];

pub fn subjects<D: SpgemmOps>(device: &D) -> Subjects {
    DType::ALL.map(|dtype| {
        let subject: Box<dyn Subject> =
            with_element!(dtype, T => Box::new(On::<T, D>(device.clone(), PhantomData)));
        Typed::new(dtype, subject, probe)
    })
}

fn probe(subject: &(dyn Subject + 'static), _: DType) -> Result<()> {
    subject.cube(&Sparse::ones([1, 1])).map(drop)
}

pub struct On<T, D>(pub D, PhantomData<T>);

type Spgemm<'a, T, D> = sparsefuse_ops_sparse::Spgemm<'a, T, D>;

impl<T: Element, D: SpgemmOps> On<T, D> {
    fn with_view(
        &self,
        matrix: &Sparse,
        borrowed: bool,
        visit: &mut dyn FnMut(CsrView<T, D>) -> Result<()>,
    ) -> Result<()> {
        if !borrowed {
            return visit(self.0.upload_csr(&matrix.typed()?)?.view());
        }
        let offsets = self.0.buffer_from(&[&matrix.offsets[..], &[u64::MAX]].concat())?;
        let columns = self.0.buffer_from(&[&matrix.columns[..], &[u32::MAX; 3]].concat())?;
        let values = Values::narrow(T::DTYPE, &[&matrix.values[..], &[f64::NAN; 5]].concat());
        let values = self.0.buffer_from(values.as_slice::<T>())?;
        visit(self.0.view_csr(matrix.shape, offsets.borrow(), columns.borrow(), values.borrow())?)
    }

    fn with_call(
        &self,
        [a, b]: [&Sparse; 2],
        options: Options,
        visit: &mut dyn FnMut(Spgemm<T, D>) -> Result<()>,
    ) -> Result<()> {
        self.with_view(a, options.borrowed, &mut |a| {
            self.with_view(b, options.borrowed, &mut |b| {
                let mut call = self.0.spgemm(a, b).algorithm(options.algorithm);
                if let Some(tolerance) = options.drop_tolerance {
                    call = call.drop_tolerance(tolerance);
                }
                if let Some(bytes) = options.scratch_budget {
                    call = call.scratch_budget(bytes);
                }
                visit(call)
            })
        })
    }
}

impl<T: Element, D: SpgemmOps> Subject for On<T, D> {
    fn spgemm(&self, a: &Sparse, b: &Sparse, options: Options) -> Result<Sparse> {
        let mut product = Sparse::default();
        self.with_call([a, b], options, &mut |call| {
            product = call.run()?.to_host()?.into();
            Ok(())
        })?;
        Ok(product)
    }

    fn count(&self, a: &Sparse, b: &Sparse, options: Options) -> Result<u64> {
        let mut count = 0;
        self.with_call([a, b], options, &mut |call| {
            count = call.count()?;
            Ok(())
        })?;
        Ok(count)
    }

    fn cube(&self, a: &Sparse) -> Result<Sparse> {
        let a = self.0.upload_csr(&a.typed::<T>()?)?;
        let square = self.0.spgemm(&a, &a).run()?;
        Ok(self.0.spgemm(&square, &a).run()?.to_host()?.into())
    }
}
