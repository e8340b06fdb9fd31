use std::borrow::BorrowMut;

use sparsefuse_core::ops::{self, CsrOps, Operand, SpgemmOps};
use sparsefuse_core::{Element, Error, Result, View};
use sparsefuse_ops_gemm::epilogue::check_shape;

use super::{check_same_pattern, placement};
use crate::{Csr, CsrView};

/// A CSR matrix with each row scaled, ready to run. The result has the same pattern.
#[must_use = "no row is scaled until this is run"]
pub struct ScaleRows<'a, T: Element, D: CsrOps> {
    device: &'a D,
    matrix: CsrView<'a, T, D>,
    factors: View<'a, T, D>,
    divide: bool,
}

impl<'a, T: Element, D: CsrOps + SpgemmOps> ScaleRows<'a, T, D> {
    pub(super) fn new(device: &'a D, matrix: CsrView<'a, T, D>, factors: View<'a, T, D>) -> Self {
        Self { device, matrix, factors, divide: false }
    }

    /// Divides each row by its factor instead.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 2], &[0, 0, 1], &[0, 1, 1], &[4.0, -1.0, 2.0])?;
    /// let a = dev.upload_csr(&a)?;
    /// let jacobi = dev.scale_rows(&a, &dev.diagonal(&a).run()?).divide().run()?;
    /// assert_eq!(jacobi.to_host()?.values(), [1.0, -0.25, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn divide(mut self) -> Self {
        self.divide = true;
        self
    }

    /// Queues the result as a new matrix, which shares the operand's pattern.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let scaled = dev.scale_rows(&a, &dev.upload(&[3.0, 4.0], [2])?).run()?;
    /// assert_eq!(scaled.to_host()?.values(), [3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Csr<T, D>> {
        self.check()?;
        let mut transpose = None;
        let matrix = self.matrix.upright(self.device, &mut transpose)?;
        let mut out = Csr::allocate(self.device, matrix.pattern.keep(self.device)?)?;
        self.fill(matrix, &mut out)?;
        Ok(out)
    }

    /// Overwrites the values of `out`, which has the operand's pattern. With an earlier result, this
    /// neither allocates nor waits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// let mut scaled = dev.scale_rows(&a, &dev.upload(&[1.0, 2.0], [2])?).run()?;
    /// dev.scale_rows(&a, &dev.upload(&[3.0, 4.0], [2])?).run_into(&mut scaled)?;
    /// assert_eq!(scaled.to_host()?.values(), [3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into(&self, out: &mut Csr<T, D>) -> Result<()> {
        self.check()?;
        check_shape("out", &out.shape(), &self.matrix.shape())?;
        let mut transpose = None;
        let matrix = self.matrix.upright(self.device, &mut transpose)?;
        check_same_pattern(out, matrix.pattern)?;
        self.fill(matrix, out)
    }

    fn check(&self) -> Result<()> {
        let (found, [rows, _]) = (self.factors.shape(), self.matrix.shape());
        if found == [rows] {
            return Ok(());
        }
        let expected = format_args!("[{rows}], one for each row");
        Err(Error::invalid("factors", format_args!("shape {found:?}"), expected))
    }

    fn fill(&self, matrix: CsrView<'_, T, D>, out: &mut Csr<T, D>) -> Result<()> {
        if matrix.nnz() == 0 {
            return Ok(());
        }
        let at = placement(self.factors.layout(), [matrix.shape()[0], 1], true);
        let factors = Operand { memory: self.factors.memory(), at };
        let call = ops::ScaleRows { matrix: matrix.stored(), factors, divide: self.divide };
        self.device.launch_scale_rows(call, out.values.borrow_mut())
    }
}
