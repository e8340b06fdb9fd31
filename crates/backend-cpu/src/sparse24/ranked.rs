//! Pruning by anything but magnitude, one group at a time.

use bytemuck::bytes_of;
use sparsefuse_core::ops::{Matrix, Operand, Ranking};
use sparsefuse_core::{DType, Element};

use super::Chunk;
use crate::Cpu;

/// Fills the panel whose first row is `first_row`.
pub fn prune_panel<T: Element>(
    dense: &Matrix<'_, T, Cpu>,
    ranking: &Ranking<'_, T, Cpu>,
    first_row: usize,
    panel: &mut [u8],
) {
    let (layout, [n, k]) = (Chunk::new(T::DTYPE), dense.shape);
    if !matches!(ranking, Ranking::Unchanged) {
        panel.fill(0);
    }
    for (lane, row) in (first_row..n).take(layout.rows()).enumerate() {
        let weight = |column: usize| match ranking {
            _ if column >= k => T::default(),
            Ranking::Mask(mask) if get(mask, row, column).magnitude_bits() == 0 => T::default(),
            _ => get(&dense.elements, row, column),
        };
        let rank = |column: usize| match ranking {
            Ranking::ColumnScales(scales) if column < k => {
                let product = (weight(column).to_f64() * f64::from(get(scales, row, column))).abs();
                if T::DTYPE == DType::F64 { product } else { f64::from(product as f32) }
            }
            Ranking::Scores(scores) if column < k => get(scores, row, column).into(),
            Ranking::Mask(mask) if column < k => {
                (get(mask, row, column).magnitude_bits() != 0).into()
            }
            _ => f64::NEG_INFINITY,
        };
        for group in 0..k.div_ceil(4) {
            if !matches!(ranking, Ranking::Unchanged) {
                let mask = two_highest([0, 1, 2, 3].map(|position| rank(4 * group + position)));
                layout.set_mask(panel, lane, group, mask);
            }
            for (kept, position) in layout.positions(panel, lane, group).into_iter().enumerate() {
                let value = &mut panel[layout.values_of(group) + layout.value_of(lane, kept)..];
                value[..layout.size].copy_from_slice(bytes_of(&weight(4 * group + position)));
            }
        }
    }
}

fn get<T: Element>(matrix: &Operand<'_, T, Cpu>, row: usize, column: usize) -> T {
    matrix.memory[matrix.at.index(0, row, column)]
}

/// The mask of the two highest ranks. NaN is highest, and the earlier one wins a tie.
#[inline]
fn two_highest(ranks: [f64; 4]) -> u32 {
    let mut losses = [0; 4];
    for (early, late) in [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)] {
        let early_wins = ranks[early].is_nan() | (ranks[early] >= ranks[late]);
        losses[early] += u32::from(!early_wins);
        losses[late] += u32::from(early_wins);
    }
    (0..4).map(|position| u32::from(losses[position] < 2) << position).sum()
}
