//! A run of rows: measured, binned and counted with two read-backs, and later filled with none.

use std::ops::Range;

use sparsefuse_core::{Algorithm, Result};
use sparsefuse_shaders::Shader;

use super::bins::{BINS, ESC_BIN, MERGE_BIN, PRODUCT_WORK, Summary, Task};
use super::esc::{Esc, EscRow, Tape};
use super::giants::{Giants, HEAVY_COST, Limits, SLOTS_PER_PRODUCT};
use super::sink::Target;
use super::{Product, offsets_window};
use crate::buffer::WgpuBuffer;
use crate::commands::{Dispatch, ITEM_THREADS, Window};
use crate::transfer::pieces;

/// The size of `Row` in `spgemm/bins.wgsl`.
const ROW_BYTES: usize = 28;
const TASK_BYTES: usize = size_of::<Task>();

/// The rows' bins and their summary, on the device and on the host.
struct Binning {
    buffer: WgpuBuffer,
    summary: Summary,
    giants: Vec<Task>,
}

pub(super) struct Panel {
    rows: Range<usize>,
    records: WgpuBuffer,
    /// A word for each row, one for the total, and one for each window of a wide row.
    counts: WgpuBuffer,
    count_len: usize,
    binning: Binning,
    giants: Option<Giants>,
    esc_rows: Vec<EscRow>,
    tape: Tape,
}

/// A counted panel whose tasks know where their entries go.
pub(super) struct Placed {
    panel: Panel,
    tasks: WgpuBuffer,
    /// The entries of earlier panels.
    base: usize,
}

impl Placed {
    pub(super) fn rows(&self) -> &Range<usize> {
        &self.panel.rows
    }

    pub(super) fn entries(&self) -> Range<usize> {
        self.base..self.base + self.panel.entries() as usize
    }

    /// Where each row starts among the panel's entries.
    pub(super) fn offsets(&self) -> Window<'_> {
        self.panel.row_counts()
    }

    /// Writes the entries of `rows`, which count from the panel's first. Filling every row needs no wait.
    pub(super) fn fill(
        &self,
        product: &Product<'_>,
        targets: &[Target<'_>],
        rows: Range<usize>,
    ) -> Result<()> {
        let panel = &self.panel;
        if targets.is_empty() {
            return Ok(());
        }
        for target in targets {
            panel.accumulate(product, &self.tasks, Some(target), &rows)?;
        }
        if let Some(giants) = &panel.giants {
            giants.run(product, &rows, self.offsets(), targets, self.base)?;
        }
        let [first, end] = [rows.start, rows.end]
            .map(|row| panel.esc_rows.partition_point(|it| (it.row as usize) < row));
        let tape =
            if end - first == panel.esc_rows.len() { panel.tape.clone() } else { Tape::new() };
        let esc = Esc::new(product, &panel.rows, self.offsets(), tape);
        esc.writing(targets, self.base).run(&panel.esc_rows[first..end]).map(drop)
    }
}

impl Binning {
    /// Runs a shader that bins each row, and waits for its summary.
    fn new(
        product: &Product<'_>,
        shader: Shader,
        records: Window<'_>,
        most_giants: usize,
        run: impl FnOnce(Dispatch<'_>) -> Result<()>,
    ) -> Result<Self> {
        // A binding holds at least one element of its array.
        let bytes = size_of::<Summary>() + most_giants.max(1) * TASK_BYTES;
        let buffer = product.gpu.allocate_zeroed(bytes)?;
        run(binner(product, shader, &buffer, records))?;
        let words = product.gpu.read::<u32>(&buffer, 0..bytes / 4)?;
        let (summary, giants) = words.split_at(size_of::<Summary>() / 4);
        let summary: Summary = bytemuck::cast_slice(summary)[0];
        let giants =
            bytemuck::cast_slice::<_, Task>(giants).iter().take(summary.giant_count as usize);
        Ok(Self { buffer, summary, giants: giants.copied().collect() })
    }
}

fn binner<'a>(
    product: &Product<'a>,
    shader: Shader,
    summary: &'a wgpu::Buffer,
    records: Window<'a>,
) -> Dispatch<'a> {
    (product.gpu.dispatch(shader, &product.bins.constants()))
        .write(1, Window::of(summary, 1, 0..summary.size() as usize))
        .write(2, records)
}

