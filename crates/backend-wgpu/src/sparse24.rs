//! Conversions to and from the 2:4 storage, which `sparse24/storage.wgsl` describes.

use std::ops::Range;

use sparsefuse_core::ops::{Exchange, Matrix, MatrixMut, Ranking, Sparse24Ops};
use sparsefuse_core::{DType, Element, Result, try_filled};
use sparsefuse_shaders::Shader;

use crate::Wgpu;
use crate::commands::Window;
use crate::device::Gpu;
use crate::gemm::{PackedRows, WgpuWeights};
use crate::strided::{CHUNK_BYTES, Extent, Repacked, Strided, blocks, excess};
use crate::transfer::pieces;

const BLOCK_COLUMNS: usize = 256;
const MASK_BYTES: usize = BLOCK_COLUMNS / 8;
/// The most elements of one dispatch, so that its threads can be numbered in a word.
const MOST_ELEMENTS: usize = 1 << 30;

/// The chunks that hold the first `k` columns of a packed row.
pub(crate) fn packed_chunks(dtype: DType, k: usize) -> usize {
    // The 16 values kept of 32 columns fill as many chunks as a value has bytes.
    k.div_ceil(BLOCK_COLUMNS) * (MASK_BYTES / CHUNK_BYTES) + k.div_ceil(32) * dtype.size()
}

/// Each run of bytes in the storage, beside the same run in the exchange format's masks (0) or
/// values (1).
fn exchange_runs(
    dtype: DType,
    [n, k]: [usize; 2],
) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
    let bytes =
        move |columns: usize| [columns.div_ceil(32) * 4, columns.div_ceil(4) * 2 * dtype.size()];
    (0..if k == 0 { 0 } else { n }).flat_map(move |row| {
        pieces(0..k, BLOCK_COLUMNS).flat_map(move |block| {
            let start =
                (row * packed_chunks(dtype, k) + packed_chunks(dtype, block.start)) * CHUNK_BYTES;
            [0, 1].map(|part| {
                let first = row * bytes(k)[part];
                let run = first + bytes(block.start)[part]..first + bytes(block.end)[part];
                (start + part * MASK_BYTES, part, run)
            })
        })
    })
}

/// An `[N, K]` operand whose columns are neighbours, so that a binding holds whole groups.
struct Rows<'a> {
    given: Strided<'a>,
    copy: Option<Repacked>,
}

impl<'a> Rows<'a> {
    fn new(gpu: &Gpu, given: Strided<'a>, extent: Extent) -> Result<Self> {
        let copy = (given.strides[2] != 1).then(|| gpu.repack(given, extent)).transpose()?;
        Ok(Self { given, copy })
    }

    fn get(&self) -> Strided<'_> {
        self.copy.as_ref().map_or(self.given, |copy| copy.chunks().narrowed(self.given.size))
    }

    /// The axis to shorten if `step` of `given`, or of its copy, is too large to bind.
    fn overflow(
        given: Strided<'_>,
        step @ [_, rows, columns]: Extent,
        limit: usize,
    ) -> Option<usize> {
        match given.strides[2] {
            1 => given.overflow(step, limit),
            _ => excess([1, rows, columns.next_multiple_of(8)], limit / given.size),
        }
    }
}

/// Blocks of rows, cut along K only at multiples of [`BLOCK_COLUMNS`].
fn whole_blocks(
    [n, k]: [usize; 2],
    overflow: impl Fn(Extent) -> Option<usize>,
) -> impl Iterator<Item = (Extent, Extent)> {
    blocks([1, n, k], move |step| {
        let axis = overflow(step).or(excess(step, MOST_ELEMENTS))?;
        Some(if step[2] <= BLOCK_COLUMNS { 1 } else { axis })
    })
}

