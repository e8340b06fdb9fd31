//! One call's use of the device: operand addresses, scratch and launches.

use std::sync::{MutexGuard, PoisonError};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop, result, sys};
use sparsefuse_core::{Error, Result};

use crate::Cuda;
use crate::driver::{Check, Event, SideStream, Stream};
use crate::gemm::Schedules;
use crate::launch::Functions;
use crate::spgemm::Mailbox;
use crate::workspace::Workspaces;

/// What the calls on one device handle share, one call at a time.
pub(crate) struct State {
    pub functions: Functions,
    pub schedules: Schedules,
    pub workspaces: Workspaces,
    /// For set-up work that must stay out of a graph capture.
    pub side: SideStream,
    pub event: Event,
    pub mailbox: Option<Mailbox>,
    /// Kept here so that its storage is reused.
    debts: Vec<Debt>,
}

/// What a call owes an operand once its work is queued.
#[derive(PartialEq)]
enum Debt {
    /// Record one of the slice's own events.
    Record(sys::CUevent),
    /// Hold back the slice's stream, where it will be used or freed next.
    Precede(Stream),
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Debt {}

impl State {
    pub fn new() -> Result<Self> {
        Ok(Self {
            functions: Functions::default(),
            schedules: Schedules::default(),
            workspaces: Workspaces::default(),
            side: SideStream::new()?,
            event: Event::new()?,
            mailbox: None,
            debts: Vec::new(),
        })
    }
}

/// Holds the device's lock, so that no other thread's launches come between this call's, and
/// borrows the operands until all its work is queued.
///
/// Of the [`Device`](sparsefuse_core::Device) methods, only `allocate` and `synchronize` may run
/// while a `Call` is alive: the others take the lock too.
pub(crate) struct Call<'a> {
    pub device: &'a Cuda,
    pub state: MutexGuard<'a, State>,
}

impl Cuda {
    /// Makes the context current and starts a call.
    pub(crate) fn call(&self) -> Result<Call<'_>> {
        self.context().bind_to_thread().check()?;
        let state = self.0.state.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Call { device: self, state })
    }
}

impl<'a> Call<'a> {
    /// The address of memory that this call's kernels read. Errors name `operand`.
    pub fn read<T>(&mut self, operand: &'static str, memory: &'a CudaSlice<T>) -> Result<u64> {
        let tracked = self.admit(operand, memory.stream())?;
        self.address(tracked, |stream, settle| settle(memory.device_ptr(stream)))
    }

    /// The address of memory that this call's kernels write, and may read.
    pub fn write<T>(&mut self, operand: &'static str, memory: &'a mut CudaSlice<T>) -> Result<u64> {
        let tracked = self.admit(operand, memory.stream())?;
        self.address(tracked, |stream, settle| settle(memory.device_ptr_mut(stream)))
    }

    /// Orders this call after the stream that owns a slice. Says whether cudarc tracks its uses.
    fn admit(&mut self, operand: &'static str, owner: &CudaStream) -> Result<bool> {
        let (ours, theirs) = (self.device.context(), owner.context());
        if ours != theirs {
            let found = format_args!("memory of another context, on GPU {}", theirs.ordinal());
            let expected = format_args!("memory of this context, on GPU {}", ours.ordinal());
            return Err(Error::invalid(operand, found, expected));
        }
        let (stream, owner) = (self.device.handle(), Stream(owner.cu_stream()));
        let debt = Debt::Precede(owner);
        // A graph cannot wait for work outside it: whoever replays it orders it.
        if owner != stream && !self.state.debts.contains(&debt) && !self.is_capturing()? {
            self.state.event.order(owner, stream)?;
            self.state.debts.push(debt);
        }
        Ok(theirs.is_managing_stream_synchronization())
    }

    /// cudarc gives out a tracked slice's address only by making some stream wait for its events.
    fn address(
        &mut self,
        tracked: bool,
        ask: impl FnOnce(&CudaStream, &mut dyn FnMut((u64, SyncOnDrop<'_>)) -> u64) -> u64,
    ) -> Result<u64> {
        let capturing = tracked && self.is_capturing()?;
        let side = capturing.then(|| {
            // SAFETY: the side stream outlives this function.
            unsafe { self.device.context().wrap_borrowed_stream(self.state.side.handle().0) }
        });
        let stream = side.as_ref().unwrap_or(self.device.stream());
        Ok(ask(stream, &mut |(address, mut guard)| {
            if let SyncOnDrop::Record(target) = &mut guard
                && let Some((event, _)) = target.take()
                && tracked
                && !capturing
            {
                self.state.debts.push(Debt::Record(event.cu_event()));
            }
            address
        }))
    }

    pub fn is_capturing(&self) -> Result<bool> {
        self.device.handle().is_capturing()
    }

    /// Queues the zeroing of `bytes` from `address`.
    ///
    /// # Safety
    /// This call may write them.
    pub unsafe fn zero(&mut self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { result::memset_d8_async(address, 0, bytes, self.device.handle().0) }.check()
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        // These fail only once the device is lost, which the next call reports.
        let (state, stream) = (&mut *self.state, self.device.handle());
        let _ = state.workspaces.end_call(stream);
        for debt in state.debts.drain(..) {
            let _ = match debt {
                // SAFETY: the event belongs to a slice that this call still borrows.
                Debt::Record(event) => unsafe { sys::cuEventRecord(event, stream.0) }.check(),
                Debt::Precede(owner) => state.event.order(stream, owner),
            };
        }
    }
}
