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
use problem::Problem;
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
        let problem = &Problem::new(&mut call);
        Ok(match Small::new(problem) {
            Some(small) => format!("{} small", small.name()),
            None => Plan::new(problem)?.to_string(),
        })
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

/// The problem's grids must be valid, and nothing else may use its output.
unsafe fn multiply(device: &Cpu, problem: &Problem) -> Result<()> {
    // SAFETY: the caller's promises carry over.
    unsafe {
        if let Some(small) = Small::new(problem) {
            small.multiply();
            return Ok(());
        }
        nest::multiply(device, problem)
    }
}
