//! Stream-ordered allocation from a pool that keeps freed memory for the next call.

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use sparsefuse_core::{Error, Result};

use crate::driver::{Check, Stream, output};

/// A pool of our own, so that the settings of the caller's stay as they are.
/// `None` on devices without pools, such as some virtual GPUs.
pub(crate) struct Pool(Option<sys::CUmemoryPool>);

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Pool {}
// SAFETY: the driver locks a pool for itself.
unsafe impl Sync for Pool {}

impl Pool {
    pub fn new(context: &CudaContext) -> Result<Self> {
        if !context.has_async_alloc() {
            return Ok(Self(None));
        }
        // SAFETY: the fields are written through pointers because their names and number vary
        // between CUDA versions. In all, a location is a type and an ordinal, and 0 is the default.
        unsafe {
            let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            let properties = properties.as_mut_ptr();
            (&raw mut (*properties).allocType)
                .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
            let device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32;
            (&raw mut (*properties).location)
                .cast::<[u32; 2]>()
                .write([device, context.ordinal() as u32]);
            let handle = output(|pool| sys::cuMemPoolCreate(pool, properties)).check()?;
            let pool = Self(Some(handle));
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            let mut keep = u64::MAX;
            sys::cuMemPoolSetAttribute(handle, threshold, (&raw mut keep).cast()).check()?;
            Ok(pool)
        }
    }

    /// The address of `bytes` that later work on `stream` may use. The context must be current.
    pub fn allocate(&self, bytes: usize, stream: Stream) -> Result<u64> {
        // No device has this much, and the driver's own rounding could overflow.
        if bytes >= 1 << 48 {
            return Err(Error::OutOfMemory { bytes });
        }
        // SAFETY: the handles are alive. An empty buffer takes a byte, so that it can be freed.
        let address = unsafe {
            output(|address| match self.0 {
                Some(pool) => sys::cuMemAllocFromPoolAsync(address, bytes.max(1), pool, stream.0),
                None => sys::cuMemAlloc_v2(address, bytes.max(1)),
            })
        };
        match address {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory { bytes })
            }
            other => other.check(),
        }
    }

    /// # Safety
    /// `address` comes from [`Self::allocate`], and its last use is ordered before `stream`'s next.
    pub unsafe fn free(&self, address: u64, stream: Stream) -> Result<()> {
        // SAFETY: as the caller promises. A plain free waits for the device.
        unsafe {
            match self.0 {
                Some(_) => result::free_async(address, stream.0).check(),
                None => result::free_sync(address).check(),
            }
        }
    }

    /// The bytes that are lent out, or 0 without a pool.
    pub fn in_use(&self) -> Result<usize> {
        self.bytes(sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    }

    /// The bytes that are lent out or kept, or 0 without a pool.
    pub fn held(&self) -> Result<usize> {
        self.bytes(sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    fn bytes(&self, kind: sys::CUmemPool_attribute) -> Result<usize> {
        let Some(pool) = self.0 else { return Ok(0) };
        // SAFETY: the handle is alive, and no attribute is larger than a u64.
        let bytes = unsafe {
            output(|bytes: *mut u64| sys::cuMemPoolGetAttribute(pool, kind, bytes.cast()))
        };
        Ok(bytes.check()? as usize)
    }

    /// Hands memory that is not in use back to the system.
    pub fn trim(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.0.map_or(Ok(()), |pool| unsafe { sys::cuMemPoolTrimTo(pool, 0) }.check())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Some(pool) = self.0 {
            // SAFETY: the driver keeps the pool until its last allocation is freed.
            unsafe { sys::cuMemPoolDestroy(pool) };
        }
    }
}
