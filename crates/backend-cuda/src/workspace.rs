//! Scratch memory that stays with a stream from call to call.
//!
//! Calls on one stream never overlap and [`Call`] keeps their launches together, so a stream needs
//! one workspace. The per-thread stream is many streams, and has one for each living thread.
//! A graph shares the workspace of the stream that captured it, and is replayed in order with it.

use std::sync::{Arc, Weak};

use cudarc::driver::result;
use sparsefuse_core::Result;

use crate::call::{Call, State};
use crate::driver::{Check, Event, Stream, outside_capture};
use crate::pool::Pool;

/// How many counters a workspace has.
pub(crate) const COUNTERS: usize = 16 << 10;
const COUNTER_BYTES: usize = COUNTERS * size_of::<u32>();

/// Device addresses, aligned to 256 bytes, that this call's kernels may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    /// The bytes asked for, with unspecified contents.
    pub data: u64,
    /// [`COUNTERS`] u32 zeros, which the call's kernels must leave zero.
    pub counters: u64,
}

#[derive(Default)]
pub(crate) struct Workspaces {
    all: Vec<Workspace>,
    /// The one that the present call uses, if its end must be marked.
    to_mark: Option<usize>,
    /// Set while the graph being captured is our own, and will be gone before the next call.
    pub passing_capture: bool,
}

#[derive(Default)]
struct Workspace {
    /// The counters, then `bytes` of data. 0 before the first use.
    address: u64,
    bytes: usize,
    /// A graph may use this memory at any time, so it is never freed.
    captured: bool,
    owner: Option<Owner>,
}

/// The thread whose per-thread stream uses a workspace.
struct Owner {
    thread: Weak<()>,
    last_use: Event,
}

thread_local!(static THREAD: Arc<()> = Arc::new(()));

impl Workspaces {
    fn of(&mut self, stream: Stream, capturing: bool) -> Result<&mut Workspace> {
        if !stream.is_per_thread() {
            self.all.resize_with(1, Workspace::default);
            return Ok(&mut self.all[0]);
        }
        let thread = THREAD.try_with(Arc::downgrade).unwrap_or_default();
        let find = |wanted: &dyn Fn(&Workspace, &Owner) -> bool| {
            self.all
                .iter()
                .position(|space| space.owner.as_ref().is_some_and(|owner| wanted(space, owner)))
        };
        let orphan = |space: &Workspace, owner: &Owner| {
            owner.thread.strong_count() == 0 && !space.captured && !capturing
        };
        let index = if let Some(index) =
            find(&|_, owner| owner.thread.strong_count() > 0 && owner.thread.ptr_eq(&thread))
        {
            index
        } else if let Some(index) = find(&orphan)
            && let Some(owner) = &mut self.all[index].owner
        {
            owner.last_use.precede(stream)?;
            owner.thread = thread;
            index
        } else {
            let owner = Some(Owner { thread, last_use: Event::new()? });
            self.all.push(Workspace { owner, ..Workspace::default() });
            self.all.len() - 1
        };
        self.to_mark = (!capturing).then_some(index);
        Ok(&mut self.all[index])
    }

    pub fn end_call(&mut self, stream: Stream) -> Result<()> {
        let owner = self.to_mark.take().and_then(|index| self.all[index].owner.as_ref());
        owner.map_or(Ok(()), |owner| owner.last_use.record(stream))
    }

    /// Frees what no graph uses.
    pub fn release(&mut self, pool: &Pool, stream: Stream) {
        for space in self.all.drain(..).filter(|space| space.address != 0 && !space.captured) {
            if space.owner.is_none_or(|owner| owner.last_use.precede(stream).is_ok()) {
                // SAFETY: `stream` made the last use, or waits for it.
                let _ = unsafe { pool.free(space.address, stream) };
            }
        }
    }
}

impl Call<'_> {
    /// At least `bytes` of scratch. Asking again for more may move it.
    pub fn scratch(&mut self, bytes: usize) -> Result<Scratch> {
        let (pool, stream) = (&self.device.0.pool, self.device.handle());
        let capturing = self.is_capturing()?;
        let State { workspaces, side, .. } = &mut *self.state;
        let lasting_capture = capturing && !workspaces.passing_capture;
        let space = workspaces.of(stream, capturing)?;
        if space.address == 0 || space.bytes < bytes {
            // Headroom keeps a run of growing shapes from moving it every time.
            let bytes = bytes.max(space.bytes + space.bytes / 4);
            let allocate = |stream: Stream| {
                let address = pool.allocate(bytes.saturating_add(COUNTER_BYTES), stream)?;
                // SAFETY: the allocation begins with the counters.
                unsafe { result::memset_d8_async(address, 0, COUNTER_BYTES, stream.0) }.check()?;
                Ok(address)
            };
            let address = if capturing {
                let side = side.handle();
                outside_capture(|| allocate(side).and_then(|new| side.synchronize().map(|()| new)))?
            } else {
                allocate(stream)?
            };
            let old = std::mem::replace(&mut space.address, address);
            let kept = std::mem::take(&mut space.captured) || capturing;
            space.bytes = bytes;
            if old != 0 && !kept {
                // SAFETY: only earlier work on this stream uses it.
                unsafe { pool.free(old, stream) }?;
            }
        }
        space.captured |= lasting_capture;
        Ok(Scratch { data: space.address + COUNTER_BYTES as u64, counters: space.address })
    }
}
