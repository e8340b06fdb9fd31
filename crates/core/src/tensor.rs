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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = Tensor::from_buffer(&dev, dev.buffer_from(&[1.0f32, 2.0])?, [2, 1])?;
    /// assert_eq!(x.to_vec()?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_buffer(
        device: &D,
        buffer: D::Buffer<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let layout = Layout::packed(shape)?;
        layout.check_fits(D::capacity(buffer.borrow()))?;
        Ok(Self { device: device.clone(), buffer, layout, count: layout.shape().count() })
    }

    /// A tensor of unspecified values, for a call to fill.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, mut y) = (dev.upload(&[3.0f32], [1, 1])?, Tensor::allocate(&dev, [1, 1])?);
    /// dev.matmul(&x, &x).run_into(&mut y)?;
    /// assert_eq!(y.to_vec()?, [9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn allocate(device: &D, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = Shape::new(shape.as_ref())?;
        Self::from_buffer(device, device.allocate(shape.count())?, shape)
    }

    /// Gives up the buffer, with no copy.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.zeros::<f32>([2, 3])?;
    /// let vector = Tensor::<f32, _>::from_buffer(&dev, matrix.into_buffer(), [6])?;
    /// assert_eq!(vector.shape(), [6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn into_buffer(self) -> D::Buffer<T> {
        self.buffer
    }

    /// The extents.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> Shape {
        *self.layout.shape()
    }

    /// The device that holds the elements.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// assert_eq!(x.device().matmul(&x, w.t()).run()?.to_vec()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn device(&self) -> &D {
        &self.device
    }

    /// The memory, to view under another [`Layout`] or to pass to the caller's own kernels.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
    /// let second_row = dev.view(x.memory(), Layout::packed([1, 2])?.at(2))?;
    /// assert_eq!(dev.matmul(second_row, &x).run()?.to_vec()?, [15.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory(&self) -> &D::Memory<T> {
        self.buffer.borrow()
    }

    /// The memory, to write to. If it is swapped for one too small, the tensor's views are empty.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let mut x = dev.zeros::<f32>([2])?;
    /// dev.write(x.memory_mut(), 0, &[1.0, 2.0])?;
    /// assert_eq!(x.to_vec()?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory_mut(&mut self) -> &mut D::Memory<T> {
        self.buffer.borrow_mut()
    }

    /// The whole tensor as an operand. `&tensor` converts to the same.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.view().layout().strides(), [3, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn view(&self) -> View<'_, T, D> {
        View { memory: self.buffer.borrow(), layout: self.backed_layout() }
    }

    /// The whole tensor as an output. `&mut tensor` converts to the same.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let mut y = dev.zeros([2, 2])?;
    /// dev.matmul(x.t(), &w).run_into(y.view_mut().t())?;
    /// assert_eq!(y.to_vec()?, [3.0, 6.0, 4.0, 8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, D> {
        ViewMut { layout: self.backed_layout(), memory: self.buffer.borrow_mut() }
    }

    /// The same elements as an operand of another shape, such as a vector as a row or a column.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let v = dev.upload(&[3.0f32, 4.0], [2])?;
    /// assert_eq!(dev.matmul(v.view_as([1, 2])?, v.view_as([2, 1])?).run()?.to_vec()?, [25.0]);
    /// # Ok::<(), Error>(())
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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f32>([2, 3])?.t().shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn t(&self) -> View<'_, T, D> {
        self.view().t()
    }

    /// Waits for the device and copies the elements to the host, row-major.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.upload(&[1.0f32, 2.0], [2, 1])?.to_vec()?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.device.download(self.memory(), self.count)
    }
}

impl<T: Element, D: Device> fmt::Debug for Tensor<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor<{}>{:?} on {}", T::DTYPE, self.shape(), self.device.name())
    }
}
