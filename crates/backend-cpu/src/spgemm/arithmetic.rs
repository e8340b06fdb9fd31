//! Multiply-and-add, the one piece of the kernels that looks at values.

use std::any::TypeId;
use std::marker::PhantomData;

use bytemuck::Pod;
use sparsefuse_core::{Element, bf16, f16};
use sparsefuse_ops_sparse::schedule::rank_key;

/// How products are formed and summed. Every accumulator adds in the order of A's entries, so all of
/// them give the same bits.
pub(super) trait Arithmetic: 'static {
    /// What matrices store.
    type Value: Pod + Send + Sync;
    /// What accumulators hold.
    type Sum: Pod + Send + Sync;

    /// What every sum starts from.
    const EMPTY: Self::Sum;

    fn widen(value: Self::Value) -> Self::Sum;
    fn multiply(left: Self::Sum, right: Self::Value) -> Self::Sum;
    fn add(sum: Self::Sum, product: Self::Sum) -> Self::Sum;
    fn round(sum: Self::Sum) -> Self::Value;
    /// Whether the product of `left` and a value of zero bits leaves every sum as it is.
    fn ignores_padding(left: Self::Sum) -> bool;
    /// What the drop rule compares.
    fn magnitude(value: Self::Value) -> u64;
    /// What `keep_above` and `top_k` compare.
    fn rank(value: Self::Value, by_magnitude: bool) -> u64;
    /// Only if `sum`, once rounded, ranks no higher than `floor` does.
    fn at_most(sum: Self::Sum, floor: Self::Sum, by_magnitude: bool) -> bool;

    /// Fills `values` from the start of `sums`.
    #[inline]
    fn round_all(sums: &[Self::Sum], values: &mut [Self::Value]) {
        let sums = &sums[..values.len()];
        if TypeId::of::<Self::Sum>() == TypeId::of::<Self::Value>() {
            // Unlike a loop of stores, a large `memcpy` need not read the lines that it overwrites.
            values.copy_from_slice(bytemuck::cast_slice(sums));
        } else {
            values.iter_mut().zip(sums).for_each(|(value, &sum)| *value = Self::round(sum));
        }
    }
}

/// The ordinary sum of products.
pub(super) struct Real<T>(PhantomData<T>);

macro_rules! real {
    ($value:ty, $sum:ty, $widen:expr, $round:expr) => {
        impl Arithmetic for Real<$value> {
            type Value = $value;
            type Sum = $sum;

            const EMPTY: $sum = 0.0;

            #[inline(always)]
            fn widen(value: $value) -> $sum {
                $widen(value)
            }

            #[inline(always)]
            fn multiply(left: $sum, right: $value) -> $sum {
                left * Self::widen(right)
            }

            #[inline(always)]
            fn add(sum: $sum, product: $sum) -> $sum {
                sum + product
            }

            #[inline(always)]
            fn round(sum: $sum) -> $value {
                $round(sum)
            }

            // A sum that starts from +0 is never -0, which alone would change.
            #[inline(always)]
            fn ignores_padding(left: $sum) -> bool {
                left.is_finite()
            }

            #[inline(always)]
            fn magnitude(value: $value) -> u64 {
                value.magnitude_bits()
            }

            #[inline(always)]
            fn rank(value: $value, by_magnitude: bool) -> u64 {
                rank_key(value, by_magnitude)
            }

            #[inline(always)]
            fn at_most(sum: $sum, floor: $sum, by_magnitude: bool) -> bool {
                if by_magnitude { sum.abs() <= floor.abs() } else { sum <= floor }
            }
        }
    };
}
real!(f16, f32, widen_f16, f16::from_f32);
real!(bf16, f32, |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16), bf16::from_f32);
real!(f32, f32, std::convert::identity, std::convert::identity);
real!(f64, f64, std::convert::identity, std::convert::identity);

/// `f16::to_f32` detects CPU features on each call, which costs more than the product.
#[inline(always)]
fn widen_f16(value: f16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(value.to_bits());
    let magnitude = f32::from_bits((bits & 0x7FFF) << 13) * REBIAS;
    let non_finite = if bits & 0x7C00 == 0x7C00 { 0x7F80_0000 } else { 0 };
    f32::from_bits(magnitude.to_bits() | non_finite | (bits & 0x8000) << 16)
}

/// No values at all: the same kernels then compile to the symbolic phase.
pub(super) struct Pattern;

impl Arithmetic for Pattern {
    type Value = ();
    type Sum = ();

    const EMPTY: () = ();

    fn widen((): ()) {}
    fn multiply((): (), (): ()) {}
    fn add((): (), (): ()) {}
    fn round((): ()) {}
    fn ignores_padding((): ()) -> bool {
        true
    }
    fn magnitude((): ()) -> u64 {
        0
    }
    fn rank((): (), _: bool) -> u64 {
        0
    }
    fn at_most((): (), (): (), _: bool) -> bool {
        false
    }
}
