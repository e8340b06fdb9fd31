//! Matrix Market: the forms that are read, the faults that are refused, and round trips.

use std::fmt::Write;
use std::io::Read;
use std::path::PathBuf;

use sparsefuse_core::{Element, bf16, f16};
use sparsefuse_formats::matrix_market::{self, BlockWriter, Compression};
use sparsefuse_formats::{FileError, Result};
use sparsefuse_ops_sparse::CsrMatrix;

fn parse(text: impl AsRef<[u8]>) -> Result<CsrMatrix<f64>> {
    matrix_market::read_from(text.as_ref())
}

fn file(kind: &str, body: &str) -> String {
    format!("%%MatrixMarket matrix {kind}\n{body}")
}

fn from_rows<const N: usize>(rows: &[[f64; N]]) -> CsrMatrix<f64> {
    let (mut offsets, mut columns, mut values) = (vec![0], Vec::new(), Vec::new());
    for row in rows {
        for (column, &value) in (0..).zip(row).filter(|(_, value)| **value != 0.0) {
            columns.push(column);
            values.push(value);
        }
        offsets.push(columns.len() as u64);
    }
    CsrMatrix::new([rows.len(), N], offsets, columns, values).unwrap()
}

fn written<T: Element>(matrix: &CsrMatrix<T>, compression: Compression) -> Vec<u8> {
    let mut bytes = Vec::new();
    matrix_market::write_to(&mut bytes, matrix, compression).unwrap();
    bytes
}

#[test]
fn every_spelling_gives_the_same_matrix() {
    let expected = from_rows(&[[1.0, 0.0, -25.0], [0.0, 3.0, 0.0]]);
    let plain = file("coordinate real general", "% note\n2 3 3\n1 1 1\n1 3 -25\n2 2 3\n");
    let spellings = [
        plain.to_uppercase(),
        plain.to_lowercase(),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace('\n', " \n\n\t \n  "),
        plain.replace(' ', "\t"),
        plain.replace("real", "integer"),
        plain.trim_end().to_owned(),
        format!("\u{FEFF}{plain}"),
        format!("\n{plain}% end"),
        file("coordinate real general", "2 3 3\n2 2 +3.\n1 3 -.25d2 % note\n01 1 1.0D+00\n"),
        file("coordinate real general", "2 3 4\n1 3 -20\n2 2 3e0\n1 1 1\n1 3 -5\n"),
        file("array real general", "2 3\n1\n0\n0\n3\n-25\n0\n"),
        plain,
    ];
    for text in spellings {
        assert_eq!(parse(&text).unwrap(), expected, "{text:?}");
    }
}

/// What editors, shells and compressors make of a file.
fn assert_resaved_forms_read_alike(text: &str) {
    let text = text.replace("\r\n", "\n");
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let all = |mut stream: Box<dyn Read + '_>| {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        bytes
    };
    let forms: [Vec<u8>; 10] = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        all(Box::new(flate2::read::GzEncoder::new(windows.as_bytes(), Default::default()))),
        all(Box::new(bzip2::read::BzEncoder::new(text.as_bytes(), Default::default()))),
        windows.clone().into(),
        text.replace('\n', "\r").into(),
        text.replace('\n', "\t\t\n\n  ").into(),
        text.replace(' ', "\t").into(),
        text.to_uppercase().into(),
        text.trim_end().into(),
    ];
    let expected = written(&parse(&text).unwrap(), Compression::None);
    for (index, form) in forms.iter().enumerate() {
        let found = parse(form).map(|matrix| written(&matrix, Compression::None));
        assert!(found.as_ref().is_ok_and(|found| *found == expected), "form {index}: {found:?}");
    }
}

#[test]
fn indices_of_every_length_read_alike_in_resaved_files() {
    let columns = (0..10).flat_map(|power| [10u32.pow(power), 4 * 10u32.pow(power) - 1]);
    let body: String = columns.clone().map(|column| format!("2 {column} {column}\n")).collect();
    let text = file("coordinate real general", &format!("% é\n2 4000000000 20\n{body}"));
    let matrix = parse(&text).unwrap();
    assert!(matrix.columns().iter().map(|column| column + 1).eq(columns.clone()));
    assert!(matrix.values().iter().copied().eq(columns.map(f64::from)));
    assert_resaved_forms_read_alike(&text);
}

#[test]
fn archives_are_named() {
    let tar = [&[0; 257][..], b"ustar"].concat();
    for (bytes, name) in [(&tar[..], "a tar archive"), (b"PK\x03\x04", "zip"), (b"\xFD7zXZ", "xz")]
    {
        assert!(parse(bytes).unwrap_err().to_string().contains(name));
    }
}

