use super::{CsrArrays, CsrPattern, Epilogue, Operand, Output};
use crate::{Device, Element, Result};

/// A backend's product of a CSR matrix with a dense one, and its entry-wise CSR calls.
pub trait CsrOps: Device {
    /// What [`launch_spmm`](Self::launch_spmm) would otherwise work out from a pattern each time.
    type SpmmPlan: Send + Sync + 'static;

    /// Analyses a pattern that has rows, for every element type and width. May wait for the device.
    /// `None` if that is not possible just now, as in a graph capture.
    fn plan_spmm(&self, pattern: CsrPattern<'_, Self>) -> Result<Option<Self::SpmmPlan>>;

    /// Queues the product. It gives the same bits with a plan and without one.
    fn launch_spmm<T: Element>(&self, call: Spmm<'_, T, Self>) -> Result<()>;

    /// Queues a copy of the diagonal, bit for bit, with +0 where there is no entry. `out` is a column
    /// as long as the matrix's shorter side, which is at least 1.
    fn launch_diagonal<T: Element>(
        &self,
        matrix: CsrArrays<'_, T, Self>,
        out: Output<'_, T, Self>,
    ) -> Result<()>;

    /// Queues the scaled value of each entry into `values`. There is at least one.
    fn launch_scale_rows<T: Element>(
        &self,
        call: ScaleRows<'_, T, Self>,
        values: &mut Self::Memory<T>,
    ) -> Result<()>;

    /// The places where either of two patterns of one shape has an entry. Both have some. Waits for
    /// the device.
    fn unite_patterns(&self, patterns: [CsrPattern<'_, Self>; 2]) -> Result<PatternBuffers<Self>>;

    /// Queues the value of each entry of the sum into `values`. There is at least one.
    fn launch_csr_sum<T: Element>(
        &self,
        call: CsrSum<'_, T, Self>,
        values: &mut Self::Memory<T>,
    ) -> Result<()>;
}

/// `out = epilogue(a · x)`, where `a` has at least one row. There is one batch.
pub struct Spmm<'a, T: Element, D: CsrOps> {
    /// `[M, K]`.
    pub a: CsrArrays<'a, T, D>,
    /// The plan of `a`'s pattern, if one is kept.
    pub plan: Option<&'a D::SpmmPlan>,
    /// Columns of `x` and `out`, at least 1.
    pub n: usize,
    /// `[K, N]`. If K is 0, its placement means nothing.
    pub x: Operand<'a, T, D>,
    /// What follows the product.
    pub epilogue: Epilogue<'a, T, D>,
    /// `[M, N]`.
    pub out: Output<'a, T, D>,
}

/// Each row of a matrix times its factor, or divided by it.
pub struct ScaleRows<'a, T: Element, D: Device> {
    /// The matrix.
    pub matrix: CsrArrays<'a, T, D>,
    /// A column with one value for each row.
    pub factors: Operand<'a, T, D>,
    /// Whether the factors divide.
    pub divide: bool,
}

/// `scales[0]·terms[0] + scales[1]·terms[1]`, rounded once. A missing entry adds nothing, even with a
/// scale that is not finite.
pub struct CsrSum<'a, T: Element, D: Device> {
    /// Alpha and beta.
    pub scales: [f64; 2],
    /// A and B.
    pub terms: [CsrArrays<'a, T, D>; 2],
    /// Of the terms' shape, with all their entries and perhaps others, which become +0.
    pub pattern: CsrPattern<'a, D>,
}

/// The owned form of [`CsrPattern`], under the same rules.
pub struct PatternBuffers<D: Device> {
    /// The number of entries.
    pub nnz: usize,
    /// Where each row starts.
    pub offsets: D::Buffer<u64>,
    /// Each entry's column.
    pub columns: D::Buffer<u32>,
}
