//! The transpose of a CSR pattern, which `spgemm/transpose.wgsl` describes, and moving values by it.

use std::ops::Range;

use sparsefuse_core::ops::{CsrPattern, Transposed};
use sparsefuse_core::{DType, Result};
use sparsefuse_shaders::Shader;

use super::esc::{Items, MOST_ITEMS};
use crate::Wgpu;
use crate::commands::Window;
use crate::device::Gpu;
use crate::transfer::{check_usage, pieces};

const ITEM_BYTES: usize = 12;

pub(super) fn transpose(gpu: &Gpu, pattern: CsrPattern<'_, Wgpu>) -> Result<Transposed<Wgpu>> {
    let CsrPattern { shape: [rows, width], nnz, .. } = pattern;
    let out = Transposed::<Wgpu> {
        offsets: gpu.allocate_zeroed(8 * (width + 1))?,
        columns: gpu.allocate(4 * nnz)?,
        sources: gpu.allocate(8 * nnz)?,
    };
    let mut constants = gpu.can.element(DType::F32)?;
    constants.push(("INDICES", 1));
    let step = |name| gpu.dispatch(Shader::Transpose, &constants).with(name, 1);
    let window_len = gpu.can.window_len(8);
    let batches = pieces(0..nnz, gpu.can.window_len(ITEM_BYTES).min(MOST_ITEMS / 2));

    let mut base = 0;
    for range in pieces(0..width, window_len.min(MOST_ITEMS)).filter(|_| nnz > 0) {
        let buffer = gpu.allocate_zeroed(4 * (range.len() + 1))?;
        let cursors = Window::of(&buffer, 4, 0..range.len() + 1);
        let params = |items: &Range<usize>, window: &Range<usize>| {
            [items.len(), range.start, range.len(), base, items.start, window.start, window.len()]
                .map(|word| word as u32)
        };
        let columns = |batch: &Range<usize>| Window::of(pattern.columns, 4, batch.clone());
        for batch in batches.clone() {
            let count = step("COUNT").write(1, cursors).read(2, columns(&batch));
            count.run_items(batch.len(), &params(&batch, &batch))?;
        }
        gpu.scan(&buffer, range.len() + 1)?;
        let ends = range.start..range.end + 1;
        let write =
            step("OFFSETS").write(1, cursors).write(5, Window::of(&out.offsets, 8, ends.clone()));
        write.run_items(ends.len(), &params(&ends, &ends))?;
        let end = match range.end == width {
            true => nnz,
            false => base + gpu.read::<u32>(&buffer, range.len()..ends.len())?[0] as usize,
        };

        for batch in batches.clone().filter(|_| base < end) {
            let items = Items::new(gpu, ITEM_BYTES, batch.len())?;
            for window in pieces(0..rows, window_len) {
                step("LOAD")
                    .read(2, columns(&batch))
                    .read(3, Window::of(pattern.offsets, 8, window.start..window.end + 1))
                    .write(4, items.window())
                    .run_items(batch.len(), &params(&batch, &window))?;
            }
            let items = items.sorted(gpu, &constants)?;
            for window in pieces(0..nnz, window_len).filter(|it| it.start < end && base < it.end) {
                step("PLACE")
                    .write(1, cursors)
                    .write(4, items.window())
                    .write(6, Window::of(&out.columns, 4, window.clone()))
                    .write(7, Window::of(&out.sources, 8, window.clone()))
                    .run_items(batch.len(), &params(&batch, &window))?;
            }
            if batch.end < nnz {
                let advance = step("ADVANCE").write(1, cursors).write(4, items.window());
                advance.run_items(batch.len(), &params(&batch, &batch))?;
            }
        }
        base = end;
    }
    Ok(out)
}

pub(super) fn gather(
    gpu: &Gpu,
    dtype: DType,
    buffers: [&wgpu::Buffer; 3],
    len: usize,
) -> Result<()> {
    buffers.iter().try_for_each(|it| check_usage("values", it, wgpu::BufferUsages::STORAGE))?;
    let ([from, sources, to], size) = (buffers, dtype.size());
    for batch in pieces(0..len, gpu.can.window_len(8)) {
        for window in pieces(0..len, gpu.can.window_len(size)) {
            let params = [batch.len(), window.start, window.len(), 0].map(|word| word as u32);
            gpu.dispatch(Shader::Gather, &gpu.can.element(dtype)?)
                .with("INDEXED", 1)
                .with("HALF_OUT", size == 2)
                .read(1, Window::of(from, size, window))
                .read(2, Window::of(sources, 8, batch.clone()))
                .write(8, Window::of(to, size, batch.clone()))
                .run_items(batch.len(), &params)?;
        }
    }
    Ok(())
}