impl Gpu {
    fn prune(
        &self,
        dtype: DType,
        dense: Strided<'_>,
        (ranking, guide): (&'static str, Option<Strided<'_>>),
        out: &PackedRows,
    ) -> Result<()> {
        let (constants, limit) = (self.can.element(dtype)?, self.can.binding_bytes);
        let in_chunks = |[_, rows, columns]: Extent| [1, rows, packed_chunks(dtype, columns)];
        let overflow = |step| {
            let operands = [Some(dense), guide].into_iter().flatten();
            (operands.filter_map(|operand| Rows::overflow(operand, step, limit)).next())
                .or(out.chunks().overflow(in_chunks(step), limit))
        };
        for (start, extent @ [_, rows, columns]) in whole_blocks(out.shape, overflow) {
            let dense = Rows::new(self, dense.from(start), extent)?;
            let guide =
                guide.map(|guide| Rows::new(self, guide.from(start), extent)).transpose()?;
            let (dense, dense_at) = dense.get().bind(extent);
            let (guide, guide_at) = guide.as_ref().map(|guide| guide.get().bind(extent)).unzip();
            let packed = out.chunks().from([0, start[1], packed_chunks(dtype, start[2])]);
            let (packed, packed_at) = packed.bind(in_chunks(extent));
            let head = [rows as u32, columns as u32, 0];
            let params = [&head[..], &dense_at, &guide_at.unwrap_or_default(), &packed_at].concat();
            let dispatch = self.dispatch(Shader::Prune, &constants).with(ranking, 1);
            let dispatch = dispatch.read(1, dense).read(2, guide).write(3, packed);
            dispatch.run_items(rows * columns.div_ceil(32), &params)?;
        }
        Ok(())
    }

    fn find_crowded(
        &self,
        dtype: DType,
        dense: Strided<'_>,
        shape: [usize; 2],
    ) -> Result<Option<[usize; 2]>> {
        let constants = self.can.element(dtype)?;
        let mut found = Vec::new();
        let overflow = |step| Rows::overflow(dense, step, self.can.binding_bytes);
        for (start, extent @ [_, rows, columns]) in whole_blocks(shape, overflow) {
            let dense = Rows::new(self, dense.from(start), extent)?;
            let (dense, at) = dense.get().bind(extent);
            let (first, groups) = (self.allocate_zeroed(4)?, columns.div_ceil(4));
            self.dispatch(Shader::Crowded, &constants)
                .read(1, dense)
                .write(2, Window::of(&first, 4, 0..1))
                .run_items(rows * groups, &[&[rows as u32, columns as u32, 0], &at[..]].concat())?;
            let index = !self.read::<u32>(&first, 0..1)?[0] as usize;
            if index < rows * groups {
                found.push([start[1] + index / groups, start[2] / 4 + index % groups]);
            }
        }
        Ok(found.into_iter().min())
    }

    fn decompress(&self, dtype: DType, packed: &PackedRows, out: Strided<'_>) -> Result<()> {
        let (constants, limit) = (self.can.element(dtype)?, self.can.binding_bytes);
        let in_chunks = |[_, rows, columns]: Extent| [1, rows, packed_chunks(dtype, columns)];
        let [n, k] = packed.shape;
        let overflow = |step @ [_, rows, columns]: Extent| {
            let whole = in_chunks([1, rows, columns.next_multiple_of(BLOCK_COLUMNS).min(k.max(1))]);
            out.overflow(step, limit).or(packed.chunks().overflow(whole, limit))
        };
        for (start, extent @ [_, rows, columns]) in blocks([1, n, k], overflow) {
            let lead = start[2] % BLOCK_COLUMNS;
            let first = packed.chunks().from([0, start[1], packed_chunks(dtype, start[2] - lead)]);
            let (source, source_at) = first.bind(in_chunks([1, rows, lead + columns]));
            let (target, target_at) = out.from(start).bind(extent);
            let head = [rows, columns, lead].map(|word| word as u32);
            self.dispatch(Shader::Decompress, &constants)
                .with("HALF_OUT", out.size == 2)
                .read(1, source)
                .write(8, target)
                .run_items(rows * columns, &[&head[..], &source_at, &target_at].concat())?;
        }
        Ok(())
    }

