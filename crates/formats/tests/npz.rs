//! SciPy's .npz: every stored format, the faults that are refused, and round trips.
//! `tests/python/check_npz.py` at the repository's root compares with SciPy itself.

mod arrays;

use std::io::Cursor;

use arrays::{archive, npy, samples};
use sparsefuse_core::{Element, bf16};
use sparsefuse_formats::npz::{self, Compression};
use sparsefuse_ops_sparse::CsrMatrix;

fn parse(bytes: impl AsRef<[u8]>) -> Result<CsrMatrix<f64>, String> {
    npz::read_from(Cursor::new(bytes.as_ref())).map_err(|error| error.to_string())
}

fn expected<T: Element>() -> CsrMatrix<T> {
    let values = [1.0, -25.0, 3.0].map(T::from_f64);
    CsrMatrix::from_triplets([2, 3], &[0, 0, 1], &[0, 2, 1], &values).unwrap()
}

/// The `csr` sample with one array replaced.
fn with(name: &'static str, array: Vec<u8>) -> Vec<u8> {
    let mut arrays = samples().swap_remove(0);
    arrays.retain(|old| old.0 != name);
    arrays.extend((!array.is_empty()).then_some((name, array)));
    archive(&arrays)
}

#[test]
fn every_format_gives_the_same_matrix() {
    for (index, arrays) in samples().iter().enumerate() {
        assert_eq!(parse(archive(arrays)), Ok(expected()), "sample {index}");
    }
    assert_eq!(parse(include_bytes!("fixtures/scipy-csc.npz")), Ok(expected()));
}

#[test]
fn repeated_bools_add_up_to_one() {
    let mut coo = samples().swap_remove(2);
    coo[2] = ("data", npy("|b1", "4,", &[1u8, 1, 0, 1]));
    assert_eq!(parse(archive(&coo)).unwrap().values(), [0.0, 1.0, 1.0]);
}

#[test]
fn faults_are_refused_with_their_cause() {
    for (name, array, cause) in [
        ("format", vec![], "no array `format`"),
        ("format", npy("|S3", "", b"lil"), "format `lil`"),
        ("shape", npy("<i8", "1,", &[3i64]), "1 axes, expected a matrix"),
        ("shape", npy("<i8", "2,", &[2i64, 1 << 40]), "`shape`: found 1099511627776"),
        ("data", npy("<c8", "3,", &[0f32; 6]), "`data`: found complex"),
        ("data", npy("|O", "3,", b"pickle"), "expected an array of numbers"),
        ("data", npy("<f8", "1000000000000000000,", &[1.0]), "more than the file holds"),
        ("data", npy("<f8", "2,", &[1.0; 3]), "more than its 2 elements"),
        ("data", npy("<f8", "2,", &[1.0; 2]), "as many as columns"),
        ("indices", npy("<i4", "3,", &[0, -1, 1]), "`indices`: found -1"),
        ("indices", npy("<i4", "3,", &[0, 3, 1]), "column 3 in row 0"),
        ("indices", npy("<f8", "3,", &[0.0; 3]), "expected integers"),
        ("indptr", npy("<i4", "3,", &[0, 4, 3]), "row 0"),
    ] {
        let message = parse(with(name, array)).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    let mut tall = samples().swap_remove(2);
    tall[1] = ("shape", npy("<i8", "2,", &[4_000_000_000i64, 3]));
    assert!(parse(archive(&tall)).unwrap_err().contains("found 4000000000 rows"));
}

#[test]
fn a_damaged_archive_is_refused() {
    let mut bytes = archive(&samples()[0]);
    (0..bytes.len()).for_each(|len| assert!(parse(&bytes[..len]).is_err()));
    let value = bytes.windows(8).position(|bytes| bytes == (-25f64).to_le_bytes()).unwrap();
    bytes[value] ^= 1;
    assert!(parse(bytes).unwrap_err().contains("checksum"));
}

fn assert_round_trip<T: Element + PartialEq>(matrix: CsrMatrix<T>) {
    for compression in [Compression::None, Compression::Deflate] {
        let mut bytes = Vec::new();
        npz::write_to(&mut bytes, &matrix, compression).unwrap();
        assert!(npz::read_from::<T>(Cursor::new(bytes)).unwrap() == matrix);
    }
}

#[test]
fn matrices_round_trip() {
    assert_round_trip(expected::<f32>());
    assert_round_trip(expected::<bf16>());
    assert_round_trip(CsrMatrix::<f64>::new([0, 0], vec![0], vec![], vec![]).unwrap());
    let columns: Vec<_> = (0..70_000).map(|entry| u32::MAX - 1 - 3 * entry).collect();
    let values = columns.iter().map(|&column| f64::from(column).sqrt()).collect();
    let shape = [2, u32::MAX as usize];
    assert_round_trip(CsrMatrix::new(shape, vec![0, 70_000, 70_000], columns, values).unwrap());
}
