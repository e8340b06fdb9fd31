//! The CSR product: count each row, allocate the result, then fill it.
//!
//! Rows go in panels whose scratch fits a binding, and nearly always one panel holds them all.
//! `panel` bins a panel's rows and runs the accumulators that `bins` describes, `giants` spreads the
//! longest rows over the device, and `esc` takes whatever those cannot.

mod bins;
mod esc;
mod giants;
mod panel;
mod sink;
mod top_k;
mod transpose;

use std::ops::Range;

use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Gather, Spgemm, SpgemmOps, Transposed,
};
use sparsefuse_core::{Algorithm, DType, Element, Error, Result};
use sparsefuse_shaders::{Constant, Shader};

use self::bins::Bins;
use self::panel::{Panel, Placed};
use self::sink::{Filters, Target};
use crate::Wgpu;
use crate::buffer::WgpuBuffer;
use crate::commands::{Dispatch, ITEM_THREADS, Window};
use crate::device::Gpu;
use crate::transfer::{check_usage, pieces};

#[derive(Clone, Copy)]
pub(crate) struct Csr<'a> {
    pub(crate) rows: usize,
    pub(crate) nnz: usize,
    pub(crate) offsets: &'a wgpu::Buffer,
    pub(crate) columns: &'a wgpu::Buffer,
    pub(crate) values: &'a wgpu::Buffer,
}

impl<'a> Csr<'a> {
    pub(crate) fn new<T: Element>(
        name: &'static str,
        arrays: CsrArrays<'a, T, Wgpu>,
    ) -> Result<Self> {
        check_pattern(name, arrays.pattern())?;
        check_usage(name, arrays.values, wgpu::BufferUsages::STORAGE)?;
        let CsrArrays { shape: [rows, _], nnz, offsets, columns, values } = arrays;
        Ok(Self { rows, nnz, offsets, columns, values })
    }
}

pub(crate) fn check_pattern(name: &'static str, pattern: CsrPattern<'_, Wgpu>) -> Result<()> {
    check_usage(name, pattern.offsets, wgpu::BufferUsages::STORAGE)?;
    check_usage(name, pattern.columns, wgpu::BufferUsages::STORAGE)?;
    check_entries(name, pattern.nnz as u64)
}

/// Shaders read only the low word of an offset.
pub(crate) fn check_entries(what: &str, entries: u64) -> Result<()> {
    u32::try_from(entries).map(drop).map_err(|_| {
        Error::Unsupported(format!("{what} has {entries} entries, and wgpu takes fewer than 2³²"))
    })
}

/// The offsets of `rows`, and the index of the first within their window.
pub(crate) fn offsets_window<'a>(
    offsets: &'a wgpu::Buffer,
    rows: &Range<usize>,
) -> (Window<'a>, u32) {
    let (window, lead) = Window::around(offsets, 8 * rows.start..8 * (rows.end + 1));
    (window, lead as u32 / 8)
}

/// The running totals of `counts`, from 0.
fn totals(counts: impl Iterator<Item = u32>) -> Vec<u64> {
    let mut totals = vec![0];
    totals.extend(counts.scan(0, |total, count| {
        *total += u64::from(count);
        Some(*total)
    }));
    totals
}

impl Gpu {
    /// Replaces each of the first `len` words by the sum of those before it.
    fn scan(&self, words: &wgpu::Buffer, len: usize) -> Result<()> {
        const PER_THREAD: usize = 8;
        let groups = len.div_ceil(ITEM_THREADS * PER_THREAD);
        let totals = self.allocate(4 * groups)?;
        for finds_totals in [true, false].into_iter().skip(usize::from(groups == 1)) {
            self.dispatch(Shader::Scan, &[self.can.subgroups_constant()])
                .with("THREADS", ITEM_THREADS)
                .with("PER_THREAD", PER_THREAD)
                .with("TOTALS", finds_totals)
                .write(1, Window::of(words, 4, 0..len))
                .write(2, Window::of(&totals, 4, 0..groups))
                .run(groups, &[len as u32])?;
        }
        Ok(())
    }
}

