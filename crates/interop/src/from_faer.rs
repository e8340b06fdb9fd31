use std::slice;

use faer::sparse::{
    SparseColMat, SparseColMatRef, SparseRowMat, SparseRowMatRef, SymbolicSparseColMat,
};
use faer::{Col, ColRef, Index, Mat, MatMut, MatRef};
use rayon::prelude::*;
use sparsefuse_backend_cpu::Cpu;
use sparsefuse_core::{Device, Element, Error, Layout, Result, Tensor, ViewMut};

use crate::dense::unborrowable;
use crate::sparse::{Arrays, Order, check_index};
use crate::{
    AsDense, AsDenseMut, AsSparse, Dense, HOST, LEAST_SHARED, Sparse, SparseIndex, SparseTarget,
    try_with_capacity,
};

/// The layout of a matrix whose elements fill one block of memory that starts with the first.
fn block_layout<T>(matrix: MatRef<'_, T>) -> Result<Option<Layout>> {
    let by_columns = |it: MatRef<'_, T>| {
        let (rows, columns) = it.shape();
        (rows <= 1 || it.row_stride() == 1) && (columns <= 1 || it.col_stride() == rows as isize)
    };
    let (rows, columns) = matrix.shape();
    Ok(if by_columns(matrix) || rows == 0 || columns == 0 {
        Some(Layout::packed([columns, rows])?.t())
    } else {
        by_columns(matrix.transpose()).then_some(Layout::packed([rows, columns])?)
    })
}

fn dense<T: Element>(matrix: MatRef<'_, T>) -> Result<Dense<'_, T>> {
    if let Some(layout) = block_layout(matrix)? {
        let values = match layout.shape().count() {
            0 => &[],
            // SAFETY: the matrix borrows each of these elements.
            count => unsafe { slice::from_raw_parts(matrix.as_ptr(), count) },
        };
        return Dense::new(values, layout);
    }
    // The copy keeps the order in memory.
    let by_rows = matrix.col_stride().unsigned_abs() < matrix.row_stride().unsigned_abs();
    let matrix = if by_rows { matrix.transpose() } else { matrix };
    let layout = Layout::packed([matrix.ncols(), matrix.nrows()])?;
    let rows = matrix.nrows();
    Dense::copied(if by_rows { layout } else { layout.t() }, |copy| {
        let columns = copy.par_chunks_mut(rows).enumerate();
        columns.with_min_len(LEAST_SHARED / rows).for_each(|(column, to)| {
            let from = matrix.col(column);
            match from.try_as_col_major() {
                Some(from) => to.copy_from_slice(from.as_slice()),
                None => to.iter_mut().zip(from.iter()).for_each(|(to, &from)| *to = from),
            }
        });
        Ok(())
    })
}

fn vector<T: Element>(column: ColRef<'_, T>) -> Result<Dense<'_, T>> {
    let layout = Layout::packed([column.nrows()])?;
    if let Some(column) = column.try_as_col_major() {
        return Dense::new(column.as_slice(), layout);
    }
    let mut copy = try_with_capacity(column.nrows())?;
    copy.extend(column.iter());
    Dense::new(copy, layout)
}

macro_rules! as_dense {
    ($($type:ty => $convert:ident,)*) => {$(
        impl<T: Element> AsDense<T> for $type {
            fn as_dense(&self) -> Result<Dense<'_, T>> {
                $convert(self.as_ref())
            }
        }
    )*};
}
as_dense! {
    Mat<T> => dense,
    MatRef<'_, T> => dense,
    MatMut<'_, T> => dense,
    Col<T> => vector,
    ColRef<'_, T> => vector,
}

/// # Safety
/// For `'a`, the caller lends every element from `start` to the end of `layout`, all initialised.
unsafe fn output<'a, T: Element>(start: *mut T, layout: Layout) -> Result<ViewMut<'a, T, Cpu>> {
    if layout.shape().count() == 0 {
        return HOST.view_mut::<T>(&mut [], layout);
    }
    let axes = layout.shape().iter().zip(layout.strides());
    let last: usize = axes.map(|(extent, stride)| (extent - 1) * stride).sum();
    // SAFETY: as the caller promises.
    HOST.view_mut(unsafe { slice::from_raw_parts_mut(start, last + 1) }, layout)
}

impl<T: Element> AsDenseMut<T> for MatMut<'_, T> {
    fn as_dense_mut(&mut self) -> Result<ViewMut<'_, T, Cpu>> {
        let layout = block_layout(self.as_ref())?.ok_or_else(|| {
            unborrowable(&[self.nrows(), self.ncols()], &[self.row_stride(), self.col_stride()])
        })?;
        // SAFETY: the layout has no gaps, and `self` stays borrowed.
        unsafe { output(self.as_ptr_mut(), layout) }
    }
}

impl<T: Element> AsDenseMut<T> for Mat<T> {
    fn as_dense_mut(&mut self) -> Result<ViewMut<'_, T, Cpu>> {
        let (rows, columns, pitch) = (self.nrows(), self.ncols(), self.col_stride() as usize);
        let start = self.as_ptr_mut();
        for column in (1..columns).take_while(|_| rows > 0) {
            // SAFETY: a `Mat` is one allocation, which holds the padding between its columns too.
            unsafe { start.add((column - 1) * pitch + rows).write_bytes(0, pitch - rows) };
        }
        // SAFETY: the padding now holds zeros, and `self` stays borrowed.
        unsafe { output(start, Layout::strided([rows, columns], [1, pitch])?) }
    }
}

