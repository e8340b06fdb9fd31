use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use sparsefuse_core::{Device, Error, Plain, Result};

use crate::buffer::{CpuBuffer, Pool};

const DEFAULT_POOL_BYTES: usize = 1 << 30;

/// Copies of more than this are shared among the threads, which also share the page faults.
const PIECE_BYTES: usize = 2 << 20;

/// The host's processors. Calls run on the rayon pool that they are made from.
///
/// Views borrow plain slices. The device keeps up to 1 GiB of freed buffers for later results, until
/// its last handle is dropped.
#[derive(Clone, Debug)]
pub struct Cpu {
    pub(crate) pool: Arc<Pool>,
}

impl Cpu {
    /// The device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// assert_eq!(Cpu::new().zeros::<f32>([2])?.to_vec()?, [0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new() -> Self {
        Self::with_pool_limit(DEFAULT_POOL_BYTES)
    }

    /// A device that keeps at most `bytes` of freed buffers. With 0 it frees them at once.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::with_pool_limit(0);
    /// drop(dev.zeros::<f32>([1 << 20])?); // goes straight back to the system
    /// # Ok::<(), Error>(())
    /// ```
    pub fn with_pool_limit(bytes: usize) -> Self {
        Self { pool: Arc::new(Pool::new(bytes)) }
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for Cpu {
    type Memory<T: Plain> = [T];
    type Buffer<T: Plain> = CpuBuffer<T>;

    fn name(&self) -> String {
        format!("cpu ({}, {} threads)", std::env::consts::ARCH, rayon::current_num_threads())
    }

    #[inline]
    fn capacity<T: Plain>(memory: &[T]) -> usize {
        memory.len()
    }

    fn allocate<T: Plain>(&self, len: usize) -> Result<CpuBuffer<T>> {
        CpuBuffer::unspecified(&self.pool, len)
    }

    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<CpuBuffer<T>> {
        CpuBuffer::zeroed(&self.pool, len)
    }

    fn write<T: Plain>(&self, memory: &mut [T], start: usize, values: &[T]) -> Result<()> {
        let (range, capacity) = (start..start.saturating_add(values.len()), memory.len());
        let target = memory.get_mut(range.clone()).ok_or_else(|| outside(range, capacity))?;
        in_pieces(target, values, <[T]>::copy_from_slice);
        Ok(())
    }

    fn read<'a, T: Plain>(&self, memory: &'a [T], range: Range<usize>) -> Result<Cow<'a, [T]>> {
        memory.get(range.clone()).map(Cow::Borrowed).ok_or_else(|| outside(range, memory.len()))
    }

    fn download<T: Plain>(&self, memory: &[T], len: usize) -> Result<Vec<T>> {
        let values = self.read(memory, 0..len)?;
        let mut copy = sparsefuse_pages::try_with_capacity(len)?;
        in_pieces(&mut copy.spare_capacity_mut()[..len], &values, |to, from| {
            to.write_copy_of_slice(from);
        });
        // SAFETY: the first `len` values have just been written.
        unsafe { copy.set_len(len) };
        Ok(copy)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

/// Calls `copy` on matching pieces of two slices of one length.
fn in_pieces<U: Send, T: Sync>(to: &mut [U], from: &[T], copy: fn(&mut [U], &[T])) {
    let piece = PIECE_BYTES / size_of::<T>();
    if from.len() <= piece {
        return copy(to, from);
    }
    to.par_chunks_mut(piece).zip(from.par_chunks(piece)).for_each(|(to, from)| copy(to, from));
}

fn outside(range: Range<usize>, capacity: usize) -> Error {
    Error::invalid("range", format_args!("{range:?}"), format_args!("a part of 0..{capacity}"))
}
