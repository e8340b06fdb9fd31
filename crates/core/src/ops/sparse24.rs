use super::{GemmOps, Matrix, MatrixMut, Operand};
use crate::{Device, Element, Result};

/// A backend's conversions to and from its 2:4 storage. Either extent of a matrix may be 0.
pub trait Sparse24Ops: GemmOps {
    /// Queues the pruning of `[N, K]` weights into new storage. `ranking` is never `Unchanged`.
    fn launch_prune24<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
    ) -> Result<Self::Packed24<T>>;

    /// Queues the pruning of `[N, K]` weights into storage of the same shape.
    fn launch_prune24_into<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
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

/// What decides the two positions that a group keeps. Each operand is `[N, K]`.
///
/// The lower index wins a tie, and the padding of a last group ranks below every real position.
pub enum Ranking<'a, T: Element, D: Device> {
    /// The weights' bits with the sign cleared.
    Magnitude,
    /// `|weight · scale|`, rounded to f32 (f64 for f64 weights). Every NaN ties for the highest
    /// rank. The row stride is 0.
    ColumnScales(Operand<'a, f32, D>),
    /// The highest scores, by signed value: −0 ties with +0, and every NaN for the highest rank.
    Scores(Operand<'a, f32, D>),
    /// The mask's non-zeros, at most two in a group. Where the mask is ±0, the kept value is +0.
    Mask(Operand<'a, T, D>),
    /// The positions that the output already keeps.
    Unchanged,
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
