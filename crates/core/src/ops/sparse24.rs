use super::{GemmOps, Matrix, MatrixMut};
use crate::{Element, Result};

/// A backend's conversions to and from its 2:4 storage. Either extent of a matrix may be 0.
pub trait Sparse24Ops: GemmOps {
    /// Queues the pruning of `[N, K]` weights into new storage.
    fn launch_prune24<T: Element>(&self, dense: Matrix<'_, T, Self>) -> Result<Self::Packed24<T>>;

    /// Queues the pruning of `[N, K]` weights into storage of the same shape.
    fn launch_prune24_into<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        out: &mut Self::Packed24<T>,
    ) -> Result<()>;

    /// The `[row, group]` of the first group, in row-major order, with over two non-zeros. Waits.
    fn find_crowded_group<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
    ) -> Result<Option<[usize; 2]>>;

    /// Queues the expansion of `packed` into a matrix of the same shape, with +0 where it is pruned.
    fn launch_decompress24<T: Element>(
        &self,
        packed: &Self::Packed24<T>,
        out: MatrixMut<'_, T, Self>,
    ) -> Result<()>;

    /// Converts from the exchange format.
    fn pack_exchange<T: Element>(&self, weights: Exchange<'_, T>) -> Result<Self::Packed24<T>>;

    /// Converts to the exchange format's values and metadata. Waits.
    fn unpack_exchange<T: Element>(&self, packed: &Self::Packed24<T>)
    -> Result<(Vec<T>, Vec<u32>)>;
}

/// Valid 2:4 weights on the host, in the exchange format.
pub struct Exchange<'a, T> {
    /// `[N, K]`.
    pub shape: [usize; 2],
    /// `[N, 2·⌈K/4⌉]`: each group's kept values, in column order.
    pub values: &'a [T],
    /// `[N, ⌈K/32⌉]`: a mask of two bits in each group's nibble, and 0 in unused nibbles.
    pub metadata: &'a [u32],
}
