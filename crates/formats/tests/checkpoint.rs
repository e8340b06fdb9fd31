//! Checkpoints: shards, the layouts that are refused, and headers that lie.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use sparsefuse_backend_cpu::prelude::*;
use sparsefuse_formats::safetensors::{
    Checkpoint, CheckpointWriter, Metadata, Reader, TensorSpec, Writer, save_sparse24,
};
use sparsefuse_ops_sparse::reference::{decompress24, prune24};
use tempfile::TempDir;

const SHAPE: [usize; 2] = [5, 12];

fn whole() -> Vec<f32> {
    (0..60).map(|index| ((index * 37 % 61) as f32 - 30.5) / 4.0).collect()
}

fn pruned() -> Vec<f32> {
    decompress24(&prune24(&whole(), SHAPE).unwrap())
}

/// Two shards, between which the three tensors of `packed` are split, as transformers may do.
fn sharded() -> TempDir {
    let [shape, values, bitmask] = TensorSpec::sparse24("packed", DType::F32, SHAPE);
    let [zeros, dense] =
        ["zeros.weight", "whole.weight"].map(|n| TensorSpec::new(n, DType::F32, SHAPE));
    let shards =
        [("a.safetensors", vec![zeros, shape, bitmask]), ("b.safetensors", vec![values, dense])];

    let folder = tempfile::tempdir().unwrap();
    let joined = folder.path().join("consolidated.safetensors");
    let specs = shards.iter().flat_map(|(_, specs)| specs.clone()).collect();
    let mut writer = Writer::create(&joined, specs, Metadata::new()).unwrap();
    writer.write_sparse24("packed", &prune24(&whole(), SHAPE).unwrap()).unwrap();
    writer.write("zeros.weight", &pruned()).unwrap();
    writer.write("whole.weight", &whole()).unwrap();
    writer.finish().unwrap();

    let (joined, mut index) = (Reader::open(joined).unwrap(), json!({}));
    for (name, specs) in shards {
        let path = folder.path().join(name);
        let mut writer = Writer::create(path, specs.clone(), Metadata::new()).unwrap();
        for spec in specs {
            writer.copy(&spec.name, &joined).unwrap();
            index["weight_map"][spec.name] = name.into();
        }
        writer.finish().unwrap();
    }
    put(&folder, "model.safetensors.index.json", &index);
    folder
}

fn put(folder: &TempDir, name: &str, json: &Value) {
    fs::write(folder.path().join(name), json.to_string()).unwrap();
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, cause: &str) {
    let message = Checkpoint::open(path).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn packed_and_zeroed_weights_load_alike_in_any_type() {
    let (dev, model) = (Cpu::new(), Checkpoint::open(sharded()).unwrap());
    let entries =
        model.entries().iter().map(|entry| (&*entry.spec.name, entry.is_packed, entry.shard));
    let expected =
        [("zeros.weight", false, 0), ("packed.weight", true, 1), ("whole.weight", false, 1)];
    assert_eq!(entries.collect::<Vec<_>>(), expected);
    let in_f16 = Vec::from_iter(pruned().into_iter().map(f16::from_f32));
    for name in ["packed.weight", "zeros.weight"] {
        assert_eq!(model.entry(name).unwrap().spec, TensorSpec::new(name, DType::F32, SHAPE));
        let w24 = model.load24::<f16, _>(&dev, name).unwrap();
        assert_eq!(dev.decompress24(&w24).unwrap().to_vec().unwrap(), in_f16);
        let rows = model.load_rows::<f32, _>(&dev, name, 2..5).unwrap();
        assert_eq!((&*rows.shape(), rows.memory()), (&[3, 12][..], &pruned()[24..]));
        assert!(model.load_rows::<f32, _>(&dev, name, 2..6).is_err());
    }
    let message = model.load24::<f32, _>(&dev, "whole.weight").unwrap_err().to_string();
    assert!(
        message.contains("b.safetensors: `whole.weight`") && message.contains("row 0, group 0")
    );
}

#[test]
fn version_1_files_open_as_checkpoints() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sparse24-v1.safetensors");
    let weights =
        Checkpoint::open(path).unwrap().load::<f32, _>(&Cpu::new(), "layer.weight").unwrap();
    assert_eq!(weights.memory()[..8], [0.0, -3.0, 2.0, 0.0, 0.0, 0.0, 0.3, 0.4]);
}

#[test]
fn an_empty_layer_may_have_any_other_extent() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("empty.safetensors");
    for shape in [[0, 1 << 62], [1 << 62, 0], [0, isize::MAX as usize]] {
        let weights = Sparse24Matrix::<f64>::new(shape, vec![], vec![]).unwrap();
        save_sparse24(&path, &[("w", &weights)]).unwrap();
        let loaded = Checkpoint::open(&path).unwrap().load::<f64, _>(&Cpu::new(), "w.weight");
        assert_eq!(*loaded.unwrap().shape(), shape);
    }
}

