//! A device chosen at run time.
//!
//! Its buffers and packed weights box those of the device inside. Each call opens the boxes, which
//! fails for another backend's, and goes on to that device.

/// Evaluates `$body` with `$device` bound to the device inside an [`AnyDevice`].
macro_rules! with_device {
    ($any:expr, $device:ident => $body:expr) => {
        match *$any {
            #[cfg(feature = "cpu")]
            AnyDevice::Cpu(ref $device) => $body,
            #[cfg(feature = "cuda")]
            AnyDevice::Cuda(ref $device) => $body,
            #[cfg(feature = "wgpu")]
            AnyDevice::Wgpu(ref $device) => $body,
        }
    };
}

mod buffer;
mod csr;
mod kind;
mod matmul;
mod pointwise;
mod sparse24;
mod spgemm;

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use sparsefuse_core::{Device, Error, Plain, Result};

pub use self::buffer::AnyBuffer;
pub use self::kind::DeviceKind;

/// A device of any backend that is built in. It runs every call that they do.
///
/// ```
/// use sparsefuse::prelude::*;
///
/// let dev = AnyDevice::open("cpu".parse()?)?;
/// assert_eq!(dev.kind(), DeviceKind::Cpu);
/// assert_eq!(dev.zeros::<f32>([2])?.to_vec()?, [0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AnyDevice {
    /// The host's processors.
    #[cfg(feature = "cpu")]
    Cpu(crate::Cpu),
    /// An NVIDIA GPU.
    #[cfg(feature = "cuda")]
    Cuda(crate::Cuda),
    /// Any adapter that wgpu reaches.
    #[cfg(feature = "wgpu")]
    Wgpu(crate::Wgpu),
}

impl AnyDevice {
    /// The first CUDA GPU, or else a hardware wgpu adapter, or else the CPU.
    ///
    /// ```
    /// # use sparsefuse::prelude::*;
    /// assert_eq!(AnyDevice::auto()?.zeros::<f32>([1])?.to_vec()?, [0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn auto() -> Result<Self> {
        Self::open(DeviceKind::Auto)
    }

    /// The default device of one kind. [`Error::NoDevice`] says why there is none.
    ///
    /// `Auto` passes over kinds that are missing, but not over a device that fails to open.
    ///
    /// ```
    /// # use sparsefuse::prelude::*;
    /// match AnyDevice::open(DeviceKind::Cuda) {
    ///     Err(Error::NoDevice(why)) => println!("no GPU: {why}"),
    ///     dev => println!("{}", dev?.name()),
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn open(kind: DeviceKind) -> Result<Self> {
        match kind {
            DeviceKind::Auto => [DeviceKind::Cuda, DeviceKind::Wgpu]
                .into_iter()
                .map(Self::open)
                .find(|opened| match opened {
                    Ok(device) => !device.is_emulated(),
                    Err(error) => !matches!(error, Error::NoDevice(_)),
                })
                .unwrap_or_else(|| Self::open(DeviceKind::Cpu)),
            #[cfg(feature = "cpu")]
            DeviceKind::Cpu => Ok(Self::Cpu(crate::Cpu::new())),
            #[cfg(feature = "cuda")]
            DeviceKind::Cuda => crate::Cuda::new(0).map(Self::Cuda),
            #[cfg(feature = "wgpu")]
            DeviceKind::Wgpu => crate::Wgpu::new().map(Self::Wgpu),
            #[allow(unreachable_patterns, reason = "every backend may be built in")]
            _ => Err(Error::NoDevice(format!("sparsefuse was built without its {kind} feature"))),
        }
    }

    /// Which backend this is: never `Auto`.
    ///
    /// ```
    /// # use sparsefuse::prelude::*;
    /// assert_eq!(AnyDevice::Cpu(Cpu::new()).kind(), DeviceKind::Cpu);
    /// ```
    pub fn kind(&self) -> DeviceKind {
        match *self {
            #[cfg(feature = "cpu")]
            Self::Cpu(_) => DeviceKind::Cpu,
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => DeviceKind::Cuda,
            #[cfg(feature = "wgpu")]
            Self::Wgpu(_) => DeviceKind::Wgpu,
        }
    }

    /// Whether this is a GPU that software imitates, which the CPU backend outruns.
    fn is_emulated(&self) -> bool {
        match *self {
            #[cfg(feature = "wgpu")]
            Self::Wgpu(ref device) => !device.is_hardware(),
            #[allow(unreachable_patterns, reason = "wgpu may be the only backend")]
            _ => false,
        }
    }
}

impl Device for AnyDevice {
    type Memory<T: Plain> = AnyBuffer<T>;
    type Buffer<T: Plain> = AnyBuffer<T>;

    fn name(&self) -> String {
        with_device!(self, device => device.name())
    }

    fn capacity<T: Plain>(memory: &AnyBuffer<T>) -> usize {
        memory.capacity
    }

    fn allocate<T: Plain>(&self, len: usize) -> Result<AnyBuffer<T>> {
        with_device!(self, device => Ok(AnyBuffer::new(device, device.allocate::<T>(len)?)))
    }

    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<AnyBuffer<T>> {
        with_device!(self, device => Ok(AnyBuffer::new(device, device.allocate_zeroed::<T>(len)?)))
    }

    fn buffer_from<T: Plain>(&self, values: &[T]) -> Result<AnyBuffer<T>> {
        with_device!(self, device => Ok(AnyBuffer::new(device, device.buffer_from(values)?)))
    }

    fn write<T: Plain>(&self, memory: &mut AnyBuffer<T>, start: usize, values: &[T]) -> Result<()> {
        with_device!(self, device => device.write(memory.open_mut(device, "memory")?, start, values))
    }

    fn read<'a, T: Plain>(
        &self,
        memory: &'a AnyBuffer<T>,
        range: Range<usize>,
    ) -> Result<Cow<'a, [T]>> {
        with_device!(self, device => device.read(memory.open(device, "memory")?, range))
    }

    fn download<T: Plain>(&self, memory: &AnyBuffer<T>, len: usize) -> Result<Vec<T>> {
        with_device!(self, device => device.download(memory.open(device, "memory")?, len))
    }

    fn copy<T: Plain>(
        &self,
        from: &AnyBuffer<T>,
        range: Range<usize>,
        to: &mut AnyBuffer<T>,
        start: usize,
    ) -> Result<()> {
        with_device!(self, device => {
            device.copy::<T>(from.open(device, "from")?, range, to.open_mut(device, "to")?, start)
        })
    }

    fn synchronize(&self) -> Result<()> {
        with_device!(self, device => device.synchronize())
    }

    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        with_device!(self, device => device.time(samples, work))
    }
}
