//! Expand, sort, compress: the accumulator that takes any row and operands of any size.
//!
//! The rows' products form one stream, cut into batches that fit the budget. The host learns only
//! how many products each entry of A has. A row that runs past its batch is compressed and carried
//! into the next, and one whose carry outgrows a binding is done again in ranges of columns.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use sparsefuse_core::Result;
use sparsefuse_shaders::{Constant, Shader};

use super::sink::{Sink, Target};
use super::{Product, totals};
use crate::buffer::WgpuBuffer;
use crate::capabilities::sum_size;
use crate::commands::{Dispatch, Window};
use crate::device::Gpu;
use crate::transfer::pieces;

const NO_ROW: u32 = u32::MAX;
const SORT_WAYS: usize = 4;
const FAN_IN: usize = 64;
/// Keeps a batch's dispatches short.
pub(super) const MOST_ITEMS: usize = 1 << 24;

pub(super) struct EscRow {
    /// Its index in the panel.
    pub(super) row: u32,
    pub(super) entries: Range<u32>,
}

/// What ESC read back, in order. A later run on the same rows plays it back instead of waiting.
pub(super) type Tape = Vec<Arc<[u32]>>;

pub(super) struct Esc<'a> {
    product: &'a Product<'a>,
    panel_rows: &'a Range<usize>,
    counts: Window<'a>,
    /// Without any, rows are counted.
    targets: &'a [Target<'a>],
    /// The entries of earlier panels.
    base: usize,
    /// The size of `Item`, and of `Run` in `spgemm/esc_expand.wgsl`.
    item_bytes: usize,
    tape: Tape,
    played: usize,
}

/// The columns wanted of a row, and its entries in the columns before them.
struct Part {
    columns: RangeInclusive<u32>,
    placed: u32,
}

enum Outcome {
    /// With the number of entries in the last row.
    Done(u32),
    /// This row has too many entries to carry. About half of those met lie at or below the column.
    Outgrown { row: u32, column: u32 },
}

/// Entries of A, ready to expand.
struct Runs {
    len: usize,
    entries: WgpuBuffer,
    runs: WgpuBuffer,
    device_starts: WgpuBuffer,
    /// The products before each run, and then all of them.
    starts: Vec<u64>,
}

/// A list of `Item`s.
pub(super) struct Items {
    buffer: WgpuBuffer,
    size: usize,
    len: usize,
}

impl Items {
    pub(super) fn new(gpu: &Gpu, size: usize, len: usize) -> Result<Self> {
        Ok(Self { buffer: gpu.allocate(size * len)?, size, len })
    }

    pub(super) fn window(&self) -> Window<'_> {
        Window::of(&self.buffer, self.size, 0..self.len)
    }

    /// By row and then column. Ties keep their order.
    pub(super) fn sorted(mut self, gpu: &Gpu, constants: &[Constant]) -> Result<Self> {
        let mut merged = Self::new(gpu, self.size, self.len)?;
        for width in powers_below(SORT_WAYS, self.len) {
            gpu.dispatch(Shader::EscSort, constants)
                .with("WAYS", SORT_WAYS)
                .read(1, self.window())
                .write(2, merged.window())
                .run_items(self.len, &[self.len as u32, width])?;
            std::mem::swap(&mut self, &mut merged);
        }
        Ok(self)
    }
}

impl<'a> Esc<'a> {
    pub(super) fn new(
        product: &'a Product<'a>,
        panel_rows: &'a Range<usize>,
        counts: Window<'a>,
        tape: Tape,
    ) -> Self {
        let item_bytes = 8 + sum_size(product.dtype);
        Self { product, panel_rows, counts, targets: &[], base: 0, item_bytes, tape, played: 0 }
    }

