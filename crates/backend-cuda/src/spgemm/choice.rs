//! The host's choices, as pure functions of the device and the totals.

use super::problem::{BINS, BLOCK_BINS, NARROW};
use crate::device::Facts;

/// The products of the whole job, as the means suggest them.
pub(super) fn likely_products(a_entries: usize, b_entries: usize, b_rows: usize) -> f64 {
    a_entries as f64 * b_entries as f64 / b_rows.max(1) as f64
}

/// The most work that one warp counts: a small part of the whole job.
pub(super) fn count_limit(products: f64) -> u32 {
    (products / 2048.0).clamp(1024.0, 16384.0) as u32
}

/// The entries of A, and the products, from which one row would keep its block for longer than the
/// device takes for the whole job and a sort.
pub(super) fn giant_limits(products: f64) -> [u32; 2] {
    [(4096.0 + products / 1024.0).min(262_144.0) as u32, (200_000.0 + products / 24.0) as u32]
}

/// The most products that one thread merges in a row unlike its neighbours. A merge is frugal but
/// slow to finish, which shows unless there are rows enough to fill the device.
pub(super) fn merge_limit(rows: usize, b_entries: usize, facts: &Facts) -> u32 {
    match u32::try_from(b_entries) {
        // The merge's cursors have 32 bits.
        Err(_) => 0,
        Ok(_) if rows < 768 * facts.multiprocessors as usize => 16,
        Ok(_) => 32,
    }
}

/// The dynamic shared memory of each block bin: 1024 threads of it fill a multiprocessor.
pub(super) fn block_bytes(facts: &Facts) -> [u32; BLOCK_BINS] {
    // The driver keeps 1 KiB for each block, and the kernel's static part is under 1 KiB.
    let share = |bin: usize| (facts.shared_bytes + 1024) / (1024 / BINS[bin].threads) - 2048;
    std::array::from_fn(|bin| (share(bin) & !127).max(4096))
}

/// One numeric launch: the kernel of `bin` on `rows` listed rows from `start`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Run {
    pub bin: usize,
    pub start: u32,
    pub rows: u32,
}

/// The launches for these numbers of rows in each bin. A launch costs more than a few idle threads,
/// so a bin joins the larger one before it while both leave half of the device free.
pub(super) fn runs(
    binned: [u32; BINS.len()],
    width: u32,
    facts: &Facts,
) -> impl Iterator<Item = Run> {
    let spare_threads = u64::from(facts.multiprocessors) * 512;
    let (mut next, mut start) = (0, 0);
    std::iter::from_fn(move || {
        let bin = (next..BINS.len()).find(|&bin| binned[bin] > 0)?;
        let threads_per_row = u64::from(BINS[bin].threads / BINS[bin].rows_per_block);
        let mut run = Run { bin, start, rows: binned[bin] };
        next = bin + 1;
        while BINS.get(next).is_some_and(|smaller| smaller.nested && width < NARROW)
            && u64::from(run.rows + binned[next]) * threads_per_row <= spare_threads
        {
            run.rows += binned[next];
            next += 1;
        }
        start += run.rows;
        Some(run)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::H100;

    fn plan(rows: &[(&str, u32)], width: u32) -> Vec<(&'static str, u32, u32)> {
        let of = |kernel| rows.iter().find(|row| row.0 == kernel).map_or(0, |row| row.1);
        let runs = runs(BINS.map(|bin| of(bin.kernel)), width, &H100);
        runs.map(|run| (BINS[run.bin].kernel, run.start, run.rows)).collect()
    }

    #[test]
    fn small_bins_share_a_launch_only_with_a_kernel_that_fits_their_rows() {
        let rows =
            [("hash_128", 5), ("esc_512", 3), ("esc_128", 40), ("esc_64", 9000), ("merge", 1)];
        let joined =
            [("hash_128", 0, 5), ("merge", 5, 1), ("esc_512", 6, 43), ("esc_64", 49, 9000)];
        assert_eq!(plan(&rows, 1000), joined);
        assert_eq!(plan(&rows, NARROW).len(), rows.len());
        assert_eq!(plan(&[], 1000), []);
    }

    #[test]
    fn bitmap_blocks_fit_the_device_and_shrink_with_their_threads() {
        for shared_bytes in [99 << 10, 163 << 10, 227 << 10] {
            let bytes = block_bytes(&Facts { shared_bytes, ..H100 });
            assert!(bytes[0] + 1024 <= shared_bytes);
            assert!(bytes.iter().rev().is_sorted());
            // After 20 bytes a thread, half of the rest must hold the sums of one 64-column word.
            for (bytes, bin) in bytes.iter().zip(BINS) {
                assert!((bytes - 20 * bin.threads - 256) / 2 >= 64 * 10 + 24);
            }
        }
    }
}
