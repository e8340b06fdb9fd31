//! What Hopper's kernels take beyond the problem: tensor maps and the shape of their pipeline.

use sparsefuse_core::Result;

use super::parameters::{HopperProblem, Problem, ShiftedProblem, Strided};
use super::plan::{Access, Plan, Shared, SharedMemory};
use super::tensor_map::TensorMap;
use super::work::Work;
use crate::device::Facts;

/// `problem` names the operands that the kernel reads, whose rows have `k` elements of `size` bytes.
pub(super) fn parameters(
    work: &Work,
    plan: &Plan,
    facts: &Facts,
    problem: Problem,
    (k, size): (usize, usize),
    shared: SharedMemory,
    independent: bool,
) -> Result<ShiftedProblem> {
    let ([m, n, _], batches) = (work.extents(), work.batches);
    // The map for whole boxes, and the one for the rows that are left.
    let operand_maps =
        |matrix: &Strided, access, rows: usize, tile: usize, sharers: usize| -> Result<_> {
            if access == Access::Across {
                return Ok([TensorMap::new(
                    &matrix.transposed(),
                    [batches, k, rows],
                    size,
                    64 / sharers,
                )?; 2]);
            }
            let map = |box_rows| TensorMap::new(matrix, [batches, rows, k], size, box_rows);
            let whole = tile / sharers;
            Ok(match (rows >= whole, rows % whole) {
                (true, left @ 1..) => [map(whole)?, map(left)?],
                _ => [map(rows.min(whole))?; 2],
            })
        };
    let [x_map, x_edge_map] =
        operand_maps(&problem.x, plan.x, m, plan.kernel.tokens, plan.sharers_of(Shared::X))?;
    let weights_once = m <= plan.kernel.tokens && batches == 1;
    // Together, about what memory delivers between two kernels' main loops.
    let blocks = plan.tiles(work) * plan.splits;
    let lead = match blocks {
        _ if !weights_once || plan.weights != Access::Direct => 0,
        ..=128 => 8,
        _ => 4,
    };
    let mut hopper = HopperProblem {
        x_map,
        x_edge_map,
        problem,
        steps: plan.steps(work) as u32,
        tokens: plan.kernel.tokens as u32,
        stage_bytes: plan.stage_bytes(work) as u32,
        sharers: plan.sharers() as u32,
        shares_weights: (plan.shared == Some(Shared::Weights)).into(),
        x_across: (plan.x == Access::Across).into(),
        weights_across: (plan.weights == Access::Across).into(),
        buffers: shared.buffers as u32,
        independent: independent.into(),
        weights_once: weights_once.into(),
        lead,
        // With fewer blocks, the next kernel's would crowd onto the idle multiprocessors.
        admits_early: (work.sparse && blocks > facts.multiprocessors as usize).into(),
        ..HopperProblem::default()
    };
    let mut row_class_maps = [TensorMap::default(); 8];
    if plan.kernel.is_shifted() {
        for (class, map) in row_class_maps.iter_mut().enumerate() {
            *map = TensorMap::row_class(&problem.weights[0], [batches, n, k], class)?;
        }
    } else if !plan.reads_sparse(work) {
        for (source, weights) in work.weights().iter().enumerate() {
            [hopper.weight_maps[source], hopper.weight_edge_maps[source]] =
                operand_maps(weights, plan.weights, n, 64, 1)?;
        }
    }
    if plan.kernel.is_boxed() {
        let output_map = |matrix| TensorMap::new(matrix, [batches, m, n], size, 16);
        hopper.out_map = output_map(&problem.epilogue.out)?;
        hopper.addend_map = work.addend().map(output_map).transpose()?.unwrap_or_default();
    }
    Ok(ShiftedProblem { hopper, row_class_maps })
}
