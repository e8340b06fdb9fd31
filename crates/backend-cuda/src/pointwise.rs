//! An activation or its derivative over saved sums.

use sparsefuse_core::ops::{Addend, Operand, Pointwise, PointwiseOps};
use sparsefuse_core::{Element, Result};
use sparsefuse_kernels::POINTWISE;

use crate::Cuda;
use crate::call::Call;
use crate::gemm::Strided;
use crate::launch::Launch;

const THREADS: usize = 256;
/// The bytes of sums in a thread's run of columns.
const RUN_BYTES: usize = 16;
const MOST_STEPS: usize = 8;
/// The most blocks along a grid's y and z. The kernel loops over what is left.
const MOST_BLOCKS: usize = 65_535;

/// The parameter of every kernel in `pointwise.cu`.
#[repr(C)]
struct Formula {
    sums: Strided,
    gate: Strided,
    factor: Strided,
    residual: Strided,
    out: Strided,
    extents: [u64; 3],
    activation: u32,
    derivative: u32,
    vectors: u32,
    row_threads_log2: u32,
    steps: u32,
}

fn optional<'a, T: Element>(
    call: &mut Call<'a>,
    name: &'static str,
    operand: &Option<Operand<'a, T, Cuda>>,
) -> Result<Strided> {
    operand.as_ref().map_or(Ok(Strided::default()), |operand| Strided::read(call, name, operand))
}

impl PointwiseOps for Cuda {
    fn launch_pointwise<T: Element, S: Element>(
        &self,
        work: Pointwise<'_, T, S, Self>,
    ) -> Result<()> {
        let mut call = self.call()?;
        let sums = Strided::read(&mut call, "saved", &work.sums)?;
        let gate = optional(&mut call, "saved", &work.gate)?;
        let factor = optional(&mut call, "dy", &work.factor)?;
        let out = Strided::new::<T>(call.write("out", work.out.memory)?, work.out.at);
        let residual = match &work.residual {
            Some(Addend::Operand(operand)) => Strided::read(&mut call, "residual", operand)?,
            Some(Addend::Output) => out,
            None => Strided::default(),
        };

        let run = RUN_BYTES / size_of::<S>();
        let aligned = |operands: &[Strided], size| {
            operands.iter().all(|it| it.address == 0 || it.has_aligned_rows(run, size))
        };
        let vectors = aligned(&[sums, gate], size_of::<S>())
            && aligned(&[factor, residual, out], size_of::<T>());
        let [batches, rows, columns] = work.extents;
        let runs = columns.div_ceil(run);
        let row_threads = runs.min(THREADS).next_power_of_two();
        // Further runs share a thread's address arithmetic, as long as every core keeps its blocks.
        let blocks = 8 * self.facts().multiprocessors as usize;
        let steps =
            (batches * rows * runs / THREADS / blocks).min(runs / THREADS).clamp(1, MOST_STEPS);
        let grid = [
            runs.div_ceil(row_threads * steps),
            rows.div_ceil(THREADS / row_threads).min(MOST_BLOCKS),
            batches.min(MOST_BLOCKS),
        ];
        // A row of sums lies in device memory, so its blocks are far fewer than 2³¹.
        let grid = grid.map(|blocks| blocks as u32);
        let formula = Formula {
            sums,
            gate,
            factor,
            residual,
            out,
            extents: work.extents.map(|extent| extent as u64),
            activation: work.activation as u32,
            derivative: work.derivative.into(),
            vectors: vectors.into(),
            row_threads_log2: row_threads.ilog2(),
            steps: steps as u32,
        };
        let kernel = call.kernel(&POINTWISE, format_args!("pointwise_{}", T::DTYPE))?;
        let launch = Launch { grid, dependent: true, ..Launch::new(0, THREADS as u32) };
        // SAFETY: the builder has checked the placements, and the kernel stays within the extents.
        unsafe { call.launch(kernel, launch, &formula) }
    }
}
