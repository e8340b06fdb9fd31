use std::fmt;

use sparsefuse_core::ops::{GemmOps, Packed};
use sparsefuse_core::{Element, Weights};

/// Dense `[N, K]` weights in the order that their device multiplies fastest.
pub struct Prepacked<T: Element, D: GemmOps>(pub(crate) D::Prepacked<T>);

impl<T: Element, D: GemmOps> Prepacked<T, D> {
    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    /// The `[K, N]` transpose, as the right operand of `matmul`.
    pub fn t(&self) -> Weights<'_, T, D> {
        Weights::Prepacked(&self.0)
    }
}

impl<T: Element, D: GemmOps> fmt::Debug for Prepacked<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prepacked<{}>{:?}", T::DTYPE, self.shape())
    }
}
