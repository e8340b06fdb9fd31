//! How much of a layer pruning keeps.

use bytemuck::cast_slice;
use sparsefuse::half::slice::HalfFloatSliceExt;
use sparsefuse::{DType, Element, bf16, f16};

/// Sums of squared weights, after and before pruning.
#[derive(Clone, Copy, Default)]
pub struct Energy {
    pub kept: f64,
    pub total: f64,
}

impl Energy {
    pub fn percent(self) -> f64 {
        if self.total == 0.0 { 100.0 } else { 100.0 * self.kept / self.total }
    }
}

pub fn sum_of_squares<T: Element>(values: &[T]) -> f64 {
    // 16-bit values widen many times faster by the slice than one by one.
    let sum_block = |block: &[T]| match T::DTYPE {
        DType::F16 => sum_in_lanes(&cast_slice::<T, f16>(block).to_f32_vec()),
        DType::BF16 => sum_in_lanes(&cast_slice::<T, bf16>(block).to_f32_vec()),
        DType::F32 | DType::F64 => sum_in_lanes(block),
    };
    values.chunks(4096).map(sum_block).sum()
}

/// Separate sums let the loop run on vectors.
fn sum_in_lanes<T: Element>(values: &[T]) -> f64 {
    let square = |value: &T| value.to_f64() * value.to_f64();
    let (rows, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += square(value));
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}

#[cfg(test)]
mod tests {
    use sparsefuse::with_element;

    use super::*;

    #[test]
    fn every_value_counts_once_in_every_type() {
        for dtype in DType::ALL {
            let sum =
                with_element!(dtype, T => sum_of_squares(&[<T as Element>::from_f64(-3.0); 5001]));
            assert_eq!(sum, 45_009.0, "{dtype}");
        }
    }
}
