//! Where vectors help with one packed column of x: along a row, and across a run of rows.
//!
//! A row of at least [`STEP`] entries is summed in that many chains, which take its entries in turns
//! and are then added by halves. The safety rules are those of [`Vector`] and [`Rows`].

use std::mem::MaybeUninit;
use std::ops::Range;

use super::kernels::Rows;
use super::order::{RUN_LANES, Run};
use crate::simd::{self, Format, LINE, MAX_LANES, Scalar, Vector, transpose};

/// The entries in one step along a row. Wider vectors would only wait longer for x.
pub const STEP: usize = 8;
/// A row is tested for adjoining columns this many entries at a time.
const STRETCH: usize = 4 * STEP;
/// How far ahead of a run its values are prefetched.
const AHEAD_BYTES: usize = 128 * LINE;

/// The bytes of ones, then of zeros, for a whole step of the widest sums.
static MASKS: [[u8; 8 * STEP]; 2] = [[u8::MAX; _], [0; _]];

/// The chains of one row, in as many of the vectors as they fill.
#[derive(Clone, Copy)]
struct Chains<V>([V; STEP]);

impl<V: Vector> Chains<V> {
    const VECTORS: usize = {
        assert!(V::LANES <= STEP);
        STEP / V::LANES
    };

    /// Adds `count` entries, a constant of at most a step.
    #[inline(always)]
    unsafe fn add<F: Format<V>>(&mut self, rows: &Rows, first: usize, count: usize) {
        for vector in 0..count.div_ceil(V::LANES) {
            let (first, count) =
                (first + vector * V::LANES, V::LANES.min(count - vector * V::LANES));
            // SAFETY: the caller vouches for the entries.
            let (values, x) = unsafe {
                (
                    F::load(rows.values.add(first * F::SIZE), count),
                    gather::<V, F>(rows, first, count),
                )
            };
            self.0[vector] = values.mul_add(x, self.0[vector]);
        }
    }

    /// Adds any `count` below a step with no branch. The matrix has a whole step from `first` on.
    #[inline(always)]
    unsafe fn add_masked<F: Format<V>>(&mut self, rows: &Rows, first: usize, count: usize) {
        for vector in 0..Self::VECTORS {
            let (first, size) = (first + vector * V::LANES, size_of::<V::Scalar>());
            // SAFETY: the caller vouches for the entries, and both halves of `MASKS` hold a step.
            unsafe {
                let masks = MASKS.as_ptr().add(1).cast::<u8>().sub(count * size);
                let mask = V::load(masks.add(vector * size_of::<V>()), V::LANES);
                let values = F::load(rows.values.add(first * F::SIZE), V::LANES).and(mask);
                self.0[vector] =
                    values.mul_add(gather::<V, F>(rows, first, V::LANES).and(mask), self.0[vector]);
            }
        }
    }

    #[inline(always)]
    fn total(self) -> V::Scalar {
        #[inline(always)]
        fn fold<V: Vector, const WIDTH: usize>(sums: V) -> V {
            if WIDTH < V::LANES { sums.add(sums.trade::<WIDTH>(sums)[1]) } else { sums }
        }
        let total = fold::<V, 1>(fold::<V, 2>(fold::<V, 4>(add_by_halves(self.0, Self::VECTORS))));
        let total = without_negative_zero(total);
        // SAFETY: a vector starts with its first lane.
        unsafe { std::mem::transmute_copy(&total) }
    }
}

/// Products that underflow can leave -0 in a chain, which lasts only where no padding is added to it.
#[inline(always)]
fn without_negative_zero<V: Vector>(sums: V) -> V {
    sums.add(sums.splat_bits(0))
}

/// The sum of the first `count`, a power of two.
#[inline(always)]
fn add_by_halves<V: Vector>(mut sums: [V; STEP], count: usize) -> V {
    for half in [4, 2, 1] {
        for index in 0..if half < count { half } else { 0 } {
            sums[index] = sums[index].add(sums[index + half]);
        }
    }
    sums[0]
}

/// The values of x that `count` entries from `first` on meet, then zeros. Plain loads are about as
/// fast as a gather instruction where that is fast, and several times as fast elsewhere.
#[inline(always)]
unsafe fn gather<V: Vector, F: Format<V>>(rows: &Rows, first: usize, count: usize) -> V {
    // SAFETY: the caller vouches for the entries, and x has a value for each column.
    unsafe {
        let (mut narrow, mut wide) = ([0u16; STEP], [V::Scalar::with_bits(0); STEP]);
        for lane in 0..count {
            let x = rows.x.start.add(rows.column(first, lane, count) * F::SIZE);
            match F::SIZE {
                2 => narrow[lane] = x.cast::<u16>().read(),
                _ => wide[lane] = x.cast::<V::Scalar>().read(),
            }
        }
        F::load(if F::SIZE == 2 { narrow.as_ptr().cast() } else { wide.as_ptr().cast() }, V::LANES)
    }
}

/// The sum of the first `LENGTH` entries, which are a row.
#[inline(always)]
pub unsafe fn short_dot<V: Vector, F: Format<V>, const LENGTH: usize>(rows: &Rows) -> V::Scalar {
    // SAFETY: the caller's promises carry over.
    unsafe {
        let mut chains = Chains([V::zero(); STEP]);
        for step in 0..LENGTH.div_ceil(STEP) {
            chains.add::<F>(rows, step * STEP, STEP.min(LENGTH - step * STEP));
        }
        chains.total()
    }
}

