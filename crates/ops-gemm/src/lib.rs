//! The fused matrix product of sparsefuse: builder, checks and naive reference.
//!
//! `out = activation(alpha·A·B + beta·C + bias) + residual`, where every term but `A·B` is optional.

#![forbid(unsafe_code)]

mod backward;
mod broadcast;
pub mod epilogue;
mod matmul;
mod prepacked;
pub mod reference;
mod terms;

pub use backward::{Backward, Gradient, Saved};
pub use matmul::Matmul;
pub use prepacked::Prepacked;

use sparsefuse_core::ops::{GemmOps, Matrix};
use sparsefuse_core::{Element, Result, View, Weights};

/// The dense calls, on every device.
pub trait MatmulExt: GemmOps {
    /// Starts the product of `a`, `[.., M, K]`, and `b`, `[.., K, N]`. Leading dimensions broadcast.
    ///
    /// For `[N, K]` weights, dense, prepacked or 2:4, pass `weights.t()`.
    #[inline]
    fn matmul<'a, T: Element>(
        &'a self,
        a: impl Into<View<'a, T, Self>>,
        b: impl Into<Weights<'a, T, Self>>,
    ) -> Matmul<'a, T, Self> {
        Matmul::new(terms::Terms::new(self, a.into(), b.into()))
    }

    /// The names that [`Matmul::kernel`] accepts on this device.
    fn matmul_kernels(&self) -> Vec<&'static str> {
        self.gemm_kernels()
    }

    /// Copies `[N, K]` weights into the order that this device multiplies fastest.
    fn prepack<'a, T: Element>(
        &self,
        weights: impl Into<View<'a, T, Self>>,
    ) -> Result<Prepacked<T, Self>> {
        self.launch_prepack(Matrix::new("weights", weights.into())?).map(Prepacked)
    }
}

impl<D: GemmOps> MatmulExt for D {}

/// The names that dense products need.
pub mod prelude {
    pub use crate::{Backward, Gradient, Matmul, MatmulExt, Prepacked, Saved};
}
