//! CSR matrices on the host, and the patterns that reach each accumulator.

use std::ops::Range;

use sparsefuse_core::{Element, Result};
use sparsefuse_ops_sparse::CsrMatrix;

use crate::values::{self, Values};

/// CSR arrays as given or as a device returned them: nothing is checked or sorted.
#[derive(Clone, Debug, Default)]
pub struct Sparse {
    pub shape: [usize; 2],
    pub offsets: Vec<u64>,
    pub columns: Vec<u32>,
    pub values: Vec<f64>,
}

impl Sparse {
    /// Random values at each row's columns, which may come in any order and repeat.
    pub fn from_rows(width: usize, rows: impl IntoIterator<Item = Vec<usize>>) -> Self {
        let mut matrix = Self { shape: [0, width], offsets: vec![0], ..Self::default() };
        for mut row in rows {
            row.sort_unstable();
            row.dedup();
            matrix.columns.extend(row.iter().map(|&column| column as u32));
            matrix.offsets.push(matrix.columns.len() as u64);
            matrix.shape[0] += 1;
        }
        matrix.values.resize_with(matrix.columns.len(), values::random);
        matrix
    }

    /// Up to `longest` entries in each row.
    pub fn random([rows, width]: [usize; 2], longest: usize) -> Self {
        let longest = if width == 0 { 0 } else { longest };
        Self::from_rows(
            width,
            (0..rows).map(|_| random_columns(width, fastrand::usize(..=longest))),
        )
    }

    /// Stores every value, zeros included.
    pub fn full([rows, width]: [usize; 2], values: &[f64]) -> Self {
        let pattern = Self::from_rows(width, (0..rows).map(|_| (0..width).collect()));
        Self { values: values.to_vec(), ..pattern }
    }

    pub fn ones(shape: [usize; 2]) -> Self {
        Self::full(shape, &vec![1.0; shape[0] * shape[1]])
    }

    /// The five-point Laplacian on a `g × g` grid.
    pub fn laplacian(g: usize) -> Self {
        let stencil = |point: usize| {
            let (y, x) = (point / g, point % g);
            let neighbours =
                [(y.wrapping_sub(1), x), (y, x.wrapping_sub(1)), (y, x), (y, x + 1), (y + 1, x)];
            neighbours
                .into_iter()
                .filter(|&(y, x)| y < g && x < g)
                .map(|(y, x)| y * g + x)
                .collect()
        };
        let mut matrix = Self::from_rows(g * g, (0..g * g).map(stencil));
        for row in 0..g * g {
            for entry in matrix.span(row) {
                matrix.values[entry] =
                    if matrix.columns[entry] as usize == row { 4.0 } else { -1.0 };
            }
        }
        matrix
    }

    /// Values whose products and sums are exact in f32.
    pub fn with_small_integers(mut self) -> Self {
        self.values.fill_with(|| f64::from(fastrand::i8(-3..=3)));
        self
    }

    pub fn span(&self, row: usize) -> Range<usize> {
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }

    pub fn typed<T: Element>(&self) -> Result<CsrMatrix<T>> {
        let values = Values::narrow(T::DTYPE, &self.values).into_vec();
        CsrMatrix::new(self.shape, self.offsets.clone(), self.columns.clone(), values)
    }

    pub fn same_bits(&self, other: &Self) -> bool {
        let bits = bytemuck::cast_slice::<f64, u64>;
        (self.shape, &self.offsets, &self.columns, bits(&self.values))
            == (other.shape, &other.offsets, &other.columns, bits(&other.values))
    }
}

impl<T: Element> From<CsrMatrix<T>> for Sparse {
    fn from(matrix: CsrMatrix<T>) -> Self {
        let shape = matrix.shape();
        let (offsets, columns, values) = matrix.into_parts();
        Self { shape, offsets, columns, values: Values::new(values).widen() }
    }
}

pub fn random_columns(width: usize, count: usize) -> Vec<usize> {
    (0..count).map(|_| fastrand::usize(..width)).collect()
}

/// Operands whose product has a row at, below and above each power of two of products, up to
/// `2^top`, and one between. Most rows of B have `length` entries, drawn by `column`.
pub fn ladder(top: u32, length: usize, width: usize, column: impl Fn() -> usize) -> [Sparse; 2] {
    let long_rows = (3 << top) / 2 / length + 1;
    let distinct = |count: usize| {
        let mut columns = std::collections::BTreeSet::new();
        while columns.len() < count {
            columns.insert(column());
        }
        columns.into_iter().collect()
    };
    // Rows of one entry make up each remainder, and the last row is empty.
    let lengths = std::iter::repeat_n(length, long_rows).chain(std::iter::repeat_n(1, length));
    let b = Sparse::from_rows(width, lengths.chain([0]).map(distinct));

    let mut products: Vec<usize> = (0..=top)
        .flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1, (3 << bit) / 4])
        .collect();
    fastrand::shuffle(&mut products);
    let rows = products.into_iter().map(|products| {
        let first = fastrand::usize(..long_rows);
        let long = (0..products / length).map(|step| (first + step) % long_rows);
        let empty = fastrand::bool().then_some(long_rows + length);
        long.chain(long_rows..long_rows + products % length).chain(empty).collect()
    });
    [Sparse::from_rows(b.shape[0], rows), b]
}
