//! A run of rows: measured, binned and counted with two read-backs, and later filled with none.

use std::ops::Range;

use sparsefuse_core::{Algorithm, DType, Result};
use sparsefuse_shaders::Shader;

use super::bins::{BINS, ESC_BIN, MERGE_BIN, Summary};
use super::esc::{Esc, EscRow};
use super::{Output, Product};
use crate::buffer::WgpuBuffer;
use crate::commands::{Dispatch, ITEM_THREADS, Window};
use crate::transfer::pieces;

/// The sizes of `Row` in `spgemm/bins.wgsl` and of `Task`.
const ROW_BYTES: usize = 28;
const TASK_BYTES: usize = 20;
/// What one product costs, in the multiply-adds of a dense kernel.
const PRODUCT_WORK: usize = 64;

/// The rows' bins and their summary, on the device and on the host.
struct Binning {
    buffer: WgpuBuffer,
    summary: Summary,
}

pub(super) struct Panel {
    rows: Range<usize>,
    records: WgpuBuffer,
    /// A word for each row, one for the total, and one for each window of a wide row.
    counts: WgpuBuffer,
    count_len: usize,
    binning: Binning,
    esc_rows: Vec<EscRow>,
}

impl Binning {
    /// Runs a shader that bins each row, and waits for its summary.
    fn new(
        product: &Product<'_>,
        shader: Shader,
        records: Window<'_>,
        run: impl FnOnce(Dispatch<'_>) -> Result<()>,
    ) -> Result<Self> {
        let buffer = product.gpu.allocate_zeroed(size_of::<Summary>())?;
        run(binner(product, shader, &buffer, records))?;
        let words = product.gpu.read::<u32>(&buffer, 0..size_of::<Summary>() / 4)?;
        Ok(Self { buffer, summary: bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words)) })
    }
}

fn binner<'a>(
    product: &Product<'a>,
    shader: Shader,
    summary: &'a wgpu::Buffer,
    records: Window<'a>,
) -> Dispatch<'a> {
    (product.gpu.dispatch(shader, &product.bins.constants()))
        .write(1, Window::of(summary, size_of::<Summary>(), 0..1))
        .write(2, records)
}

/// The offsets of `rows`, and the index of the first within their window.
fn offsets_window<'a>(offsets: &'a wgpu::Buffer, rows: &Range<usize>) -> (Window<'a>, u32) {
    let (window, lead) = Window::around(offsets, 8 * rows.start..8 * (rows.end + 1));
    (window, lead as u32 / 8)
}

fn measure(product: &Product<'_>, rows: &Range<usize>, records: Window<'_>) -> Result<Binning> {
    let Product { a, b, algorithm, .. } = *product;
    let (a_offsets, first_row) = offsets_window(a.offsets, rows);
    let unless_esc =
        |buffer, size, len| (algorithm != Algorithm::Esc).then(|| Window::of(buffer, size, 0..len));
    // About two entries for each thread, so that long rows spread over many workgroups.
    let block = (2 * ITEM_THREADS * a.rows).div_ceil(a.nnz).min(ITEM_THREADS);
    let [most_entries, most_products] = product.bins.task_limits();
    let most_windows = (product.window_len(TASK_BYTES) as u32).min(1 << 15);
    let params = [
        rows.len() as u32,
        block as u32,
        first_row,
        algorithm as u32,
        most_entries,
        most_products,
        most_windows,
    ];
    Binning::new(product, Shader::Measure, records, |dispatch| {
        dispatch
            .with("THREADS", ITEM_THREADS)
            .read(3, a_offsets)
            .read(4, unless_esc(a.columns, 4, a.nnz))
            .read(5, unless_esc(b.offsets, 8, b.rows + 1))
            .read(6, unless_esc(b.columns, 4, b.nnz))
            .run(rows.len().div_ceil(block), &params)
    })
}

impl Panel {
    pub(super) fn most_rows(product: &Product<'_>) -> usize {
        product.window_len(ROW_BYTES).min(1 << 22)
    }

    pub(super) fn entries(&self) -> u64 {
        bytemuck::cast(self.binning.summary.entries)
    }

    /// Counts the entries of `rows`, unless their windows need more scratch than they may have.
    pub(super) fn count(product: &Product<'_>, rows: Range<usize>) -> Result<Option<Self>> {
        let gpu = product.gpu;
        let records = gpu.allocate(rows.len() * ROW_BYTES)?;
        let binning = measure(product, &rows, Window::of(&records, ROW_BYTES, 0..rows.len()))?;
        let windows = binning.summary.windows as usize;
        let bindable = gpu.can.binding_bytes / TASK_BYTES - rows.len();
        if windows > bindable.min(product.budget / TASK_BYTES) && rows.len() > 1 {
            return Ok(None);
        }
        let count_len = rows.len() + 1 + windows;
        let counts = gpu.allocate_zeroed(4 * count_len)?;
        let mut panel = Self { rows, records, counts, count_len, binning, esc_rows: Vec::new() };

        if panel.binning.summary.start(BINS) > panel.binning.summary.start(MERGE_BIN) {
            let tasks = panel.list_tasks(product, None)?;
            panel.accumulate(product, &tasks, None)?;
        }
        panel.tally(product)?;
        if panel.binning.summary.tasks[ESC_BIN] > 0 {
            panel.esc_rows = panel.find_esc_rows(product)?;
            Esc::new(product, panel.row_counts(), None).run(&panel.esc_rows)?;
            panel.tally(product)?;
        }
        Ok(Some(panel))
    }

