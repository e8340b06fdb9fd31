//! One call from start to end: its plan, the size of its result, and the pass that fills it.

use sparsefuse_core::ops::Spgemm;
use sparsefuse_core::{Algorithm, DType, Element, Result, with_element};

use super::arithmetic::{Arithmetic, Pattern, Real};
use super::assemble::{assemble, tally};
use super::filter::Filter;
use super::operands::{Operands, Structure};
use super::plan::Plan;
use super::refill::CpuSpgemmPlan;
use super::regions::Regions;
use super::simd::Simd;
use super::tasks::Task;
use super::team;
use super::tiles::Tiles;
use super::worker::Job;
use crate::Cpu;
use crate::buffer::{CpuBuffer, check_fits_in_memory};

/// How many rows are computed to estimate the size of a large result.
pub(super) const SAMPLES: usize = 64;
/// A result that fills less than one part in this many of its buffers moves to smaller ones.
const MAX_EXCESS: usize = 4;

/// A call without its element type, so that the kernels are compiled in this crate only.
pub(super) struct Product<'a> {
    pub device: &'a Cpu,
    pub simd: Simd,
    pub a: Structure<'a>,
    pub b: Structure<'a>,
    pub algorithm: Algorithm,
    pub filter: Filter<'a>,
    pub budget: usize,
}

type Arrays<V> = (CpuBuffer<u64>, CpuBuffer<u32>, CpuBuffer<V>);

impl<'a> Product<'a> {
    pub fn new<T: Element>(device: &'a Cpu, call: &Spgemm<'a, T, Cpu>) -> Self {
        let [a, b] = [call.a, call.b].map(|matrix| Structure::new(matrix.pattern()));
        let (algorithm, budget) = (call.algorithm, call.scratch_budget);
        Self {
            device,
            simd: Simd::best(),
            a,
            b,
            algorithm,
            filter: Filter::new::<T>(&call.filter),
            budget,
        }
    }

