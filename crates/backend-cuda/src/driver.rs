//! The driver's errors as ours, and the few raw handles that cudarc's safe layer does not suit.

use std::mem::MaybeUninit;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result};
use sparsefuse_core::{Error, Result};

/// Turns the outcome of a driver call into ours.
pub(crate) trait Check<T> {
    fn check(self) -> Result<T>;
}

impl<T> Check<T> for Result<T, DriverError> {
    #[inline]
    fn check(self) -> Result<T> {
        self.map_err(|error| Error::Device(describe(error)))
    }
}

impl Check<()> for CUresult {
    #[inline]
    fn check(self) -> Result<()> {
        self.result().check()
    }
}

#[cold]
pub(crate) fn describe(error: DriverError) -> String {
    let text = error.error_string().unwrap_or(c"unknown error");
    format!("{} ({:?})", text.to_string_lossy(), error.0)
}

/// The value that a driver call writes through its out-pointer.
///
/// # Safety
/// `call` must initialise the value whenever it succeeds.
pub(crate) unsafe fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T, DriverError> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr()).result()?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}

/// Fails without a CUDA 12 driver, where cudarc would panic.
pub(crate) fn probe() -> Result<()> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: this is the library that cudarc loads next, and its initialisers ask nothing of us.
    let library = unsafe { libloading::Library::new(name) }
        .map_err(|_| Error::NoDevice(format!("cannot load the CUDA driver, {name}")))?;
    // SAFETY: the call writes the version.
    let version = unsafe { output(|version| sys::cuDriverGetVersion(version)) }.check()?;
    drop(library);
    if version < 12_000 {
        let found = format!("{}.{}", version / 1000, version % 1000 / 10);
        return Err(Error::NoDevice(format!(
            "the driver supports CUDA {found}, expected 12 or later"
        )));
    }
    Ok(())
}

/// An event without timing, for ordering raw streams.
pub(crate) struct Event(sys::CUevent);

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new() -> Result<Self> {
        result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).map(Self).check()
    }

    /// Marks the work queued on `stream` so far.
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { sys::cuEventRecord(self.0, stream.0) }.check()
    }

    /// Holds back later work on `stream` until the marked work is done.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { sys::cuStreamWaitEvent(stream.0, self.0, 0) }.check()
    }

    /// Holds back later work on `then` until the work queued on `first` so far is done.
    pub fn order(&self, first: Stream, then: Stream) -> Result<()> {
        self.record(first)?;
        self.precede(then)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver keeps a pending event until it completes.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

/// A stream's handle. It is only ever held while the stream's owner is borrowed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stream(pub sys::CUstream);

impl Stream {
    /// One handle that means a different stream on each thread.
    pub fn is_per_thread(self) -> bool {
        self.0 as usize == 2
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { sys::cuStreamSynchronize(self.0) }.check()
    }

    pub fn is_capturing(self) -> Result<bool> {
        // SAFETY: the handle is alive.
        let status = unsafe { result::stream::is_capturing(self.0) }.check()?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

/// A stream that cudarc does not count: one more would turn on its event tracking for the caller.
pub(crate) struct SideStream(sys::CUstream);

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for SideStream {}

impl SideStream {
    pub fn new() -> Result<Self> {
        result::stream::create(result::stream::StreamKind::NonBlocking).map(Self).check()
    }

    pub fn handle(&self) -> Stream {
        Stream(self.0)
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver lets queued work finish.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

/// Runs set-up work that the driver would refuse while this thread captures a graph.
pub(crate) fn outside_capture<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call swaps `mode` with the thread's.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.check();
    exchange()?;
    let outcome = work();
    exchange()?;
    outcome
}
