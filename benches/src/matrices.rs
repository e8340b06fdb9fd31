//! The SpGEMM inputs: seeded families, and Matrix Market files.

use std::ops::Range;
use std::path::PathBuf;

use fastrand::Rng;
use serde::Deserialize;
use sparsefuse::prelude::*;

use crate::Result;

/// Where a matrix comes from.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "family", rename_all = "snake_case")]
pub enum Source {
    /// A regular grid whose points are coupled to their neighbours.
    Stencil {
        /// Points along each axis.
        side: usize,
        /// The number of axes.
        axes: u32,
        /// Whether diagonal neighbours count: 9 or 27 points in place of 5 or 7.
        diagonals: bool,
    },
    /// A square matrix with columns drawn uniformly.
    Uniform {
        /// The number of rows.
        rows: usize,
        /// Draws for each row.
        per_row: usize,
    },
    /// A power-law graph, with the Graph500 quadrant weights.
    Rmat {
        /// There are `2^scale` rows.
        scale: u32,
        /// Edges drawn for each row, on average.
        per_row: usize,
    },
    /// Short rows with columns drawn uniformly, and a few that are nearly dense, as in circuits and
    /// linear programs.
    Hubs {
        /// Rows and columns.
        shape: [usize; 2],
        /// Draws for each short row.
        per_row: usize,
        /// The number of long rows, which are evenly spaced.
        hubs: usize,
        /// The share of the columns that a long row has.
        density: f64,
    },
    /// Each row draws its columns from a window: around the diagonal, or a block on it.
    Local {
        /// The number of rows.
        rows: usize,
        /// Draws for each row.
        per_row: usize,
        /// The window's columns.
        width: usize,
        /// Whether the window moves in steps of its width.
        blocks: bool,
    },
    /// Any shape, with columns drawn uniformly.
    Oblong {
        /// The rows and the columns.
        shape: [usize; 2],
        /// Draws for each row.
        per_row: usize,
    },
    /// Trigram TF-IDF vectors of made-up company names. These have their own values.
    Names {
        /// The number of rows.
        count: usize,
    },
    /// Each edge of an undirected graph once, from its higher end, with the value 1.
    LowerTriangle {
        /// The graph's edges, in either direction.
        of: Box<Source>,
    },
    /// A Matrix Market file.
    File {
        /// Plain or gzipped.
        path: PathBuf,
    },
}

impl Source {
    /// Most get values from 0.5 to 1.5. No sum cancels, so every library keeps the same entries.
    pub fn matrix(&self) -> Result<CsrMatrix<f64>> {
        let mut random = Rng::with_seed(1);
        let pattern = match *self {
            Self::Stencil { side, axes, diagonals } => stencil(side, axes, diagonals)?,
            Self::Uniform { rows, per_row } => {
                drawn([rows, rows], &mut random, |_| (per_row, 0..rows))?
            }
            Self::Local { rows, per_row, width, blocks } => {
                drawn([rows, rows], &mut random, |row| {
                    let start =
                        if blocks { row - row % width } else { row.saturating_sub(width / 2) };
                    (per_row, start..rows.min(start + width))
                })?
            }
            Self::Oblong { shape, per_row } => {
                drawn(shape, &mut random, |_| (per_row, 0..shape[1]))?
            }
            Self::Rmat { scale, per_row } => rmat(scale, per_row, &mut random)?,
            Self::Hubs { shape: [rows, width], per_row, hubs, density } => {
                by_rows([rows, width], |row, columns| {
                    if (row * hubs + rows / 2) % rows < hubs {
                        columns.extend((0..width as u32).filter(|_| random.f64() < density));
                    } else {
                        columns.extend((0..per_row).map(|_| random.usize(..width) as u32));
                    }
                })?
            }
            Self::Names { count } => {
                let [vectors] = crate::tf_idf::vectors([&crate::made_up::names(count)])?;
                return converted(vectors);
            }
            Self::LowerTriangle { ref of } => return lower_triangle(&of.matrix()?),
            Self::File { ref path } => sparsefuse::formats::matrix_market::read(path)?,
        };
        let shape = pattern.shape();
        let (offsets, columns, mut values) = pattern.into_parts();
        values.fill_with(|| 0.5 + random.f64());
        Ok(CsrMatrix::new(shape, offsets, columns, values)?)
    }
}

