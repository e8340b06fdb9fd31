//! Other crates' dense arrays as operands and outputs.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;

use sparsefuse_backend_cpu::{Cpu, CpuBuffer};
use sparsefuse_core::{Device, Element, Error, Layout, Result, Tensor, View, ViewMut, Weights};

use crate::{HOST, try_with_capacity};

/// A dense array that can be an operand.
pub trait AsDense<T: Element> {
    /// Borrows the elements if they fill one block of memory, in any order of the axes.
    ///
    /// They are copied if an axis runs backwards or if there are gaps between them, since a gap
    /// may be another view's or uninitialised.
    ///
    /// ```
    /// # #[cfg(feature = "ndarray")] {
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let a = ndarray::array![[1.0, 2.0], [3.0, 4.0]];
    /// let product = Cpu::new().matmul(&a.as_dense()?, &a.t().as_dense()?).run()?;
    /// assert_eq!(product.as_ndarray()?, a.dot(&a.t()));
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    fn as_dense(&self) -> Result<Dense<'_, T>>;
}

/// A dense array that can be an output on the CPU.
pub trait AsDenseMut<T: Element> {
    /// Borrows the elements. A view that has gaps or runs backwards is an error.
    ///
    /// ```
    /// # #[cfg(feature = "faer")] {
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::prelude::*};
    /// let (a, mut c) = (faer::mat![[1.0], [2.0]], faer::Mat::zeros(2, 2));
    /// let a = a.as_dense()?;
    /// Cpu::new().matmul(&a, a.view().t()).run_into(c.as_dense_mut()?)?;
    /// assert_eq!(c[(1, 1)], 4.0);
    /// # }
    /// # Ok::<(), sparsefuse_core::Error>(())
    /// ```
    fn as_dense_mut(&mut self) -> Result<ViewMut<'_, T, Cpu>>;
}

/// A dense array on the host, borrowed or copied. `&dense` is an operand on the CPU.
#[derive(Clone, Debug)]
pub struct Dense<'a, T: Element> {
    values: Values<'a, T>,
    layout: Layout,
}

#[derive(Clone, Debug)]
enum Values<'a, T: Element> {
    Given(Cow<'a, [T]>),
    Copied(Arc<CpuBuffer<T>>),
}

impl<T: Element> Deref for Values<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Given(values) => values,
            Self::Copied(values) => values,
        }
    }
}

impl<'a, T: Element> Dense<'a, T> {
    /// For further implementations of [`AsDense`]. Fails unless `layout` fits `values`.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::Dense};
    /// assert!(Dense::new(&[1.0f32, 2.0][..], Layout::packed([1, 2])?).is_ok());
    /// assert!(Dense::new(&[1.0f32, 2.0][..], Layout::packed([2, 2])?).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(values: impl Into<Cow<'a, [T]>>, layout: Layout) -> Result<Self> {
        Self::checked(Values::Given(values.into()), layout)
    }

    /// An array with no gaps, whose elements `fill` writes in the order of memory.
    pub(crate) fn copied(
        layout: Layout,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Self> {
        let mut copy = HOST.allocate(layout.shape().count())?;
        fill(&mut copy)?;
        Self::checked(Values::Copied(Arc::new(copy)), layout)
    }

    fn checked(values: Values<'a, T>, layout: Layout) -> Result<Self> {
        HOST.view::<T>(&values, layout)?;
        Ok(Self { values, layout })
    }

    /// The array as an operand on the CPU.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::Dense};
    /// let x = Dense::new(vec![3.0f32, 4.0], Layout::packed([1, 2])?)?;
    /// assert_eq!(Cpu::new().matmul(&x, x.view().t()).run()?.to_vec()?, [25.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn view(&self) -> View<'_, T, Cpu> {
        HOST.view(&*self.values, self.layout).expect("`new` has checked the layout")
    }

    /// Copies the array to any device.
    ///
    /// ```
    /// # use {sparsefuse_backend_cpu::prelude::*, sparsefuse_interop::Dense};
    /// let by_columns = Dense::new(vec![1.0f32, 2.0, 3.0, 4.0], Layout::packed([2, 2])?.t())?;
    /// assert_eq!(by_columns.upload(&Cpu::new())?.to_vec()?, [1.0, 3.0, 2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload<D: Device>(&self, device: &D) -> Result<Tensor<T, D>> {
        let shape = self.layout.shape();
        if shape.count() == 0 {
            return device.zeros(shape);
        }
        if self.layout == Layout::from(*shape) {
            return device.upload(&self.values[..shape.count()], shape);
        }
        let mut packed = try_with_capacity(shape.count())?;
        pack(&self.values[self.layout.offset()..], shape, self.layout.strides(), &mut packed);
        device.upload(&packed, shape)
    }
}

/// Appends the elements in row-major order.
fn pack<T: Copy>(values: &[T], shape: &[usize], strides: &[usize], packed: &mut Vec<T>) {
    match (shape, strides) {
        (&[extent], &[stride]) => packed.extend((0..extent).map(|index| values[index * stride])),
        (&[extent, ref shape @ ..], &[stride, ref strides @ ..]) => {
            (0..extent).for_each(|index| pack(&values[index * stride..], shape, strides, packed));
        }
        _ => packed.push(values[0]),
    }
}

impl<'a, T: Element> From<&'a Dense<'_, T>> for View<'a, T, Cpu> {
    fn from(dense: &'a Dense<'_, T>) -> Self {
        dense.view()
    }
}

impl<'a, T: Element> From<&'a Dense<'_, T>> for Weights<'a, T, Cpu> {
    fn from(dense: &'a Dense<'_, T>) -> Self {
        dense.view().into()
    }
}

pub(crate) fn unborrowable(shape: &[usize], strides: &[isize]) -> Error {
    let found = format_args!("shape {shape:?} with strides {strides:?}");
    Error::invalid("out", found, "a view with no gaps, whose axes run forwards")
}
