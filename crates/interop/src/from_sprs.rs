use std::ops::Deref;

use sparsefuse_core::{Element, Result};
use sprs::{CSC, CSR, CsMatBase, CsMatI, SpIndex};

use crate::sparse::{Arrays, Order};
use crate::{AsSparse, Sparse, SparseIndex, SparseTarget};

impl<T, I, P, Offsets, Indices, Values> AsSparse<T> for CsMatBase<T, I, Offsets, Indices, Values, P>
where
    T: Element,
    I: SpIndex + SparseIndex,
    P: SpIndex + SparseIndex,
    Offsets: Deref<Target = [P]>,
    Indices: Deref<Target = [I]>,
    Values: Deref<Target = [T]>,
{
    fn as_sparse(&self) -> Result<Sparse<'_, T>> {
        let order = if self.is_csr() { Order::Rows } else { Order::Columns };
        let stored = [self.outer_dims(), self.inner_dims()];
        Sparse::new(order, stored, self.proper_indptr(), self.indices(), self.data())
    }
}

impl<T: Element, I: SpIndex + SparseIndex, P: SpIndex + SparseIndex> SparseTarget<T>
    for CsMatI<T, I, P>
{
    const ORDER: Option<Order> = None;

    fn build(arrays: Arrays<'_, T>, order: Order) -> Result<Self> {
        let [outer, inner] = arrays.shape;
        let (storage, shape) = match order {
            Order::Rows => (CSR, (outer, inner)),
            Order::Columns => (CSC, (inner, outer)),
        };
        let (offsets, indices, values) = arrays.into_vecs()?;
        // SAFETY: these are the arrays of a valid matrix, whose extents its index types hold.
        Ok(unsafe { Self::new_unchecked(storage, shape, offsets, indices, values) })
    }
}
