//! The sums of one row, for one column of x or for a strip of columns held in registers.
//!
//! A short row is one chain of additions, since the processor overlaps it with its neighbours. A
//! long one is several. The order of summation depends on nothing but a row's length.

use std::marker::PhantomData;
use std::ops::Range;

use super::column;
use super::kernels::{Rows, hidden};
use super::order::Run;
use crate::simd::{Format, Lanes, MAX_LANES, Scalar, Vector};

/// What a kernel keeps for one row. The safety rules are those of [`Vector`] and [`Rows`].
pub trait Sums: Copy {
    /// The bytes of an element.
    const SIZE: usize;
    /// How many chains fill the pipelines.
    const CHAINS: usize;
    /// From this length on, a row is summed in several chains.
    const LONG_ROW: usize;
    /// Whether an entry costs so little that short rows are worth code for each length.
    const UNROLLS: bool;

    unsafe fn zero() -> Self;
    /// Adds the element at `value` times the `width` elements at `x`.
    unsafe fn add_product(self, value: *const u8, x: *const u8, width: usize) -> Self;
    fn add(self, other: Self) -> Self;
    unsafe fn store(self, to: *mut u8, width: usize);

    /// The bytes between rows of x.
    #[inline(always)]
    fn pitch(rows: &Rows) -> usize {
        rows.x.row
    }

    /// Where a row's sums go.
    #[inline(always)]
    fn place(rows: &Rows, row: usize) -> *mut u8 {
        rows.sums.at(row, 0)
    }

    /// Stores the sums of one of a block's runs, if there is a faster way than row by row.
    #[inline(always)]
    unsafe fn store_run(_: &Rows, _: &Run) -> bool {
        false
    }

    #[inline(always)]
    unsafe fn add_entry(self, rows: &Rows, entry: usize) -> Self {
        // SAFETY: `Rows` promises every entry, and the row of x that it names.
        unsafe {
            let x = rows.x.start.add(rows.columns.add(entry).read() as usize * Self::pitch(rows));
            self.add_product(rows.values.add(entry * Self::SIZE), x, rows.width)
        }
    }

    #[inline(always)]
    unsafe fn add_entries(
        mut self,
        rows: &Rows,
        Range { start: mut entry, end }: Range<usize>,
    ) -> Self {
        while entry < end {
            // SAFETY: the caller's promises carry over.
            self = unsafe { self.add_entry(rows, entry) };
            // Hidden, or the compiler would unroll the loop into three that each mispredict.
            entry = hidden(entry + 1);
        }
        self
    }

    #[inline(always)]
    unsafe fn of_row(rows: &Rows, entries: Range<usize>) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            match Self::CHAINS > 1 && entries.end - entries.start >= Self::LONG_ROW {
                true => Self::of_long_row(rows, entries),
                false => Self::zero().add_entries(rows, entries),
            }
        }
    }

    /// As [`of_row`](Self::of_row), for the first `LENGTH` entries.
    #[inline(always)]
    unsafe fn of_short_row<const LENGTH: usize>(rows: &Rows) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe { Self::in_one_chain::<LENGTH>(rows) }
    }

    #[inline(always)]
    unsafe fn in_one_chain<const LENGTH: usize>(rows: &Rows) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let mut sum = Self::zero();
            for entry in 0..LENGTH {
                let x = rows.x.start.add(rows.column(0, entry, LENGTH) * Self::pitch(rows));
                sum = sum.add_product(rows.values.add(entry * Self::SIZE), x, rows.width);
            }
            sum
        }
    }

    #[inline(always)]
    unsafe fn of_long_row(rows: &Rows, entries: Range<usize>) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe { Self::in_chains(rows, entries) }
    }

    #[inline(always)]
    unsafe fn in_chains(rows: &Rows, Range { start: mut entry, end }: Range<usize>) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let mut chains = [Self::zero(); 4];
            while entry + Self::CHAINS <= end {
                for chain in 0..Self::CHAINS {
                    chains[chain] = chains[chain].add_entry(rows, entry + chain);
                }
                entry += Self::CHAINS;
            }
            for chain in 1..Self::CHAINS {
                chains[0] = chains[0].add(chains[chain]);
            }
            chains[0].add_entries(rows, entry..end)
        }
    }
}

/// The element at `from` in every lane.
#[inline(always)]
unsafe fn broadcast<V: Vector, F: Format<V>>(from: *const u8) -> V {
    // SAFETY: the caller vouches for the processor and the element.
    unsafe {
        if F::SIZE > 2 {
            return V::splat(from.cast::<V::Scalar>().read());
        }
        F::load([from.cast::<u16>().read(); MAX_LANES].as_ptr().cast(), V::LANES)
    }
}

