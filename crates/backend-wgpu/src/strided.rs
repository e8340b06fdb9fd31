//! Operands as shaders see them, and how work is cut so that each fits a binding.

use sparsefuse_core::ops::{Operand, Placement};
use sparsefuse_core::{DType, Element, Result};
use sparsefuse_shaders::Shader;

use crate::Wgpu;
use crate::buffer::WgpuBuffer;
use crate::commands::Window;
use crate::device::Gpu;
use crate::transfer::{check_usage, pieces};

/// The bytes of the widest load, and so of the items that the fast kernels read.
pub(crate) const CHUNK_BYTES: usize = 16;

/// Batches, rows and columns.
pub(crate) type Extent = [usize; 3];

/// A batch of matrices in a buffer. The offset and strides count items of `size` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    pub(crate) buffer: &'a wgpu::Buffer,
    pub(crate) size: usize,
    pub(crate) offset: usize,
    pub(crate) strides: Extent,
}

impl<'a> Strided<'a> {
    /// The caller's memory, which an error calls `operand`.
    pub(crate) fn new<T>(
        operand: &'static str,
        buffer: &'a wgpu::Buffer,
        at: Placement,
    ) -> Result<Self> {
        check_usage(operand, buffer, wgpu::BufferUsages::STORAGE)?;
        let strides = [at.batch, at.row, at.column];
        Ok(Self { buffer, size: size_of::<T>(), offset: at.offset, strides })
    }

    pub(crate) fn of<T: Element>(
        name: &'static str,
        operand: &Operand<'a, T, Wgpu>,
    ) -> Result<Self> {
        Self::new::<T>(name, operand.memory, operand.at)
    }

    pub(crate) fn from(self, start: Extent) -> Self {
        let skipped: usize = start.iter().zip(self.strides).map(|(at, stride)| at * stride).sum();
        Self { offset: self.offset + skipped, ..self }
    }

    pub(crate) fn transposed(self) -> Self {
        let [batch, row, column] = self.strides;
        Self { strides: [batch, column, row], ..self }
    }

    /// The same memory in items of `size` bytes, if each row of `columns` is a whole number of them.
    pub(crate) fn widened(self, size: usize, columns: usize) -> Option<Self> {
        let ratio = size / self.size;
        let [batch, row, column] = self.strides;
        let whole = [self.offset, batch, row, columns].iter().all(|items| items % ratio == 0);
        let strides = [batch / ratio, row / ratio, 1];
        (whole && column == 1).then_some(Self {
            size,
            offset: self.offset / ratio,
            strides,
            ..self
        })
    }

    /// The same memory in its own elements, of `size` bytes, from chunks.
    pub(crate) fn narrowed(self, size: usize) -> Self {
        let ratio = self.size / size;
        let strides = [self.strides[0] * ratio, self.strides[1] * ratio, 1];
        Self { size, offset: self.offset * ratio, strides, ..self }
    }

    fn strides_within(&self, extent: Extent) -> Extent {
        [0, 1, 2].map(|axis| if extent[axis] > 1 { self.strides[axis] } else { 0 })
    }

    fn reaches(&self, extent: Extent) -> Extent {
        [0, 1, 2].map(|axis| (extent[axis] - 1) * self.strides[axis])
    }

    fn span_bytes(&self, extent: Extent) -> usize {
        (self.reaches(extent).iter().sum::<usize>() + 1) * self.size
    }

    /// The axis to shorten if `extent` spans over `limit` bytes.
    pub(crate) fn overflow(&self, extent: Extent, limit: usize) -> Option<usize> {
        (self.span_bytes(extent) > limit).then(|| longest(self.reaches(extent)))
    }

    /// The window that holds `extent`, and the placement within it that `index_of` takes.
    pub(crate) fn bind(&self, extent: Extent) -> (Window<'a>, [u32; 4]) {
        let start = self.offset * self.size;
        let (window, lead) = Window::around(self.buffer, start..start + self.span_bytes(extent));
        let [batch, row, column] = self.strides_within(extent);
        (window, [lead / self.size, batch, row, column].map(|items| items as u32))
    }

    /// `extent` without the batches or rows that only repeat others.
    pub(crate) fn distinct(&self, [batches, rows, columns]: Extent) -> Extent {
        let unless_repeated =
            |extent, axis: usize| if self.strides[axis] == 0 { 1 } else { extent };
        [unless_repeated(batches, 0), unless_repeated(rows, 1), columns]
    }
}

fn longest(extent: Extent) -> usize {
    (0..3).rev().max_by_key(|&axis| extent[axis]).unwrap_or(0)
}

/// The axis to shorten if `extent` has over `limit` items.
pub(crate) fn excess(extent: Extent, limit: usize) -> Option<usize> {
    let count = extent.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
    (count > limit.max(1)).then(|| longest(extent))
}

