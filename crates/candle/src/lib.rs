//! Dense, gated and 2:4 layers for [candle](candle_core), on sparsefuse's kernels.
//!
//! A layer reads candle's tensors where they lie, on the CPU or with the feature `cuda` on a GPU,
//! and applies its bias, activation, gate and residual in the product's own kernel.
//!
//! ```
//! use candle_core::{Device, Module, Tensor};
//! use sparsefuse_candle::{Activation, Linear, Weights};
//!
//! let w = Tensor::new(&[[1f32, -3., 2., 0.5], [4., 1., -5., 2.]], &Device::Cpu)?;
//! let x = Tensor::new(&[[1f32, 1., 2., 1.]], &Device::Cpu)?;
//!
//! let dense = Linear::new(Weights::dense(&w)?).with_activation(Activation::Relu);
//! assert_eq!(dense.forward(&x)?.to_vec2::<f32>()?, [[2.5, 0.]]);
//!
//! let pruned = Linear::new(Weights::prune(&w)?);
//! assert_eq!(pruned.forward(&x)?.to_vec2::<f32>()?, [[1., -6.]]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The layers are for inference: no gradient passes through them.

#![forbid(unsafe_code)]

mod bridge;
#[cfg(feature = "cuda")]
mod cuda;
mod layers;
mod stored;
mod weights;

pub use layers::{Gated, Linear};
pub use sparsefuse::Activation;
pub use sparsefuse::formats::safetensors::Checkpoint;
pub use weights::{Weights, load_tensor};
