use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, result, sys};
use sparsefuse_core::{Device, Error, Plain, Result};

use crate::call::State;
use crate::driver::{self, Check, Stream};
use crate::pool::Pool;
use crate::staging::{self, Staging};

/// An NVIDIA GPU and the stream that calls are queued on. Clones share both.
///
/// Any [`CudaSlice`] of the same context serves as an operand. If it belongs to another stream, a
/// call runs after the work queued there, and later work there runs after the call.
#[derive(Clone)]
pub struct Cuda(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub state: Mutex<State>,
    pub pool: Pool,
    staging: Mutex<Staging>,
    pub facts: Facts,
    name: String,
    /// Last, since it keeps the context alive for the handles above.
    pub stream: Arc<CudaStream>,
}

/// What kernel choice needs to know of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Facts {
    /// Major and minor compute capability. Modules named `*_sm90` need exactly `(9, 0)`.
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    /// The most that one block may use.
    pub shared_bytes: u32,
    /// The peak.
    pub memory_bytes_per_second: u64,
    /// Whether f64 runs at half the rate of f32, as on most data-centre chips.
    pub has_fast_f64: bool,
}

#[cfg(test)]
pub(crate) const H100: Facts = Facts {
    capability: (9, 0),
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    memory_bytes_per_second: 3_350_000_000_000,
    has_fast_f64: true,
};

impl Cuda {
    /// Opens GPU number `ordinal` with a stream of its own, which graphs can capture.
    ///
    /// cudarc's event tracking is off on this handle to the primary context: it would double the
    /// cost of a call. To use tensors in your own work on other streams, order the streams yourself
    /// or start from [`Cuda::from_stream`].
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// match Cuda::new(0) {
    ///     Err(Error::NoDevice(why)) => println!("no GPU: {why}"),
    ///     dev => println!("{}", dev?.name()),
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::NoDevice(format!("no CUDA device {ordinal}; there are {count}")));
        }
        let context = CudaContext::new(ordinal).check()?;
        // SAFETY: the handle is new, and `Call` orders slices of other streams without events.
        unsafe { context.disable_event_tracking() };
        Self::from_stream(context.new_stream().check()?)
    }

    /// How many GPUs the driver sees.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// for ordinal in 0..Cuda::count().unwrap_or(0) {
    ///     println!("{}", Cuda::new(ordinal)?.name());
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn count() -> Result<usize> {
        driver::probe()?;
        let count = CudaContext::device_count();
        Ok(count.map_err(|error| Error::NoDevice(driver::describe(error)))? as usize)
    }

    /// Adopts the caller's stream and its context. The default and per-thread streams will do.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// # let context = dev.context();
    /// let stream = context.default_stream();
    /// let dev = Cuda::from_stream(stream.clone())?;
    /// assert_eq!(dev.stream().cu_stream(), stream.cu_stream());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_stream(stream: Arc<CudaStream>) -> Result<Self> {
        driver::probe()?;
        let context = stream.context();
        context.bind_to_thread().check()?;
        let attribute = |attribute| context.attribute(attribute).map(|value| value as u32).check();
        let (major, minor) = context.compute_capability().check()?;
        // With this the driver ignores machine code, and all our PTX is for Ampere.
        let only_ptx = std::env::var_os("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
        let facts = Facts {
            capability: if only_ptx { (8, 0) } else { (major as u32, minor as u32) },
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            // The clock is in kHz, with two transfers per cycle.
            memory_bytes_per_second: 2_000
                * u64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?.max(1))
                * u64::from(
                    attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?.max(8) / 8,
                ),
            has_fast_f64: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO,
            )? <= 2,
        };
        let name = context.name().check()?;
        if major < 8 {
            return Err(Error::NoDevice(format!(
                "{name} has compute capability {major}.{minor}, expected 8.0 or later"
            )));
        }
        let (state, pool) = (Mutex::new(State::new()?), Pool::new(context)?);
        Ok(Self(Arc::new(Shared { state, pool, staging: Mutex::default(), facts, name, stream })))
    }

    /// The stream that calls are queued on.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let x = dev.upload(&[1.0f32, 2.0], [2])?;
    /// assert_eq!(dev.stream().clone_dtoh(&x.memory().slice(..2)).ok(), Some(vec![1.0, 2.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// The stream's context.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// assert_eq!(dev.context().ordinal(), 0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.stream.context()
    }

    /// Waits for the stream, then hands the freed memory that is kept for reuse back to the system.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// drop(dev.zeros::<f32>([1 << 20])?);
    /// dev.trim_memory()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn trim_memory(&self) -> Result<()> {
        self.synchronize()?;
        self.0.pool.trim()
    }

    /// Waits for the stream, then gives the bytes that this device's buffers and scratch take.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let _x = dev.zeros::<f32>([1 << 20])?;
    /// assert!(dev.memory_in_use()? >= 4 << 20);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory_in_use(&self) -> Result<usize> {
        self.synchronize()?;
        self.0.pool.in_use()
    }

    /// As [`memory_in_use`](Self::memory_in_use), with the freed memory that is kept for reuse.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// drop(dev.zeros::<f32>([1 << 20])?);
    /// assert!(dev.memory_held()? >= dev.memory_in_use()?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory_held(&self) -> Result<usize> {
        self.synchronize()?;
        self.0.pool.held()
    }

    /// For a large copy, which runs on other streams: waits until this one is idle.
    fn staging(&self) -> Result<MutexGuard<'_, Staging>> {
        self.synchronize()?;
        Ok(self.0.staging.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn facts(&self) -> &Facts {
        &self.0.facts
    }

    pub(crate) fn handle(&self) -> Stream {
        Stream(self.0.stream.cu_stream())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.stream.context().bind_to_thread().is_ok() {
            let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
            state.workspaces.release(&self.pool, Stream(self.stream.cu_stream()));
        }
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cuda({}: {})", self.context().ordinal(), self.0.name)
    }
}

