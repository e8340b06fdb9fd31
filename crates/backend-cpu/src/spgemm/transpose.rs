//! The transpose, by a counting sort in which each thread fills its own range of columns.

use std::sync::Arc;

use sparsefuse_core::Result;
use sparsefuse_core::ops::Transposed;
use sparsefuse_ops_sparse::schedule::row_chunks;

use super::operands::Structure;
use super::team::share;
use crate::Cpu;
use crate::buffer::{CpuBuffer, Pool};

pub(super) const MIN_ENTRIES_PER_THREAD: usize = 32 << 10;

pub(super) fn transpose(pool: &Arc<Pool>, matrix: Structure) -> Result<Transposed<Cpu>> {
    let nnz = matrix.columns.len();
    let mut offsets = CpuBuffer::<u64>::zeroed(pool, matrix.width + 1)?;
    let mut columns = CpuBuffer::unspecified(pool, nnz)?;
    let mut sources = CpuBuffer::unspecified(pool, nnz)?;
    let counts = &mut offsets[..];
    matrix.columns.iter().for_each(|&column| counts[column as usize] += 1);
    counts.iter_mut().fold(0, |total, count| total + std::mem::replace(count, total));

    // Every thread visits every row, so short rows limit how many are of use.
    let useful = (nnz / MIN_ENTRIES_PER_THREAD).min(nnz / matrix.rows().max(1));
    let threads = rayon::current_num_threads().min(useful).max(1);
    let ranges = row_chunks(&offsets, (nnz / threads + nnz / (8 * threads)) as u64);
    let ranges: Vec<_> = ranges.map(|own| (offsets[own.start], offsets[own.end], own)).collect();
    let mut rest = (&mut offsets[..], &mut columns[..], &mut sources[..]);
    let parts = ranges.into_iter().filter_map(|(start, end, own)| {
        let entries = ..(end - start) as usize;
        let next = rest.0.split_off_mut(..own.len())?;
        Some((own, start, next, rest.1.split_off_mut(entries)?, rest.2.split_off_mut(entries)?))
    });
    share(threads, parts, |parts| {
        for (own, start, next, columns, sources) in parts {
            let own = own.start as u32..own.end as u32;
            for row in 0..matrix.rows() {
                let entries = if threads > 1 {
                    matrix.entries_within(row, &own)
                } else {
                    matrix.entries(row)
                };
                for entry in entries {
                    let next = &mut next[(matrix.columns[entry] - own.start) as usize];
                    let place = (*next - start) as usize;
                    (columns[place], sources[place]) = (row as u32, entry as u64);
                    *next += 1;
                }
            }
        }
    });
    // Each row's offset has moved on to where the next row starts.
    offsets.copy_within(..matrix.width, 1);
    offsets[0] = 0;
    Ok(Transposed { offsets, columns, sources })
}
