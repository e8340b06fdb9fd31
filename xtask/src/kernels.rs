//! Compiles `cuda/<module>.cu` to `images/<module>.fatbin`, beside a hash of all that went into it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::Result;

const FLAGS: &[&str] = &[
    "--fatbin",
    "-std=c++20",
    "-O3",
    "--expt-relaxed-constexpr",
    "-Xfatbin=-compress-all",
    "-Xptxas=--warn-on-spills",
    "-gencode=arch=compute_90a,code=sm_90a",
];

/// Machine code for Ampere and Ada, and PTX for later chips. Modules named `*_sm90` go without.
const PORTABLE: &str = "-gencode=arch=compute_80,code=[sm_80,compute_80]";

const HOW_TO_GET_NVCC: &str = "Put nvcc 12.8 on PATH, or name it in $NVCC. It needs no GPU:
  micromamba create -n nvcc -c conda-forge cuda-version=12.8 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev";

struct Module<'a> {
    root: &'a Path,
    name: String,
}

impl Module<'_> {
    fn source(&self) -> PathBuf {
        self.root.join(format!("cuda/{}.cu", self.name))
    }

    fn output(&self, extension: &str) -> PathBuf {
        self.root.join(format!("images/{}.{extension}", self.name))
    }

    fn flags(&self) -> impl Iterator<Item = &'static str> {
        FLAGS.iter().copied().chain((!self.name.ends_with("_sm90")).then_some(PORTABLE))
    }

    /// FNV-1a over the flags, the source and every header of ours that it reaches.
    fn hash(&self) -> Result<String> {
        let mut files = BTreeMap::new();
        read_with_includes(&self.source(), &self.root.join("cuda"), &mut files)?;
        // By text, since paths sort differently from one platform to the next.
        let mut texts: Vec<&str> = files.values().map(String::as_str).collect();
        texts.sort_unstable();
        let lines =
            texts.into_iter().flat_map(str::lines).chain(self.flags().map(|flag| flag as _));
        let bytes = lines.flat_map(|line| line.bytes().chain([b'\n']));
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        Ok(format!("{hash:016x}"))
    }

    fn is_fresh(&self) -> Result<bool> {
        let stored = fs::read_to_string(self.output("hash")).unwrap_or_default();
        Ok(self.output("fatbin").exists() && stored.trim() == self.hash()?)
    }

    fn compile(&self) -> Result<()> {
        eprintln!("compiling {}", self.name);
        let hash = self.hash()?;
        fs::create_dir_all(self.root.join("images"))?;
        let nvcc = env::var_os("NVCC").unwrap_or("nvcc".into());
        let status = Command::new(&nvcc)
            .args(self.flags())
            .arg("-I")
            .arg(self.root.join("cuda"))
            .arg("-o")
            .args([self.output("fatbin"), self.source()])
            .status()
            .map_err(|error| {
                format!("cannot run {}: {error}\n{HOW_TO_GET_NVCC}", nvcc.display())
            })?;
        if !status.success() {
            return Err(format!("nvcc failed on {}", self.name).into());
        }
        Ok(fs::write(self.output("hash"), hash + "\n")?)
    }
}

/// Follows `#include` as nvcc does: beside the including file, then from `include_root`.
fn read_with_includes(
    path: &Path,
    include_root: &Path,
    files: &mut BTreeMap<PathBuf, String>,
) -> io::Result<()> {
    let path = path.canonicalize()?;
    if files.contains_key(&path) {
        return Ok(());
    }
    let text = fs::read_to_string(&path)?;
    files.insert(path.clone(), text.clone());
    let directives = text.lines().filter_map(|line| line.trim_start().strip_prefix("#include"));
    for header in directives.filter_map(|rest| rest.split(['"', '<', '>']).nth(1)) {
        let places = [path.with_file_name(header), include_root.join(header)];
        if let Some(found) = places.iter().find(|place| place.is_file()) {
            read_with_includes(found, include_root, files)?;
        }
    }
    Ok(())
}

/// The modules that have a file with one of `extensions` in `folder`.
fn modules<'a>(root: &'a Path, folder: &str, extensions: &[&str]) -> Result<Vec<Module<'a>>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(root.join(folder)).into_iter().flatten() {
        let file = entry?.file_name();
        if let Some((name, extension)) = file.to_string_lossy().rsplit_once('.')
            && extensions.contains(&extension)
        {
            names.push(name.to_owned());
        }
    }
    names.sort();
    names.dedup();
    Ok(names.into_iter().map(|name| Module { root, name }).collect())
}

/// Compiles the stale modules among `names`, or among all if there are none.
pub fn build(root: &Path, names: &[&str]) -> Result<()> {
    let modules = modules(root, "cuda", &["cu"])?;
    if let Some(name) = names.iter().find(|&name| modules.iter().all(|known| known.name != *name)) {
        return Err(format!("there is no kernels/cuda/{name}.cu").into());
    }
    for module in modules {
        if (names.is_empty() || names.contains(&module.name.as_str())) && !module.is_fresh()? {
            module.compile()?;
        }
    }
    Ok(())
}

/// Fails unless sources and images agree.
pub fn check(root: &Path) -> Result<()> {
    let mut faults = Vec::new();
    for module in modules(root, "cuda", &["cu"])? {
        if !module.is_fresh()? {
            faults.push(format!("{}: stale or missing; run `cargo xtask kernels`", module.name));
        }
    }
    for module in modules(root, "images", &["fatbin", "hash"])? {
        if !module.source().exists() {
            faults.push(format!("{}: no source; delete it from kernels/images", module.name));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n").into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_sees_missing_stale_and_orphan_images() -> Result<()> {
        let root = &env::temp_dir().join(format!("sparsefuse-xtask-{}", std::process::id()));
        fs::create_dir_all(root.join("cuda/parts"))?;
        fs::create_dir_all(root.join("images"))?;
        let write = |path, text: &str| fs::write(root.join(path), text);
        let fault = || check(root).err().map(|error| error.to_string()).unwrap_or_default();
        write("cuda/one.cu", "#include <cstdint>\n#include \"parts/near.cuh\"")?;
        write("cuda/parts/near.cuh", "#include \"far.cuh\"")?;
        write("cuda/far.cuh", "1")?;
        assert!(fault().starts_with("one: stale or missing"));

        write("images/one.fatbin", "")?;
        write("images/one.hash", &Module { root, name: "one".into() }.hash()?)?;
        write("cuda/unrelated.cuh", "")?;
        assert_eq!(fault(), "");

        write("cuda/far.cuh", "2")?;
        assert!(fault().starts_with("one: stale"));

        fs::remove_file(root.join("cuda/one.cu"))?;
        assert!(fault().starts_with("one: no source"));
        Ok(fs::remove_dir_all(root)?)
    }
}
