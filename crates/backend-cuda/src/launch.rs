//! Finding and launching kernels. Each takes one `#[repr(C)]` struct, by value.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::fmt::{Display, Write};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID};
use sparsefuse_core::{Error, Result};
use sparsefuse_kernels::Module;

use crate::call::Call;
use crate::driver::{Check, Stream, describe, output, outside_capture};

/// A kernel that is loaded on the device and may use all of a block's shared memory.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(sys::CUfunction);

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Kernel {}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    /// Blocks, not clusters. An empty grid launches nothing.
    pub grid: [u32; 3],
    pub threads: u32,
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
    /// Blocks per cluster along x; 1 for none. More needs sm_90.
    pub cluster: u32,
    /// Lets the kernel start while the one before it drains. It must then run
    /// `griddepcontrol.wait` before it touches global memory. Only the sm_90a images can hold
    /// that instruction, so other chips ignore this.
    pub dependent: bool,
}

impl Launch {
    /// A plain one-dimensional launch.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self { grid: [blocks, 1, 1], threads, shared_bytes: 0, cluster: 1, dependent: false }
    }

    fn with_config<T>(self, stream: Stream, act: impl FnOnce(&sys::CUlaunchConfig) -> T) -> T {
        let attribute = |id, words: [u32; 3]| {
            // SAFETY: the value is a union of plain data, and those that we set begin with `words`.
            unsafe {
                let mut attribute =
                    sys::CUlaunchAttribute { id, pad: [0; 4], value: std::mem::zeroed() };
                (&raw mut attribute.value).cast::<[u32; 3]>().write(words);
                attribute
            }
        };
        let mut attributes = [
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                [self.cluster, 1, 1],
            ),
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                [1, 0, 0],
            ),
        ];
        let used = &mut attributes[usize::from(self.cluster == 1)..1 + usize::from(self.dependent)];
        act(&sys::CUlaunchConfig {
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.0,
            attrs: used.as_mut_ptr(),
            numAttrs: used.len() as u32,
        })
    }
}

/// The kernels found so far, by `module/name`.
#[derive(Default)]
pub(crate) struct Functions {
    known: HashMap<String, Kernel>,
    /// Reused, so that a look-up does not allocate.
    key: String,
}

/// Libraries belong to no context and stay loaded, so a captured graph may outlive the device.
fn library(module: &'static Module) -> Result<sys::CUlibrary> {
    static LOADED: Mutex<Vec<(&str, usize)>> = Mutex::new(Vec::new());
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, handle)) = loaded.iter().find(|(name, _)| *name == module.name) {
        return Ok(handle as sys::CUlibrary);
    }
    let image = module.image.as_ptr().cast();
    // SAFETY: the image is a whole, aligned fatbin that lives for ever, and there are no options.
    let handle = unsafe {
        output(|handle| {
            sys::cuLibraryLoadData(
                handle,
                image,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0,
            )
        })
    }
    .check()?;
    loaded.push((module.name, handle as usize));
    Ok(handle)
}

#[cold]
fn load(module: &'static Module, name: &str, shared_bytes: u32) -> Result<Kernel> {
    let library = library(module)?;
    let symbol = CString::new(name).unwrap_or_default();
    // SAFETY: the handles are alive, the context is current, and each call writes its output.
    unsafe {
        let function = output(|kernel| sys::cuLibraryGetKernel(kernel, library, symbol.as_ptr()))
            .and_then(|kernel| output(|function| sys::cuKernelGetFunction(function, kernel)))
            .map_err(|error| {
                Error::Device(format!("cannot load {name} of {}: {}", module.name, describe(error)))
            })?;
        let fixed = Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
        let fixed = output(|bytes| sys::cuFuncGetAttribute(bytes, fixed, function)).check()?;
        let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        sys::cuFuncSetAttribute(function, dynamic, shared_bytes as i32 - fixed).check()?;
        Ok(Kernel(function))
    }
}

impl Call<'_> {
    /// An `extern "C"` kernel, loaded on first use. `name` may be `format_args!`.
    pub fn kernel(&mut self, module: &'static Module, name: impl Display) -> Result<Kernel> {
        let Functions { known, key } = &mut self.state.functions;
        key.clear();
        let _ = write!(key, "{}/{name}", module.name);
        if let Some(&kernel) = known.get(key) {
            return Ok(kernel);
        }
        let shared_bytes = self.device.facts().shared_bytes;
        let kernel = outside_capture(|| load(module, &key[module.name.len() + 1..], shared_bytes))?;
        known.insert(key.clone(), kernel);
        Ok(kernel)
    }

    /// Queues `kernel` on the device's stream.
    ///
    /// # Safety
    /// `P` has the layout of the kernel's one parameter, and with these values and this shape the
    /// kernel touches only memory that the call has asked for.
    pub unsafe fn launch<P>(
        &mut self,
        kernel: Kernel,
        launch: Launch,
        parameters: &P,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            self.launch_on(self.device.handle(), kernel, launch, (&raw const *parameters).cast())
        }
    }

    /// # Safety
    /// As for [`Self::launch`], and the device's stream waits for `stream` before the call ends.
    pub unsafe fn launch_on(
        &mut self,
        stream: Stream,
        kernel: Kernel,
        mut launch: Launch,
        parameters: *const c_void,
    ) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        launch.dependent &= self.device.facts().capability == (9, 0);
        let mut arguments = [parameters.cast_mut()];
        launch.with_config(stream, |config| {
            // SAFETY: as the caller promises. The driver copies the parameters before it returns.
            unsafe { sys::cuLaunchKernelEx(config, kernel.0, arguments.as_mut_ptr(), null_mut()) }
                .check()
        })
    }
}
