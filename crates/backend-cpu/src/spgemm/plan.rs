//! Counts each row's products and cuts the rows into chunks of equal work, within the budget.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use sparsefuse_core::{Error, Result};

use super::filter::Filter;
use super::given::search_cost;
use super::kinship::{GROUP, Kinship, Relatives};
use super::operands::Structure;
use super::simd::prefetch;
use super::team::share;
use crate::buffer::{CpuBuffer, Pool};

/// Starting a row or a term costs about as much as this many products.
const ROW_COST: usize = 8;
const TERM_COST: usize = 2;
/// Less work than this in all does not pay for sharing it.
const MIN_SHARED_COST: usize = 16 << 10;
/// Less than this does not pay for one more thread.
const MIN_COST_PER_WORKER: usize = 4 << 10;
/// Nor does counting the products of fewer rows and terms than this.
const MIN_COUNTED_PER_WORKER: usize = 4 << 10;
/// A task's entries should stay in the L2 cache until they are copied to the result.
pub(super) const TASK_COSTS: Range<usize> = 4 << 10..64 << 10;
pub(super) const MAX_TASK_ROWS: usize = TASK_COSTS.end / ROW_COST;
const TASKS_PER_WORKER: usize = 16;
/// Handing out a task and placing its entries moves several cache lines between cores, one thread at
/// a time. So a worker gets more than one only if each costs this much.
const WORTHWHILE_TASK: usize = 16 << 10;
/// Short rows are cut into chunks this many at a time.
const GROUP_ROWS: usize = 32;
/// Enough tasks to go on with while the thread that holds the oldest is off its core.
const MAX_STAGED: usize = 16;
/// Clearing a window costs about one product for this many columns, once for each worker.
const WINDOW_COLUMNS_PER_PRODUCT: usize = 8;
/// Filtering this many empty columns costs about as much as marking and gathering one product.
const WHOLE_COLUMNS_PER_PRODUCT: usize = 6;

const MIN_BYTES_PER_WORKER: usize = 1 << 20;
/// Half of the budget is for tasks. An entry takes 12 bytes in each of four staging buffers, 56 to sort
/// and 16 of hash table.
const BYTES_PER_TASK_ENTRY: usize = 256;
/// A quarter is for dense windows, where a column takes a sum and a mark. The last is for tiles.
const BYTES_PER_WINDOW_COLUMN: usize = 36;
/// Without tiles, that quarter stages one wide piece of a giant row, at 12 bytes for each entry.
const BYTES_PER_WIDE_ENTRY: usize = 48;

/// A row's number of products, and its kinship in the product.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Work(u32);

impl Work {
    const MAX_PRODUCTS: usize = (1 << 30) - 1;

    fn new(products: u64, kinship: Kinship) -> Self {
        Self((products.min(Self::MAX_PRODUCTS as u64) as u32) << 2 | kinship as u32)
    }

    #[inline(always)]
    pub fn products(self) -> usize {
        (self.0 >> 2) as usize
    }

    pub fn is_exact(self) -> bool {
        self.products() < Self::MAX_PRODUCTS
    }

    /// If the row has the columns of the row above, how far to the right: 0 or 1.
    #[inline(always)]
    pub fn shift(self) -> Option<u32> {
        (self.0 & 3).checked_sub(1)
    }
}

/// Consecutive rows that cost about one task, or one row that costs more.
pub(super) struct Chunk {
    pub rows: Range<usize>,
    pub products: usize,
    /// The products, or what it costs to search among them for a mask's columns if that is less.
    pub effort: usize,
    pub max_entries: usize,
}

impl Chunk {
    /// A masked row needs room for its whole mask, and one of `whole_from` products for every column.
    #[inline(always)]
    fn single(
        a: &Structure,
        row: usize,
        work: Work,
        width: usize,
        mask: Option<&Structure>,
        whole_from: usize,
    ) -> Self {
        let products = work.products();
        let max_entries = match mask {
            Some(mask) if products > 0 => mask.entries(row).len(),
            _ if work.is_exact() && products < whole_from => products.min(width),
            _ => width,
        };
        let search = |_| search_cost(products, a.entries(row).len(), max_entries);
        let effort = mask.map_or(products, search).min(products);
        Self { rows: row..row + 1, products, effort, max_entries }
    }

