//! A product in blocks of rows: for results beyond memory, budgets, progress and cancelling.
//!
//! Blocks are cut before anything is computed, from a bound on each row's entries. The cuts depend
//! on the structure and the options alone, so a block that is computed twice has the same bits.

use std::borrow::BorrowMut;
use std::collections::VecDeque;
use std::fmt;
use std::iter::FusedIterator;
use std::ops::Range;

use sparsefuse_core::ops::{CsrBuffers, SpgemmOps};
use sparsefuse_core::{Element, Error, Result, try_filled};

use super::product::Product;
use crate::Csr;
use crate::pattern::shifted;
use crate::schedule::row_chunks;

const DEFAULT_MEMORY_BUDGET: usize = 1 << 30;
/// A block takes at most one part in this many of the budget. Blocks that are computed ahead take
/// up to half, which leaves room for the caller to hold one block while the next is made.
const BLOCKS_IN_BUDGET: usize = 4;
/// Progress is reported about this often, if the steps then have a fair number of products.
const STEPS: u64 = 64;
const STEP_PRODUCTS: Range<u64> = 1 << 22..1 << 30;

/// Consecutive rows of a product.
#[derive(Debug)]
pub struct RowBlock<T: Element, D: SpgemmOps> {
    /// Which rows of the product these are.
    pub rows: Range<usize>,
    /// The rows, counted from 0, at the product's full width.
    pub matrix: Csr<T, D>,
}

/// The blocks of a product, in order. It ends after an error.
///
/// A block takes at most a quarter of the memory budget, unless it is a single row.
#[must_use = "a block is computed when it is asked for"]
pub struct RowBlocks<'a, T: Element, D: SpgemmOps> {
    product: Product<'a, T, D>,
    /// Blocks that are computed and not yet handed out. They precede those in `cuts`.
    ready: VecDeque<RowBlock<T, D>>,
    cuts: VecDeque<Cut>,
    /// The entries of the blocks that have left `cuts`.
    computed: u64,
    /// The most that all blocks can take together.
    most_bytes: u64,
    /// The share of the work that is done.
    done: f64,
}

/// A block to be computed.
struct Cut {
    rows: Range<usize>,
    /// Its share of the work that is not yet reported.
    share: f64,
    /// Its entries, once they are counted.
    nnz: Option<u64>,
}

/// The size of a CSR matrix.
fn bytes<T>(rows: usize, nnz: u64) -> u64 {
    nnz.saturating_mul(4 + size_of::<T>() as u64).saturating_add(8 * (rows as u64 + 1))
}

/// Running totals over the rows: of their work, and of the most bytes that they take in a block,
/// with their copy of A and of the mask.
fn row_costs<T: Element, D: SpgemmOps>(product: &Product<'_, T, D>) -> Result<[Vec<u64>; 2]> {
    let (device, call, [rows, width]) = (product.device, product.whole(), product.shape());
    let a_offsets = device.read(call.a.offsets, 0..rows + 1)?;
    let a_columns = device.read(call.a.columns, 0..call.a.nnz)?;
    let b_offsets = device.read(call.b.offsets, 0..call.b.shape[0] + 1)?;
    let mask = call.filter.mask.map(|mask| device.read(mask.offsets, 0..rows + 1)).transpose()?;
    let len = |offsets: &[u64], row: usize| offsets[row + 1] - offsets[row];
    let longest = width.min(product.options.top_k.unwrap_or(width)) as u64;

    let (mut work, mut size) = (try_filled(0u64, rows + 1)?, try_filled(0u64, rows + 1)?);
    for (row, &[start, end]) in a_offsets.array_windows().enumerate() {
        let terms = &a_columns[start as usize..end as usize];
        let products: u64 = terms.iter().map(|&inner| len(&b_offsets, inner as usize)).sum();
        let masked = mask.as_ref().map(|offsets| len(offsets, row));
        let entries = products.min(longest).min(masked.unwrap_or(u64::MAX));
        let copied = end - start + masked.unwrap_or(0);
        work[row + 1] = work[row].saturating_add(products + copied + 1);
        size[row + 1] = size[row].saturating_add(bytes::<T>(2, entries + copied));
    }
    Ok([work, size])
}

impl<'a, T: Element, D: SpgemmOps> RowBlocks<'a, T, D> {
    pub(super) fn new(product: Product<'a, T, D>) -> Result<Self> {
        let [work, size] = row_costs(&product)?;
        let height = product.shape()[0];
        let step = match product.progress {
            // A backend may look through all of B in each call.
            Some(_) => (work[height] / STEPS)
                .clamp(STEP_PRODUCTS.start, STEP_PRODUCTS.end)
                .max(4 * product.whole().b.nnz as u64),
            None => u64::MAX,
        };
        let mut blocks = Self {
            product,
            ready: VecDeque::new(),
            cuts: VecDeque::new(),
            computed: 0,
            most_bytes: size[height].max(bytes::<T>(0, 0)),
            done: 0.0,
        };
        for fitting in row_chunks(&size, blocks.budget() / BLOCKS_IN_BUDGET as u64) {
            for part in row_chunks(&work[fitting.start..=fitting.end], step) {
                let rows = fitting.start + part.start..fitting.start + part.end;
                let share = (work[rows.end] - work[rows.start]) as f64 / work[height] as f64;
                let cuts = &mut blocks.cuts;
                cuts.try_reserve(1).map_err(|_| Error::out_of_memory::<Cut>(cuts.len() + 1))?;
                cuts.push_back(Cut { rows, share, nnz: None });
            }
        }
        blocks.advance(0.0, height == 0)?;
        Ok(blocks)
    }

