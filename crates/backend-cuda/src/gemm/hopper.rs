//! What Hopper's kernels take beyond the problem: tensor maps and the shape of their pipeline.

use sparsefuse_core::Result;

use super::parameters::{HopperProblem, Problem, ShiftedProblem, Strided};
use super::plan::{Access, Plan, SharedMemory};
use super::tensor_map::TensorMap;
use super::work::Work;

/// `problem` names the operands that the kernel reads, whose rows have `k` elements of `size` bytes.
pub(super) fn parameters(
    work: &Work,
    plan: &Plan,
    problem: Problem,
    (k, size): (usize, usize),
    shared: SharedMemory,
    independent: bool,
) -> Result<ShiftedProblem> {
    let ([m, n, _], batches) = (work.extents(), work.batches);
    let operand_map = |matrix: &Strided, access, rows, box_rows: usize, sharers: usize| match access
    {
        Access::Across => {
            TensorMap::new(&matrix.transposed(), [batches, k, rows], size, 64 / sharers)
        }
        _ => TensorMap::new(matrix, [batches, rows, k], size, box_rows / sharers),
    };
    let mut hopper = HopperProblem {
        x_map: operand_map(&problem.x, plan.x, m, plan.kernel.tokens, plan.sharers)?,
        problem,
        steps: plan.steps(work) as u32,
        sharers: plan.sharers as u32,
        x_across: (plan.x == Access::Across).into(),
        weights_across: (plan.weights == Access::Across).into(),
        buffers: shared.buffers as u32,
        boxed: plan.is_boxed(work).into(),
        independent: independent.into(),
        weights_once: (m <= plan.kernel.tokens && batches == 1).into(),
        ..HopperProblem::default()
    };
    let mut row_class_maps = [TensorMap::default(); 8];
    if plan.kernel.shifted {
        for (class, map) in row_class_maps.iter_mut().enumerate() {
            *map = TensorMap::row_class(&problem.weights[0], [batches, n, k], class)?;
        }
    } else if !plan.reads_sparse(work) {
        for (map, weights) in
            hopper.weight_maps.iter_mut().zip(&problem.weights[..problem.sources()])
        {
            *map = operand_map(weights, plan.weights, n, 64, 1)?;
        }
    }
    if hopper.boxed != 0 {
        let output_map = |matrix| TensorMap::new(matrix, [batches, m, n], size, 32);
        hopper.out_map = output_map(&problem.epilogue.out)?;
        hopper.addend_map = work.addend().map(output_map).transpose()?.unwrap_or_default();
    }
    Ok(ShiftedProblem { hopper, row_class_maps })
}
