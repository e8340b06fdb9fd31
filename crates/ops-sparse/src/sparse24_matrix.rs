use sparsefuse_core::{Element, Error, Result, Shape};

/// 2:4 weights on the host, in the exchange format. They are valid by construction.
///
/// `[N, K]` weights are grouped in fours along K. `values`, `[N, 2·⌈K/4⌉]`, holds the two kept
/// values of each group in column order. `metadata`, `[N, ⌈K/32⌉]`, holds a four-bit mask for each
/// group: bit `i` for element `i`, the first group in the lowest nibble, and 0 in unused nibbles.
#[derive(Clone, Debug, PartialEq)]
pub struct Sparse24Matrix<T> {
    pub(crate) shape: [usize; 2],
    pub(crate) values: Vec<T>,
    pub(crate) metadata: Vec<u32>,
}

impl<T: Element> Sparse24Matrix<T> {
    /// Checks the lengths, that each mask has two bits, and that kept positions past K hold zero.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(weights.shape(), [1, 4]); // 0, -3, 2, 0
    /// assert!(Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0111]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(shape: [usize; 2], values: Vec<T>, metadata: Vec<u32>) -> Result<Self> {
        Shape::new(&shape)?;
        let [n, k] = shape;
        let (groups, words) = (k.div_ceil(4), k.div_ceil(32));
        for (name, len, per_row) in
            [("values", values.len(), 2 * groups), ("metadata", metadata.len(), words)]
        {
            if len != n * per_row {
                let expected = format_args!("{n} × {per_row} for weights of shape {shape:?}");
                return Err(Error::invalid(name, format_args!("{len} elements"), expected));
            }
        }
        if k > 0 {
            let rows = values.chunks(2 * groups).zip(metadata.chunks(words));
            rows.enumerate()
                .try_for_each(|(row, (values, metadata))| check_row(row, k, values, metadata))?;
        }
        Ok(Self { shape, values, metadata })
    }

    /// `[N, K]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(weights.shape(), [1, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The kept values, `[N, 2·⌈K/4⌉]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(weights.values(), [-3.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The masks, `[N, ⌈K/32⌉]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(weights.metadata(), [0b0110]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn metadata(&self) -> &[u32] {
        &self.metadata
    }

    /// The values and the metadata, with no copy.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(weights.into_parts(), (vec![-3.0, 2.0], vec![0b0110]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn into_parts(self) -> (Vec<T>, Vec<u32>) {
        (self.values, self.metadata)
    }
}

fn check_row<T: Element>(row: usize, k: usize, values: &[T], metadata: &[u32]) -> Result<()> {
    let groups = k.div_ceil(4);
    let mask_of = |group: usize| metadata[group / 8] >> (group % 8 * 4) & 0xF;
    for (index, &word) in metadata.iter().enumerate() {
        let used = (groups - 8 * index).min(8);
        let pair_counts = word - (word >> 1 & 0x5555_5555);
        let nibble_counts = (pair_counts & 0x3333_3333) + (pair_counts >> 2 & 0x3333_3333);
        let wrong = nibble_counts ^ (0x2222_2222 >> (32 - 4 * used));
        if wrong != 0 {
            let group = 8 * index + wrong.trailing_zeros() as usize / 4;
            let found = format!("mask {:#06b} in row {row}, group {group}", mask_of(group));
            let expected =
                if group < groups { "exactly two bits set" } else { "0 past the last group" };
            return Err(Error::invalid("metadata", found, expected));
        }
    }
    let last = groups - 1;
    let kept_columns = (0..4)
        .filter(|position| mask_of(last) >> position & 1 == 1)
        .map(|position| 4 * last + position);
    match kept_columns
        .zip(&values[2 * last..])
        .find(|(column, value)| *column >= k && value.magnitude_bits() != 0)
    {
        Some((column, value)) => Err(Error::invalid(
            "values",
            format_args!("{value} at column {column} in row {row}, group {last}"),
            format_args!("zero at or past K = {k}"),
        )),
        None => Ok(()),
    }
}