/// Cuts `extent` into blocks, as start and extent in row-major order, by halving whichever axis
/// `overflow` names until it names none. Long axes are cut at multiples of 256.
pub(crate) fn blocks(
    extent: Extent,
    overflow: impl Fn(Extent) -> Option<usize>,
) -> impl Iterator<Item = (Extent, Extent)> {
    // The other axes of an empty extent may be absurdly long.
    let extent = if extent.contains(&0) { [0; 3] } else { extent };
    let mut step = extent.map(|extent| extent.max(1));
    while let Some(axis) = overflow(step).filter(|&axis| step[axis] > 1) {
        let half = step[axis].div_ceil(2);
        step[axis] =
            if step[axis] > 256 { half.next_multiple_of(256) } else { half.next_power_of_two() };
    }
    let [batches, rows, columns] = [0, 1, 2].map(|axis| pieces(0..extent[axis], step[axis]));
    batches.flat_map(move |batch| {
        let columns = columns.clone();
        rows.clone().flat_map(move |row| {
            let batch = batch.clone();
            columns.clone().map(move |column| {
                ([batch.start, row.start, column.start], [batch.len(), row.len(), column.len()])
            })
        })
    })
}

/// A copy in rows of whole chunks.
pub(crate) struct Repacked {
    buffer: WgpuBuffer,
    strides: Extent,
}

impl Repacked {
    pub(crate) fn chunks(&self) -> Strided<'_> {
        Strided { buffer: &self.buffer, size: CHUNK_BYTES, offset: 0, strides: self.strides }
    }
}

/// Elements of any type that is `size` bytes wide move as this one does.
fn mover(size: usize) -> DType {
    match size {
        2 => DType::BF16,
        4 => DType::F32,
        _ => DType::F64,
    }
}

impl Gpu {
    /// Copies `extent` of `source` to scratch. Batches and rows that repeat are copied once.
    pub(crate) fn repack(&self, source: Strided<'_>, extent: Extent) -> Result<Repacked> {
        let extent @ [batches, rows, columns] = source.distinct(extent);
        let chunks = (columns * source.size).div_ceil(CHUNK_BYTES);
        let strides =
            [if batches > 1 { rows * chunks } else { 0 }, if rows > 1 { chunks } else { 0 }, 1];
        let repacked =
            Repacked { buffer: self.allocate(batches * rows * chunks * CHUNK_BYTES)?, strides };
        self.repack_into(source, extent, repacked.chunks())?;
        Ok(repacked)
    }

    /// Copies elements into rows of chunks, and pads each row's last chunk with zeros.
    pub(crate) fn repack_into(
        &self,
        source: Strided<'_>,
        extent: Extent,
        packed: Strided<'_>,
    ) -> Result<()> {
        let constants = self.can.element(mover(source.size))?;
        let (per_chunk, limit) = (CHUNK_BYTES / source.size, self.can.binding_bytes);
        let in_chunks =
            |[batches, rows, columns]: Extent| [batches, rows, columns.div_ceil(per_chunk)];
        let overflow =
            |step| source.overflow(step, limit).or(packed.overflow(in_chunks(step), limit));
        for (start, block @ [batches, rows, columns]) in blocks(extent, overflow) {
            let lead = start[2] % per_chunk;
            let filled @ [_, _, chunks] = in_chunks([batches, rows, lead + columns]);
            let (from, from_at) = source.from(start).bind(block);
            let (to, to_at) = packed.from([start[0], start[1], start[2] / per_chunk]).bind(filled);
            let run = if source.strides[1] < source.strides[2] { chunks.min(4) } else { chunks };
            let runs = chunks.div_ceil(run);
            let head = [batches, rows, columns, run, runs, lead, 0].map(|word| word as u32);
            self.dispatch(Shader::Repack, &constants)
                .read(1, from)
                .write(2, to)
                .run_items(batches * rows * runs * run, &[&head[..], &from_at, &to_at].concat())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_fit_and_cover_each_item_once() {
        let extent = [3, 700, 45];
        let mut seen = vec![0; extent.iter().product()];
        for (start, block) in blocks(extent, |step| excess(step, 1000)) {
            assert!(block.iter().product::<usize>() <= 1000);
            for item in 0..block.iter().product() {
                let at = [item / block[2] / block[1], item / block[2] % block[1], item % block[2]];
                seen[((start[0] + at[0]) * 700 + start[1] + at[1]) * 45 + start[2] + at[2]] += 1;
            }
        }
        assert!(seen.iter().all(|&count| count == 1));
        assert_eq!(blocks([1, 0, 5], |_| None).count(), 0);
    }
}
