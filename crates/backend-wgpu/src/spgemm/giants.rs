//! Rows that are too much for a workgroup. `spgemm/giant_walk.wgsl` spreads their products over the
//! device and sums them in slots, and `spgemm/giant_drain.wgsl` counts or writes those.

use std::ops::Range;

use sparsefuse_core::{Algorithm, Result};
use sparsefuse_ops_sparse::schedule::row_chunks;
use sparsefuse_shaders::Shader;

use super::bins::{PRODUCT_WORK, Task};
use super::sink::{Sink, Target};
use super::{Product, totals};
use crate::buffer::WgpuBuffer;
use crate::capabilities::sum_size;
use crate::commands::{Dispatch, ITEM_THREADS, Window};

const SLOTS_PER_THREAD: usize = 4;
const WINDOW: usize = SLOTS_PER_THREAD * ITEM_THREADS;
/// Clearing and reading this many slots takes as long as ESC takes for one product.
pub(super) const SLOTS_PER_PRODUCT: usize = 256;
/// A workgroup takes about as long over this many entries of A, or this many products, as the giants'
/// further dispatches do.
const LEAST_ENTRIES: usize = 512;
pub(super) const HEAVY_COST: usize = 1 << 17;
const LONG_B_ROW: usize = 64;
const GROUPS_PER_CORE: usize = 8;
/// Slots take their atomics in the device's cache while they fit it.
const BATCH_BYTES: usize = 32 << 20;
/// A workgroup's share stays within the limit that lavapipe puts on a thread's loops.
const LARGEST_SHARE: usize = 1 << 17;

/// Which rows are giants: see `Params` in `spgemm/measure.wgsl`.
pub(super) struct Limits {
    pub(super) most_entries: usize,
    pub(super) heavy_entries: usize,
    pub(super) most_slots: usize,
    /// No panel has more giants.
    pub(super) most_giants: usize,
}

impl Limits {
    pub(super) fn new(product: &Product<'_>) -> Self {
        let Product { gpu, a, b, budget, algorithm, width, .. } = *product;
        let heavy_entries = a.nnz / gpu.can.cores;
        if algorithm == Algorithm::Esc {
            return Self { most_entries: 0, heavy_entries, most_slots: 0, most_giants: 0 };
        }
        let bytes = (budget / 4 * 3).min(gpu.can.binding_bytes);
        let most_slots = bytes / slot_bytes(product, true) / WINDOW * WINDOW;
        let dense_entries = match product.filters.is_masked() {
            true => 0,
            false if width <= most_slots => width / SLOTS_PER_PRODUCT,
            false => usize::MAX,
        };
        // Among many rows of its length, a row keeps no core waiting. It takes more of them if the
        // rows of B are too short to fill a workgroup's turns.
        let rows_per_core = if b.nnz >= LONG_B_ROW * b.rows { 1 } else { 4 };
        let most_entries = (heavy_entries / rows_per_core).max(LEAST_ENTRIES).max(dense_entries);
        let most_entries = most_entries.min(product.bins.task_limits()[0] as usize);
        let most_giants = a.nnz / (most_entries.min(heavy_entries) + 1);
        Self { most_entries, heavy_entries, most_slots, most_giants }
    }
}

/// An exponent and a sum in fixed point, or only a mark.
fn slot_bytes(product: &Product<'_>, sums: bool) -> usize {
    if sums { 8 + sum_size(product.dtype) } else { 4 }
}

/// `Giant` of `spgemm/giant.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Giant {
    task: Task,
    first_tile: u32,
    first_window: u32,
}

/// The giant rows of a panel.
pub(super) struct Giants {
    panel_rows: Range<usize>,
    /// In order, and then one that holds the totals.
    list: Vec<Giant>,
    device_list: WgpuBuffer,
    tile_starts: WgpuBuffer,
    window_counts: WgpuBuffer,
}

impl Giants {
    pub(super) fn new(
        product: &Product<'_>,
        panel_rows: Range<usize>,
        mut tasks: Vec<Task>,
    ) -> Result<Self> {
        tasks.sort_unstable_by_key(|task| task.row);
        let tiles = totals(tasks.iter().map(|it| it.entries().div_ceil(ITEM_THREADS as u32)));
        let windows = totals(tasks.iter().map(|it| (it.high - it.low) / WINDOW as u32 + 1));
        let (gpu, count) = (product.gpu, tasks.len());
        tasks.push(Task { row: u32::MAX, ..Task::default() });
        let list: Vec<_> = (tasks.into_iter().zip(&tiles).zip(&windows))
            .map(|((task, &tile), &window)| Giant {
                task,
                first_tile: tile as u32,
                first_window: window as u32,
            })
            .collect();
        let tiles = tiles[count] as usize;
        let giants = Self {
            panel_rows,
            device_list: gpu.upload(bytemuck::cast_slice(&list))?,
            list,
            tile_starts: gpu.allocate(4 * (tiles + 1))?,
            window_counts: gpu.allocate(4 * windows[count] as usize)?,
        };
        let (measure, sink) = giants.walker(product, false);
        measure.with("MEASURES", 1).run(tiles, &sink.after(&[0, count as u32]))?;
        gpu.scan(&giants.tile_starts, tiles + 1)?;
        Ok(giants)
    }

