//! `sparsefuse spgemm`.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sparsefuse::formats::{FileError, OutputFile, matrix_market, npz};
use sparsefuse::prelude::*;
use sparsefuse::with_element;

use crate::console::{self, Destination};

pub const DEFAULT_DTYPE: DType = DType::F64;

/// Of `--memory`, one part in this many is the library's budget for blocks, and one in that many
/// holds freed blocks for reuse. The rest is for scratch, text, and the host's copy of a GPU's block.
const RESULT_PARTS: usize = 2;
const POOL_PARTS: usize = 4;
/// Scratch takes this much anyway, and smaller blocks would only be slower.
const LEAST_MEMORY: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The left operand: Matrix Market, plain or compressed, or SciPy's .npz
    #[arg(value_name = "A.mtx")]
    a: PathBuf,

    /// The right operand [default: A]
    #[arg(value_name = "B.mtx")]
    b: Option<PathBuf>,

    /// Where to write the product: Matrix Market, or by the name's ending .gz or .npz
    #[arg(short, long, value_name = "C.mtx")]
    output: PathBuf,

    /// Compress the arrays of a .npz output
    #[arg(long)]
    compress: bool,

    /// Multiply by the transpose of B
    #[arg(long)]
    transpose_b: bool,

    /// Drop entries whose magnitude is below T
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_hyphen_values = true)]
    drop_tolerance: f64,

    /// Keep only entries greater than T
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    keep_above: Option<f64>,

    /// Keep only the K greatest entries of each row
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Keep only the entries that M has too
    #[arg(long, value_name = "M.mtx")]
    mask: Option<PathBuf>,

    /// Force one accumulator for every row
    #[arg(long, default_value = "auto", value_parser = algorithm_parser())]
    algorithm: Algorithm,

    /// Compute and write in blocks that take at most this much memory beside the operands
    ///
    /// A number of bytes, or one with a unit: 500MB, 2GiB.
    #[arg(long, value_name = "BYTES", value_parser = parse_memory)]
    memory: Option<usize>,
}

fn parse_memory(text: &str) -> Result<usize> {
    match parse_size::parse_size(text) {
        Ok(bytes @ 1..) => Ok(usize::try_from(bytes).unwrap_or(usize::MAX).max(LEAST_MEMORY)),
        _ => Err(anyhow!("expected a size above 0, such as 1000000, 500MB or 2GiB")),
    }
}

fn algorithm_parser() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(["auto", "esc", "hash"]).map(|name| match name.as_str() {
        "esc" => Algorithm::Esc,
        "hash" => Algorithm::Hash,
        _ => Algorithm::Auto,
    })
}

pub fn read<T: Element>(path: &Path) -> Result<CsrMatrix<T>> {
    let _spinner = console::spinner(format!("reading {}", path.display()));
    Ok(if is_npz(path) { npz::read(path) } else { matrix_market::read(path) }?)
}

fn is_npz(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npz"))
}

impl Args {
    pub fn run(&self, device: AnyDevice, dtype: Option<DType>) -> Result<()> {
        ensure!(!self.compress || is_npz(&self.output), "--compress needs an output named *.npz");
        let inputs = [&self.a].into_iter().chain(&self.b).chain(&self.mask);
        let destination = Destination::new(&self.output, inputs.map(|path| &**path))?;
        // Opened first, so that a bad path fails before the work and not after it.
        let mut file = OutputFile::create(destination.path)?;
        let device = match (device, self.memory) {
            (AnyDevice::Cpu(_), Some(bytes)) => {
                AnyDevice::Cpu(Cpu::with_pool_limit(bytes / POOL_PARTS))
            }
            (device, _) => device,
        };
        let ([rows, columns], nnz) = with_element!(dtype.unwrap_or(DEFAULT_DTYPE), T => self.multiply::<T>(&device, &mut file)?);
        file.commit()?;
        let (output, device) = (self.output.display(), device.name());
        destination.report(&format!("{output}: {rows} × {columns}, {nnz} entries, on {device}"))
    }