#[test]
fn other_layouts_are_refused_by_name() {
    let folder = sharded();
    let compressed = |format: &str, sparse: &str| json!({"quant_method": "compressed-tensors", "format": format, "sparsity_config": {"format": sparse}});
    for (section, name) in [
        (compressed("float-quantized", "sparse-24-bitmask"), "(float-quantized)"),
        (compressed("marlin-24", "dense"), "(marlin-24)"),
        (compressed("dense", "sparse-bitmask"), "(sparse-bitmask)"),
        (json!({"format": "dense", "config_groups": {"group_0": {}}}), "(config_groups)"),
        (json!({"quant_method": "awq"}), "(awq)"),
    ] {
        for key in ["quantization_config", "compression_config"] {
            put(&folder, "config.json", &json!({key: section}));
            assert_refused(&folder, name);
        }
    }
    put(&folder, "config.json", &json!({"quantization_config": compressed("dense", "dense")}));
    Checkpoint::open(&folder).unwrap();

    let path = folder.path().join("alone.safetensors");
    for (tensors, name) in [
        (&[("l.weight_packed", "I32"), ("l.scale_packed", "F32")][..], "marlin-24"),
        (&[("l.weight_scale", "F32"), ("l.weight_packed", "I32")], "pack-quantized"),
        (&[("l.qweight", "I32")], "gptq"),
        (
            &[("l.compressed", "F8_E4M3"), ("l.bitmask", "U8")],
            "quantised values in `l.compressed` as F8_E4M3",
        ),
    ] {
        let empty = |dtype| json!({"dtype": dtype, "shape": [0], "data_offsets": [0, 0]});
        let header = Value::from_iter(tensors.iter().map(|(name, dtype)| (*name, empty(dtype))));
        write_header(&path, &header.to_string());
        assert_refused(&path, name);
    }
}

#[test]
fn an_index_names_only_files_of_its_folder() {
    let folder = sharded();
    let outside = folder.path().join("a.safetensors").display().to_string();
    for shard in ["c.safetensors", "../a.safetensors", &outside] {
        put(&folder, "model.safetensors.index.json", &json!({"weight_map": {"w": shard}}));
        assert_refused(&folder, "is missing");
    }
    let twice = json!({"weight_map": {"v": "a.safetensors", "w": "consolidated.safetensors"}});
    put(&folder, "model.safetensors.index.json", &twice);
    assert_refused(&folder, "two tensors are named");
    fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    assert_refused(&folder, "neither model.safetensors nor");
}

fn write_header(path: &Path, json: &str) {
    fs::write(path, [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat()).unwrap();
}

#[test]
fn headers_past_the_limits_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lie.safetensors");
    let tensor = |shape: &str, end: u64| {
        format!(r#""w":{{"dtype":"F32","shape":[{shape}],"data_offsets":[0,{end}]}}"#)
    };
    let strings = [r#""":"""#; 250_001].join(",");
    for (entries, cause) in [
        (tensor("1099511627776", 1 << 42), "found 0 bytes of data, expected 4398046511104"),
        (tensor("4294967296,4294967296", 0), "overflow"),
        (tensor("1024", 0), "invalid shape"),
        (tensor(&["0"; 33].join(","), 0), "more than 32 dimensions"),
        ([tensor("0", 0), tensor("0", 0)].join(","), "two tensors are named `w`"),
        (format!(r#""__metadata__":{{{strings}}}"#), "more than 250000 entries"),
        (" ".repeat(25_000_000), "claims a header of 25000002 bytes"),
        (format!(r#""w":{{"dtype":"{}"}}"#, "x".repeat(2000)), "xxx…"),
    ] {
        write_header(&path, &format!("{{{entries}}}"));
        assert_refused(&path, cause);
    }
}

#[test]
fn a_folder_appears_only_once_every_tensor_is_written() {
    let (source, parent) = (sharded(), tempfile::tempdir().unwrap());
    let (original, path) = (Checkpoint::open(&source).unwrap(), parent.path().join("copy"));
    let start = || {
        let shard = |name| (vec![TensorSpec::new(name, DType::F32, [2])], Metadata::new());
        let mut copy =
            CheckpointWriter::create(&path, &original, vec![shard("a"), shard("b")]).unwrap();
        copy.shard(0).unwrap().write("a", &[1.0f32, 2.0]).unwrap();
        copy.shard(1).unwrap().append("b", &[3.0f32]).unwrap();
        assert!(copy.shard(1).unwrap().append("b", &[4.0f32, 5.0]).is_err(), "too long");
        copy
    };
    let entries = |path: &Path| fs::read_dir(path).unwrap().count();
    assert!(start().finish().unwrap_err().to_string().contains("`b` was not written"));
    assert_eq!(entries(parent.path()), 0);

    // The second to finish finds the place taken, and leaves nothing of its own.
    let [first, second] = [4.0f32, 5.0].map(|last| {
        let mut copy = start();
        copy.shard(1).unwrap().append("b", &[last]).unwrap();
        copy
    });
    assert_eq!(first.left_out(), ["consolidated.safetensors"]);
    first.finish().unwrap();
    assert!(second.finish().is_err());
    assert_eq!((entries(parent.path()), entries(&path)), (1, 3));
    let copy = Checkpoint::open(&path).unwrap();
    assert_eq!(copy.load::<f32, _>(&Cpu::new(), "b").unwrap().memory(), [3.0, 4.0]);
}