    /// Without `targets`, adds the entries of the panel's `rows` to their `counts`. With them, writes
    /// the entries at `base` plus the offsets that `counts` then holds.
    pub(super) fn run(
        &self,
        product: &Product<'_>,
        rows: &Range<usize>,
        counts: Window<'_>,
        targets: &[Target<'_>],
        base: usize,
    ) -> Result<()> {
        let gpu = product.gpu;
        let sums = !targets.is_empty() || product.filters.by_value();
        let window_bytes = WINDOW * slot_bytes(product, sums);
        let batches = self.batches(product, rows, window_bytes);
        let Some(most_windows) = batches.iter().map(|batch| self.windows(batch)).max() else {
            return Ok(());
        };
        let buffer = gpu.allocate(most_windows * window_bytes)?;
        for batch in batches {
            gpu.clear(&buffer);
            let (windows, work) = (self.windows(&batch), self.most_work(product, &batch));
            let slots = Window::of(&buffer, window_bytes, 0..windows);
            let head = [batch.start, batch.end, base].map(|word| word as u32);
            for adds in [false, true].into_iter().take(1 + usize::from(sums)) {
                let (walk, sink) = self.walker(product, sums);
                let groups = (GROUPS_PER_CORE * gpu.can.cores).max(work / LARGEST_SHARE);
                let walk = walk.with("ADDS", adds).write(8, slots).costing(work * PRODUCT_WORK);
                walk.run(groups, &sink.after(&head))?;
            }
            for target in targets.iter().map(Some).chain(targets.is_empty().then_some(None)) {
                let (mut drain, mut sink) = self.dispatch(product, Shader::GiantDrain, sums);
                if let Some(target) = target {
                    drain = target.bind(drain, &mut sink);
                }
                let all_windows = self.totals().first_window as usize;
                (drain.with("PER_THREAD", SLOTS_PER_THREAD))
                    .read(2, slots)
                    .write(3, Window::of(&self.window_counts, 4, 0..all_windows))
                    .write(4, counts)
                    .run(windows, &sink.after(&head))?;
            }
        }
        Ok(())
    }

    /// The giants among `rows`, in runs whose slots fit the budget and whose walk is short.
    fn batches(
        &self,
        product: &Product<'_>,
        rows: &Range<usize>,
        window_bytes: usize,
    ) -> Vec<Range<usize>> {
        let can = &product.gpu.can;
        let [first, end] = [rows.start, rows.end]
            .map(|row| self.list.partition_point(|it| (it.task.row as usize) < row));
        let most_bytes = BATCH_BYTES.min(product.budget / 2).min(can.binding_bytes);
        let most_work = can.dispatch_work / PRODUCT_WORK;
        // A giant costs its share of whichever limit it is nearer to.
        let work_of_window = most_work.div_ceil(most_bytes / window_bytes);
        let costs = totals((first..end).map(|index| {
            let giant = index..index + 1;
            let cost = self.most_work(product, &giant).max(self.windows(&giant) * work_of_window);
            cost.min(most_work) as u32
        }));
        row_chunks(&costs, most_work as u64).map(|it| first + it.start..first + it.end).collect()
    }

    fn totals(&self) -> Giant {
        self.list[self.list.len() - 1]
    }

    fn windows(&self, batch: &Range<usize>) -> usize {
        (self.list[batch.end].first_window - self.list[batch.start].first_window) as usize
    }

    /// A bound on the products and the tiles' own work. A row meets each entry of B at most once.
    fn most_work(&self, product: &Product<'_>, batch: &Range<usize>) -> usize {
        let entries = self.list[batch.clone()].iter().map(|it| it.task.entries() as usize);
        let products = |entries: usize| product.b.nnz.min(entries.saturating_mul(product.width));
        entries.map(|entries| products(entries) + entries + ITEM_THREADS).sum()
    }

    fn dispatch<'a>(
        &'a self,
        product: &Product<'a>,
        shader: Shader,
        sums: bool,
    ) -> (Dispatch<'a>, Sink) {
        let dispatch = (product.accumulating(shader, sums))
            .with("THREADS", ITEM_THREADS)
            .with("WINDOW", WINDOW)
            .with("PROBES", product.filters.is_masked())
            .read(1, Window::of(&self.device_list, size_of::<Giant>(), 0..self.list.len()));
        product.filters.bind(dispatch, &self.panel_rows, 0..product.filters.mask_len())
    }

    fn walker<'a>(&'a self, product: &Product<'a>, sums: bool) -> (Dispatch<'a>, Sink) {
        let (dispatch, sink) = self.dispatch(product, Shader::GiantWalk, sums);
        let tiles = self.totals().first_tile as usize;
        let dispatch = (product.bind_operands(dispatch))
            .with("LOG_THREADS", ITEM_THREADS.ilog2())
            .write(7, Window::of(&self.tile_starts, 4, 0..tiles + 1));
        (dispatch, sink)
    }
}
