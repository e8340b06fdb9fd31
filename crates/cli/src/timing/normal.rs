use std::f64::consts::TAU;

use rayon::prelude::*;
use sparsefuse::{Device, Element, Error, Result, Shape, Tensor, f16};

/// A seeded matrix of normal values, none of them zero or subnormal.
///
/// Each element is drawn from a table of 2¹⁶ values, which is about as fast as writing memory. Each
/// row has its own seed, so a check can make one row again without keeping the rest.
#[derive(Clone, Debug)]
pub struct NormalMatrix<T> {
    shape: [usize; 2],
    seed: u64,
    table: Vec<T>,
}

impl<T: Element> NormalMatrix<T> {
    /// A matrix with mean 0 and this standard deviation.
    ///
    /// ```
    /// # use sparsefuse_cli::timing::*;
    /// let [first, again] = [7, 7].map(|seed| NormalMatrix::<f32>::new([2, 3], 1.0, seed));
    /// assert_eq!(first.row(1), again.row(1));
    /// ```
    pub fn new(shape: [usize; 2], deviation: f64, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let box_muller = |_| {
            let value = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
            T::from_f64((deviation * value).abs().max(f16::MIN_POSITIVE.into()).copysign(value))
        };
        let table = (0..=u16::MAX).map(box_muller).collect();
        Self { shape, seed: random.u64(..), table }
    }

    /// The elements of one row.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// let matrix = NormalMatrix::<f32>::new([2, 3], 1.0, 7);
    /// assert_eq!(matrix.row(1), matrix.to_vec()?[3..]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn row(&self, row: usize) -> Vec<T> {
        let mut values = vec![T::default(); self.shape[1]];
        self.fill_row(row, &mut values);
        values
    }

    /// All the elements, row-major.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// let matrix = NormalMatrix::<f32>::new([2, 3], 1.0, 7);
    /// assert_eq!(matrix.to_vec()?.len(), 6);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let len = Shape::new(&self.shape)?.count();
        let mut values =
            bytemuck::try_zeroed_vec(len).map_err(|()| Error::out_of_memory::<T>(len))?;
        let rows = values.par_chunks_mut(self.shape[1].max(1)).enumerate();
        rows.for_each(|(row, values)| self.fill_row(row, values));
        Ok(values)
    }

    /// The matrix on `device`.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let matrix = NormalMatrix::<f32>::new([2, 3], 1.0, 7);
    /// assert_eq!(matrix.upload(&dev)?.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload<D: Device>(&self, device: &D) -> Result<Tensor<T, D>> {
        device.upload(&self.to_vec()?, self.shape)
    }

    /// Several separate copies of the matrix on `device`.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let matrix = NormalMatrix::<f32>::new([2, 3], 1.0, 7);
    /// assert_eq!(matrix.upload_copies(&dev, 4)?.len(), 4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload_copies<D: Device>(&self, device: &D, copies: usize) -> Result<Vec<Tensor<T, D>>> {
        let values = self.to_vec()?;
        (0..copies).map(|_| device.upload(&values, self.shape)).collect()
    }

    fn fill_row(&self, row: usize, values: &mut [T]) {
        let mut random = fastrand::Rng::with_seed(self.seed.wrapping_add(row as u64)).fork();
        for four in values.chunks_mut(4) {
            let draws: [u16; 4] = bytemuck::cast(random.u64(..));
            four.iter_mut().zip(draws).for_each(|(value, draw)| *value = self.table[draw as usize]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_normal_and_rows_can_be_made_again() {
        let matrix = NormalMatrix::<f64>::new([300, 301], 0.5, 7);
        let values = matrix.to_vec().unwrap();
        let moment = |power| values.iter().map(|value| value.powi(power)).sum::<f64>() / 90_300.0;
        assert!(moment(1).abs() < 0.01 && (moment(2) - 0.25).abs() < 0.01);
        assert!((moment(4) / moment(2).powi(2) - 3.0).abs() < 0.1);
        assert!(values.iter().all(|value| value.is_normal()));
        assert_eq!(matrix.row(299), values[299 * 301..]);
        assert_ne!(matrix.row(0), matrix.row(1));
    }
}
