use sparsefuse::formats::safetensors::{Metadata, Reader, TensorSpec, Writer};
use sparsefuse::reference::decompress24;
use sparsefuse::{DType, f16};

use crate::Folder;

/// Eight values; pruned as two rows of four, and as two columns of four.
const VALUES: [f32; 8] = [1.0, -3.0, 2.0, 0.0, 4.0, 1.0, -5.0, 2.0];
const BY_ROWS: [f32; 8] = [0.0, -3.0, 2.0, 0.0, 4.0, 0.0, -5.0, 0.0];
const BY_COLUMNS: [f32; 8] = [0.0, -3.0, 0.0, 0.0, 4.0, 0.0, -5.0, 2.0];

/// Writes `in.safetensors`, whose tensors all repeat [`VALUES`].
pub fn write_model(folder: &Folder, tensors: &[(&str, &[usize])]) {
    let specs = tensors.iter().map(|(name, shape)| TensorSpec::new(*name, DType::F32, shape));
    let metadata = Metadata::from([("format".into(), "pt".into())]);
    let mut writer =
        Writer::create(folder.path("in.safetensors"), specs.collect(), metadata).unwrap();
    for (name, shape) in tensors {
        let values: Vec<_> = VALUES.into_iter().cycle().take(shape.iter().product()).collect();
        writer.write(name, &values).unwrap();
    }
    writer.finish().unwrap();
}

fn with_model(tensors: &[(&str, &[usize])]) -> Folder {
    let folder = Folder::new();
    write_model(&folder, tensors);
    folder
}

fn with_mixed_model() -> Folder {
    with_model(&[
        ("wte.weight", &[2, 4]),
        ("up.weight", &[2, 4]),
        ("norm.weight", &[8]),
        ("mlp.c_proj.weight", &[4, 2]),
        ("lm_head.weight", &[2, 4]),
    ])
}

fn prune(folder: &Folder, options: &str) -> (String, Reader) {
    let report = folder.run(&format!("prune in.safetensors -o out.safetensors{options}"));
    (report, Reader::open(folder.path("out.safetensors")).unwrap())
}

#[test]
fn layers_are_pruned_along_their_inputs_and_the_rest_is_copied() {
    let folder = with_mixed_model();
    let (report, output) = prune(&folder, "");
    let input = Reader::open(folder.path("in.safetensors")).unwrap();
    assert_eq!((output.tensors(), output.metadata()), (input.tensors(), input.metadata()));
    let values = input.tensors().iter().map(|tensor| output.read::<f32>(&tensor.name).unwrap());
    assert_eq!(values.collect::<Vec<_>>(), [VALUES, BY_ROWS, VALUES, BY_COLUMNS, VALUES]);
    // 54 of the 60 in each.
    assert_eq!(report.matches("kept energy 90.00%").count(), 3, "{report}");
    assert!(report.contains("left alone: embedding") && report.contains("2 layers"), "{report}");
}

#[test]
fn include_adds_matrices_and_dtype_converts_the_pruned_ones() {
    let (_, output) = prune(&with_mixed_model(), " --include lm_* --dtype f16");
    for name in ["lm_head.weight", "up.weight"] {
        assert_eq!(output.read::<f16>(name).unwrap(), BY_ROWS.map(f16::from_f32));
    }
    assert_eq!(output.read::<f32>("wte.weight").unwrap(), VALUES);
}

#[test]
fn packed_layers_are_always_outputs_by_inputs() {
    let folder = with_mixed_model();
    let (_, output) = prune(&folder, " --packed");
    let dense = |name| decompress24(&output.read_sparse24::<f32>(name).unwrap());
    assert_eq!(dense("up.weight"), BY_ROWS);
    assert_eq!(dense("mlp.c_proj.weight"), [0, 2, 4, 6, 1, 3, 5, 7].map(|at| BY_COLUMNS[at]));
    assert_eq!(output.metadata()["sparsefuse.sparse24.transposed"], r#"["mlp.c_proj.weight"]"#);
    assert_eq!(output.metadata()["format"], "pt");
    assert_eq!(output.read::<f32>("norm.weight").unwrap(), VALUES);
    assert!(output.tensor("up.weight").is_err());

    folder.run("prune out.safetensors -o unpacked.safetensors");
    let unpacked = Reader::open(folder.path("unpacked.safetensors")).unwrap();
    assert_eq!(unpacked.read::<f32>("mlp.c_proj.weight").unwrap(), BY_COLUMNS);
    assert_eq!(unpacked.metadata(), &Metadata::from([("format".into(), "pt".into())]));
}

#[test]
fn large_and_empty_layers_are_pruned() {
    let folder = with_model(&[("large.weight", &[1100, 1000]), ("empty.weight", &[0, 8])]);
    let (report, output) = prune(&folder, "");
    let values = output.read::<f32>("large.weight").unwrap();
    assert!(values.chunks(8).all(|eight| eight == BY_ROWS));
    assert!(report.ends_with("2 layers pruned, kept energy 90.00%\n"), "{report}");
}

#[test]
fn transposed_layers_are_pruned_across_blocks() {
    let folder = with_model(&[("mlp.c_proj.weight", &[70_004, 2])]);
    let values = prune(&folder, "").1.read::<f32>("mlp.c_proj.weight").unwrap();
    assert!(values.chunks(8).all(|eight| eight == BY_COLUMNS));
}

#[test]
fn extents_of_an_empty_layer_cost_nothing() {
    if crate::device_name() != "cpu" {
        return eprintln!("skipped: a GPU limits extents");
    }
    let folder = with_model(&[("tall.weight", &[1 << 50, 0]), ("wide.weight", &[0, 1 << 50])]);
    assert_eq!(prune(&folder, " --packed").1.sparse24_layers(), ["tall", "wide"]);
    assert!(folder.run("prune out.safetensors -o dense.safetensors").contains("2 layers"));
}

#[test]
fn doubtful_input_is_refused() {
    let args = "prune in.safetensors -o out.safetensors";
    with_model(&[("attn.c_proj.weight", &[4, 4])]).assert_refuses(args, "cannot tell whether");
    with_model(&[("wte.weight", &[2, 4])]).assert_refuses(args, "no linear layer");
    let folder = with_mixed_model();
    folder.assert_refuses(&format!("{args} --include head"), "'head' matches no");
    folder.matrix("in.safetensors", "1 1 0\n");
    folder.assert_refuses(args, "in.safetensors: not a valid safetensors file");
}