/// The same matrix in another element type.
pub fn converted<T: Element, U: Element>(matrix: CsrMatrix<T>) -> Result<CsrMatrix<U>> {
    let shape = matrix.shape();
    let (offsets, columns, values) = matrix.into_parts();
    let values = values.into_iter().map(|value| U::from_f64(value.to_f64())).collect();
    Ok(CsrMatrix::new(shape, offsets, columns, values)?)
}

fn lower_triangle(graph: &CsrMatrix<f64>) -> Result<CsrMatrix<f64>> {
    let both_ways = [graph, &graph.transpose()?];
    square(graph.shape()[0].max(graph.shape()[1]), |row, columns| {
        let mut lower = Vec::new();
        for matrix in both_ways {
            if let Some(&[start, end]) = matrix.offsets().get(row..row + 2) {
                lower.extend(
                    matrix.columns()[start as usize..end as usize]
                        .iter()
                        .filter(|&&column| (column as usize) < row),
                );
            }
        }
        lower.sort_unstable();
        lower.dedup();
        columns.append(&mut lower);
    })
}

/// `draws` says how many columns a row draws, and from where.
fn drawn(
    shape: [usize; 2],
    random: &mut Rng,
    draws: impl Fn(usize) -> (usize, Range<usize>),
) -> Result<CsrMatrix<f64>> {
    by_rows(shape, |row, columns| {
        let (count, window) = draws(row);
        columns.extend((0..count).map(|_| random.usize(window.clone()) as u32));
    })
}

fn square(rows: usize, push_row: impl FnMut(usize, &mut Vec<u32>)) -> Result<CsrMatrix<f64>> {
    by_rows([rows, rows], push_row)
}

fn by_rows(
    shape: [usize; 2],
    mut push_row: impl FnMut(usize, &mut Vec<u32>),
) -> Result<CsrMatrix<f64>> {
    let (mut offsets, mut columns) = (vec![0], Vec::new());
    for row in 0..shape[0] {
        push_row(row, &mut columns);
        offsets.push(columns.len() as u64);
    }
    let values = vec![1.0; columns.len()];
    Ok(CsrMatrix::new(shape, offsets, columns, values)?)
}

fn stencil(side: usize, axes: u32, diagonals: bool) -> Result<CsrMatrix<f64>> {
    square(side.pow(axes), |point, columns| {
        let first = columns.len();
        columns.push(point as u32);
        for stride in (0..axes).map(|axis| side.pow(axis)) {
            let place = point / stride % side;
            for from in first..if diagonals { columns.len() } else { first + 1 } {
                let (from, stride) = (columns[from], stride as u32);
                columns.extend((place > 0).then(|| from - stride));
                columns.extend((place + 1 < side).then(|| from + stride));
            }
        }
    })
}

fn rmat(scale: u32, per_row: usize, random: &mut Rng) -> Result<CsrMatrix<f64>> {
    let mut rows = vec![Vec::new(); 1 << scale];
    for _ in 0..per_row << scale {
        let (row, column) = (0..scale).fold((0, 0), |(row, column), _| match random.u8(..100) {
            0..57 => (2 * row, 2 * column),
            57..76 => (2 * row, 2 * column + 1),
            76..95 => (2 * row + 1, 2 * column),
            _ => (2 * row + 1, 2 * column + 1),
        });
        rows[row].push(column);
    }
    square(rows.len(), |row, columns| columns.append(&mut rows[row]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stencils_have_the_textbook_number_of_entries() {
        let nnz =
            |axes, diagonals| Source::Stencil { side: 6, axes, diagonals }.matrix().unwrap().nnz();
        assert_eq!(nnz(2, false), 5 * 36 - 4 * 6);
        assert_eq!(nnz(3, true), (3 * 6 - 2usize).pow(3));
    }
}
