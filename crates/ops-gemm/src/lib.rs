//! The fused matrix product of sparsefuse: builder, checks and naive reference.
//!
//! `out = activation(alpha·A·B + beta·C + bias) + residual`, where every term but `A·B` is optional.

#![forbid(unsafe_code)]

mod backward;
mod broadcast;
#[doc(hidden)]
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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[1.0f32, 2.0, 3.0, 4.0], [2, 1, 2])?; // two batches of one row
    /// let w = dev.upload(&[10.0, 1.0], [1, 2])?;
    /// assert_eq!(dev.matmul(&x, w.t()).run()?.to_vec()?, [12.0, 34.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    fn matmul<'a, T: Element>(
        &'a self,
        a: impl Into<View<'a, T, Self>>,
        b: impl Into<Weights<'a, T, Self>>,
    ) -> Matmul<'a, T, Self> {
        Matmul::new(terms::Terms::new(self, a.into(), b.into()))
    }

    /// The names that [`Matmul::kernel`] accepts on this device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// assert!(Cpu::new().matmul_kernels().contains(&"portable-outer"));
    /// ```
    fn matmul_kernels(&self) -> Vec<&'static str> {
        self.gemm_kernels()
    }

    /// Copies `[N, K]` weights into the order that this device multiplies fastest.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let packed = dev.prepack(&w)?;
    /// assert_eq!(dev.matmul(&x, packed.t()).run()?.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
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
