//! Expand, sort, compress: the accumulator that takes any row and operands of any size.
//!
//! The rows' products form one stream, cut into batches that fit the budget. The host learns only
//! how many products each entry of A has. A row that runs past its batch is compressed and carried
//! into the next, and one whose carry outgrows a binding is done again in ranges of columns.

use std::ops::{Range, RangeInclusive};

use sparsefuse_core::Result;
use sparsefuse_shaders::Shader;

use super::{Output, Product};
use crate::buffer::WgpuBuffer;
use crate::capabilities::sum_size;
use crate::commands::{Dispatch, Window};
use crate::transfer::pieces;

const NO_ROW: u32 = u32::MAX;
const SORT_WAYS: usize = 4;
const FAN_IN: usize = 64;
/// Keeps a batch's dispatches short.
const MOST_ITEMS: usize = 1 << 24;

pub(super) struct EscRow {
    /// Its index in the panel.
    pub(super) row: u32,
    pub(super) entries: Range<u32>,
}

/// The result, the entries of earlier panels, and the windows that the panel's entries fall in.
type Target<'a> = (&'a Output, usize, &'a [Range<usize>]);

pub(super) struct Esc<'a> {
    product: &'a Product<'a>,
    counts: Window<'a>,
    /// Without one, rows are counted.
    target: Option<Target<'a>>,
    /// The size of `Item`, and of `Run` in `spgemm/esc_expand.wgsl`.
    item_bytes: usize,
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

/// Sorted items, or the compressed start of a row.
struct Items {
    buffer: WgpuBuffer,
    len: usize,
}

impl<'a> Esc<'a> {
    pub(super) fn new(
        product: &'a Product<'a>,
        counts: Window<'a>,
        target: Option<Target<'a>>,
    ) -> Self {
        Self { product, counts, target, item_bytes: 8 + sum_size(product.dtype) }
    }

    pub(super) fn run(&self, mut rows: &[EscRow]) -> Result<()> {
        let whole = Part { columns: 0..=u32::MAX, placed: 0 };
        while let Outcome::Outgrown { row, column } = self.stream(rows, &whole)? {
            let index = rows.partition_point(|other| other.row < row);
            self.run_in_parts(&rows[index..=index], column)?;
            rows = &rows[index + 1..];
        }
        Ok(())
    }

    fn run_in_parts(&self, row: &[EscRow], first_cut: u32) -> Result<()> {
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

    fn stream(&self, rows: &[EscRow], part: &Part) -> Result<Outcome> {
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
                let items = self.sort(self.expand(&runs, products, carry.take())?)?;
                let open_row = if finishes { NO_ROW } else { row };
                let kept = self.compress(&items, open_row, part)?;
                if finishes {
                    last_count = kept.len as u32;
                } else if kept.len > most_items / 2 {
                    let word = kept.len / 2 * self.item_bytes / 4;
                    let column = gpu.read::<u32>(&kept.buffer, word..word + 1)?[0];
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
        Ok(Items { buffer: self.product.gpu.allocate(len * self.item_bytes)?, len })
    }

    fn window<'b>(&self, items: &'b Items) -> Window<'b> {
        Window::of(&items.buffer, self.item_bytes, 0..items.len)
    }

    /// `listed` holds each entry's index in A and its row.
    fn find_runs(&self, listed: &[[u32; 2]]) -> Result<Runs> {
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
                .write(1, self.window(&runs))
                .read(2, Window::of(&entries, 8, 0..len))
                .read(3, columns)
                .read(4, values)
                .run_items(len, &params(&window))?;
        }
        for window in pieces(0..b.rows, self.product.window_len(8)) {
            (self.dispatch(Shader::EscExpand).with("READ_OFFSETS", 1))
                .write(1, self.window(&runs))
                .read(2, Window::of(b.offsets, 8, window.start..window.end + 1))
                .write(3, Window::of(&lengths, 4, 0..len))
                .run_items(len, &params(&window))?;
        }
        let mut starts = vec![0];
        starts.extend(gpu.read::<u32>(&lengths, 0..len)?.into_iter().scan(0, |total, length| {
            *total += u64::from(length);
            Some(*total)
        }));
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
            gpu.copy(&carry.buffer, 0..carried * self.item_bytes, &items.buffer);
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
                .write(6, self.window(&items))
                .run_items(count, &params.map(|word| word as u32))?;
        }
        Ok(items)
    }

    fn sort(&self, mut items: Items) -> Result<Items> {
        let mut merged = self.items(items.len)?;
        for width in powers_below(SORT_WAYS, items.len) {
            (self.dispatch(Shader::EscSort).with("WAYS", SORT_WAYS))
                .read(1, self.window(&items))
                .write(2, self.window(&merged))
                .run_items(items.len, &[items.len as u32, width])?;
            std::mem::swap(&mut items, &mut merged);
        }
        Ok(items)
    }

    /// Finishes every row but `open_row`. Returns the length of the last row, and if that one is
    /// open, its items.
    fn compress(&self, items: &Items, open_row: u32, part: &Part) -> Result<Items> {
        let (product, len) = (self.product, items.len);
        let (places, last_count) = (product.gpu.allocate(4 * (len + 1))?, product.gpu.allocate(4)?);
        let step = || {
            (self.dispatch(Shader::EscCompress).with("FILTERS", product.filters()))
                .write(1, self.window(items))
                .write(2, Window::of(&places, 4, 0..len + 1))
        };
        let base = self.target.map_or(0, |(_, base, _)| base as u32);
        let params = |stride, window: &Range<usize>| {
            let ([low, high], [start, end]) =
                (product.least_kept_words(), [*part.columns.start(), *part.columns.end()]);
            [
                len as u32,
                stride,
                open_row,
                start,
                end,
                part.placed,
                base,
                window.start as u32,
                window.len() as u32,
                low,
                high,
            ]
        };
        if self.target.is_some() || product.filters() {
            for stride in powers_below(FAN_IN, len) {
                step()
                    .with("ADD", 1)
                    .with("FAN_IN", FAN_IN)
                    .run_items(len, &params(stride, &(0..0)))?;
            }
        }
        step().with("MARK", 1).run_items(len + 1, &params(0, &(0..0)))?;
        product.scan(&places, len + 1)?;

        let carried = self.items(len)?;
        let finish = || {
            let last_count = Window::of(&last_count, 4, 0..1);
            step().write(3, self.counts).write(4, self.window(&carried)).write(5, last_count)
        };
        match self.target {
            None => finish().run_items(len, &params(0, &(0..0)))?,
            Some((out, _, windows)) => {
                for window in windows {
                    product.writing(finish(), out, window).run_items(len, &params(0, window))?;
                }
            }
        }
        Ok(Items { len: product.gpu.read::<u32>(&last_count, 0..1)?[0] as usize, ..carried })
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
