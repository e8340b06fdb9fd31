//! Turns each of SciPy's five stored formats into CSR, as its `tocsr` does.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use sparsefuse_core::{Element, try_filled};
use sparsefuse_ops_sparse::CsrMatrix;

use super::archive::{Archive, Array};
use crate::error::{naming, reserve};
use crate::limits::check_rows;
use crate::{FileError, Result};

/// Reads a `csr`, `csc`, `coo`, `bsr` or `dia` matrix of floats, integers or bools.
///
/// Repeated entries are summed. Stored zeros stay, except in `dia`.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("file");
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// npz::write(&path, &matrix, Compression::Deflate)?;
/// assert_eq!(npz::read::<f64>(&path)?, matrix);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read<T: Element>(path: impl AsRef<Path>) -> Result<CsrMatrix<T>> {
    naming(path.as_ref(), || read_from(BufReader::new(File::open(&path)?)))
}

/// As [`read`], from anything that can seek.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// # use sparsefuse_formats::npz::{self, BlockWriter, Compression};
/// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
/// let mut bytes = Vec::new();
/// npz::write_to(&mut bytes, &matrix, Compression::None)?;
/// assert_eq!(npz::read_from::<f64>(std::io::Cursor::new(bytes))?, matrix);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read_from<T: Element>(mut source: impl Read + Seek) -> Result<CsrMatrix<T>> {
    let archive = &mut Archive::new(&mut source)?;
    let format = archive.word("format")?;
    let (from_arrays, axes): (fn(&mut Archive, _, _) -> _, _) = match format.as_str() {
        "csr" => (from_csr::<T>, 1),
        "csc" => (from_csc, 1),
        "coo" => (from_coo, 1),
        "dia" => (from_dia, 2),
        "bsr" => (from_bsr, 3),
        _ => return Err(unexpected(format!("format `{format}`"), "csr, csc, coo, bsr or dia")),
    };
    let shape = match archive.indices::<u32>("shape", 1)?.elements[..] {
        [rows, columns] => [rows as usize, columns as usize],
        ref other => return Err(unexpected(format!("{} axes", other.len()), "a matrix")),
    };
    let data = archive.values("data", axes)?;
    // CSR's file holds an offset for each row already.
    if format != "csr" {
        check_rows(shape[0] as u64, data.elements.len() as u64).map_err(FileError::Format)?;
    }
    let is_bool = data.header.kind == 'b';
    let matrix = from_arrays(archive, shape, data)?;
    if !is_bool {
        return Ok(matrix);
    }
    // True and true add up to true.
    let (offsets, columns, mut values) = matrix.into_parts();
    values.iter_mut().for_each(|value| *value = T::from_f64(value.to_f64().min(1.0)));
    Ok(CsrMatrix::new(shape, offsets, columns, values)?)
}

fn unexpected(found: String, expected: &str) -> FileError {
    FileError::Format(format!("found {found}, expected {expected}"))
}

/// `indptr` and `indices`, with `values` beside them. SciPy ignores what follows the last row.
fn compressed<T: Element>(
    archive: &mut Archive,
    shape: [usize; 2],
    mut values: Vec<T>,
) -> Result<CsrMatrix<T>> {
    let offsets = archive.indices::<u64>("indptr", 1)?.elements;
    let mut columns = archive.indices("indices", 1)?.elements;
    let nnz = offsets.last().map_or(0, |&end| usize::try_from(end).unwrap_or(usize::MAX));
    columns.truncate(nnz);
    values.truncate(nnz);
    Ok(CsrMatrix::new(shape, offsets, columns, values)?)
}

fn from_csr<T: Element>(
    archive: &mut Archive,
    shape: [usize; 2],
    data: Array<T>,
) -> Result<CsrMatrix<T>> {
    compressed(archive, shape, data.elements)
}

fn from_csc<T: Element>(
    archive: &mut Archive,
    [rows, columns]: [usize; 2],
    data: Array<T>,
) -> Result<CsrMatrix<T>> {
    Ok(compressed(archive, [columns, rows], data.elements)?.transpose()?)
}