/// The byte offset of `len` values from `start`, if `memory` holds them.
fn byte_offset<T>(memory: &CudaSlice<T>, start: usize, len: usize) -> Result<u64> {
    if start.checked_add(len).is_none_or(|end| end > memory.len()) {
        let expected = format_args!("a range within {} values", memory.len());
        return Err(Error::invalid("range", format_args!("{len} values from {start}"), expected));
    }
    Ok((start * size_of::<T>()) as u64)
}

impl Device for Cuda {
    type Memory<T: Plain> = CudaSlice<T>;
    type Buffer<T: Plain> = CudaSlice<T>;

    fn name(&self) -> String {
        format!("cuda ({})", self.0.name)
    }

    fn capacity<T: Plain>(memory: &CudaSlice<T>) -> usize {
        memory.len()
    }

    fn allocate<T: Plain>(&self, len: usize) -> Result<CudaSlice<T>> {
        self.context().bind_to_thread().check()?;
        let address = self.0.pool.allocate(len.saturating_mul(size_of::<T>()), self.handle())?;
        // SAFETY: the allocation is new and holds `len` values, for which any bits are valid.
        Ok(unsafe { self.stream().upgrade_device_ptr(address, len) })
    }

    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<CudaSlice<T>> {
        let mut buffer = self.allocate(len)?;
        let mut call = self.call()?;
        let address = call.write("memory", &mut buffer)?;
        // SAFETY: these are the buffer's bytes.
        unsafe { call.zero(address, len * size_of::<T>()) }?;
        drop(call);
        Ok(buffer)
    }

    fn write<T: Plain>(&self, memory: &mut CudaSlice<T>, start: usize, values: &[T]) -> Result<()> {
        let offset = byte_offset(memory, start, values.len())?;
        if values.is_empty() {
            return Ok(());
        }
        let mut call = self.call()?;
        if call.is_capturing()? {
            return Err(Error::Unsupported("copying from the host in a graph capture".into()));
        }
        let address = call.write("memory", memory)? + offset;
        if size_of_val(values) >= staging::LEAST_BYTES {
            drop(call);
            // SAFETY: the range is checked, and the stream is idle after waiting for other users.
            return unsafe {
                self.staging()?.upload(self.context(), bytemuck::cast_slice(values), address)
            };
        }
        // SAFETY: the range is checked. A copy from page-locked memory reads `values` after the
        // call returns, hence the wait.
        unsafe { result::memcpy_htod_async(address, values, self.handle().0) }.check()?;
        drop(call);
        self.synchronize()
    }

    fn read<'a, T: Plain>(
        &self,
        memory: &'a CudaSlice<T>,
        range: Range<usize>,
    ) -> Result<Cow<'a, [T]>> {
        let offset = byte_offset(memory, range.start, range.end.wrapping_sub(range.start))?;
        let mut values = sparsefuse_pages::try_with_capacity::<T>(range.len())?;
        let mut call = self.call()?;
        if call.is_capturing()? {
            return Err(Error::Unsupported("reading back in a graph capture".into()));
        }
        let address = call.read("memory", memory)? + offset;
        drop(call);
        let (to, bytes) = (values.as_mut_ptr().cast(), range.len() * size_of::<T>());
        // SAFETY: the range is checked, the vector has room for it, and both sides are borrowed
        // until the wait is over. Any bits are a valid `T`.
        unsafe {
            if bytes >= staging::LEAST_BYTES {
                self.staging()?.download(self.context(), address, to, bytes)?;
            } else if bytes > 0 {
                sys::cuMemcpyDtoHAsync_v2(to.cast(), address, bytes, self.handle().0).check()?;
            }
            self.synchronize()?;
            values.set_len(range.len());
        }
        Ok(Cow::Owned(values))
    }

    fn copy<T: Plain>(
        &self,
        from: &CudaSlice<T>,
        range: Range<usize>,
        to: &mut CudaSlice<T>,
        start: usize,
    ) -> Result<()> {
        let len = range.end.wrapping_sub(range.start);
        let (from_offset, to_offset) =
            (byte_offset(from, range.start, len)?, byte_offset(to, start, len)?);
        let mut call = self.call()?;
        let (from, to) =
            (call.read("from", from)? + from_offset, call.write("to", to)? + to_offset);
        // SAFETY: both ranges are checked.
        unsafe { result::memcpy_dtod_async(to, from, len * size_of::<T>(), self.handle().0) }
            .check()
    }

    fn synchronize(&self) -> Result<()> {
        self.stream().synchronize().check()
    }

    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        self.time_graph(samples, work)
    }
}
