//! Cuts a pattern into blocks of rows, and finds the order in which each block is best taken.
//!
//! A row whose length the processor fails to predict costs as much as several entries, so rows go by
//! length, and the short lengths have code of their own. Runs of rows that lie on the same diagonals
//! go first: they need no columns at all.

use std::ops::Range;

use rayon::prelude::*;
use sparsefuse_core::{Result, try_filled};

use crate::gemm::tasks::Team;
use crate::simd::{self, LINE};

/// The most rows in a block.
pub const BLOCK_ROWS: usize = 256;
/// The most entries in a block of several rows. Small matrices get smaller blocks, for balance.
pub const BLOCK_ENTRIES: usize = 4096;
const BLOCKS_PER_THREAD: usize = 7;

/// The rows up to this length are grouped by it.
pub const SHORT_ROW: usize = 16;
/// The rows of a run are no longer than this.
pub const RUN_ROW: usize = 32;
/// A run has at least this many rows, and the matrix this many entries after it.
pub const RUN_LANES: usize = 8;

/// Rows are sorted into this many classes, of which the last has all the longest.
const RANKS: usize = 256;
/// The first that is not short. Unless a block is erratic, its long rows all stay here, as stored.
const LONG_RANK: usize = SHORT_ROW + 2;
/// What a wrong prediction costs, in entries that are read out of order.
const SURPRISE: usize = 16;

/// Consecutive rows, which it counts from its first.
#[derive(Clone)]
#[repr(C)]
pub struct Block {
    /// Whether even a kernel with one loop for all lengths gains from the order.
    pub is_erratic: bool,
    /// How many rows outside the runs have each length.
    pub by_length: [u16; SHORT_ROW + 1],
    /// The rows of each run, then zeros.
    runs: [u16; BLOCK_ROWS / RUN_LANES],
    /// Each row once: those of the runs, then the short ones by length, then the long ones.
    pub order: [u8; BLOCK_ROWS],
    /// The block's entries before each of those.
    pub starts: [u16; BLOCK_ROWS],
}

/// What the CPU keeps of a pattern for products with dense operands.
pub struct RowOrder {
    /// The first row of each block, and the end of the last.
    bounds: Vec<usize>,
    blocks: Vec<Block>,
}

impl RowOrder {
    pub(super) fn new(offsets: &[u64], columns: &[u32]) -> Result<Self> {
        let wanted = BLOCKS_PER_THREAD * Team::new(2 * columns.len()).workers;
        let limit = (columns.len() / wanted).clamp(BLOCK_ENTRIES / 4, BLOCK_ENTRIES) as u64;
        let all_bounds = std::iter::successors(Some(0), |&row| {
            let ends = &offsets[row + 1..offsets.len().min(row + 1 + BLOCK_ROWS)];
            let fitting = ends.partition_point(|end| end - offsets[row] <= limit);
            (!ends.is_empty()).then_some(row + fitting.max(1))
        });
        let mut bounds = try_filled(0, all_bounds.clone().count())?;
        bounds.iter_mut().zip(all_bounds).for_each(|(bound, row)| *bound = row);
        let mut blocks = try_filled(Block::EMPTY, bounds.len() - 1)?;
        blocks
            .par_iter_mut()
            .zip(bounds.par_windows(2))
            .with_min_len(32)
            .for_each(|(block, bounds)| block.analyse(&offsets[bounds[0]..=bounds[1]], columns));
        Ok(Self { bounds, blocks })
    }

    /// The rows at which blocks start, and the end of the last.
    pub(super) fn bounds(&self) -> &[usize] {
        &self.bounds
    }

    /// A block's rows and plan. Asks for the plan of the next one too, if the matrix `streams`.
    pub(super) fn block(&self, index: usize, streams: bool) -> (Range<usize>, &Block) {
        let next = self.blocks.as_ptr().wrapping_add(index + 1).cast::<u8>();
        for line in 0..if streams { size_of::<Block>().div_ceil(LINE) } else { 0 } {
            simd::prefetch(next.wrapping_add(line * LINE));
        }
        (self.bounds[index]..self.bounds[index + 1], &self.blocks[index])
    }
}

/// Rows that each have the columns of the row above, plus one.
pub struct Run {
    pub rows: Range<usize>,
    /// Those of the first row, counted from the block's first.
    pub entries: Range<usize>,
}

impl Block {
    const EMPTY: Self =
        Self { is_erratic: false, by_length: [0; _], runs: [0; _], order: [0; _], starts: [0; _] };

    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.runs.iter().take_while(|&&count| count > 0).scan(0, |next, &count| {
            let place = std::mem::replace(next, *next + usize::from(count));
            let first = usize::from(self.order[place]);
            let entries = self.starts[place].into()..self.starts[place + 1].into();
            Some(Run { rows: first..first + usize::from(count), entries })
        })
    }

    fn analyse(&mut self, offsets: &[u64], columns: &[u32]) {
        let count = offsets.len() - 1;
        let row = |row: usize| &columns[offsets[row] as usize..offsets[row + 1] as usize];
        let follows = |&below: &usize| {
            let (above, own) = (row(below - 1), row(below));
            (above.len() == own.len()) & (1..=RUN_ROW).contains(&own.len())
                && above.iter().zip(own).all(|(above, own)| above + 1 == *own)
                && offsets[below + 1] as usize + RUN_LANES <= columns.len()
        };
        // A row's rank is 0 in a run, and else grows with its length.
        let mut ranks = [0; BLOCK_ROWS];
        let (mut first, mut runs) = (0, 0);
        while first < count {
            let rows = first..first + 1 + (first + 1..count).take_while(follows).count();
            first = rows.end;
            if rows.len() >= RUN_LANES {
                self.runs[runs] = rows.len() as u16;
                runs += 1;
            } else {
                let length = row(rows.start).len();
                ranks[rows].fill(1 + length.min(RANKS - 2) as u8);
            }
        }
        let ranks = &mut ranks[..count];

        let mut places = [0; RANKS];
        ranks.iter().for_each(|&rank| places[usize::from(rank)] += 1);
        self.by_length.copy_from_slice(&places[1..LONG_RANK]);
        // Each new length takes two rows to learn.
        let sorted = 2 * places.iter().filter(|&&rows| rows > 0).count();
        let spared = ranks.chunk_by(u8::eq).count().saturating_sub(sorted);
        self.is_erratic = (SURPRISE * spared) as u64 > offsets[count] - offsets[0];
        if !self.is_erratic {
            ranks.iter_mut().for_each(|rank| *rank = (*rank).min(LONG_RANK as u8));
            places[LONG_RANK] = places[LONG_RANK..].iter().sum();
        }
        places.iter_mut().fold(0, |before, rows| before + std::mem::replace(rows, before));
        for (row, &rank) in ranks.iter().enumerate() {
            let place = &mut places[usize::from(rank)];
            self.order[usize::from(*place)] = row as u8;
            self.starts[usize::from(*place)] = (offsets[row] - offsets[0]) as u16;
            *place += 1;
        }
    }
}
