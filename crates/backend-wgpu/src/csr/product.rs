//! The dispatches of `csr/product.wgsl`.
//!
//! Mostly one does it all. Long rows and further windows need a binding that the epilogue leaves no
//! room for, so then the sums go to scratch and `gemm/reduce.wgsl` finishes them.

use std::ops::Range;

use sparsefuse_core::Result;
use sparsefuse_shaders::Shader;

use super::entry_windows;
use crate::capabilities::sum_size;
use crate::commands::{Dispatch, ITEM_THREADS, Window};
use crate::device::Gpu;
use crate::gemm::{Finishing, Params};
use crate::spgemm::{Csr, offsets_window};
use crate::strided::{Extent, Strided, blocks, excess};

/// What a product with a gathered element costs, in the multiply-adds of a dense product.
const GATHER_COST: usize = 64;

/// A call without its types.
pub(super) struct Product<'a> {
    pub(super) a: Csr<'a>,
    /// No row is longer.
    pub(super) longest_row: usize,
    pub(super) x: Strided<'a>,
    pub(super) k: usize,
    pub(super) n: usize,
    pub(super) finishing: Finishing<'a>,
}

/// How threads share the rows. Each count is a power of two.
#[derive(Clone, Copy)]
struct Teams {
    /// Threads along a row of the output.
    strip: usize,
    /// Threads that take turns at a row's entries.
    lanes: usize,
    /// The entries of a chunk, and the chunks of one on the next level.
    radix: usize,
}

impl Teams {
    fn new(a: Csr<'_>, n: usize) -> Self {
        let typical_row = a.nnz.div_ceil(a.rows).next_power_of_two();
        let strip = n.div_ceil(4).min(32).next_power_of_two();
        let lanes = (typical_row / 4 / strip).clamp(1, 32 / strip);
        Self { strip, lanes, radix: (2 * typical_row).clamp(32, 256).max(8 * lanes) }
    }

    fn groups(self, items: usize, n: usize) -> usize {
        (items * n.div_ceil(4 * self.strip)).div_ceil(ITEM_THREADS / self.strip / self.lanes)
    }

    /// The chunks of `entries` on each level that a row of `longest` uses.
    fn levels(self, entries: usize, longest: usize) -> impl Iterator<Item = usize> {
        let spans =
            std::iter::successors(Some(self.radix), move |span| span.checked_mul(self.radix));
        spans
            .take_while(move |span| longest.min(entries) / span >= 2)
            .map(move |span| entries / span)
    }
}

/// The rows and columns of the output that some dispatches fill.
struct Block {
    rows: Range<usize>,
    columns: Range<usize>,
    params: Params,
}