/// The sum of any row of at least a step.
#[inline(always)]
pub unsafe fn dot<V: Vector, F: Format<V>>(rows: &Rows, entries: Range<usize>) -> V::Scalar {
    // SAFETY: every load is of the matrix's entries, or of x at their columns.
    unsafe {
        let (mut chains, mut rest) = (Chains([V::zero(); STEP]), entries.end - entries.start);
        let mut rows = rows.starting_at(entries.start, F::SIZE);
        while rest >= STRETCH {
            let first = rows.columns.read() as usize;
            if rows.columns.add(STRETCH - 1).read() as usize - first == STRETCH - 1 {
                for vector in 0..STRETCH / V::LANES {
                    let [values, x] = [rows.values, rows.x.start.add(first * F::SIZE)];
                    let (skipped, sums) =
                        (vector * V::LANES * F::SIZE, &mut chains.0[vector % Chains::<V>::VECTORS]);
                    *sums = F::load(values.add(skipped), V::LANES)
                        .mul_add(F::load(x.add(skipped), V::LANES), *sums);
                }
            } else {
                for step in 0..STRETCH / STEP {
                    chains.add::<F>(&rows, step * STEP, STEP);
                }
            }
            (rows, rest) = (rows.starting_at(STRETCH, F::SIZE), rest - STRETCH);
        }
        while rest >= STEP {
            chains.add::<F>(&rows, 0, STEP);
            (rows, rest) = (rows.starting_at(STEP, F::SIZE), rest - STEP);
        }
        if rest > 0 {
            let (mut columns, mut values) = (MaybeUninit::uninit(), MaybeUninit::uninit());
            if rows.columns.wrapping_add(STEP) > rows.end {
                (rows.columns, rows.values) =
                    pad(rows.columns, rows.values, [rest, F::SIZE], &mut columns, &mut values);
            }
            chains.add_masked::<F>(&rows, 0, rest);
        }
        chains.total()
    }
}

/// Copies the last `count` entries of a matrix, of `size` bytes, to the start of a step of zeros.
#[cold]
unsafe fn pad(
    columns: *const u32,
    values: *const u8,
    [count, size]: [usize; 2],
    own_columns: &mut MaybeUninit<[u32; STEP]>,
    own_values: &mut MaybeUninit<[u64; STEP]>,
) -> (*const u32, *const u8) {
    let own = (
        own_columns.write([0; _]).as_mut_ptr(),
        own_values.write([0; _]).as_mut_ptr().cast::<u8>(),
    );
    // SAFETY: the caller vouches for the entries, which are fewer than a step.
    unsafe {
        own.0.copy_from_nonoverlapping(columns, count);
        own.1.copy_from_nonoverlapping(values, count * size);
    }
    (own.0, own.1)
}

/// Stores the sums of a run, whose rows take the lanes of a vector. Each diagonal meets adjoining
/// values of x, and its own values come from a transpose. Every lane adds in the order of its row.
#[inline(always)]
pub unsafe fn sum_run<V: Vector, F: Format<V>>(rows: &Rows, run: &Run) {
    // SAFETY: the caller's promises carry over.
    unsafe {
        match run.entries.len() < STEP {
            true => sum_diagonals::<V, F, 1>(rows, run),
            false => sum_diagonals::<V, F, STEP>(rows, run),
        }
    }
}

#[inline(always)]
unsafe fn sum_diagonals<V: Vector, F: Format<V>, const CHAINS: usize>(rows: &Rows, run: &Run) {
    const { assert!(V::LANES <= RUN_LANES) };
    // SAFETY: the plan promises a vector of rows, each with the columns of the one above plus one,
    // and enough entries after them for loads that pass the end of a row.
    unsafe {
        let (rows, length) = (&rows.starting_at(run.entries.start, F::SIZE), run.entries.len());
        let run = &run.rows;
        let (pitch, mut row) = (length * F::SIZE, 0);
        while row < run.len() {
            // The last group overlaps the one before it.
            row = row.min(run.len() - V::LANES);
            let (values, x) = (rows.values.add(row * pitch), rows.x.start.add(row * F::SIZE));
            let (mut chains, mut done) = ([V::zero(); STEP], 0);
            'row: loop {
                for vector in 0..STEP / V::LANES {
                    let mut diagonals = [V::zero(); MAX_LANES];
                    for lane in 0..V::LANES {
                        diagonals[lane] =
                            F::load(values.add(lane * pitch + done * F::SIZE), V::LANES);
                    }
                    for line in 0..(V::LANES * V::LANES * F::SIZE).div_ceil(LINE) {
                        let ahead = done * V::LANES * F::SIZE + line * LINE + AHEAD_BYTES;
                        simd::prefetch(values.wrapping_add(ahead));
                    }
                    transpose(&mut diagonals);
                    for lane in 0..V::LANES {
                        let x = F::load(
                            x.add(rows.columns.add(done).read() as usize * F::SIZE),
                            V::LANES,
                        );
                        let chain = &mut chains[(vector * V::LANES + lane) % CHAINS];
                        *chain = diagonals[lane].mul_add(x, *chain);
                        done += 1;
                        if done == length {
                            break 'row;
                        }
                    }
                }
            }
            let sums = if CHAINS == 1 {
                chains[0]
            } else {
                without_negative_zero(add_by_halves(chains, CHAINS))
            };
            sums.store(rows.sums.start.add((run.start + row) * size_of::<V::Scalar>()), V::LANES);
            row += V::LANES;
        }
    }
}
