use sparsefuse_core::ops::{CsrOps, Output, output_memory};
use sparsefuse_core::{Element, Result, Shape, Tensor, ViewMut};
use sparsefuse_ops_gemm::epilogue::check_output;

use super::placement;
use crate::CsrView;

/// The diagonal of a CSR matrix, ready to be copied. Values keep their bits.
#[must_use = "the diagonal is not copied until this is run"]
pub struct Diagonal<'a, T: Element, D: CsrOps> {
    device: &'a D,
    matrix: CsrView<'a, T, D>,
}

impl<'a, T: Element, D: CsrOps> Diagonal<'a, T, D> {
    pub(super) fn new(device: &'a D, matrix: CsrView<'a, T, D>) -> Self {
        Self { device, matrix }
    }

    /// Queues the copy into a new vector.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::identity(2)?)?;
    /// assert_eq!(dev.diagonal::<f32>(&a).run()?.to_vec()?, [1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Tensor<T, D>> {
        let mut out = Tensor::allocate(self.device, [self.len()])?;
        self.run_into(&mut out)?;
        Ok(out)
    }

    /// Queues the copy into `out`. Neither allocates nor waits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (a, mut diagonal) = (dev.upload_csr(&CsrMatrix::identity(2)?)?, dev.zeros::<f32>([2])?);
    /// dev.diagonal(&a).run_into(&mut diagonal)?;
    /// assert_eq!(diagonal.to_vec()?, [1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        let (out, len) = (out.into(), self.len());
        check_output(out.layout().shape(), &Shape::new(&[len])?)?;
        if len == 0 {
            return Ok(());
        }
        let at = placement(out.layout(), [len, 1], true);
        // A transpose has the same diagonal.
        self.device.launch_diagonal(self.matrix.stored(), Output { memory: output_memory(out), at })
    }

    fn len(&self) -> usize {
        let [rows, columns] = self.matrix.shape();
        rows.min(columns)
    }
}
