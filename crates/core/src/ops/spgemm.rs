use crate::{Device, Element, Result};

/// A backend's CSR product. Both calls wait for the device.
pub trait SpgemmOps: Device {
    /// The symbolic phase alone: how many entries the product has before any is dropped.
    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64>;

    /// The product, with each row's columns sorted and unique.
    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>>;
}

/// How SpGEMM merges the products of a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// The fastest accumulator for each row.
    #[default]
    Auto,
    /// Expand the products, sort them by column, and compress equal columns.
    Esc,
    /// Accumulate in a hash table keyed by column.
    Hash,
}

/// `a · b`, where `a` has as many columns as `b` has rows. Any extent may be 0.
pub struct Spgemm<'a, T: Element, D: Device> {
    /// The left operand.
    pub a: CsrArrays<'a, T, D>,
    /// The right operand.
    pub b: CsrArrays<'a, T, D>,
    /// The accumulator for every row, or a choice per row.
    pub algorithm: Algorithm,
    /// Entries whose rounded value has a magnitude below this are dropped. Never negative or NaN,
    /// so 0 drops nothing.
    pub drop_tolerance: f64,
    /// Bytes of scratch that the call may take beyond what grows with the rows. At least 1 MiB.
    pub scratch_budget: usize,
}

/// A valid CSR matrix on a device. The arrays may be longer than the matrix needs.
pub struct CsrArrays<'a, T: Element, D: Device> {
    /// Rows and columns, each at most `u32::MAX`, which is therefore never an index.
    pub shape: [usize; 2],
    /// The number of entries.
    pub nnz: usize,
    /// `rows + 1` offsets that rise from 0 to `nnz`.
    pub offsets: &'a D::Memory<u64>,
    /// Each entry's column, strictly rising within a row.
    pub columns: &'a D::Memory<u32>,
    /// Each entry's value.
    pub values: &'a D::Memory<T>,
}

impl<T: Element, D: Device> Clone for CsrArrays<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Element, D: Device> Copy for CsrArrays<'_, T, D> {}

/// The owned form of [`CsrArrays`], under the same rules.
pub struct CsrBuffers<T: Element, D: Device> {
    /// The number of entries.
    pub nnz: usize,
    /// Where each row starts.
    pub offsets: D::Buffer<u64>,
    /// Each entry's column.
    pub columns: D::Buffer<u32>,
    /// Each entry's value.
    pub values: D::Buffer<T>,
}
