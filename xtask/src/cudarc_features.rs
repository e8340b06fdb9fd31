//! Builds the CUDA backend as the dependency of a program that configures cudarc for itself.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::Result;

/// Each would clash with the backend's `standalone` feature. The first is how candle links.
const USERS: [[&str; 2]; 2] =
    [["dynamic-linking", "cuda-12080"], ["dynamic-loading", "cuda-13040"]];

pub fn check(root: &Path) -> Result<()> {
    let project = root.join("target/cudarc-features");
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("src/lib.rs"), "pub use sparsefuse_backend_cuda::Cuda;\n")?;
    for features in USERS {
        let manifest = format!(
            r#"[workspace]
[package]
name = "cudarc-user"
edition = "2024"
[dependencies]
cudarc = {{ version = "0.19", default-features = false, features = {features:?} }}
sparsefuse-backend-cuda = {{ path = "../../crates/backend-cuda", default-features = false }}
"#
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        let cargo = env::var_os("CARGO").unwrap_or("cargo".into());
        if !Command::new(cargo).args(["check", "--quiet"]).current_dir(&project).status()?.success()
        {
            return Err(format!("the CUDA backend does not build beside {features:?}").into());
        }
    }
    Ok(())
}
