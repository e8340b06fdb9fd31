//! Opening a device, and turning wgpu's faults into errors.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sparsefuse_core::{Device, Error, Plain, Result};
use wgpu::wgt::PollType;

use crate::buffer::{Pool, WgpuBuffer};
use crate::capabilities::{Capabilities, USEFUL_FEATURES};
use crate::commands::Commands;
use crate::gemm::Plans;
use crate::pipelines::Pipelines;
use crate::transfer::untouched;

/// A short wait polls, since waking a sleeping thread takes longer than a small product.
const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// A wgpu device and its queue. Clones share them.
#[derive(Clone)]
pub struct Wgpu(pub(crate) Arc<Gpu>);

/// What [`Wgpu::with_options`] changes, to reach the kernels of another adapter.
#[derive(Clone, Debug, Default)]
pub struct WgpuOptions {
    /// Features to leave off even where the adapter has them.
    pub disabled_features: wgpu::Features,
    /// Limits in place of the adapter's own. `wgpu::Limits::default()` gives WebGPU's.
    pub limits: Option<wgpu::Limits>,
    /// Gives a software adapter the shaders of a GPU, which it takes far longer to compile.
    pub always_specialise: bool,
}

impl Wgpu {
    /// Opens the fastest adapter, which may be a software one: see [`is_hardware`](Self::is_hardware).
    ///
    /// wgpu's environment variables, such as `WGPU_BACKEND` and `WGPU_POWER_PREF`, apply.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// match Wgpu::new() {
    ///     Err(Error::NoDevice(why)) => println!("no adapter: {why}"),
    ///     dev => println!("{}", dev?.name()),
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new() -> Result<Self> {
        Self::with_options(&WgpuOptions::default())
    }

