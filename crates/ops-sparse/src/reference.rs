//! Naive pruning and CSR calls on the host. They define what every kernel computes, and how closely.

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub use sparsefuse_core::accuracy::Expected;
use sparsefuse_core::accuracy::{Sum, accumulator_roundoff};
use sparsefuse_core::{DType, Element, Error, Result, Shape};
use sparsefuse_ops_gemm::reference::Product;

use crate::{CsrMatrix, Sparse24Matrix};

/// What decides the two positions that a group keeps. Matrices are row-major `[N, K]`.
#[derive(Clone, Copy, Debug)]
pub enum Ranking<'a, T> {
    /// The weights' magnitudes.
    Magnitude,
    /// `|weight · scale|` in f32, or in f64 for f64 weights, with `[K]` scales.
    ColumnScales(&'a [f32]),
    /// The highest scores.
    Scores(&'a [f32]),
    /// The mask's non-zeros. Where it is zero, so is the weight.
    Mask(&'a [T]),
    /// The positions that other weights keep.
    PatternOf(&'a Sparse24Matrix<T>),
}

/// Keeps the two largest magnitudes in each group of four of row-major `[N, K]` weights.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// assert_eq!(prune24(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?.values(), [-3.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn prune24<T: Element>(weights: &[T], shape: [usize; 2]) -> Result<Sparse24Matrix<T>> {
    prune24_by(weights, shape, Ranking::Magnitude)
}

/// Keeps the two highest ranks in each group of four of row-major `[N, K]` weights.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// let ranking = Ranking::Scores(&[4.0, 1.0, 3.0, 2.0]);
/// assert_eq!(prune24_by(&[1.0f32, -3.0, 2.0, 0.5], [1, 4], ranking)?.values(), [1.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
///
/// If the array of `ranking` is too short.
pub fn prune24_by<T: Element>(
    weights: &[T],
    shape: [usize; 2],
    ranking: Ranking<'_, T>,
) -> Result<Sparse24Matrix<T>> {
    let [n, k] = shape;
    if weights.len() != Shape::new(&shape)?.count() {
        let found = format_args!("{} elements", weights.len());
        return Err(Error::invalid("weights", found, format_args!("{n} × {k}")));
    }
    let words = k.div_ceil(32);
    let weight = |row: usize, column: usize| match ranking {
        _ if column >= k => T::default(),
        Ranking::Mask(mask) if mask[row * k + column].magnitude_bits() == 0 => T::default(),
        _ => weights[row * k + column],
    };
    let rank = |row: usize, column: usize| match ranking {
        Ranking::PatternOf(other) => {
            i64::from(other.metadata[row * words + column / 32] >> (column % 32) & 1)
        }
        _ if column >= k => i64::MIN,
        Ranking::Magnitude => weight(row, column).magnitude_bits() as i64,
        Ranking::ColumnScales(scales) => {
            let product = (weight(row, column).to_f64() * f64::from(scales[column])).abs();
            score_rank(if T::DTYPE == DType::F64 { product } else { f64::from(product as f32) })
        }
        Ranking::Scores(scores) => score_rank(scores[row * k + column].into()),
        Ranking::Mask(mask) => i64::from(mask[row * k + column].magnitude_bits() != 0),
    };
    let (mut values, mut metadata) = (Vec::new(), vec![0; n * words]);
    let groups = k.div_ceil(4);
    for (row, first) in (0..n * groups).map(|group| (group / groups, group % groups * 4)) {
        // Columns break ties, the lower first.
        let mut ranked = [0, 1, 2, 3].map(|step| (Reverse(rank(row, first + step)), first + step));
        ranked.sort_unstable();
        let [(_, best), (_, second), ..] = ranked;
        for column in [best.min(second), best.max(second)] {
            values.push(weight(row, column));
            metadata[row * words + column / 32] |= 1 << (column % 32);
        }
    }
    Sparse24Matrix::new(shape, values, metadata)
}

/// Orders by signed value. The zeros tie, and every NaN ties for the top.
fn score_rank(score: f64) -> i64 {
    let magnitude = score.magnitude_bits() as i64;
    match score {
        _ if score.is_nan() => i64::MAX,
        ..0.0 => -magnitude,
        _ => magnitude,
    }
}

/// The row-major `[N, K]` form of `weights`, with +0 at pruned positions.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
/// assert_eq!(decompress24(&weights), [0.0, -3.0, 2.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn decompress24<T: Element>(weights: &Sparse24Matrix<T>) -> Vec<T> {
    let [n, k] = weights.shape;
    let mut dense = vec![T::default(); n * k];
    let mut kept = weights.values.iter();
    for (row, words) in
        dense.chunks_mut(k.max(1)).zip(weights.metadata.chunks(k.div_ceil(32).max(1)))
    {
        let columns = (0..32 * words.len()).filter(|bit| words[bit / 32] >> (bit % 32) & 1 == 1);
        for (column, &value) in columns.zip(&mut kept).filter(|&(column, _)| column < k) {
            row[column] = value;
        }
    }
    dense
}

/// The entries of one row of `a · b` by rising column, with none dropped.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// let (column, expected) = spgemm_row(&matrix, &matrix.transpose()?, 1)[0];
/// assert!(column == 1 && expected.accepts(49.0));
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
///
/// If `a` has no such row, or names a row that `b` lacks.
pub fn spgemm_row<T: Element>(
    a: &CsrMatrix<T>,
    b: &CsrMatrix<T>,
    row: usize,
) -> Vec<(u32, Expected)> {
    let mut sums = BTreeMap::<u32, Sum>::new();
    for (inner, left) in entries(a, row) {
        for (column, right) in entries(b, inner as usize) {
            sums.entry(column).or_default().push(left * right);
        }
    }
    sums.into_iter().map(|(column, sum)| (column, sum.expected(T::DTYPE))).collect()
}

/// One row of `a · x` and its epilogue.
///
/// `dense` is the same product as if `a` were dense: its `weights` hold the transpose of `x`, and its
/// own `a` is not read. Elements of `x` that meet no entry play no part, even if they are not finite.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// # use sparsefuse_ops_gemm::reference::Product;
/// let a = CsrMatrix::from_triplets([2, 2], &[0, 1], &[0, 0], &[5.0, 7.0])?;
/// let dense = Product::new(DType::F64, [2, 1, 2], &[], &[3.0, f64::NAN]);
/// assert!(spmm_row(&a, &dense, 1)[0].accepts(21.0));
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
///
/// If `a` has no such row, or an array of `dense` is shorter than its extents say.
pub fn spmm_row<T: Element>(a: &CsrMatrix<T>, dense: &Product<'_>, row: usize) -> Vec<Expected> {
    let [_, n, k] = dense.extents;
    let (columns, values): (Vec<u32>, Vec<f64>) = entries(a, row).unzip();
    let met = |index| columns.iter().map(move |&column| dense.weights[index * k + column as usize]);
    let weights: Vec<f64> = (0..n).flat_map(met).collect();
    let [c, residual] = [dense.c, dense.residual].map(|term| term.map(|term| &term[row * n..]));
    Product { extents: [1, n, values.len()], a: &values, weights: &weights, c, residual, ..*dense }
        .elements()
}

/// The diagonal, with +0 where there is no entry.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// let a = CsrMatrix::from_triplets([2, 2], &[0, 1], &[0, 0], &[5.0, 7.0])?;
/// assert_eq!(diagonal(&a), [5.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn diagonal<T: Element>(matrix: &CsrMatrix<T>) -> Vec<f64> {
    let element = |row| entries(matrix, row).find(|&(column, _)| column as usize == row);
    let rows = 0..matrix.shape[0].min(matrix.shape[1]);
    rows.map(|row| element(row).map_or(0.0, |(_, value)| value)).collect()
}