    /// Writes the rows' offsets and entries, which follow `base` entries of earlier panels.
    pub(super) fn fill(&self, product: &Product<'_>, out: &Output, base: usize) -> Result<()> {
        product.scan(&self.counts, self.rows.len() + 1)?;
        let tasks = self.list_tasks(product, Some((out, base)))?;
        let own = base..base + self.entries() as usize;
        let windows: Vec<_> = (product.windows(out.nnz))
            .filter(|window| window.start < own.end && own.start < window.end)
            .collect();
        if own.is_empty() {
            return Ok(());
        }
        for window in &windows {
            self.accumulate(product, &tasks, Some((out, window)))?;
        }
        Esc::new(product, self.row_counts(), Some((out, base, &windows))).run(&self.esc_rows)
    }

    fn records(&self) -> Window<'_> {
        Window::of(&self.records, ROW_BYTES, 0..self.rows.len())
    }

    fn row_counts(&self) -> Window<'_> {
        Window::of(&self.counts, 4, 0..self.count_len)
    }

    fn task_window<'a>(&self, tasks: &'a wgpu::Buffer) -> Window<'a> {
        Window::of(tasks, TASK_BYTES, 0..self.binning.summary.start(BINS).max(1))
    }

    fn tally(&mut self, product: &Product<'_>) -> Result<()> {
        let params = [self.rows.len() as u32, product.filters().into()];
        self.binning = Binning::new(product, Shader::Tally, self.records(), |dispatch| {
            dispatch.write(3, self.row_counts()).run_items(self.rows.len(), &params)
        })?;
        Ok(())
    }

    /// Lists the tasks of the latest binning, which can be done once.
    fn list_tasks(
        &self,
        product: &Product<'_>,
        placing: Option<(&Output, usize)>,
    ) -> Result<WgpuBuffer> {
        let summary = &self.binning.summary;
        let tasks = product.gpu.allocate(summary.start(BINS) * TASK_BYTES)?;
        let mut dispatch = binner(product, Shader::Assign, &self.binning.buffer, self.records())
            .with("LISTING", 1)
            .write(3, self.task_window(&tasks));
        let mut params = vec![self.rows.len() as u32, 0, 0];
        if let Some((out, base)) = placing {
            let (offsets, first_row) = offsets_window(&out.offsets, &self.rows);
            dispatch = dispatch.with("PLACING", 1).read(4, self.row_counts()).write(5, offsets);
            params[1..].copy_from_slice(&[base as u32, first_row]);
        }
        params.extend((0..BINS).map(|bin| summary.start(bin) as u32));
        dispatch.run_items(self.rows.len() + 1, &params)?;
        Ok(tasks)
    }

    fn find_esc_rows(&self, product: &Product<'_>) -> Result<Vec<EscRow>> {
        const TASK_WORDS: usize = TASK_BYTES / 4;
        let tasks = self.list_tasks(product, None)?;
        let len = self.binning.summary.tasks[ESC_BIN] as usize;
        let words = product.gpu.read::<u32>(&tasks, 0..len * TASK_WORDS)?;
        let tasks = words.as_chunks::<TASK_WORDS>().0.iter();
        let mut rows: Vec<_> =
            tasks.map(|&[start, end, _, _, row]| EscRow { row, entries: start..end }).collect();
        rows.sort_unstable_by_key(|row| row.row);
        Ok(rows)
    }

    /// Runs each bin's accumulator, to count or to write one window of the result.
    fn accumulate(
        &self,
        product: &Product<'_>,
        tasks: &wgpu::Buffer,
        target: Option<(&Output, &Range<usize>)>,
    ) -> Result<()> {
        let Product { gpu, a, b, .. } = *product;
        let summary = &self.binning.summary;
        let sums = target.is_some() || product.filters();
        // The structure alone is the same for every type, so one pipeline serves them all.
        let element = if sums { product.element.clone() } else { gpu.can.element(DType::F32)? };
        let [a_columns, a_values] = product.entries(a, &(0..a.nnz));
        let [b_columns, b_values] = product.entries(b, &(0..b.nnz));
        let window = target.map_or(0..0, |(_, window)| window.clone());
        let [least_low, least_high] = product.least_kept_words();
        for bin in (MERGE_BIN..BINS).filter(|&bin| summary.tasks[bin] > 0) {
            let accumulator = product.bins.accumulator(bin, target.is_none());
            let work = (summary.most_cost[bin] as usize).max(16) * PRODUCT_WORK;
            let per_dispatch =
                (gpu.can.dispatch_work / work).clamp(gpu.can.cores, gpu.can.most_groups());
            for slice in pieces(summary.start(bin)..summary.start(bin + 1), per_dispatch) {
                let constants =
                    [&element[..], &accumulator.constants, &[gpu.can.subgroups_constant()]];
                let dispatch = (gpu.dispatch(accumulator.shader, &constants.concat()))
                    .with("SUMS", sums)
                    .with("FILTERS", product.filters())
                    .read(1, self.task_window(tasks))
                    .read(2, a_columns)
                    .read(3, Window::of(b.offsets, 8, 0..b.rows + 1))
                    .read(4, b_columns)
                    .read(5, a_values)
                    .read(6, b_values);
                let dispatch = match target {
                    Some((out, window)) => product.writing(dispatch, out, window),
                    None => dispatch.write(7, self.row_counts()),
                };
                let head = [slice.start, slice.len(), window.start, window.len(), 0]
                    .map(|word| word as u32);
                dispatch.costing(slice.len() * work).run(
                    slice.len().div_ceil(accumulator.tasks_per_group),
                    &[&head[..], &[least_low, least_high]].concat(),
                )?;
            }
        }
        Ok(())
    }
}
