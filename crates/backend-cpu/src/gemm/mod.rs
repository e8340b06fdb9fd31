//! The fused product, on dense, prepacked and 2:4 weights.
//!
//! A call becomes a [`Problem`], which has no type parameters. [`choice`] picks a kernel from a
//! [`KernelSet`], a [`Plan`] cuts the work into tasks, and [`nest`] runs each of them.

mod activation;
mod buffers;
mod choice;
mod copy;
mod epilogue;
mod kernel_set;
mod kernels;
mod nest;
mod packed;
mod plan;
mod pointwise;
mod problem;
mod runs;
mod small;
mod split;
pub mod tasks;

pub use copy::{Block, cell_width};
pub use epilogue::{Sums, Term, Terms};
pub use kernel_set::KernelSet;
pub use packed::{CpuWeights, Order, PackedWeights, for_each_panel};
pub use tasks::blocks;

use sparsefuse_core::ops::{Gemm, GemmOps, Matrix};
use sparsefuse_core::{DType, Element, Result};

use crate::Cpu;
use crate::simd::Grid;
use kernel_set::Method;
use plan::Plan;
use problem::{Problem, Source};
use small::Small;

impl GemmOps for Cpu {
    type Prepacked<T: Element> = CpuWeights<T, false>;
    type Packed24<T: Element> = CpuWeights<T, true>;

    fn gemm_kernels(&self) -> Vec<&'static str> {
        // Every instruction set has kernels for bf16.
        let sets = KernelSet::supported(DType::BF16);
        sets.flat_map(|set| Method::ALL.map(|method| set.name(method))).flatten().collect()
    }

    fn choose_gemm<T: Element>(&self, mut call: Gemm<'_, T, Self>) -> Result<String> {
        explain(self, &Problem::new(&mut call))
    }

    #[inline]
    fn launch_gemm<T: Element>(&self, mut call: Gemm<'_, T, Self>) -> Result<()> {
        // SAFETY: the call's placements lie within its memory, and it has borrowed its output.
        unsafe { multiply(self, &Problem::new(&mut call)) }
    }

    fn launch_prepack<T: Element>(
        &self,
        weights: Matrix<'_, T, Self>,
    ) -> Result<CpuWeights<T, false>> {
        let dense = Grid::new(weights.elements.memory.as_ptr(), weights.elements.at);
        // SAFETY: the matrix lies within its memory.
        unsafe { PackedWeights::dense(self, KernelSet::best(T::DTYPE), dense, weights.shape) }
            .map(CpuWeights::new)
    }
}

fn explain(device: &Cpu, problem: &Problem) -> Result<String> {
    if let Some(rows) = expanded(device, problem)? {
        return Ok(format!("{} expanded", explain(device, &problem.on(&rows))?));
    }
    Ok(match Small::new(problem) {
        Some(small) => format!("{} small", small.name()),
        None => Plan::new(problem)?.to_string(),
    })
}

/// The problem's grids must be valid, and nothing else may use its output.
unsafe fn multiply(device: &Cpu, problem: &Problem) -> Result<()> {
    // SAFETY: the caller's promises carry over.
    unsafe {
        if let Some(small) = Small::new(problem) {
            small.multiply();
            return Ok(());
        }
        match expanded(device, problem)? {
            Some(rows) => nest::multiply(device, &problem.on(&rows)),
            None => nest::multiply(device, problem),
        }
    }
}

/// Dense copies of 2:4 weights, and of any gated ones, that fill so little of their one panel that
/// its padding would cost many tokens more multiplies than their zeros do.
#[inline]
fn expanded(device: &Cpu, problem: &Problem) -> Result<Option<Vec<PackedWeights>>> {
    /// Enough tokens, and enough of their elements, to pay for the copies.
    const WORTHWHILE: [usize; 2] = [12, 2048];
    let (Source::Packed(weights), None) = (problem.weights, problem.kernel) else {
        return Ok(None);
    };
    let (set, tokens) = (KernelSet::best(problem.dtype), problem.m * problem.batches);
    let many = tokens >= WORTHWHILE[0] && tokens.saturating_mul(problem.k + 8) >= WORTHWHILE[1];
    if weights.order != Order::Sparse24 || 3 * problem.n > set.cell_width() || !many {
        return Ok(None);
    }
    let mut copies = Vec::new();
    for source in [Some(problem.weights), problem.gating] {
        if let Some(Source::Packed(weights)) = source {
            copies.push(crate::sparse24::expand_rows(device, set.dtype, weights)?);
        }
    }
    Ok(Some(copies))
}
