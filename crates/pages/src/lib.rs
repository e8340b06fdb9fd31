//! Large vectors on the host. Faulting in a new one's pages costs more than filling it does, so
//! Linux is asked for huge ones. That takes `unsafe`, which `sparsefuse-core` forbids.

use sparsefuse_core::{Error, Result};

/// `Vec::with_capacity` that reports exhausted memory instead of aborting.
///
/// ```
/// # use sparsefuse_pages::try_with_capacity;
/// assert!(try_with_capacity::<f32>(1 << 22)?.capacity() >= 1 << 22);
/// assert!(try_with_capacity::<f32>(usize::MAX).is_err());
/// # Ok::<(), sparsefuse_core::Error>(())
/// ```
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::out_of_memory::<T>(len))?;
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(values.spare_capacity_mut());
    Ok(values)
}

/// Only a hint: a kernel without huge pages refuses it, and the memory serves as well.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    let (start, bytes) = (memory.as_mut_ptr().cast::<u8>(), size_of_val(memory));
    // Less may not hold one whole page.
    if bytes >= 2 * HUGE_PAGE_BYTES {
        let skipped = start.addr().next_multiple_of(HUGE_PAGE_BYTES) - start.addr();
        // SAFETY: the range lies within `memory`, and this advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), bytes - skipped, libc::MADV_HUGEPAGE) };
    }
}
