//! The CSR calls.
//!
//! `builder` collects and checks a call, and `product` turns its operands into the two plain
//! factors that a backend multiplies: at once, in `blocks` of rows, or again and again by a `plan`.

mod blocks;
mod builder;
mod plan;
mod product;

use sparsefuse_core::ops::SpgemmOps;
use sparsefuse_core::{Element, Result};

pub use self::blocks::{RowBlock, RowBlocks};
pub use self::builder::Spgemm;
pub use self::plan::SpgemmPlan;
use crate::{Csr, CsrMatrix, CsrView};

/// The CSR calls, on every device.
pub trait SpgemmExt: SpgemmOps {
    /// Copies a matrix to the device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(dev.upload_csr(&matrix)?.to_host()?, matrix);
    /// # Ok::<(), Error>(())
    /// ```
    fn upload_csr<T: Element>(&self, matrix: &CsrMatrix<T>) -> Result<Csr<T, Self>> {
        Csr::upload(self, matrix)
    }

    /// Borrows the caller's device arrays as a CSR operand. Each row's columns must strictly rise.
    ///
    /// This checks the offsets and columns, so on a GPU it waits. wgpu also reads them back.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let view = dev.view_csr([2, 3], &[0, 1, 2], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(dev.spgemm(view, view.t()).run()?.to_host()?.values(), [25.0, 49.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn view_csr<'a, T: Element>(
        &self,
        shape: [usize; 2],
        offsets: &'a Self::Memory<u64>,
        columns: &'a Self::Memory<u32>,
        values: &'a Self::Memory<T>,
    ) -> Result<CsrView<'a, T, Self>> {
        CsrView::new(self, shape, offsets, columns, values)
    }

    /// Borrows the caller's CSC arrays: `offsets` says where each column starts, and each column's
    /// `rows` must strictly rise.
    ///
    /// They are the CSR arrays of the transpose, and errors name them so. The check is that of
    /// [`view_csr`](Self::view_csr).
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = dev.view_csc([3, 2], &[0, 2, 3], &[0, 2, 1], &[1.0, 2.0, 3.0])?;
    /// assert_eq!(dev.spgemm(a.t(), a).run()?.to_host()?.values(), [5.0, 9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn view_csc<'a, T: Element>(
        &self,
        [height, width]: [usize; 2],
        offsets: &'a Self::Memory<u64>,
        rows: &'a Self::Memory<u32>,
        values: &'a Self::Memory<T>,
    ) -> Result<CsrView<'a, T, Self>> {
        Ok(CsrView::new(self, [width, height], offsets, rows, values)?.t())
    }

    /// The transpose as a matrix of its own, made on the device. Values keep their bits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[1.0, 2.0])?;
    /// let transpose = dev.transpose_csr(&dev.upload_csr(&a)?)?;
    /// assert_eq!(transpose.to_host()?, a.transpose()?);
    /// # Ok::<(), Error>(())
    /// ```
    fn transpose_csr<'a, T: Element>(
        &self,
        matrix: impl Into<CsrView<'a, T, Self>>,
    ) -> Result<Csr<T, Self>> {
        matrix.into().t().to_csr(self)
    }

    /// Starts the product of two CSR matrices. Either may be transposed with [`Csr::t`].
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(dev.spgemm(&matrix, matrix.t()).run()?.to_host()?.values(), [25.0, 49.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn spgemm<'a, T: Element>(
        &'a self,
        a: impl Into<CsrView<'a, T, Self>>,
        b: impl Into<CsrView<'a, T, Self>>,
    ) -> Spgemm<'a, T, Self> {
        Spgemm::new(self, [a.into(), b.into()])
    }

    /// Starts the product `r · (a · p)`, as multigrid coarsens an operator.
    ///
    /// `a · p` is stored whole and rounded to `T`. Filters, the memory budget and progress concern
    /// the outer product only.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 2], &[0, 0, 1], &[0, 1, 1], &[2.0, -1.0, 2.0])?;
    /// let p = CsrMatrix::from_triplets([2, 1], &[0, 1], &[0, 0], &[1.0, 1.0])?;
    /// let (a, p) = (dev.upload_csr(&a)?, dev.upload_csr(&p)?);
    /// assert_eq!(dev.triple_product(p.t(), &a, &p).run()?.to_host()?.values(), [3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn triple_product<'a, T: Element>(
        &'a self,
        r: impl Into<CsrView<'a, T, Self>>,
        a: impl Into<CsrView<'a, T, Self>>,
        p: impl Into<CsrView<'a, T, Self>>,
    ) -> Spgemm<'a, T, Self, 3> {
        Spgemm::new(self, [r.into(), a.into(), p.into()])
    }
}

impl<D: SpgemmOps> SpgemmExt for D {}

/// What errors call the operands of a product of `count`.
fn operand_names(count: usize) -> &'static [&'static str] {
    if count == 2 { &["a", "b"] } else { &["r", "a", "p"] }
}
