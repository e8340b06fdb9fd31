use crate::{Device, Element, Result};

/// A backend's CSR product, and the steps that plans and transposes are made of.
pub trait SpgemmOps: Device {
    /// What [`refill_spgemm`](Self::refill_spgemm) keeps between calls, its scratch included.
    type SpgemmPlan: Send + Sync + 'static;

    /// The symbolic phase alone: how many entries the product has. The call filters by place only.
    /// Waits for the device.
    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64>;

    /// The product, with each row's columns sorted and unique. Waits for the device.
    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>>;

    /// Prepares to repeat `call`, which filters by place only, and for which
    /// [`launch_spgemm`](Self::launch_spgemm) gave the pattern `product`. May wait for the device.
    fn plan_spgemm<T: Element>(
        &self,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
    ) -> Result<Self::SpgemmPlan>;

    /// Overwrites `values` with those of the product. Neither allocates nor waits.
    ///
    /// The type, options and patterns equal the plan's, though they may lie in other memory. The
    /// order of summation is fixed by the plan, and may differ from an unplanned call's.
    fn refill_spgemm<T: Element>(
        &self,
        plan: &mut Self::SpgemmPlan,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
        values: &mut Self::Memory<T>,
    ) -> Result<()>;

    /// The pattern of the transpose, with each row's columns sorted. May wait for the device.
    fn transpose_pattern(&self, pattern: CsrPattern<'_, Self>) -> Result<Transposed<Self>>;

    /// The number of entries, if the device finds that these arrays hold a valid pattern with sorted
    /// rows. With `None`, the builder reads them back and checks them itself, to name any fault.
    ///
    /// Nothing about the arguments has been checked.
    fn valid_entries(
        &self,
        _shape: [usize; 2],
        _offsets: &Self::Memory<u64>,
        _columns: &Self::Memory<u32>,
    ) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Queues the copy of values into another order. Neither allocates nor waits.
    fn gather<T: Element>(&self, call: Gather<'_, T, Self>) -> Result<()>;
}

/// `to[i] = from[sources[i]]`, bit for bit, for each `i` below `len`.
pub struct Gather<'a, T: Element, D: Device> {
    /// The values in their old order.
    pub from: &'a D::Memory<T>,
    /// Each is below `len`.
    pub sources: &'a D::Memory<u64>,
    /// The values in their new order.
    pub to: &'a mut D::Memory<T>,
    /// Each array holds at least this many.
    pub len: usize,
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
    /// Which entries the result keeps.
    pub filter: Filter<'a, D>,
    /// Bytes of scratch that the call may take beyond what grows with the rows. At least 1 MiB.
    pub scratch_budget: usize,
}

/// Which entries of a product stay: those that pass by place, then by value, then by rank. The last
/// two see the final, rounded value.
pub struct Filter<'a, D: Device> {
    /// By place: only entries that this pattern, of the product's shape, also has. It adds none.
    pub mask: Option<CsrPattern<'a, D>>,
    /// By place: drops the entry in column `first_row + row`.
    pub skip_diagonal: bool,
    /// By place: drops the entries left of column `first_row + row`.
    pub upper_triangle: bool,
    /// Where `a` and the mask are a block of rows of larger matrices, the index of their row 0 there.
    /// `first_row + row` is less than `u32::MAX`, but may lie beyond the last column.
    pub first_row: u32,
    /// By value: drops magnitudes below this. Never negative or NaN, so 0 drops nothing. NaN stays.
    pub drop_tolerance: f64,
    /// By value: drops values that are at most this, which is never NaN. NaN stays.
    pub keep_above: Option<f64>,
    /// By rank within a row.
    pub top_k: Option<TopK>,
}

impl<D: Device> Filter<'_, D> {
    /// Keeps every entry.
    pub const NONE: Self = Self {
        mask: None,
        skip_diagonal: false,
        upper_triangle: false,
        first_row: 0,
        drop_tolerance: 0.0,
        keep_above: None,
        top_k: None,
    };

    /// Whether an entry's place can drop it.
    pub fn by_place(&self) -> bool {
        self.mask.is_some() || self.skip_diagonal || self.upper_triangle
    }

    /// Whether an entry's value alone can drop it.
    pub fn by_value(&self) -> bool {
        self.drop_tolerance > 0.0 || self.keep_above.is_some()
    }
}

impl<D: Device> Clone for Filter<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device> Copy for Filter<'_, D> {}

/// Keeps each row's `k` highest entries, still in column order. NaN ranks highest. All NaNs tie, as
/// do both zeros, and the lower column wins a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopK {
    /// At least 1, and less than the product's width.
    pub k: u32,
    /// Whether the sign is ignored.
    pub by_magnitude: bool,
}

/// A [`CsrArrays`] without its values.
pub struct CsrPattern<'a, D: Device> {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// The number of entries.
    pub nnz: usize,
    /// Where each row starts.
    pub offsets: &'a D::Memory<u64>,
    /// Each entry's column.
    pub columns: &'a D::Memory<u32>,
}

impl<D: Device> Clone for CsrPattern<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device> Copy for CsrPattern<'_, D> {}

/// The pattern of a transpose.
pub struct Transposed<D: Device> {
    /// Where each row starts.
    pub offsets: D::Buffer<u64>,
    /// Each entry's column.
    pub columns: D::Buffer<u32>,
    /// Each entry's index in the matrix that was transposed.
    pub sources: D::Buffer<u64>,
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

impl<'a, T: Element, D: Device> CsrArrays<'a, T, D> {
    /// Where the entries are.
    pub fn pattern(&self) -> CsrPattern<'a, D> {
        let &Self { shape, nnz, offsets, columns, .. } = self;
        CsrPattern { shape, nnz, offsets, columns }
    }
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