impl Product<'_> {
    pub(super) fn launch(&self, gpu: &Gpu) -> Result<()> {
        let teams = Teams::new(self.a, self.n);
        for (start, extent) in
            blocks([1, self.a.rows, self.n], |step| self.overflow(gpu, teams, step))
        {
            self.launch_block(gpu, teams, start, extent)?;
        }
        Ok(())
    }

    fn quad_bytes(&self) -> usize {
        4 * sum_size(self.finishing.dtype)
    }

    fn is_written(&self, buffer: &wgpu::Buffer) -> bool {
        buffer == self.finishing.out.buffer
    }

    /// The axis of the output to shorten, if a block of this extent passes a limit.
    fn overflow(&self, gpu: &Gpu, teams: Teams, step @ [_, m, n]: Extent) -> Option<usize> {
        let (limit, entries) = (gpu.can.binding_bytes, self.a.nnz.min(gpu.can.window_len(8)));
        let most_quads = limit / self.quad_bytes();
        let chunks = 2 * entries / teams.radix;
        let is_too_wide = self.x.overflow([1, self.k.max(1), n], limit) == Some(2)
            || self.x.overflow([1, 1, n], limit / 2).is_some()
            || chunks.saturating_mul(n.div_ceil(4)) > most_quads
            || entries.saturating_mul(n) > gpu.can.dispatch_work / GATHER_COST;
        (is_too_wide && n > 1)
            .then_some(2)
            .or_else(|| self.finishing.overflow(step, limit, |buffer| self.is_written(buffer)))
            .or_else(|| excess([1, m, n.div_ceil(4)], most_quads.min(gpu.can.most_groups())))
    }

    fn launch_block(&self, gpu: &Gpu, teams: Teams, start: Extent, extent: Extent) -> Result<()> {
        let ([_, first_row, first_column], [_, m, n]) = (start, extent);
        let mut params = self.finishing.params(extent);
        params.tiles = [teams.lanes.ilog2(), teams.strip.ilog2()];
        params.split_chunks = teams.radix.ilog2();
        let terms =
            self.finishing.readable(gpu, start, extent, |buffer| self.is_written(buffer))?;
        let epilogue = self.finishing.epilogue(&terms, start, extent, &mut params);
        let block = Block {
            rows: first_row..first_row + m,
            columns: first_column..first_column + n,
            params,
        };

        let overflow =
            |[_, rows, _]: Extent| self.x.overflow([1, rows, n], gpu.can.binding_bytes).map(|_| 1);
        let x_windows = Vec::from_iter(
            blocks([1, self.k.max(1), 1], overflow)
                .map(|([_, first, _], [_, rows, _])| first..self.k.min(first + rows)),
        );
        let windows = Vec::from_iter(entry_windows(gpu, self.a.nnz));
        let inputs = [self.a.offsets, self.a.columns, self.a.values, self.x.buffer];
        if let ([entries], [x_rows]) = (&windows[..], &x_windows[..])
            && teams.levels(entries.len(), self.longest_row).next().is_none()
            && !inputs.into_iter().any(|buffer| self.is_written(buffer))
        {
            let (kernel, params) = self.kernel(gpu, &block, entries, x_rows)?;
            return epilogue.bind(kernel).run(teams.groups(m, n), params.words());
        }

        let quads = m * n.div_ceil(4);
        let scratch = gpu.allocate(quads * self.quad_bytes())?;
        let partials = Window::of(&scratch, self.quad_bytes(), 0..quads);
        for entries in &windows {
            for x_rows in &x_windows {
                self.add_window(gpu, teams, &block, entries, x_rows, partials)?;
            }
        }
        let reduce = gpu.dispatch(Shader::Reduce, &gpu.can.element(self.finishing.dtype)?);
        let params = Params { parts: 1, ..block.params };
        epilogue.bind(reduce.with("SIDES", 1)).read(1, partials).run_items(quads, params.words())
    }

    /// Adds the products of a window of entries with a window of x to `partials`.
    fn add_window(
        &self,
        gpu: &Gpu,
        teams: Teams,
        block: &Block,
        entries: &Range<usize>,
        x_rows: &Range<usize>,
        partials: Window<'_>,
    ) -> Result<()> {
        let (levels, n) =
            (Vec::from_iter(teams.levels(entries.len(), self.longest_row)), block.columns.len());
        let quads = (levels.iter().sum::<usize>() * n.div_ceil(4)).max(1);
        let scratch = gpu.allocate(quads * self.quad_bytes())?;
        let chunk_sums = Window::of(&scratch, self.quad_bytes(), 0..quads);
        for (level, &items) in levels.iter().chain([&block.rows.len()]).enumerate() {
            let (kernel, mut params) = self.kernel(gpu, block, entries, x_rows)?;
            params.factors[2][2..]
                .copy_from_slice(&[level as u32, (entries.start + x_rows.start > 0).into()]);
            let kernel =
                kernel.with("PARTIAL", 1).with("LONG", 1).with("CHUNKS", level < levels.len());
            kernel
                .write(8, partials)
                .write(9, chunk_sums)
                .run(teams.groups(items, n), params.words())?;
        }
        Ok(())
    }

    /// The shader with its matrix and x bound.
    fn kernel<'a>(
        &'a self,
        gpu: &'a Gpu,
        &Block { ref rows, ref columns, mut params }: &Block,
        entries: &Range<usize>,
        x_rows: &Range<usize>,
    ) -> Result<(Dispatch<'a>, Params)> {
        let (dtype, n) = (self.finishing.dtype, columns.len());
        let x = self.x.from([0, x_rows.start, columns.start]);
        let quads = x.widened(4 * x.size, n);
        let bound = (!x_rows.is_empty()).then(|| match quads {
            Some(quads) => quads.bind([1, x_rows.len(), n / 4]),
            None => x.bind([1, x_rows.len(), n]),
        });
        let (offsets, lead) = offsets_window(self.a.offsets, rows);
        params.factors = [
            bound.map_or([0; 4], |(_, at)| at),
            [lead, entries.start as u32, entries.len() as u32, 0],
            [x_rows.start as u32, x_rows.len() as u32, 0, 0],
        ];
        let kernel = gpu
            .dispatch(Shader::CsrProduct, &gpu.can.element(dtype)?)
            .with("THREADS", ITEM_THREADS)
            .with("SIDES", 1)
            .with("X_QUADS", quads.is_some())
            .with("X_COLUMNS", if n == 1 { 1 } else { 4 })
            .read(1, offsets)
            .read(2, Window::of(self.a.columns, 4, entries.clone()))
            .read(3, Window::of(self.a.values, dtype.size(), entries.clone()))
            .read(7, bound.map(|(window, _)| window));
        Ok((kernel.costing(entries.len() * n * GATHER_COST), params))
    }
}
