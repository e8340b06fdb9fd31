use std::ops::ControlFlow;

use sparsefuse_core::ops::SpgemmOps;
use sparsefuse_core::{Algorithm, Element, Error, Result};

use super::product::{MIN_SCRATCH_BUDGET, Options, Product, Progress};
use super::{RowBlocks, SpgemmPlan, operand_names};
use crate::pattern::PatternView;
use crate::{Csr, CsrView};

/// The product of `N` CSR matrices, ready for options or to run.
///
/// The result's columns are sorted and unique, and a value that cancels to zero stays. The same
/// call on the same device gives the same bits.
///
/// Filters work inside the kernels, so what they drop is never stored. In whatever order they are
/// given, those by place come first, then those by value, then the one by rank. They see the final,
/// rounded value.
#[must_use = "a product does nothing until it is run"]
pub struct Spgemm<'a, T: Element, D: SpgemmOps, const N: usize = 2> {
    pub(super) device: &'a D,
    pub(super) operands: [CsrView<'a, T, D>; N],
    pub(super) mask: Option<PatternView<'a, D>>,
    pub(super) options: Options,
    pub(super) progress: Option<Progress<'a>>,
}

impl<'a, T: Element, D: SpgemmOps, const N: usize> Spgemm<'a, T, D, N> {
    pub(super) fn new(device: &'a D, operands: [CsrView<'a, T, D>; N]) -> Self {
        Self { device, operands, mask: None, options: Options::default(), progress: None }
    }

    /// Forces one accumulator for every row.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let c = dev.spgemm(a, a.t()).algorithm(Algorithm::Hash).run()?;
    /// assert_eq!(c.to_host()?.values(), [1.0, -2.0, -2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.options.algorithm = algorithm;
        self
    }

    /// Keeps only the entries that `mask` has too. Its stored zeros count, and it adds no entries.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// // Each edge of a graph once, from its higher end.
    /// let edges = CsrMatrix::from_triplets([4, 4], &[1, 2, 2, 3], &[0, 0, 1, 2], &[1.0; 4])?;
    /// let edges = dev.upload_csr(&edges)?;
    /// let triangles = dev.spgemm(&edges, &edges).mask(&edges).run()?.to_host()?;
    /// assert_eq!(triangles.values().iter().sum::<f64>(), 1.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mask<M: Element>(mut self, mask: impl Into<CsrView<'a, M, D>>) -> Self {
        self.mask = Some(mask.into().pattern);
        self
    }

    /// Drops the entries whose column equals their row.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).skip_diagonal().run()?.to_host()?.values(), [-2.0, -2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn skip_diagonal(mut self) -> Self {
        self.options.skip_diagonal = true;
        self
    }

    /// Drops the entries whose column is less than their row. The diagonal stays.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let c = dev.spgemm(a, a.t()).upper_triangle().run()?;
    /// assert_eq!(c.to_host()?.values(), [1.0, -2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upper_triangle(mut self) -> Self {
        self.options.upper_triangle = true;
        self
    }

    /// Drops entries whose magnitude is below `tolerance`. NaN stays.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let c = dev.spgemm(a, a.t()).drop_tolerance(2.0).run()?;
    /// assert_eq!(c.to_host()?.values(), [-2.0, -2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn drop_tolerance(mut self, tolerance: f64) -> Self {
        self.options.drop_tolerance = tolerance;
        self
    }

    /// Drops entries that are zero, of either sign.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 2], &[0, 2, 4], &[0, 1, 0, 1], &[1.0, 1.0, 1.0, -1.0])?;
    /// assert_eq!(dev.spgemm(a, a).run()?.nnz(), 4);
    /// assert_eq!(dev.spgemm(a, a).drop_zeros().run()?.nnz(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn drop_zeros(mut self) -> Self {
        self.options.drop_zeros = true;
        self
    }

    /// Keeps only the entries that are greater than `threshold`, or NaN.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).keep_above(1.0).run()?.to_host()?.values(), [4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn keep_above(mut self, threshold: f64) -> Self {
        self.options.keep_above = Some(threshold);
        self
    }

    /// Keeps each row's `k` greatest entries, still in column order. NaN ranks highest, and the
    /// lower column wins a tie.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let items = CsrMatrix::from_triplets([3, 1], &[0, 1, 2], &[0; 3], &[0.5f32, 0.9, 0.7])?;
    /// let items = dev.upload_csr(&items)?;
    /// let nearest = dev.spgemm(&items, items.t()).skip_diagonal().top_k(1).run()?;
    /// assert_eq!(nearest.to_host()?.columns(), [1, 2, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn top_k(mut self, k: usize) -> Self {
        (self.options.top_k, self.options.by_magnitude) = (Some(k), false);
        self
    }

    /// As [`top_k`](Self::top_k), which it replaces, but ignores the sign.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let c = dev.spgemm(a, a.t()).top_k_by_magnitude(1).run()?;
    /// assert_eq!(c.to_host()?.values(), [-2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn top_k_by_magnitude(mut self, k: usize) -> Self {
        (self.options.top_k, self.options.by_magnitude) = (Some(k), true);
        self
    }

    /// Limits the scratch that does not grow with the rows. The least is 1 MiB. The default is
    /// 256 MB, or a quarter of the memory budget if that is less.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).scratch_budget(1 << 20).run()?.nnz(), 4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scratch_budget(mut self, bytes: usize) -> Self {
        self.options.scratch_budget = Some(bytes);
        self
    }

    /// Limits the memory for the result: [`run`](Self::run) refuses a larger one with
    /// [`Error::OutOfMemory`], and [`blocks`](Self::blocks) cuts it to fit.
    ///
    /// Scratch and the transposes of operands come on top.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let refused = dev.spgemm(a, a.t()).memory_budget(16).run();
    /// assert!(matches!(refused, Err(Error::OutOfMemory { .. })));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.options.memory_budget = Some(bytes);
        self
    }

    /// Calls `report` from time to time, on the calling thread, with the share of the work that is
    /// done: first 0 and last 1. Before the last, `Break` ends the call with [`Error::Cancelled`].
    ///
    /// A large product is then computed in blocks of rows, which costs a copy of the result.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// use std::ops::ControlFlow;
    ///
    /// # let dev = Cpu::new();
    /// # let a = dev.upload_csr(&CsrMatrix::from_triplets([1, 1], &[0], &[0], &[2.0])?)?;
    /// let cancelled = dev.spgemm(&a, &a).progress(&|_done| ControlFlow::Break(())).run();
    /// assert_eq!(cancelled.err(), Some(Error::Cancelled));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn progress(mut self, report: &'a (dyn Fn(f64) -> ControlFlow<()> + Sync)) -> Self {
        self.progress = Some(report);
        self
    }

    /// Computes the product. Waits for the device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).run()?.to_host()?.values(), [1.0, -2.0, -2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Csr<T, D>> {
        self.product()?.run()
    }

    /// Counts the entries that pass the filters by place, without computing or storing them. Filters
    /// by value and by rank are left out. Waits for the device.
    ///
    /// An entry takes `4 + size_of::<T>()` bytes, and a row 8.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).upper_triangle().count()?, 3);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn count(&self) -> Result<u64> {
        self.product()?.count()
    }

    /// The product as consecutive blocks of rows, each computed when it is asked for, so that the
    /// whole need not fit in memory. They keep within the memory budget, by default 1 GiB.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// let dev = Cpu::new();
    /// let rows: Vec<u32> = (0..1000).collect();
    /// let column = CsrMatrix::from_triplets([1000, 1], &rows, &[0; 1000], &[1.0f32; 1000])?;
    /// let column = dev.upload_csr(&column)?;
    /// let mut entries = 0;
    /// for block in dev.spgemm(&column, column.t()).memory_budget(1 << 20).blocks()? {
    ///     let RowBlock { rows, matrix } = block?;
    ///     assert!(rows.len() < 1000);
    ///     entries += matrix.nnz();
    /// }
    /// assert_eq!(entries, 1_000_000);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn blocks(&self) -> Result<RowBlocks<'a, T, D>> {
        RowBlocks::new(self.product()?)
    }

    /// Analyses the structure once, for products of other values with the same patterns. Filters by
    /// value or by rank are errors. Waits for the device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let mut plan = dev.spgemm(a, a.t()).plan()?;
    /// let b = a.with_values(&[2.0, 3.0])?;
    /// assert_eq!(plan.run(b, b.t())?.to_host()?.values(), [4.0, 6.0, 6.0, 9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn plan(&self) -> Result<SpgemmPlan<T, D, N>> {
        self.check()?;
        if let Some(filter) = self.options.filter_on_values() {
            let expected = "only filters by place in a plan, whose structure is fixed";
            return Err(Error::invalid(filter, "a filter that looks at values", expected));
        }
        SpgemmPlan::new(self)
    }

    fn product(&self) -> Result<Product<'a, T, D>> {
        self.check()?;
        Product::new(self)
    }

    fn check(&self) -> Result<()> {
        let shapes = self.operands.map(|operand| operand.shape());
        for (&[left, right], &[before, name]) in
            shapes.array_windows().zip(operand_names(N).array_windows())
        {
            if left[1] != right[0] {
                let expected = format_args!("{} rows, since {before} has shape {left:?}", left[1]);
                return Err(Error::invalid(name, format_args!("shape {right:?}"), expected));
            }
        }
        let shape = [shapes[0][0], shapes[N - 1][1]];
        if let Some(mask) = self.mask.filter(|mask| mask.shape() != shape) {
            let expected = format_args!("{shape:?}, the shape of the product");
            return Err(Error::invalid("mask", format_args!("shape {:?}", mask.shape()), expected));
        }
        let Options { drop_tolerance, keep_above, scratch_budget, memory_budget, .. } =
            self.options;
        if drop_tolerance.is_nan() || drop_tolerance < 0.0 {
            return Err(Error::invalid("drop_tolerance", drop_tolerance, "0 or more"));
        }
        if keep_above.is_some_and(f64::is_nan) {
            return Err(Error::invalid("keep_above", f64::NAN, "a number"));
        }
        for (name, budget, least) in [
            ("scratch_budget", scratch_budget, MIN_SCRATCH_BUDGET),
            ("memory_budget", memory_budget, 1),
        ] {
            if let Some(bytes) = budget.filter(|&bytes| bytes < least) {
                let expected = format_args!("at least {least}");
                return Err(Error::invalid(name, format_args!("{bytes} bytes"), expected));
            }
        }
        Ok(())
    }
}
