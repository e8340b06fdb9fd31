use std::borrow::{Borrow, BorrowMut};
use std::fmt;

use crate::{Device, Element, Error, Layout, Result, Shape, View, ViewMut};

/// A packed row-major array that owns its device memory.
pub struct Tensor<T: Element, D: Device> {
    device: D,
    buffer: D::Buffer<T>,
    layout: Layout,
    count: usize,
}

impl<T: Element, D: Device> Tensor<T, D> {
    /// Takes over a buffer, with no copy.
    pub fn from_buffer(
        device: &D,
        buffer: D::Buffer<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let layout = Layout::packed(shape)?;
        layout.check_fits(D::capacity(buffer.borrow()))?;
        Ok(Self { device: device.clone(), buffer, layout, count: layout.shape().count() })
    }

    /// Gives up the buffer, with no copy.
    pub fn into_buffer(self) -> D::Buffer<T> {
        self.buffer
    }

    /// The extents.
    pub fn shape(&self) -> Shape {
        *self.layout.shape()
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// The memory, to view under another [`Layout`] or to pass to the caller's own kernels.
    pub fn memory(&self) -> &D::Memory<T> {
        self.buffer.borrow()
    }

    /// The memory, to write to. If it is swapped for one too small, the tensor's views are empty.
    pub fn memory_mut(&mut self) -> &mut D::Memory<T> {
        self.buffer.borrow_mut()
    }

    /// The whole tensor as an operand. `&tensor` converts to the same.
    #[inline]
    pub fn view(&self) -> View<'_, T, D> {
        View { memory: self.buffer.borrow(), layout: self.backed_layout() }
    }

    /// The whole tensor as an output. `&mut tensor` converts to the same.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, D> {
        ViewMut { layout: self.backed_layout(), memory: self.buffer.borrow_mut() }
    }

    /// The same elements as an operand of another shape, such as a vector as a row or a column.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// fn as_row<D: Device>(vector: &Tensor<f32, D>) -> Result<View<'_, f32, D>, Error> {
    ///     vector.view_as([1, vector.shape().count()])
    /// }
    /// ```
    pub fn view_as(&self, shape: impl AsRef<[usize]>) -> Result<View<'_, T, D>> {
        let layout = Layout::packed(shape)?;
        if layout.shape().count() != self.count {
            let expected = format_args!("one of {} elements", self.count);
            return Err(Error::invalid("shape", format_args!("{:?}", layout.shape()), expected));
        }
        View::new(self.memory(), layout)
    }

    #[inline]
    fn backed_layout(&self) -> Layout {
        if D::capacity(self.memory()) >= self.count { self.layout } else { Shape::EMPTY.into() }
    }

    /// A view with the last two dimensions swapped.
    #[inline]
    pub fn t(&self) -> View<'_, T, D> {
        self.view().t()
    }

    /// Waits for the device and copies the elements to the host, row-major.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.device.download(self.memory(), self.count)
    }
}

impl<T: Element, D: Device> fmt::Debug for Tensor<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor<{}>{:?} on {}", T::DTYPE, self.shape(), self.device.name())
    }
}
