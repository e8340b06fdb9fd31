//! The one packing routine: any strided block into cells, converting and transposing as it goes.
//!
//! A *cell* is as many neighbouring values as fill a cache line once they are widened: 16, or 8 of
//! `f64`. A *panel* is a run of cells along K. Every instruction set reads the same panels.

use std::marker::PhantomData;

use crate::simd::{Format, Grid, LINE, MAX_LANES, Routine, Vector, opaque, prefetch, transpose};

/// Rows that lie far apart are too short for the processor to prefetch by itself.
const ROWS_AHEAD: usize = 6;
/// And it does not follow as many streams as a square has columns.
const COLUMN_AHEAD: usize = 6 * LINE;

/// Up to this many rows are gathered faster than a whole square is transposed.
pub const FEW_ROWS: usize = 2;

/// Values in a cell.
pub const fn cell_width<V: Vector>() -> usize {
    LINE / size_of::<V::Scalar>()
}

/// `from` holds `shape` values. `to` has as many rows, of cells; the last one is filled with zeros.
pub struct Block {
    pub from: Grid,
    pub to: Grid,
    pub shape: [usize; 2],
}

impl Block {
    /// The address in `to` of a value of `size` bytes.
    #[inline(always)]
    fn target<V: Vector>(to: Grid, row: usize, column: usize, size: usize) -> *mut u8 {
        to.at(row, column / cell_width::<V>()).wrapping_add(column % cell_width::<V>() * size)
    }
}

pub struct Copier<V, From, To>(PhantomData<(V, From, To)>);

impl<V: Vector, From: Format<V>, To: Format<V>> Routine for Copier<V, From, To> {
    type Args = Block;

    #[inline(always)]
    unsafe fn run(block: &Block) {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let &Block { from, shape: [rows, _], .. } = block;
            if from.row == From::SIZE && from.column != From::SIZE && rows > FEW_ROWS {
                Self::by_squares(block);
            } else {
                Self::by_rows(block);
            }
        }
    }
}

impl<V: Vector, From: Format<V>, To: Format<V>> Copier<V, From, To> {
    #[inline(always)]
    unsafe fn by_rows(&Block { from, to, shape: [rows, columns] }: &Block) {
        let whole = if from.column == From::SIZE { columns - columns % V::LANES } else { 0 };
        for row in 0..rows {
            let mut column = 0;
            // SAFETY: reads stop at `columns`, and writes at the end of its cell.
            unsafe {
                while column < whole {
                    prefetch(from.at(row + ROWS_AHEAD, 0).wrapping_add(column * From::SIZE));
                    let values = From::load(from.at(row, 0).add(column * From::SIZE), V::LANES);
                    To::store(values, Block::target::<V>(to, row, column, To::SIZE), V::LANES);
                    column += V::LANES;
                }
                while column < columns.next_multiple_of(cell_width::<V>()) {
                    let count = V::LANES.min(columns.saturating_sub(column));
                    let values =
                        From::gather(from.at(row, column.min(columns - 1)), from.column, count);
                    To::store(values, Block::target::<V>(to, row, column, To::SIZE), V::LANES);
                    column += V::LANES;
                }
            }
        }
    }

    /// For a source whose columns are contiguous.
    #[inline(always)]
    unsafe fn by_squares(&Block { from, to, shape: [rows, columns] }: &Block) {
        for column in (0..columns.next_multiple_of(cell_width::<V>())).step_by(V::LANES) {
            let width = columns.saturating_sub(column);
            for row in (0..rows).step_by(V::LANES) {
                let (mut source, height) = (from.at(row, column), V::LANES.min(rows - row));
                let target = Grid { start: Block::target::<V>(to, row, column, To::SIZE), ..to };
                // SAFETY: reads stay within the shape, and writes within its rows' cells.
                unsafe {
                    let mut square = [V::zero(); MAX_LANES];
                    for index in 0..V::LANES {
                        if index < width {
                            square[index] = From::load(source, height);
                            prefetch(source.wrapping_add(COLUMN_AHEAD));
                        }
                        source = opaque(source.wrapping_add(from.column));
                    }
                    if V::LANES == MAX_LANES && height <= MAX_LANES / 2 {
                        Self::store_turned::<{ MAX_LANES / 2 }>(square, target, height);
                    } else {
                        Self::store_turned::<MAX_LANES>(square, target, height);
                    }
                }
            }
        }
    }

    /// Stores the first `height` columns of a square as rows. They are at most `MOST`.
    #[inline(always)]
    unsafe fn store_turned<const MOST: usize>(
        mut square: [V; MAX_LANES],
        mut to: Grid,
        height: usize,
    ) {
        transpose(&mut square);
        for index in 0..MOST.min(V::LANES) {
            if index < height {
                // SAFETY: the caller vouches for these rows.
                unsafe { To::store(square[index], to.start, V::LANES) };
            }
            to.start = opaque(to.at(1, 0));
        }
    }
}

/// Copies 16-bit values so that each lane holds those of two neighbouring rows: `to` has half as
/// many rows, rounded up.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct PairCopier<V, Bits>(PhantomData<(V, Bits)>);

impl<V: Vector, Bits: Format<V>> Routine for PairCopier<V, Bits> {
    type Args = Block;

    #[inline(always)]
    unsafe fn run(&Block { from, to, shape: [rows, columns] }: &Block) {
        for row in (0..rows).step_by(2) {
            for column in (0..columns.next_multiple_of(cell_width::<V>())).step_by(V::LANES) {
                let count = V::LANES.min(columns.saturating_sub(column));
                let source = from.from(row, column.min(columns - 1));
                // SAFETY: reads stay within the shape, and writes within its rows' cells.
                unsafe {
                    let mut pairs = Bits::gather(source.start, from.column, count).shift_right(16);
                    if row + 1 < rows {
                        pairs = pairs.or(Bits::gather(source.at(1, 0), from.column, count));
                    }
                    pairs.store(Block::target::<V>(to, row / 2, column, 4), V::LANES);
                }
            }
        }
    }
}
