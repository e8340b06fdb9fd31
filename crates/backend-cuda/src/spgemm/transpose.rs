//! The launches of `kernels/cuda/spgemm/transpose.cuh`.

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{CsrPattern, Transposed};
use sparsefuse_core::{Element, Result};
use sparsefuse_kernels::SPGEMM;

use super::pipeline::Pipeline;
use super::problem::{BINS, Problem, SYMBOLIC_THREADS};
use super::{addresses, kernel_element, or_zeros};
use crate::Cuda;
use crate::launch::Launch;

#[repr(C)]
struct Gather {
    from: u64,
    sources: u64,
    to: u64,
    count: u64,
}

/// For a kernel that strides over `count` items.
fn blocks_for(device: &Cuda, count: usize) -> u32 {
    count.div_ceil(SYMBOLIC_THREADS as usize).min(32 * device.facts().multiprocessors as usize)
        as u32
}

pub(super) fn pattern(device: &Cuda, pattern: CsrPattern<'_, Cuda>) -> Result<Transposed<Cuda>> {
    let CsrPattern { shape: [width, rows], nnz, .. } = pattern;
    let (mut scratch, mut offsets, mut columns, mut sources) = (None, None, None, None);
    if nnz > 0 {
        let mut call = device.call()?;
        let problem = Problem {
            a: addresses(&mut call, "matrix", pattern)?,
            rows: rows as u32,
            width: width as u32,
            list_capacity: rows.min(nnz) as u32,
            ..Problem::default()
        };
        let mut pipeline = Pipeline::new(call, problem);
        pipeline.prepare(&mut scratch, false)?;
        pipeline.problem.out.offsets = pipeline.allocate(&mut offsets, rows + 1)?;
        pipeline.problem.out.columns = pipeline.allocate(&mut columns, nnz)?;
        pipeline.problem.out.values = pipeline.allocate(&mut sources, nnz)?;
        // SAFETY: the scratch has a length for each row.
        unsafe { pipeline.call.zero(pipeline.problem.lengths, 4 * rows) }?;
        pipeline.symbolic("count_columns", blocks_for(device, nnz))?;
        pipeline.symbolic("bin_columns", blocks_for(device, rows))?;
        let summary = pipeline.tally(|pipeline| {
            pipeline.place()?;
            pipeline.symbolic("deal_entries", blocks_for(device, nnz))
        })?;
        pipeline.for_each_run(&summary, |pipeline, run, launch| {
            let kernel = BINS[run.bin].kernel;
            let threads = if kernel == "esc_windows" { 1024 } else { launch.threads };
            pipeline.launch(["sort", kernel], Launch { threads, ..launch })
        })?;
    }
    Ok(Transposed {
        offsets: or_zeros(device, offsets, rows + 1)?,
        columns: or_zeros(device, columns, 0)?,
        sources: or_zeros(device, sources, 0)?,
    })
}

pub(super) fn gather<T: Element>(
    device: &Cuda,
    from: &CudaSlice<T>,
    sources: &CudaSlice<u64>,
    to: &mut CudaSlice<T>,
    len: usize,
) -> Result<()> {
    let mut call = device.call()?;
    let gather = Gather {
        from: call.read("values", from)?,
        sources: call.read("sources", sources)?,
        to: call.write("out", to)?,
        count: len as u64,
    };
    let kernel = call.kernel(&SPGEMM, format_args!("{}_gather", kernel_element(T::DTYPE)))?;
    // SAFETY: `Gather` mirrors the kernel's parameter, and the trait's contract bounds the indices.
    unsafe { call.launch(kernel, Launch::new(blocks_for(device, len), SYMBOLIC_THREADS), &gather) }
}