#[test]
fn symmetries_and_patterns_are_expanded() {
    let symmetric = from_rows(&[[1.0, 2.0, 0.0], [2.0, 0.0, 4.0], [0.0, 4.0, 5.0]]);
    let skew = from_rows(&[[0.0, -2.0, -3.0], [2.0, 0.0, -4.0], [3.0, 4.0, 0.0]]);
    let pattern = from_rows(&[[1.0, 1.0], [1.0, 0.0]]);
    for (kind, body, expected) in [
        ("coordinate real symmetric", "3 3 4\n1 1 1\n2 1 2\n2 3 4\n3 3 5", &symmetric),
        ("array integer symmetric", "3 3\n1\n2\n0\n0\n4\n5", &symmetric),
        ("coordinate real skew-symmetric", "3 3 3\n2 1 2\n3 1 3\n3 2 4", &skew),
        ("array real skew-symmetric", "3 3\n2\n3\n4", &skew),
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1", &pattern),
    ] {
        assert_eq!(&parse(file(kind, body)).unwrap(), expected, "{kind}");
    }
}

#[test]
fn faults_are_refused_with_their_line_and_cause() {
    let real = "coordinate real general";
    for (kind, body, expected) in [
        (real, "2 2 2\n1 1 1\n", "line 3: the file is truncated after 1 of its 2"),
        (real, "2 2 2\n1 1 1\n2 2", "line 4: found the end of the line, expected a real"),
        (real, "2 2 1\n1 1 1\n\n2 2 1\n", "line 5: more entries than the 1"),
        (real, "2 2 1\n0 1 1\n", "line 3: found `0`, expected a row from 1 to 2"),
        (real, "2 2 1\n1 3 1\n", "line 3: found `3`, expected a column from 1 to 2"),
        (real, "2 2 1\n1 18446744073709551617 1\n", "expected a column"),
        (real, "2 2 1\n1 1.5 1\n", "line 3: found `1.5`, expected a column"),
        (real, "2 2 1\n1 1 1,5\n", "line 3: found `1,5`, expected a real"),
        (real, "2 2 1\n1 1 1 2\n", "line 3: found `2`, expected the end of the entry"),
        (real, "2 2 1000000000000000000\n1 1 1\n", "of its 1000000000000000000 entries"),
        (real, "5000000000 2 0\n", "line 2: found `5000000000`, expected a number of rows"),
        (real, "4000000000 2 1\n1 1 1\n", "line 2: found 4000000000 rows"),
        (real, "% only a comment\n", "line 3: found the end of the file"),
        ("array real general", "4000000000 4000000000\n1\n", "line 2: the header claims"),
        ("coordinate integer general", "1 1 1\n1 1 0.5", "line 3: found `0.5`"),
        ("coordinate real symmetric", "2 3 0\n", "line 2: found 2 × 3, expected a square"),
        ("coordinate complex general", "1 1 1\n1 1 1 0", "line 1: found `complex`"),
    ] {
        let message = parse(file(kind, body)).unwrap_err().to_string();
        assert!(message.contains(expected), "{body:?} gave {message}");
        // A line that is far enough from the end is first tried in one piece.
        let padded = parse(file(kind, body) + "\n        ").unwrap_err().to_string();
        assert_eq!(padded.split_once(':').unwrap().1, message.split_once(':').unwrap().1);
    }
    let endless_line = matrix_market::read_from::<f64>(std::io::repeat(0)).unwrap_err();
    assert!(endless_line.to_string().contains("a line of over"));
}

#[test]
fn a_claim_that_the_file_cannot_hold_is_refused_at_the_header() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absurd.mtx");
    std::fs::write(&path, file("coordinate real general", "2 2 1000000000000000000\n")).unwrap();
    let message = matrix_market::read::<f64>(&path).unwrap_err().to_string();
    assert!(message.contains("absurd.mtx: line 2: the header claims"), "{message}");
}

#[test]
fn lines_are_counted_across_blocks() {
    const ENTRIES: u64 = 400_000;
    for line_end in ["\n", "\r\n", "\r"] {
        let mut body = format!("999 999 {ENTRIES}\n");
        (0..=ENTRIES).for_each(|entry| writeln!(body, "{} 7 1", entry % 999 + 1).unwrap());
        let text = file("coordinate real general", &body).replace('\n', line_end);
        assert!(matches!(parse(text), Err(FileError::Line { line, .. }) if line == ENTRIES + 3));
    }
}

fn random_bits<T: Element>(rows: usize, seed: u64) -> CsrMatrix<T> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut offsets, mut columns) = (vec![0], Vec::new());
    for _ in 0..rows {
        let spacing = random.u32(1..1 << 24);
        columns.extend((0..random.u32(0..60)).map(|entry| u32::MAX - 1 - entry * spacing));
        offsets.push(columns.len() as u64);
    }
    let mut values = vec![T::default(); columns.len()];
    random.fill(bytemuck::cast_slice_mut(&mut values));
    let special =
        [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 5e-324, -7.0, 2147483648.0];
    values.iter_mut().zip(special).for_each(|(value, special)| *value = T::from_f64(special));
    CsrMatrix::new([rows, u32::MAX as usize], offsets, columns, values).unwrap()
}

