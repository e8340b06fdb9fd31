//! `prune` on folders of shards.

use std::fs;

use serde_json::{Value, json};
use sparsefuse::Cpu;
use sparsefuse::formats::safetensors::Checkpoint;

use crate::Folder;
use crate::prune::write_model;

/// Writes the folder `model`, whose layers are each longer than a block. One is stored `[in, out]`.
pub fn write_folder(folder: &Folder) {
    let shards: [&[(&str, &[usize])]; 2] = [
        &[("wte.weight", &[2, 4]), ("up.weight", &[700, 204])],
        &[("mlp.c_fc.weight", &[202, 900]), ("norm.weight", &[8])],
    ];
    fs::create_dir_all(folder.path("model/original")).unwrap();
    let mut index = json!({});
    for (name, tensors) in ["1.safetensors", "2.safetensors"].into_iter().zip(shards) {
        write_model(folder, tensors);
        fs::rename(folder.path("in.safetensors"), folder.path("model").join(name)).unwrap();
        tensors.iter().for_each(|(tensor, _)| index["weight_map"][tensor] = name.into());
    }
    for (name, text) in [
        ("model.safetensors.index.json", &*index.to_string()),
        ("config.json", r#"{"model_type": "test"}"#),
        ("tokenizer.json", "words"),
        ("pytorch_model.bin", "unpruned"),
    ] {
        fs::write(folder.path("model").join(name), text).unwrap();
    }
}

fn with_folder() -> Folder {
    let folder = Folder::new();
    write_folder(&folder);
    folder
}

fn read_json(folder: &Folder, name: &str) -> Value {
    serde_json::from_str(&folder.text(name)).unwrap()
}

#[test]
fn a_folder_is_pruned_into_a_folder_that_describes_itself() {
    let folder = with_folder();
    let report = folder.run("prune model -o packed/ --packed");
    assert!(report.contains("not copied: original, pytorch_model.bin\n"), "{report}");
    assert_eq!(fs::read_dir(folder.path("packed")).unwrap().count(), 5);
    assert_eq!(folder.text("packed/tokenizer.json"), "words");
    let config = read_json(&folder, "packed/config.json");
    let sparsity = &config["quantization_config"]["sparsity_config"];
    assert_eq!(
        (&config["model_type"], &sparsity["format"]),
        (&json!("test"), &json!("sparse-24-bitmask"))
    );
    assert_eq!(sparsity["targets"], json!(["up", "mlp.c_fc"]));
    let index = read_json(&folder, "packed/model.safetensors.index.json");
    assert_eq!(index["weight_map"]["mlp.c_fc.bitmask"], "2.safetensors");
    assert_eq!(index["weight_map"].as_object().unwrap().len(), 8);

    let up = |path| {
        let model = Checkpoint::open(folder.path(path)).unwrap();
        model.load::<f32, _>(&Cpu::new(), "up.weight").unwrap().to_vec().unwrap()
    };
    let expected = sparsefuse::reference::prune24(&up("model"), [700, 204]).unwrap();
    assert!(up("packed") == sparsefuse::reference::decompress24(&expected));
}

#[test]
fn packing_and_unpacking_lose_nothing() {
    let folder = with_folder();
    fs::create_dir(folder.path("unpacked")).unwrap();
    for args in ["model -o dense", "model -o packed --packed", "packed -o again --packed"] {
        folder.run(&format!("prune {args}"));
    }
    assert!(folder.run("prune again -o unpacked").ends_with("kept energy 100.00%\n"));
    for name in ["1.safetensors", "2.safetensors", "model.safetensors.index.json"] {
        let [dense, unpacked] = ["dense", "unpacked"].map(|copy| folder.path(copy).join(name));
        assert!(fs::read(dense).unwrap() == fs::read(unpacked).unwrap(), "{name}");
    }
    assert_eq!(read_json(&folder, "unpacked/config.json"), json!({"model_type": "test"}));
}

#[test]
fn shards_are_joined_if_the_output_is_named_as_a_file() {
    let folder = with_folder();
    folder.run("prune model -o joined.safetensors");
    let joined = Checkpoint::open(folder.path("joined.safetensors")).unwrap();
    assert_eq!((joined.shards().len(), joined.entries().len()), (1, 4));
}

#[test]
fn no_folder_or_shard_is_replaced() {
    let folder = with_folder();
    for output in ["model", "model/original/..", "model/2.safetensors"] {
        folder.assert_refuses(&format!("prune model -o {output}"), "an input");
    }
    folder.assert_refuses("prune model -o .", "a new or empty one");
    folder.assert_refuses("prune model -o model/config.json", "Not a directory");
    folder.assert_refuses("prune model -o missing/out", "No such file");
    fs::write(
        folder.path("model/config.json"),
        r#"{"quantization_config": {"quant_method": "gptq"}}"#,
    )
    .unwrap();
    folder.assert_refuses("prune model -o out", "quantised weights (gptq)");
}
