//! Element types, tensors, views and the traits that sparsefuse backends implement.
//!
//! Programs use these through the `sparsefuse` crate or a backend's `prelude`. The [`ops`] module
//! is the boundary between the builders and the backends.

#![forbid(unsafe_code)]

pub mod accuracy;
mod activation;
mod device;
mod dtype;
mod error;
mod layout;
pub mod ops;
mod shape;
mod tensor;
mod view;

pub use activation::Activation;
pub use device::{Backend, Device};
pub use dtype::{DType, Element, Plain};
pub use error::{Error, Result, try_filled};
pub use half::{self, bf16, f16};
pub use layout::Layout;
pub use ops::Algorithm;
pub use shape::{MAX_RANK, Shape};
pub use tensor::Tensor;
pub use view::{View, ViewMut, Weights};

/// The names that every backend's prelude starts from.
pub mod prelude {
    pub use crate::{
        Activation, Algorithm, Backend, DType, Device, Element, Error, Layout, Shape, Tensor, View,
        ViewMut, Weights, bf16, f16,
    };
}