fn assert_round_trip<T: Element>(rows: usize, compression: Compression) {
    let matrix = random_bits::<T>(rows, 1);
    let copy = matrix_market::read_from::<T>(&written(&matrix, compression)[..]).unwrap();
    assert_eq!(copy.shape(), matrix.shape());
    assert!(copy.offsets() == matrix.offsets() && copy.columns() == matrix.columns());
    for (copy, value) in copy.values().iter().zip(matrix.values()) {
        let (copy, value) = (copy.to_f64(), value.to_f64());
        assert!(copy.to_bits() == value.to_bits() || copy.is_nan() && value.is_nan(), "{value}");
    }
}

#[test]
fn values_round_trip_bit_for_bit() {
    assert_round_trip::<f64>(10_000, Compression::None);
    assert_round_trip::<f32>(2000, Compression::Gzip);
    assert_round_trip::<f16>(500, Compression::None);
    assert_round_trip::<bf16>(500, Compression::Gzip);
    assert_round_trip::<f64>(0, Compression::Gzip);
}

#[test]
fn damaged_gzip_is_refused() {
    let mut bytes = written(&random_bits::<f64>(20, 2), Compression::Gzip);
    assert!(parse(&bytes).is_ok());
    (1..bytes.len())
        .step_by(97)
        .for_each(|cut| assert!(parse(&bytes[..bytes.len() - cut]).is_err()));
    let checksum = bytes.len() - 6;
    bytes[checksum] ^= 1;
    assert!(parse(&bytes).is_err());
}

/// Compares with SciPy's reading of each file, as `mtx-format/INDEX.tsv` records it.
#[test]
fn public_files_read_as_in_scipy_or_are_refused() {
    let Some(data) = std::env::var_os("SPARSEFUSE_DATA") else {
        return eprintln!("skipped: SPARSEFUSE_DATA is not set");
    };
    let folder = PathBuf::from(data).join("mtx-format");
    let index = std::fs::read_to_string(folder.join("INDEX.tsv")).unwrap();
    assert!(index.lines().count() > 1);
    for record in index.lines().skip(1) {
        let record: Vec<_> = record.split('\t').collect();
        let [name, _, _, _, rows, columns, nnz, sum, _, field, _, scipy_error, ..] = record[..]
        else {
            panic!("short record {record:?}");
        };
        match matrix_market::read::<f64>(folder.join(name)) {
            // SciPy refuses lines that end in a bare CR.
            Ok(_) if !scipy_error.is_empty() => {
                assert!(name.ends_with("windows_newlines.mtx"), "{name}")
            }
            Ok(matrix) => {
                let bytes = std::fs::read(folder.join(name)).unwrap();
                if name.ends_with(".mtx") {
                    assert_resaved_forms_read_alike(&String::from_utf8_lossy(&bytes));
                }
                assert_eq!(
                    matrix.shape().map(|extent| extent.to_string()),
                    [rows, columns],
                    "{name}"
                );
                assert_eq!(matrix.nnz().to_string(), nnz, "{name}");
                let (ours, sum): (f64, f64) = (matrix.values().iter().sum(), sum.parse().unwrap());
                assert!(ours == sum || (ours - sum).abs() < 1e-9, "{name}: {ours}");
            }
            Err(error) => {
                let may_fail =
                    field == "complex" || name.starts_with("invalid/") || !scipy_error.is_empty();
                assert!(may_fail, "{error}");
            }
        }
    }
}

#[test]
fn a_large_file_reads_alike_in_any_order() {
    let (mut random, side) = (fastrand::Rng::with_seed(5), 5000);
    let mut entries: Vec<_> = (0..200_000)
        .map(|_| {
            let row = random.u32(1..side);
            (row, random.u32(0..row), f64::from(random.i8(..)))
        })
        .collect();
    for sorted in [false, true] {
        if sorted {
            entries.sort_by_key(|&(row, column, _)| (row, column));
        }
        let mut body = format!("{side} {side} {}\n", entries.len());
        for (row, column, value) in &entries {
            writeln!(body, "{} {} {value}", row + 1, column + 1).unwrap();
        }
        for (symmetry, sign) in [("general", None), ("skew-symmetric", Some(-1.0))] {
            let mirrors = entries
                .iter()
                .filter_map(|&(row, column, value)| Some((column, row, sign? * value)));
            let (rows, columns, values): (Vec<_>, Vec<_>, Vec<_>) =
                entries.iter().copied().chain(mirrors).collect();
            let expected = CsrMatrix::from_triplets([side as usize; 2], &rows, &columns, &values);
            let text = file(&format!("coordinate real {symmetry}"), &body);
            assert!(parse(text).unwrap() == expected.unwrap(), "{symmetry}, sorted: {sorted}");
        }
    }
}

#[test]
fn blocks_must_add_up_to_the_header() {
    let unfinished = BlockWriter::new(Vec::new(), [2, 2], 1, Compression::None).unwrap().finish();
    let message = unfinished.unwrap_err().to_string();
    assert!(message.contains("found 0 rows with 0 entries, expected 2 rows with 1"), "{message}");
}
