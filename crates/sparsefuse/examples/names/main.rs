//! Finds similar names: the best cosine matches between trigram TF-IDF vectors, as one sparse product.
//!
//! `cargo run --release --example names -- --help`

mod file;
mod made_up;
#[cfg(test)]
mod tests;
mod tf_idf;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use sparsefuse::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
names [NAMES [CANDIDATES]]   match within one file, or each name against a second file
  --column TITLE    the column of a table that holds the names
  --count N         with no file, how many names to make up [40000]
  --top K           matches for each name [5]
  --above SCORE     keep only cosines above this [0.5]
  --memory BYTES    for scratch and results, beside the names [64MiB]
  --device NAME     auto, cpu, cuda or wgpu [auto]";

struct Search {
    top: usize,
    above: f64,
    memory: usize,
}

/// Calls `found` with each name's number and its matches, the best first. Without `candidates`,
/// names are matched with each other.
fn similar(
    dev: &impl Backend,
    names: &[String],
    candidates: Option<&[String]>,
    search: &Search,
    mut found: impl FnMut(usize, &[(u32, f32)]) -> io::Result<()>,
) -> Result<()> {
    let [left, right] = tf_idf::vectors([names, candidates.unwrap_or_default()])?;
    let (left, right) = (dev.upload_csr(&left)?, dev.upload_csr(&right)?);
    let cosines = match candidates {
        Some(_) => dev.spgemm(&left, right.t()),
        None => dev.spgemm(&left, left.t()).skip_diagonal(),
    };
    // Nearly all pairs share a trigram, but only the best few of each row ever leave the kernels.
    let best = cosines.keep_above(search.above).top_k(search.top);
    for block in best.memory_budget(search.memory).blocks()? {
        let RowBlock { rows, matrix } = block?;
        let matrix = matrix.to_host()?;
        for (name, &[start, end]) in rows.zip(matrix.offsets().array_windows()) {
            let entry = |at: u64| (matrix.columns()[at as usize], matrix.values()[at as usize]);
            let mut matches: Vec<_> = (start..end).map(entry).collect();
            matches.sort_by(|a, b| b.1.total_cmp(&a.1));
            found(name, &matches)?;
        }
    }
    Ok(())
}

fn run(mut args: pico_args::Arguments, out: &mut impl Write) -> Result<()> {
    if args.contains(["-h", "--help"]) {
        return Ok(writeln!(out, "{USAGE}")?);
    }
    let memory = args.opt_value_from_fn("--memory", |text| parse_size::parse_size(text))?;
    let search = Search {
        top: args.opt_value_from_str("--top")?.unwrap_or(5),
        above: args.opt_value_from_str("--above")?.unwrap_or(0.5),
        memory: memory.unwrap_or(64 << 20).try_into()?,
    };
    let count = args.opt_value_from_str("--count")?.unwrap_or(40_000);
    let column: Option<String> = args.opt_value_from_str("--column")?;
    let dev = AnyDevice::open(args.opt_value_from_str("--device")?.unwrap_or_default())?;
    let paths: Vec<PathBuf> = args.finish().into_iter().map(PathBuf::from).collect();
    if paths.len() > 2 || paths.iter().any(|path| path.to_string_lossy().starts_with("--")) {
        return Err(format!("found {paths:?}, expected at most two files; see --help").into());
    }
    let read = |place| paths.get(place).map(|path: &PathBuf| file::read(path, column.as_deref()));
    let names = read(0).unwrap_or_else(|| Ok(made_up::names(count)))?;
    let candidates = read(1).transpose()?;

    let (start, mut total) = (Instant::now(), 0);
    let others = candidates.as_ref().unwrap_or(&names);
    writeln!(out, "name\trank\tcosine\tmatch")?;
    similar(&dev, &names, candidates.as_deref(), &search, |name, matches| {
        total += matches.len();
        (1..).zip(matches).try_for_each(|(rank, &(other, cosine))| {
            writeln!(out, "{}\t{rank}\t{cosine:.3}\t{}", names[name], others[other as usize])
        })
    })?;
    eprintln!(
        "{total} matches for {} names in {:.2?} on {}",
        names.len(),
        start.elapsed(),
        dev.name()
    );
    Ok(())
}

fn main() -> ExitCode {
    let mut out = BufWriter::new(io::stdout().lock());
    match run(pico_args::Arguments::from_env(), &mut out).and_then(|()| Ok(out.flush()?)) {
        // A reader such as `head` may stop early.
        Err(error) if error.downcast_ref().map(io::Error::kind) != Some(ErrorKind::BrokenPipe) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
