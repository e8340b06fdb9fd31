//! Cuts a product whose pattern is known into the steps that `refill` repeats.

use std::ops::Range;

use sparsefuse_core::{Error, Result};

use super::arithmetic::Arithmetic;
use super::operands::Structure;
use super::plan::Plan;
use super::repeat::{MAX_PRODUCTS, MIN_RUN};
use super::tasks::MANY_TERMS;
use super::team::share;
use super::worker::Job;
use crate::buffer::CpuBuffer;

/// Products that a filter drops go to these sums after a step's own. They take turns, so that no
/// addition waits for the one before.
pub(super) const SPARE_SLOTS: usize = 8;
/// Short rows join one step while its sums fit the L1 cache.
pub(super) const JOINED_PRODUCTS: usize = 2048;
const RUN_ENTRIES: usize = 8192;
/// A long row is not mapped if a filter may have dropped all but one in this many of its products.
const MAX_WASTE: usize = 4;

pub(super) enum Method {
    /// Each product's sum is listed in `slots`, from this index on.
    Mapped { first_slot: usize },
    /// Each row has the pattern of the row above, moved this far.
    Run { shift: u32 },
    /// One row, or some of its entries.
    Given { is_piece: bool },
}

pub(super) struct Step {
    pub rows: Range<usize>,
    pub products: usize,
    /// Its entries in the product. Those of consecutive steps adjoin.
    pub entries: Range<usize>,
    pub method: Method,
}

pub(super) struct Steps {
    pub list: Vec<Step>,
    pub slots: CpuBuffer<u16>,
    /// Where each task starts in `list`, and where the last ends.
    bounds: Vec<usize>,
}

impl Steps {
    pub fn new<M: Arithmetic>(job: &Job<M>, product: Structure) -> Result<Self> {
        let (list, slots) = cut(job, product)?;
        let (mut bounds, mut cost) = (vec![0], 0);
        for (index, step) in (1..).zip(&list) {
            cost += step.products + step.entries.len();
            if cost >= job.plan.task_cost || index == list.len() {
                push(&mut bounds, index)?;
                cost = 0;
            }
        }
        let mut slots = CpuBuffer::unspecified(job.pool, slots)?;
        let mut rest = &mut slots[..];
        let mapped = list.iter().filter(|step| matches!(step.method, Method::Mapped { .. }));
        let mapped =
            mapped.map(|step| (step, rest.split_off_mut(..step.products).unwrap_or_default()));
        let (a, b) = (job.operands.a, job.operands.b);
        let outcomes = share(job.plan.workers, mapped, |mapped| {
            let width = if b.width <= job.plan.window { b.width } else { 0 };
            let mut window = CpuBuffer::unspecified(job.pool, width)?;
            mapped.for_each(|(step, slots)| map(a, b, product, step, &mut window, slots));
            Ok(())
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        Ok(Self { list, slots, bounds })
    }

    /// Groups of steps with about equal work.
    pub fn tasks(&self) -> impl Iterator<Item = &[Step]> + Send {
        self.bounds.array_windows().map(|&[start, end]| &self.list[start..end])
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    list.try_reserve(1).map_err(|_| Error::out_of_memory::<T>(list.len() + 1))?;
    list.push(item);
    Ok(())
}

/// The steps, and how many of their products are mapped.
fn cut<M: Arithmetic>(job: &Job<M>, product: Structure) -> Result<(Vec<Step>, usize)> {
    let (plan, keeps_all) = (job.plan, job.filter.keeps_all());
    let max_entries = plan.entry_limit.min(usize::from(u16::MAX) - SPARE_SLOTS);
    let max_slots = if job.tiles.is_some() { 0 } else { plan.budget / 2 / size_of::<u16>() };
    let (mut list, mut slots, mut row) = (Vec::<Step>::new(), 0, 0);
    while let Some(work) = plan.work.get(row) {
        let (products, entries) = (work.products(), product.entries(row));
        if let Some(shift) = work.shift().filter(|_| keeps_all && products <= MAX_PRODUCTS) {
            let related = plan.work[row..].iter().take_while(|work| work.shift() == Some(shift));
            let count = related.take(RUN_ENTRIES.min(max_entries) / entries.len().max(1)).count();
            if count >= MIN_RUN {
                let entries = entries.start..entries.start + count * entries.len();
                let (rows, method) = (row..row + count, Method::Run { shift });
                push(&mut list, Step { rows, products: count * products, entries, method })?;
                row += count;
                continue;
            }
        }
        let rows = row..row + 1;
        let wasteful = !keeps_all && products > MAX_WASTE * (entries.len() + SPARE_SLOTS);
        if entries.len() <= max_entries
            && work.is_exact()
            && slots + products <= max_slots
            && !wasteful
        {
            match list.last_mut() {
                Some(last @ Step { method: Method::Mapped { .. }, .. })
                    if last.rows.end == row && last.products + products <= JOINED_PRODUCTS =>
                {
                    (last.rows.end, last.entries.end) = (rows.end, entries.end);
                    last.products += products;
                }
                _ => push(
                    &mut list,
                    Step { rows, products, entries, method: Method::Mapped { first_slot: slots } },
                )?,
            }
            slots += products;
        } else {
            let piece = piece_entries(plan, row, product.row(row), max_entries);
            let pieces = entries.len().div_ceil(piece);
            for start in entries.clone().step_by(piece) {
                let (entries, method) =
                    (start..entries.end.min(start + piece), Method::Given { is_piece: pieces > 1 });
                push(
                    &mut list,
                    Step {
                        rows: rows.clone(),
                        products: products.div_ceil(pieces),
                        entries,
                        method,
                    },
                )?;
            }
        }
        row += 1;
    }
    Ok((list, slots))
}

/// How many of the `columns` of `row` go to one step: `usual`, or more if that saves walks over many terms.
fn piece_entries(plan: &Plan, row: usize, columns: &[u32], usual: usize) -> usize {
    if plan.a.entries(row).len() < MANY_TERMS || plan.b.width > plan.window {
        return usual;
    }
    let for_balance = plan.chunk(row).effort / (plan.effort / (4 * plan.workers)).max(1);
    let pieces = columns.len().div_ceil(plan.entry_limit).max(for_balance).max(1);
    columns.len().div_ceil(pieces).max(usual)
}

/// Finds the sum of each product of `step`. `window` has a place for each column, or is empty.
fn map(
    a: Structure,
    b: Structure,
    product: Structure,
    step: &Step,
    window: &mut [u16],
    slots: &mut [u16],
) {
    let mut slots = slots.iter_mut().enumerate();
    for row in step.rows.clone() {
        let (columns, before) = (product.row(row), product.entries(row).start - step.entries.start);
        if !window.is_empty() {
            columns.iter().zip(0..).for_each(|(&column, place)| window[column as usize] = place);
        }
        let products = a.row(row).iter().flat_map(|&term| b.row(term as usize));
        for (column, (index, slot)) in products.zip(&mut slots) {
            // The window may hold anything, so what it says is checked like the result of a search.
            let place = window.get(*column as usize).map_or_else(
                || columns.partition_point(|other| other < column),
                |&place| usize::from(place),
            );
            let is_kept = columns.get(place) == Some(column);
            *slot = if is_kept { before + place } else { step.entries.len() + index % SPARE_SLOTS }
                as u16;
        }
    }
}
