//! Buffers, and the pool that saves creating and zeroing one for each result.
//!
//! All work is in order on one queue, so a buffer can be reused as soon as it is dropped.

use std::borrow::{Borrow, BorrowMut};
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use sparsefuse_core::{Error, Result};
use wgpu::BufferUsages;

use crate::device::{Gpu, lock};

const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);
const STAGING: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);
const MOST_IDLE_BUFFERS: usize = 128;

/// The buffer of a tensor on wgpu.
///
/// Once dropped, its memory serves later results. To keep it, use [`into_inner`](Self::into_inner)
/// rather than a clone of the `wgpu::Buffer`.
#[derive(Debug)]
pub struct WgpuBuffer {
    buffer: wgpu::Buffer,
    loan: Option<Loan>,
}

#[derive(Debug)]
struct Loan {
    pool: Weak<Pool>,
    era: u64,
    /// The buffer as lent, since a caller can swap another in through `memory_mut`.
    buffer: wgpu::Buffer,
}

impl WgpuBuffer {
    /// Takes the buffer out of the pool's care.
    ///
    /// ```
    /// # use sparsefuse_backend_wgpu::{prelude::*, wgpu};
    /// # let dev = match Wgpu::new() {
    /// #     Err(Error::NoDevice(why)) => return Ok(eprintln!("skipped: {why}")),
    /// #     dev => dev?,
    /// # };
    /// let buffer: wgpu::Buffer = dev.zeros::<f32>([8])?.into_buffer().into_inner();
    /// assert!(buffer.size() >= 32);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn into_inner(mut self) -> wgpu::Buffer {
        self.settle(false);
        self.buffer.clone()
    }

    fn settle(&mut self, reusable: bool) {
        let Some(Loan { pool, era, buffer }) = self.loan.take() else { return };
        let Some(pool) = pool.upgrade() else { return };
        let mut stock = lock(&pool.0);
        stock.lent -= buffer.size();
        if reusable && era == stock.era && buffer == self.buffer {
            stock.keep(buffer);
        }
    }
}

impl Drop for WgpuBuffer {
    fn drop(&mut self) {
        self.settle(true);
    }
}

/// The caller's buffer, for `Tensor::from_buffer`. It never enters the pool.
impl From<wgpu::Buffer> for WgpuBuffer {
    fn from(buffer: wgpu::Buffer) -> Self {
        Self { buffer, loan: None }
    }
}

impl Deref for WgpuBuffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.buffer
    }
}

impl Borrow<wgpu::Buffer> for WgpuBuffer {
    fn borrow(&self) -> &wgpu::Buffer {
        &self.buffer
    }
}

impl BorrowMut<wgpu::Buffer> for WgpuBuffer {
    fn borrow_mut(&mut self) -> &mut wgpu::Buffer {
        &mut self.buffer
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pool(Mutex<Stock>);

#[derive(Debug, Default)]
struct Stock {
    /// Oldest first.
    idle: Vec<wgpu::Buffer>,
    lent: u64,
    most_lent: u64,
    /// Buffers lent before the last [`Pool::clear`] do not come back.
    era: u64,
}

impl Stock {
    /// The smallest idle buffer that wastes at most an eighth.
    fn take(&mut self, size: u64, usage: BufferUsages) -> Option<wgpu::Buffer> {
        let suits = |buffer: &wgpu::Buffer| {
            buffer.usage() == usage && (size..=size + size / 8).contains(&buffer.size())
        };
        let suitable = self.idle.iter().enumerate().filter(|(_, buffer)| suits(buffer));
        let (index, _) = suitable.min_by_key(|(_, buffer)| buffer.size())?;
        Some(self.idle.remove(index))
    }

    /// Idle memory stays within twice the most that was ever in use.
    fn keep(&mut self, buffer: wgpu::Buffer) {
        self.idle.push(buffer);
        let mut idle_bytes: u64 = self.idle.iter().map(wgpu::Buffer::size).sum();
        while self.idle.len() > MOST_IDLE_BUFFERS || idle_bytes > 2 * self.most_lent {
            idle_bytes -= self.idle.remove(0).size();
        }
    }
}

impl Pool {
    pub(crate) fn clear(&self) {
        let mut stock = lock(&self.0);
        stock.idle.clear();
        stock.era += 1;
    }

    fn lend(self: &Arc<Self>, buffer: wgpu::Buffer) -> WgpuBuffer {
        let mut stock = lock(&self.0);
        stock.lent += buffer.size();
        stock.most_lent = stock.most_lent.max(stock.lent);
        let loan = Loan { pool: Arc::downgrade(self), era: stock.era, buffer: buffer.clone() };
        WgpuBuffer { buffer, loan: Some(loan) }
    }
}

impl Gpu {
    /// A storage buffer of at least `bytes`, in whole chunks, with unspecified contents.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<WgpuBuffer> {
        self.obtain(bytes, STORAGE).map(|buffer| self.pool.lend(buffer))
    }

    pub(crate) fn allocate_zeroed(&self, bytes: usize) -> Result<WgpuBuffer> {
        let buffer = self.allocate(bytes)?;
        self.clear(&buffer);
        Ok(buffer)
    }

    /// A buffer for reading back. It returns to the pool only through [`recycle`](Self::recycle),
    /// since a read that is abandoned leaves it mapped.
    pub(crate) fn staging(&self, bytes: usize) -> Result<wgpu::Buffer> {
        self.obtain(bytes, STAGING)
    }

    pub(crate) fn recycle(&self, staging: wgpu::Buffer) {
        drop(self.pool.lend(staging));
    }

    fn obtain(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.check_alive()?;
        let exhausted = Error::OutOfMemory { bytes };
        // A binding must hold at least one of its array's elements, the largest being four f64.
        let size = (bytes.max(32) as u64).checked_next_multiple_of(16);
        let size = size.filter(|&size| size <= self.can.buffer_bytes).ok_or(exhausted.clone())?;
        if let Some(buffer) = lock(&self.pool.0).take(size, usage) {
            return Ok(buffer);
        }
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let create = || self.catch(|| self.device.create_buffer(&descriptor));
        let mut created = create();
        if created.is_err() {
            // Idle buffers are freed only once the work that used them is done.
            self.pool.clear();
            self.flush()?;
            self.wait()?;
            created = create();
        }
        created.map_err(|error| match error {
            wgpu::Error::OutOfMemory { .. } => exhausted,
            _ => self.fault(error),
        })
    }
}