    /// The rows from `first` on, with bounds that need no step for each row.
    #[inline(always)]
    fn group(
        first: usize,
        work: &[Work],
        width: usize,
        mask: Option<&Structure>,
        whole_from: usize,
    ) -> Self {
        let rows = first..first + work.len();
        let products: usize = work.iter().map(|work| work.products()).sum();
        let max_entries = match mask {
            Some(mask) => (mask.offsets[rows.end] - mask.offsets[first]) as usize,
            None if products < whole_from => products.min(width * work.len()),
            None => width * work.len(),
        };
        Self { rows, products, effort: products, max_entries }
    }

    /// Takes in the chunk after it, if the two cost at most `limit`.
    fn absorb(&mut self, next: &Self, a: &Structure, limit: usize) -> bool {
        let (rows, products) =
            (self.rows.start..next.rows.end, self.products.saturating_add(next.products));
        let (effort, max_entries) =
            (self.effort + next.effort, self.max_entries + next.max_entries);
        let fits = cost(a, rows.clone(), effort.max(max_entries)) <= limit;
        if fits {
            *self = Self { rows, products, effort, max_entries };
        }
        fits
    }
}

#[inline(always)]
fn cost(a: &Structure, rows: Range<usize>, products: usize) -> usize {
    let terms = (a.offsets[rows.end] - a.offsets[rows.start]) as usize;
    products.saturating_add(ROW_COST * rows.len() + TERM_COST * terms)
}

/// The size of a task, if `workers` share `total`.
fn share_of(total: usize, workers: usize) -> usize {
    let each = (total / workers / WORTHWHILE_TASK).clamp(1, TASKS_PER_WORKER);
    total.div_ceil(workers * each)
}

/// Consecutive rows that have just `size` terms and rows together, or else are the last.
fn row_blocks<'a>(a: &Structure<'a>, size: usize) -> impl Iterator<Item = Range<usize>> + 'a {
    let (offsets, rows, mut next) = (a.offsets, a.rows(), 0);
    std::iter::from_fn(move || {
        let (start, mut high) = (next, rows.min(next + size));
        let is_short = |end: usize| end - start + ((offsets[end] - offsets[start]) as usize) < size;
        while next < high {
            let middle = next.midpoint(high);
            (next, high) = if is_short(middle) { (middle + 1, high) } else { (next, middle) };
        }
        (start < next).then_some(start..next)
    })
}

fn reserve(chunks: &mut Vec<Chunk>, more: usize) -> Result<()> {
    chunks.try_reserve(more).map_err(|_| Error::out_of_memory::<Chunk>(chunks.len() + more))
}

pub(super) struct Plan<'a> {
    pub a: Structure<'a>,
    pub b: Structure<'a>,
    pub mask: Option<Structure<'a>>,
    pub budget: usize,
    pub work: CpuBuffer<Work>,
    pub chunks: Vec<Chunk>,
    pub products: usize,
    pub effort: usize,
    pub workers: usize,
    /// Rows with this many products may be handed to the filter whole, empty columns included.
    pub whole_from: usize,
    pub task_cost: usize,
    /// The most entries that the budget allows a task.
    pub entry_limit: usize,
    /// No task has more entries, but for a wide piece.
    pub task_entries: usize,
    /// How many finished tasks a worker may hold before it waits.
    pub max_staged: usize,
    /// The widest dense window that the budget allows and that repays its clearing.
    pub window: usize,
}