/// Each entry times its row's factor, or divided by it. WGSL lets a quotient be off by 2.5 units in
/// its last place.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// let a = CsrMatrix::from_triplets([2, 2], &[0, 1], &[0, 0], &[5.0, 7.0])?;
/// assert!(scale_rows(&a, &[1.0, 2.0], true)[1].accepts(3.5));
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
///
/// If there are fewer factors than rows.
pub fn scale_rows<T: Element>(
    matrix: &CsrMatrix<T>,
    factors: &[f64],
    divide: bool,
) -> Vec<Expected> {
    let roundoff = accumulator_roundoff(T::DTYPE) * if divide { 5.0 } else { 1.0 };
    let scaled = |row: usize| {
        entries(matrix, row).map(move |(_, value)| {
            let value = if divide { value / factors[row] } else { value * factors[row] };
            Expected::new(value, roundoff * value.abs())
        })
    };
    (0..matrix.shape[0]).flat_map(scaled).collect()
}

/// The entries of one row of `scales[0]·terms[0] + scales[1]·terms[1]`, by rising column.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_ops_sparse::reference::*;
/// let a = CsrMatrix::from_triplets([2, 2], &[0, 1], &[0, 0], &[5.0, 7.0])?;
/// let (column, expected) = sum_row([2.0, 1.0], [&a, &a], 1)[0];
/// assert!(column == 0 && expected.accepts(21.0));
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
///
/// If a term has no such row.
pub fn sum_row<T: Element>(
    scales: [f64; 2],
    terms: [&CsrMatrix<T>; 2],
    row: usize,
) -> Vec<(u32, Expected)> {
    let mut sums = BTreeMap::<u32, Sum>::new();
    for (scale, term) in scales.into_iter().zip(terms) {
        for (column, value) in entries(term, row) {
            sums.entry(column).or_default().push(scale * value);
        }
    }
    sums.into_iter().map(|(column, sum)| (column, sum.expected(T::DTYPE))).collect()
}

