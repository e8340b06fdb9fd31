use sparsefuse_core::{Element, Error, Result, try_filled};

/// A CSR matrix on the host. Each row's columns are in range, sorted and unique.
#[derive(Clone, Debug, PartialEq)]
pub struct CsrMatrix<T> {
    pub(crate) shape: [usize; 2],
    pub(crate) offsets: Vec<u64>,
    pub(crate) columns: Vec<u32>,
    pub(crate) values: Vec<T>,
}

impl<T: Element> CsrMatrix<T> {
    /// Checks the arrays, then sorts each row by column and sums repeated columns.
    ///
    /// Rows and columns number at most `u32::MAX` each.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::new([1, 3], vec![0, 3], vec![2, 0, 2], vec![1.0, 2.0, 4.0])?;
    /// assert_eq!((matrix.columns(), matrix.values()), (&[0, 2][..], &[2.0, 5.0][..]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(
        shape: [usize; 2],
        offsets: Vec<u64>,
        columns: Vec<u32>,
        values: Vec<T>,
    ) -> Result<Self> {
        if values.len() != columns.len() {
            let row = offsets
                .partition_point(|&end| end <= values.len().min(columns.len()) as u64)
                .saturating_sub(1);
            let expected =
                format_args!("{}, as many as columns; they part at row {row}", columns.len());
            return Err(Error::invalid(
                "values",
                format_args!("{} elements", values.len()),
                expected,
            ));
        }
        let first_unsorted = check_pattern(shape, &offsets, &columns)?;
        let mut matrix = Self { shape, offsets, columns, values };
        if let Some(row) = first_unsorted {
            matrix.sort_and_sum(row)?;
        }
        Ok(matrix)
    }

    /// The identity matrix of `n` rows.
    ///
    /// ```
    /// # use sparsefuse_ops_sparse::CsrMatrix;
    /// let identity = CsrMatrix::<f32>::identity(2)?;
    /// assert_eq!((identity.columns(), identity.values()), (&[0, 1][..], &[1.0, 1.0][..]));
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    pub fn identity(n: usize) -> Result<Self> {
        check_shape([n, n])?;
        let (mut offsets, mut columns) = (try_filled(0, n + 1)?, try_filled(0, n)?);
        offsets.iter_mut().enumerate().for_each(|(row, offset)| *offset = row as u64);
        columns.iter_mut().enumerate().for_each(|(row, column)| *column = row as u32);
        Ok(Self { shape: [n, n], offsets, columns, values: try_filled(T::from_f64(1.0), n)? })
    }

    /// Rows and columns.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The number of stored entries.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.nnz(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn nnz(&self) -> usize {
        self.columns.len()
    }

    /// Where each row starts, and then [`nnz`](Self::nnz).
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.offsets(), [0, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// Each entry's column.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.columns(), [2, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn columns(&self) -> &[u32] {
        &self.columns
    }

    /// Each entry's value.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.values(), [5.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The offsets, columns and values, with no copy.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.into_parts(), (vec![0, 1, 2], vec![2, 0], vec![5.0, 7.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn into_parts(self) -> (Vec<u64>, Vec<u32>, Vec<T>) {
        (self.offsets, self.columns, self.values)
    }

    /// The transpose, by a counting sort.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(matrix.transpose()?.into_parts(), (vec![0, 1, 1, 2], vec![1, 0], vec![7.0, 5.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn transpose(&self) -> Result<Self> {
        let [rows, width] = self.shape;
        let spans = self.offsets.array_windows().zip(0..u32::MAX);
        let sources = spans.flat_map(|(&[start, end], row)| (start..end).map(move |_| row));
        Self::grouped([width, rows], &self.columns, sources, &self.values)
    }

    /// Groups entries by their `rows`, which are in range, and keeps their order within each.
    pub(crate) fn grouped(
        shape: [usize; 2],
        rows: &[u32],
        given_columns: impl Iterator<Item = u32>,
        given_values: &[T],
    ) -> Result<Self> {
        // Counts sit two places up, so that filling leaves each row's start in its own slot.
        let mut offsets = try_filled(0u64, shape[0] + 2)?;
        rows.iter().for_each(|&row| offsets[row as usize + 2] += 1);
        (2..offsets.len()).for_each(|slot| offsets[slot] += offsets[slot - 1]);
        let (mut columns, mut values) =
            (try_filled(0, rows.len())?, try_filled(T::default(), rows.len())?);
        given_columns.enumerate().for_each(|(entry, column)| {
            let next = &mut offsets[rows[entry] as usize + 1];
            (columns[*next as usize], values[*next as usize]) = (column, given_values[entry]);
            *next += 1;
        });
        offsets.pop();
        Ok(Self { shape, offsets, columns, values })
    }
}