fn from_coo<T: Element>(
    archive: &mut Archive,
    shape: [usize; 2],
    data: Array<T>,
) -> Result<CsrMatrix<T>> {
    let (rows, columns): (Vec<u32>, _) = if archive.has("coords") {
        let coords = archive.indices::<u32>("coords", 2)?;
        let [2, len] = coords.header.shape[..] else {
            return Err(unexpected(format!("coords of shape {:?}", coords.header.shape), "2 rows"));
        };
        let mut axes = (try_filled(0, len)?, try_filled(0, len)?);
        for entry in 0..len {
            (axes.0[entry], axes.1[entry]) = (coords.at([0, entry]), coords.at([1, entry]));
        }
        axes
    } else {
        (archive.indices("row", 1)?.elements, archive.indices("col", 1)?.elements)
    };
    Ok(CsrMatrix::from_triplets(shape, &rows, &columns, &data.elements)?)
}

/// The entries of a matrix, in any order.
#[derive(Default)]
struct Triplets<T>(Vec<u32>, Vec<u32>, Vec<T>);

impl<T: Element> Triplets<T> {
    fn with_room(len: usize) -> Result<Self> {
        let mut triplets = Self::default();
        reserve(&mut triplets.0, len)?;
        reserve(&mut triplets.1, len)?;
        reserve(&mut triplets.2, len)?;
        Ok(triplets)
    }

    fn push(&mut self, row: usize, column: usize, value: T) {
        self.0.push(row as u32);
        self.1.push(column as u32);
        self.2.push(value);
    }

    fn into_matrix(self, shape: [usize; 2]) -> Result<CsrMatrix<T>> {
        Ok(CsrMatrix::from_triplets(shape, &self.0, &self.1, &self.2)?)
    }
}

/// Row `d` of the data is the diagonal `offsets[d]` to the right of the main one, indexed by column.
fn from_dia<T: Element>(
    archive: &mut Archive,
    shape: [usize; 2],
    data: Array<T>,
) -> Result<CsrMatrix<T>> {
    let offsets = archive.indices::<i64>("offsets", 1)?.elements;
    if offsets.len() != data.header.shape[0] {
        return Err(unexpected(format!("{} offsets", offsets.len()), "one for each diagonal"));
    }
    let mut triplets = Triplets::with_room(data.elements.len())?;
    for (diagonal, offset) in offsets.into_iter().enumerate() {
        for column in 0..shape[1].min(data.header.shape[1]) {
            let (row, value) =
                ((column as i64).saturating_sub(offset), data.at([diagonal, column]));
            if (0..shape[0] as i64).contains(&row) && value.to_f64() != 0.0 {
                triplets.push(row as usize, column, value);
            }
        }
    }
    triplets.into_matrix(shape)
}

/// CSR whose entries are dense blocks.
fn from_bsr<T: Element>(
    archive: &mut Archive,
    shape: [usize; 2],
    data: Array<T>,
) -> Result<CsrMatrix<T>> {
    let [count, height, width] = [0, 1, 2].map(|axis| data.header.shape[axis]);
    if shape[0].checked_rem(height) != Some(0) || shape[1].checked_rem(width) != Some(0) {
        return Err(unexpected(format!("blocks of {height} × {width}"), "them to tile the matrix"));
    }
    let offsets = archive.indices::<usize>("indptr", 1)?.elements;
    let columns = archive.indices::<usize>("indices", 1)?.elements;
    let listed = offsets.last().and_then(|&end| columns.get(..end)).filter(|listed| {
        listed.len() <= count && listed.iter().all(|&column| column < shape[1] / width)
    });
    if listed.is_none() || offsets.len() != shape[0] / height + 1 || !offsets.is_sorted() {
        return Err(unexpected("blocks out of range".into(), "rising offsets and valid columns"));
    }
    let mut triplets = Triplets::with_room(data.elements.len())?;
    for (row, &[start, end]) in offsets.array_windows().enumerate() {
        for (block, column) in (start..).zip(&columns[start..end]) {
            for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
                triplets.push(row * height + y, column * width + x, data.at([block, y, x]));
            }
        }
    }
    triplets.into_matrix(shape)
}
