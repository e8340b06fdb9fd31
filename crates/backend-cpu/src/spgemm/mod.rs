//! CSR × CSR, row by row.
//!
//! `plan` counts products and cuts tasks, a `worker` sends each row to the `dense`, `esc` or `hash`
//! accumulator that `choice` picks, and `assemble` joins the tasks in order. This file sizes the
//! result beforehand.

mod arithmetic;
mod assemble;
mod choice;
mod dense;
mod esc;
mod hash;
mod kinship;
mod operands;
mod plan;
mod repeat;
mod simd;
mod team;
#[cfg(test)]
mod tests;
mod tiles;
mod worker;

use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Filter, Spgemm, SpgemmOps, Transposed,
};
use sparsefuse_core::{Algorithm, DType, Element, Error, Result, with_element};
use sparsefuse_ops_sparse::schedule::least_kept_magnitude;

use self::arithmetic::{Arithmetic, Pattern, Real};
use self::assemble::{assemble, tally};
use self::operands::{Operands, Structure};
use self::plan::{Plan, Task};
use self::simd::Simd;
use self::tiles::Tiles;
use self::worker::Job;
use crate::Cpu;
use crate::buffer::{CpuBuffer, check_fits_in_memory};

/// How many rows are computed to estimate the size of a large result.
const SAMPLES: usize = 64;
/// A result that fills less than one part in this many of its buffers moves to smaller ones.
const MAX_EXCESS: usize = 4;

fn check_filter(filter: &Filter<'_, Cpu>) -> Result<()> {
    if filter.by_place() || filter.keep_above.is_some() || filter.top_k.is_some() {
        return Err(Error::Unsupported("this SpGEMM filter on this backend".into()));
    }
    Ok(())
}

impl SpgemmOps for Cpu {
    type SpgemmPlan = ();

    fn plan_spgemm<T: Element>(
        &self,
        _: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
    ) -> Result<()> {
        Err(Error::Unsupported("SpGEMM plans on this backend".into()))
    }

    fn refill_spgemm<T: Element>(
        &self,
        _: &mut (),
        _: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
        _: &mut Self::Memory<T>,
    ) -> Result<()> {
        Err(Error::Unsupported("SpGEMM plans on this backend".into()))
    }

    fn transpose_pattern(&self, _: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        Err(Error::Unsupported("CSR transposes on this backend".into()))
    }

    fn gather<T: Element>(
        &self,
        _: &Self::Memory<T>,
        _: &Self::Memory<u64>,
        _: &mut Self::Memory<T>,
        _: usize,
    ) -> Result<()> {
        Err(Error::Unsupported("CSR transposes on this backend".into()))
    }

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        check_filter(&call.filter)?;
        Product::new(self, &call).count()
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        check_filter(&call.filter)?;
        let values =
            [call.a, call.b].map(|matrix| bytemuck::cast_slice(&matrix.values[..matrix.nnz]));
        let least_kept = least_kept_magnitude::<T>(call.filter.drop_tolerance);
        let (offsets, columns, values) =
            Product::new(self, &call).multiply(T::DTYPE, values, least_kept)?;
        Ok(CsrBuffers { nnz: columns.len(), offsets, columns, values: values.cast() })
    }
}

/// A call without its element type, so that the kernels are compiled in this crate only.
struct Product<'a> {
    device: &'a Cpu,
    simd: Simd,
    a: Structure<'a>,
    b: Structure<'a>,
    algorithm: Algorithm,
    budget: usize,
}

type Arrays<V> = (CpuBuffer<u64>, CpuBuffer<u32>, CpuBuffer<V>);

impl<'a> Product<'a> {
    fn new<T: Element>(device: &'a Cpu, call: &Spgemm<'a, T, Cpu>) -> Self {
        let [a, b] = [call.a, call.b].map(|CsrArrays { shape, nnz, offsets, columns, .. }| {
            Structure { width: shape[1], offsets: &offsets[..=shape[0]], columns: &columns[..nnz] }
        });
        let (algorithm, budget) = (call.algorithm, call.scratch_budget);
        Self { device, simd: Simd::best(), a, b, algorithm, budget }
    }

    fn plan(&self) -> Result<Plan<'a>> {
        Plan::new(&self.device.pool, self.a, self.b, self.budget)
    }

    fn job<'b, M: Arithmetic>(
        &'b self,
        plan: &'b Plan,
        [a_values, b_values]: [&'b [M::Value]; 2],
        least_kept: u64,
    ) -> Result<Job<'b, M>> {
        let &Self { device, simd, a, b, algorithm, .. } = self;
        let operands = Operands { a, b, a_values, b_values };
        let tiles = match algorithm {
            Algorithm::Auto => Tiles::new(&device.pool, &operands, plan)?,
            _ => None,
        };
        Ok(Job { pool: &device.pool, simd, plan, operands, tiles, algorithm, least_kept })
    }

    /// The symbolic phase.
    fn count(&self) -> Result<u64> {
        let [a, b] = [self.a, self.b].map(|matrix| vec![(); matrix.columns.len()]);
        let plan = self.plan()?;
        let tasks = plan.tasks().map(|task| (task, ()));
        tally(&self.job::<Pattern>(&plan, [&a, &b], 0)?, tasks, |(), len| len as u64)
    }

    /// The numeric phase.
    fn multiply(&self, dtype: DType, values: [&[u8]; 2], least_kept: u64) -> Result<Arrays<u8>> {
        let plan = self.plan()?;
        with_element!(dtype, T => {
            let job = self.job::<Real<T>>(&plan, values.map(bytemuck::cast_slice), least_kept)?;
            let (offsets, columns, values) = self.run(&job)?;
            Ok((offsets, columns, values.cast()))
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
        let bound = job.plan.max_entries();
        let likely =
            if bound <= self.budget / entry_bytes { bound } else { estimate(job)?.min(bound) };
        let (mut columns, mut values) = match allocate(likely) {
            Ok(buffers) => buffers,
            Err(_) if job.least_kept > 0 => Default::default(),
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
    team::share(workers.min(pieces.len()), pieces, |pieces| {
        pieces.for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
    });
}

/// A number of entries that the result is unlikely to exceed, from rows sampled by their products.
fn estimate<M: Arithmetic>(job: &Job<M>) -> Result<usize> {
    let plan = job.plan;
    let stride = plan.products.div_ceil(SAMPLES).max(1);
    let (mut tasks, mut assumed) = (Vec::new(), 0.0);
    for (row, products) in plan.rows_at_every(stride) {
        let max_entries = products.min(job.operands.b.width);
        if products > stride / 8 || max_entries > plan.task_entries {
            assumed += max_entries as f64 / products as f64;
        } else {
            tasks.push((Task { rows: row..row + 1, piece: None }, products));
        }
    }
    let measured = tally(job, tasks.into_iter(), |products, len| len as f64 / products as f64)?;
    // Each sample is a share between 0 and 1, so their sum varies by less than its square root.
    let shares: f64 = measured + assumed;
    Ok(((shares + shares.sqrt() + 1.0) * stride as f64) as usize)
}