    fn import(&self, dtype: DType, shape: [usize; 2], parts: [&[u8]; 2]) -> Result<PackedRows> {
        let row_chunks = packed_chunks(dtype, shape[1]);
        let mut bytes = try_filled(0, shape[0] * row_chunks * CHUNK_BYTES)?;
        for (start, part, run) in exchange_runs(dtype, shape) {
            bytes[start..][..run.len()].copy_from_slice(&parts[part][run]);
        }
        Ok(PackedRows { buffer: self.upload(&bytes)?, shape, row_chunks })
    }

    fn export(&self, dtype: DType, packed: &PackedRows, parts: [&mut [u8]; 2]) -> Result<()> {
        let bytes =
            self.read::<u8>(&packed.buffer, 0..packed.shape[0] * packed.row_chunks * CHUNK_BYTES)?;
        for (start, part, run) in exchange_runs(dtype, packed.shape) {
            parts[part][run.clone()].copy_from_slice(&bytes[start..][..run.len()]);
        }
        Ok(())
    }
}

impl Sparse24Ops for Wgpu {
    fn launch_prune24<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
    ) -> Result<WgpuWeights<T, true>> {
        let row_chunks = packed_chunks(T::DTYPE, dense.shape[1]);
        let mut packed = PackedRows::allocate(&self.0, dense.shape, row_chunks)?.typed();
        self.launch_prune24_into(dense, ranking, &mut packed).map(|()| packed)
    }

    fn launch_prune24_into<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
        out: &mut WgpuWeights<T, true>,
    ) -> Result<()> {
        let dense = Strided::of("weights", &dense.elements)?;
        let ranking = match &ranking {
            Ranking::Magnitude => ("MAGNITUDE", None),
            Ranking::ColumnScales(scales) => {
                ("SCALES", Some(Strided::of("column_scales", scales)?))
            }
            Ranking::Scores(scores) => ("SCORES", Some(Strided::of("scores", scores)?)),
            Ranking::Mask(mask) => ("MASK", Some(Strided::of("mask", mask)?)),
            Ranking::Unchanged => ("UNCHANGED", None),
        };
        self.0.call(|gpu| gpu.prune(T::DTYPE, dense, ranking, &out.0))
    }

    fn find_crowded_group<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
    ) -> Result<Option<[usize; 2]>> {
        self.0.find_crowded(T::DTYPE, Strided::of("weights", &dense.elements)?, dense.shape)
    }

    fn launch_decompress24<T: Element>(
        &self,
        packed: &WgpuWeights<T, true>,
        out: MatrixMut<'_, T, Self>,
    ) -> Result<()> {
        let out = Strided::new::<T>("out", out.elements.memory, out.elements.at)?;
        self.0.call(|gpu| gpu.decompress(T::DTYPE, &packed.0, out))
    }

    fn pack_exchange<T: Element>(&self, weights: Exchange<'_, T>) -> Result<WgpuWeights<T, true>> {
        let parts = [bytemuck::cast_slice(weights.metadata), bytemuck::cast_slice(weights.values)];
        self.0.call(|gpu| gpu.import(T::DTYPE, weights.shape, parts)).map(PackedRows::typed)
    }

    fn unpack_exchange<T: Element>(
        &self,
        packed: &WgpuWeights<T, true>,
    ) -> Result<(Vec<T>, Vec<u32>)> {
        let [n, k] = packed.0.shape;
        let mut values = try_filled(T::default(), n * 2 * k.div_ceil(4))?;
        let mut metadata = try_filled(0, n * k.div_ceil(32))?;
        let parts =
            [bytemuck::cast_slice_mut(&mut metadata), bytemuck::cast_slice_mut(&mut values)];
        self.0.export(T::DTYPE, &packed.0, parts)?;
        Ok((values, metadata))
    }
}
