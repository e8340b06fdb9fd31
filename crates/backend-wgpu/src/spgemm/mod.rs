//! The CSR product: count each row, allocate the result, then fill it.
//!
//! Rows go in panels whose scratch fits a binding, and nearly always one panel holds them all.
//! `panel` bins a panel's rows and runs the accumulators that `bins` describes, and `esc` takes the
//! rows that no workgroup can.

mod bins;
mod esc;
mod panel;

use std::ops::Range;

use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Filter, Spgemm, SpgemmOps, Transposed,
};
use sparsefuse_core::{Algorithm, DType, Element, Error, Result};
use sparsefuse_ops_sparse::schedule::least_kept_magnitude;
use sparsefuse_shaders::{Constant, Shader};

use self::bins::Bins;
use self::panel::Panel;
use crate::Wgpu;
use crate::buffer::WgpuBuffer;
use crate::capabilities::BINDING_ALIGNMENT;
use crate::commands::{Dispatch, ITEM_THREADS, Window};
use crate::device::Gpu;
use crate::transfer::{check_usage, pieces};

#[derive(Clone, Copy)]
struct Csr<'a> {
    rows: usize,
    nnz: usize,
    offsets: &'a wgpu::Buffer,
    columns: &'a wgpu::Buffer,
    values: &'a wgpu::Buffer,
}

impl<'a> Csr<'a> {
    fn new<T: Element>(name: &'static str, arrays: CsrArrays<'a, T, Wgpu>) -> Result<Self> {
        let CsrArrays { shape: [rows, _], nnz, offsets, columns, values } = arrays;
        for buffer in [offsets, columns, values] {
            check_usage(name, buffer, wgpu::BufferUsages::STORAGE)?;
        }
        check_entries(name, nnz as u64)?;
        Ok(Self { rows, nnz, offsets, columns, values })
    }
}

/// Shaders read only the low word of an offset.
fn check_entries(what: &str, entries: u64) -> Result<()> {
    u32::try_from(entries).map(drop).map_err(|_| {
        Error::Unsupported(format!("{what} has {entries} entries, and wgpu takes fewer than 2³²"))
    })
}

/// The arrays of a result.
struct Output {
    nnz: usize,
    offsets: WgpuBuffer,
    columns: WgpuBuffer,
    values: WgpuBuffer,
}

/// A call without its types.
struct Product<'a> {
    gpu: &'a Gpu,
    dtype: DType,
    element: Vec<Constant>,
    a: Csr<'a>,
    b: Csr<'a>,
    algorithm: Algorithm,
    least_kept: u64,
    budget: usize,
    bins: Bins,
}

impl<'a> Product<'a> {
    fn new<T: Element>(
        gpu: &'a Gpu,
        call: &Spgemm<'a, T, Wgpu>,
        drop_tolerance: f64,
    ) -> Result<Self> {
        let mut product = Self {
            gpu,
            dtype: T::DTYPE,
            element: gpu.can.element(T::DTYPE)?,
            a: Csr::new("a", call.a)?,
            b: Csr::new("b", call.b)?,
            algorithm: call.algorithm,
            least_kept: least_kept_magnitude::<T>(drop_tolerance),
            budget: call.scratch_budget,
            bins: Bins::new(&gpu.can, T::DTYPE),
        };
        let entries = product.a.nnz.max(product.b.nnz);
        if entries > product.window_entries() || product.b.rows > product.window_len(8) {
            // Only ESC reads its operands a window at a time.
            product.algorithm = Algorithm::Esc;
        }
        Ok(product)
    }

    /// How many items of `size` bytes make a window, such that the next window is aligned too.
    fn window_len(&self, size: usize) -> usize {
        self.gpu.can.binding_bytes / size / BINDING_ALIGNMENT * BINDING_ALIGNMENT
    }