/// One column of x. If it is `PACKED`, its values adjoin.
pub struct Single<V: Vector, F, const PACKED: bool>(V::Scalar, PhantomData<F>);

impl<V: Vector, F: Format<V>, const PACKED: bool> Single<V, F, PACKED> {
    #[inline(always)]
    unsafe fn widen(from: *const u8) -> V::Scalar {
        // SAFETY: the caller's promises carry over, and a vector starts with its first lane.
        unsafe { std::mem::transmute_copy(&broadcast::<V, F>(from)) }
    }
}

impl<V: Vector, F, const PACKED: bool> Clone for Single<V, F, PACKED> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V: Vector, F, const PACKED: bool> Copy for Single<V, F, PACKED> {}

impl<V: Vector, F: Format<V>, const PACKED: bool> Sums for Single<V, F, PACKED> {
    const SIZE: usize = F::SIZE;
    const CHAINS: usize = 4;
    const LONG_ROW: usize = if PACKED { column::STEP } else { 24 };
    const UNROLLS: bool = PACKED;

    #[inline(always)]
    fn pitch(rows: &Rows) -> usize {
        if PACKED { F::SIZE } else { rows.x.row }
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self(V::Scalar::with_bits(0), PhantomData)
    }

    #[inline(always)]
    unsafe fn add_product(self, value: *const u8, x: *const u8, _: usize) -> Self {
        // SAFETY: the caller's promises carry over.
        let (value, x) = unsafe { (Self::widen(value), Self::widen(x)) };
        Self(if V::FUSES { value.mul_add(x, self.0) } else { value * x + self.0 }, PhantomData)
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, PhantomData)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, _: usize) {
        // SAFETY: the caller's promises carry over.
        unsafe { to.cast::<V::Scalar>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn of_long_row(rows: &Rows, entries: Range<usize>) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            match PACKED {
                true => Self(column::dot::<V, F>(rows, entries), PhantomData),
                false => Self::in_chains(rows, entries),
            }
        }
    }

    #[inline(always)]
    unsafe fn of_short_row<const LENGTH: usize>(rows: &Rows) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            match LENGTH < Self::LONG_ROW {
                true => Self::in_one_chain::<LENGTH>(rows),
                false => Self(column::short_dot::<V, F, LENGTH>(rows), PhantomData),
            }
        }
    }

    #[inline(always)]
    fn place(rows: &Rows, row: usize) -> *mut u8 {
        rows.sums.start.wrapping_add(row * size_of::<V::Scalar>())
    }

    #[inline(always)]
    unsafe fn store_run(rows: &Rows, run: &Run) -> bool {
        if PACKED {
            // SAFETY: the caller's promises carry over.
            unsafe { column::sum_run::<V, F>(rows, run) };
        }
        PACKED
    }
}

/// `N` vectors of columns. Unless the strip is `FULL`, it may end within the last, and
/// a single vector always does.
pub struct Strip<V, F, const N: usize, const FULL: bool>(Lanes<V, N>, PhantomData<F>);

impl<V: Vector, F, const N: usize, const FULL: bool> Strip<V, F, N, FULL> {
    #[inline(always)]
    fn count(vector: usize, width: usize) -> usize {
        match N {
            _ if FULL || vector + 1 < N => V::LANES,
            // Known not to be full, which spares each load a test.
            1 => width.min(V::LANES - 1),
            _ => width - vector * V::LANES,
        }
    }
}

impl<V: Vector, F, const N: usize, const FULL: bool> Clone for Strip<V, F, N, FULL> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V: Vector, F, const N: usize, const FULL: bool> Copy for Strip<V, F, N, FULL> {}

impl<V: Vector, F: Format<V>, const N: usize, const FULL: bool> Sums for Strip<V, F, N, FULL> {
    const SIZE: usize = F::SIZE;
    const CHAINS: usize = 4usize.div_ceil(N);
    const LONG_ROW: usize = 24;
    const UNROLLS: bool = FULL && F::SIZE > 2;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller vouches for the processor.
        Self(Lanes([unsafe { V::zero() }; N]), PhantomData)
    }

    #[inline(always)]
    unsafe fn add_product(mut self, value: *const u8, x: *const u8, width: usize) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let value = broadcast::<V, F>(value);
            for vector in 0..N {
                let x = F::load(x.add(vector * V::LANES * F::SIZE), Self::count(vector, width));
                self.0.0[vector] = x.mul_add(value, self.0.0[vector]);
            }
        }
        self
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, PhantomData)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, width: usize) {
        for vector in 0..N {
            // SAFETY: the caller's promises carry over.
            unsafe {
                self.0.0[vector].store(to.add(vector * size_of::<V>()), Self::count(vector, width))
            };
        }
    }
}
