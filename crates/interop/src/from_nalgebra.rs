use nalgebra_sparse::pattern::SparsityPattern;
use nalgebra_sparse::{CscMatrix, CsrMatrix};
use sparsefuse_core::{Element, Error, Result};

use crate::sparse::{Arrays, Order};
use crate::{AsSparse, Sparse, SparseTarget};

macro_rules! conversions {
    ($($matrix:ident by $order:ident),*) => {$(
        impl<T: Element> AsSparse<T> for $matrix<T> {
            fn as_sparse(&self) -> Result<Sparse<'_, T>> {
                let pattern = self.pattern();
                let stored = [pattern.major_dim(), pattern.minor_dim()];
                let (offsets, indices) = (pattern.major_offsets(), pattern.minor_indices());
                Sparse::new(Order::$order, stored, offsets, indices, self.values())
            }
        }

        impl<T: Element> SparseTarget<T> for $matrix<T> {
            const ORDER: Option<Order> = Some(Order::$order);

            fn build(arrays: Arrays<'_, T>, _: Order) -> Result<Self> {
                let (pattern, values) = parts(arrays)?;
                Self::try_from_pattern_and_values(pattern, values)
                    .map_err(|error| Error::invalid("values", error, "one for each entry"))
            }
        }
    )*};
}
conversions!(CsrMatrix by Rows, CscMatrix by Columns);

fn parts<T: Element>(arrays: Arrays<'_, T>) -> Result<(SparsityPattern, Vec<T>)> {
    let [major, minor] = arrays.shape;
    let (offsets, indices, values) = arrays.into_vecs()?;
    // SAFETY: these are the arrays of a valid matrix, with rising indices in each lane.
    let pattern = unsafe {
        SparsityPattern::from_offset_and_indices_unchecked(major, minor, offsets, indices)
    };
    Ok((pattern, values))
}