    /// Writes entries instead of counting them. `counts` must then hold the rows' offsets.
    pub(super) fn writing(self, targets: &'a [Target<'a>], base: usize) -> Self {
        Self { targets, base, ..self }
    }

    fn read(&mut self, buffer: &wgpu::Buffer, words: Range<usize>) -> Result<Arc<[u32]>> {
        if self.played == self.tape.len() {
            self.tape.push(self.product.gpu.read(buffer, words)?.into());
        }
        self.played += 1;
        Ok(Arc::clone(&self.tape[self.played - 1]))
    }

    pub(super) fn run(mut self, mut rows: &[EscRow]) -> Result<Tape> {
        let whole = Part { columns: 0..=u32::MAX, placed: 0 };
        while let Outcome::Outgrown { row, column } = self.stream(rows, &whole)? {
            let index = rows.partition_point(|other| other.row < row);
            self.run_in_parts(&rows[index..=index], column)?;
            rows = &rows[index + 1..];
        }
        Ok(self.tape)
    }

    fn run_in_parts(&mut self, row: &[EscRow], first_cut: u32) -> Result<()> {
        let mut part = Part { columns: 0..=first_cut, placed: 0 };
        loop {
            match self.stream(row, &part)? {
                Outcome::Outgrown { column, .. } => part.columns = *part.columns.start()..=column,
                Outcome::Done(_) if *part.columns.end() == u32::MAX => return Ok(()),
                Outcome::Done(entries) => {
                    let columns = part.columns.end() + 1..=u32::MAX;
                    part = Part { columns, placed: part.placed + entries };
                }
            }
        }
    }

    fn stream(&mut self, rows: &[EscRow], part: &Part) -> Result<Outcome> {
        let Product { gpu, budget, .. } = *self.product;
        let most_items = (gpu.can.binding_bytes / self.item_bytes).min(MOST_ITEMS);
        // A quarter of the budget holds the runs, and the rest two lists of items and their places.
        let most_runs = (budget / 4 / (self.item_bytes + 20)).min(most_items);
        let batch = (budget / 4 * 3 / (2 * self.item_bytes + 4)).min(most_items / 2) as u64;

        let mut entries =
            rows.iter().flat_map(|it| it.entries.clone().map(|entry| [entry, it.row])).peekable();
        let (mut carry, mut last_count) = (None::<Items>, 0);
        while entries.peek().is_some() {
            let listed: Vec<_> = entries.by_ref().take(most_runs).collect();
            let runs = self.find_runs(&listed)?;
            let total = runs.starts[runs.len];
            let mut done = 0;
            while done < total {
                // A batch is never smaller than the carry, so that sorting it again costs little.
                let carried = carry.as_ref().map_or(0, |carry| carry.len as u64);
                let products = done..total.min(done + batch.max(carried));
                done = products.end;
                let finishes = done == total && entries.peek().is_none();
                let row = listed[runs.run_of(done - 1)][1];
                let items = self.expand(&runs, products, carry.take())?;
                let items = items.sorted(gpu, &self.product.element)?;
                let open_row = if finishes { NO_ROW } else { row };
                let kept = self.compress(&items, open_row, part)?;
                if finishes {
                    last_count = kept.len as u32;
                } else if kept.len > most_items / 2 {
                    let word = kept.len / 2 * self.item_bytes / 4;
                    let column = self.read(&kept.buffer, word..word + 1)?[0];
                    return Ok(Outcome::Outgrown { row, column });
                } else {
                    carry = Some(kept);
                }
            }
        }
        if let Some(carry) = carry.filter(|carry| carry.len > 0) {
            last_count = self.compress(&carry, NO_ROW, part)?.len as u32;
        }
        Ok(Outcome::Done(last_count))
    }

    fn dispatch(&self, shader: Shader) -> Dispatch<'_> {
        self.product.gpu.dispatch(shader, &self.product.element)
    }

    fn items(&self, len: usize) -> Result<Items> {
        Items::new(self.product.gpu, self.item_bytes, len)
    }

    /// `listed` holds each entry's index in A and its row.
    fn find_runs(&mut self, listed: &[[u32; 2]]) -> Result<Runs> {
        let Product { gpu, a, b, .. } = *self.product;
        let len = listed.len();
        let entries = gpu.upload(bytemuck::cast_slice(listed))?;
        let (runs, lengths) = (self.items(len)?, gpu.allocate(4 * len)?);
        let params =
            |window: &Range<usize>| [len, window.start, window.len()].map(|word| word as u32);
        let (first, last) = (listed[0][0] as usize, listed[len - 1][0] as usize);
        for window in self.product.windows(a.nnz).filter(|it| it.start <= last && first < it.end) {
            let [columns, values] = self.product.entries(a, &window);
            (self.dispatch(Shader::EscExpand).with("READ_A", 1))
                .write(1, runs.window())
                .read(2, Window::of(&entries, 8, 0..len))
                .read(3, columns)
                .read(4, values)
                .run_items(len, &params(&window))?;
        }
        for window in pieces(0..b.rows, gpu.can.window_len(8)) {
            (self.dispatch(Shader::EscExpand).with("READ_OFFSETS", 1))
                .write(1, runs.window())
                .read(2, Window::of(b.offsets, 8, window.start..window.end + 1))
                .write(3, Window::of(&lengths, 4, 0..len))
                .run_items(len, &params(&window))?;
        }
        let starts = totals(self.read(&lengths, 0..len)?.iter().copied());
        let device_starts = gpu.upload(bytemuck::cast_slice(&starts[..len]))?;
        Ok(Runs { len, entries, runs: runs.buffer, device_starts, starts })
    }

    /// The carry, followed by `products`.
    fn expand(&self, runs: &Runs, products: Range<u64>, carry: Option<Items>) -> Result<Items> {
        let Product { gpu, b, .. } = *self.product;
        let (carried, count) =
            (carry.as_ref().map_or(0, |it| it.len), (products.end - products.start) as usize);
        let items = self.items(carried + count)?;
        if let Some(carry) = carry {
            gpu.copy(&carry.buffer, 0..carried * self.item_bytes, &items.buffer, 0);
        }
        let (first, last) = (runs.run_of(products.start), runs.run_of(products.end - 1));
        for window in self.product.windows(b.nnz) {
            let [columns, values] = self.product.entries(b, &window);
            let params = [
                count,
                window.start,
                window.len(),
                first,
                last + 1 - first,
                products.start as usize,
                carried,
            ];
            (self.dispatch(Shader::EscExpand))
                .write(1, Window::of(&runs.runs, self.item_bytes, 0..runs.len))
                .read(2, Window::of(&runs.entries, 8, 0..runs.len))
                .read(3, columns)
                .read(4, values)
                .read(5, Window::of(&runs.device_starts, 8, 0..runs.len))
                .write(6, items.window())
                .run_items(count, &params.map(|word| word as u32))?;
        }
        Ok(items)
    }

    /// Finishes every row but `open_row`. Returns the length of the last row, and if that one is
    /// open, its items.
    fn compress(&mut self, items: &Items, open_row: u32, part: &Part) -> Result<Items> {
        let (Product { gpu, filters, .. }, len) = (self.product, items.len);
        let (places, last_count) = (gpu.allocate(4 * (len + 1))?, gpu.allocate(4)?);
        let step = || {
            let places = Window::of(&places, 4, 0..len + 1);
            self.dispatch(Shader::EscCompress).write(1, items.window()).write(2, places)
        };
        let params = |stride, sink: Sink| {
            let (low, high) = part.columns.clone().into_inner();
            sink.after(&[len as u32, stride, open_row, low, high, part.placed, self.base as u32])
        };
        if !self.targets.is_empty() || filters.by_value() {
            for stride in powers_below(FAN_IN, len) {
                let add = step().with("ADD", 1).with("FAN_IN", FAN_IN);
                add.run_items(len, &params(stride, Sink::default()))?;
            }
        }
        for mask_window in self.product.windows(filters.mask_len()) {
            let (mark, sink) = filters.bind(step().with("MARK", 1), self.panel_rows, mask_window);
            mark.run_items(len + 1, &params(0, sink))?;
        }
        gpu.scan(&places, len + 1)?;

        let carried = self.items(len)?;
        let finish = || {
            let last_count = Window::of(&last_count, 4, 0..1);
            step().write(3, self.counts).write(4, carried.window()).write(5, last_count)
        };
        let mut sink = Sink::default();
        if self.targets.is_empty() {
            finish().run_items(len, &params(0, sink))?;
        }
        for target in self.targets {
            target.bind(finish(), &mut sink).run_items(len, &params(0, sink))?;
        }
        Ok(Items { len: self.read(&last_count, 0..1)?[0] as usize, ..carried })
    }
}

impl Runs {
    fn run_of(&self, product: u64) -> usize {
        self.starts.partition_point(|&start| start <= product) - 1
    }
}

fn powers_below(base: usize, limit: usize) -> impl Iterator<Item = u32> {
    let powers = std::iter::successors(Some(1), move |power| Some(power * base));
    powers.take_while(move |&power| power < limit).map(|power| power as u32)
}
