//! The CSR calls that iterative solvers are made of: products with dense operands, the diagonal, row
//! scaling and sums.

mod diagonal;
mod scale_rows;
mod spmm;
mod sum;

use std::borrow::BorrowMut;

use sparsefuse_core::ops::{CsrOps, Placement, SpgemmOps};
use sparsefuse_core::{Element, Error, Layout, Result, View};
use sparsefuse_ops_gemm::epilogue::check_shape;

pub use self::diagonal::Diagonal;
pub use self::scale_rows::ScaleRows;
pub use self::spmm::Spmm;
pub use self::sum::CsrSum;
use crate::pattern::PatternView;
use crate::{Csr, CsrView};

/// CSR times dense and the entry-wise CSR calls, on every device.
///
/// Any matrix may be a transposed view. Each call then copies its values into the transposed order
/// first, so make a matrix of its own with [`transpose_csr`](crate::SpgemmExt::transpose_csr) where
/// that matters.
pub trait CsrExt: CsrOps + SpgemmOps {
    /// Starts the product of `a`, `[M, K]`, and a dense vector `[K]` or matrix `[K, N]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 2], &[0, 0, 1], &[0, 1, 1], &[2.0, -1.0, 3.0])?;
    /// let a = dev.upload_csr(&a)?;
    /// let (x, b) = (dev.upload(&[1.0, 1.0], [2])?, dev.upload(&[5.0, 3.0], [2])?);
    /// let b_minus_ax = dev.spmm(&a, &x).alpha(-1.0).c(&b).run()?;
    /// assert_eq!(b_minus_ax.to_vec()?, [4.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn spmm<'a, T: Element>(
        &'a self,
        a: impl Into<CsrView<'a, T, Self>>,
        x: impl Into<View<'a, T, Self>>,
    ) -> Spmm<'a, T, Self> {
        Spmm::new(self, a.into(), x.into())
    }

    /// Starts a copy of the diagonal: a vector as long as the matrix's shorter side, with zeros
    /// where there is no entry.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 3], &[0, 1], &[0, 2], &[2.0, 7.0])?;
    /// assert_eq!(dev.diagonal(&dev.upload_csr(&a)?).run()?.to_vec()?, [2.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn diagonal<'a, T: Element>(
        &'a self,
        matrix: impl Into<CsrView<'a, T, Self>>,
    ) -> Diagonal<'a, T, Self> {
        Diagonal::new(self, matrix.into())
    }

    /// Starts the product of each row of `matrix`, `[M, K]`, with its value in `factors`, `[M]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 2], &[0, 0, 1], &[0, 1, 1], &[1.0, 2.0, 3.0])?;
    /// let (a, factors) = (dev.upload_csr(&a)?, dev.upload(&[10.0, -1.0], [2])?);
    /// assert_eq!(dev.scale_rows(&a, &factors).run()?.to_host()?.values(), [10.0, 20.0, -3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn scale_rows<'a, T: Element>(
        &'a self,
        matrix: impl Into<CsrView<'a, T, Self>>,
        factors: impl Into<View<'a, T, Self>>,
    ) -> ScaleRows<'a, T, Self> {
        ScaleRows::new(self, matrix.into(), factors.into())
    }

    /// Starts the sum `alpha·a + beta·b` of two matrices of one shape.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::from_triplets([2, 2], &[0], &[1], &[4.0])?)?;
    /// let symmetric = dev.add_csr(&a, a.t()).alpha(0.5).beta(0.5).run()?.to_host()?;
    /// assert_eq!((symmetric.columns(), symmetric.values()), (&[1, 0][..], &[2.0, 2.0][..]));
    /// # Ok::<(), Error>(())
    /// ```
    fn add_csr<'a, T: Element>(
        &'a self,
        a: impl Into<CsrView<'a, T, Self>>,
        b: impl Into<CsrView<'a, T, Self>>,
    ) -> CsrSum<'a, T, Self> {
        CsrSum::new(self, [a.into(), b.into()])
    }

    /// Overwrites the values of `out`, an earlier [`transpose_csr`](crate::SpgemmExt::transpose_csr)
    /// of `matrix`, with its present ones. After the first time this neither allocates nor waits,
    /// unless the matrix is borrowed.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let mut a = dev.upload_csr(&CsrMatrix::from_triplets([2, 2], &[0, 1], &[1, 0], &[1.0, 2.0])?)?;
    /// let mut transpose = dev.transpose_csr(&a)?;
    /// a.set_values(&[3.0, 4.0])?;
    /// dev.transpose_csr_into(&a, &mut transpose)?;
    /// assert_eq!(transpose.to_host()?.values(), [4.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn transpose_csr_into<'a, T: Element>(
        &self,
        matrix: impl Into<CsrView<'a, T, Self>>,
        out: &mut Csr<T, Self>,
    ) -> Result<()> {
        let (view, mut made) = (matrix.into().t(), None);
        check_shape("out", &out.shape(), &view.shape())?;
        if !view.pattern.transposed {
            check_same_pattern(out, view.pattern)?;
            return self.copy::<T>(view.values, 0..view.nnz(), out.values.borrow_mut(), 0);
        }
        let (pattern, sources) = view.pattern.transpose(self, &mut made)?;
        check_same_pattern(out, pattern.view())?;
        view.gather_into(sources, out)
    }
}

impl<D: CsrOps + SpgemmOps> CsrExt for D {}

/// Where `layout` lies once it is broadcast to `[rows, columns]`, as a column if `is_vector`.
fn placement(layout: &Layout, [rows, columns]: [usize; 2], is_vector: bool) -> Placement {
    // An empty view may point anywhere.
    if rows == 0 || columns == 0 {
        return Placement::new(0, [1; 3], [0; 3]);
    }
    let axes = layout.shape().iter().zip(layout.strides()).rev();
    let mut strides = axes.map(|(&extent, &stride)| if extent > 1 { stride } else { 0 });
    let column = if is_vector { 0 } else { strides.next().unwrap_or(0) };
    Placement::new(layout.offset(), [1, rows, columns], [0, strides.next().unwrap_or(0), column])
}

/// `expected` is upright and of the same shape.
fn check_same_pattern<T: Element, D: CsrOps>(
    out: &Csr<T, D>,
    expected: PatternView<'_, D>,
) -> Result<()> {
    if out.nnz() == expected.stored.nnz && out.pattern.covers(&out.device, expected)? {
        return Ok(());
    }
    Err(Error::invalid("out", "entries in other places", "the pattern of the result"))
}
