//! Other crates' compressed matrices as operands, and products as theirs.

use std::any::type_name;
use std::borrow::Cow;

use bytemuck::Pod;
use rayon::prelude::*;
use sparsefuse_backend_cpu::Cpu;
use sparsefuse_core::ops::SpgemmOps;
use sparsefuse_core::{Element, Error, Result};
use sparsefuse_ops_sparse::{Csr, CsrMatrix, CsrView, SpgemmExt};

use crate::{HOST, LEAST_SHARED, try_with_capacity};

/// An integer type in which a matrix keeps its offsets or indices.
pub trait SparseIndex: Pod + Send + Sync + TryFrom<u64> + TryInto<u64> {}

impl<I: Pod + Send + Sync + TryFrom<u64> + TryInto<u64>> SparseIndex for I {}

/// Which axis the offsets of a compressed matrix count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Rows,
    Columns,
}

/// A compressed matrix that can be an operand.
pub trait AsSparse<T: Element> {
    /// Borrows the values, 64-bit offsets and 32-bit indices. Those of other widths are converted.
    ///
    /// ```
    /// # #[cfg(feature = "sprs")] {
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let theirs = sprs::CsMat::new((2, 2), vec![0, 2, 3], vec![0, 1, 1], vec![1.0, 2.0, 3.0]);
    /// let arrays = theirs.as_sparse()?;
    /// let a = arrays.view()?;
    /// let square: sprs::CsMat<f64> = Cpu::new().spgemm(a, a).run()?.export()?;
    /// assert_eq!(square.data(), [1.0, 8.0, 9.0]);
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    fn as_sparse(&self) -> Result<Sparse<'_, T>>;
}

/// A matrix on the host, by rows or by columns, whose arrays are borrowed or converted.
#[derive(Clone, Debug)]
pub struct Sparse<'a, T: Element> {
    order: Order,
    arrays: Arrays<'a, T>,
}

/// The CSR arrays of a matrix, which are also the CSC arrays of its transpose.
#[derive(Clone, Debug)]
pub struct Arrays<'a, T: Element> {
    pub(crate) shape: [usize; 2],
    offsets: Cow<'a, [u64]>,
    indices: Cow<'a, [u32]>,
    pub(crate) values: Cow<'a, [T]>,
}

impl<'a, T: Element> Sparse<'a, T> {
    /// `shape` has the extent that the offsets count first.
    pub(crate) fn new<P: SparseIndex, I: SparseIndex>(
        order: Order,
        shape: [usize; 2],
        offsets: impl Into<Cow<'a, [P]>>,
        indices: impl Into<Cow<'a, [I]>>,
        values: impl Into<Cow<'a, [T]>>,
    ) -> Result<Self> {
        let (offsets, indices) =
            (recast(offsets.into(), u64::MAX)?, recast(indices.into(), u32::MAX)?);
        Ok(Self { order, arrays: Arrays { shape, offsets, indices, values: values.into() } })
    }

    /// Checks the arrays and lends them as an operand on the CPU. Unsorted indices are an error.
    ///
    /// A matrix by columns is a transposed view. Two of them multiply fastest as
    /// `spgemm(b.t(), a.t())`, followed by [`export_t`](Export::export_t).
    ///
    /// ```
    /// # #[cfg(feature = "sprs")] {
    /// # use sparsefuse_interop::prelude::*;
    /// let theirs = sprs::CsMat::new_csc((3, 1), vec![0, 1], vec![2], vec![5.0]);
    /// assert_eq!(theirs.as_sparse()?.view()?.shape(), [3, 1]);
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    pub fn view(&self) -> Result<CsrView<'_, T, Cpu>> {
        let Arrays { shape, offsets, indices, values } = &self.arrays;
        let stored = HOST.view_csr(*shape, &**offsets, &**indices, &**values)?;
        Ok(if self.order == Order::Rows { stored } else { stored.t() })
    }

    /// The matrix by rows, sorted and with repeats summed, for `upload_csr` on any device.
    ///
    /// ```
    /// # #[cfg(feature = "sprs")] {
    /// # use sparsefuse_interop::prelude::*;
    /// let theirs = sprs::CsMat::new_csc((3, 1), vec![0, 1], vec![2], vec![5.0]);
    /// assert_eq!(theirs.as_sparse()?.into_matrix()?.offsets(), [0, 0, 0, 1]);
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    pub fn into_matrix(self) -> Result<CsrMatrix<T>> {
        let Arrays { shape, offsets, indices, values } = self.arrays;
        let stored = CsrMatrix::new(shape, owned(offsets)?, owned(indices)?, owned(values)?)?;
        if self.order == Order::Rows { Ok(stored) } else { stored.transpose() }
    }
}

impl<T: Element> Arrays<'_, T> {
    /// The offsets, indices and values. Fails if their types are too narrow.
    pub(crate) fn into_vecs<P: SparseIndex, I: SparseIndex>(
        self,
    ) -> Result<(Vec<P>, Vec<I>, Vec<T>)> {
        check_index::<P>(self.values.len().max(self.shape[0] + 1))?;
        check_index::<I>(self.shape[1])?;
        let offsets = owned(recast(self.offsets, P::zeroed())?)?;
        Ok((offsets, owned(recast(self.indices, I::zeroed())?)?, owned(self.values)?))
    }
}

