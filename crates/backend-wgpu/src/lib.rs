//! The wgpu backend of sparsefuse: WGSL kernels for any GPU that Vulkan, Metal or DirectX 12 reaches.
//!
//! ```
//! use sparsefuse_backend_wgpu::prelude::*;
//!
//! # if let Err(Error::NoDevice(why)) = Wgpu::new() {
//! #     return Ok(eprintln!("skipped: {why}"));
//! # }
//! let dev = Wgpu::new()?;
//! let x = dev.upload(&[1.0f32, 2.0], [1, 2])?;
//! let w = dev.upload(&[3.0f32, 4.0], [1, 2])?;
//! assert_eq!(dev.matmul(&x, w.t()).run()?.to_vec()?, [11.0]);
//! # Ok::<(), Error>(())
//! ```

mod buffer;
mod capabilities;
mod commands;
mod csr;
mod device;
mod gemm;
mod pipelines;
mod pointwise;
mod sparse24;
mod spgemm;
mod strided;
mod transfer;

pub use buffer::WgpuBuffer;
pub use device::{Wgpu, WgpuOptions};
pub use gemm::WgpuWeights;
pub use sparsefuse_core::half;
pub use spgemm::SpgemmPlan;
pub use wgpu;

/// Everything that a program on wgpu needs.
pub mod prelude {
    pub use sparsefuse_core::prelude::*;
    pub use sparsefuse_ops_gemm::prelude::*;
    pub use sparsefuse_ops_sparse::prelude::*;

    pub use crate::{Wgpu, WgpuOptions};
}