    /// As [`new`](Self::new), with fewer features or lower limits.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let as_on_the_web = WgpuOptions { limits: Some(wgpu::Limits::default()), ..Default::default() };
    /// assert_eq!(Wgpu::with_options(&as_on_the_web)?.zeros::<f32>([1])?.to_vec()?, [0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn with_options(options: &WgpuOptions) -> Result<Self> {
        let no_device = |error: &dyn fmt::Display| Error::NoDevice(format!("wgpu: {error}"));
        let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
        settings.flags = wgpu::InstanceFlags::empty();
        let instance = wgpu::Instance::new(settings.with_env());
        let wanted = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::from_env()
                .unwrap_or(wgpu::PowerPreference::HighPerformance),
            ..Default::default()
        };
        let adapter = pollster::block_on(instance.request_adapter(&wanted))
            .map_err(|error| no_device(&error))?;
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("sparsefuse"),
            required_features: Self::features(&adapter) - options.disabled_features,
            required_limits: options.limits.clone().unwrap_or_else(|| adapter.limits()),
            // SAFETY: the one experimental feature is cooperative matrices. Their kernel uses a
            // shape that the adapter lists, from whole subgroups, inside its workgroup arrays.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|error| no_device(&error))?;
        let opened = Self::adopt(device, queue, options.always_specialise)?;
        opened.batch_calls(true)?;
        Ok(opened)
    }

    /// Adopts the caller's device and queue, and leaves its error handlers alone.
    ///
    /// Each call is submitted before it returns, so it is in order with the caller's own work on the
    /// queue, until [`batch_calls`](Self::batch_calls) says otherwise. For the fastest kernels,
    /// request [`features`](Self::features) and the adapter's limits.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// # let (device, queue) = (dev.device().clone(), dev.queue().clone());
    /// let dev = Wgpu::from_device(device, queue)?;
    /// assert_eq!(dev.zeros::<f32>([1])?.to_vec()?, [0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_device(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Self::adopt(device, queue, false)
    }

    fn adopt(device: wgpu::Device, queue: wgpu::Queue, always_specialise: bool) -> Result<Self> {
        let core = device.as_core().ok_or_else(|| {
            Error::Unsupported("a wgpu device that is not on a native backend".into())
        })?;
        let fragments = core.adapter().cooperative_matrix_properties();
        let can = Capabilities::new(&device, &fragments, always_specialise)?;
        Ok(Self(Arc::new(Gpu {
            device,
            queue,
            can,
            pool: Arc::default(),
            pipelines: Pipelines::default(),
            plans: Plans::default(),
            commands: Mutex::default(),
        })))
    }

    /// The features of `adapter` that the kernels can use. Cooperative matrices, if among them, also
    /// need `wgpu::ExperimentalFeatures`.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    /// for adapter in pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all())) {
    ///     assert!(adapter.features().contains(Wgpu::features(&adapter)));
    /// }
    /// ```
    pub fn features(adapter: &wgpu::Adapter) -> wgpu::Features {
        adapter.features() & USEFUL_FEATURES
    }

    /// Whether the adapter is a GPU, rather than a driver that runs on the CPU.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// if !dev.is_hardware() {
    ///     println!("{} is slower than the CPU backend", dev.name());
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn is_hardware(&self) -> bool {
        self.0.can.hardware
    }

    /// The device.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// assert!(dev.device().limits().max_compute_invocations_per_workgroup >= 256);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn device(&self) -> &wgpu::Device {
        &self.0.device
    }

    /// The queue. While calls are batched, [`flush`](Self::flush) before submitting to it.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let x = dev.zeros::<f32>([1])?;
    /// dev.flush()?;
    /// dev.queue().write_buffer(x.memory(), 0, &2.0f32.to_ne_bytes());
    /// assert_eq!(x.to_vec()?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn queue(&self) -> &wgpu::Queue {
        &self.0.queue
    }

    /// Sets whether calls gather into one submit, as they do on a device from [`new`](Self::new).
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// dev.batch_calls(false)?;
    /// let x = dev.upload(&[3.0f32], [1, 1])?;
    /// let y = dev.matmul(&x, &x).run()?; // already submitted
    /// assert_eq!(y.to_vec()?, [9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batch_calls(&self, batch: bool) -> Result<()> {
        lock(&self.0.commands).batches_calls = batch;
        self.flush()
    }

    /// Submits the calls gathered so far, and does not wait for them.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let x = dev.upload(&[3.0f32], [1, 1])?;
    /// let y = dev.matmul(&x, &x).run()?;
    /// dev.flush()?; // the GPU now works while the host goes on
    /// assert_eq!(y.to_vec()?, [9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }

    /// Frees the memory of dropped tensors, which is otherwise kept for reuse.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// drop(dev.zeros::<f32>([1 << 20])?);
    /// dev.trim_memory();
    /// # Ok::<(), Error>(())
    /// ```
    pub fn trim_memory(&self) {
        self.0.pool.clear();
    }

    /// [`Device::read`] as a future, for any executor. The copy is queued at once.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let x = dev.upload(&[1.0f32, 2.0, 3.0], [3])?;
    /// assert_eq!(pollster::block_on(dev.read_async::<f32>(x.memory(), 1..3))?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn read_async<T: Plain>(
        &self,
        memory: &wgpu::Buffer,
        range: Range<usize>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let gpu = Arc::clone(&self.0);
        let len = range.len();
        let started = gpu.start_read::<T>(memory, range).and_then(|read| {
            // Native wgpu completes a mapping only while someone polls the device.
            let poller = Arc::clone(&gpu);
            let spawned = std::thread::Builder::new().spawn(move || poller.wait());
            spawned.map(|_| read).map_err(|error| Error::Device(error.to_string()))
        });
        async move {
            let (read, mut values) = (started?, untouched(len)?);
            read.finish(&gpu, &mut values).await.map(|()| values)
        }
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Device for Wgpu {
    type Memory<T: Plain> = wgpu::Buffer;
    type Buffer<T: Plain> = WgpuBuffer;

    fn name(&self) -> String {
        let info = self.0.device.adapter_info();
        format!("wgpu ({}, {})", info.name, info.backend)
    }

    /// Neither shaders nor copies reach a last word that the buffer holds only part of.
    fn capacity<T: Plain>(memory: &wgpu::Buffer) -> usize {
        memory.size() as usize / 4 * 4 / size_of::<T>()
    }

    fn allocate<T: Plain>(&self, len: usize) -> Result<WgpuBuffer> {
        self.0.allocate(len.saturating_mul(size_of::<T>()))
    }

    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<WgpuBuffer> {
        self.0.call(|gpu| gpu.allocate_zeroed(len.saturating_mul(size_of::<T>())))
    }

    fn write<T: Plain>(&self, memory: &mut wgpu::Buffer, start: usize, values: &[T]) -> Result<()> {
        let range = byte_range::<T>(memory, start..start.saturating_add(values.len()))?;
        self.0.call(|gpu| gpu.write(memory, range.start, bytemuck::cast_slice(values)))
    }

    fn buffer_from<T: Plain>(&self, values: &[T]) -> Result<WgpuBuffer> {
        self.0.call(|gpu| gpu.upload(bytemuck::cast_slice(values)))
    }

    fn read<'a, T: Plain>(
        &self,
        memory: &'a wgpu::Buffer,
        range: Range<usize>,
    ) -> Result<Cow<'a, [T]>> {
        self.0.read(memory, range).map(Cow::Owned)
    }

    fn copy<T: Plain>(
        &self,
        from: &wgpu::Buffer,
        range: Range<usize>,
        to: &mut wgpu::Buffer,
        start: usize,
    ) -> Result<()> {
        let target = byte_range::<T>(to, start..start.saturating_add(range.len()))?;
        let bytes = byte_range::<T>(from, range)?;
        self.0.call(|gpu| gpu.copy_bytes(from, bytes, to, target.start))
    }

    fn synchronize(&self) -> Result<()> {
        self.0.flush()?;
        self.0.wait()
    }
}

