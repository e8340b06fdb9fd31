use std::fmt;

use sparsefuse_core::ops::{Exchange, Matrix, MatrixMut, Packed, Ranking, Sparse24Ops};
use sparsefuse_core::{Element, Result, Shape, Tensor, View, ViewMut, Weights};

use crate::prune24::{check_shape, check_uncrowded};
use crate::{Prune24, Sparse24Matrix};

/// `[N, K]` weights on a device that keep two of every four values along K.
pub struct Sparse24<T: Element, D: Sparse24Ops>(pub(crate) D::Packed24<T>);

impl<T: Element, D: Sparse24Ops> Sparse24<T, D> {
    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    /// The `[K, N]` transpose, as the right operand of `matmul`.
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
    fn prune24<'a, T: Element>(
        &'a self,
        weights: impl Into<View<'a, T, Self>>,
    ) -> Prune24<'a, T, Self> {
        Prune24::new(self, weights.into())
    }

    /// Packs weights that are already 2:4. A group with over two non-zeros is an error. Waits.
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
    fn refill24<'a, T: Element>(
        &self,
        weights: impl Into<View<'a, T, Self>>,
        out: &mut Sparse24<T, Self>,
    ) -> Result<()> {
        let weights = Matrix::new("weights", weights.into())?;
        check_shape("out", &out.shape(), weights.shape)?;
        self.launch_prune24_into(weights, Ranking::Unchanged, &mut out.0)
    }

    /// Queues the dense form of `weights`, with +0 at pruned positions, into a new tensor.
    fn decompress24<T: Element>(&self, weights: &Sparse24<T, Self>) -> Result<Tensor<T, Self>> {
        let shape = Shape::new(&weights.shape())?;
        let mut out = Tensor::from_buffer(self, self.allocate(shape.count())?, shape)?;
        self.decompress24_into(weights, &mut out)?;
        Ok(out)
    }

    /// Queues the dense form of `weights` into `out`.
    fn decompress24_into<'o, T: Element>(
        &self,
        weights: &Sparse24<T, Self>,
        out: impl Into<ViewMut<'o, T, Self>>,
    ) -> Result<()> {
        let out = MatrixMut::new("out", out.into())?;
        check_shape("out", &out.shape, weights.shape())?;
        self.launch_decompress24(&weights.0, out)
    }

    /// Copies weights in the exchange format to the device.
    fn import24<T: Element>(&self, weights: &Sparse24Matrix<T>) -> Result<Sparse24<T, Self>> {
        let Sparse24Matrix { shape, values, metadata } = weights;
        self.pack_exchange(Exchange { shape: *shape, values, metadata }).map(Sparse24)
    }

    /// Waits for the device and copies `weights` to the host in the exchange format.
    fn export24<T: Element>(&self, weights: &Sparse24<T, Self>) -> Result<Sparse24Matrix<T>> {
        let (values, metadata) = self.unpack_exchange(&weights.0)?;
        Ok(Sparse24Matrix { shape: weights.shape(), values, metadata })
    }
}

impl<D: Sparse24Ops> Sparse24Ext for D {}
