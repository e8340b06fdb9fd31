//! Operands in device memory that another library owns.

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;

use cudarc::driver::CudaSlice;
use cudarc::driver::sys::{self, CUpointer_attribute};
use sparsefuse_core::{Device, Element, Error, Layout, Plain, Result, View, ViewMut};

use crate::Cuda;
use crate::driver::{Check, output};

/// Device memory that [`Cuda::borrow_raw`] was lent. Dropping this frees nothing.
pub struct RawSlice<'a, T> {
    device: &'a Cuda,
    /// Lent mutably only inside a view, since code that swapped it out would free it.
    slice: ManuallyDrop<CudaSlice<T>>,
}

impl Cuda {
    /// Borrows `len` values at a raw device address, such as a PyTorch tensor's `data_ptr()`.
    ///
    /// An address that is not aligned to `T` is an error, as is one whose first or last value this
    /// GPU cannot reach.
    ///
    /// # Safety
    /// - The `len` values are all allocated, until the calls that use them have finished on the GPU.
    /// - Other work that writes them, or reads those that a call writes, is ordered with
    ///   [this device's stream](Self::stream). Sharing the owner's stream does that.
    /// - A call's output shares no memory with its operands.
    /// - Nothing moves the `CudaSlice` out of a view, as the backends' own traits could.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// # use sparsefuse_backend_cuda::cudarc::driver::DevicePtr;
    /// # let owners = [dev.zeros::<f32>([16])?, dev.zeros([16])?];
    /// # let [x_address, y_address] = owners.each_ref().map(|owner| owner.memory().device_ptr(dev.stream()).0);
    /// // SAFETY: the owner keeps both buffers, and leaves them alone until the wait below.
    /// let (x, mut y) =
    ///     unsafe { (dev.borrow_raw::<f32>(x_address, 16)?, dev.borrow_raw(y_address, 16)?) };
    /// let square = Layout::packed([4, 4])?;
    /// dev.matmul(x.view(square)?, x.view(square)?).run_into(y.view_mut(square)?)?;
    /// dev.synchronize()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub unsafe fn borrow_raw<T: Plain>(&self, address: u64, len: usize) -> Result<RawSlice<'_, T>> {
        let size = size_of::<T>() as u64;
        let found = format_args!("{len} values at {address:#x}");
        if !address.is_multiple_of(size) {
            return Err(Error::invalid("address", found, format_args!("a multiple of {size}")));
        }
        self.context().bind_to_thread().check()?;
        if len > 0 {
            let last = (len as u64 - 1).checked_mul(size).and_then(|at| address.checked_add(at));
            if !(is_reachable(address) && last.is_some_and(is_reachable)) {
                let ordinal = self.context().ordinal();
                let expected = format_args!("memory that GPU {ordinal} can reach");
                return Err(Error::invalid("address", found, expected));
            }
        }
        // SAFETY: the caller vouches for the values, any bits are a valid `T`, and the slice is
        // never dropped.
        let slice = ManuallyDrop::new(unsafe { self.stream().upgrade_device_ptr(address, len) });
        Ok(RawSlice { device: self, slice })
    }
}

/// Whether kernels of the current context may use `address` as it is.
fn is_reachable(address: u64) -> bool {
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    // SAFETY: the driver only looks the address up, and this attribute is a device address.
    let seen_as = unsafe {
        output(|seen: *mut u64| {
            sys::cuPointerGetAttribute(seen.cast::<c_void>(), attribute, address)
        })
    };
    seen_as == Ok(address)
}

impl<T: Plain> RawSlice<'_, T> {
    /// The memory, for calls that borrow whole arrays, such as those of a CSR matrix.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// # use sparsefuse_backend_cuda::cudarc::driver::DevicePtr;
    /// # let owner = dev.upload(&[3.0f32, 0.0], [2])?;
    /// # let address = owner.memory().device_ptr(dev.stream()).0;
    /// // SAFETY: the owner keeps its values, 3 and 0, and works on the same stream.
    /// let raw = unsafe { dev.borrow_raw::<f32>(address, 2)? };
    /// assert_eq!(dev.download(raw.memory(), 2)?, [3.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T: Element> RawSlice<'_, T> {
    /// The memory as an operand.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// # use sparsefuse_backend_cuda::cudarc::driver::DevicePtr;
    /// # let owner = dev.upload(&[3.0f32, 0.0], [2])?;
    /// # let address = owner.memory().device_ptr(dev.stream()).0;
    /// // SAFETY: the owner keeps its values, 3 and 0, and works on the same stream.
    /// let raw = unsafe { dev.borrow_raw::<f32>(address, 2)? };
    /// let x = raw.view(Layout::packed([1, 2])?)?;
    /// assert_eq!(dev.matmul(x, x.t()).run()?.to_vec()?, [9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn view(&self, layout: Layout) -> Result<View<'_, T, Cuda>> {
        self.device.view(&*self.slice, layout)
    }

    /// The memory as an output.
    ///
    /// ```
    /// # use sparsefuse_backend_cuda::prelude::*;
    /// # let dev = match Cuda::new(0) {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// # use sparsefuse_backend_cuda::cudarc::driver::DevicePtr;
    /// # let owner = dev.upload(&[3.0f32, 0.0], [2])?;
    /// # let address = owner.memory().device_ptr(dev.stream()).0;
    /// // SAFETY: the owner keeps its values, 3 and 0, and works on the same stream.
    /// let mut raw = unsafe { dev.borrow_raw::<f32>(address, 2)? };
    /// let x = dev.upload(&[2.0], [1, 1])?;
    /// dev.matmul(&x, &x).add_into(raw.view_mut(Layout::packed([1, 1])?)?)?;
    /// assert_eq!(dev.download(raw.memory(), 2)?, [7.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn view_mut(&mut self, layout: Layout) -> Result<ViewMut<'_, T, Cuda>> {
        self.device.view_mut(&mut *self.slice, layout)
    }
}

impl<T> Drop for RawSlice<'_, T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again. Leaking releases its events and keeps its memory.
        unsafe { ManuallyDrop::take(&mut self.slice) }.leak();
    }
}

impl<T> fmt::Debug for RawSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawSlice({} values on {:?})", self.slice.len(), self.device)
    }
}