/// The bytes of `range`, which counts values of `T` and must lie in `memory`.
pub(crate) fn byte_range<T: Plain>(
    memory: &wgpu::Buffer,
    range: Range<usize>,
) -> Result<Range<usize>> {
    let capacity = Wgpu::capacity::<T>(memory);
    if range.start > range.end || range.end > capacity {
        let expected = format_args!("one within the buffer's {capacity} elements");
        return Err(Error::invalid("range", format_args!("{range:?}"), expected));
    }
    Ok(range.start * size_of::<T>()..range.end * size_of::<T>())
}

/// What the clones of a [`Wgpu`] share.
pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) can: Capabilities,
    pub(crate) pool: Arc<Pool>,
    pub(crate) pipelines: Pipelines,
    pub(crate) plans: Plans,
    pub(crate) commands: Mutex<Commands>,
}

impl Gpu {
    /// Runs `work`, and returns any fault that wgpu would otherwise panic with.
    pub(crate) fn catch<R>(&self, work: impl FnOnce() -> R) -> Result<R, wgpu::Error> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Validation, Internal, OutOfMemory].map(|it| self.device.push_error_scope(it));
        let result = work();
        let popped = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        popped.fold(None, Option::or).map_or(Ok(result), Err)
    }

    /// As [`catch`](Self::catch), and a lost device is an error too.
    pub(crate) fn guard<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        let result = self.catch(work).map_err(|error| self.fault(error))?;
        self.check_alive().map(|()| result)
    }

    pub(crate) fn fault(&self, error: impl fmt::Display) -> Error {
        // The fault may be that the caller destroyed a buffer, which must then not be reused.
        self.pool.clear();
        Error::Device(error.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// wgpu tells error scopes nothing of a lost device, and its one callback belongs to the caller.
    pub(crate) fn check_alive(&self) -> Result<()> {
        match self.device.as_core() {
            Some(core) if core.is_valid() => Ok(()),
            _ => Err(self.fault("the wgpu device is lost")),
        }
    }

    /// Waits for what has been submitted.
    pub(crate) fn wait(&self) -> Result<()> {
        lock(&self.commands).note_idle();
        // `wgpu::Device::poll` panics if the device is lost while it waits.
        let Some(core) = self.device.as_core() else { return self.check_alive() };
        let poll = |how| core.poll(how).map_err(|error| self.fault(error));
        let start = Instant::now();
        while self.can.hardware && start.elapsed() < LONGEST_SPIN {
            if poll(PollType::Poll)?.is_queue_empty() {
                return self.check_alive();
            }
        }
        poll(PollType::wait_indefinitely())?;
        self.check_alive()
    }
}

impl Drop for Gpu {
    /// The last calls may have written to the caller's own buffers.
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

/// Nothing under these locks is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
