use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;

use super::Vector;

/// What products accumulate in: `f32` or `f64`.
pub trait Scalar:
    Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const BITS: u32 = 8 * size_of::<Self>() as u32;
    const SIGN: u64 = 1 << (Self::BITS - 1);

    fn nearest(value: f64) -> Self;
    /// Drops the bits that do not fit.
    fn with_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
    /// `self·factor + term`, rounded once.
    fn mul_add(self, factor: Self, term: Self) -> Self;
}

macro_rules! scalar {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            #[inline(always)]
            fn nearest(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn with_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                self.to_bits() as _
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                <$type>::mul_add(self, factor, term)
            }
        }
    )*};
}
scalar!(f32, f64);

/// Several vectors that advance together, so that a long formula fills the processor's pipelines.
#[derive(Clone, Copy)]
pub struct Lanes<V, const N: usize>(pub [V; N]);

macro_rules! each {
    ($visibility:vis $name:ident($($other:ident),*)) => {
        #[inline(always)]
        $visibility fn $name(mut self $(, $other: Self)*) -> Self {
            for index in 0..N {
                self.0[index] = self.0[index].$name($($other.0[index]),*);
            }
            self
        }
    };
}

impl<V: Vector, const N: usize> Lanes<V, N> {
    /// `value` in every lane.
    #[inline(always)]
    pub fn constant(self, value: f64) -> Self {
        // SAFETY: `self` proves that the processor supports these vectors.
        Self([unsafe { V::splat(V::Scalar::nearest(value)) }; N])
    }

    #[inline(always)]
    pub fn shift_left(mut self, count: u32) -> Self {
        for index in 0..N {
            self.0[index] = self.0[index].shift_left(count);
        }
        self
    }

    each!(pub abs());
    each!(pub in_order());
    each!(pub at_least(floor));
    each!(pub at_most(ceiling));
    each!(pub by_sign(set, clear));
    each!(pub mul_add(factor, term));
}

macro_rules! operators {
    ($($trait:ident $name:ident),*) => {$(
        impl<V: Vector, const N: usize> $trait for Lanes<V, N> {
            type Output = Self;

            each!($name(other));
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);
