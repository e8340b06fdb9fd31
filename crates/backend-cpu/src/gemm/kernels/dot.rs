//! The dense kernel for few tokens or few columns, which packs no weights. Lanes run along K, in
//! both operands, and each sum is folded across its lanes at the end.
//!
//! The rows of weights are dealt into a few runs that stream side by side. Each stream then reads
//! memory in order from one row to the next, and the processor prefetches it however short they are.
//!
//! The stride between a tile's panels spans a cell's worth of weight rows.

use std::array::from_fn;
use std::marker::PhantomData;

use super::{Kernel, Tile};
use crate::gemm::copy::cell_width;
use crate::simd::{Format, Grid, Lines, Vector, opaque};

/// How many rows of weights stream side by side.
pub const DOT_COLUMNS: usize = 4;

/// Rows hold `X`, and the weights `W`. The depth is a multiple of `W::DEPTH`.
pub struct Dot<V, X, W, const ROWS: usize>(PhantomData<(V, X, W)>);

impl<V: Vector, X: Format<V>, W: Format<V>, const ROWS: usize> Kernel for Dot<V, X, W, ROWS> {
    const ROWS: usize = ROWS;
    const CELLS: usize = 1;
    const LANES: usize = usize::MAX;

    #[inline(always)]
    unsafe fn multiply(tile: &Tile) {
        let (rows, depth) = (tile.row_starts::<ROWS>(), tile.depth / W::DEPTH);
        let whole = depth - depth % V::LANES;
        let stride = tile.panels.column / cell_width::<V>();
        let weights = Grid { start: tile.panels.start, row: V::LANES * W::SIZE, column: stride };
        // The last runs start early, so that all have one length. What they repeat is not stored.
        let run = tile.lane_count.div_ceil(DOT_COLUMNS);
        let starts: [usize; DOT_COLUMNS] = from_fn(|it| (it * run).min(tile.lane_count - run));
        let repeats = from_fn(|stream| stream * run - starts[stream]);
        let mut columns = starts.map(|lane| weights.at(0, lane));
        let targets = starts.map(|lane| tile.sums.at(0, lane));
        for turn in 0..run {
            // SAFETY: reads stop at the tile's depth, and writes at its last row and lane.
            unsafe {
                let (mut sums, mut step) = ([[V::zero(); DOT_COLUMNS]; ROWS], 0);
                if tile.ahead.pace > 0 {
                    let column = stride.wrapping_mul(run);
                    let mut ahead =
                        tile.ahead.cursor(Grid { start: columns[0], column, ..weights });
                    while step < whole {
                        Self::step(&mut sums, rows, columns, step, V::LANES);
                        ahead.step(DOT_COLUMNS);
                        step += V::LANES;
                    }
                }
                while step < whole {
                    Self::step(&mut sums, rows, columns, step, V::LANES);
                    step += V::LANES;
                }
                if whole < depth {
                    Self::step(&mut sums, rows, columns, whole, depth - whole);
                }
                Self::add_totals(tile, sums, targets, repeats, turn);
            }
            columns = columns.map(|column| opaque(column.wrapping_add(stride)));
        }
    }
}

impl<V: Vector, X: Format<V>, W: Format<V>, const ROWS: usize> Dot<V, X, W, ROWS> {
    #[inline(always)]
    unsafe fn step(
        sums: &mut [[V; DOT_COLUMNS]; ROWS],
        rows: [*const u8; ROWS],
        columns: [*mut u8; DOT_COLUMNS],
        step: usize,
        count: usize,
    ) {
        // SAFETY: the caller vouches for `count` values from `step` on in every row and column.
        unsafe {
            let mut weights = [V::zero(); DOT_COLUMNS];
            for column in 0..DOT_COLUMNS {
                weights[column] = W::load(columns[column].add(step * W::SIZE), count);
            }
            for row in 0..ROWS {
                let x = X::load(rows[row].add(step * X::SIZE), count);
                for column in 0..DOT_COLUMNS {
                    sums[row][column] = W::accumulate(sums[row][column], x, weights[column]);
                }
            }
        }
    }

    /// Adds up the lanes of each sum, for the place `turn` in each stream's run of `targets`.
    #[inline(always)]
    unsafe fn add_totals(
        tile: &Tile,
        mut sums: [[V; DOT_COLUMNS]; ROWS],
        targets: [*mut u8; DOT_COLUMNS],
        repeats: [usize; DOT_COLUMNS],
        turn: usize,
    ) {
        let sums = fold::<V, 2>(fold::<V, 1>(sums.as_flattened_mut()));
        let sums = fold::<V, 8>(fold::<V, 4>(sums));
        let (mut lines, size) = (Lines::<ROWS>::new(), size_of::<V::Scalar>());
        let totals = Grid { row: DOT_COLUMNS * size, ..lines.grid(1, size) };
        let &Tile { sums: Grid { row: pitch, .. }, row_count, started, .. } = tile;
        // SAFETY: a line holds a row's totals, and no target is past the tile's last row or lane.
        unsafe {
            for index in 0..sums.len() {
                sums[index].store(totals.start.add(index * size_of::<V>()), V::LANES);
            }
            for stream in 0..DOT_COLUMNS {
                if turn < repeats[stream] {
                    continue;
                }
                let mut target = targets[stream].add(turn * size).cast::<V::Scalar>();
                for row in 0..ROWS {
                    if row == 0 || row < row_count {
                        let total = totals.at(row, stream).cast::<V::Scalar>().read();
                        let total = if started { total + target.read_unaligned() } else { total };
                        target.write_unaligned(total);
                    }
                    target = target.wrapping_byte_add(pitch);
                }
            }
        }
    }
}

/// Halves the number of vectors by adding neighbouring runs of `WIDTH` lanes. Each pair leaves the
/// sums of its first in the even runs, and of its second in the odd.
#[inline(always)]
fn fold<V: Vector, const WIDTH: usize>(vectors: &mut [V]) -> &mut [V] {
    if WIDTH >= V::LANES {
        return vectors;
    }
    let (pairs, last) = (vectors.len().div_ceil(2), vectors.len() - 1);
    for pair in 0..pairs {
        let [even, odd] = vectors[2 * pair].trade::<WIDTH>(vectors[last.min(2 * pair + 1)]);
        vectors[pair] = even.add(odd);
    }
    &mut vectors[..pairs]
}
