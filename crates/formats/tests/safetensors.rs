//! Safetensors: dense tensors, the on-disk 2:4 layout, and damaged files.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use sparsefuse_core::{DType, Element, bf16, f16};
use sparsefuse_formats::safetensors::{Metadata, Reader, TensorSpec, Writer, save_sparse24};
use sparsefuse_ops_sparse::Sparse24Matrix;
use sparsefuse_ops_sparse::reference::prune24;
use tempfile::TempDir;

const VERSION_1: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sparse24-v1.safetensors");

fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.safetensors");
    (folder, path)
}

/// What the version 1 fixture holds, under the name `layer.weight`.
fn fixture_weights() -> Sparse24Matrix<f32> {
    let rows = [
        [1.0, -3.0, 2.0, 0.5, 0.1, 0.2, 0.3, 0.4, 0.0, 9.0, 0.0, 8.0],
        [4.0, 1.0, -5.0, 3.0, 0.0, 0.0, 0.0, 0.0, 7.0, 0.0, 0.0, 6.0],
    ];
    prune24(rows.as_flattened(), [2, 12]).unwrap()
}

/// The error from the fixture with its only `from` replaced by `to`.
fn error_after_edit(from: &[u8], to: &[u8]) -> String {
    let (_folder, path) = scratch();
    let mut bytes = fs::read(VERSION_1).unwrap();
    let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
    bytes.splice(at..at + from.len(), to.iter().copied());
    fs::write(&path, bytes).unwrap();
    Reader::open(&path).and_then(|file| file.read_sparse24::<f32>("layer")).unwrap_err().to_string()
}

#[test]
fn version_1_files_stay_readable_and_are_what_is_written() {
    let file = Reader::open(VERSION_1).unwrap();
    assert_eq!(file.sparse24_layers(), ["layer"]);
    assert_eq!(file.read_sparse24::<f32>("layer.weight").unwrap(), fixture_weights());

    let (_folder, path) = scratch();
    save_sparse24(&path, &[("layer.weight", &fixture_weights())]).unwrap();
    assert_eq!(fs::read(path).unwrap(), fs::read(VERSION_1).unwrap());
}

#[test]
fn the_layout_is_that_of_compressed_tensors() {
    let bytes = fs::read(VERSION_1).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let values = [-3.0f32, 2.0, 0.3, 0.4, 9.0, 8.0, 4.0, -5.0, 0.0, 0.0, 7.0, 6.0];
    for (name, dtype, shape, data) in [
        ("layer.shape", "I64", [2, 1], bytemuck::bytes_of(&[2i64, 12])),
        ("layer.compressed", "F32", [2, 6], bytemuck::bytes_of(&values)),
        ("layer.bitmask", "U8", [2, 2], &[0xC6, 0x0A, 0x35, 0x09]),
    ] {
        let tensor = file.tensor(name).unwrap();
        assert_eq!(
            (&*tensor.dtype().to_string(), tensor.shape(), tensor.data()),
            (dtype, &shape[..], data)
        );
    }
}

fn assert_round_trip<T: Element>(path: &Path, shape: [usize; 2]) {
    let mut random = fastrand::Rng::with_seed(1);
    let dense: Vec<_> = (0..shape[0] * shape[1]).map(|_| T::from_f64(random.f64() - 0.5)).collect();
    let weights = prune24(&dense, shape).unwrap();
    save_sparse24(path, &[("a", &weights), ("b.weight", &weights)]).unwrap();
    assert_eq!(Reader::open(path).unwrap().read_sparse24::<T>("b").unwrap(), weights);
}

#[test]
fn packed_weights_of_any_width_round_trip() {
    let (_folder, path) = scratch();
    for shape in [[0, 8], [3, 0], [1, 1], [3, 6], [5, 33], [70, 132], [2, 64]] {
        assert_round_trip::<bf16>(&path, shape);
        assert_round_trip::<f64>(&path, shape);
    }
}

#[test]
fn damaged_packed_weights_are_refused_with_their_cause() {
    for (from, to, expected) in [
        (&br#"version":"1""#[..], &br#"version":"2""#[..], "format version 2, expected at most 1"),
        (&[0xC6, 0x0A, 0x35], &[0xC6, 0x0A, 0x75], "in row 1, group 1"),
        (&[0xC6, 0x0A], &[0xC6, 0x3A], "0 past the last group"),
        (&12i64.to_le_bytes(), &16i64.to_le_bytes(), "expected F32 [2, 8]"),
        (&12i64.to_le_bytes(), &(-12i64).to_le_bytes(), "negative"),
        (&12i64.to_le_bytes(), &i64::MAX.to_le_bytes(), "memory can index"),
        (b"F32", br"F\n", "unknown variant `F\u{FFFD}`"),
        (b"F32", b"I32", "as I32 [2, 6], expected F32"),
        (&[0x35, 0x09], &[0x35], "found 67 bytes of data, expected 68"),
        (&[0, 0, 0, b'{'], &[0, 0, 1, b'{'], "claims a header of"),
    ] {
        let message = error_after_edit(from, to);
        assert!(message.contains("test.safetensors: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn tensors_at_odd_offsets_have_the_same_values() {
    let header = r#"{"flag":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},
        "w":{"dtype":"F32","shape":[1,2],"data_offsets":[1,9]}}"#;
    let (_folder, path) = scratch();
    for padding in 0..4 {
        let header = format!("{header}{}", " ".repeat(padding));
        let data = bytemuck::bytes_of(&[0.1f32, -2.0]);
        fs::write(
            &path,
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[1], data].concat(),
        )
        .unwrap();
        let file = Reader::open(&path).unwrap();
        assert_eq!(file.read::<f32>("w").unwrap(), [0.1, -2.0]);
        assert_eq!(file.read_rounded::<f16>("w").unwrap(), [0.1, -2.0].map(f16::from_f32));
        let mut last = [0.0f64];
        file.read_rounded_into("w", 1, &mut last).unwrap();
        assert_eq!(last, [-2.0]);
        assert!(file.read_rounded_into("w", 2, &mut last).is_err());
        assert!(file.read::<f16>("w").is_err() && file.read_rounded::<f32>("flag").is_err());
    }
}

#[test]
fn a_file_appears_only_once_every_tensor_is_written() {
    let (folder, path) = scratch();
    fs::write(&path, "earlier").unwrap();
    let specs =
        vec![TensorSpec::new("a", DType::F16, [1]), TensorSpec::new("b", DType::F64, [1, 2])];
    let metadata = Metadata::from([("format".into(), "pt".into())]);
    let start = || {
        let mut writer = Writer::create(&path, specs.clone(), metadata.clone()).unwrap();
        writer.write("a", &[f16::ONE]).unwrap();
        writer
    };

    let mut writer = start();
    assert!(writer.write("a", &[f16::ONE]).is_err(), "written twice");
    assert!(writer.write("b", &[1.0f64]).is_err(), "too short");
    assert!(writer.write("b", &[1.0f32; 4]).is_err(), "of another type");
    assert!(writer.finish().unwrap_err().to_string().contains("`b` was not written"));
    assert!(
        Writer::create(&path, [specs.clone(), specs.clone()].concat(), Metadata::new()).is_err()
    );
    assert_eq!(fs::read(&path).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

    let mut writer = start();
    writer.write("b", &[2.0f64, 3.0]).unwrap();
    writer.finish().unwrap();
    let file = Reader::open(&path).unwrap();
    assert_eq!((file.metadata(), file.read::<f64>("b").unwrap()), (&metadata, vec![2.0, 3.0]));
}
