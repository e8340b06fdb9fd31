use ndarray::{Array, ArrayRef, ArrayView, ArrayViewMut, Dimension, Slice};
use sparsefuse_backend_cpu::Cpu;
use sparsefuse_core::{Device, Element, Error, Layout, MAX_RANK, Result, Shape, Tensor, ViewMut};

use crate::dense::unborrowable;
use crate::{AsDense, AsDenseMut, Dense, HOST};

/// `None` if an axis runs backwards.
fn forward_layout<T, I: Dimension>(array: &ArrayRef<T, I>) -> Result<Option<Layout>> {
    let (shape, mut strides) = (Shape::new(array.shape())?, [0; MAX_RANK]);
    for (axis, &stride) in array.strides().iter().enumerate().filter(|(axis, _)| shape[*axis] > 1) {
        let Ok(stride) = stride.try_into() else { return Ok(None) };
        strides[axis] = stride;
    }
    Layout::strided(shape, &strides[..shape.len()]).map(Some)
}

impl<T: Element, I: Dimension> AsDense<T> for ArrayRef<T, I> {
    fn as_dense(&self) -> Result<Dense<'_, T>> {
        // A broadcast axis adds no memory.
        let distinct = self.slice_each_axis(|axis| {
            Slice::from(..if axis.stride == 0 { axis.len.min(1) } else { axis.len })
        });
        if let Some((values, layout)) = distinct.to_slice_memory_order().zip(forward_layout(self)?)
        {
            return Dense::new(values, layout);
        }
        Dense::copied(Layout::packed(self.shape())?, |copy| {
            ArrayViewMut::from_shape(self.raw_dim(), copy).map_err(mismatch)?.assign(self);
            Ok(())
        })
    }
}

impl<T: Element, I: Dimension> AsDenseMut<T> for ArrayRef<T, I> {
    fn as_dense_mut(&mut self) -> Result<ViewMut<'_, T, Cpu>> {
        let fills_a_block = self.as_slice_memory_order().is_some();
        let layout = forward_layout(self)?.filter(|_| fills_a_block);
        let layout = layout.ok_or_else(|| unborrowable(self.shape(), self.strides()))?;
        HOST.view_mut(self.as_slice_memory_order_mut().unwrap_or_default(), layout)
    }
}

fn mismatch(error: ndarray::ShapeError) -> Error {
    Error::invalid("tensor", error, "a shape that ndarray can hold")
}

fn dimension<I: Dimension>(shape: Shape) -> Result<I> {
    I::from_dimension(&ndarray::IxDyn(&shape)).ok_or_else(|| {
        let expected = format_args!("{} dimensions", I::NDIM.unwrap_or_default());
        Error::invalid("tensor", format_args!("shape {shape:?}"), expected)
    })
}

/// A tensor of any device as an ndarray.
pub trait ToNdarray<T> {
    /// Waits for the device and copies the tensor. Fails unless it has the dimensions of `I`.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let x = Cpu::new().upload(&[1.0f32, 2.0], [2, 1])?;
    /// assert_eq!(x.to_ndarray::<ndarray::Ix2>()?, ndarray::array![[1.0], [2.0]]);
    /// # Ok::<(), Error>(())
    /// ```
    fn to_ndarray<I: Dimension>(&self) -> Result<Array<T, I>>;
}

impl<T: Element, D: Device> ToNdarray<T> for Tensor<T, D> {
    fn to_ndarray<I: Dimension>(&self) -> Result<Array<T, I>> {
        Array::from_shape_vec(dimension::<I>(self.shape())?, self.to_vec()?).map_err(mismatch)
    }
}

/// A tensor of the CPU as an ndarray view.
pub trait AsNdarray<T> {
    /// Borrows the tensor. Fails unless it has the dimensions of `I`.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let x = Cpu::new().upload(&[1.0f32, 2.0], [2, 1])?;
    /// let view: ndarray::ArrayView2<f32> = x.as_ndarray()?;
    /// assert_eq!(view[[1, 0]], 2.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn as_ndarray<I: Dimension>(&self) -> Result<ArrayView<'_, T, I>>;
}

impl<T: Element> AsNdarray<T> for Tensor<T, Cpu> {
    fn as_ndarray<I: Dimension>(&self) -> Result<ArrayView<'_, T, I>> {
        ArrayView::from_shape(dimension::<I>(self.shape())?, self.memory()).map_err(mismatch)
    }
}
