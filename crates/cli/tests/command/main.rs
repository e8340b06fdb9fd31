//! The `sparsefuse` command, run as a user runs it.
//!
//! `SPARSEFUSE_DEVICE` replaces `cpu` as the device, and `SPARSEFUSE_BIN` names the command when
//! these tests run on another machine than built them.

mod bench;
mod checkpoints;
mod feed_forward;
mod output;
mod prune;
mod spgemm;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

fn device_name() -> String {
    env::var("SPARSEFUSE_DEVICE").unwrap_or_else(|_| "cpu".into())
}

fn binary() -> PathBuf {
    let path = env::var_os("SPARSEFUSE_BIN").unwrap_or(env!("CARGO_BIN_EXE_sparsefuse").into());
    fs::canonicalize(path).unwrap()
}

/// An empty working directory.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect();
        names.sort();
        names
    }

    /// Writes a real, general Matrix Market file.
    fn matrix(&self, name: &str, body: &str) {
        fs::write(
            self.path(name),
            format!("%%MatrixMarket matrix coordinate real general\n{body}"),
        )
        .unwrap();
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(binary());
        command.current_dir(&self.0).args(args.split(' ')).args(["--device", &device_name()]);
        command
    }

    /// The standard output of a run that must succeed.
    fn run(&self, args: &str) -> String {
        let output = self.command(args).output().unwrap();
        assert!(output.status.success(), "{args}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn assert_refuses(&self, args: &str, cause: &str) {
        self.assert_fails(self.command(args), cause);
    }

    /// The run must name `cause` in one or two lines, and leave no new file.
    fn assert_fails(&self, mut command: Command, cause: &str) {
        let before = self.names();
        let output = command.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {}", output.status);
        assert!(message.contains(cause) && message.lines().count() <= 2, "{command:?}: {message}");
        assert_eq!(self.names(), before);
    }
}

#[test]
fn devices_lists_the_chosen_device() {
    assert!(Folder::new().run("devices").starts_with(&device_name()));
}

#[test]
fn misuse_is_explained_in_two_lines() {
    let folder = Folder::new();
    folder.assert_refuses("spgem", "'spgemm'");
    folder.assert_refuses("spgemm a.mtx", "--output");
    folder.assert_refuses("spgemm a.mtx -o c.mtx --algorithm fast", "auto, esc, hash");
    folder.assert_refuses("bench matmul 1 1 1 --dtype f8", "f16, bf16, f32 or f64");
    folder.assert_refuses("bench matmul 1 1 1 --activation swish", "silu");
    folder.assert_refuses("bench matmul 1 1 1 --sparse24 --prepacked", "cannot be used with");
}
