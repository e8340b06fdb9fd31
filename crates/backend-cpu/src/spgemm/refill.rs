//! Repeats a product whose pattern is known, on new values.
//!
//! Planning cuts the rows into steps. As far as the budget goes, a step records the entry of each of
//! its products, so that repeating it reads no column at all. Runs of related rows, tiled rows and
//! whatever is left use the kernels of a fresh product, without their symbolic work.

use std::any::Any;
use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;
use sparsefuse_core::{Error, Result};

use super::arithmetic::Arithmetic;
use super::dense::Dense;
use super::given::{search, takes_window};
use super::operands::{Operands, Reads, Row, SLACK, Sink, Structure, is_slender};
use super::regions::Regions;
use super::repeat::{Repeater, Run};
use super::steps::{JOINED_PRODUCTS, Method, SPARE_SLOTS, Step, Steps};
use super::tiles::Tiles;
use super::worker::Job;
use crate::buffer::CpuBuffer;
use crate::lock::lock;

/// What a planned CSR product keeps on the CPU between its runs.
pub struct CpuSpgemmPlan(Box<dyn Any + Send + Sync>);

struct Refill<M: Arithmetic> {
    steps: Steps,
    tiles: Option<Tiles<M>>,
    regions: Option<Regions>,
    scratches: Vec<Scratch<M>>,
}

struct Scratch<M: Arithmetic> {
    sums: CpuBuffer<M::Sum>,
    products: CpuBuffer<M::Sum>,
    dense: Dense<M>,
    repeater: Repeater<M>,
    window: usize,
}

impl CpuSpgemmPlan {
    pub(super) fn new<M: Arithmetic>(job: Job<M>, product: Structure) -> Result<Self> {
        let steps = Steps::new(&job, product)?;
        let needs_window =
            steps.list.iter().any(|step| matches!(step.method, Method::Given { .. }));
        let window = if needs_window { job.plan.window } else { 0 };
        let longest = steps.list.iter().map(|step| step.entries.len()).max().unwrap_or(0);
        let scratch = |_| {
            let mut dense = Dense::new(job.simd);
            dense.reserve(job.pool, window, window)?;
            let sums = CpuBuffer::unspecified(job.pool, longest + SPARE_SLOTS)?;
            let mut repeater = Repeater::default();
            repeater.reserve(job.pool)?;
            let products = CpuBuffer::unspecified(job.pool, JOINED_PRODUCTS + SLACK)?;
            Ok(Scratch { sums, products, dense, repeater, window })
        };
        let scratches = (0..job.plan.workers).map(scratch).collect::<Result<_>>()?;
        Ok(Self(Box::new(Refill { steps, tiles: job.tiles, regions: job.regions, scratches })))
    }

    /// Unlike `team::share`, rayon's iterators take no memory from the heap.
    pub(super) fn refill<M: Arithmetic>(
        &mut self,
        operands: &Operands<M>,
        product: Structure,
        mut values: &mut [M::Value],
    ) -> Result<()> {
        let refill = self.0.downcast_mut::<Refill<M>>();
        let Refill { steps, tiles, regions, scratches } = refill
            .ok_or_else(|| Error::invalid("plan", "another dtype", "that of the operands"))?;
        if let Some(tiles) = tiles {
            let blocks = Mutex::new(tiles.blocks(operands.b));
            scratches.par_iter_mut().for_each(|_| {
                std::iter::from_fn(|| lock(&blocks).next()).for_each(|block| block.fill(operands));
            });
        }
        let tasks = steps.tasks().map(|task| {
            let entries = task.iter().map(|step| step.entries.len()).sum();
            (task, values.split_off_mut(..entries).unwrap_or_default())
        });
        let tasks = Mutex::new(tasks);
        scratches.par_iter_mut().for_each(|scratch| {
            for (task, mut values) in std::iter::from_fn(|| lock(&tasks).next()) {
                for step in task {
                    let mut row =
                        Row::new(operands, tiles.as_ref(), step.rows.clone(), step.products);
                    if let Method::Given { is_piece: true } = step.method {
                        let columns = &product.columns[step.entries.clone()];
                        row.narrow(columns[0]..columns[columns.len() - 1] + 1, regions.as_ref());
                    }
                    scratch.run(step, row, &steps.slots, product);
                    let own = values.split_off_mut(..step.entries.len()).unwrap_or_default();
                    M::round_all(&scratch.sums, own);
                }
            }
        });
        Ok(())
    }
}

/// Lists the products of `row` in whole steps, so that short rows of B take no branch.
#[inline(never)]
fn list_products<M: Arithmetic>(row: &Row<M>, products: &mut [M::Sum]) {
    const STEP: usize = 4;
    let (values, mut len) = (row.operands.b_values, 0);
    row.walk(
        Reads { columns: false, step: STEP, ..Reads::ENTRIES },
        #[inline(always)]
        |scale, _, entries| {
            let (mut from, mut to) = (entries.start, len);
            len += entries.end - entries.start;
            while let Some(step) = values[from..].first_chunk::<STEP>() {
                products[to..to + STEP]
                    .copy_from_slice(&step.map(|value| M::multiply(scale, value)));
                (from, to) = (from + STEP, to + STEP);
                if to >= len {
                    return;
                }
            }
            for (product, &value) in products[to..len].iter_mut().zip(&values[from..]) {
                *product = M::multiply(scale, value);
            }
        },
    );
}

impl<M: Arithmetic> Scratch<M> {
    /// Leaves the step's entries at the start of `sums`.
    fn run(&mut self, step: &Step, mut row: Row<M>, slots: &[u16], product: Structure) {
        let Range { start, end } = step.entries;
        let sums = &mut self.sums[..end - start + SPARE_SLOTS];
        match step.method {
            Method::Mapped { first_slot }
                if step.products <= JOINED_PRODUCTS && is_slender(step.products, &row.terms) =>
            {
                sums.fill(M::EMPTY);
                list_products(&row, &mut self.products);
                for (&slot, &product) in
                    slots[first_slot..][..step.products].iter().zip(&*self.products)
                {
                    let sum = &mut sums[usize::from(slot)];
                    *sum = M::add(*sum, product);
                }
            }
            Method::Mapped { first_slot } => {
                sums.fill(M::EMPTY);
                let mut slots = &slots[first_slot..][..step.products];
                let values = row.operands.b_values;
                row.walk(
                    Reads { columns: false, ..Reads::ENTRIES },
                    #[inline(always)]
                    |scale, _, entries| {
                        let values = &values[entries];
                        let own = slots.split_off(..values.len()).unwrap_or_default();
                        for (&slot, &value) in own.iter().zip(values) {
                            let sum = &mut sums[usize::from(slot)];
                            *sum = M::add(*sum, M::multiply(scale, value));
                        }
                    },
                );
            }
            Method::Run { shift } => {
                let run =
                    Run { rows: step.rows.clone(), shift, above: product.row(step.rows.start - 1) };
                self.repeater.accumulate(row.operands, &run, Sink { columns: &mut [], sums });
            }
            Method::Given { .. } => {
                let columns = &product.columns[start..end];
                if takes_window(&mut row, columns, self.window) {
                    self.dense
                        .accumulate_given::<0>(&row, columns, |place, sum, _| sums[place] = sum);
                } else {
                    sums.fill(M::EMPTY);
                    search(&row, columns, |place, product| {
                        sums[place] = M::add(sums[place], product)
                    });
                }
            }
        }
    }
}
