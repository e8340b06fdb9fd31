//! Which 64ths of the width each row of B reaches.
//!
//! Every piece of a giant row walks all of the row's terms, and where B's rows are short nearly all
//! of them miss the piece. One word for each row tells that without a look at its columns.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::Result;

use super::plan::Plan;
use super::team::share;
use crate::buffer::{CpuBuffer, Pool};

const ROWS_PER_BLOCK: usize = 4096;
/// Too many rows reach each of fewer pieces than this, and the test would be mispredicted.
const MIN_PIECES: usize = 8;

pub(super) struct Regions {
    of_row: CpuBuffer<u64>,
    /// 64 / width, with 32 bits after the point.
    scale: u64,
}

impl Regions {
    /// `None` unless the pieces of giant rows are many, and take more steps than a pass over B.
    pub fn new(pool: &Arc<Pool>, plan: &Plan, wide: usize) -> Result<Option<Self>> {
        let (a, b) = (plan.a, plan.b);
        if plan.task_entries.max(wide).saturating_mul(MIN_PIECES) > b.width {
            return Ok(None);
        }
        let cut = plan.chunks.iter().filter(|chunk| chunk.max_entries > plan.task_entries);
        let steps = cut.map(|chunk| {
            a.entries(chunk.rows.start).len().saturating_mul(chunk.max_entries / plan.task_entries)
        });
        if steps.fold(0, usize::saturating_add) <= b.columns.len() + b.rows() {
            return Ok(None);
        }
        let scale = (64 << 32) / b.width as u64;
        let mut of_row = CpuBuffer::unspecified(pool, b.rows())?;
        let blocks = (0..).step_by(ROWS_PER_BLOCK).zip(of_row.chunks_mut(ROWS_PER_BLOCK));
        share(plan.workers, blocks, |blocks| {
            for (first, words) in blocks {
                for (row, word) in (first..).zip(words) {
                    *word = b.row(row).iter().fold(0, |word, &column| word | bit(column, scale));
                }
            }
        });
        Ok(Some(Self { of_row, scale }))
    }

    /// A test that is true for rows with no entry in `columns`, though not for all of them.
    #[inline(always)]
    pub fn misses(&self, columns: &Range<u32>) -> impl Fn(usize) -> bool {
        let (first, last) = (bit(columns.start, self.scale), bit(columns.end - 1, self.scale));
        let (of_row, wanted) = (&self.of_row[..], last | last.wrapping_sub(first));
        move |row| of_row[row] & wanted == 0
    }
}

#[inline(always)]
fn bit(column: u32, scale: u64) -> u64 {
    1 << ((u64::from(column) * scale) >> 32).min(63)
}
