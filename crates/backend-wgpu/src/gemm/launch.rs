//! Queues a product: in blocks whose operands each fit a binding and whose work suits a watchdog,
//! with operands that the kernels cannot read in place repacked first.

use std::ops::Range;

use sparsefuse_core::{DType, Error, Result};
use sparsefuse_shaders::Shader;

use super::finishing::{Finishing, Params, Readable};
use super::plan::Plan;
use super::problem::{Access, K_GRANULE};
use crate::capabilities::{Capabilities, sum_size};
use crate::commands::{Dispatch, Window};
use crate::device::Gpu;
use crate::sparse24::packed_chunks;
use crate::strided::{CHUNK_BYTES, Extent, Strided, blocks, excess};
use crate::transfer::pieces;

/// The most of K that one dispatch takes.
const LONGEST_WINDOW: usize = 1 << 20;
/// Only a view with a stride of 0 has rows this long.
const LONGEST_K: u64 = 1 << 36;

/// A call without its types. Weights whose items are chunks are packed.
pub(super) struct Product<'a> {
    pub(super) plan: &'a Plan,
    pub(super) a: Strided<'a>,
    pub(super) weights: Strided<'a>,
    pub(super) gating: Option<Strided<'a>>,
    pub(super) finishing: Finishing<'a>,
}

fn longest_window(can: &Capabilities, dtype: DType) -> usize {
    (can.binding_bytes / 2 / dtype.size()).min(LONGEST_WINDOW) / K_GRANULE * K_GRANULE
}

/// Whether a kernel applies the epilogue itself, where K is in so many `parts`.
fn fuses(gpu: &Gpu, parts: usize) -> bool {
    parts == 1 && gpu.can.specialises
}

/// A factor in chunks, if it is aligned and apart from the output.
fn in_chunks<'a>(factor: Strided<'a>, k: usize, out: &wgpu::Buffer) -> Option<Strided<'a>> {
    factor.widened(CHUNK_BYTES, k).filter(|_| factor.buffer != out)
}

/// The cheapest access that serves all of `factors`, each of `rows` by `k` elements.
pub(super) fn access<'a>(
    can: &Capabilities,
    dtype: DType,
    mut factors: impl Iterator<Item = Strided<'a>> + Clone,
    [rows, k]: [usize; 2],
    out: &wgpu::Buffer,
) -> Access {
    if k == 0 || factors.clone().all(|factor| in_chunks(factor, k, out).is_some()) {
        return Access::Chunks;
    }
    let row = [1, 1, k.min(longest_window(can, dtype))];
    let bindable = |it: Strided<'_>| it.overflow(row, can.binding_bytes).is_none();
    let gathers = |it: Strided<'_>| it.size != CHUNK_BYTES && it.buffer != out && bindable(it);
    if !can.specialises || !factors.clone().all(gathers) {
        return Access::Copied;
    }
    match rows > 1 && factors.any(|factor| factor.strides[1] < factor.strides[2]) {
        true => Access::Transposed,
        false => Access::Unaligned,
    }
}

