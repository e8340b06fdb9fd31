//! The dense kernel. At each step along K it loads a few cells of the panels, converting them if they
//! are 16-bit, and adds them times one value of each row.

use std::marker::PhantomData;

use super::{Kernel, Tile, locate};
use crate::simd::{Format, Grid, LINE, Lines, Native, Vector, opaque};

/// Rows hold `X`, and panels hold `W`. If `X` needs widening, rows are contiguous and no step is
/// ragged.
pub struct Outer<V, X, W, const ROWS: usize, const VECTORS: usize>(PhantomData<(V, X, W)>);

impl<V: Vector, X: Format<V>, W: Format<V>, const ROWS: usize, const VECTORS: usize> Kernel
    for Outer<V, X, W, ROWS, VECTORS>
{
    const ROWS: usize = ROWS;
    const CELLS: usize = locate::<V>(VECTORS)[0];
    const LANES: usize = VECTORS * V::LANES;

    #[inline(always)]
    unsafe fn multiply(tile: &Tile) {
        if const { X::SIZE < size_of::<V::Scalar>() } {
            // SAFETY: the caller's promises carry over.
            return unsafe { Self::multiply_widening(tile) };
        }
        let (rows, mut panels) = (tile.row_starts::<ROWS>(), tile.panels);
        let stride = tile.rows.column.wrapping_mul(X::DEPTH);
        let whole = (tile.depth.div_ceil(W::DEPTH) - tile.ragged).wrapping_mul(stride);
        // SAFETY: the tile's rows and panels reach its depth, padded to whole pairs. The panels have
        // whole cells, except in the ragged steps.
        unsafe {
            tile.prefetch_sums::<V, ROWS, VECTORS>();
            let (mut sums, mut offset) = ([[V::zero(); VECTORS]; ROWS], 0);
            if tile.ahead.pace > 0 {
                let mut ahead = tile.ahead.cursor(panels);
                while offset != whole {
                    ahead.step(Self::CELLS);
                    Self::step::<X>(&mut sums, rows, offset, &mut panels, None);
                    offset = hidden(offset.wrapping_add(stride));
                }
            }
            while offset != whole {
                Self::step::<X>(&mut sums, rows, offset, &mut panels, None);
                offset = hidden(offset.wrapping_add(stride));
            }
            for _ in 0..tile.ragged {
                Self::step::<X>(&mut sums, rows, offset, &mut panels, Some(tile));
                offset = hidden(offset.wrapping_add(stride));
            }
            tile.add_sums(0, sums);
        }
    }
}

/// As [`opaque`], for an offset.
#[inline(always)]
fn hidden(offset: usize) -> usize {
    opaque(std::ptr::without_provenance_mut(offset)).addr()
}

impl<V: Vector, X: Format<V>, W: Format<V>, const ROWS: usize, const VECTORS: usize>
    Outer<V, X, W, ROWS, VECTORS>
{
    /// Widens a vector's worth of each row at a time, while it multiplies the one before.
    #[inline(always)]
    unsafe fn multiply_widening(tile: &Tile) {
        let (rows, mut panels) = (tile.row_starts::<ROWS>(), tile.panels);
        let mut ahead = tile.ahead.cursor(panels);
        let mut buffers = [Lines::<ROWS>::new(), Lines::new()];
        let [mut ready, mut next] = buffers.each_mut().map(|lines| lines.grid(1, LINE));
        // SAFETY: the tile's rows and panels reach its depth, and a line holds any vector.
        unsafe {
            tile.prefetch_sums::<V, ROWS, VECTORS>();
            let (mut sums, mut widened, mut steps) = ([[V::zero(); VECTORS]; ROWS], 0, 0);
            loop {
                let count = V::LANES.min(tile.depth - widened);
                if count > 0 {
                    for row in 0..ROWS {
                        let values = X::load(rows[row].add(widened * X::SIZE), count);
                        values.store(next.start.add(row * LINE), V::LANES);
                    }
                }
                let mut step = ready.start;
                for _ in 0..steps {
                    ahead.step(Self::CELLS);
                    let rows = std::array::from_fn(|row| step.add(row * LINE).cast_const());
                    Self::step::<Native>(&mut sums, rows, 0, &mut panels, None);
                    step = opaque(step.add(size_of::<V::Scalar>()));
                }
                if count == 0 {
                    break;
                }
                (ready, next, widened, steps) = (next, ready, widened + count, count);
            }
            tile.add_sums(0, sums);
        }
    }

    /// Multiplies the values at `offset` in the rows by the panels' first step, and drops that step.
    /// It reads whole cells, or only the lanes of a `ragged` tile.
    #[inline(always)]
    unsafe fn step<R: Format<V>>(
        sums: &mut [[V; VECTORS]; ROWS],
        rows: [*const u8; ROWS],
        offset: usize,
        panels: &mut Grid,
        ragged: Option<&Tile>,
    ) {
        // SAFETY: the caller vouches for those values.
        unsafe {
            let mut weights = [V::zero(); VECTORS];
            for vector in 0..VECTORS {
                let [cell, lane] = locate::<V>(vector);
                let count = ragged.map_or(V::LANES, |tile| tile.lanes_of::<V, VECTORS>(vector));
                weights[vector] = W::load(panels.at(0, cell).wrapping_add(lane * W::SIZE), count);
            }
            for row in 0..ROWS {
                let x = R::splat(rows[row].add(offset));
                for vector in 0..VECTORS {
                    sums[row][vector] = W::accumulate(sums[row][vector], x, weights[vector]);
                }
            }
        }
        panels.start = opaque(panels.at(1, 0));
    }
}
