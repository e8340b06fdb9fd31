//! The requests that `time-cases` answers.

use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use sparsefuse::prelude::*;
use sparsefuse::with_element;
use sparsefuse_cli::timing::{
    MatmulCase, Method, NormalMatrix, WeightForm, time_prune, time_spgemm,
};

use crate::dense_cases::{batched, multiply_files};
use crate::matrices::Source;
use crate::spmm_cases::spmm;
use crate::strided::{Pools, Strided};
use crate::surroundings::{Work, round_trip, transfers, validation};
use crate::{Result, sparse_cases};

/// A case, and how to time it.
#[derive(Debug, Deserialize)]
pub struct Request {
    #[serde(flatten)]
    case: Case,
    rotation_bytes: usize,
    samples: usize,
    patience_s: f64,
    /// Whether to report each round, and wait for a line that says whether to go on.
    #[serde(default)]
    takes_turns: bool,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Case {
    /// `fused` adds a bias, GELU and, unless `no_residual`, a residual.
    Matmul {
        dtype: String,
        extents: [usize; 3],
        weights: Form,
        fused: bool,
        #[serde(default)]
        no_residual: bool,
    },
    Strided(Box<Strided>),
    /// SwiGLU on dense weights.
    Gated {
        dtype: String,
        extents: [usize; 3],
    },
    Batched {
        dtype: String,
        batches: usize,
        extents: [usize; 3],
    },
    MultiplyFiles {
        folder: PathBuf,
        extents: [usize; 3],
    },
    Prune {
        dtype: String,
        shape: [usize; 2],
    },
    Spgemm {
        source: Source,
    },
    /// CSR times dense, for each dtype and width.
    Spmm {
        source: Source,
        cases: Vec<(String, usize)>,
    },
    Planned {
        source: Source,
    },
    Scratch {
        source: Source,
    },
    Growth {
        source: Source,
    },
    /// Reads a Matrix Market file, and writes it again to `copy`.
    MatrixMarket {
        path: PathBuf,
        copy: PathBuf,
    },
    TopK {
        source: Source,
        k: usize,
        keep_above: Option<f64>,
    },
    Triangles {
        source: Source,
    },
    /// The host's time for an 8 × 8 × 8 product into a given output.
    Latency {
        dtype: String,
    },
    /// The same on a `Cpu` itself, without the dispatch of an `AnyDevice`.
    CpuLatency {
        dtype: String,
    },
    /// Writes a matrix for the peers: `offsets`, `columns` and `values` files of native numbers.
    Export {
        source: Source,
        folder: PathBuf,
    },
    RoundTrip {
        dtype: String,
        work: Work,
    },
    Transfers {
        bytes: usize,
    },
    Validation {
        source: Source,
    },
    /// A copy in host memory that reads and writes `bytes` in all.
    HostCopy {
        bytes: usize,
    },
    #[cfg(feature = "gemm-peer")]
    GemmCrate {
        dtype: String,
        extents: [usize; 3],
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Form {
    Dense,
    Prepacked,
    Sparse24,
}

impl From<Form> for WeightForm {
    fn from(form: Form) -> Self {
        match form {
            Form::Dense => Self::Dense,
            Form::Prepacked => Self::Prepacked,
            Form::Sparse24 => Self::Sparse24,
        }
    }
}

impl Request {
    /// Runs the case. Times are median microseconds, under the key `us`.
    pub fn answer(self, device: &AnyDevice, pools: &mut Pools) -> Result<Value> {
        let patience = Duration::try_from_secs_f64(self.patience_s)?;
        let after_round = self.takes_turns.then_some(after_round as fn(f64) -> bool);
        let method = Method {
            rotation_bytes: self.rotation_bytes,
            samples: self.samples,
            patience,
            after_round,
            ..Method::on(device.kind())
        };
        Ok(match self.case {
            Case::Matmul { dtype, extents: [m, n, k], weights, fused, no_residual } => {
                let activation = if fused { Activation::Gelu } else { Activation::None };
                let bare = MatmulCase::new(m, n, k);
                let case = MatmulCase {
                    weights: weights.into(),
                    bias: fused,
                    activation,
                    residual: fused && !no_residual,
                    ..bare
                };
                let timed = with_element!(dtype.parse()?, T => case.time::<T, _>(device, method)?);
                json!({ "us": timed.median_us, "note": timed.kernel })
            }
            Case::Strided(case) => case.answer(device, pools, self.samples)?,
            Case::Gated { dtype, extents: [m, n, k] } => {
                let case = MatmulCase {
                    gated: true,
                    activation: Activation::Silu,
                    ..MatmulCase::new(m, n, k)
                };
                let timed = with_element!(dtype.parse()?, T => case.time::<T, _>(device, method)?);
                json!({ "us": timed.median_us, "note": timed.kernel })
            }
            Case::Batched { dtype, batches, extents } => {
                let us = with_element!(dtype.parse()?, T => batched::<T>(device, batches, extents, method)?);
                json!({ "us": us })
            }
            Case::MultiplyFiles { folder, extents } => {
                json!({ "kernel": multiply_files(device, &folder, extents)? })
            }
            Case::Prune { dtype, shape } => {
                let timed =
                    with_element!(dtype.parse()?, T => time_prune::<T, _>(device, shape, method)?);
                json!({ "us": timed.median_us, "bytes": timed.bytes })
            }
            Case::Spgemm { source } => {
                let timed = time_spgemm(device, &source.matrix()?, method)?;
                json!({ "us": timed.median_us, "nnz": timed.nnz })
            }
            Case::Spmm { source, cases } => spmm(device, &source.matrix()?, &cases, method)?,
            Case::Planned { source } => sparse_cases::planned(device, &source.matrix()?, method)?,
            Case::Scratch { source } => sparse_cases::scratch(device, &source.matrix()?)?,
            Case::Growth { source } => sparse_cases::growth(device, &source.matrix()?, method)?,
            Case::MatrixMarket { path, copy } => sparse_cases::matrix_market(&path, &copy, method)?,
            Case::TopK { source, k, keep_above } => {
                sparse_cases::top_k(device, source.matrix()?, k, keep_above, method)?
            }
            Case::Triangles { source } => {
                sparse_cases::triangles(device, &source.matrix()?, method)?
            }
            Case::Latency { dtype } => {
                json!({ "us": with_element!(dtype.parse()?, T => latency::<T, _>(device, method)?) })
            }
            Case::CpuLatency { dtype } => {
                let cpu = &Cpu::new();
                json!({ "us": with_element!(dtype.parse()?, T => latency::<T, _>(cpu, method)?) })
            }
            Case::Export { source, folder } => {
                let matrix = source.matrix()?;
                std::fs::write(folder.join("offsets"), bytemuck::cast_slice(matrix.offsets()))?;
                std::fs::write(folder.join("columns"), bytemuck::cast_slice(matrix.columns()))?;
                std::fs::write(folder.join("values"), bytemuck::cast_slice(matrix.values()))?;
                json!({ "shape": matrix.shape() })
            }
            Case::RoundTrip { dtype, work } => {
                json!({ "us": with_element!(dtype.parse()?, T => round_trip::<T>(device, work)?) })
            }
            Case::Transfers { bytes } => transfers(device, bytes, method)?,
            Case::Validation { source } => validation(device, &source, method)?,
            Case::HostCopy { bytes } => json!({ "us": host_copy(bytes, method)? }),
            #[cfg(feature = "gemm-peer")]
            Case::GemmCrate { dtype, extents } => {
                json!({ "us": crate::gemm_peer::time(dtype.parse()?, extents, method)? })
            }
        })
    }
}

fn latency<T: Element, D: Backend>(device: &D, method: Method) -> Result<f64> {
    // Few enough that a GPU's queue never fills and blocks the host.
    const CALLS: u32 = 200;
    const SAMPLES: usize = 101;
    // The same product, for the check of its result.
    MatmulCase::new(8, 8, 8).time::<T, _>(
        device,
        Method { rotation_bytes: 0, samples: 1, after_round: None, ..method },
    )?;
    let operand = |seed| NormalMatrix::<T>::new([8, 8], 1.0, seed).upload(device);
    let (x, w, mut out) = (operand(1)?, operand(2)?, operand(3)?);
    loop {
        let mut times = Vec::new();
        for _ in 0..SAMPLES {
            let start = Instant::now();
            for _ in 0..CALLS {
                device.matmul(black_box(&x), black_box(&w).t()).run_into(black_box(&mut out))?;
            }
            times.push(start.elapsed());
            device.synchronize()?;
        }
        times.sort_unstable();
        let us = times[SAMPLES / 2].as_secs_f64() * 1e6 / f64::from(CALLS);
        if !method.after_round.is_some_and(|after_round| after_round(us)) {
            return Ok(us);
        }
    }
}

fn after_round(us: f64) -> bool {
    println!("{}", json!({ "round": us }));
    read_line().is_some_and(|line| line.is_ok_and(|line| line == "true"))
}

/// The next line of standard input, which stays unlocked between calls.
pub fn read_line() -> Option<std::io::Result<String>> {
    std::io::stdin().lines().next()
}

fn host_copy(bytes: usize, method: Method) -> Result<f64> {
    const PIECE: usize = 1 << 20;
    let (from, mut to) = (vec![1u8; bytes / 2], vec![0u8; bytes / 2]);
    Ok(method.time_queued(&Cpu::new(), 1, &mut |_| {
        let pieces = black_box(&mut to).par_chunks_mut(PIECE).zip(from.par_chunks(PIECE));
        pieces.for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    })?)
}
