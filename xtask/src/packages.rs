//! Uses the library as a stranger would, from a folder outside the checkout: from the packages that
//! a registry would hold, and from a git URL.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use crate::Result;

const UNPUBLISHED: [&str; 4] =
    ["sparsefuse-benches", "sparsefuse-conformance", "sparsefuse-tests", "xtask"];
/// With these, `cargo package` builds nothing and asks no registry.
const UNVERIFIED: [&str; 2] = ["--no-verify", "--exclude-lockfile"];
/// What crates.io accepts.
const MOST_BYTES: u64 = 10_000_000;
/// Each backend, and a dependency that only it may bring in.
const BACKENDS: [(&str, &str); 3] = [("cpu", "memmap2"), ("cuda", "cudarc"), ("wgpu", "wgpu")];

/// Builds go unoptimised, in spite of the workspace's profile.
const CONFIG: &str = "[profile.dev]
opt-level = 0
debug = false
incremental = false
";

struct Check<'a> {
    root: &'a Path,
    /// Outside the checkout.
    folder: PathBuf,
    /// Shared by the programs and installs, and kept.
    target: PathBuf,
    start: Instant,
}

/// `quick` stops after the packages' sizes and a CPU-only program built from them.
pub fn check(root: &Path, quick: bool) -> Result<()> {
    let root = &root.canonicalize()?;
    let folder = env::temp_dir().join(format!("sparsefuse-packages-{}", std::process::id()));
    fs::create_dir(&folder)?;
    let check = Check { root, folder, target: root.join("target/packages"), start: Instant::now() };
    let outcome = check.run(quick);
    fs::remove_dir_all(&check.folder)?;
    outcome
}

impl Check<'_> {
    fn run(&self, quick: bool) -> Result<()> {
        let version = env!("CARGO_PKG_VERSION");
        let patches = self.package(quick)?;
        let from_packages = format!("{CONFIG}{patches}");
        let published = |name: &str| format!(r#"package = "{name}", version = "{version}""#);
        self.program("the packages, CPU only", &published("sparsefuse"), &["cpu"], &from_packages)?;
        if quick {
            return Ok(());
        }
        for (backend, _) in BACKENDS {
            let name = format!("sparsefuse-backend-{backend}");
            self.program(&format!("{name} alone"), &published(&name), &[backend], &from_packages)?;
        }

        let (every, features) = (BACKENDS.map(|(name, _)| name), r#"features = ["cuda", "wgpu"]"#);
        let facade = format!("{}, {features}", published("sparsefuse"));
        self.program("the packages", &facade, &every, &from_packages)?;
        let command = self.folder.join(format!("sparsefuse-cli-{version}"));
        self.install("its package", &["--path", &command.to_string_lossy()], &from_packages)?;

        let url = format!("file://{}", self.root.display());
        let facade = format!(r#"package = "sparsefuse", git = {url:?}, {features}"#);
        self.program("the last commit, by git URL", &facade, &every, CONFIG)?;
        let unoptimised = ["backend-cpu", "ops-gemm"]
            .map(|name| format!("package.sparsefuse-{name}.opt-level = 0\n"))
            .concat();
        self.install(
            "a git URL",
            &["--git", &url, "sparsefuse-cli"],
            &(CONFIG.to_owned() + &unoptimised),
        )
    }

    /// Packages each public crate and unpacks it. Returns the patches that stand in for a registry.
    fn package(&self, quick: bool) -> Result<String> {
        self.announce("cargo package");
        // Cargo keeps what it has unpacked and built by registry and version, and the registry that
        // it verifies against is named after the target folder. A new one keeps older copies out.
        let target = self.folder.join("target");
        let package = |folder: &Path, options: &[&str]| {
            let mut cargo = self.cargo(folder, CONFIG)?;
            output(
                cargo.args(["package", "--allow-dirty", "--target-dir"]).arg(&target).args(options),
            )
        };
        let mut options = vec!["--workspace"];
        options.extend(UNPUBLISHED.into_iter().flat_map(|name| ["--exclude", name]));
        options.extend(UNVERIFIED.into_iter().filter(|_| quick));
        package(self.root, &options)?;
        // Outside the workspace, it could only be verified against a registry that had the others.
        package(&self.root.join("crates/candle"), &UNVERIFIED)?;

        let mut patches = String::from("[patch.crates-io]\n");
        for entry in fs::read_dir(target.join("package"))? {
            let file = entry?.path();
            let file_name = file.file_name().unwrap_or_default().to_string_lossy();
            let Some(stem) = file_name.strip_suffix(".crate") else { continue };
            let bytes = file.metadata()?.len();
            eprintln!("{file_name}: {} kB", bytes / 1000);
            if bytes > MOST_BYTES {
                return Err(format!("{file_name} has {bytes} bytes, over {MOST_BYTES}").into());
            }
            output(Command::new("tar").arg("-xzmf").arg(&file).current_dir(&self.folder))?;
            let (name, _version) = stem.rsplit_once('-').ok_or("a package with no version")?;
            writeln!(patches, "{name}.path = {:?}", self.folder.join(stem))?;
        }
        Ok(patches)
    }

    /// Runs `user/main.rs` on `backends`, and checks that no other backend's dependencies are built.
    fn program(
        &self,
        title: &str,
        dependency: &str,
        backends: &[&str],
        config: &str,
    ) -> Result<()> {
        self.announce(format_args!("a program that depends on {title}"));
        let project = self.folder.join("user");
        if project.exists() {
            fs::remove_dir_all(&project)?;
        }
        fs::create_dir_all(project.join("src"))?;
        fs::write(project.join("src/main.rs"), include_str!("../user/main.rs"))?;
        let manifest = format!(
            r#"[package]
name = "user"
edition = "2024"
[features]
default = {backends:?}
cpu = []
cuda = []
wgpu = []
[dependencies]
dependency = {{ {dependency} }}
"#
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        eprint!("{}", output(self.cargo(&project, config)?.arg("run"))?);

        let tree = output(self.cargo(&project, config)?.args(["tree", "--prefix=none"]))?;
        for (backend, telltale) in BACKENDS {
            let built = tree.lines().any(|line| line.split(' ').next() == Some(telltale));
            if built != backends.contains(&backend) {
                let verb = if built { "builds" } else { "lacks" };
                return Err(format!("a program on {backends:?} {verb} {telltale}").into());
            }
        }
        Ok(())
    }

    fn install(&self, title: &str, source: &[&str], config: &str) -> Result<()> {
        self.announce(format_args!("cargo install from {title}"));
        let mut cargo = self.cargo(&self.folder, config)?;
        output(cargo.args(["install", "--debug", "--force", "--root", "."]).args(source))?;
        let command = || Command::new(self.folder.join("bin/sparsefuse"));
        eprint!("{}", output(command().arg("devices"))?);
        output(command().args(["bench", "matmul", "8", "8", "8", "--device", "cpu"])).map(drop)
    }

    fn cargo(&self, folder: &Path, config: &str) -> Result<Command> {
        let config_file = self.folder.join("config.toml");
        fs::write(&config_file, config)?;
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.current_dir(folder).env("CARGO_TARGET_DIR", &self.target);
        cargo.arg("--quiet").arg("--config").arg(config_file);
        Ok(cargo)
    }

    fn announce(&self, step: impl std::fmt::Display) {
        eprintln!("-- [{} s] {step}", self.start.elapsed().as_secs());
    }
}

/// What a command prints, if it succeeds.
fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
