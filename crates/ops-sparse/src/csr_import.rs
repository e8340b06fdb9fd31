//! Host matrices from the arrays that other libraries keep.

use std::fmt::Display;

use sparsefuse_core::{Element, Error, Result, try_filled};

use crate::CsrMatrix;
use crate::csr_matrix::check_shape;

impl<T: Element> CsrMatrix<T> {
    /// As [`new`](Self::new), from offsets and columns of any integer types, counted from 0.
    ///
    /// CSC arrays are those of the transpose: swap the shape, and multiply by [`Csr::t`](crate::Csr::t).
    ///
    /// ```
    /// # use sparsefuse_ops_sparse::CsrMatrix;
    /// let matrix = CsrMatrix::from_indices([2, 3], &[0usize, 2, 3], &[2i32, 0, 1], &[1.0, 2.0, 3.0])?;
    /// assert_eq!(matrix.columns(), [0, 2, 1]);
    /// assert!(CsrMatrix::from_indices([1, 3], &[0, 1], &[-1], &[1.0]).is_err());
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    pub fn from_indices(
        shape: [usize; 2],
        offsets: &[impl Copy + Display + TryInto<u64>],
        columns: &[impl Copy + Display + TryInto<u64>],
        values: &[T],
    ) -> Result<Self> {
        check_shape(shape)?;
        let offsets = try_map(offsets, |row, offset| {
            let found = || format!("row {row} starting at {offset}");
            offset.try_into().map_err(|_| Error::invalid("offsets", found(), "0 or more"))
        })?;
        let columns = try_map(columns, |entry, column| {
            index("columns", column, shape[1], || {
                let rows_begun = offsets.partition_point(|&start| start <= entry as u64);
                format!("column {column} in row {}", rows_begun.saturating_sub(1))
            })
        })?;
        Self::new(shape, offsets, columns, try_map(values, |_, value| Ok(value))?)
    }

    /// A matrix from COO triplets in any order, with indices of any integer types, counted from 0.
    /// Repeats are summed, and zeros are stored.
    ///
    /// ```
    /// # use sparsefuse_ops_sparse::CsrMatrix;
    /// let matrix = CsrMatrix::from_triplets([2, 2], &[1, 0, 1], &[0, 1, 0], &[1.0, 2.0, 4.0])?;
    /// assert_eq!((matrix.columns(), matrix.values()), (&[1, 0][..], &[2.0, 5.0][..]));
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    pub fn from_triplets(
        shape: [usize; 2],
        rows: &[impl Copy + Display + TryInto<u64>],
        columns: &[impl Copy + Display + TryInto<u64>],
        values: &[T],
    ) -> Result<Self> {
        check_shape(shape)?;
        for (operand, len) in [("columns", columns.len()), ("values", values.len())] {
            if len != rows.len() {
                let expected = format_args!("{}, as many as rows", rows.len());
                return Err(Error::invalid(operand, format_args!("{len} elements"), expected));
            }
        }
        let rows = try_map(rows, |triplet, row| {
            index("rows", row, shape[0], || format!("row {row} in triplet {triplet}"))
        })?;
        let columns = try_map(columns, |triplet, column| {
            index("columns", column, shape[1], || format!("column {column} in triplet {triplet}"))
        })?;
        let grouped = Self::grouped(shape, &rows, columns.into_iter(), values)?;
        Self::new(shape, grouped.offsets, grouped.columns, grouped.values)
    }
}

fn index(
    operand: &'static str,
    given: impl TryInto<u64>,
    extent: usize,
    found: impl FnOnce() -> String,
) -> Result<u32> {
    match given.try_into() {
        Ok(index) if index < extent as u64 => Ok(index as u32),
        _ => {
            Err(Error::invalid(operand, found(), format_args!("0 or more, and less than {extent}")))
        }
    }
}

fn try_map<I: Copy, O: Clone + Default>(
    items: &[I],
    convert: impl Fn(usize, I) -> Result<O>,
) -> Result<Vec<O>> {
    let mut converted = try_filled(O::default(), items.len())?;
    for (place, (to, &from)) in converted.iter_mut().zip(items).enumerate() {
        *to = convert(place, from)?;
    }
    Ok(converted)
}
