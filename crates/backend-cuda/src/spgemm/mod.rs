//! CSR × CSR on the kernels of `kernels/cuda/spgemm.cu`.

mod check;
mod choice;
mod giants;
mod mailbox;
mod pieces;
mod pipeline;
mod problem;
mod transpose;

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Gather, Spgemm, SpgemmOps, Transposed,
};
use sparsefuse_core::{Algorithm, DType, Device, Element, Plain, Result};
use sparsefuse_ops_sparse::schedule::{least_kept_magnitude, least_kept_rank, nan_magnitude};

use self::giants::Giants;
pub(crate) use self::mailbox::Mailbox;
use self::pipeline::Pipeline;
use self::problem::{Csr, Filter, Problem, Summary};
use crate::Cuda;
use crate::call::Call;

/// The outcome of a product's symbolic phase: its rows, profiled and listed by bin.
pub struct SpgemmPlan {
    scratch: Scratch,
    summary: Summary,
    giants: Giants,
}

#[derive(Default)]
struct Scratch {
    /// `None` if the product has no entries.
    rows: Option<CudaSlice<u8>>,
    giants: Option<CudaSlice<u8>>,
}

impl SpgemmOps for Cuda {
    type SpgemmPlan = SpgemmPlan;

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        let mut scratch = Scratch::default();
        let Some(mut pipeline) = count_rows(self, &call, &mut scratch.rows)? else { return Ok(0) };
        Ok(measure(&mut pipeline, &call, &mut scratch.giants, |_| Ok(()))?.entries)
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        let rows = call.a.shape[0];
        let (mut offsets, mut columns, mut values) = (None, None, None);
        let (mut scratch, mut nnz) = (Scratch::default(), 0);
        if let Some(mut pipeline) = count_rows(self, &call, &mut scratch.rows)? {
            let home = &mut offsets;
            let summary = measure(&mut pipeline, &call, &mut scratch.giants, move |pipeline| {
                pipeline.problem.out.offsets = pipeline.allocate(home, rows + 1)?;
                pipeline.place()
            })?;
            nnz = usize::try_from(summary.entries).unwrap_or(usize::MAX);
            pipeline.problem.out.columns = pipeline.allocate(&mut columns, nnz)?;
            pipeline.problem.out.values = pipeline.allocate(&mut values, nnz)?;
            pipeline.multiply(kernel_element(T::DTYPE), &summary)?;
        }
        Ok(CsrBuffers {
            nnz,
            offsets: or_zeros(self, offsets, rows + 1)?,
            columns: or_zeros(self, columns, 0)?,
            values: or_zeros(self, values, 0)?,
        })
    }

    fn plan_spgemm<T: Element>(
        &self,
        call: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
    ) -> Result<SpgemmPlan> {
        let mut scratch = Scratch::default();
        let (summary, giants) = match count_rows(self, &call, &mut scratch.rows)? {
            Some(mut pipeline) => (
                pipeline.first_tally(call.scratch_budget, &mut scratch.giants, Pipeline::place)?,
                pipeline.giants.clone(),
            ),
            None => Default::default(),
        };
        Ok(SpgemmPlan { scratch, summary, giants })
    }

    fn refill_spgemm<T: Element>(
        &self,
        plan: &mut SpgemmPlan,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
        values: &mut CudaSlice<T>,
    ) -> Result<()> {
        let mut pipeline = describe(self, &call)?;
        let Some(scratch) = plan.scratch.rows.as_mut().filter(|_| product.nnz > 0) else {
            return Ok(());
        };
        let base = pipeline.call.write("plan", scratch)?;
        pipeline.problem.place_scratch(base, true);
        if let Some(scratch) = &mut plan.scratch.giants {
            pipeline.giants = plan.giants.clone();
            pipeline.giants.scratch = pipeline.call.write("plan", scratch)?;
        }
        pipeline.problem.out.offsets = pipeline.call.read("out", product.offsets)?;
        pipeline.problem.out.values = pipeline.call.write("out", values)?;
        pipeline.multiply(kernel_element(T::DTYPE), &plan.summary)
    }

    fn transpose_pattern(&self, pattern: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        transpose::pattern(self, pattern)
    }

    fn valid_entries(
        &self,
        shape: [usize; 2],
        offsets: &CudaSlice<u64>,
        columns: &CudaSlice<u32>,
    ) -> Result<Option<usize>> {
        check::valid_entries(self, shape, offsets, columns)
    }

    fn gather<T: Element>(&self, call: Gather<'_, T, Self>) -> Result<()> {
        let Gather { from, sources, to, len } = call;
        transpose::gather(self, from, sources, to, len)
    }
}

/// f16 and bf16 share their kernels.
fn kernel_element(dtype: DType) -> &'static str {
    if dtype.size() == 2 { "u16" } else { dtype.name() }
}

