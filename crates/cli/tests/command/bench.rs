use serde_json::Value;

use crate::{Folder, device_name};

fn bench(folder: &Folder, args: &str) -> Value {
    let report: Value = serde_json::from_str(&folder.run(&format!("bench {args} --json"))).unwrap();
    assert!(report["device"].as_str().unwrap().starts_with(&device_name()), "{report}");
    assert!(report["kernel"].is_string() && report["median_us"].is_f64(), "{report}");
    report
}

#[test]
fn matmul_reports_the_error_of_its_type() {
    let folder = Folder::new();
    for form in ["", " --sparse24", " --prepacked"] {
        let args = format!("matmul 3 21 34{form} --bias --activation gelu --residual");
        let error = |args: &str| bench(&folder, args)["max_error"].as_f64().unwrap();
        assert!((1e-9..1e-5).contains(&error(&args)), "{args}");
        assert!((1e-4..0.05).contains(&error(&format!("{args} --dtype bf16"))), "{args}");
    }
    assert!(folder.run("bench matmul 0 4 0").contains("median"));
    folder.assert_refuses("bench matmul 4000000000 4000000000 4", "memory");
}

#[test]
fn prune_reports_its_traffic() {
    assert_eq!(bench(&Folder::new(), "prune 8 32 --dtype f16")["bytes"], 512 + 256 + 32);
}

#[test]
fn spgemm_uses_the_transpose_of_an_oblong_matrix() {
    let folder = Folder::new();
    folder.matrix("a.mtx", "3 2 3\n1 1 1\n2 1 2\n3 2 3\n");
    assert_eq!(bench(&folder, "spgemm a.mtx")["nnz"], 5);
}
