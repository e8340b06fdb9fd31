//! The order in which a product takes the rows of each block.
//!
//! A row whose length the processor fails to predict costs as much as several entries. Where rows are
//! short and erratic, taking them by length is worth the jumps in memory.

use rayon::prelude::*;
use sparsefuse_core::{Result, try_filled};

/// The rows of a block. Blocks start at multiples of this.
pub const BLOCK_ROWS: usize = 256;

/// The most entries in a block that is reordered, and so never divided between tasks.
pub const LIGHT_BLOCK: u64 = 4096;

/// What a wrong prediction costs, in entries that are read out of order.
const SURPRISE: usize = 16;

/// What the CPU keeps of a pattern for products with dense operands.
pub struct RowOrder(Vec<Option<[u8; BLOCK_ROWS]>>);

impl RowOrder {
    pub(super) fn new(offsets: &[u64]) -> Result<Self> {
        let mut blocks = try_filled(None, (offsets.len() - 1) / BLOCK_ROWS)?;
        blocks.par_iter_mut().enumerate().with_min_len(64).for_each(|(block, order)| {
            let offsets = &offsets[block * BLOCK_ROWS..][..=BLOCK_ROWS];
            let entries = offsets[BLOCK_ROWS] - offsets[0];
            let length = |row: u8| offsets[usize::from(row) + 1] - offsets[usize::from(row)];
            let changes = |rows: &[u8]| rows.chunk_by(|&a, &b| length(a) == length(b)).count();
            let gains = |spared: usize| SURPRISE * spared > entries as usize;
            let mut rows: [u8; BLOCK_ROWS] = std::array::from_fn(|row| row as u8);
            let as_stored = changes(&rows);
            if entries <= LIGHT_BLOCK && gains(as_stored) {
                rows.sort_unstable_by_key(|&row| (length(row), row));
                // Each new length takes two rows to learn.
                *order = gains(as_stored.saturating_sub(2 * changes(&rows))).then_some(rows);
            }
        });
        Ok(Self(blocks))
    }

    /// The order of the whole block that starts at `row`, unless it is best as stored.
    pub(super) fn of_block(&self, row: usize) -> Option<&[u8]> {
        self.0[row / BLOCK_ROWS].as_ref().map(|rows| &rows[..])
    }
}
