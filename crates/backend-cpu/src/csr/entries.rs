//! The entry-wise calls. Memory sets their pace, so they compute in f64.

use std::ops::Range;

use rayon::prelude::*;
use sparsefuse_core::ops::{CsrArrays, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows};
use sparsefuse_core::{Device, Element, Result};
use sparsefuse_ops_sparse::schedule::row_chunks;

use super::offsets_of;
use crate::Cpu;

/// The entries that are worth a task, and the rows.
const TASK_ENTRIES: usize = 32 << 10;
const TASK_ROWS: usize = 4 << 10;

fn entries_of(offsets: &[u64], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

/// Hands `fill` each row, or each part of one that a task has: its entries and their values.
fn fill_by_rows<T: Element>(
    pattern: CsrPattern<'_, Cpu>,
    values: &mut [T],
    fill: impl Fn(usize, Range<usize>, &mut [T]) + Sync,
) {
    let offsets = offsets_of(pattern);
    values[..pattern.nnz].par_chunks_mut(TASK_ENTRIES).enumerate().for_each(|(task, mut rest)| {
        let mut start = task * TASK_ENTRIES;
        let mut row = offsets[1..].partition_point(|&end| end <= start as u64);
        while !rest.is_empty() {
            let end = (offsets[row + 1] as usize).min(start + rest.len());
            let (own, later) = rest.split_at_mut(end - start);
            if !own.is_empty() {
                fill(row, start..end, own);
            }
            (start, row, rest) = (end, row + 1, later);
        }
    });
}

pub(super) fn diagonal<T: Element>(matrix: CsrArrays<'_, T, Cpu>, out: Output<'_, T, Cpu>) {
    let slots = out.memory[out.at.offset..].par_chunks_mut(out.at.row.max(1));
    let rows = 0..matrix.shape[0].min(matrix.shape[1]);
    slots.zip(rows).with_min_len(TASK_ROWS).for_each(|(slot, row)| {
        let entries = entries_of(matrix.offsets, row);
        let found = matrix.columns[entries.clone()].binary_search(&(row as u32));
        slot[0] = found.map_or(T::default(), |index| matrix.values[entries.start + index]);
    });
}

pub(super) fn scale_rows<T: Element>(call: ScaleRows<'_, T, Cpu>, values: &mut [T]) {
    let ScaleRows { matrix, factors, divide } = call;
    fill_by_rows(matrix.pattern(), values, |row, entries, scaled| {
        let factor = factors.memory[factors.at.index(0, row, 0)].to_f64();
        for (scaled, value) in scaled.iter_mut().zip(&matrix.values[entries]) {
            let value = value.to_f64();
            *scaled = T::from_f64(if divide { value / factor } else { value * factor });
        }
    });
}

pub(super) fn sum<T: Element>(call: CsrSum<'_, T, Cpu>, values: &mut [T]) {
    let CsrSum { scales, terms, pattern } = call;
    fill_by_rows(pattern, values, |row, entries, sums| {
        let columns = &pattern.columns[entries.clone()];
        let mut rests = terms.map(|term| entries_of(term.offsets, row));
        if entries.start as u64 > pattern.offsets[row] {
            for (rest, term) in rests.iter_mut().zip(terms) {
                rest.start += term.columns[rest.clone()].partition_point(|&it| it < columns[0]);
            }
        }
        for (slot, &column) in sums.iter_mut().zip(columns) {
            let mut sum = 0.0;
            for ((rest, term), scale) in rests.iter_mut().zip(&terms).zip(scales) {
                if rest.start < rest.end && term.columns[rest.start] == column {
                    sum += scale * term.values[rest.start].to_f64();
                    rest.start += 1;
                }
            }
            *slot = T::from_f64(sum);
        }
    });
}

/// The columns that either pattern has in `row`, in order.
fn merged(patterns: [CsrPattern<'_, Cpu>; 2], row: usize) -> impl Iterator<Item = u32> {
    let mut rests = patterns.map(|pattern| &pattern.columns[entries_of(pattern.offsets, row)]);
    std::iter::from_fn(move || {
        // No column is `u32::MAX`.
        let heads = rests.map(|rest| rest.first().copied().unwrap_or(u32::MAX));
        let least = Some(heads[0].min(heads[1])).filter(|&least| least != u32::MAX)?;
        rests = [0, 1].map(|side| &rests[side][usize::from(heads[side] == least)..]);
        Some(least)
    })
}

pub(super) fn unite(
    device: &Cpu,
    patterns: [CsrPattern<'_, Cpu>; 2],
) -> Result<PatternBuffers<Cpu>> {
    let rows = patterns[0].shape[0];
    let mut offsets = device.allocate::<u64>(rows + 1)?;
    let counts = offsets[..rows].par_iter_mut().enumerate().with_min_len(TASK_ROWS / 16);
    counts.for_each(|(row, count)| *count = merged(patterns, row).count() as u64);
    offsets[rows] = 0;
    let nnz = offsets.iter_mut().fold(0, |total, count| total + std::mem::replace(count, total));

    let mut columns = device.allocate(nnz as usize)?;
    let mut rest = &mut columns[..];
    let tasks = row_chunks(&offsets, TASK_ENTRIES as u64).filter_map(|rows| {
        Some((rest.split_off_mut(..(offsets[rows.end] - offsets[rows.start]) as usize)?, rows))
    });
    tasks.collect::<Vec<_>>().into_par_iter().for_each(|(slots, rows)| {
        let found = rows.flat_map(|row| merged(patterns, row));
        found.enumerate().for_each(|(entry, column)| slots[entry] = column);
    });
    Ok(PatternBuffers { nnz: nnz as usize, offsets, columns })
}
