use std::borrow::{BorrowMut, Cow};
use std::fmt::Debug;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::ops::{CsrOps, GemmOps, PointwiseOps, Sparse24Ops, SpgemmOps};
use crate::{Element, Error, Layout, Plain, Result, Shape, Tensor, View, ViewMut};

/// The one bound that generic code needs: a device that runs all three products.
pub trait Backend: GemmOps + PointwiseOps + Sparse24Ops + SpgemmOps + CsrOps {}

impl<D: GemmOps + PointwiseOps + Sparse24Ops + SpgemmOps + CsrOps> Backend for D {}

/// A cheaply cloned handle to a device and its memory.
pub trait Device: Clone + Debug + Send + Sync + 'static {
    /// What views borrow: a slice, a `CudaSlice` or a wgpu buffer.
    type Memory<T: Plain>: ?Sized + Send + Sync + 'static;

    /// What tensors own.
    type Buffer<T: Plain>: BorrowMut<Self::Memory<T>> + Send + Sync + 'static;

    /// The backend and the hardware, for people to read: `cuda (NVIDIA H100 80GB HBM3)`.
    fn name(&self) -> String;

    /// How many values `memory` holds.
    fn capacity<T: Plain>(memory: &Self::Memory<T>) -> usize;

    /// A buffer of at least `len` unspecified values.
    fn allocate<T: Plain>(&self, len: usize) -> Result<Self::Buffer<T>>;

    /// A buffer of at least `len` zeros.
    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<Self::Buffer<T>>;

    /// Copies `values` into `memory` from index `start`, after the work queued so far.
    fn write<T: Plain>(
        &self,
        memory: &mut Self::Memory<T>,
        start: usize,
        values: &[T],
    ) -> Result<()>;

    /// Waits for the work queued so far and returns `range` of `memory`.
    fn read<'a, T: Plain>(
        &self,
        memory: &'a Self::Memory<T>,
        range: Range<usize>,
    ) -> Result<Cow<'a, [T]>>;

    /// Copies `range` of `from` into `to` from index `start`, after the work queued so far.
    fn copy<T: Plain>(
        &self,
        from: &Self::Memory<T>,
        range: Range<usize>,
        to: &mut Self::Memory<T>,
        start: usize,
    ) -> Result<()> {
        self.write(to, start, &self.read(from, range)?)
    }

    /// Waits for the work queued so far, and reports its faults.
    fn synchronize(&self) -> Result<()>;

    /// Times the calls that `work` queues, `samples` times after a warm-up.
    ///
    /// CUDA replays them from a graph between events, so there `work` must neither allocate nor
    /// wait once it has run before. Other devices report wall time.
    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        let mut sample = || {
            let start = Instant::now();
            work()?;
            self.synchronize()?;
            Ok(start.elapsed())
        };
        sample()?;
        (0..samples).map(|_| sample()).collect()
    }

    /// A buffer that holds a copy of `values`.
    fn buffer_from<T: Plain>(&self, values: &[T]) -> Result<Self::Buffer<T>> {
        let mut buffer = self.allocate(values.len())?;
        self.write(buffer.borrow_mut(), 0, values)?;
        Ok(buffer)
    }

    /// Waits for the work queued so far and copies the first `len` values of `memory` to the host.
    fn download<T: Plain>(&self, memory: &Self::Memory<T>, len: usize) -> Result<Vec<T>> {
        match self.read(memory, 0..len)? {
            Cow::Owned(values) => Ok(values),
            Cow::Borrowed(values) => {
                let mut copy = Vec::new();
                copy.try_reserve_exact(len).map_err(|_| Error::out_of_memory::<T>(len))?;
                copy.extend_from_slice(values);
                Ok(copy)
            }
        }
    }

    /// Copies row-major `values` to the device.
    fn upload<T: Element>(
        &self,
        values: &[T],
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor<T, Self>> {
        let shape = Shape::new(shape.as_ref())?;
        if values.len() != shape.count() {
            let expected = format_args!("{} for shape {shape:?}", shape.count());
            return Err(Error::invalid(
                "values",
                format_args!("{} elements", values.len()),
                expected,
            ));
        }
        Tensor::from_buffer(self, self.buffer_from(values)?, shape)
    }

    /// A tensor of zeros.
    fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor<T, Self>> {
        let shape = Shape::new(shape.as_ref())?;
        Tensor::from_buffer(self, self.allocate_zeroed(shape.count())?, shape)
    }

    /// Borrows the caller's memory as an operand, with no copy.
    fn view<'a, T: Element>(
        &self,
        memory: &'a Self::Memory<T>,
        layout: Layout,
    ) -> Result<View<'a, T, Self>> {
        View::new(memory, layout)
    }

    /// Borrows the caller's memory as an output, with no copy.
    fn view_mut<'a, T: Element>(
        &self,
        memory: &'a mut Self::Memory<T>,
        layout: Layout,
    ) -> Result<ViewMut<'a, T, Self>> {
        ViewMut::new(memory, layout)
    }
}
