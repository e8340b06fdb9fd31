//! Owned CPU memory.
//!
//! A small buffer comes zeroed from the heap. A large one is an anonymous mapping: it reads as zeros
//! without being touched, so the threads that fill it also fault it in. Those faults cost more than
//! most products do, so a device keeps a few freed mappings for its next results.

use std::borrow::{Borrow, BorrowMut};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;
use sparsefuse_core::{Error, Result};

use crate::lock::lock;

/// From this size on, zeroing a buffer costs more than taking one from the pool.
const MIN_MAPPED_BYTES: usize = 64 << 10;
const HUGE_PAGE_BYTES: usize = 2 << 20;
const MAX_IDLE_MAPPINGS: usize = 512;

/// Values in CPU memory that start on a cache line. It dereferences to a slice.
pub struct CpuBuffer<T> {
    storage: Storage,
    len: usize,
    values: PhantomData<T>,
}

enum Storage {
    Heap(Box<[CacheLine]>),
    Mapped(MmapMut, Weak<Pool>),
}

impl Default for Storage {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl<T> Default for CpuBuffer<T> {
    fn default() -> Self {
        Self { storage: Storage::default(), len: 0, values: PhantomData }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl<T: Pod> CpuBuffer<T> {
    /// `len` zeros.
    pub(crate) fn zeroed(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        Self::new(pool, len, |bytes| pool.map(bytes))
    }

    /// `len` values that are zero, or left over from a buffer that was dropped.
    pub(crate) fn unspecified(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        Self::new(pool, len, |bytes| pool.reuse(bytes).or_else(|| pool.map(bytes)))
    }

    fn new(
        pool: &Arc<Pool>,
        len: usize,
        map: impl FnOnce(usize) -> Option<MmapMut>,
    ) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let storage = if bytes < MIN_MAPPED_BYTES {
            let lines = bytes.div_ceil(size_of::<CacheLine>());
            bytemuck::try_zeroed_slice_box(lines).ok().map(Storage::Heap)
        } else {
            map(bytes).map(|mapping| Storage::Mapped(mapping, Arc::downgrade(pool)))
        };
        let storage = storage.ok_or_else(|| Error::out_of_memory::<T>(len))?;
        Ok(Self { storage, len, values: PhantomData })
    }

    /// Keeps the first `len` values, and all of the memory.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The same bytes as values of another type.
    pub(crate) fn cast<U: Pod>(mut self) -> CpuBuffer<U> {
        let len = self.len * size_of::<T>() / size_of::<U>();
        CpuBuffer { storage: std::mem::take(&mut self.storage), len, values: PhantomData }
    }
}

impl<T: Pod> Deref for CpuBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        const { assert!(align_of::<T>() <= align_of::<CacheLine>()) };
        let start = match &self.storage {
            Storage::Heap(lines) => lines.as_ptr().cast(),
            Storage::Mapped(mapping, _) => mapping.as_ptr().cast(),
        };
        // SAFETY: the storage starts on a cache line and holds `len` values' worth of initialised
        // bytes, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl<T: Pod> DerefMut for CpuBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        const { assert!(align_of::<T>() <= align_of::<CacheLine>()) };
        let start = match &mut self.storage {
            Storage::Heap(lines) => lines.as_mut_ptr().cast(),
            Storage::Mapped(mapping, _) => mapping.as_mut_ptr().cast(),
        };
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.len) }
    }
}

