//! Pruning and its inverse on one panel. Dense values lie in cells, one for each step along K, so
//! every lane is a row and no operation crosses lanes. Values are compared as integers, and the
//! sign bit of a lane is its truth value.

use std::marker::PhantomData;

use super::Chunk;
use crate::gemm::{Block, cell_width};
use crate::simd::{Format, Grid, LINE, Routine, Scalar, Vector};

/// Part of a panel in both forms.
pub struct Span {
    /// A cell of widened bits for each step along K, up to the end of the last chunk.
    pub cells: *mut u8,
    pub chunks: *mut u8,
    pub chunk_count: usize,
}

impl Span {
    /// The four vectors of a group, for the rows from `row` on.
    #[inline(always)]
    fn group<V: Vector>(&self, group: usize, row: usize) -> Grid {
        Grid { start: self.cells, row: LINE, column: size_of::<V::Scalar>() }.from(4 * group, row)
    }

    #[inline(always)]
    unsafe fn load_group<V: Vector>(&self, group: usize, row: usize) -> [V; 4] {
        let group = self.group::<V>(group, row);
        // SAFETY: the caller vouches for the group.
        unsafe {
            let mut values = [V::zero(); 4];
            for position in 0..4 {
                values[position] = V::load(group.at(position, 0), V::LANES);
            }
            values
        }
    }
}

#[inline(always)]
fn two_of<V: Vector>(a: V, b: V, c: V) -> V {
    a.and(b).or(c.and(a.or(b)))
}

/// Fills the chunks from the cells.
pub struct Prune<V, Bits>(PhantomData<(V, Bits)>);

impl<V: Vector, Bits: Format<V>> Routine for Prune<V, Bits> {
    type Args = Span;

    #[inline(always)]
    unsafe fn run(span: &Span) {
        let layout = const { Chunk::of::<V, Bits>() };
        for chunk in 0..span.chunk_count {
            for row in (0..cell_width::<V>()).step_by(V::LANES) {
                // SAFETY: the span holds this chunk in both forms.
                unsafe {
                    let mut words = V::zero();
                    for group in chunk * layout.groups()..(chunk + 1) * layout.groups() {
                        let (kept, positions) = keep_two(span.load_group::<V>(group, row));
                        Chunk::store_kept::<V, Bits>(
                            kept,
                            span.chunks.add(layout.values_of(group)),
                            row,
                        );
                        words = words.shift_right(4).or(positions);
                    }
                    let target =
                        span.chunks.add(chunk * layout.bytes() + row * layout.word_bytes());
                    words.store(target, V::LANES);
                }
            }
        }
    }
}

/// The two largest magnitudes in order of position, and those positions in the highest nibble.
#[inline(always)]
fn keep_two<V: Vector>([a, b, c, d]: [V; 4]) -> ([V; 2], V) {
    let sizes = [a.abs(), b.abs(), c.abs(), d.abs()];
    // `ab` is whether `b` beats `a`. A tie goes to the earlier one.
    let (ab, ac, ad) =
        (sizes[0].sub_bits(sizes[1]), sizes[0].sub_bits(sizes[2]), sizes[0].sub_bits(sizes[3]));
    let (bc, bd, cd) =
        (sizes[1].sub_bits(sizes[2]), sizes[1].sub_bits(sizes[3]), sizes[2].sub_bits(sizes[3]));
    let not = a.splat_bits(u64::MAX);
    let (drops_a, drops_b) = (two_of(ab, ac, ad), two_of(ab.xor(not), bc, bd));
    let (keeps_c, keeps_d) = (two_of(ac, bc, cd.xor(not)), two_of(ad, bd, cd));
    let unit = 1 << (V::Scalar::BITS - 4);
    let firsts = [a.splat_bits(0), a.splat_bits(unit), a.splat_bits(2 * unit)];
    let seconds = [a.splat_bits(4 * unit), a.splat_bits(8 * unit), a.splat_bits(12 * unit)];
    let first = drops_a.by_sign(drops_b.by_sign(firsts[2], firsts[1]), firsts[0]);
    let second = keeps_d.by_sign(seconds[2], keeps_c.by_sign(seconds[1], seconds[0]));
    let kept =
        [drops_a.by_sign(drops_b.by_sign(c, b), a), keeps_d.by_sign(d, keeps_c.by_sign(c, b))];
    (kept, first.or(second))
}

