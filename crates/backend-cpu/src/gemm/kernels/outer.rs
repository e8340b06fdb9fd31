//! The dense kernel. Lanes are columns of the output: at each step along K it loads a few cells of
//! weights, converting them if they are 16-bit, and adds them times one value of each row.

use std::marker::PhantomData;

use super::{Tile, locate};
use crate::simd::{Format, Routine, Vector, opaque};

/// Rows hold `X`, and panels hold `W`.
pub struct Outer<V, X, W, const ROWS: usize, const VECTORS: usize>(PhantomData<(V, X, W)>);

impl<V: Vector, X: Format<V>, W: Format<V>, const ROWS: usize, const VECTORS: usize> Routine
    for Outer<V, X, W, ROWS, VECTORS>
{
    type Args = Tile;

    #[inline(always)]
    unsafe fn run(tile: &Tile) {
        let (rows, mut panels) = (tile.row_starts::<ROWS>(), tile.panels);
        let (mut ahead, prefetches) = (tile.ahead.cursor(panels), tile.ahead.pace > 0);
        // SAFETY: the tile's rows and panels reach its depth, padded to whole pairs.
        unsafe {
            tile.prefetch_sums::<V, ROWS, VECTORS>();
            let mut sums = [[V::zero(); VECTORS]; ROWS];
            for step in 0..tile.depth.div_ceil(W::DEPTH) {
                if prefetches {
                    ahead.step(locate::<V>(VECTORS)[0]);
                }
                let mut weights = [V::zero(); VECTORS];
                for vector in 0..VECTORS {
                    let [cell, lane] = locate::<V>(vector);
                    weights[vector] = W::load(panels.at(0, cell).add(lane * W::SIZE), V::LANES);
                }
                for row in 0..ROWS {
                    let x = X::splat(rows[row].add(step * X::SIZE));
                    for vector in 0..VECTORS {
                        sums[row][vector] = W::accumulate(sums[row][vector], x, weights[vector]);
                    }
                }

                panels.start = opaque(panels.at(1, 0));
            }
            tile.add_sums(0, sums);
        }
    }
}
