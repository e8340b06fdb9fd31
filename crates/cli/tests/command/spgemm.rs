use sparsefuse::formats::{matrix_market, npz};

use crate::Folder;

/// `a` is [[1, -1], [0, 0.1]], `b` is [[1, 0, 2], [1, 3, 0]].
fn with_operands() -> Folder {
    let folder = Folder::new();
    folder.matrix("a.mtx", "2 2 3\n1 1 1\n1 2 -1\n2 2 0.1\n");
    folder.matrix("b.mtx", "2 3 4\n1 1 1\n1 3 2\n2 1 1\n2 2 3\n");
    folder.matrix("m.mtx", "2 3 4\n1 1 0\n1 2 1e300\n2 1 1\n2 3 1\n");
    folder
}

#[test]
fn products_are_written_sorted_with_round_trip_digits() {
    let folder = with_operands();
    let a_times_b = "2 3 5\n1 1 0\n1 2 -3\n1 3 2\n2 1 0.1\n2 2 0.30000000000000004\n";
    for (args, expected) in [
        ("a.mtx", "2 2 3\n1 1 1\n1 2 -1.1\n2 2 0.010000000000000002\n"),
        ("a.mtx b.mtx", a_times_b),
        ("a.mtx b.mtx --algorithm esc", a_times_b),
        ("a.mtx b.mtx --algorithm hash", a_times_b),
        ("a.mtx b.mtx --drop-tolerance 2", "2 3 2\n1 2 -3\n1 3 2\n"),
        ("a.mtx b.mtx --keep-above 0.1", "2 3 2\n1 3 2\n2 2 0.30000000000000004\n"),
        ("a.mtx b.mtx --keep-above -3 --drop-tolerance 1", "2 3 1\n1 3 2\n"),
        ("a.mtx b.mtx --top-k 1", "2 3 2\n1 3 2\n2 2 0.30000000000000004\n"),
        ("a.mtx b.mtx --top-k 0", "2 3 0\n"),
        ("a.mtx b.mtx --mask m.mtx", "2 3 3\n1 1 0\n1 2 -3\n2 1 0.1\n"),
        ("a.mtx b.mtx --top-k 1 --mask m.mtx --memory 1", "2 3 2\n1 1 0\n2 1 0.1\n"),
        ("a.mtx b.mtx --memory 2GiB", a_times_b),
        ("b.mtx --transpose-b", "2 2 4\n1 1 5\n1 2 1\n2 1 1\n2 2 10\n"),
        ("a.mtx --dtype bf16 --drop-tolerance 0.5", "2 2 2\n1 1 1\n1 2 -1.1015625\n"),
    ] {
        folder.run(&format!("spgemm {args} -o c.mtx"));
        let banner = "%%MatrixMarket matrix coordinate real general";
        assert_eq!(folder.text("c.mtx"), format!("{banner}\n{expected}"), "{args}");
    }
}

#[test]
fn a_product_in_blocks_is_the_same_file() {
    let folder = Folder::new();
    let entry = |index: usize| format!("{} {} {}\n", index % 300 + 1, index % 7 + 1, index % 5);
    folder.matrix("a.mtx", &format!("310 7 700\n{}", (0..700).map(entry).collect::<String>()));
    for filters in ["--algorithm auto", "--keep-above 3", "--top-k 200"] {
        let product = format!("spgemm a.mtx --transpose-b {filters}");
        folder.run(&format!("{product} -o whole.mtx"));
        folder.run(&format!("{product} --memory 1MB -o blocks.mtx"));
        assert!(folder.text("blocks.mtx") == folder.text("whole.mtx"), "{filters}");
        folder.run(&format!("{product} --memory 1MB -o blocks.mtx.gz"));
        let read = |name| matrix_market::read::<f64>(folder.path(name)).unwrap();
        assert!(read("blocks.mtx.gz") == read("whole.mtx"), "{filters}");
        for options in ["--memory 1MB", "--memory 1MB --compress", "--compress"] {
            folder.run(&format!("{product} {options} -o c.npz"));
            assert!(npz::read(folder.path("c.npz")).unwrap() == read("whole.mtx"), "{options}");
        }
    }
}

#[test]
fn npz_serves_as_operand_and_mask() {
    let folder = with_operands();
    folder.run("spgemm b.mtx --transpose-b --top-k 1 -o c.npz");
    folder.run("spgemm a.mtx c.npz --mask c.npz -o d.mtx");
    assert!(folder.text("d.mtx").ends_with("\n2 2 2\n1 1 5\n2 2 1\n"));
    std::fs::copy(folder.path("a.mtx"), folder.path("text.npz")).unwrap();
    folder.assert_refuses("spgemm text.npz -o d.mtx", "expected a whole .npz file");
    folder.assert_refuses("spgemm a.mtx -o d.mtx --compress", "*.npz");
}

#[test]
fn gzip_is_written_and_read() {
    let folder = with_operands();
    assert!(folder.run("spgemm b.mtx --transpose-b -o c.mtx.gz").contains("2 × 2, 4 entries"));
    assert!(std::fs::read(folder.path("c.mtx.gz")).unwrap().starts_with(b"\x1F\x8B"));
    folder.run("spgemm c.mtx.gz -o d.mtx");
    let square = matrix_market::read::<f64>(folder.path("d.mtx")).unwrap();
    assert_eq!(square.values(), [26.0, 15.0, 15.0, 101.0]);
}

#[test]
fn bad_input_is_named() {
    let folder = with_operands();
    folder.matrix("bad.mtx", "2 2 1\n0 1 1\n");
    folder.assert_refuses("spgemm a.mtx bad.mtx -o c.mtx", "bad.mtx: line 3");
    folder.assert_refuses("spgemm missing.mtx -o c.mtx", "missing.mtx: ");
    folder.assert_refuses("spgemm a.mtx -o missing/c.mtx", "missing/c.mtx: ");
    folder.assert_refuses("spgemm a.mtx -o missing/", "missing/: ");
    folder.assert_refuses("spgemm b.mtx -o c.mtx", "2 × 3 by 2 × 3; --transpose-b would fit");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --drop-tolerance -1", "expected 0 or more");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --keep-above nan", "expected a number");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --top-k many", "--top-k");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --mask m.mtx", "mask: found shape [2, 3]");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --mask bad.mtx", "bad.mtx: line 3");
    folder.assert_refuses("spgemm a.mtx b.mtx -o m.mtx --mask m.mtx", "an input");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --memory 0", "500MB");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --memory lots", "500MB");
}
