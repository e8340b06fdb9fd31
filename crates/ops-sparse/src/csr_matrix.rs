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

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The number of stored entries.
    pub fn nnz(&self) -> usize {
        self.columns.len()
    }

    /// Where each row starts, and then [`nnz`](Self::nnz).
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// Each entry's column.
    pub fn columns(&self) -> &[u32] {
        &self.columns
    }

    /// Each entry's value.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The offsets, columns and values, with no copy.
    pub fn into_parts(self) -> (Vec<u64>, Vec<u32>, Vec<T>) {
        (self.offsets, self.columns, self.values)
    }

    /// The transpose, by a counting sort.
    pub fn transpose(&self) -> Result<Self> {
        let [rows, width] = self.shape;
        // Counts sit two places up, so that filling leaves each row's start in its own slot.
        let mut offsets = try_filled(0u64, width + 2)?;
        self.columns.iter().for_each(|&column| offsets[column as usize + 2] += 1);
        (2..offsets.len()).for_each(|slot| offsets[slot] += offsets[slot - 1]);
        let (mut columns, mut values) =
            (try_filled(0, self.nnz())?, try_filled(T::default(), self.nnz())?);
        for row in 0..rows {
            for entry in self.offsets[row] as usize..self.offsets[row + 1] as usize {
                let next = &mut offsets[self.columns[entry] as usize + 1];
                (columns[*next as usize], values[*next as usize]) =
                    (row as u32, self.values[entry]);
                *next += 1;
            }
        }
        offsets.pop();
        Ok(Self { shape: [width, rows], offsets, columns, values })
    }

    fn sort_and_sum(&mut self, first_row: usize) -> Result<()> {
        let mut entries: Vec<(u32, T)> = Vec::new();
        let mut start = self.offsets[first_row] as usize;
        let mut kept = start;
        for offset in &mut self.offsets[first_row + 1..] {
            let end = *offset as usize;
            entries.clear();
            entries
                .try_reserve(end - start)
                .map_err(|_| Error::out_of_memory::<(u32, T)>(end - start))?;
            entries.extend(
                self.columns[start..end]
                    .iter()
                    .copied()
                    .zip(self.values[start..end].iter().copied()),
            );
            entries.sort_by_key(|&(column, _)| column);
            for run in entries.chunk_by(|left, right| left.0 == right.0) {
                self.columns[kept] = run[0].0;
                self.values[kept] = match run {
                    [(_, only)] => *only,
                    _ => T::from_f64(run.iter().map(|(_, value)| value.to_f64()).sum()),
                };
                kept += 1;
            }
            (start, *offset) = (end, kept as u64);
        }
        self.columns.truncate(kept);
        self.values.truncate(kept);
        Ok(())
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
