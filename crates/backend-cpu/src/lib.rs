//! The CPU backend of sparsefuse: SIMD kernels chosen at run time, on the caller's rayon pool.

#![allow(
    clippy::needless_range_loop,
    reason = "index loops over registers unroll with no closure to inline"
)]

mod buffer;
mod csr;
mod device;
mod gemm;
mod lock;
mod simd;
mod sparse24;
mod spgemm;

pub use buffer::CpuBuffer;
pub use device::Cpu;
pub use sparsefuse_core::half;
pub use spgemm::CpuSpgemmPlan;

/// Everything that a program on the CPU needs.
pub mod prelude {
    pub use sparsefuse_core::prelude::*;
    pub use sparsefuse_ops_gemm::prelude::*;
    pub use sparsefuse_ops_sparse::prelude::*;

    pub use crate::Cpu;
}
