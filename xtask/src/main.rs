//! Chores of the sparsefuse workspace.

mod cudarc_features;
mod kernels;
mod packages;

use std::path::Path;
use std::process::ExitCode;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: cargo xtask COMMAND
  kernels [MODULE...]  compile the stale modules of kernels/cuda into kernels/images
  kernels --check      fail if an image is stale, missing or without a source; needs no nvcc
  cudarc-features      check that the CUDA backend builds beside other users of cudarc
  packages             package the public crates, then build and install them as a new user would
  packages --quick     only their sizes, and a CPU-only program";

fn main() -> ExitCode {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["kernels", "--check"] => kernels::check(&root.join("kernels")),
        ["kernels", ref names @ ..] => kernels::build(&root.join("kernels"), names),
        ["cudarc-features"] => cudarc_features::check(&root),
        ["packages"] => packages::check(&root, false),
        ["packages", "--quick"] => packages::check(&root, true),
        _ => Err(USAGE.into()),
    };
    if let Err(error) = outcome {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
