use sparsefuse_core::ops::{self, SpgemmOps};
use sparsefuse_core::{Algorithm, Element, Error, Result};

use crate::{Csr, CsrMatrix, CsrView};

const DEFAULT_SCRATCH_BUDGET: usize = 256_000_000;
const MIN_SCRATCH_BUDGET: usize = 1 << 20;

/// The CSR calls, on every device.
pub trait SpgemmExt: SpgemmOps {
    /// Copies a matrix to the device.
    fn upload_csr<T: Element>(&self, matrix: &CsrMatrix<T>) -> Result<Csr<T, Self>> {
        Csr::upload(self, matrix)
    }

    /// Borrows the caller's device arrays as a CSR operand. Each row's columns must strictly rise.
    ///
    /// This checks the offsets and columns on the host, so on a GPU it waits and reads them back.
    fn view_csr<'a, T: Element>(
        &self,
        shape: [usize; 2],
        offsets: &'a Self::Memory<u64>,
        columns: &'a Self::Memory<u32>,
        values: &'a Self::Memory<T>,
    ) -> Result<CsrView<'a, T, Self>> {
        CsrView::new(self, shape, offsets, columns, values)
    }

    /// Starts the product of two CSR matrices.
    fn spgemm<'a, T: Element>(
        &'a self,
        a: impl Into<CsrView<'a, T, Self>>,
        b: impl Into<CsrView<'a, T, Self>>,
    ) -> Spgemm<'a, T, Self> {
        Spgemm {
            device: self,
            a: a.into(),
            b: b.into(),
            algorithm: Algorithm::Auto,
            drop_tolerance: 0.0,
            scratch_budget: DEFAULT_SCRATCH_BUDGET,
        }
    }
}

impl<D: SpgemmOps> SpgemmExt for D {}

/// The product of two CSR matrices, ready for options or to run.
///
/// The result's columns are sorted and unique, and a value that cancels to zero stays. The same
/// call on the same device gives the same bits.
#[must_use = "a product does nothing until it is run"]
pub struct Spgemm<'a, T: Element, D: SpgemmOps> {
    device: &'a D,
    a: CsrView<'a, T, D>,
    b: CsrView<'a, T, D>,
    algorithm: Algorithm,
    drop_tolerance: f64,
    scratch_budget: usize,
}

impl<'a, T: Element, D: SpgemmOps> Spgemm<'a, T, D> {
    /// Forces one accumulator for every row.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = algorithm;
        self
    }

    /// Drops entries whose final, rounded value has a magnitude below `tolerance`. NaN stays.
    pub fn drop_tolerance(mut self, tolerance: f64) -> Self {
        self.drop_tolerance = tolerance;
        self
    }

    /// Limits the scratch that does not grow with the rows. The default is 256 MB, the least 1 MiB.
    pub fn scratch_budget(mut self, bytes: usize) -> Self {
        self.scratch_budget = bytes;
        self
    }

    /// Computes the product. Waits for the device.
    pub fn run(&self) -> Result<Csr<T, D>> {
        let buffers = self.device.launch_spgemm(self.check()?)?;
        Ok(Csr {
            device: self.device.clone(),
            shape: [self.a.shape()[0], self.b.shape()[1]],
            buffers,
        })
    }

    /// Counts the product's entries, before any is dropped, without storing it. Waits for the device.
    pub fn count(&self) -> Result<u64> {
        self.device.count_spgemm(ops::Spgemm { filter: ops::Filter::NONE, ..self.check()? })
    }

    fn check(&self) -> Result<ops::Spgemm<'a, T, D>> {
        let Self {
            a: CsrView(a), b: CsrView(b), algorithm, drop_tolerance, scratch_budget, ..
        } = *self;
        if a.shape[1] != b.shape[0] {
            let expected = format_args!("{} rows, since a has shape {:?}", a.shape[1], a.shape);
            return Err(Error::invalid("b", format_args!("shape {:?}", b.shape), expected));
        }
        if drop_tolerance.is_nan() || drop_tolerance < 0.0 {
            return Err(Error::invalid("drop_tolerance", drop_tolerance, "0 or more"));
        }
        if scratch_budget < MIN_SCRATCH_BUDGET {
            let expected = format_args!("at least {MIN_SCRATCH_BUDGET}");
            return Err(Error::invalid(
                "scratch_budget",
                format_args!("{scratch_budget} bytes"),
                expected,
            ));
        }
        let filter = ops::Filter { drop_tolerance, ..ops::Filter::NONE };
        Ok(ops::Spgemm { a, b, algorithm, filter, scratch_budget })
    }
}