    /// The rows and columns of the whole product.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).blocks()?.shape(), [2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.product.shape()
    }

    /// The exact number of entries in the whole product, after every filter.
    ///
    /// This takes a pass over the remaining blocks. Those that fit in half the budget are kept for
    /// the iterator. The others are counted, which with a filter by value or by rank means that
    /// they are computed twice.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).keep_above(0.0).blocks()?.nnz()?, 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn nnz(&mut self) -> Result<u64> {
        self.nnz_within(u64::MAX)
    }

    fn budget(&self) -> u64 {
        self.product.options.memory_budget.unwrap_or(DEFAULT_MEMORY_BUDGET) as u64
    }

    /// Reports that `share` more of the work is done.
    fn advance(&mut self, share: f64, is_last: bool) -> Result<()> {
        self.done = if is_last { 1.0 } else { (self.done + share).min(1f64.next_down()) };
        let stop = self.product.progress.is_some_and(|report| report(self.done).is_break());
        if stop && !is_last { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Moves the next cut, if there is one, to `ready`.
    fn compute(&mut self) -> Result<()> {
        let Some(cut) = self.cuts.front() else { return Ok(()) };
        let (rows, share) = (cut.rows.clone(), cut.share);
        let matrix = self.product.compute_rows(rows.clone())?;
        self.cuts.pop_front();
        self.computed += matrix.nnz() as u64;
        self.ready.push_back(RowBlock { rows, matrix });
        self.advance(share, self.cuts.is_empty())
    }

    /// As [`nnz`](Self::nnz), but stops as soon as the product takes more than `limit` bytes.
    fn nnz_within(&mut self, limit: u64) -> Result<u64> {
        let height = self.shape()[0];
        let size = |block: &RowBlock<T, D>| bytes::<T>(block.rows.len(), block.matrix.nnz() as u64);
        let mut held: u64 = self.ready.iter().map(size).sum();
        let room = self.budget().min(DEFAULT_MEMORY_BUDGET as u64) / BLOCKS_IN_BUDGET as u64;
        while held <= room && !self.cuts.is_empty() {
            self.compute()?;
            held += self.ready.back().map_or(0, size);
        }
        let mut total = self.computed;
        for index in 0..self.cuts.len() {
            if bytes::<T>(height, total) > limit {
                break;
            }
            let Cut { ref rows, share, nnz } = self.cuts[index];
            let rows = rows.clone();
            let counted = match (nnz, self.product.options.filter_on_values()) {
                (Some(known), _) => known,
                (None, None) => self.product.count_rows(rows.clone())?,
                (None, Some(_)) => self.product.compute_rows(rows.clone())?.nnz() as u64,
            };
            total += counted;
            if nnz.is_none() {
                self.cuts[index] = Cut { rows, share: share / 2.0, nnz: Some(counted) };
                self.advance(share / 2.0, false)?;
            }
        }
        match bytes::<T>(height, total) {
            needed if needed <= limit => Ok(total),
            needed => Err(Error::OutOfMemory { bytes: needed.try_into().unwrap_or(usize::MAX) }),
        }
    }

    pub(super) fn count_by_place(mut self) -> Result<u64> {
        let mut total = 0;
        while let Some(Cut { rows, share, .. }) = self.cuts.pop_front() {
            total += self.product.count_rows(rows)?;
            self.advance(share, self.cuts.is_empty())?;
        }
        Ok(total)
    }

    /// The whole product, if it keeps within the budget.
    pub(super) fn join(mut self) -> Result<Csr<T, D>> {
        let (device, shape) = (self.product.device, self.shape());
        let limit = self.product.options.memory_budget.map_or(u64::MAX, |bytes| bytes as u64);
        let is_silent = self.product.progress.is_none();
        if self.most_bytes <= limit && (is_silent || self.cuts.len() == 1) {
            let matrix = self.product.compute_rows(0..shape[0])?;
            return self.advance(0.0, true).map(|()| matrix);
        }
        let nnz = usize::try_from(self.nnz_within(limit)?).unwrap_or(usize::MAX);
        if is_silent && !self.cuts.is_empty() {
            self.ready.clear();
            return self.product.compute_rows(0..shape[0]);
        }
        let mut whole = CsrBuffers::<T, D> {
            nnz,
            offsets: device.allocate_zeroed(shape[0] + 1)?,
            columns: device.allocate(nnz)?,
            values: device.allocate(nnz)?,
        };
        let mut start = 0;
        for block in self {
            let RowBlock { rows, matrix } = block?;
            let ends = shifted(&device.read(matrix.offsets(), 1..rows.len() + 1)?, start as u64)?;
            device.write(whole.offsets.borrow_mut(), rows.start + 1, &ends)?;
            device.copy::<u32>(
                matrix.columns(),
                0..matrix.nnz(),
                whole.columns.borrow_mut(),
                start,
            )?;
            device.copy::<T>(matrix.values(), 0..matrix.nnz(), whole.values.borrow_mut(), start)?;
            start += matrix.nnz();
        }
        Ok(Csr::new(device, shape, whole))
    }
}

impl<T: Element, D: SpgemmOps> Iterator for RowBlocks<'_, T, D> {
    type Item = Result<RowBlock<T, D>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.is_empty()
            && let Err(error) = self.compute()
        {
            self.ready.clear();
            self.cuts.clear();
            return Some(Err(error));
        }
        self.ready.pop_front().map(Ok)
    }
}

impl<T: Element, D: SpgemmOps> FusedIterator for RowBlocks<'_, T, D> {}

impl<T: Element, D: SpgemmOps> fmt::Debug for RowBlocks<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let left = self.ready.len() + self.cuts.len();
        write!(f, "RowBlocks<{}>{:?} with {left} blocks left", T::DTYPE, self.shape())
    }
}