    fn plan(&self) -> Result<Plan<'a>> {
        Plan::new(&self.device.pool, self.a, self.b, &self.filter, self.budget)
    }

    fn job<'b, M: Arithmetic>(
        &'b self,
        plan: &'b Plan,
        [a_values, b_values]: [&'b [M::Value]; 2],
    ) -> Result<Job<'b, M>> {
        let &Self { device, simd, a, b, algorithm, filter, .. } = self;
        let operands = Operands { a, b, a_values, b_values };
        let tiles = match algorithm {
            Algorithm::Auto => Tiles::new(&device.pool, &operands, plan)?,
            _ => None,
        };
        let has_wide_pieces = algorithm == Algorithm::Auto && tiles.is_none();
        let wide = if has_wide_pieces { plan.wide_entries() } else { 0 };
        let regions = Regions::new(&device.pool, plan, wide)?;
        Ok(Job {
            pool: &device.pool,
            simd,
            plan,
            operands,
            tiles,
            regions,
            wide,
            algorithm,
            filter,
        })
    }

    /// The symbolic phase.
    pub fn count(&self) -> Result<u64> {
        let [a, b] = [self.a, self.b].map(|matrix| vec![(); matrix.columns.len()]);
        let plan = self.plan()?;
        let job = self.job::<Pattern>(&plan, [&a, &b])?;
        tally(&job, plan.tasks(false, job.wide).map(|task| (task, ())), |(), len| len as u64)
    }

    /// The numeric phase.
    pub fn multiply(&self, dtype: DType, values: [&[u8]; 2]) -> Result<Arrays<u8>> {
        let plan = self.plan()?;
        with_element!(dtype, T => {
            let job = self.job::<Real<T>>(&plan, values.map(bytemuck::cast_slice))?;
            let (offsets, columns, values) = self.run(&job)?;
            Ok((offsets, columns, values.cast()))
        })
    }

    /// Prepares to repeat the call, which gave `product`.
    pub fn plan_refills(
        &self,
        dtype: DType,
        values: [&[u8]; 2],
        product: Structure,
    ) -> Result<CpuSpgemmPlan> {
        let plan = self.plan()?;
        with_element!(dtype, T => CpuSpgemmPlan::new(self.job::<Real<T>>(&plan, values.map(bytemuck::cast_slice))?, product))
    }

    pub fn refill(
        &self,
        plan: &mut CpuSpgemmPlan,
        dtype: DType,
        values: [&[u8]; 2],
        product: Structure,
        out: &mut [u8],
    ) -> Result<()> {
        with_element!(dtype, T => {
            let [a_values, b_values] = values.map(bytemuck::cast_slice);
            let operands = Operands::<Real<T>> { a: self.a, b: self.b, a_values, b_values };
            plan.refill(&operands, product, bytemuck::cast_slice_mut(out))
        })
    }

    /// Computes into buffers of a generous size, whose excess is never touched. If they turn out too
    /// small or cannot be had, that pass only counts, and a second one fills buffers of the exact size.
    fn run<M: Arithmetic>(&self, job: &Job<M>) -> Result<Arrays<M::Value>> {
        let entry_bytes = size_of::<u32>() + size_of::<M::Value>();
        let allocate = |len: usize| {
            check_fits_in_memory(len.saturating_mul(entry_bytes))?;
            Ok((CpuBuffer::unspecified(job.pool, len)?, CpuBuffer::unspecified(job.pool, len)?))
        };
        let mut offsets = CpuBuffer::unspecified(job.pool, self.a.rows() + 1)?;
        offsets[0] = 0;
        let per_row = self.filter.top_k.map_or(usize::MAX, |top| top.k as usize);
        let bound = job.plan.max_entries().min(per_row.saturating_mul(self.a.rows()));
        let likely =
            if bound <= self.budget / entry_bytes { bound } else { estimate(job)?.min(bound) };
        let (mut columns, mut values) = match allocate(likely) {
            Ok(buffers) => buffers,
            Err(_) if !self.filter.keeps_all() => Default::default(),
            Err(_) => {
                check_fits_in_memory(job.plan.min_entries().saturating_mul(entry_bytes))?;
                allocate(self.count()? as usize)?
            }
        };
        let nnz = assemble(job, &mut offsets[1..], &mut columns, &mut values)?;
        if nnz > columns.len() {
            drop((columns, values));
            (columns, values) = allocate(nnz)?;
            assemble(job, &mut offsets[1..], &mut columns, &mut values)?;
        } else if nnz < columns.len() / MAX_EXCESS
            && let Result::Ok(mut exact) = allocate(nnz)
        {
            copy(job.plan.workers, &columns, &mut exact.0);
            copy(job.plan.workers, &values, &mut exact.1);
            (columns, values) = exact;
        }
        columns.truncate(nnz);
        values.truncate(nnz);
        Ok((offsets, columns, values))
    }
}

/// Fills `to` from the start of `from`.
fn copy<V: Copy + Send + Sync>(workers: usize, from: &[V], to: &mut [V]) {
    const PIECE: usize = 64 << 10;
    let pieces = to.chunks_mut(PIECE).zip(from.chunks(PIECE));
    team::share(workers, pieces, |pieces| {
        pieces.for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
    });
}

/// A number of entries that the result is unlikely to exceed, from rows sampled by their products.
fn estimate<M: Arithmetic>(job: &Job<M>) -> Result<usize> {
    let plan = job.plan;
    let stride = plan.products.div_ceil(SAMPLES).max(1);
    let (mut tasks, mut assumed) = (Vec::new(), 0.0);
    for (row, products) in plan.rows_at_every(stride) {
        let max_entries = plan.chunk(row).max_entries;
        if products > stride / 8 || max_entries > plan.task_entries {
            assumed += max_entries.min(products) as f64 / products as f64;
        } else {
            tasks.push((Task::whole(row..row + 1), products));
        }
    }
    let measured = tally(job, tasks.into_iter(), |products, len| len as f64 / products as f64)?;
    // Each sample is a share between 0 and 1, so their sum varies by less than its square root.
    let shares: f64 = measured + assumed;
    Ok(((shares + shares.sqrt() + 1.0) * stride as f64) as usize)
}
