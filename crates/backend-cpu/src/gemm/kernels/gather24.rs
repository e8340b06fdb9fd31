//! The 2:4 kernel for many tokens. Lanes are tokens, so the sums come out transposed. Each kept
//! weight is broadcast, and its position picks which step of the activations' panel it multiplies:
//! a load for each multiply and no shuffle, from a panel that stays in the first-level cache.
//!
//! A tile's rows are those of one panel of packed weights, taken `ROWS` at a time.

use std::marker::PhantomData;

use super::{Kernel, Tile, locate};
use crate::gemm::copy::cell_width;
use crate::simd::{Format, Grid, LINE, Lines, Native, Scalar, Vector, opaque};
use crate::sparse24::Chunk;

/// The deepest tile.
pub const GATHER_DEPTH: usize = 128;

/// The rows are chunks of `W`. The cells of a step of the panels are contiguous, the steps lie a
/// power of two apart, and they are padded to whole groups.
pub struct Gather24<V, W, const ROWS: usize, const VECTORS: usize>(PhantomData<(V, W)>);

impl<V: Vector, W: Format<V>, const ROWS: usize, const VECTORS: usize> Kernel
    for Gather24<V, W, ROWS, VECTORS>
{
    const ROWS: usize = cell_width::<V>();
    const CELLS: usize = locate::<V>(VECTORS)[0];
    const LANES: usize = VECTORS * V::LANES;

    #[inline(always)]
    unsafe fn multiply(tile: &Tile) {
        let (layout, size) = (const { Chunk::of::<V, W>() }, size_of::<V::Scalar>());
        let step = const { (locate::<V>(VECTORS)[0] * LINE).next_power_of_two() };
        let groups = tile.depth.div_ceil(4);
        let chunks = Grid { start: tile.rows.start, row: layout.bytes(), column: size };
        let passes = cell_width::<V>() / ROWS;
        let mut ahead = tile
            .ahead
            .cursor(Grid { row: layout.bytes().div_ceil(2 * layout.groups() * passes), ..chunks });
        let mut widened = Lines::<{ GATHER_DEPTH / 2 }>::new();
        // SAFETY: the tile's rows hold whole chunks, and its panels whole groups, up to its depth.
        // A position is below 4, so it stays within its group.
        unsafe {
            let mut values = Grid { start: chunks.start.add(LINE), ..chunks };
            if W::SIZE < size {
                values = widened.grid(2 * layout.groups(), size);
                Self::widen(chunks.start, groups, values.start);
            }
            for first_row in (0..tile.row_count.min(cell_width::<V>())).step_by(ROWS) {
                let mut sums = [[V::zero(); VECTORS]; ROWS];
                let mut group = tile.panels.start;
                for chunk in 0..groups.div_ceil(layout.groups()) {
                    // Rotated so that a mask leaves the next position, times `step`.
                    let mut positions = [0; ROWS];
                    for row in 0..ROWS {
                        let word = chunks.at(chunk, first_row + row).cast::<V::Scalar>().read();
                        positions[row] = word.bits().rotate_left(step.ilog2());
                    }
                    let mut weights = values.at(chunk, first_row);
                    for _ in 0..layout.groups().min(groups - chunk * layout.groups()) {
                        for kept in 0..2 {
                            ahead.step(1);
                            for row in 0..ROWS {
                                let weight: V =
                                    Native::splat(weights.add(kept * LINE + row * size));
                                let tokens =
                                    opaque(group.add(positions[row] as usize & (3 * step)));
                                for vector in 0..VECTORS {
                                    let x = V::load(tokens.add(vector * size_of::<V>()), V::LANES);
                                    sums[row][vector] = x.mul_add(weight, sums[row][vector]);
                                }
                                positions[row] = positions[row].rotate_right(2);
                            }
                        }

                        (group, weights) = (group.add(4 * step), weights.wrapping_add(2 * LINE));
                    }
                }
                tile.add_sums(first_row, sums);
            }
        }
    }
}

impl<V: Vector, W: Format<V>, const ROWS: usize, const VECTORS: usize>
    Gather24<V, W, ROWS, VECTORS>
{
    /// Converts the values of `groups` groups into two cells each.
    #[inline(always)]
    unsafe fn widen(chunks: *const u8, groups: usize, to: *mut u8) {
        let layout = const { Chunk::of::<V, W>() };
        for group in 0..groups {
            for vector in 0..2 * LINE / size_of::<V>() {
                let [kept, lane] = locate::<V>(vector);
                // SAFETY: the caller vouches for both sides.
                unsafe {
                    let values =
                        Chunk::load_kept::<V, W>(chunks.add(layout.values_of(group)), lane, kept);
                    values.store(to.add(group * 2 * LINE + vector * size_of::<V>()), V::LANES);
                }
            }
        }
    }
}
