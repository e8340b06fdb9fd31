//! Whatever goes wrong, no file is lost or left half written.

#![cfg(target_os = "linux")]

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::Folder;

/// `column.mtx` times its transpose is 40,000 entries, more than a pipe holds.
fn with_earlier_output() -> Folder {
    let folder = Folder::new();
    let entries: String = (1..=200).map(|row| format!("{row} 1 1\n")).collect();
    folder.matrix("column.mtx", &format!("200 1 200\n{entries}"));
    fs::write(folder.path("c.mtx"), "earlier").unwrap();
    folder
}

/// The command under a limit of the shell's `ulimit`.
fn limited(folder: &Folder, limit: &str, args: &str) -> Command {
    let (command, mut shell) = (folder.command(args), Command::new("sh"));
    let script = format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" \"$@\"");
    shell.current_dir(&folder.0).args(["-c", &script]);
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

#[test]
fn an_input_is_never_replaced() {
    let folder = with_earlier_output();
    let input = folder.text("column.mtx");
    std::os::unix::fs::symlink("column.mtx", folder.path("link.mtx")).unwrap();
    for output in ["column.mtx", "./column.mtx", "link.mtx"] {
        folder.assert_refuses(&format!("spgemm column.mtx --transpose-b -o {output}"), "an input");
        folder.assert_refuses(&format!("prune column.mtx -o {output}"), "an input");
    }
    assert_eq!(folder.text("column.mtx"), input);
}

#[test]
fn a_failed_write_keeps_the_earlier_file() {
    let folder = with_earlier_output();
    let layers = ["a.weight", "b.weight", "c.weight"].map(|name| (name, &[64, 64][..]));
    crate::checkpoints::write_folder(&folder);
    crate::prune::write_model(&folder, &layers);
    folder.assert_fails(limited(&folder, "-f 8", "prune model -o out"), "File too large");
    for args in [
        "spgemm column.mtx --transpose-b -o c.mtx",
        "spgemm column.mtx --transpose-b -o c.mtx --memory 1MB",
        "prune in.safetensors -o c.mtx",
    ] {
        // A limit on file size fails a write part of the way through, as a full disk does.
        folder.assert_fails(limited(&folder, "-f 8", args), "c.mtx: File too large");
        assert_eq!(folder.text("c.mtx"), "earlier");
    }
}

#[test]
fn a_full_disk_is_one_error_and_keeps_the_earlier_npz() {
    let folder = with_earlier_output();
    fs::write(folder.path("c.npz"), "earlier").unwrap();
    for options in ["--top-k 200", "--compress", "--memory 1MB"] {
        let args = format!("spgemm column.mtx --transpose-b -o c.npz {options}");
        folder.assert_fails(limited(&folder, "-f 1", &args), "c.npz: File too large");
        assert_eq!(folder.text("c.npz"), "earlier");
    }
    folder.assert_refuses("spgemm c.npz -o c.npz", "an input");
    folder.assert_refuses("spgemm column.mtx --transpose-b -o /dev/full", "No space left");
}

#[test]
fn headers_that_lie_are_refused_within_a_gigabyte() {
    if crate::device_name() != "cpu" {
        return eprintln!("skipped: a GPU's driver maps more than the limit");
    }
    let folder = Folder::new();
    for (size, cause) in [
        ("9 9 1000000000000000000", "more than the file can hold"),
        ("4294967295 4294967295 1", "found 4294967295 rows"),
        ("18446744073709551616 1 1", "expected a number of rows"),
        ("134217728 134217728 1", "out of memory"),
    ] {
        folder.matrix("a.mtx", &format!("{size}\n1 1 1\n"));
        let mut command = limited(&folder, "-v 1000000", "spgemm a.mtx -o c.mtx");
        command.env("RAYON_NUM_THREADS", "2");
        folder.assert_fails(command, cause);
    }
}

