//! The fused product: `work` describes a call, `choice` plans it and `run` launches the plan.

mod choice;
mod cost;
mod hopper;
mod hopper_cost;
mod kernels;
mod memo;
mod parameters;
mod plan;
mod portable_cost;
mod repack;
mod run;
mod tensor_map;
mod warp_tiles;
mod work;

pub(crate) use memo::Schedules;
pub(crate) use parameters::{Epilogue, Strided};
pub use repack::CudaPrepacked;
pub(crate) use work::extent;

use sparsefuse_core::ops::{Gemm, GemmOps, Matrix};
use sparsefuse_core::{Element, Result};

use crate::Cuda;
use crate::sparse24::CudaPacked24;
use work::Work;

impl GemmOps for Cuda {
    type Prepacked<T: Element> = CudaPrepacked<T>;
    type Packed24<T: Element> = CudaPacked24<T>;

    fn gemm_kernels(&self) -> Vec<&'static str> {
        kernels::on(self.facts()).map(|kernel| kernel.name).collect()
    }

    fn choose_gemm<T: Element>(&self, gemm: Gemm<'_, T, Self>) -> Result<String> {
        let forced = gemm.kernel;
        let work = Work::new(&mut self.call()?, gemm)?;
        Ok(choice::choose(&work, self.facts(), forced)?.to_string())
    }

    fn launch_gemm<T: Element>(&self, gemm: Gemm<'_, T, Self>) -> Result<()> {
        let (mut call, forced) = (self.call()?, gemm.kernel);
        let work = Work::new(&mut call, gemm)?;
        let schedule = call.state.schedules.of(&work, self.facts(), forced)?;
        run::run(&mut call, &work, &schedule)
    }

    fn launch_prepack<T: Element>(&self, weights: Matrix<'_, T, Self>) -> Result<CudaPrepacked<T>> {
        CudaPrepacked::new(self, weights)
    }
}
