//! Host memory that the symbolic phase writes its totals to, which saves a copy and a wait.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};
use sparsefuse_core::{Error, Result};

use super::problem::Summary;
use crate::driver::{Check, Stream};

/// How long to poll before leaving the wait to the driver, which also reports faults.
const POLL: Duration = Duration::from_micros(500);

pub(crate) struct Mailbox(*mut Summary);

// SAFETY: the allocation is this value's own.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub(super) fn new() -> Result<Self> {
        // SAFETY: the memory is written before it is read.
        let memory =
            unsafe { result::malloc_host(size_of::<Summary>(), sys::CU_MEMHOSTALLOC_DEVICEMAP) };
        Ok(Self(memory.check()?.cast()))
    }

    /// Empties the mailbox and returns its address, which is the same on the device.
    pub(super) fn open(&mut self) -> u64 {
        // SAFETY: the last kernel to write here has been waited for.
        unsafe { self.0.write_volatile(Summary::default()) };
        self.0 as u64
    }

    /// Waits for the summary that a kernel queued on `stream` will write.
    pub(super) fn receive(&self, stream: Stream) -> Result<Summary> {
        // SAFETY: the flag is aligned, and the kernel sets it with one store, after a fence.
        let flag = unsafe { AtomicU32::from_ptr(&raw mut (*self.0).ready) };
        let is_ready = || flag.load(Ordering::Acquire) != 0;
        let start = Instant::now();
        while !is_ready() && start.elapsed() < POLL {
            std::hint::spin_loop();
        }
        if !is_ready() {
            stream.synchronize()?;
        }
        if !is_ready() {
            return Err(Error::Device("the symbolic phase of SpGEMM did not report".into()));
        }
        // SAFETY: the flag is the kernel's last write.
        Ok(unsafe { self.0.read_volatile() })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: the memory came from `malloc_host`, and no kernel that writes it is pending.
        unsafe { sys::cuMemFreeHost(self.0.cast()) };
    }
}