impl<'a> Plan<'a> {
    pub fn new(
        pool: &Arc<Pool>,
        a: Structure<'a>,
        b: Structure<'a>,
        filter: &Filter<'a>,
        budget: usize,
    ) -> Result<Self> {
        let threads = rayon::current_num_threads().min(budget / MIN_BYTES_PER_WORKER).max(1);
        let mask = filter.mask;
        let whole_fits = b.width <= budget / threads / BYTES_PER_TASK_ENTRY;
        let whole_from = match filter.looks_at_values() && whole_fits {
            true => b.width / WHOLE_COLUMNS_PER_PRODUCT + 1,
            false => usize::MAX,
        };
        let mut work = CpuBuffer::unspecified(pool, a.rows())?;
        let size = a.columns.len() + a.rows();
        let counters = (size / MIN_COUNTED_PER_WORKER).clamp(1, threads);
        let block = share_of(size, counters);
        let mut rest = &mut work[..];
        let blocks = row_blocks(&a, block)
            .map(|rows| (rest.split_off_mut(..rows.len()).unwrap_or_default(), rows));
        let relatives = Relatives::find(pool, a, b, threads)?;
        let cuts = share(counters, blocks, |blocks| {
            let mut chunks = Vec::new();
            for (work, rows) in blocks {
                count_products(&a, &b, relatives.as_ref(), rows.clone(), work);
                for (first, work) in rows.step_by(GROUP_ROWS).zip(work.chunks(GROUP_ROWS)) {
                    let group = Chunk::group(first, work, b.width, mask.as_ref(), whole_from);
                    if cost(&a, group.rows.clone(), group.products.max(group.max_entries))
                        <= TASK_COSTS.start
                    {
                        join(&a, group, &mut chunks)?;
                        continue;
                    }
                    for (row, &work) in (first..).zip(work) {
                        let single =
                            Chunk::single(&a, row, work, b.width, mask.as_ref(), whole_from);
                        join(&a, single, &mut chunks)?;
                    }
                }
            }
            Ok(chunks)
        });
        let mut chunks = Vec::new();
        for cut in cuts {
            let mut cut = cut?;
            reserve(&mut chunks, cut.len())?;
            chunks.append(&mut cut);
        }
        chunks.sort_unstable_by_key(|chunk| chunk.rows.start);
        let products = chunks.iter().map(|chunk| chunk.products).fold(0, usize::saturating_add);
        let effort = chunks.iter().map(|chunk| chunk.effort).fold(0, usize::saturating_add);

        let cost = cost(&a, 0..a.rows(), effort);
        let workers =
            if cost < MIN_SHARED_COST { 1 } else { threads.min(cost / MIN_COST_PER_WORKER) };
        let bytes = budget / workers;
        let entry_limit = (bytes / BYTES_PER_TASK_ENTRY).min(Work::MAX_PRODUCTS / 4);
        let task_cost =
            (share_of(cost, workers) + TASK_COSTS.start).min(TASK_COSTS.end).min(entry_limit);
        chunks.dedup_by(|next, chunk| chunk.absorb(next, &a, task_cost));
        let largest = chunks.iter().map(|chunk| chunk.max_entries).max().unwrap_or(0);
        let task_entries = largest.min(entry_limit);
        let max_staged = (4 * entry_limit / task_entries.max(1)).min(MAX_STAGED);
        let repaid = (products / workers).saturating_mul(WINDOW_COLUMNS_PER_PRODUCT);
        let window = (bytes / BYTES_PER_WINDOW_COLUMN).min(repaid).min(b.width);
        Ok(Self {
            a,
            b,
            mask,
            budget,
            work,
            chunks,
            products,
            effort,
            workers,
            whole_from,
            task_cost,
            entry_limit,
            task_entries,
            max_staged,
            window,
        })
    }

    /// The most columns of a wide piece.
    pub fn wide_entries(&self) -> usize {
        self.window.min(self.budget / self.workers / BYTES_PER_WIDE_ENTRY)
    }

