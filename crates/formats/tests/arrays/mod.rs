//! NumPy arrays and archives of them, made without the writer under test.

use std::io::{Cursor, Write};

use bytemuck::{Pod, cast_slice};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

pub type Arrays = Vec<(&'static str, Vec<u8>)>;

/// A `shape` that ends in `F` is in Fortran order.
pub fn npy<P: Pod>(descr: &str, shape: &str, elements: &[P]) -> Vec<u8> {
    let (shape, order) = shape.strip_suffix('F').map_or((shape, "False"), |shape| (shape, "True"));
    let text = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
    let len = (text.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &len[..], text.as_bytes(), cast_slice(elements)].concat()
}

pub fn archive(arrays: &Arrays) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for (name, array) in arrays {
        zip.start_file(format!("{name}.npy"), stored).unwrap();
        zip.write_all(array).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// [[1, 0, -25], [0, 3, 0]] as `csr`, `csc`, `coo` in both layouts, `dia` and `bsr`.
pub fn samples() -> Vec<Arrays> {
    let sample = |format: &[u8; 3], rest: &[(&'static str, Vec<u8>)]| {
        let start = [("format", npy("|S3", "", format)), ("shape", npy("<i8", "2,", &[2i64, 3]))];
        [&start, rest].concat()
    };
    let rows =
        [("indptr", npy("<i4", "3,", &[0, 2, 3])), ("indices", npy("<i4", "3,", &[2, 0, 1]))];
    let by_rows = |data| [&rows[..], &[("data", data)]].concat();
    let csc = [
        ("indptr", npy(">i8", "4,", &[0i64, 1, 2, 3].map(i64::to_be))),
        ("indices", npy("<u2", "4,", &[0u16, 1, 0, 9])),
        ("data", npy("<f4", "4,", &[1f32, 3.0, -25.0, 7.0])),
    ];
    let repeated = ("data", npy("|i1", "4,", &[-20i8, 3, 1, -5]));
    let (row, col) = (npy("<i4", "4,", &[0, 1, 0, 0]), npy("<i8", "4,", &[2i64, 1, 0, 2]));
    let coords = npy("<i4", "2, 4", &[0, 1, 0, 0, 2, 1, 0, 2]);
    let dia = [
        ("offsets", npy("<i4", "2,", &[0, 2])),
        ("data", npy("<i8", "2, 3F", &[1i64, 9, 3, 9, 9, -25])),
    ];
    vec![
        sample(b"csr", &by_rows(npy("<f8", "3,", &[-25.0, 1.0, 3.0]))),
        sample(b"csc", &csc),
        sample(b"coo", &[repeated.clone(), ("row", row), ("col", col)]),
        sample(b"coo", &[repeated, ("coords", coords)]),
        sample(b"dia", &dia),
        sample(b"bsr", &by_rows(npy("<i2", "3, 1, 1", &[-25i16, 1, 3]))),
    ]
}
