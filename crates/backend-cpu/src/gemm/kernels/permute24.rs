//! The 2:4 kernel for few tokens. Lanes are columns of the output, as in the dense kernel, and the
//! weights stream from memory once. For each kept weight, a shuffle hands every lane the activation
//! at that lane's position in the group, so there is one shuffle for each multiply.

use std::marker::PhantomData;

use super::{Kernel, Tile, locate};
use crate::simd::{Format, Grid, LINE, Vector};
use crate::sparse24::Chunk;

/// Rows hold `X`, padded to whole groups. The steps of the panels are chunks of `W`.
pub struct Permute24<V, X, W, const ROWS: usize, const VECTORS: usize>(PhantomData<(V, X, W)>);

impl<V: Vector, X: Format<V>, W: Format<V>, const ROWS: usize, const VECTORS: usize> Kernel
    for Permute24<V, X, W, ROWS, VECTORS>
{
    const ROWS: usize = ROWS;
    const CELLS: usize = locate::<V>(VECTORS)[0];
    const LANES: usize = VECTORS * V::LANES;

    #[inline(always)]
    unsafe fn multiply(tile: &Tile) {
        let layout = const { Chunk::of::<V, W>() };
        let (rows, groups) = (tile.row_starts::<ROWS>(), tile.depth.div_ceil(4));
        let loads = 2 / W::DEPTH;
        let (load_bytes, cells) = (layout.group_bytes() / loads, locate::<V>(VECTORS)[0]);
        let mut ahead = tile.ahead.cursor(Grid { row: load_bytes, ..tile.panels });
        // SAFETY: the tile's panels hold whole chunks, and its rows whole groups, up to its depth.
        unsafe {
            tile.prefetch_sums::<V, ROWS, VECTORS>();
            let mut sums = [[V::zero(); VECTORS]; ROWS];
            for chunk in 0..groups.div_ceil(layout.groups()) {
                let (panels, first) = (tile.panels.from(chunk, 0), chunk * layout.groups());
                for _ in 0..LINE / load_bytes {
                    ahead.step(cells);
                }
                let mut positions = [V::zero(); VECTORS];
                for vector in 0..VECTORS {
                    let [cell, lane] = locate::<V>(vector);
                    let words = panels.at(0, cell).add(lane * size_of::<V::Scalar>());
                    positions[vector] = V::load(words, V::LANES);
                }
                for group in 0..layout.groups().min(groups - first) {
                    let offset = (first + group) * 4 * X::SIZE / X::DEPTH;
                    for kept in 0..loads {
                        let mut weights = [V::zero(); VECTORS];
                        for vector in 0..VECTORS {
                            let [cell, lane] = locate::<V>(vector);
                            let values =
                                panels.at(0, cell).add(LINE + group * layout.group_bytes());
                            weights[vector] = Chunk::load_kept::<V, W>(values, lane, kept);
                        }
                        for row in 0..ROWS {
                            for vector in 0..VECTORS {
                                let x = X::pick(positions[vector], rows[row].add(offset));
                                sums[row][vector] =
                                    W::accumulate(sums[row][vector], x, weights[vector]);
                            }
                        }
                        for vector in 0..VECTORS {
                            positions[vector] = positions[vector].shift_right(2 * W::DEPTH as u32);
                        }
                        ahead.step(cells);
                    }
                }
            }
            tile.add_sums(0, sums);
        }
    }
}