/// The buffer that the kernels filled or, where there was nothing to compute, `len` zeros.
fn or_zeros<P: Plain>(
    device: &Cuda,
    buffer: Option<CudaSlice<P>>,
    len: usize,
) -> Result<CudaSlice<P>> {
    buffer.map_or_else(|| device.allocate_zeroed(len), Ok)
}

fn addresses<'a>(
    call: &mut Call<'a>,
    operand: &'static str,
    pattern: CsrPattern<'a, Cuda>,
) -> Result<Csr> {
    let (offsets, columns) =
        (call.read(operand, pattern.offsets)?, call.read(operand, pattern.columns)?);
    Ok(Csr { offsets, columns, values: 0 })
}

/// Starts a call, with all of the problem that follows from the operands and options.
fn describe<'a, T: Element>(
    device: &'a Cuda,
    operands: &Spgemm<'a, T, Cuda>,
) -> Result<Pipeline<'a>> {
    let &Spgemm { a, b, algorithm, filter, .. } = operands;
    let mut call = device.call()?;
    let mask = filter.mask.map(|mask| addresses(&mut call, "mask", mask)).transpose()?;
    let mut operand = |name, matrix: CsrArrays<'a, T, Cuda>| -> Result<Csr> {
        Ok(Csr {
            values: call.read(name, matrix.values)?,
            ..addresses(&mut call, name, matrix.pattern())?
        })
    };
    let products = choice::likely_products(a.nnz, b.nnz, b.shape[0]);
    let [giant_terms, giant_products] =
        if algorithm == Algorithm::Hash { [u32::MAX; 2] } else { choice::giant_limits(products) };
    let problem = Problem {
        a: operand("a", a)?,
        b: operand("b", b)?,
        filter: Filter {
            mask_offsets: mask.unwrap_or_default().offsets,
            mask_columns: mask.unwrap_or_default().columns,
            least_magnitude: least_kept_magnitude::<T>(filter.drop_tolerance),
            least_rank: least_kept_rank::<T>(filter.keep_above),
            nan_magnitude: nan_magnitude::<T>(),
            first_row: filter.first_row,
            top_k: filter.top_k.map_or(u32::MAX, |top| top.k),
            by_magnitude: filter.top_k.is_some_and(|top| top.by_magnitude),
            skip_diagonal: filter.skip_diagonal,
            upper_triangle: filter.upper_triangle,
            // That kernel walks whole rows of b, and numbers their entries in 31 bits.
            mask_leads: mask.is_some()
                && algorithm == Algorithm::Auto
                && i32::try_from(b.nnz).is_ok(),
            needs_count: filter.by_place() || filter.by_value(),
        },
        rows: a.shape[0] as u32,
        width: b.shape[1] as u32,
        list_capacity: a.shape[0].min(a.nnz) as u32,
        algorithm: match algorithm {
            Algorithm::Auto => 0,
            Algorithm::Esc => 1,
            Algorithm::Hash => 2,
        },
        is_bf16: u32::from(T::DTYPE == DType::BF16),
        merge_limit: choice::merge_limit(a.shape[0], b.nnz, device.facts()),
        count_limit: choice::count_limit(products),
        giant_terms,
        giant_products,
        block_bytes: choice::block_bytes(device.facts()),
        ..Problem::default()
    };
    Ok(Pipeline::new(call, problem))
}

/// Queues the count of each row's entries, unless an operand has none. A tally must follow.
fn count_rows<'a, T: Element>(
    device: &'a Cuda,
    operands: &Spgemm<'a, T, Cuda>,
    scratch: &'a mut Option<CudaSlice<u8>>,
) -> Result<Option<Pipeline<'a>>> {
    let mut pipeline = describe(device, operands)?;
    if operands.a.nnz == 0 || operands.b.nnz == 0 {
        return Ok(None);
    }
    pipeline.prepare(scratch, true)?;
    pipeline.count()?;
    Ok(Some(pipeline))
}

/// Waits for the size of the filtered product. `meanwhile` runs during the tally that finds it.
fn measure<'a, T: Element>(
    pipeline: &mut Pipeline<'a>,
    operands: &Spgemm<'a, T, Cuda>,
    for_giants: &'a mut Option<CudaSlice<u8>>,
    meanwhile: impl FnOnce(&mut Pipeline<'a>) -> Result<()>,
) -> Result<Summary> {
    let budget = operands.scratch_budget;
    if !pipeline.problem.filter.needs_count {
        return pipeline.first_tally(budget, for_giants, meanwhile);
    }
    let unfiltered = pipeline.first_tally(budget, for_giants, Pipeline::place)?;
    pipeline.multiply(kernel_element(T::DTYPE), &unfiltered)?;
    pipeline.tally(meanwhile)
}