pub(crate) fn check_shape(shape: [usize; 2]) -> Result<()> {
    if shape.iter().all(|&extent| u32::try_from(extent).is_ok()) {
        return Ok(());
    }
    let expected = format_args!("at most {} rows and columns", u32::MAX);
    Err(Error::invalid("shape", format_args!("{shape:?}"), expected))
}

/// Checks everything but order, and returns the first row whose columns do not strictly rise.
pub(crate) fn check_pattern(
    shape: [usize; 2],
    offsets: &[u64],
    columns: &[u32],
) -> Result<Option<usize>> {
    check_shape(shape)?;
    let [rows, width] = shape;
    if offsets.len() != rows + 1 {
        let expected = format_args!("{}: where each row starts, and the end of the last", rows + 1);
        return Err(Error::invalid(
            "offsets",
            format_args!("{} elements", offsets.len()),
            expected,
        ));
    }
    if offsets[0] != 0 {
        return Err(Error::invalid("offsets", format_args!("row 0 starting at {}", offsets[0]), 0));
    }
    if is_valid_and_sorted(width, offsets, columns) {
        return Ok(None);
    }
    let nnz = columns.len() as u64;
    let mut first_unsorted = None;
    for (row, &[start, end]) in offsets.array_windows().enumerate() {
        if end < start || end > nnz {
            let expected = format_args!("offsets that rise to the {nnz} entries of columns");
            return Err(Error::invalid(
                "offsets",
                format_args!("row {row} running from {start} to {end}"),
                expected,
            ));
        }
        let columns = &columns[start as usize..end as usize];
        let sorted = columns.is_sorted_by(|left, right| left < right);
        let largest = if sorted { columns.last() } else { columns.iter().max() };
        if let Some(column) = largest.filter(|&&column| column as usize >= width) {
            return Err(Error::invalid(
                "columns",
                format_args!("column {column} in row {row}"),
                format_args!("less than {width}"),
            ));
        }
        if !sorted {
            first_unsorted.get_or_insert(row);
        }
    }
    if offsets[rows] != nnz {
        let found = format!("row {} ending at {}", rows.saturating_sub(1), offsets[rows]);
        return Err(Error::invalid(
            "offsets",
            found,
            format_args!("the last row to end at {nnz}, the length of columns"),
        ));
    }
    Ok(first_unsorted)
}

/// The usual case, at the speed of memory: with no loop for each row, and no branch on a column.
fn is_valid_and_sorted(width: usize, offsets: &[u64], columns: &[u32]) -> bool {
    // Small enough to count in 32-bit lanes, and to stay in the cache for the second look.
    const BLOCK: usize = 4096;
    if offsets.last() != Some(&(columns.len() as u64)) || !offsets.is_sorted() {
        return false;
    }
    let mut falls = 0;
    for start in (0..columns.len()).step_by(BLOCK) {
        let block = &columns[start..columns.len().min(start + BLOCK + 1)];
        if block.iter().fold(false, |outside, &column| outside | (column >= width as u32)) {
            return false;
        }
        let pairs = block.iter().zip(&block[1..]);
        falls += pairs.map(|(left, right)| u32::from(left >= right)).sum::<u32>() as usize;
    }
    // The rows are sorted if the columns fall only where a row starts.
    let later_rows = offsets.array_windows().filter(|&&[start, end]| 0 < start && start < end);
    let falls_at = |start: usize| usize::from(columns[start - 1] >= columns[start]);
    falls == later_rows.map(|&[start, _]| falls_at(start as usize)).sum()
}