/// The arrays of a result.
struct Output {
    nnz: usize,
    offsets: WgpuBuffer,
    columns: WgpuBuffer,
    values: WgpuBuffer,
}

/// What a planned product keeps on wgpu: every row's task, with its place in the result.
pub struct SpgemmPlan(Vec<Placed>);

/// A call without its types.
struct Product<'a> {
    gpu: &'a Gpu,
    dtype: DType,
    element: Vec<Constant>,
    /// What stands for `element` where no value is read.
    structure: Vec<Constant>,
    a: Csr<'a>,
    b: Csr<'a>,
    /// The columns of B.
    width: usize,
    algorithm: Algorithm,
    filters: Filters<'a>,
    budget: usize,
    bins: Bins,
}

impl<'a> Product<'a> {
    fn new<T: Element>(gpu: &'a Gpu, call: &Spgemm<'a, T, Wgpu>) -> Result<Self> {
        let mut product = Self {
            gpu,
            dtype: T::DTYPE,
            element: gpu.can.element(T::DTYPE)?,
            structure: gpu.can.element(DType::F32)?,
            a: Csr::new("a", call.a)?,
            b: Csr::new("b", call.b)?,
            width: call.b.shape[1],
            algorithm: call.algorithm,
            filters: Filters::new::<T>(call.filter)?,
            // `top_k` has as much again for the rows that it selects from.
            budget: call.scratch_budget / if call.filter.top_k.is_some() { 2 } else { 1 },
            bins: Bins::new(&gpu.can, T::DTYPE, call.b.shape[1], call.filter.mask.is_some()),
        };
        // Only ESC reads its operands a window at a time, and it binds fewer of them at once.
        let mask = call.filter.mask;
        let entries = call.a.nnz.max(call.b.nnz).max(mask.map_or(0, |mask| mask.nnz));
        if entries > product.window_entries()
            || product.b.rows > gpu.can.window_len(8)
            || (mask.is_some() && gpu.can.storage_bindings < 10)
        {
            product.algorithm = Algorithm::Esc;
        }
        Ok(product)
    }

    fn window_entries(&self) -> usize {
        self.gpu.can.window_len(self.dtype.size().max(4))
    }

    /// The windows that cover `nnz` entries.
    fn windows(&self, nnz: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(0..nnz, self.window_entries())
    }

