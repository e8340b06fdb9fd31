//! `sparsefuse spgemm`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sparsefuse::formats::OutputFile;
use sparsefuse::formats::matrix_market::{self, Compression};
use sparsefuse::{Algorithm, Backend, CsrMatrix, DType, Element, SpgemmExt, with_element};

use crate::console::{self, Destination};

pub const DEFAULT_DTYPE: DType = DType::F64;

#[derive(clap::Args)]
pub struct Args {
    /// The left operand, plain or gzip
    #[arg(value_name = "A.mtx")]
    a: PathBuf,

    /// The right operand [default: A]
    #[arg(value_name = "B.mtx")]
    b: Option<PathBuf>,

    /// Where to write the product; a name that ends in .gz is compressed
    #[arg(short, long, value_name = "C.mtx")]
    output: PathBuf,

    /// Multiply by the transpose of B
    #[arg(long)]
    transpose_b: bool,

    /// Drop entries whose magnitude is below T
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_hyphen_values = true)]
    drop_tolerance: f64,

    /// Force one accumulator for every row
    #[arg(long, default_value = "auto", value_parser = algorithm_parser())]
    algorithm: Algorithm,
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
    Ok(matrix_market::read(path)?)
}

impl Args {
    pub fn run(&self, device: &impl Backend, dtype: Option<DType>) -> Result<()> {
        let destination = Destination::new(
            &self.output,
            [&self.a].into_iter().chain(&self.b).map(|path| &**path),
        )?;
        // Opened first, so that a bad path fails before the work and not after it.
        let mut file = OutputFile::create(destination.path)?;
        let ([rows, columns], nnz) = with_element!(dtype.unwrap_or(DEFAULT_DTYPE), T => {
            let product = self.multiply::<T>(device)?;
            let counter = console::byte_counter(format!("writing {}", self.output.display()), None);
            let compression = Compression::for_path(&self.output);
            matrix_market::write_to(counter.wrap_write(&mut file), &product, compression)
                .map_err(|error| error.in_file(&self.output))?;
            file.commit()?;
            (product.shape(), product.nnz())
        });
        let (output, device) = (self.output.display(), device.name());
        destination.report(&format!("{output}: {rows} × {columns}, {nnz} entries, on {device}"))
    }

    fn multiply<T: Element>(&self, device: &impl Backend) -> Result<CsrMatrix<T>> {
        let a = read::<T>(&self.a)?;
        let mut b = self.b.as_deref().map(read).transpose()?;
        if self.transpose_b {
            b = Some(b.as_ref().unwrap_or(&a).transpose()?);
        }
        let ([rows, inner], [b_rows, columns]) = (a.shape(), b.as_ref().unwrap_or(&a).shape());
        let hint = match (inner == columns, self.transpose_b) {
            (true, false) => "; --transpose-b would fit",
            (true, true) => "; they fit without --transpose-b",
            (false, _) => "",
        };
        ensure!(inner == b_rows, "cannot multiply {rows} × {inner} by {b_rows} × {columns}{hint}");

        let _spinner = console::spinner(format!("multiplying on {}", device.name()));
        let upload = |matrix: CsrMatrix<T>| device.upload_csr(&matrix);
        let (a, b) = (upload(a)?, b.map(upload).transpose()?);
        let product = device.spgemm(&a, b.as_ref().unwrap_or(&a));
        Ok(product
            .algorithm(self.algorithm)
            .drop_tolerance(self.drop_tolerance)
            .run()?
            .to_host()?)
    }
}
