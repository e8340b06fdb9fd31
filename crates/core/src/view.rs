use std::fmt;

use crate::ops::GemmOps;
use crate::{Device, Element, Layout, Result, Shape, Tensor};

/// An operand: borrowed device memory and a [`Layout`] that fits inside it.
pub struct View<'a, T: Element, D: Device> {
    pub(crate) memory: &'a D::Memory<T>,
    pub(crate) layout: Layout,
}

impl<'a, T: Element, D: Device> View<'a, T, D> {
    pub(crate) fn new(memory: &'a D::Memory<T>, layout: Layout) -> Result<Self> {
        layout.check_fits(D::capacity(memory))?;
        Ok(Self { memory, layout })
    }

    /// The borrowed memory.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.view(&[1.0f32, 2.0], Layout::packed([1])?)?.memory(), [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory(&self) -> &'a D::Memory<T> {
        self.memory
    }

    /// Where the elements lie.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.t().layout().strides(), [1, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The extents.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.view().shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> Shape {
        *self.layout.shape()
    }

    /// The last two dimensions swapped.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([5, 2, 3])?.view().t().shape(), [5, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[inline]
    pub fn t(self) -> Self {
        Self { layout: self.layout.t(), ..self }
    }
}

impl<T: Element, D: Device> Clone for View<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Element, D: Device> Copy for View<'_, T, D> {}

impl<T: Element, D: Device> fmt::Debug for View<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("View").field(&T::DTYPE).field(&self.layout).finish()
    }
}

impl<'a, T: Element, D: Device> From<&'a Tensor<T, D>> for View<'a, T, D> {
    #[inline]
    fn from(tensor: &'a Tensor<T, D>) -> Self {
        tensor.view()
    }
}

impl<'a, T: Element, D: Device> From<&View<'a, T, D>> for View<'a, T, D> {
    #[inline]
    fn from(view: &Self) -> Self {
        *view
    }
}

/// An output: device memory borrowed for writing, under a [`Layout`] whose elements are distinct.
pub struct ViewMut<'a, T: Element, D: Device> {
    pub(crate) memory: &'a mut D::Memory<T>,
    pub(crate) layout: Layout,
}

impl<'a, T: Element, D: Device> ViewMut<'a, T, D> {
    pub(crate) fn new(memory: &'a mut D::Memory<T>, layout: Layout) -> Result<Self> {
        layout.check_fits(D::capacity(memory))?;
        layout.check_distinct()?;
        Ok(Self { memory, layout })
    }

    /// Where the elements lie.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.view_mut().layout().strides(), [3, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The extents.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.view_mut().shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> Shape {
        *self.layout.shape()
    }

    /// The last two dimensions swapped.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.view_mut().t().shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[inline]
    pub fn t(self) -> Self {
        Self { layout: self.layout.t(), memory: self.memory }
    }
}

impl<T: Element, D: Device> fmt::Debug for ViewMut<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ViewMut").field(&T::DTYPE).field(&self.layout).finish()
    }
}

impl<'a, T: Element, D: Device> From<&'a mut Tensor<T, D>> for ViewMut<'a, T, D> {
    #[inline]
    fn from(tensor: &'a mut Tensor<T, D>) -> Self {
        tensor.view_mut()
    }
}

impl<'a, T: Element, D: Device> From<&'a mut ViewMut<'_, T, D>> for ViewMut<'a, T, D> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_, T, D>) -> Self {
        Self { memory: view.memory, layout: view.layout }
    }
}

/// The right operand of `matmul`, of shape `[K, N]`.
pub enum Weights<'a, T: Element, D: GemmOps> {
    /// Any view; leading dimensions are batches.
    Dense(View<'a, T, D>),
    /// The transpose of prepacked `[N, K]` weights.
    Prepacked(&'a D::Prepacked<T>),
    /// The transpose of 2:4 `[N, K]` weights.
    Sparse24(&'a D::Packed24<T>),
}

impl<T: Element, D: GemmOps> Clone for Weights<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Element, D: GemmOps> Copy for Weights<'_, T, D> {}

impl<'a, T: Element, D: GemmOps> From<View<'a, T, D>> for Weights<'a, T, D> {
    #[inline]
    fn from(view: View<'a, T, D>) -> Self {
        Self::Dense(view)
    }
}

impl<'a, T: Element, D: GemmOps> From<&View<'a, T, D>> for Weights<'a, T, D> {
    #[inline]
    fn from(view: &View<'a, T, D>) -> Self {
        Self::Dense(*view)
    }
}

impl<'a, T: Element, D: GemmOps> From<&'a Tensor<T, D>> for Weights<'a, T, D> {
    #[inline]
    fn from(tensor: &'a Tensor<T, D>) -> Self {
        Self::Dense(tensor.view())
    }
}