    /// The product has no more entries than this.
    pub fn max_entries(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.max_entries).fold(0, usize::saturating_add)
    }

    /// The unfiltered product has no fewer entries than this: each row holds its longest row of B.
    pub fn min_entries(&self) -> usize {
        let length = |&term: &u32| self.b.entries(term as usize).len();
        let longest = |row| self.a.row(row).iter().map(length).max().unwrap_or(0);
        (0..self.a.rows()).map(longest).fold(0, usize::saturating_add)
    }

    /// The row that holds every `stride`-th product, with its number of products.
    pub fn rows_at_every(&self, stride: usize) -> Vec<(usize, usize)> {
        let (mut found, mut skip) = (Vec::new(), stride / 2);
        for chunk in &self.chunks {
            if skip >= chunk.products {
                skip -= chunk.products;
                continue;
            }
            for row in chunk.rows.clone() {
                let products = self.work[row].products();
                while skip < products {
                    found.push((row, products));
                    skip += stride;
                }
                skip -= products;
            }
        }
        found
    }

    /// `row` alone.
    pub fn chunk(&self, row: usize) -> Chunk {
        Chunk::single(
            &self.a,
            row,
            self.work[row],
            self.b.width,
            self.mask.as_ref(),
            self.whole_from,
        )
    }
}

/// Fills in the `work` of `rows`.
fn count_products(
    a: &Structure,
    b: &Structure,
    relatives: Option<&Relatives>,
    rows: Range<usize>,
    mut work: &mut [Work],
) {
    // Running totals over a stretch of terms spare each short row a loop that the CPU would mispredict.
    const STRETCH: usize = 512;
    // Where B has more offsets than a cache holds, they are requested this many terms ahead.
    const PREFETCH_TERMS: usize = 64;
    const CACHED_OFFSETS: usize = 1 << 19;
    let terms = &a.columns[..a.offsets[rows.end] as usize];
    let mut totals = [0u64; STRETCH + 1];
    let mut stretch = a.offsets[rows.start] as usize..a.offsets[rows.start] as usize;
    let (mut row, mut before, mut reach) = (rows.start, 0, STRETCH);
    while let Some(own) = work.split_off_first_mut() {
        let end = a.offsets[row + 1] as usize;
        while end > stretch.end {
            let mut total = totals[stretch.len()];
            stretch = stretch.end..terms.len().min(stretch.end + reach);
            reach = STRETCH.min(2 * reach);
            let ahead = terms
                .get(stretch.start + PREFETCH_TERMS..)
                .filter(|_| b.rows() > CACHED_OFFSETS)
                .unwrap_or_default();
            for (place, (slot, &term)) in
                totals[1..].iter_mut().zip(&terms[stretch.clone()]).enumerate()
            {
                if let Some(&far) = ahead.get(place) {
                    prefetch(b.offsets, far as usize);
                }
                total += b.entries(term as usize).len() as u64;
                *slot = total;
            }
        }
        let total = totals[end - stretch.start];
        let kinship = relatives
            .map_or(Kinship::Unrelated, |relatives| relatives.of_product(row, total - before));
        *own = Work::new(total - before, kinship);
        (row, before) = (row + 1, total);
        // Shifted rows all have the same number of products.
        while let (Kinship::Shifted, Some(relatives)) = (kinship, relatives)
            && work.len() >= GROUP
            && relatives.shifts_group(row)
        {
            work.split_off_mut(..GROUP).unwrap_or_default().fill(*own);
            row += GROUP;
            let next = a.offsets[row] as usize;
            (stretch, before, reach) = (next..next, 0, STRETCH / 16);
        }
    }
}

/// Joins rows into chunks of the least cost of a task, to be joined further once the whole cost is known.
#[inline(always)]
fn join(a: &Structure, next: Chunk, chunks: &mut Vec<Chunk>) -> Result<()> {
    let before = chunks.last_mut().filter(|last| last.rows.end == next.rows.start);
    if !before.is_some_and(|last| last.absorb(&next, a, TASK_COSTS.start)) {
        reserve(chunks, 1)?;
        chunks.push(next);
    }
    Ok(())
}