/// Fills the cells from the chunks.
pub struct Expand<V, Bits>(PhantomData<(V, Bits)>);

impl<V: Vector, Bits: Format<V>> Routine for Expand<V, Bits> {
    type Args = Span;

    #[inline(always)]
    unsafe fn run(span: &Span) {
        let layout = const { Chunk::of::<V, Bits>() };
        for chunk in 0..span.chunk_count {
            for row in (0..cell_width::<V>()).step_by(V::LANES) {
                // SAFETY: the span holds this chunk in both forms.
                unsafe {
                    let source =
                        span.chunks.add(chunk * layout.bytes() + row * layout.word_bytes());
                    let (mut words, zero) = (V::load(source, V::LANES), V::zero());
                    for group in chunk * layout.groups()..(chunk + 1) * layout.groups() {
                        let mut dense = [zero; 4];
                        for kept in 0..2 {
                            let values = span.chunks.add(layout.values_of(group));
                            let value = Chunk::load_kept::<V, Bits>(values, row, kept);
                            let odd = words.shift_left(V::Scalar::BITS - 1);
                            let late = words.shift_left(V::Scalar::BITS - 2);
                            let halves = [late.by_sign(zero, value), late.by_sign(value, zero)];
                            for half in 0..2 {
                                dense[2 * half] =
                                    dense[2 * half].or(odd.by_sign(zero, halves[half]));
                                dense[2 * half + 1] =
                                    dense[2 * half + 1].or(odd.by_sign(halves[half], zero));
                            }
                            words = words.shift_right(2);
                        }
                        for position in 0..4 {
                            dense[position]
                                .store(span.group::<V>(group, row).at(position, 0), V::LANES);
                        }
                    }
                }
            }
        }
    }
}

/// Writes a word for each row at `chunks`: 0, or 1 more than its first group with over two non-zeros.
pub struct FindCrowded<V>(PhantomData<V>);

impl<V: Vector> Routine for FindCrowded<V> {
    type Args = Span;

    #[inline(always)]
    unsafe fn run(span: &Span) {
        let groups = span.chunk_count * V::Scalar::BITS as usize / 4;
        for row in (0..cell_width::<V>()).step_by(V::LANES) {
            // SAFETY: the span holds these groups, and a line at `chunks`.
            unsafe {
                let (zero, mut found) = (V::zero(), V::zero());
                for group in (0..groups).rev() {
                    let mut present = span.load_group::<V>(group, row);
                    for position in 0..4 {
                        present[position] = zero.sub_bits(present[position].abs());
                    }
                    let [a, b, c, d] = present;
                    let crowded = a.and(b).and(c).or(d.and(two_of(a, b, c)));
                    found = crowded.by_sign(zero.splat_bits(group as u64 + 1), found);
                }
                found.store(span.chunks.add(row * size_of::<V::Scalar>()), V::LANES);
            }
        }
    }
}

/// Narrows contiguous rows of widened bits into `to`, which here is a grid of single values.
pub struct Emit<V, Bits>(PhantomData<(V, Bits)>);

impl<V: Vector, Bits: Format<V>> Routine for Emit<V, Bits> {
    type Args = Block;

    #[inline(always)]
    unsafe fn run(&Block { from, to, shape: [rows, columns] }: &Block) {
        for row in 0..rows {
            for column in (0..columns).step_by(V::LANES) {
                let count = V::LANES.min(columns - column);
                // SAFETY: both grids hold the shape.
                unsafe {
                    Bits::scatter(
                        V::load(from.at(row, column), count),
                        to.at(row, column),
                        to.column,
                        count,
                    )
                };
            }
        }
    }
}
