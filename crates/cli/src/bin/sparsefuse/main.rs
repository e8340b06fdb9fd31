//! The `sparsefuse` command.

#![forbid(unsafe_code)]

mod bench;
mod console;
mod devices;
mod prune;
mod spgemm;

use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};
use sparsefuse::{AnyDevice, DType, DeviceKind};

/// Fused GEMM, 2:4 sparsity and sparse matrix products on CPU, CUDA and wgpu.
#[derive(Parser)]
#[command(name = "sparsefuse", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Where to compute: auto, cpu, cuda or wgpu
    #[arg(long, global = true, default_value_t, display_order = 100)]
    device: DeviceKind,

    /// The element type: f16, bf16, f32 or f64
    ///
    /// The default is f64 for sparse matrices, each layer's own type for prune, and otherwise f32.
    #[arg(long, global = true, display_order = 100)]
    dtype: Option<DType>,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices, and say why any is missing
    Devices,
    /// Multiply two sparse matrices from Matrix Market or .npz files
    Spgemm(spgemm::Args),
    /// Prune the linear layers of a safetensors file or folder to 2:4
    Prune(prune::Args),
    /// Time one operation and check its result
    Bench(bench::Args),
}

fn run(Cli { command, device, dtype }: Cli) -> Result<()> {
    match command {
        Command::Devices => devices::list(device),
        Command::Spgemm(args) => args.run(AnyDevice::open(device)?, dtype),
        Command::Prune(args) => args.run(&AnyDevice::open(device)?, dtype),
        Command::Bench(args) => args.run(&AnyDevice::open(device)?, dtype),
    }
}

fn main() -> ExitCode {
    match Cli::try_parse().map(run) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => {
            console::error(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
        Err(help)
            if !help.use_stderr()
                || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            help.exit()
        }
        Err(misuse) => {
            let message = misuse.to_string();
            let mut paragraphs = message.split("\n\n").map(str::trim);
            console::error(paragraphs.next().unwrap_or_default());
            let tip = paragraphs.find(|paragraph| paragraph.starts_with("tip:"));
            console::error(tip.unwrap_or("Add --help to see the options."));
            ExitCode::from(2)
        }
    }
}
