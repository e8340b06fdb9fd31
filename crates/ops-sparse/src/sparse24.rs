use std::fmt;

use sparsefuse_core::ops::{Exchange, Matrix, MatrixMut, Packed, Ranking, Sparse24Ops};
use sparsefuse_core::{Element, Result, Shape, Tensor, View, ViewMut, Weights};
use sparsefuse_ops_gemm::epilogue::check_shape;

use crate::prune24::check_uncrowded;
use crate::{Prune24, Sparse24Matrix};

/// `[N, K]` weights on a device that keep two of every four values along K.
pub struct Sparse24<T: Element, D: Sparse24Ops>(pub(crate) D::Packed24<T>);

impl<T: Element, D: Sparse24Ops> Sparse24<T, D> {
    /// `[N, K]`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// assert_eq!(dev.prune24(&w).run()?.shape(), [1, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    /// The `[K, N]` transpose, as the right operand of `matmul`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let (x, w24) = (dev.upload(&[1.0; 4], [1, 4])?, dev.prune24(&w).run()?);
    /// assert_eq!(dev.matmul(&x, w24.t()).run()?.to_vec()?, [-1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(&self) -> Weights<'_, T, D> {
        Weights::Sparse24(&self.0)
    }
}

impl<T: Element, D: Sparse24Ops> fmt::Debug for Sparse24<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sparse24<{}>{:?}", T::DTYPE, self.shape())
    }
}

/// The 2:4 calls, on every device.
pub trait Sparse24Ext: Sparse24Ops {
    /// Starts pruning `[N, K]` weights to the two largest magnitudes of each group of four.
    ///
    /// NaN outranks infinity, and the lower index wins a tie. Kept values keep their bits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let w24 = dev.prune24(&w).run()?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [0.0, -3.0, 2.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn prune24<'a, T: Element>(
        &'a self,
        weights: impl Into<View<'a, T, Self>>,
    ) -> Prune24<'a, T, Self> {
        Prune24::new(self, weights.into())
    }

    /// Packs weights that are already 2:4. A group with over two non-zeros is an error. Waits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// assert!(dev.compress24(&dev.upload(&[0.0f32, -3.0, 2.0, 0.0], [1, 4])?).is_ok());
    /// assert!(dev.compress24(&dev.upload(&[1.0f32, -3.0, 2.0, 0.0], [1, 4])?).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    fn compress24<'a, T: Element>(
        &self,
        weights: impl Into<View<'a, T, Self>>,
    ) -> Result<Sparse24<T, Self>> {
        let weights = weights.into();
        check_uncrowded(self, "weights", weights)?;
        // Zeros tie, so pruning fills a short group from its lowest free index.
        self.prune24(weights).run()
    }

    /// Queues a copy of `[N, K]` `weights` into the positions that `out` keeps, as after a step of
    /// fine-tuning. The pattern stays, and the weights at other positions are ignored.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let mut w24 = dev.prune24(&w).run()?;
    /// dev.refill24(&dev.upload(&[9.0, 1.0, 2.0, 9.0], [1, 4])?, &mut w24)?;
    /// assert_eq!(dev.decompress24(&w24)?.to_vec()?, [0.0, 1.0, 2.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn refill24<'a, T: Element>(
        &self,
        weights: impl Into<View<'a, T, Self>>,
        out: &mut Sparse24<T, Self>,
    ) -> Result<()> {
        let weights = Matrix::new("weights", weights.into())?;
        check_shape("out", &out.shape(), &weights.shape)?;
        self.launch_prune24_into(weights, Ranking::Unchanged, &mut out.0)
    }

    /// Queues the dense form of `weights`, with +0 at pruned positions, into a new tensor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(dev.decompress24(&dev.import24(&weights)?)?.to_vec()?, [0.0, -3.0, 2.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn decompress24<T: Element>(&self, weights: &Sparse24<T, Self>) -> Result<Tensor<T, Self>> {
        let shape = Shape::new(&weights.shape())?;
        let mut out = Tensor::allocate(self, shape)?;
        self.decompress24_into(weights, &mut out)?;
        Ok(out)
    }

    /// Queues the dense form of `weights` into `out`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let mut w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// dev.decompress24_into(&dev.prune24(&w).run()?, &mut w)?;
    /// assert_eq!(w.to_vec()?, [0.0, -3.0, 2.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn decompress24_into<'o, T: Element>(
        &self,
        weights: &Sparse24<T, Self>,
        out: impl Into<ViewMut<'o, T, Self>>,
    ) -> Result<()> {
        let out = MatrixMut::new("out", out.into())?;
        check_shape("out", &out.shape, &weights.shape())?;
        self.launch_decompress24(&weights.0, out)
    }

    /// Copies weights in the exchange format to the device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let weights = Sparse24Matrix::new([1, 4], vec![-3.0f32, 2.0], vec![0b0110])?;
    /// assert_eq!(dev.export24(&dev.import24(&weights)?)?, weights);
    /// # Ok::<(), Error>(())
    /// ```
    fn import24<T: Element>(&self, weights: &Sparse24Matrix<T>) -> Result<Sparse24<T, Self>> {
        let Sparse24Matrix { shape, values, metadata } = weights;
        self.pack_exchange(Exchange { shape: *shape, values, metadata }).map(Sparse24)
    }

    /// Waits for the device and copies `weights` to the host in the exchange format.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let w = dev.upload(&[1.0f32, -3.0, 2.0, 0.5], [1, 4])?;
    /// let exported = dev.export24(&dev.prune24(&w).run()?)?;
    /// assert_eq!(exported.into_parts(), (vec![-3.0, 2.0], vec![0b0110]));
    /// # Ok::<(), Error>(())
    /// ```
    fn export24<T: Element>(&self, weights: &Sparse24<T, Self>) -> Result<Sparse24Matrix<T>> {
        let (values, metadata) = self.unpack_exchange(&weights.0)?;
        Ok(Sparse24Matrix { shape: weights.shape(), values, metadata })
    }
}

impl<D: Sparse24Ops> Sparse24Ext for D {}