    /// Writes the product, and returns its shape and its number of entries.
    fn multiply<T: Element>(
        &self,
        device: &AnyDevice,
        file: &mut OutputFile,
    ) -> Result<([usize; 2], u64)> {
        let a = device.upload_csr(&read::<T>(&self.a)?)?;
        let b = self.b.as_deref().map(|path| anyhow::Ok(device.upload_csr(&read::<T>(path)?)?));
        let b = b.transpose()?;
        let b = b.as_ref().unwrap_or(&a);
        let b = if self.transpose_b { b.t() } else { b.view() };
        self.check_shapes(a.shape(), b.shape())?;
        // Its values are not used, so they take the least room.
        let mask =
            self.mask.as_deref().map(|path| anyhow::Ok(device.upload_csr(&read::<f16>(path)?)?));
        let mask = mask.transpose()?;

        let mut product =
            device.spgemm(&a, b).algorithm(self.algorithm).drop_tolerance(self.drop_tolerance);
        if let Some(mask) = &mask {
            product = product.mask(mask);
        }
        if let Some(threshold) = self.keep_above {
            product = product.keep_above(threshold);
        }
        if let Some(k) = self.top_k {
            product = product.top_k(k);
        }
        if let Some(bytes) = self.memory {
            product = product.memory_budget(bytes / RESULT_PARTS);
        }
        // A filtered product may take long and still be small, so it needs the progress of blocks.
        let is_filtered = mask.is_some()
            || self.drop_tolerance > 0.0
            || self.keep_above.is_some()
            || self.top_k.is_some();
        let written = if self.memory.is_some() || is_filtered {
            self.write_in_blocks(product, device, file)
        } else {
            self.write_whole(&product, device, file)
        };
        written.map_err(|error| match error.downcast_ref() {
            Some(Error::OutOfMemory { .. }) => anyhow!("{error}; {}", self.memory_hint()),
            _ => error,
        })
    }

    fn memory_hint(&self) -> &'static str {
        match self.memory {
            Some(_) => "a smaller --memory may fit",
            None => "--memory BYTES writes the product in blocks of that size",
        }
    }

    fn check_shapes(&self, [rows, inner]: [usize; 2], [b_rows, columns]: [usize; 2]) -> Result<()> {
        let hint = match (inner == columns, self.transpose_b) {
            (true, false) => "; --transpose-b would fit",
            (true, true) => "; they fit without --transpose-b",
            (false, _) => "",
        };
        ensure!(inner == b_rows, "cannot multiply {rows} × {inner} by {b_rows} × {columns}{hint}");
        Ok(())
    }

    fn write_whole<T: Element>(
        &self,
        product: &Spgemm<T, AnyDevice>,
        device: &AnyDevice,
        file: &mut OutputFile,
    ) -> Result<([usize; 2], u64)> {
        let spinner = console::spinner(format!("multiplying on {}", device.name()));
        let matrix = product.run()?;
        drop(spinner);
        let (shape, nnz) = (matrix.shape(), matrix.nnz() as u64);
        let counter = console::byte_counter(format!("writing {}", self.output.display()), None);
        self.write(counter.wrap_write(file), shape, nnz, [Ok(matrix)])?;
        Ok((shape, nnz))
    }

    fn write_in_blocks<T: Element>(
        &self,
        product: Spgemm<T, AnyDevice>,
        device: &AnyDevice,
        file: &mut OutputFile,
    ) -> Result<([usize; 2], u64)> {
        let bar = console::share_bar(format!("multiplying on {}", device.name()));
        let report = |done: f64| {
            bar.set_position((done * console::WHOLE as f64) as u64);
            ControlFlow::Continue(())
        };
        let mut blocks = product.progress(&report).blocks()?;
        let (shape, nnz) = (blocks.shape(), blocks.nnz()?);
        bar.finish_and_clear();

        let bar = console::share_bar(format!("writing {}", self.output.display()));
        bar.set_length(nnz);
        let mut last = 0;
        let matrices = blocks.map(|block| {
            let matrix = block?.matrix;
            bar.inc(std::mem::replace(&mut last, matrix.nnz() as u64));
            Ok(matrix)
        });
        self.write(file, shape, nnz, matrices)?;
        Ok((shape, nnz))
    }

    fn write<T: Element>(
        &self,
        sink: impl Write + Send,
        shape: [usize; 2],
        nnz: u64,
        blocks: impl IntoIterator<Item = sparsefuse::Result<Csr<T, AnyDevice>>>,
    ) -> Result<()> {
        let in_output = |error: FileError| error.in_file(&self.output);
        let mut blocks = blocks.into_iter();
        if is_npz(&self.output) {
            let compression =
                if self.compress { npz::Compression::Deflate } else { npz::Compression::None };
            // The system's temporary folder may be in memory.
            let beside = std::path::absolute(&self.output)?.with_file_name("");
            let mut writer =
                npz::BlockWriter::new(sink, shape, nnz, compression, beside).map_err(in_output)?;
            blocks.try_for_each(|block| anyhow::Ok(writer.write(&block?).map_err(in_output)?))?;
            Ok(writer.finish().map_err(in_output)?)
        } else {
            let compression = matrix_market::Compression::for_path(&self.output);
            let mut writer = matrix_market::BlockWriter::new(sink, shape, nnz, compression)
                .map_err(in_output)?;
            blocks.try_for_each(|block| anyhow::Ok(writer.write(&block?).map_err(in_output)?))?;
            Ok(writer.finish().map_err(in_output)?)
        }
    }
}