fn by_rows<T: Element>(values: &[T], layout: Layout) -> Result<MatRef<'_, T>> {
    let ([rows, columns], _) = layout.as_matrix("tensor")?;
    Ok(MatRef::from_row_major_slice(&values[..rows * columns], rows, columns))
}

/// A tensor of any device as a faer matrix.
pub trait ToFaer<T> {
    /// Waits for the device and copies the tensor, which must have two dimensions.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let x = Cpu::new().upload(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
    /// assert_eq!(x.to_faer()?[(0, 1)], 2.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn to_faer(&self) -> Result<Mat<T>>;
}

impl<T: Element, D: Device> ToFaer<T> for Tensor<T, D> {
    fn to_faer(&self) -> Result<Mat<T>> {
        let values = self.device().read(self.memory(), 0..self.shape().count())?;
        let (from, mut to) = (by_rows(&values, self.shape().into())?, Mat::new());
        let (rows, columns) = from.shape();
        to.try_reserve(rows, columns).map_err(|_| Error::out_of_memory::<T>(rows * columns))?;
        to.resize_with(rows, columns, |row, column| from[(row, column)]);
        Ok(to)
    }
}

/// A tensor of the CPU as a faer view.
pub trait AsFaer<T> {
    /// Borrows the tensor, which must have two dimensions.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let x = Cpu::new().upload(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
    /// assert_eq!(x.as_faer()?[(1, 0)], 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn as_faer(&self) -> Result<MatRef<'_, T>>;
}

impl<T: Element> AsFaer<T> for Tensor<T, Cpu> {
    fn as_faer(&self) -> Result<MatRef<'_, T>> {
        by_rows(self.memory(), *self.view().layout())
    }
}

/// The arrays of a matrix by columns, which stand for a matrix in `order`.
fn sparse<'a, I: Index + SparseIndex, T: Element>(
    matrix: SparseColMatRef<'a, I, T>,
    order: Order,
) -> Result<Sparse<'a, T>> {
    let (pattern, values) = matrix.parts();
    let (stored, starts) = ([pattern.ncols(), pattern.nrows()], pattern.col_ptr());
    if pattern.col_nnz().is_none() && starts[0].zx() == 0 {
        let nnz = starts[stored[0]].zx();
        return Sparse::new(order, stored, starts, &pattern.row_idx()[..nnz], &values[..nnz]);
    }
    // There is room between the columns.
    let nnz = pattern.compute_nnz();
    let mut offsets = try_with_capacity(stored[0] + 1)?;
    let (mut indices, mut kept) = (try_with_capacity(nnz)?, try_with_capacity(nnz)?);
    offsets.push(0);
    for entries in (0..stored[0]).map(|column| pattern.col_range(column)) {
        indices.extend_from_slice(&pattern.row_idx()[entries.clone()]);
        kept.extend_from_slice(&values[entries]);
        offsets.push(kept.len());
    }
    Sparse::new(order, stored, offsets, indices, kept)
}

macro_rules! as_sparse {
    ($($type:ty: $matrix:ident => $by_columns:expr, $order:ident;)*) => {$(
        impl<I: Index + SparseIndex, T: Element> AsSparse<T> for $type {
            fn as_sparse(&self) -> Result<Sparse<'_, T>> {
                let $matrix = self.as_ref();
                sparse($by_columns, Order::$order)
            }
        }
    )*};
}
as_sparse! {
    SparseColMat<I, T>: matrix => matrix, Columns;
    SparseColMatRef<'_, I, T>: matrix => matrix, Columns;
    SparseRowMat<I, T>: matrix => matrix.transpose(), Rows;
    SparseRowMatRef<'_, I, T>: matrix => matrix.transpose(), Rows;
}

impl<I: Index + SparseIndex, T: Element> SparseTarget<T> for SparseColMat<I, T> {
    const ORDER: Option<Order> = Some(Order::Columns);

    fn build(arrays: Arrays<'_, T>, _: Order) -> Result<Self> {
        let [columns, rows] = arrays.shape;
        // faer keeps the sign bit of its indices free.
        check_index::<I>(2 * rows.max(columns).max(arrays.values.len()) + 1)?;
        let (offsets, indices, values) = arrays.into_vecs()?;
        // SAFETY: these are the arrays of a valid matrix, and its extents are within faer's limit.
        let pattern =
            unsafe { SymbolicSparseColMat::new_unchecked(rows, columns, offsets, None, indices) };
        Ok(Self::new(pattern, values))
    }
}

impl<I: Index + SparseIndex, T: Element> SparseTarget<T> for SparseRowMat<I, T> {
    const ORDER: Option<Order> = Some(Order::Rows);

    fn build(arrays: Arrays<'_, T>, _: Order) -> Result<Self> {
        SparseColMat::build(arrays, Order::Columns).map(SparseColMat::into_transpose)
    }
}
