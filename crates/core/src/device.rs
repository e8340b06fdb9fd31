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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// assert!(Cpu::new().name().starts_with("cpu"));
    /// ```
    fn name(&self) -> String;

    /// How many values `memory` holds.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// assert_eq!(Cpu::capacity(&[1.0f32, 2.0]), 2);
    /// ```
    fn capacity<T: Plain>(memory: &Self::Memory<T>) -> usize;

    /// A buffer of at least `len` unspecified values.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert!(Cpu::capacity(&dev.allocate::<f32>(10)?) >= 10);
    /// # Ok::<(), Error>(())
    /// ```
    fn allocate<T: Plain>(&self, len: usize) -> Result<Self::Buffer<T>>;

    /// A buffer of at least `len` zeros.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.download(&dev.allocate_zeroed::<u32>(2)?, 2)?, [0, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<Self::Buffer<T>>;

    /// Copies `values` into `memory` from index `start`, after the work queued so far.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let mut x = dev.zeros::<f32>([3])?;
    /// dev.write(x.memory_mut(), 1, &[5.0, 6.0])?;
    /// assert_eq!(x.to_vec()?, [0.0, 5.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn write<T: Plain>(
        &self,
        memory: &mut Self::Memory<T>,
        start: usize,
        values: &[T],
    ) -> Result<()>;

    /// Waits for the work queued so far and returns `range` of `memory`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[1.0f32, 2.0, 3.0], [3])?;
    /// assert_eq!(*dev.read(x.memory(), 1..3)?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn read<'a, T: Plain>(
        &self,
        memory: &'a Self::Memory<T>,
        range: Range<usize>,
    ) -> Result<Cow<'a, [T]>>;

    /// Copies `range` of `from` into `to` from index `start`, after the work queued so far.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (from, mut to) = (dev.upload(&[1.0f32, 2.0], [2])?, dev.zeros([3])?);
    /// dev.copy(from.memory(), 0..2, to.memory_mut(), 1)?;
    /// assert_eq!(to.to_vec()?, [0.0, 1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let y = dev.matmul(&x, w.t()).run()?;
    /// dev.synchronize()?; // `y` is now ready for other streams and queues
    /// # Ok::<(), Error>(())
    /// ```
    fn synchronize(&self) -> Result<()>;

    /// Times the calls that `work` queues, `samples` times after a warm-up.
    ///
    /// CUDA replays them from a graph between events, so there `work` must neither allocate nor
    /// wait once it has run before. Other devices report wall time.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let mut y = dev.zeros([1, 1])?;
    /// let times = dev.time(5, &mut || dev.matmul(&x, w.t()).run_into(&mut y))?;
    /// assert_eq!(times.len(), 5);
    /// # Ok::<(), Error>(())
    /// ```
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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let buffer = dev.buffer_from(&[7u32, 8])?;
    /// assert_eq!(dev.download(&buffer, 2)?, [7, 8]);
    /// # Ok::<(), Error>(())
    /// ```
    fn buffer_from<T: Plain>(&self, values: &[T]) -> Result<Self::Buffer<T>> {
        let mut buffer = self.allocate(values.len())?;
        self.write(buffer.borrow_mut(), 0, values)?;
        Ok(buffer)
    }

    /// Waits for the work queued so far and copies the first `len` values of `memory` to the host.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let x = dev.upload(&[1.0f32, 2.0, 3.0], [3])?;
    /// assert_eq!(dev.download(x.memory(), 2)?, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.upload(&[bf16::ONE; 6], [2, 3])?.shape(), [2, 3]);
    /// assert!(dev.upload(&[bf16::ONE; 5], [2, 3]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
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
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert_eq!(dev.zeros::<f64>([1, 2])?.to_vec()?, [0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor<T, Self>> {
        let shape = Shape::new(shape.as_ref())?;
        Tensor::from_buffer(self, self.allocate_zeroed(shape.count())?, shape)
    }

    /// Borrows the caller's memory as an operand, with no copy.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let mine = [1.0f32, 2.0, 3.0, 4.0];
    /// let first_column = dev.view(&mine, Layout::strided([2, 1], [2, 1])?)?;
    /// assert_eq!(dev.matmul(first_column.t(), first_column).run()?.to_vec()?, [10.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn view<'a, T: Element>(
        &self,
        memory: &'a Self::Memory<T>,
        layout: Layout,
    ) -> Result<View<'a, T, Self>> {
        View::new(memory, layout)
    }

    /// Borrows the caller's memory as an output, with no copy.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let (x, w) = (dev.upload(&[1.0f32, 2.0], [1, 2])?, dev.upload(&[3.0, 4.0], [1, 2])?);
    /// let mut mine = [0.0; 3];
    /// dev.matmul(&x, w.t()).run_into(dev.view_mut(&mut mine, Layout::packed([1, 1])?.at(2))?)?;
    /// assert_eq!(mine, [0.0, 0.0, 11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn view_mut<'a, T: Element>(
        &self,
        memory: &'a mut Self::Memory<T>,
        layout: Layout,
    ) -> Result<ViewMut<'a, T, Self>> {
        ViewMut::new(memory, layout)
    }
}