    /// The columns and the values of `entries`.
    fn entries<'b>(&self, matrix: Csr<'b>, entries: &Range<usize>) -> [Window<'b>; 2] {
        [(matrix.columns, 4), (matrix.values, self.dtype.size())]
            .map(|(buffer, size)| Window::of(buffer, size, entries.clone()))
    }

    /// A shader that computes the product's `sums`, or only its structure.
    fn accumulating(&self, shader: Shader, sums: bool) -> Dispatch<'a> {
        // The structure alone is the same for every type, so one pipeline serves them all.
        let element = if sums { &self.element } else { &self.structure };
        let (name, subgroups) = self.gpu.can.subgroups_constant();
        self.gpu.dispatch(shader, element).with(name, subgroups).with("SUMS", sums)
    }

    /// The bindings of `spgemm/operands.wgsl`.
    fn bind_operands(&self, dispatch: Dispatch<'a>) -> Dispatch<'a> {
        let [a_columns, a_values] = self.entries(self.a, &(0..self.a.nnz));
        let [b_columns, b_values] = self.entries(self.b, &(0..self.b.nnz));
        (dispatch.read(2, a_columns))
            .read(3, Window::of(self.b.offsets, 8, 0..self.b.rows + 1))
            .read(4, b_columns)
            .read(5, a_values)
            .read(6, b_values)
    }

    /// Counts every row. A panel is halved until it fits.
    fn count_panels(&self) -> Result<Vec<Panel>> {
        if self.a.nnz == 0 || self.b.nnz == 0 || self.filters.masks_all() {
            return Ok(Vec::new());
        }
        let (mut panels, mut start, mut height) = (Vec::new(), 0, Panel::most_rows(self));
        while start < self.a.rows {
            let rows = start..self.a.rows.min(start + height);
            match Panel::count(self, rows.clone())? {
                Some(panel) => {
                    panels.push(panel);
                    start = rows.end;
                }
                None => height = rows.len().div_ceil(2),
            }
        }
        Ok(panels)
    }

    fn allocate(&self, entries: u64) -> Result<Output> {
        check_entries("the product", entries)?;
        let nnz = entries as usize;
        let offsets = self.gpu.allocate(8 * (self.a.rows + 1))?;
        if nnz == 0 {
            self.gpu.clear(&offsets);
        }
        let columns = self.gpu.allocate(4 * nnz)?;
        Ok(Output { nnz, offsets, columns, values: self.gpu.allocate(self.dtype.size() * nnz)? })
    }

    /// Gives each panel's rows their places in turn, and writes them to `offsets`.
    fn place(
        &self,
        panels: Vec<Panel>,
        offsets: Option<&wgpu::Buffer>,
    ) -> impl Iterator<Item = Result<Placed>> {
        panels.into_iter().scan(0, move |base, panel| {
            let start = std::mem::replace(base, *base + panel.entries() as usize);
            Some(panel.place(self, start, offsets))
        })
    }

    /// Writes a panel's entries to each window of the result that they fall in.
    fn fill(
        &self,
        placed: &Placed,
        nnz: usize,
        columns: Option<&wgpu::Buffer>,
        values: &wgpu::Buffer,
    ) -> Result<()> {
        let own = placed.entries();
        let targets: Vec<_> = self
            .windows(nnz)
            .filter(|window| window.start.max(own.start) < window.end.min(own.end))
            .map(|window| Target::new(self.dtype, columns, values, window.clone(), window.start))
            .collect();
        placed.fill(self, &targets, 0..placed.rows().len())
    }

    fn multiply(&self) -> Result<Output> {
        let panels = self.count_panels()?;
        if let Some(top_k) = self.filters.top_k() {
            return self.keep_top(panels, top_k);
        }
        let out = self.allocate(panels.iter().map(Panel::entries).sum())?;
        for placed in self.place(panels, Some(&out.offsets)) {
            self.fill(&placed?, out.nnz, Some(&out.columns), &out.values)?;
        }
        Ok(out)
    }
}

impl SpgemmOps for Wgpu {
    type SpgemmPlan = SpgemmPlan;

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        Ok(Product::new(&self.0, &call)?.count_panels()?.iter().map(Panel::entries).sum())
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        let Output { nnz, offsets, columns, values } = Product::new(&self.0, &call)?.multiply()?;
        self.flush()?;
        Ok(CsrBuffers { nnz, offsets, columns, values })
    }

    fn plan_spgemm<T: Element>(
        &self,
        call: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
    ) -> Result<SpgemmPlan> {
        let product = Product::new(&self.0, &call)?;
        product.place(product.count_panels()?, None).collect::<Result<_>>().map(SpgemmPlan)
    }

    fn refill_spgemm<T: Element>(
        &self,
        plan: &mut SpgemmPlan,
        call: Spgemm<'_, T, Self>,
        pattern: CsrPattern<'_, Self>,
        values: &mut wgpu::Buffer,
    ) -> Result<()> {
        check_usage("values", values, wgpu::BufferUsages::STORAGE)?;
        let product = Product::new(&self.0, &call)?;
        let fill = |placed| product.fill(placed, pattern.nnz, None, values);
        self.0.call(|_| plan.0.iter().try_for_each(fill))
    }

    fn transpose_pattern(&self, pattern: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        check_pattern("matrix", pattern)?;
        self.0.call(|gpu| transpose::transpose(gpu, pattern))
    }

    fn gather<T: Element>(&self, call: Gather<'_, T, Self>) -> Result<()> {
        let Gather { from, sources, to, len } = call;
        self.0.call(|gpu| transpose::gather(gpu, T::DTYPE, [from, sources, to], len))
    }
}