    fn window_entries(&self) -> usize {
        self.window_len(self.dtype.size().max(4))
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

    fn filters(&self) -> bool {
        self.least_kept > 0
    }

    fn least_kept_words(&self) -> [u32; 2] {
        bytemuck::cast(self.least_kept)
    }

    /// Binds one window of the result as `spgemm/result.wgsl` expects.
    fn writing<'b>(
        &self,
        dispatch: Dispatch<'b>,
        out: &'b Output,
        window: &Range<usize>,
    ) -> Dispatch<'b> {
        dispatch
            .with("WRITES", 1)
            .with("HALF_OUT", self.dtype.size() == 2)
            .write(7, Window::of(&out.columns, 4, window.clone()))
            .write(8, Window::of(&out.values, self.dtype.size(), window.clone()))
    }

    /// Replaces each of the first `len` words by the sum of those before it.
    fn scan(&self, words: &wgpu::Buffer, len: usize) -> Result<()> {
        const PER_THREAD: usize = 8;
        let groups = len.div_ceil(ITEM_THREADS * PER_THREAD);
        let totals = self.gpu.allocate(4 * groups)?;
        for finds_totals in [true, false].into_iter().skip(usize::from(groups == 1)) {
            (self.gpu.dispatch(Shader::Scan, &[self.gpu.can.subgroups_constant()]))
                .with("THREADS", ITEM_THREADS)
                .with("PER_THREAD", PER_THREAD)
                .with("TOTALS", finds_totals)
                .write(1, Window::of(words, 4, 0..len))
                .write(2, Window::of(&totals, 4, 0..groups))
                .run(groups, &[len as u32])?;
        }
        Ok(())
    }

    /// Counts every row. A panel is halved until its tasks fit.
    fn count_panels(&self) -> Result<Vec<Panel>> {
        if self.a.nnz == 0 || self.b.nnz == 0 {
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

    fn count(&self) -> Result<u64> {
        Ok(self.count_panels()?.iter().map(Panel::entries).sum())
    }

    fn multiply(&self) -> Result<Output> {
        let panels = self.count_panels()?;
        let entries = panels.iter().map(Panel::entries).sum();
        check_entries("the product", entries)?;
        let nnz = entries as usize;
        let out = Output {
            nnz,
            offsets: self.gpu.allocate(8 * (self.a.rows + 1))?,
            columns: self.gpu.allocate(4 * nnz)?,
            values: self.gpu.allocate(self.dtype.size() * nnz)?,
        };
        if nnz == 0 {
            self.gpu.clear(&out.offsets);
            return Ok(out);
        }
        let mut base = 0;
        for panel in panels {
            panel.fill(self, &out, base)?;
            base += panel.entries() as usize;
        }
        Ok(out)
    }
}

fn check_filter(filter: &Filter<'_, Wgpu>) -> Result<()> {
    if filter.by_place() || filter.keep_above.is_some() || filter.top_k.is_some() {
        return Err(Error::Unsupported("this SpGEMM filter on this backend".into()));
    }
    Ok(())
}

impl SpgemmOps for Wgpu {
    type SpgemmPlan = ();

    fn plan_spgemm<T: Element>(
        &self,
        _: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
    ) -> Result<()> {
        Err(Error::Unsupported("SpGEMM plans on this backend".into()))
    }

    fn refill_spgemm<T: Element>(
        &self,
        _: &mut (),
        _: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
        _: &mut Self::Memory<T>,
    ) -> Result<()> {
        Err(Error::Unsupported("SpGEMM plans on this backend".into()))
    }

    fn transpose_pattern(&self, _: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        Err(Error::Unsupported("CSR transposes on this backend".into()))
    }

    fn gather<T: Element>(
        &self,
        _: &Self::Memory<T>,
        _: &Self::Memory<u64>,
        _: &mut Self::Memory<T>,
        _: usize,
    ) -> Result<()> {
        Err(Error::Unsupported("CSR transposes on this backend".into()))
    }

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        check_filter(&call.filter)?;
        Product::new(&self.0, &call, 0.0)?.count()
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        check_filter(&call.filter)?;
        let product = Product::new(&self.0, &call, call.filter.drop_tolerance)?;
        let Output { nnz, offsets, columns, values } = product.multiply()?;
        self.flush()?;
        Ok(CsrBuffers { nnz, offsets, columns, values })
    }
}
