use std::fmt;

use sparsefuse_core::ops::{GemmOps, Packed};
use sparsefuse_core::{Element, Weights};

/// Dense `[N, K]` weights in the order that their device multiplies fastest.
pub struct Prepacked<T: Element, D: GemmOps>(pub(crate) D::Prepacked<T>);

impl<T: Element, D: GemmOps> Prepacked<T, D> {
    /// `[N, K]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.prepack(&dev.zeros::<f32>([2, 3])?)?.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    /// The `[K, N]` transpose, as the right operand of `matmul`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// assert_eq!(dev.matmul(&x, dev.prepack(&w)?.t()).run()?.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(&self) -> Weights<'_, T, D> {
        Weights::Prepacked(&self.0)
    }
}

impl<T: Element, D: GemmOps> fmt::Debug for Prepacked<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prepacked<{}>{:?}", T::DTYPE, self.shape())
    }
}
