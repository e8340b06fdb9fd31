//! Copies of bf16 factors in f16, which `gemm/rescale.wgsl` makes and `gemm/rescaled.wgsl` uses.

use sparsefuse_core::{DType, Result};
use sparsefuse_shaders::Shader;

use crate::buffer::WgpuBuffer;
use crate::commands::{ITEM_THREADS, Window};
use crate::device::Gpu;
use crate::strided::{Extent, Repacked, Strided};

/// Enough that a row's two barriers cost little.
const CHUNKS_PER_THREAD: usize = 4;

pub(super) struct Rescaled {
    pub(super) copies: Vec<Repacked>,
    tops: WgpuBuffer,
    top_count: usize,
}

impl Rescaled {
    /// `factors` are A and each side's weights, with their extents in chunks.
    pub(super) fn new(gpu: &Gpu, factors: &[(Strided<'_>, Extent)], sparse: bool) -> Result<Self> {
        let batch_tops: usize = factors.iter().map(|(_, [_, rows, _])| rows).sum();
        let top_count = factors[0].1[0] * batch_tops;
        let mut rescaled =
            Self { copies: Vec::new(), tops: gpu.allocate(4 * top_count)?, top_count };
        let mut first_top = 0;
        for &(factor, whole) in factors {
            let extent @ [batches, rows, chunks] = factor.distinct(whole);
            let copy = Repacked::allocate(gpu, extent)?;
            let (source, at) = factor.bind(extent);
            let lanes = chunks.div_ceil(CHUNKS_PER_THREAD).next_power_of_two().min(ITEM_THREADS);
            let has_masks = usize::from(sparse && first_top > 0);
            let head = [batches, rows, chunks, lanes, first_top, batch_tops, has_masks];
            let params = [&head.map(|word| word as u32)[..], &at].concat();
            gpu.dispatch(Shader::Rescale, &gpu.can.element(DType::BF16)?)
                .read(1, source)
                .write(2, copy.chunks().bind(extent).0)
                .write(3, rescaled.tops())
                .run_items(batches * rows * lanes, &params)?;
            rescaled.copies.push(copy);
            first_top += whole[1];
        }
        Ok(rescaled)
    }

    pub(super) fn tops(&self) -> Window<'_> {
        Window::of(&self.tops, 4, 0..self.top_count)
    }
}
