//! A copy of B's clustered rows as aligned tiles of eight columns, padded with zeros.
//!
//! Finite-element and nearly dense rows fill most of each tile, so the dense accumulator adds a tile
//! with a few vector instructions in place of eight scattered ones. The copy is made only where B is
//! read often enough to repay it.

use std::sync::Arc;

use bytemuck::Zeroable;
use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::operands::{Operands, Structure, probes};
use super::plan::Plan;
use super::team::share;
use crate::buffer::{CpuBuffer, Pool};

pub(super) const TILE: usize = 8;
/// A row is tiled if it has at least this many entries for each tile. That also gives it a place
/// without a prefix sum: its tiles start at its offset divided by this.
const MIN_FILL: usize = 3;
/// Each entry of B must take part in this many products, on average.
const MIN_REUSE: usize = 16;
const ROWS_PER_BLOCK: usize = 64;

/// One row's tiles.
pub(super) struct TiledRow<'a, S> {
    /// The first column of each.
    pub starts: &'a [u32],
    /// `u8::MAX` where the row has an entry.
    pub marks: &'a [[u8; TILE]],
    pub values: &'a [[S; TILE]],
}

pub(super) struct Tiles<M: Arithmetic> {
    /// Each row's number of tiles, or 0 if it is not tiled.
    counts: CpuBuffer<u32>,
    starts: CpuBuffer<u32>,
    marks: CpuBuffer<[u8; TILE]>,
    values: CpuBuffer<[M::Value; TILE]>,
}

fn tiles_of(columns: &[u32]) -> usize {
    let changes = columns.array_windows().filter(|[left, right]| (left ^ right) >= TILE as u32);
    changes.count() + 1
}

fn is_clustered(columns: &[u32]) -> bool {
    MIN_FILL * tiles_of(columns) <= columns.len()
}

impl<M: Arithmetic> Tiles<M> {
    /// `None` unless tiles pay, and fit the plan's share of the budget.
    pub fn new(pool: &Arc<Pool>, operands: &Operands<M>, plan: &Plan) -> Result<Option<Self>> {
        let &Operands { a, b, .. } = operands;
        let room = b.columns.len() / MIN_FILL;
        let bytes = room * (size_of::<u32>() + TILE + TILE * size_of::<M::Value>());
        if room == 0 || plan.products / MIN_REUSE < b.columns.len() || bytes > plan.budget / 4 {
            return Ok(None);
        }
        let used_rows = probes(a.columns.len()).map(|term| b.row(a.columns[term] as usize));
        let weight = |row: &[u32]| row.len() as i64 * if is_clustered(row) { 1 } else { -1 };
        if used_rows.map(weight).sum::<i64>() <= 0 {
            return Ok(None);
        }

        let mut tiles = Self {
            counts: CpuBuffer::unspecified(pool, b.rows())?,
            starts: CpuBuffer::unspecified(pool, room)?,
            marks: CpuBuffer::unspecified(pool, room)?,
            values: CpuBuffer::unspecified(pool, room)?,
        };
        share(plan.workers, tiles.blocks(b), |blocks| {
            blocks.for_each(|block| block.fill(operands))
        });
        Ok(Some(tiles))
    }

    /// The parts that can be filled in parallel.
    pub fn blocks<'a>(&'a mut self, b: Structure<'a>) -> impl Iterator<Item = Block<'a, M>> + Send {
        let (mut starts, mut marks, mut values) =
            (&mut self.starts[..], &mut self.marks[..], &mut self.values[..]);
        let blocks = (0..).step_by(ROWS_PER_BLOCK).zip(self.counts.chunks_mut(ROWS_PER_BLOCK));
        blocks.filter_map(move |(first_row, counts)| {
            let own = ..first_tile(&b, first_row + counts.len()) - first_tile(&b, first_row);
            let (starts, marks) = (starts.split_off_mut(own)?, marks.split_off_mut(own)?);
            Some(Block { first_row, counts, starts, marks, values: values.split_off_mut(own)? })
        })
    }

    /// The tiles of the row of B whose entries start at `offset`, if it has any.
    #[inline(always)]
    pub fn row(&self, row: usize, offset: usize) -> Option<TiledRow<'_, M::Value>> {
        let own = offset / MIN_FILL..offset / MIN_FILL + self.counts[row] as usize;
        (!own.is_empty()).then(|| TiledRow {
            starts: &self.starts[own.clone()],
            marks: &self.marks[own.clone()],
            values: &self.values[own],
        })
    }
}

fn first_tile(b: &Structure, row: usize) -> usize {
    b.offsets[row] as usize / MIN_FILL
}

/// The part of [`Tiles`] for some consecutive rows.
pub(super) struct Block<'a, M: Arithmetic> {
    first_row: usize,
    counts: &'a mut [u32],
    starts: &'a mut [u32],
    marks: &'a mut [[u8; TILE]],
    values: &'a mut [[M::Value; TILE]],
}

impl<M: Arithmetic> Block<'_, M> {
    pub fn fill(self, Operands { b, b_values, .. }: &Operands<M>) {
        let Self { first_row, counts, starts, marks, values } = self;
        for (row, count) in (first_row..).zip(counts) {
            let columns = b.row(row);
            *count = if is_clustered(columns) { tiles_of(columns) as u32 } else { 0 };
            if *count == 0 {
                continue;
            }
            let mut tile = first_tile(b, row) - first_tile(b, first_row);
            marks[tile..][..*count as usize].fill([0; TILE]);
            values[tile..][..*count as usize].fill(Zeroable::zeroed());
            let mut previous = columns[0];
            for (&column, &value) in columns.iter().zip(&b_values[b.entries(row)]) {
                tile +=
                    usize::from(std::mem::replace(&mut previous, column) ^ column >= TILE as u32);
                let lane = column as usize % TILE;
                starts[tile] = column - lane as u32;
                (marks[tile][lane], values[tile][lane]) = (u8::MAX, value);
            }
        }
    }
}