fn measure(product: &Product<'_>, rows: &Range<usize>, records: Window<'_>) -> Result<Binning> {
    let Product { a, b, algorithm, .. } = *product;
    let (a_offsets, first_row) = offsets_window(a.offsets, rows);
    let unless_esc =
        |buffer, size, len| (algorithm != Algorithm::Esc).then(|| Window::of(buffer, size, 0..len));
    // About two entries for each thread, so that long rows spread over many workgroups.
    let block = (2 * ITEM_THREADS * a.rows).div_ceil(a.nnz).min(ITEM_THREADS);
    let (limits, [_, most_products]) = (Limits::new(product), product.bins.task_limits());
    let most_windows = (product.gpu.can.window_len(TASK_BYTES) as u32).min(1 << 15);
    let mask = product.filters.mask_offsets(rows);
    let params = [
        rows.len() as u32,
        block as u32,
        first_row,
        algorithm as u32,
        limits.most_entries as u32,
        most_products,
        most_windows,
        mask.map_or(0, |(_, first_row)| first_row),
        limits.heavy_entries as u32,
        HEAVY_COST as u32,
        product.width as u32,
        limits.most_slots as u32,
    ];
    let most_giants = limits.most_giants.min(rows.len());
    Binning::new(product, Shader::Measure, records, most_giants, |dispatch| {
        dispatch
            .with("SLOTS_PER_PRODUCT", SLOTS_PER_PRODUCT)
            .with("THREADS", ITEM_THREADS)
            .with("MASKED", mask.is_some())
            .read(9, mask.map(|(offsets, _)| offsets))
            .read(3, a_offsets)
            .read(4, unless_esc(a.columns, 4, a.nnz))
            .read(5, unless_esc(b.offsets, 8, b.rows + 1))
            .read(6, unless_esc(b.columns, 4, b.nnz))
            .run(rows.len().div_ceil(block), &params)
    })
}

impl Panel {
    pub(super) fn most_rows(product: &Product<'_>) -> usize {
        product.gpu.can.window_len(ROW_BYTES).min(1 << 22)
    }

    pub(super) fn entries(&self) -> u64 {
        bytemuck::cast(self.binning.summary.entries)
    }

    /// Counts the entries of `rows`, unless they are too much for one panel.
    pub(super) fn count(product: &Product<'_>, rows: Range<usize>) -> Result<Option<Self>> {
        let gpu = product.gpu;
        let records = gpu.allocate(rows.len() * ROW_BYTES)?;
        let mut binning = measure(product, &rows, Window::of(&records, ROW_BYTES, 0..rows.len()))?;
        let windows = binning.summary.windows as usize;
        let bindable = gpu.can.binding_bytes / TASK_BYTES - rows.len();
        if windows > bindable.min(product.budget / TASK_BYTES) && rows.len() > 1 {
            return Ok(None);
        }
        let giants = Some(std::mem::take(&mut binning.giants)).filter(|tasks| !tasks.is_empty());
        let giants = giants.map(|tasks| Giants::new(product, rows.clone(), tasks)).transpose()?;
        let count_len = rows.len() + 1 + windows;
        let counts = gpu.allocate_zeroed(4 * count_len)?;
        let mut panel = Self {
            rows,
            records,
            counts,
            count_len,
            binning,
            giants,
            esc_rows: Vec::new(),
            tape: Tape::new(),
        };

        if let Some(giants) = &panel.giants {
            giants.run(product, &(0..panel.rows.len()), panel.row_counts(), &[], 0)?;
        }
        if panel.binning.summary.start(BINS) > panel.binning.summary.start(MERGE_BIN) {
            let tasks = panel.list_tasks(product, None)?;
            panel.accumulate(product, &tasks, None, &(0..panel.rows.len()))?;
        }
        panel.tally(product)?;
        if panel.binning.summary.tasks[ESC_BIN] > 0 {
            panel.esc_rows = panel.find_esc_rows(product)?;
            panel.tape = Esc::new(product, &panel.rows, panel.row_counts(), Tape::new())
                .run(&panel.esc_rows)?;
            panel.tally(product)?;
        }
        // Only under `top_k` can a result be made from more entries than a word counts.
        let too_many = product.filters.top_k().is_some() && panel.entries() > u32::MAX.into();
        Ok((!too_many).then_some(panel))
    }

    pub(super) fn read_counts(&self, product: &Product<'_>) -> Result<Vec<u32>> {
        product.gpu.read(&self.counts, 0..self.rows.len())
    }