impl<T: Pod> Borrow<[T]> for CpuBuffer<T> {
    #[inline]
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T: Pod> BorrowMut<[T]> for CpuBuffer<T> {
    #[inline]
    fn borrow_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for CpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

impl<T> Drop for CpuBuffer<T> {
    fn drop(&mut self) {
        if let Storage::Mapped(mapping, pool) = std::mem::take(&mut self.storage)
            && let Some(pool) = pool.upgrade()
        {
            pool.keep(mapping);
        }
    }
}

/// Freed mappings, oldest first.
#[derive(Debug)]
pub(crate) struct Pool {
    idle: Mutex<Vec<MmapMut>>,
    max_idle_bytes: usize,
}

impl Pool {
    pub(crate) fn new(max_idle_bytes: usize) -> Self {
        Self { idle: Mutex::default(), max_idle_bytes }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<MmapMut>> {
        lock(&self.idle)
    }

    /// The smallest idle mapping that holds `bytes` and is at most a quarter too large.
    fn reuse(&self, bytes: usize) -> Option<MmapMut> {
        let wanted = mapped_size(bytes)?;
        let fitting = wanted..=wanted.saturating_add(wanted / 4);
        let mut idle = self.idle();
        let sizes = idle.iter().map(|mapping| mapping.len()).enumerate().rev();
        let (index, _) =
            sizes.filter(|(_, size)| fitting.contains(size)).min_by_key(|fit| fit.1)?;
        Some(idle.remove(index))
    }

    fn map(&self, bytes: usize) -> Option<MmapMut> {
        let size = mapped_size(bytes).filter(|&size| size <= system_bytes())?;
        let mapping = MmapMut::map_anon(size).or_else(|_| {
            self.idle().clear();
            MmapMut::map_anon(size)
        });
        let mapping = mapping.ok()?;
        // Only a hint: a kernel without huge pages refuses it, and the mapping serves as well.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Some(mapping)
    }

    fn keep(&self, mapping: MmapMut) {
        let Some(room) = self.max_idle_bytes.checked_sub(mapping.len()) else { return };
        let mut idle = self.idle();
        while idle.len() >= MAX_IDLE_MAPPINGS
            || idle.iter().map(|mapping| mapping.len()).sum::<usize>() > room
        {
            idle.remove(0);
        }
        idle.push(mapping);
    }
}

/// Fails if the system would not grant `bytes` at once. A system that overcommits grants buffers one
/// by one that do not fit together, and kills the process that fills them.
pub(crate) fn check_fits_in_memory(bytes: usize) -> Result<()> {
    const SURELY_FITS: usize = 256 << 20;
    let fits =
        bytes <= SURELY_FITS || (bytes <= system_bytes() && MmapMut::map_anon(bytes).is_ok());
    fits.then_some(()).ok_or(Error::OutOfMemory { bytes })
}

/// Memory and swap. Linux can be set to grant any mapping, however far past these it is.
#[cfg(target_os = "linux")]
fn system_bytes() -> usize {
    // SAFETY: the struct is plain data, which the call fills.
    let info = unsafe {
        let mut info: libc::sysinfo = std::mem::zeroed();
        (libc::sysinfo(&mut info) == 0).then_some(info)
    };
    info.map_or(usize::MAX, |info| {
        let units = (info.totalram as usize).saturating_add(info.totalswap as usize);
        units.saturating_mul(info.mem_unit as usize)
    })
}

#[cfg(not(target_os = "linux"))]
fn system_bytes() -> usize {
    usize::MAX
}

/// Whole huge pages, where that wastes less than half.
fn mapped_size(bytes: usize) -> Option<usize> {
    let unit = if bytes > HUGE_PAGE_BYTES / 2 { HUGE_PAGE_BYTES } else { MIN_MAPPED_BYTES };
    bytes.checked_next_multiple_of(unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = MIN_MAPPED_BYTES;

    #[test]
    fn buffers_are_aligned_zeroed_and_of_the_length_asked() {
        let pool = Arc::new(Pool::new(usize::MAX));
        for len in [0, 1, 17, LARGE, LARGE, 3 * HUGE_PAGE_BYTES + 1] {
            let mut buffer = CpuBuffer::<u16>::zeroed(&pool, len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % 64), (len, 0));
            assert!(buffer.iter().all(|&value| value == 0));
            buffer.fill(7);
        }
    }

    #[test]
    fn a_freed_mapping_is_reused_only_within_the_limit() {
        for (limit, expected) in [(LARGE, 7), (LARGE - 1, 0)] {
            let pool = Arc::new(Pool::new(limit));
            CpuBuffer::<u8>::unspecified(&pool, LARGE).unwrap().fill(7);
            assert_eq!(CpuBuffer::<u8>::unspecified(&pool, LARGE).unwrap()[0], expected);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        let pool = Arc::new(Pool::new(0));
        for len in [usize::MAX / 16, usize::MAX / 8, usize::MAX] {
            let refused = CpuBuffer::<u64>::unspecified(&pool, len);
            assert!(matches!(refused, Err(Error::OutOfMemory { .. })));
        }
    }
}
