//! What the user sees: reports, errors and progress. A closed pipe never stops the work.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use same_file::{Handle, is_same_file};

/// The length of a [`share_bar`].
pub const WHOLE: u64 = 1 << 20;

/// Prints `text` and a line end on standard output.
pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("standard output"),
    }
}

/// Prints `message` as one line on standard error.
pub fn error(message: &str) {
    let lines: Vec<_> = message.lines().map(str::trim).collect();
    // There is nowhere left to report a failure here.
    _ = writeln!(io::stderr(), "{}", lines.join(" "));
}

/// The path that a subcommand writes, checked against the paths that it reads.
pub struct Destination<'a> {
    pub path: &'a Path,
    is_stdout: bool,
}

impl<'a> Destination<'a> {
    pub fn new<'i>(path: &'a Path, inputs: impl IntoIterator<Item = &'i Path>) -> Result<Self> {
        // Comparing files opens them, which would block on a named pipe.
        let is_stored = |path: &Path| path.is_file() || path.is_dir();
        for input in inputs.into_iter().filter(|input| is_stored(path) && is_stored(input)) {
            let is_input = is_same_file(input, path).unwrap_or(false);
            ensure!(!is_input, "{}: the output would replace an input", path.display());
        }
        let is_stdout = if path.is_file() {
            Handle::from_path(path).is_ok_and(|file| Handle::stdout().is_ok_and(|out| out == file))
        } else {
            path.exists() && !path.is_dir()
        };
        Ok(Self { path, is_stdout })
    }

    /// Prints a report of the work, unless it might land inside the output.
    pub fn report(&self, text: &str) -> Result<()> {
        if self.is_stdout { Ok(()) } else { print(text) }
    }
}

/// Shows `task` and its time so far on a terminal, until it is dropped.
pub fn spinner(task: String) -> ProgressBar {
    progress(task, None, "{spinner} {msg} {elapsed}")
}

/// Shows how many bytes `task` has done, out of `total` if that is known.
pub fn byte_counter(task: String, total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => "{spinner} {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left",
        None => "{spinner} {msg} {bytes} {elapsed}",
    };
    progress(task, total, template)
}

/// Shows how much of `task` is done, out of [`WHOLE`].
pub fn share_bar(task: String) -> ProgressBar {
    progress(task, Some(WHOLE), "{spinner} {msg} {wide_bar} {percent}%, {eta} left")
}

fn progress(task: String, total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_message(task).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}