    /// Places the rows after `base` entries, and writes their part of the result's `offsets`.
    pub(super) fn place(
        self,
        product: &Product<'_>,
        base: usize,
        offsets: Option<&wgpu::Buffer>,
    ) -> Result<Placed> {
        product.gpu.scan(&self.counts, self.rows.len() + 1)?;
        Ok(Placed { tasks: self.list_tasks(product, Some((base, offsets)))?, panel: self, base })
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
        let params = [self.rows.len() as u32, product.filters.drops().into()];
        self.binning = Binning::new(product, Shader::Tally, self.records(), 0, |dispatch| {
            dispatch.write(3, self.row_counts()).run_items(self.rows.len(), &params)
        })?;
        Ok(())
    }

    /// Lists the tasks of the latest binning, which can be done once.
    fn list_tasks(
        &self,
        product: &Product<'_>,
        placing: Option<(usize, Option<&wgpu::Buffer>)>,
    ) -> Result<WgpuBuffer> {
        let summary = &self.binning.summary;
        let tasks = product.gpu.allocate(summary.start(BINS) * TASK_BYTES)?;
        let mut dispatch = binner(product, Shader::Assign, &self.binning.buffer, self.records())
            .with("LISTING", 1)
            .write(3, self.task_window(&tasks));
        let mut params = vec![self.rows.len() as u32, 0, 0];
        if let Some((base, offsets)) = placing {
            dispatch = dispatch.with("PLACING", 1).read(4, self.row_counts());
            params[1] = base as u32;
            if let Some((offsets, first_row)) = offsets.map(|it| offsets_window(it, &self.rows)) {
                dispatch = dispatch.with("OFFSETS", 1).write(5, offsets);
                params[2] = first_row;
            }
        }
        params.extend((0..BINS).map(|bin| summary.start(bin) as u32));
        dispatch.run_items(self.rows.len() + 1, &params)?;
        Ok(tasks)
    }

    fn find_esc_rows(&self, product: &Product<'_>) -> Result<Vec<EscRow>> {
        let tasks = self.list_tasks(product, None)?;
        let len = self.binning.summary.tasks[ESC_BIN] as usize;
        let words = product.gpu.read::<u32>(&tasks, 0..len * TASK_BYTES / 4)?;
        let tasks = bytemuck::cast_slice::<_, Task>(&words).iter();
        let mut rows: Vec<_> =
            tasks.map(|it| EscRow { row: it.row, entries: it.a_start..it.a_end }).collect();
        rows.sort_unstable_by_key(|row| row.row);
        Ok(rows)
    }

    /// Runs each bin's accumulator, to count or to write one window of the result.
    fn accumulate(
        &self,
        product: &Product<'_>,
        tasks: &wgpu::Buffer,
        target: Option<&Target<'_>>,
        rows: &Range<usize>,
    ) -> Result<()> {
        let (gpu, summary) = (product.gpu, &self.binning.summary);
        let sums = target.is_some() || product.filters.by_value();
        // Each dispatch ends with its longest task alone, so a bin is cut only if it must be.
        let is_short = summary.total_cost() <= (gpu.can.dispatch_work / PRODUCT_WORK) as u64;
        for bin in (MERGE_BIN..BINS).filter(|&bin| summary.tasks[bin] > 0) {
            let accumulator = product.bins.accumulator(bin, target.is_none(), sums);
            let work = (summary.most_cost[bin] as usize).max(16) * PRODUCT_WORK;
            let fitting = if is_short { usize::MAX } else { gpu.can.dispatch_work / work };
            let per_dispatch = fitting.clamp(gpu.can.cores, gpu.can.most_groups());
            for slice in pieces(summary.start(bin)..summary.start(bin + 1), per_dispatch) {
                let mut dispatch = product.accumulating(accumulator.shader, sums);
                dispatch.constants.extend(&accumulator.constants);
                let dispatch = product.bind_operands(dispatch.read(1, self.task_window(tasks)));
                let (dispatch, mut sink) =
                    product.filters.bind(dispatch, &self.rows, 0..product.filters.mask_len());
                let dispatch = match target {
                    Some(target) => target.bind(dispatch, &mut sink),
                    None => dispatch.write(7, self.row_counts()),
                };
                let head =
                    [slice.start, slice.len(), rows.start, rows.len()].map(|word| word as u32);
                let groups = slice.len().div_ceil(accumulator.tasks_per_group);
                dispatch.costing(slice.len() * work).run(groups, &sink.after(&head))?;
            }
        }
        Ok(())
    }
}
