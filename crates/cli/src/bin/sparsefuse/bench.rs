//! `sparsefuse bench`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};
use sparsefuse::{Activation, AnyDevice, DType, Device, Element, with_element};
use sparsefuse_cli::timing::{MatmulCase, Method, WeightForm, time_prune, time_spgemm};

use crate::{console, spgemm};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    operation: Operation,

    /// Print one JSON object
    #[arg(long, global = true, display_order = 99)]
    json: bool,
}

#[derive(Subcommand)]
enum Operation {
    /// Time x[M,K]·W[N,K]ᵀ
    Matmul(MatmulArgs),
    /// Time the pruning and packing of W[N,K]
    Prune {
        /// The rows of W
        n: usize,
        /// The columns of W
        k: usize,
    },
    /// Time A·A, or A·Aᵀ if A is not square
    Spgemm {
        /// A Matrix Market file, plain or gzip
        #[arg(value_name = "A.mtx")]
        a: PathBuf,
    },
}

#[derive(clap::Args)]
struct MatmulArgs {
    /// The rows of x
    m: usize,
    /// The rows of W
    n: usize,
    /// The columns of both
    k: usize,

    /// Prune W to 2:4 first
    #[arg(long, conflicts_with = "prepacked")]
    sparse24: bool,

    /// Prepack W first
    #[arg(long)]
    prepacked: bool,

    /// Add a bias
    #[arg(long)]
    bias: bool,

    /// One of none, relu, gelu, gelu-tanh, silu, sigmoid and tanh
    #[arg(long, value_name = "NAME", default_value_t)]
    activation: Activation,

    /// Add a residual
    #[arg(long)]
    residual: bool,
}

struct Report {
    kernel: String,
    median_us: f64,
    /// The rest, for people.
    summary: String,
    /// The rest, as a JSON object.
    fields: Value,
}

impl Args {
    pub fn run(&self, device: &AnyDevice, dtype: Option<DType>) -> Result<()> {
        let is_sparse = matches!(self.operation, Operation::Spgemm { .. });
        let dtype = dtype.unwrap_or(if is_sparse { spgemm::DEFAULT_DTYPE } else { DType::F32 });
        let Report { kernel, median_us, summary, mut fields } =
            with_element!(dtype, T => self.operation.time::<T>(device))?;
        let device = device.name();
        if !self.json {
            return console::print(&format!(
                "device  {device}\nkernel  {kernel}\nmedian  {median_us:.2} µs in {dtype}: {summary}"
            ));
        }
        fields["device"] = device.into();
        fields["dtype"] = dtype.name().into();
        fields["kernel"] = kernel.into();
        fields["median_us"] = median_us.into();
        console::print(&fields.to_string())
    }
}

impl Operation {
    fn time<T: Element>(&self, device: &AnyDevice) -> Result<Report> {
        let method = Method::on(device.kind());
        let spinner = || console::spinner(format!("timing on {}", device.name()));
        Ok(match self {
            Self::Matmul(args) => {
                let (case, _spinner) = (args.case(), spinner());
                let timed = case.time::<T, _>(device, method)?;
                let (gflops, max_error) = (case.flops() / timed.median_us / 1e3, timed.max_error);
                Report {
                    kernel: timed.kernel,
                    median_us: timed.median_us,
                    summary: format!("{gflops:.1} GFLOP/s, largest error {max_error:.1e}"),
                    fields: json!({ "max_error": max_error }),
                }
            }
            Self::Prune { n, k } => {
                let _spinner = spinner();
                let timed = time_prune::<T, _>(device, [*n, *k], method)?;
                Report {
                    kernel: "prune24".into(),
                    median_us: timed.median_us,
                    summary: format!("{:.1} GB/s", timed.bytes as f64 / timed.median_us / 1e3),
                    fields: json!({ "bytes": timed.bytes }),
                }
            }
            Self::Spgemm { a } => {
                let (a, _spinner) = (spgemm::read::<T>(a)?, spinner());
                let timed = time_spgemm(device, &a, method)?;
                Report {
                    kernel: "spgemm auto".into(),
                    median_us: timed.median_us,
                    summary: format!("{} products, {} entries", timed.products, timed.nnz),
                    fields: json!({ "nnz": timed.nnz, "products": timed.products }),
                }
            }
        })
    }
}

impl MatmulArgs {
    fn case(&self) -> MatmulCase<'static> {
        let &Self { m, n, k, sparse24, prepacked, bias, activation, residual } = self;
        let weights = match (sparse24, prepacked) {
            (true, _) => WeightForm::Sparse24,
            (_, true) => WeightForm::Prepacked,
            _ => WeightForm::Dense,
        };
        MatmulCase { weights, bias, activation, residual, ..MatmulCase::new(m, n, k) }
    }
}
