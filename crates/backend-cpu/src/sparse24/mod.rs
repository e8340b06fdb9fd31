//! 2:4 storage: pruning into it, expanding from it, import and export.

mod chunk;
mod exchange;
pub mod kernels;
mod panels;
mod ranked;
#[cfg(test)]
mod tests;

pub use chunk::Chunk;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use sparsefuse_core::ops::{Exchange, Matrix, MatrixMut, Ranking, Sparse24Ops};
use sparsefuse_core::{DType, Device, Element, Result, try_filled};

use crate::Cpu;
use crate::gemm::{CpuWeights, KernelSet, Order, PackedWeights};
use crate::simd::Grid;

impl Sparse24Ops for Cpu {
    fn launch_prune24<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
    ) -> Result<CpuWeights<T, true>> {
        let mut packed = allocate(self, dense.shape)?;
        self.launch_prune24_into(dense, ranking, &mut packed)?;
        Ok(packed)
    }

    fn launch_prune24_into<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
        out: &mut CpuWeights<T, true>,
    ) -> Result<()> {
        if matches!(ranking, Ranking::Magnitude) {
            let grid = Grid::new(dense.elements.memory.as_ptr(), dense.elements.at);
            // SAFETY: the matrix lies within its memory, and `out` has its type and shape.
            unsafe { panels::prune(KernelSet::best(T::DTYPE), grid, &mut out.0) };
        } else {
            let rows = Chunk::new(T::DTYPE).rows();
            fill_panels(&mut out.0, &|index, panel| {
                ranked::prune_panel(&dense, &ranking, index * rows, panel)
            });
        }
        refresh_twin(self, T::DTYPE, &mut out.0)
    }

    fn find_crowded_group<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
    ) -> Result<Option<[usize; 2]>> {
        let grid = Grid::new(dense.elements.memory.as_ptr(), dense.elements.at);
        // SAFETY: the matrix lies within its memory.
        Ok(unsafe { panels::find_crowded(KernelSet::best(T::DTYPE), grid, dense.shape) })
    }

    fn launch_decompress24<T: Element>(
        &self,
        packed: &CpuWeights<T, true>,
        out: MatrixMut<'_, T, Self>,
    ) -> Result<()> {
        let grid = Grid::new(out.elements.memory.as_mut_ptr(), out.elements.at);
        // SAFETY: the matrix lies within memory that is ours to write, and has the weights' type and shape.
        unsafe { panels::expand(KernelSet::best(T::DTYPE), &packed.0, grid) };
        Ok(())
    }

    fn pack_exchange<T: Element>(&self, weights: Exchange<'_, T>) -> Result<CpuWeights<T, true>> {
        let mut packed = allocate(self, weights.shape)?;
        import(T::DTYPE, cast_slice(weights.values), weights.metadata, &mut packed.0);
        refresh_twin(self, T::DTYPE, &mut packed.0)?;
        Ok(packed)
    }

    fn unpack_exchange<T: Element>(
        &self,
        packed: &CpuWeights<T, true>,
    ) -> Result<(Vec<T>, Vec<u32>)> {
        let [n, k] = packed.0.shape;
        let mut values = try_filled(T::default(), n * 2 * k.div_ceil(4))?;
        let mut metadata = try_filled(0, n * k.div_ceil(32))?;
        export(T::DTYPE, &packed.0, cast_slice_mut(&mut values), &mut metadata);
        Ok((values, metadata))
    }
}

fn allocate<T: Element>(device: &Cpu, shape: [usize; 2]) -> Result<CpuWeights<T, true>> {
    PackedWeights::new(device, T::DTYPE, Order::Sparse24, shape).map(CpuWeights::new)
}

/// Gives weights of less than one panel, or of a very short K, their dense twin.
fn refresh_twin(device: &Cpu, dtype: DType, packed: &mut PackedWeights) -> Result<()> {
    /// Up to this K the twin is smaller than the panels, which hold whole chunks.
    const SHALLOW: usize = 16;
    let (set, shape @ [n, k]) = (KernelSet::best(dtype), packed.shape);
    packed.dense_twin = None;
    if n >= set.cell_width() && k > SHALLOW {
        return Ok(());
    }
    let row = k.saturating_mul(dtype.size());
    let mut values = device.allocate::<u8>(n.saturating_mul(row))?;
    let grid = Grid { start: values.as_mut_ptr(), row, column: dtype.size() };
    // SAFETY: `values` holds a matrix of the weights' type and shape, which `expand` fills.
    let twin = unsafe {
        panels::expand(set, packed, grid);
        PackedWeights::dense(device, set, grid, shape)?
    };
    packed.dense_twin = Some(Box::new(twin));
    Ok(())
}

/// The bytes of values and the words of metadata that stand for one panel.
fn exchange_lengths(layout: Chunk, k: usize) -> [usize; 2] {
    [k.div_ceil(4) * layout.group_bytes(), k.div_ceil(32) * layout.rows()]
}

/// Calls `fill` with the index and the bytes of each panel, in parallel.
fn fill_panels(packed: &mut PackedWeights, fill: &(dyn Fn(usize, &mut [u8]) + Sync)) {
    let panels = packed.bytes.par_chunks_mut(packed.panel_bytes.max(1));
    panels.enumerate().for_each(|(index, panel)| fill(index, panel));
}

fn import(dtype: DType, values: &[u8], metadata: &[u32], packed: &mut PackedWeights) {
    if values.is_empty() {
        return;
    }
    let (layout, k) = (Chunk::new(dtype), packed.shape[1]);
    let convert = match layout.size {
        2 => exchange::import::<2>,
        4 => exchange::import::<4>,
        _ => exchange::import::<8>,
    };
    let [bytes, words] = exchange_lengths(layout, k);
    fill_panels(packed, &|index, panel| {
        let (values, metadata) = (&values[index * bytes..], &metadata[index * words..]);
        convert(layout.paired, k.div_ceil(4), &values[..bytes.min(values.len())], metadata, panel);
    });
}

fn export(dtype: DType, packed: &PackedWeights, values: &mut [u8], metadata: &mut [u32]) {
    if values.is_empty() {
        return;
    }
    let (layout, k) = (Chunk::new(dtype), packed.shape[1]);
    let convert = match layout.size {
        2 => exchange::export::<2>,
        4 => exchange::export::<4>,
        _ => exchange::export::<8>,
    };
    let [bytes, words] = exchange_lengths(layout, k);
    let rows = values.par_chunks_mut(bytes).zip(metadata.par_chunks_mut(words));
    rows.zip(packed.bytes.par_chunks(packed.panel_bytes)).for_each(
        |((values, metadata), panel)| {
            convert(layout.paired, k.div_ceil(4), values, metadata, panel);
        },
    );
}
