//! Large copies between pageable host memory and the device, at the speed of the link.
//!
//! The driver moves pageable memory through a page-locked buffer on one thread, and one core copies
//! at a fraction of the link's speed. Here several threads each take pieces in turn, through two
//! page-locked slots apiece: the link works on one while the thread copies the other.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use cudarc::driver::{CudaContext, result, sys};
use sparsefuse_core::{Error, Result};

use crate::driver::{Check, SideStream, output};

/// Below this, starting threads costs more than they gain.
pub(crate) const LEAST_BYTES: usize = 4 << 20;

const PIECE_BYTES: usize = 1 << 20;
const LEAST_BYTES_PER_THREAD: usize = 2 << 20;
const MOST_THREADS: usize = 8;

/// A page-locked buffer of one piece, and the stream of the copies that use it.
struct Slot {
    host: *mut u8,
    stream: SideStream,
}

// SAFETY: the buffer belongs to no thread.
unsafe impl Send for Slot {}

impl Slot {
    fn new() -> Result<Self> {
        let stream = SideStream::new()?;
        // SAFETY: the call writes the address.
        let host = unsafe { output(|host| sys::cuMemHostAlloc(host, PIECE_BYTES, 0)) }.check()?;
        Ok(Self { host: host.cast(), stream })
    }

    fn wait(&self) -> Result<()> {
        self.stream.handle().synchronize()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and every transfer waits for its slots.
        let _ = unsafe { result::free_host(self.host.cast()) };
    }
}

type Pieces<'a> = dyn Iterator<Item = Range<usize>> + 'a;

/// Two slots for each thread, made on first use.
#[derive(Default)]
pub(crate) struct Staging(Vec<Option<[Slot; 2]>>);

impl Staging {
    /// Copies `from` to the device, and waits.
    ///
    /// # Safety
    /// The bytes from `address` may be written, and no queued work uses them.
    pub unsafe fn upload(
        &mut self,
        context: &CudaContext,
        from: &[u8],
        address: u64,
    ) -> Result<()> {
        self.share(context, from.len(), &|slots, pieces| {
            for (piece, slot) in pieces.zip(slots.iter().cycle()) {
                let (to, len) = (address + piece.start as u64, piece.len());
                slot.wait()?;
                // SAFETY: the slot is idle and holds a piece, and the caller vouches for the device.
                unsafe {
                    slot.host.copy_from_nonoverlapping(from[piece].as_ptr(), len);
                    sys::cuMemcpyHtoDAsync_v2(to, slot.host.cast(), len, slot.stream.handle().0)
                }
                .check()?;
            }
            Ok(())
        })
    }

    /// Copies `bytes` from the device to `to`, and waits. Fresh pages are faulted in by all threads.
    ///
    /// # Safety
    /// No queued work writes the bytes from `address`, and those from `to` may be written.
    pub unsafe fn download(
        &mut self,
        context: &CudaContext,
        address: u64,
        to: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let to = to.expose_provenance();
        let deliver = |(piece, slot): (Range<usize>, &Slot)| {
            slot.wait()?;
            let to = std::ptr::with_exposed_provenance_mut(to + piece.start);
            // SAFETY: the slot holds the piece, and no other thread has that piece.
            unsafe { slot.host.copy_to_nonoverlapping(to, piece.len()) };
            Ok(())
        };
        self.share(context, bytes, &|slots, pieces| {
            let mut arriving = None;
            for (piece, slot) in pieces.zip(slots.iter().cycle()) {
                let (from, stream) = (address + piece.start as u64, slot.stream.handle().0);
                // SAFETY: the slot's last piece is delivered, and the caller vouches for the device.
                unsafe { sys::cuMemcpyDtoHAsync_v2(slot.host.cast(), from, piece.len(), stream) }
                    .check()?;
                arriving.replace((piece, slot)).map_or(Ok(()), deliver)?;
            }
            arriving.map_or(Ok(()), deliver)
        })
    }

    /// Runs `work` on this thread and on others, until they have taken every piece of `bytes`.
    fn share(
        &mut self,
        context: &CudaContext,
        bytes: usize,
        work: &(dyn Fn(&[Slot; 2], &mut Pieces) -> Result<()> + Sync),
    ) -> Result<()> {
        if self.0.is_empty() {
            let cores = thread::available_parallelism().map_or(1, NonZero::get);
            self.0.resize_with(cores.min(MOST_THREADS), || None);
        }
        let next = AtomicUsize::new(0);
        let lane = |slots: &mut Option<[Slot; 2]>| {
            context.bind_to_thread().check()?;
            let slots = match slots {
                Some(slots) => slots,
                None => slots.insert([Slot::new()?, Slot::new()?]),
            };
            let starts = std::iter::repeat_with(|| next.fetch_add(PIECE_BYTES, Ordering::Relaxed));
            let starts = starts.take_while(|&start| start < bytes);
            let worked =
                work(slots, &mut starts.map(|start| start..bytes.min(start + PIECE_BYTES)));
            worked.and(slots[0].wait()).and(slots[1].wait())
        };
        let (own, others) = self.0.split_at_mut(1);
        let helpers = (bytes / LEAST_BYTES_PER_THREAD).saturating_sub(1);
        thread::scope(|scope| {
            // The pieces of a thread that cannot start go to the rest.
            let start = |slots| thread::Builder::new().spawn_scoped(scope, || lane(slots)).ok();
            let helpers: Vec<_> = others.iter_mut().take(helpers).filter_map(start).collect();
            helpers.into_iter().fold(lane(&mut own[0]), |so_far, helper| {
                let panicked = |_| Err(Error::Device("a copying thread panicked".into()));
                so_far.and(helper.join().unwrap_or_else(panicked))
            })
        })
    }
}
