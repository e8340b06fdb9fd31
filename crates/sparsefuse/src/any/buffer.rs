//! The boxes that hide a backend's types, and the operands that come out of them.

use std::any::Any;
use std::borrow::{Borrow, BorrowMut};
use std::fmt;
use std::marker::PhantomData;

use sparsefuse_core::ops::{Matrix, Operand, Output, Packed};
use sparsefuse_core::{Device, Element, Error, Plain, Result};

use super::AnyDevice;

/// A value of one backend's type.
pub(super) struct Boxed(pub Box<dyn Any + Send + Sync>);

impl Boxed {
    #[inline]
    pub fn open<V: Any>(&self, device: &impl Device, operand: &'static str) -> Result<&V> {
        self.0.downcast_ref().ok_or_else(|| foreign(operand, device.name()))
    }

    #[inline]
    pub fn open_mut<V: Any>(
        &mut self,
        device: &impl Device,
        operand: &'static str,
    ) -> Result<&mut V> {
        self.0.downcast_mut().ok_or_else(|| foreign(operand, device.name()))
    }
}

#[cold]
fn foreign(operand: &'static str, device: String) -> Error {
    Error::invalid(operand, "memory of another backend", format_args!("memory of {device}"))
}

/// A buffer under its device's type. Anyone can write a `Device` with a backend's buffers, and the
/// capacity that it reports must not pass for that backend's.
struct Owned<T: Plain, D: Device>(D::Buffer<T>);

/// The memory of an [`AnyDevice`]: a buffer of the device inside it.
pub struct AnyBuffer<T> {
    buffer: Boxed,
    pub(super) capacity: usize,
    values: PhantomData<T>,
}

impl<T: Plain> AnyBuffer<T> {
    /// Takes over a buffer of `device`, with no copy.
    ///
    /// ```
    /// # use sparsefuse::{AnyBuffer, prelude::*};
    /// let cpu = Cpu::new();
    /// let buffer = AnyBuffer::new(&cpu, cpu.buffer_from(&[1.0f32, 2.0])?);
    /// assert_eq!(Tensor::from_buffer(&AnyDevice::Cpu(cpu), buffer, [2])?.to_vec()?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new<D: Device>(_device: &D, buffer: D::Buffer<T>) -> Self {
        let capacity = D::capacity::<T>(buffer.borrow());
        Self { buffer: Boxed(Box::new(Owned::<T, D>(buffer))), capacity, values: PhantomData }
    }

    /// The memory inside, if it belongs to the backend `D`.
    ///
    /// ```
    /// # use sparsefuse::{AnyBuffer, prelude::*};
    /// let x = AnyDevice::open(DeviceKind::Cpu)?.upload(&[1.0f32, 2.0], [2])?;
    /// assert!(x.memory().memory::<Cpu>().is_some_and(|slice| slice.starts_with(&[1.0, 2.0])));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory<D: Device>(&self) -> Option<&D::Memory<T>> {
        self.buffer.0.downcast_ref::<Owned<T, D>>().map(|owned| owned.0.borrow())
    }

    #[inline]
    pub(super) fn open<D: Device>(
        &self,
        device: &D,
        operand: &'static str,
    ) -> Result<&D::Memory<T>> {
        self.buffer.open::<Owned<T, D>>(device, operand).map(|owned| owned.0.borrow())
    }

    /// Not public, since the memory could be swapped for less than `capacity`.
    #[inline]
    pub(super) fn open_mut<D: Device>(
        &mut self,
        device: &D,
        operand: &'static str,
    ) -> Result<&mut D::Memory<T>> {
        self.buffer.open_mut::<Owned<T, D>>(device, operand).map(|owned| owned.0.borrow_mut())
    }
}

impl<T: Plain> fmt::Debug for AnyBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyBuffer").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

/// Prepacked or 2:4 weights of the device inside an [`AnyDevice`].
pub struct AnyPacked {
    pub(super) weights: Boxed,
    shape: [usize; 2],
}

impl AnyPacked {
    pub(super) fn new(weights: impl Packed) -> Self {
        Self { shape: weights.shape(), weights: Boxed(Box::new(weights)) }
    }
}

impl Packed for AnyPacked {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }
}

#[inline(always)]
pub(super) fn operand<'a, T: Element, D: Device>(
    device: &D,
    name: &'static str,
    any: &Operand<'a, T, AnyDevice>,
) -> Result<Operand<'a, T, D>> {
    Ok(Operand { memory: any.memory.open(device, name)?, at: any.at })
}

#[inline(always)]
pub(super) fn output<'a, T: Element, D: Device>(
    device: &D,
    any: Output<'a, T, AnyDevice>,
) -> Result<Output<'a, T, D>> {
    Ok(Output { memory: any.memory.open_mut(device, "out")?, at: any.at })
}

pub(super) fn matrix<'a, T: Element, D: Device>(
    device: &D,
    any: Matrix<'a, T, AnyDevice>,
) -> Result<Matrix<'a, T, D>> {
    Ok(Matrix { shape: any.shape, elements: operand(device, "weights", &any.elements)? })
}
