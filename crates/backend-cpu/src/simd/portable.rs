//! Vectors as plain arrays, for any processor.

use std::array::from_fn;

use half::f16;

use super::{Routine, Scalar, Vector, Vector16, read_first, write_first};

/// Runs `R` with no instructions beyond the target's own.
pub unsafe fn enter<R: Routine>(args: &R::Args) {
    // SAFETY: the caller's promises carry over.
    unsafe { R::run(args) }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable<S, const N: usize>([S; N]);

macro_rules! lanewise {
    ($($name:ident($this:ident $(, $other:ident)*) $(by $count:ident)? => $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(mut self $(, $other: Self)* $(, $count: u32)?) -> Self {
            for lane in 0..N {
                let $this = self.0[lane];
                $(let $other = $other.0[lane];)*
                self.0[lane] = $lane;
            }
            self
        }
    )*};
}

impl<S: Scalar, const N: usize> Vector for Portable<S, N> {
    type Scalar = S;
    const FUSES: bool = false;

    #[inline(always)]
    unsafe fn splat(value: S) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8, count: usize) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { read_first(from, count * size_of::<S>()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, count: usize) {
        // SAFETY: the caller vouches for the memory.
        unsafe { write_first(self, to, count * size_of::<S>()) }
    }

    #[inline(always)]
    unsafe fn pick(mut self, group: *const u8) -> Self {
        for lane in 0..N {
            let position = self.0[lane].bits() as usize % 4;
            // SAFETY: the caller vouches for four values.
            self.0[lane] = unsafe { group.cast::<S>().add(position).read_unaligned() };
        }
        self
    }

    lanewise! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        div(a, b) => a / b;
        mul_add(a, b, c) => a * b + c;
        at_least(a, floor) => if a < floor { floor } else { a };
        at_most(a, ceiling) => if a > ceiling { ceiling } else { a };
        and(a, b) => S::with_bits(a.bits() & b.bits());
        or(a, b) => S::with_bits(a.bits() | b.bits());
        xor(a, b) => S::with_bits(a.bits() ^ b.bits());
        sub_bits(a, b) => S::with_bits(a.bits().wrapping_sub(b.bits()));
        shift_left(a) by count => S::with_bits(a.bits() << count);
        shift_right(a) by count => S::with_bits(a.bits() >> count);
        by_sign(a, set, clear) => if a.bits() & S::SIGN == 0 { clear } else { set };
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(mut self, mut other: Self) -> [Self; 2] {
        for lane in 0..N {
            if lane & WIDTH != 0 {
                (self.0[lane], other.0[lane - WIDTH]) = (other.0[lane - WIDTH], self.0[lane]);
            }
        }
        [self, other]
    }
}

impl<const N: usize> Vector16 for Portable<f32, N> {
    // Out of line: without hardware support a conversion is long.
    #[inline(never)]
    unsafe fn load_f16(from: *const u8, count: usize) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { read_first::<[f16; N]>(from, 2 * count) }.map(f16::to_f32))
    }

    #[inline(never)]
    unsafe fn store_f16(self, to: *mut u8, count: usize) {
        // SAFETY: the caller vouches for the memory.
        unsafe { write_first(self.0.map(f16::from_f32), to, 2 * count) }
    }

    #[inline(always)]
    unsafe fn load_u16(from: *const u8, count: usize) -> Self {
        // SAFETY: the caller vouches for the memory.
        let values: [u16; N] = unsafe { read_first(from, 2 * count) };
        Self(from_fn(|lane| f32::from_bits(values[lane].into())))
    }

    #[inline(always)]
    unsafe fn store_u16(self, to: *mut u8, count: usize) {
        let values: [u16; N] = from_fn(|lane| self.0[lane].to_bits() as u16);
        // SAFETY: the caller vouches for the memory.
        unsafe { write_first(values, to, 2 * count) }
    }
}
