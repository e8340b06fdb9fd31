//! Three matrix products, on CPU, CUDA and wgpu, in f16, bf16, f32 and f64:
//!
//! - **Fused GEMM**: `activation(alpha·A·B + beta·C + bias) + residual` in one kernel.
//! - **2:4 sparsity**: weights pruned to two of every four values, with the same epilogue.
//! - **SpGEMM**: CSR × CSR, with an accumulator chosen for each row. Solvers also get CSR × dense
//!   with the same epilogue, the diagonal, row scaling and sums.
//!
//! ```
//! use sparsefuse::prelude::*;
//!
//! let dev = Cpu::new(); // or Cuda::new(0)?, Wgpu::new()?, AnyDevice::auto()?
//! let (tokens, n, k) = (1, 2, 4);
//! let x = dev.upload(&[1.0f32, 2.0, 3.0, 4.0], [tokens, k])?;
//! let w = dev.upload(&[1.0, -3.0, 2.0, 0.5, 4.0, 1.0, 5.0, 3.0], [n, k])?;
//! let (b, r) = (dev.upload(&[-3.0, 1.0], [n])?, dev.upload(&[0.5, 0.5], [tokens, n])?);
//!
//! let y = dev.matmul(&x, w.t()).bias(&b).activation(Activation::Gelu).residual(&r).run()?;
//! let y_host: Vec<f32> = y.to_vec()?;
//! assert!((y_host[0] - 0.5).abs() < 1e-4 && (y_host[1] - 34.5).abs() < 1e-4);
//!
//! let w24 = dev.prune24(&w).run()?;
//! let y = dev.matmul(&x, w24.t()).bias(&b).activation(Activation::Silu).run()?;
//! assert!((y.to_vec()?[1] - 20.0).abs() < 1e-4);
//! let pruned = dev.decompress24(&w24)?;
//! assert_eq!(pruned.to_vec()?, [0.0, -3.0, 2.0, 0.0, 4.0, 0.0, 5.0, 0.0]);
//!
//! let a = CsrMatrix::new([2, 2], vec![0, 2, 3], vec![0, 1, 1], vec![2.0, 3.0, 1e-6])?;
//! let a = dev.upload_csr(&a)?;
//! let c = dev.spgemm(&a, &a).drop_tolerance(1e-9).run()?;
//! let c_host: CsrMatrix<f64> = c.to_host()?;
//! assert_eq!((c_host.offsets(), c_host.columns()), (&[0, 2, 2][..], &[0, 1][..]));
//! # Ok::<(), Error>(())
//! ```
//!
//! Calls on a GPU are queued; reading a result back waits for them. Bad input, exhausted memory and
//! a missing device are [`Error`]s. Nothing falls back to another device or to less precision.
//!
//! # Your own memory, on any device
//!
//! Operands and outputs are views: memory, and a [`Layout`] within it. A slice, a `CudaSlice` or a
//! wgpu buffer serves with no copy. Generic code needs one bound, [`Backend`].
//!
//! ```
//! use sparsefuse::prelude::*;
//!
//! /// `out += x · wᵀ`
//! fn add_layer<D: Backend>(
//!     dev: &D,
//!     x: View<f32, D>,
//!     w: View<f32, D>,
//!     out: ViewMut<f32, D>,
//! ) -> sparsefuse::Result<()> {
//!     dev.matmul(x, w.t()).add_into(out)
//! }
//!
//! let dev = Cpu::new();
//! let (x, w, mut out) = ([1.0, 2.0], [3.0, 4.0, 5.0, 6.0], [100.0, -1.0, 200.0]);
//! add_layer(
//!     &dev,
//!     dev.view(&x, Layout::packed([1, 2])?)?,
//!     dev.view(&w, Layout::packed([2, 2])?)?,
//!     dev.view_mut(&mut out, Layout::strided([1, 2], [3, 2])?)?,
//! )?;
//! assert_eq!(out, [111.0, -1.0, 217.0]);
//! # Ok::<(), Error>(())
//! ```
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! | --- | --- | --- |
//! | `gemm` | yes | `matmul` and `prepack` |
//! | `sparse` | yes | 2:4 weights and CSR products |
//! | `cpu` | yes | `Cpu` |
//! | `cuda` | no | `Cuda`, for Ampere and later. It needs a CUDA 12 driver and no toolkit |
//! | `cuda-standalone` | yes | With `cuda`, tells cudarc how to find the driver. Turn it off beside candle |
//! | `wgpu` | no | `Wgpu`, on Vulkan, Metal or DirectX 12 |
//! | `formats` | no | Matrix Market and safetensors files |
//! | `ndarray`, `faer`, `sprs`, `nalgebra-sparse` | no | Conversions to and from that crate, in `interop` |
//!
//! With any backend comes `AnyDevice`, which chooses among them at run time. The crates `half`,
//! `cudarc` and `wgpu` are re-exported, at the versions that the calls take.

#![forbid(unsafe_code)]

#[cfg(any(feature = "cpu", feature = "cuda", feature = "wgpu"))]
mod any;

#[cfg(any(feature = "cpu", feature = "cuda", feature = "wgpu"))]
pub use any::{AnyBuffer, AnyDevice, DeviceKind};
#[cfg(feature = "cpu")]
pub use sparsefuse_backend_cpu::{self as cpu, Cpu};
#[cfg(feature = "cuda")]
pub use sparsefuse_backend_cuda::{self as cuda, Cuda, cudarc};
#[cfg(feature = "wgpu")]
pub use sparsefuse_backend_wgpu::{Wgpu, WgpuBuffer, WgpuOptions, wgpu};
pub use sparsefuse_core::prelude::*;
pub use sparsefuse_core::{MAX_RANK, Plain, Result, half, with_element};
#[cfg(feature = "formats")]
pub use sparsefuse_formats as formats;
#[cfg(feature = "interop")]
pub use sparsefuse_interop as interop;
#[cfg(feature = "gemm")]
pub use sparsefuse_ops_gemm::prelude::*;
#[cfg(feature = "sparse")]
pub use sparsefuse_ops_sparse::prelude::*;

/// The naive products that define every kernel's results, with the error that each element may have.
pub mod reference {
    pub use sparsefuse_core::accuracy::Expected;
    #[cfg(feature = "gemm")]
    pub use sparsefuse_ops_gemm::reference::{Product, activate, activation_tolerance, slope};
    #[cfg(feature = "sparse")]
    pub use sparsefuse_ops_sparse::reference::{
        Filters, Ranking, decompress24, diagonal, prune24, prune24_by, scale_rows, spgemm_row,
        spmm_row, sum_row,
    };
}

/// The devices, types and calls that the enabled features give.
pub mod prelude {
    pub use sparsefuse_core::prelude::*;
    #[cfg(feature = "interop")]
    pub use sparsefuse_interop::prelude::*;
    #[cfg(feature = "gemm")]
    pub use sparsefuse_ops_gemm::prelude::*;
    #[cfg(feature = "sparse")]
    pub use sparsefuse_ops_sparse::prelude::*;

    #[cfg(feature = "cpu")]
    pub use crate::Cpu;
    #[cfg(feature = "cuda")]
    pub use crate::Cuda;
    #[cfg(any(feature = "cpu", feature = "cuda", feature = "wgpu"))]
    pub use crate::{AnyDevice, DeviceKind};
    #[cfg(feature = "wgpu")]
    pub use crate::{Wgpu, WgpuOptions};
}
