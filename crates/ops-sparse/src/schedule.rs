//! The parts of SpGEMM that every backend shares: which entries are dropped, and how rows are cut
//! into chunks.

use std::ops::Range;

use sparsefuse_core::Element;

/// A drop tolerance as an integer: an entry stays if its [`Element::magnitude_bits`] are at least
/// this. The test is exact, keeps NaN, and needs no floating-point compare in a kernel.
///
/// ```
/// # use sparsefuse_ops_sparse::schedule::*;
/// assert_eq!(least_kept_magnitude::<f32>(0.5), 0.5f32.to_bits().into());
/// ```
pub fn least_kept_magnitude<T: Element>(drop_tolerance: f64) -> u64 {
    let nearest = T::from_f64(drop_tolerance);
    nearest.magnitude_bits() + u64::from(nearest.to_f64() < drop_tolerance)
}

/// A value's place in the order of `keep_above` and `top_k`, as an integer no wider than `T`.
///
/// With `m` the magnitude bits, capped at one more than infinity's so that all NaNs tie, the key is
/// `m` by magnitude. By value it is the sign bit's weight plus `m`, or minus `m` for a negative
/// number. So NaN ranks highest whatever its sign, and both zeros tie.
///
/// ```
/// # use sparsefuse_ops_sparse::schedule::*;
/// assert!(rank_key(-3.0, false) < rank_key(2.0, false));
/// assert!(rank_key(-3.0, true) > rank_key(2.0, true));
/// ```
#[inline]
pub fn rank_key<T: Element>(value: T, by_magnitude: bool) -> u64 {
    let magnitude = value.magnitude_bits().min(nan_magnitude::<T>());
    let zero = 1 << (8 * size_of::<T>() - 1);
    match (by_magnitude, value < T::default()) {
        (true, _) => magnitude,
        (false, true) => zero - magnitude,
        (false, false) => zero + magnitude,
    }
}

/// The least magnitude bits of a NaN: one more than infinity's.
///
/// ```
/// # use sparsefuse_ops_sparse::schedule::*;
/// assert_eq!(nan_magnitude::<f32>(), 0x7F80_0001);
/// ```
#[inline]
pub fn nan_magnitude<T: Element>() -> u64 {
    T::from_f64(f64::INFINITY).magnitude_bits() + 1
}

/// `keep_above` as an integer: an entry stays if its [`rank_key`] by value is at least this. The
/// test is exact and keeps NaN. Without a threshold it is 0.
///
/// ```
/// # use sparsefuse_ops_sparse::schedule::*;
/// assert_eq!(least_kept_rank::<f32>(Some(2.0)), rank_key(2f32.next_up(), false));
/// ```
pub fn least_kept_rank<T: Element>(keep_above: Option<f64>) -> u64 {
    keep_above.map_or(0, |threshold| {
        let nearest = T::from_f64(threshold);
        rank_key(nearest, false) + u64::from(nearest.to_f64() <= threshold)
    })
}

/// Cuts rows into consecutive chunks that each cost at most `limit`. A row that alone costs more is a
/// chunk of its own.
///
/// `cost_before` holds `rows + 1` running totals, as CSR offsets do.
///
/// ```
/// # use sparsefuse_ops_sparse::schedule::*;
/// assert!(row_chunks(&[0, 1, 3, 9, 10], 4).eq([0..2, 2..3, 3..4]));
/// ```
pub fn row_chunks(cost_before: &[u64], limit: u64) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        let (&spent, ends) = cost_before.get(start..)?.split_first()?;
        next += ends.partition_point(|&total| total - spent <= limit).max(1);
        (!ends.is_empty()).then_some(start..next)
    })
}

#[cfg(test)]
mod tests {
    use sparsefuse_core::{bf16, f16};

    use super::*;

    fn agrees_with_the_float_test<T: Element>(values: impl Iterator<Item = T> + Clone) {
        for tolerance in [0.0, -0.0, 1e-300, 1e-7, 0.1, 0.5, 1.0001, 65505.0, 1e300, f64::INFINITY]
        {
            let least = least_kept_magnitude::<T>(tolerance);
            for value in values.clone() {
                let dropped = value.to_f64().abs() < tolerance;
                assert_eq!(value.magnitude_bits() < least, dropped, "{value} at {tolerance}");
                for threshold in [tolerance, -tolerance] {
                    let dropped = rank_key(value, false) < least_kept_rank::<T>(Some(threshold));
                    assert_eq!(dropped, value.to_f64() <= threshold, "{value} above {threshold}");
                }
            }
        }
    }

    #[test]
    fn the_integer_tests_by_value_are_exact() {
        agrees_with_the_float_test((0..=u16::MAX).map(f16::from_bits));
        agrees_with_the_float_test((0..=u16::MAX).map(bf16::from_bits));
        agrees_with_the_float_test([0.1f32, 0.1f32.next_down(), -0.5, f32::MAX].into_iter());
        agrees_with_the_float_test([0.1f64, 0.1f64.next_down(), -0.0, f64::NAN].into_iter());
    }

    #[test]
    fn chunks_cover_the_rows_and_a_giant_row_stands_alone() {
        let chunks: Vec<_> = row_chunks(&[0, 2, 4, 4, 5, 50, 51, 51], 4).collect();
        assert_eq!(chunks, [0..3, 3..4, 4..5, 5..7]);
        assert_eq!(row_chunks(&[0], 4).count(), 0);
    }
}