/// The filters of a CSR product, under the names of the builder's calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filters {
    /// Drops the diagonal.
    pub skip_diagonal: bool,
    /// Drops what lies left of the diagonal.
    pub upper_triangle: bool,
    /// Drops magnitudes below this.
    pub drop_tolerance: Option<f64>,
    /// Drops zeros.
    pub drop_zeros: bool,
    /// Drops values up to this.
    pub keep_above: Option<f64>,
    /// Keeps this many entries in a row.
    pub top_k: Option<usize>,
    /// Whether `top_k` ignores the sign.
    pub by_magnitude: bool,
}

impl Filters {
    /// Filters one row of a product, given by rising column, with its values already rounded.
    /// `mask` holds the columns of the mask's row.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # use sparsefuse_ops_sparse::reference::*;
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// let mut row = spgemm_row(&matrix, &matrix.transpose()?, 1);
    /// Filters { skip_diagonal: true, ..Filters::default() }.apply(1, None, &mut row);
    /// assert!(row.is_empty());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn apply(&self, row: usize, mask: Option<&[u32]>, entries: &mut Vec<(u32, Expected)>) {
        entries.retain(|&(column, Expected { value, .. })| {
            let dropped = [
                mask.is_some_and(|mask| mask.binary_search(&column).is_err()),
                self.skip_diagonal && column as usize == row,
                self.upper_triangle && (column as usize) < row,
                self.drop_tolerance.is_some_and(|tolerance| value.abs() < tolerance),
                self.drop_zeros && value == 0.0,
                self.keep_above.is_some_and(|threshold| value <= threshold),
            ];
            !dropped.contains(&true)
        });
        if let Some(k) = self.top_k {
            let score = |value: f64| if self.by_magnitude { value.abs() } else { value };
            entries.sort_by_key(|(_, entry)| Reverse(score_rank(score(entry.value))));
            entries.truncate(k);
            entries.sort_by_key(|&(column, _)| column);
        }
    }
}

fn entries<T: Element>(matrix: &CsrMatrix<T>, row: usize) -> impl Iterator<Item = (u32, f64)> {
    let span = matrix.offsets[row] as usize..matrix.offsets[row + 1] as usize;
    span.map(|entry| (matrix.columns[entry], matrix.values[entry].to_f64()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_keeps_the_largest_two_in_column_order() {
        let pruned = prune24(&[1.0, -3.0, 2.0, 0.5, 0.1, 0.2, 0.3, 0.4], [1, 8]).unwrap();
        assert_eq!((pruned.values(), pruned.metadata()), (&[-3.0, 2.0, 0.3, 0.4][..], &[0xC6][..]));
        assert_eq!(decompress24(&pruned), [0.0, -3.0, 2.0, 0.0, 0.0, 0.0, 0.3, 0.4]);
    }

    #[test]
    fn short_groups_are_padded_with_zeros() {
        let pruned = prune24(&[7.0, 8.0], [2, 1]).unwrap();
        assert_eq!((pruned.values(), pruned.metadata()), (&[7.0, 0.0, 8.0, 0.0][..], &[3, 3][..]));
        assert_eq!(decompress24(&pruned), [7.0, 8.0]);
    }

    #[test]
    fn filters_go_by_place_then_value_then_rank() {
        let kept = |filters: Filters, mask| {
            let values = [9.0, -0.0, 0.0, -f64::NAN, -5.0, 2.0, 2.0];
            let mut row: Vec<_> =
                (0..).zip(values.map(|value| Expected::new(value, 0.0))).collect();
            filters.apply(1, mask, &mut row);
            row.iter().map(|entry| entry.0).collect::<Vec<u32>>()
        };
        let top = |k| Filters { top_k: Some(k), ..Filters::default() };
        assert_eq!(kept(top(3), None), [0, 3, 5]);
        assert_eq!(kept(top(5), None), [0, 1, 3, 5, 6]);
        assert_eq!(kept(Filters { by_magnitude: true, ..top(3) }, None), [0, 3, 4]);
        assert_eq!(kept(Filters { upper_triangle: true, ..top(2) }, Some(&[0, 1, 4, 8])), [1, 4]);
        assert_eq!(kept(Filters { keep_above: Some(2.0), ..top(9) }, None), [0, 3]);
        assert_eq!(kept(Filters { drop_zeros: true, ..top(5) }, None), [0, 3, 4, 5, 6]);
    }

    #[test]
    fn a_sum_that_cancels_stays() {
        let a = CsrMatrix::new([1, 2], vec![0, 2], vec![0, 1], vec![1.0, -1.0]).unwrap();
        let b = CsrMatrix::new([2, 3], vec![0, 2, 3], vec![0, 2, 2], vec![5.0, 1.0, 1.0]).unwrap();
        let row: Vec<_> = spgemm_row(&a, &b, 0).iter().map(|(at, sum)| (*at, sum.value)).collect();
        assert_eq!(row, [(0, 5.0), (2, 0.0)]);
    }
}
