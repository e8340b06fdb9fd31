//! CUDA backend of sparsefuse, for Ampere and later. It needs a CUDA 12 driver and no toolkit.
//!
//! ```
//! use sparsefuse_backend_cuda::prelude::*;
//!
//! # if let Err(Error::NoDevice(why)) = Cuda::new(0) {
//! #     return Ok(eprintln!("skipped: {why}"));
//! # }
//! let dev = Cuda::new(0)?;
//! let x = dev.upload(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
//! assert_eq!(x.to_vec()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), Error>(())
//! ```
//!
//! The default feature `standalone` tells cudarc how to find the driver. Turn it off where another
//! crate configures cudarc, as candle does.

mod call;
mod csr;
mod device;
mod driver;
mod gemm;
mod launch;
mod pointwise;
mod pool;
mod raw;
mod sparse24;
mod spgemm;
mod staging;
mod timing;
mod workspace;

pub use cudarc;
pub use device::Cuda;
pub use gemm::CudaPrepacked;
pub use raw::RawSlice;
pub use sparse24::CudaPacked24;
pub use sparsefuse_core::half;

/// Everything that a program on this backend needs.
pub mod prelude {
    pub use sparsefuse_core::prelude::*;
    pub use sparsefuse_ops_gemm::prelude::*;
    pub use sparsefuse_ops_sparse::prelude::*;

    pub use crate::Cuda;
}
