use sparsefuse_core::ops::{Matrix, Operand, Placement, Ranking, Sparse24Ops};
use sparsefuse_core::{Device, Element, Error, Result, View};
use sparsefuse_ops_gemm::epilogue::check_shape;

use crate::Sparse24;

/// Pruning to 2:4, ready to run. Of `column_scales`, `scores` and `mask`, the last one given counts.
#[must_use = "pruning does nothing until it is run"]
pub struct Prune24<'a, T: Element, D: Sparse24Ops> {
    device: &'a D,
    weights: View<'a, T, D>,
    by: By<'a, T, D>,
}

enum By<'a, T: Element, D: Device> {
    Magnitude,
    ColumnScales(View<'a, f32, D>),
    Scores(View<'a, f32, D>),
    Mask(View<'a, T, D>),
}

impl<'a, T: Element, D: Sparse24Ops> Prune24<'a, T, D> {
    pub(crate) fn new(device: &'a D, weights: View<'a, T, D>) -> Self {
        Self { device, weights, by: By::Magnitude }
    }

    /// Ranks by `|weight · scale|`, with one of `[K]` scales per input.
    ///
    /// With the norm of each input over a calibration text, this is the Wanda method.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let w24 = dev.prune24(&w).column_scales(&dev.upload(&[1.0, 1.0, 1.0, 8.0], [4])?).run()?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [0.0, -3.0, 0.0, 0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn column_scales(self, scales: impl Into<View<'a, f32, D>>) -> Self {
        Self { by: By::ColumnScales(scales.into()), ..self }
    }

    /// Keeps the two highest of each group's `[N, K]` scores. NaN ranks highest.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let w24 = dev.prune24(&w).scores(&dev.upload(&[4.0, 1.0, 3.0, 2.0], [1, 4])?).run()?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [1.0, 0.0, 2.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scores(self, scores: impl Into<View<'a, f32, D>>) -> Self {
        Self { by: By::Scores(scores.into()), ..self }
    }

    /// Keeps the weights where the `[N, K]` mask is not zero, and no others.
    ///
    /// A group with over two such positions is an error, so running waits for the device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let w24 = dev.prune24(&w).mask(&dev.upload(&[1.0, 0.0, 0.0, 0.0], [1, 4])?).run()?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [1.0, 0.0, 0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mask(self, mask: impl Into<View<'a, T, D>>) -> Self {
        Self { by: By::Mask(mask.into()), ..self }
    }

    /// Queues the pruning into new storage.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// assert_eq!(dev.export24(&dev.prune24(&w).run()?)?.values(), [-3.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Sparse24<T, D>> {
        let weights = Matrix::new("weights", self.weights)?;
        let ranking = self.ranking(weights.shape)?;
        self.device.launch_prune24(weights, ranking).map(Sparse24)
    }

    /// Queues the pruning into `out`, replacing its values and its pattern.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let mut w24 = dev.prune24(&w).run()?;
    /// dev.prune24(&dev.upload(&[9.0, 1.0, 2.0, 8.0], [1, 4])?).run_into(&mut w24)?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [9.0, 0.0, 0.0, 8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into(&self, out: &mut Sparse24<T, D>) -> Result<()> {
        let weights = Matrix::new("weights", self.weights)?;
        check_shape("out", &out.shape(), &weights.shape)?;
        let ranking = self.ranking(weights.shape)?;
        self.device.launch_prune24_into(weights, ranking, &mut out.0)
    }

    fn ranking(&self, [n, k]: [usize; 2]) -> Result<Ranking<'a, T, D>> {
        Ok(match self.by {
            By::Magnitude => Ranking::Magnitude,
            By::ColumnScales(scales) => {
                let layout = scales.layout();
                check_shape("column_scales", layout.shape(), &[k])?;
                let at = Placement::new(layout.offset(), [1, 1, k], [0, 0, layout.strides()[0]]);
                Ranking::ColumnScales(Operand { memory: scales.memory(), at })
            }
            By::Scores(scores) => {
                check_shape("scores", scores.layout().shape(), &[n, k])?;
                Ranking::Scores(Matrix::new("scores", scores)?.elements)
            }
            By::Mask(mask) => {
                check_shape("mask", mask.layout().shape(), &[n, k])?;
                check_uncrowded(self.device, "mask", mask)?;
                Ranking::Mask(Matrix::new("mask", mask)?.elements)
            }
        })
    }
}

/// Fails if a group has over two non-zeros. Waits.
pub(crate) fn check_uncrowded<T: Element, D: Sparse24Ops>(
    device: &D,
    operand: &'static str,
    matrix: View<'_, T, D>,
) -> Result<()> {
    let Matrix { shape: [n, k], elements } = Matrix::new(operand, matrix)?;
    // What a stride of 0 repeats need not be searched again, and may be more than memory holds.
    let Placement { row, column, .. } = elements.at;
    let shape = [if row == 0 { n.min(1) } else { n }, if column == 0 { k.min(4) } else { k }];
    let Some([row, group]) = device.find_crowded_group(Matrix { shape, elements })? else {
        return Ok(());
    };
    let found = format_args!("more than two non-zeros in row {row}, group {group}");
    Err(Error::invalid(operand, found, "at most two in each group of four"))
}
