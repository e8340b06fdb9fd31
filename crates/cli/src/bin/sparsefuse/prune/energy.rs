//! How much of a layer pruning keeps.

use std::ops::AddAssign;
use std::sync::LazyLock;

use sparsefuse::{Cpu, DType, Device, Element, Layout, MatmulExt, Result};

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

impl AddAssign for Energy {
    fn add_assign(&mut self, other: Self) {
        self.kept += other.kept;
        self.total += other.total;
    }
}

/// Short enough for a sum in f32 to keep four digits.
const RUN: usize = 1 << 16;

pub fn sum_of_squares<T: Element>(values: &[T]) -> Result<f64> {
    let sum_run = |run: &[T]| {
        let sum = dot_with_itself(run)?;
        // Outside this range, squares may have overflowed f32 or vanished in it.
        let is_sound = (1e-25..1e38).contains(&sum);
        Ok(if is_sound { sum } else { run.iter().map(|value| value.to_f64().powi(2)).sum() })
    };
    values.chunks(RUN).map(sum_run).sum()
}

/// As a product it runs on the CPU's widest vectors, many times faster than a loop here.
fn dot_with_itself<T: Element>(values: &[T]) -> Result<f64> {
    static CPU: LazyLock<Cpu> = LazyLock::new(Cpu::new);
    let row = CPU.view(values, Layout::packed([1, values.len()])?)?;
    let product = CPU.matmul(row, row.t());
    Ok(match T::DTYPE {
        DType::F16 | DType::BF16 => product.f32_output().run()?.memory()[0].into(),
        DType::F32 | DType::F64 => product.run()?.memory()[0].to_f64(),
    })
}

#[cfg(test)]
mod tests {
    use sparsefuse::with_element;

    use super::*;

    #[test]
    fn every_value_counts_once_in_every_type() {
        for dtype in DType::ALL {
            let sum = with_element!(dtype, T => sum_of_squares(&[<T as Element>::from_f64(-3.0); 70_001]));
            assert_eq!(sum, Ok(630_009.0), "{dtype}");
        }
    }

    #[test]
    fn squares_outside_the_range_of_f32_count() {
        for exponent in [-100, 100] {
            assert_eq!(sum_of_squares(&[2f32.powi(exponent); 4]), Ok(4f64.powi(exponent + 1)));
        }
    }
}
