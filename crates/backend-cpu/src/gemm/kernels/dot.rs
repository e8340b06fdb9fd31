//! The dense kernel for few tokens or few columns, which packs nothing. Lanes run along K, in both
//! operands as the caller stores them, and each sum is folded across its lanes at the end.
//!
//! The stride between a tile's panels spans a cell's worth of weight rows.

use std::array::from_fn;
use std::marker::PhantomData;

use super::{Kernel, Tile};
use crate::gemm::copy::cell_width;
use crate::simd::{Format, Grid, Vector};

/// How many rows of weights stream side by side.
pub const DOT_COLUMNS: usize = 4;

/// Both operands hold `F`, and the depth is a multiple of `F::DEPTH`.
pub struct Dot<V, F, const ROWS: usize>(PhantomData<(V, F)>);

impl<V: Vector, F: Format<V>, const ROWS: usize> Kernel for Dot<V, F, ROWS> {
    const ROWS: usize = ROWS;
    const CELLS: usize = 1;
    const LANES: usize = usize::MAX;

    #[inline(always)]
    unsafe fn multiply(tile: &Tile) {
        let (rows, depth) = (tile.row_starts::<ROWS>(), tile.depth / F::DEPTH);
        let whole = depth - depth % V::LANES;
        let stride = tile.panels.column / cell_width::<V>();
        let weights = Grid { start: tile.panels.start, row: V::LANES * F::SIZE, column: stride };
        let mut first = 0;
        while first < tile.lane_count {
            let count = DOT_COLUMNS.min(tile.lane_count - first);
            let columns = from_fn(|column| weights.at(0, first + column.min(count - 1)));
            let mut ahead = tile.ahead.cursor(weights.from(0, first));
            // SAFETY: reads stop at the tile's depth, and writes at its last row and lane.
            unsafe {
                let (mut sums, mut step) = ([[V::zero(); DOT_COLUMNS]; ROWS], 0);
                while step < whole {
                    Self::step(&mut sums, rows, columns, step * F::SIZE, V::LANES);
                    if tile.ahead.pace > 0 {
                        ahead.step(DOT_COLUMNS);
                    }
                    step += V::LANES;
                }
                if whole < depth {
                    Self::step(&mut sums, rows, columns, whole * F::SIZE, depth - whole);
                }
                for row in 0..ROWS {
                    if row > 0 && row >= tile.row_count {
                        break;
                    }
                    let [a, b, c, d] = sums[row];
                    let (front, back) = (fold::<V, 1>(a, b), fold::<V, 1>(c, d));
                    if V::LANES == 2 {
                        add_totals(tile, [row, first], front, count.min(2));
                        add_totals(tile, [row, first + 2], back, count.saturating_sub(2));
                    } else {
                        let all = fold::<V, 2>(front, back);
                        let all = fold::<V, 4>(all, all);
                        add_totals(tile, [row, first], fold::<V, 8>(all, all), count);
                    }
                }
            }
            first += DOT_COLUMNS;
        }
    }
}

impl<V: Vector, F: Format<V>, const ROWS: usize> Dot<V, F, ROWS> {
    #[inline(always)]
    unsafe fn step(
        sums: &mut [[V; DOT_COLUMNS]; ROWS],
        rows: [*const u8; ROWS],
        columns: [*mut u8; DOT_COLUMNS],
        offset: usize,
        count: usize,
    ) {
        // SAFETY: the caller vouches for `count` values at `offset` in every row and column.
        unsafe {
            let mut weights = [V::zero(); DOT_COLUMNS];
            for column in 0..DOT_COLUMNS {
                weights[column] = F::load(columns[column].add(offset), count);
            }
            for row in 0..ROWS {
                let x = F::load(rows[row].add(offset), count);
                for column in 0..DOT_COLUMNS {
                    sums[row][column] = F::accumulate(sums[row][column], x, weights[column]);
                }
            }
        }
    }
}

/// Adds neighbouring runs of `WIDTH` lanes: those of `a` in the even runs, and of `b` in the odd.
#[inline(always)]
fn fold<V: Vector, const WIDTH: usize>(a: V, b: V) -> V {
    if WIDTH >= V::LANES {
        return a;
    }
    let [even, odd] = a.trade::<WIDTH>(b);
    even.add(odd)
}

#[inline(always)]
unsafe fn add_totals<V: Vector>(tile: &Tile, [row, column]: [usize; 2], totals: V, count: usize) {
    let target = tile.sums.at(row, column);
    // SAFETY: the caller vouches that these sums lie within the tile.
    unsafe {
        let totals = if tile.started { totals.add(V::load(target, count)) } else { totals };
        totals.store(target, count);
    }
}