pub(crate) fn check_index<I: SparseIndex>(largest: usize) -> Result<()> {
    I::try_from(largest as u64).map(drop).map_err(|_| {
        Error::invalid("index type", type_name::<I>(), format_args!("one that holds {largest}"))
    })
}

/// The same integers in another type. One that does not fit becomes `misfit`, or keeps its bits if
/// the types are of one size. Either way it is out of range.
fn recast<From: SparseIndex, To: SparseIndex>(
    from: Cow<'_, [From]>,
    misfit: To,
) -> Result<Cow<'_, [To]>> {
    if std::alloc::Layout::new::<From>() == std::alloc::Layout::new::<To>() {
        return Ok(match from {
            Cow::Borrowed(from) => Cow::Borrowed(bytemuck::cast_slice(from)),
            Cow::Owned(from) => Cow::Owned(bytemuck::cast_vec(from)),
        });
    }
    let convert = |index: From| index.try_into().ok().and_then(|wide| To::try_from(wide).ok());
    map(&from, |index| convert(index).unwrap_or(misfit)).map(Cow::Owned)
}

fn owned<T: Copy + Send + Sync>(values: Cow<'_, [T]>) -> Result<Vec<T>> {
    match values {
        Cow::Borrowed(values) => map(values, |value| value),
        Cow::Owned(values) => Ok(values),
    }
}

/// Fresh memory costs more to fault in than to fill, so all threads do that.
fn map<From: Copy + Sync, To: Send>(
    from: &[From],
    convert: impl Fn(From) -> To + Sync,
) -> Result<Vec<To>> {
    let mut to = try_with_capacity(from.len())?;
    from.par_iter()
        .with_min_len(LEAST_SHARED)
        .map(|&value| convert(value))
        .collect_into_vec(&mut to);
    Ok(to)
}

/// A compressed matrix of another crate that [`Export`] can make.
pub trait SparseTarget<T: Element>: Sized {
    /// `None` if it can have either.
    #[doc(hidden)]
    const ORDER: Option<Order>;

    #[doc(hidden)]
    fn build(arrays: Arrays<'_, T>, order: Order) -> Result<Self>;
}

/// A matrix of sparsefuse, on any device or on the host, as another crate's.
pub trait Export<T: Element> {
    /// Waits for the device and copies the matrix. A target by columns costs a transpose.
    ///
    /// ```
    /// # #[cfg(feature = "nalgebra-sparse")] {
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let ours = CsrMatrix::from_triplets([2, 3], &[1], &[2], &[5.0])?;
    /// let theirs: nalgebra_sparse::CsrMatrix<f64> = ours.export()?;
    /// assert_eq!(theirs.triplet_iter().next(), Some((1, 2, &5.0)));
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    fn export<M: SparseTarget<T>>(&self) -> Result<M> {
        let order = M::ORDER.unwrap_or(Order::Rows);
        self.with_arrays(order == Order::Columns, |arrays| M::build(arrays, order))
    }

    /// As [`export`](Self::export), for the transpose. Here it is a target by rows that costs one.
    ///
    /// ```
    /// # #[cfg(feature = "nalgebra-sparse")] {
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let ours = CsrMatrix::from_triplets([2, 3], &[1], &[2], &[5.0])?;
    /// let theirs: nalgebra_sparse::CscMatrix<f64> = ours.export_t()?;
    /// assert_eq!(theirs.triplet_iter().next(), Some((2, 1, &5.0)));
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    fn export_t<M: SparseTarget<T>>(&self) -> Result<M> {
        let order = M::ORDER.unwrap_or(Order::Columns);
        self.with_arrays(order == Order::Rows, |arrays| M::build(arrays, order))
    }

    #[doc(hidden)]
    fn with_arrays<M>(
        &self,
        transposed: bool,
        build: impl FnOnce(Arrays<'_, T>) -> Result<M>,
    ) -> Result<M>;
}

impl<T: Element> Export<T> for CsrMatrix<T> {
    fn with_arrays<M>(
        &self,
        transposed: bool,
        build: impl FnOnce(Arrays<'_, T>) -> Result<M>,
    ) -> Result<M> {
        let transpose = transposed.then(|| self.transpose()).transpose()?;
        let matrix = transpose.as_ref().unwrap_or(self);
        build(Arrays {
            shape: matrix.shape(),
            offsets: matrix.offsets().into(),
            indices: matrix.columns().into(),
            values: matrix.values().into(),
        })
    }
}

impl<T: Element, D: SpgemmOps> Export<T> for Csr<T, D> {
    fn with_arrays<M>(
        &self,
        transposed: bool,
        build: impl FnOnce(Arrays<'_, T>) -> Result<M>,
    ) -> Result<M> {
        let device = self.device();
        let transpose = transposed.then(|| device.transpose_csr(self)).transpose()?;
        let matrix = transpose.as_ref().unwrap_or(self);
        build(Arrays {
            shape: matrix.shape(),
            offsets: device.read(matrix.offsets(), 0..matrix.shape()[0] + 1)?,
            indices: device.read(matrix.columns(), 0..matrix.nnz())?,
            values: device.read(matrix.values(), 0..matrix.nnz())?,
        })
    }
}