impl Product<'_> {
    pub(super) fn launch(&self, gpu: &Gpu) -> Result<()> {
        let problem = &self.plan.problem;
        if problem.k as u64 > LONGEST_K {
            return Err(Error::Unsupported(format!(
                "K is {}, and wgpu takes up to {LONGEST_K}",
                problem.k
            )));
        }
        let longest = longest_window(&gpu.can, problem.dtype);
        // A product with no K still runs its epilogue.
        let windows: Vec<_> = pieces(0..problem.k.max(1), longest)
            .map(|window| window.start..window.end.min(problem.k))
            .collect();
        let parts = windows.iter().map(|window| self.splits(window)).sum();
        for (start, extent) in
            blocks(problem.extent, |step| self.overflow(gpu, step, &windows[0], parts))
        {
            self.launch_block(gpu, start, extent, &windows, parts)?;
        }
        Ok(())
    }

    fn splits(&self, window: &Range<usize>) -> usize {
        window.len().div_ceil(self.plan.split_k).max(1)
    }

    /// A and each side's weights, with the axis of the output that their rows lie along.
    fn factors(&self) -> impl Iterator<Item = (Strided<'_>, usize)> {
        [(self.a, 1), (self.weights, 2)].into_iter().chain(self.gating.map(|gating| (gating, 2)))
    }

    fn is_loose(&self, axis: usize) -> bool {
        self.plan.problem.access[axis - 1].is_loose()
    }

    /// The items that hold `k` columns of a factor: chunks, or if it is loose, elements.
    fn items(&self, axis: usize, k: usize) -> usize {
        let problem = &self.plan.problem;
        match problem.sparse && axis == 2 {
            _ if self.is_loose(axis) => k,
            true => packed_chunks(problem.dtype, k),
            false => k.div_ceil(problem.chunk()),
        }
    }

    fn quad_bytes(&self) -> usize {
        4 * self.plan.problem.sides() * sum_size(self.plan.problem.dtype)
    }

    /// The axis of the output to shorten, if a block of this extent passes a limit.
    fn overflow(
        &self,
        gpu: &Gpu,
        step: Extent,
        window: &Range<usize>,
        parts: usize,
    ) -> Option<usize> {
        let ([batches, m, n], k, limit) = (step, window.len(), gpu.can.binding_bytes);
        let factor = |(factor, axis): (Strided<'_>, usize)| {
            let chunks = self.items(axis, k);
            let found = match self.in_place(factor, axis) {
                Some(factor) => factor.overflow([batches, step[axis], chunks], limit),
                None => {
                    excess(factor.distinct([batches, step[axis], 1]), limit / CHUNK_BYTES / chunks)
                }
            };
            found.map(|found| if found == 0 { 0 } else { axis })
        };
        let partial_quads =
            if fuses(gpu, parts) { usize::MAX } else { limit / self.quad_bytes() / parts };
        let work = k.max(1) * self.plan.problem.sides();
        (self.factors().filter(|_| k > 0).find_map(factor))
            .or_else(|| self.finishing.overflow(step, limit, |buffer| self.is_written(buffer)))
            .or_else(|| excess([batches, m, n.div_ceil(4)], partial_quads))
            .or_else(|| excess(step, gpu.can.dispatch_work / work))
            .or_else(|| excess(self.tiles(step), gpu.can.most_groups() / self.splits(window)))
    }

    fn tiles(&self, [batches, m, n]: Extent) -> Extent {
        let [tile_m, tile_n] = self.plan.tiling.tile;
        [batches, m.div_ceil(tile_m), n.div_ceil(tile_n)]
    }

    /// A dispatch cannot bind one buffer both to read and to write.
    fn is_written(&self, buffer: &wgpu::Buffer) -> bool {
        let is_factor = || self.factors().any(|(factor, _)| factor.buffer == buffer);
        buffer == self.finishing.out.buffer || (self.plan.tiling.pinned && is_factor())
    }

    /// A factor in its items, unless it must be copied.
    fn in_place<'a>(&self, factor: Strided<'a>, axis: usize) -> Option<Strided<'a>> {
        match self.is_loose(axis) {
            true => Some(factor),
            false => in_chunks(factor, self.plan.problem.k, self.finishing.out.buffer),
        }
    }

    fn launch_block(
        &self,
        gpu: &Gpu,
        start: Extent,
        extent: Extent,
        windows: &[Range<usize>],
        parts: usize,
    ) -> Result<()> {
        let [batches, m, n] = extent;
        let problem = &self.plan.problem;
        let mut constants = gpu.can.element(problem.dtype)?;
        constants.extend([("SIDES", problem.sides() as u32), ("GATED", problem.gated.into())]);
        let mut params = Params {
            split_chunks: (self.plan.split_k / problem.chunk()) as u32,
            tiles: [1, 2].map(|axis| self.tiles(extent)[axis] as u32),
            ..self.finishing.params(extent)
        };

        let terms =
            self.finishing.readable(gpu, start, extent, |buffer| self.is_written(buffer))?;
        let epilogue = self.finishing.epilogue(&terms, start, extent, &mut params);
        if fuses(gpu, parts) {
            let kernel = epilogue.bind(gpu.dispatch(self.plan.tiling.shader, &constants));
            return self.multiply(gpu, kernel, start, extent, &windows[0], params);
        }

        let quads = batches * m * n.div_ceil(4);
        let scratch = gpu.allocate(parts * quads * self.quad_bytes())?;
        let partials = Window::of(&scratch, self.quad_bytes(), 0..parts * quads);
        for window in windows {
            let kernel = gpu.dispatch(self.plan.tiling.shader, &constants);
            self.multiply(
                gpu,
                kernel.with("PARTIAL", 1).write(8, partials),
                start,
                extent,
                window,
                params,
            )?;
            params.parts += self.splits(window) as u32;
        }
        let reduce = epilogue.bind(gpu.dispatch(Shader::Reduce, &constants));
        reduce.read(1, partials).run_items(quads, params.words())
    }

    /// Binds the factors' part in `window` of K, and queues the kernel.
    fn multiply(
        &self,
        gpu: &Gpu,
        kernel: Dispatch<'_>,
        start: Extent,
        extent: Extent,
        window: &Range<usize>,
        mut params: Params,
    ) -> Result<()> {
        let mut readable = Vec::new();
        for (factor, axis) in self.factors().filter(|_| !window.is_empty()) {
            let rows = [extent[0], extent[axis], window.len()];
            let from = |column| [start[0], start[axis], column];
            let factor = match self.in_place(factor, axis) {
                Some(factor) => {
                    Readable::InPlace(factor.from(from(self.items(axis, window.start))))
                }
                None => Readable::Copied(gpu.repack(factor.from(from(window.start)), rows)?),
            };
            readable.push((factor, [rows[0], rows[1], self.items(axis, window.len())]));
        }
        let pinned = self.plan.tiling.pinned && !window.is_empty();
        let mut kernel: Dispatch<'_> = kernel.with("PINNED", pinned);
        for index in 0..=self.plan.problem.sides() {
            let bound = readable.get(index).map(|(factor, extent)| factor.get().bind(*extent));
            params.factors[index] = bound.map_or([0; 4], |(_, at)| at);
            kernel = match bound {
                Some((window, _)) if pinned => kernel.write(1 + index as u32, window),
                _ => kernel.read(1 + index as u32, bound.map(|(window, _)| window)),
            };
        }
        kernel.constants.extend(self.plan.constants());
        params.k = window.len() as u32;
        params.splits = self.splits(window) as u32;
        let jobs = self.tiles(extent).iter().product::<usize>() * self.splits(window);
        let work = extent.iter().product::<usize>() * window.len() * self.plan.problem.sides();
        kernel.costing(work).run(jobs.div_ceil(self.plan.tiling.teams), params.words())
    }
}