#[test]
fn a_product_larger_than_memory_is_refused_whole_and_written_in_blocks() {
    if crate::device_name() != "cpu" {
        return eprintln!("skipped: a limit on the host's memory does not bind a GPU");
    }
    let folder = with_earlier_output();
    let entries: String = (1..=3000).map(|row| format!("{row} 1 1\n")).collect();
    folder.matrix("long.mtx", &format!("3000 1 3000\n{entries}"));
    // The product takes 108 MB.
    let within_64_mib = |options: &str| {
        let mut command =
            limited(&folder, "-d 65536", &format!("spgemm long.mtx --transpose-b {options}"));
        command.env("RAYON_NUM_THREADS", "2");
        command
    };
    folder.assert_fails(within_64_mib("-o c.mtx"), "--memory");
    assert!(within_64_mib("-o c.mtx --memory 16MB").output().unwrap().status.success());
    let text = folder.text("c.mtx");
    assert!(text.lines().count() == 9_000_002 && text.ends_with("\n3000 3000 1\n"));
}

#[test]
fn a_killed_run_leaves_no_trace() {
    let folder = with_earlier_output();
    let before = folder.names();
    let mut child =
        folder.command("spgemm /dev/stdin -o c.mtx").stdin(Stdio::piped()).spawn().unwrap();
    // More than the pipe holds: once this is through, the output is open and reading has begun.
    child.stdin.as_mut().unwrap().write_all(&[b'\n'; 1 << 18]).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!((folder.names(), folder.text("c.mtx")), (before, "earlier".into()));
}

#[test]
fn a_closed_pipe_fails_only_a_product_that_is_sent_into_it() {
    let folder = with_earlier_output();
    let into_closed_pipe = |output: &str| {
        let mut command = folder.command(&format!("spgemm column.mtx --transpose-b -o {output}"));
        command.stdout(std::io::pipe().unwrap().1);
        command
    };
    assert!(into_closed_pipe("c.mtx").status().unwrap().success());
    assert_eq!(folder.text("c.mtx").lines().count(), 40_002);
    folder.assert_fails(into_closed_pipe("/dev/stdout"), "Broken pipe");
}

#[test]
fn links_and_standard_output_are_written_through() {
    let folder = with_earlier_output();
    std::os::unix::fs::symlink("c.mtx", folder.path("link.mtx")).unwrap();
    folder.run("spgemm column.mtx --transpose-b -o link.mtx");
    assert!(folder.path("link.mtx").is_symlink());
    assert_eq!(folder.run("spgemm column.mtx --transpose-b -o /dev/stdout"), folder.text("c.mtx"));
}

#[test]
fn a_run_that_dies_between_shards_leaves_no_folder() {
    use std::os::unix::process::ExitStatusExt;

    let folder = Folder::new();
    crate::checkpoints::write_folder(&folder);
    // The first shard fits in 1,200 blocks of 512 bytes. The signal for the second is not caught.
    let (command, mut shell) = (folder.command("prune model -o out"), Command::new("sh"));
    shell.current_dir(&folder.0).args(["-c", "ulimit -c 0; ulimit -f 1200; exec \"$0\" \"$@\""]);
    let status = shell.arg(command.get_program()).args(command.get_args()).status().unwrap();
    assert_eq!((status.signal().is_some(), folder.names()), (true, vec!["model".into()]));
}

#[test]
fn pruned_weights_go_through_a_pipe_unless_it_is_closed() {
    let folder = Folder::new();
    crate::prune::write_model(&folder, &[("up.weight", &[1100, 1000])]);
    let into_closed_pipe = |output: &str| {
        let mut command = folder.command(&format!("prune in.safetensors -o {output}"));
        command.stdout(std::io::pipe().unwrap().1);
        command
    };
    assert!(into_closed_pipe("out.safetensors").status().unwrap().success());
    folder.assert_fails(into_closed_pipe("/dev/stdout"), "Broken pipe");
    let piped = folder.command("prune in.safetensors -o /dev/stdout").output().unwrap().stdout;
    assert!(piped == fs::read(folder.path("out.safetensors")).unwrap());
}

#[test]
fn a_layer_larger_than_memory_is_pruned() {
    if crate::device_name() != "cpu" {
        return eprintln!("skipped: a limit on the host's memory does not bind a GPU");
    }
    let folder = Folder::new();
    // 80 MB.
    crate::prune::write_model(&folder, &[("up.weight", &[5000, 4000])]);
    for args in ["in.safetensors -o packed --packed", "packed -o dense"] {
        let mut command = limited(&folder, "-d 65536", &format!("prune {args}"));
        let output = command.env("RAYON_NUM_THREADS", "2").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
