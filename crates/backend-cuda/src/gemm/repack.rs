//! Copies of operands with aligned rows: for one call in scratch, or kept as prepacked weights.

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{Matrix, Packed};
use sparsefuse_core::{Device, Element, Error, Result};
use sparsefuse_kernels::REPACK;

use super::parameters::{Repack, RepackJob, Strided};
use super::work::extent;
use crate::Cuda;
use crate::call::Call;
use crate::launch::Launch;

/// The elements from one copied row to the next. Long rows start on cache lines.
fn pitch(k: usize) -> usize {
    k.next_multiple_of(if k < 256 { 8 } else { 64 })
}

/// Collects up to three operands for one launch.
pub(super) struct Copies {
    parameters: Repack,
    count: usize,
    size: usize,
    /// Whether f32 is written as three bf16 parts.
    parts: bool,
    /// What the copies take together.
    pub bytes: usize,
}

impl Copies {
    pub fn new(k: usize, size: usize, parts: bool) -> Self {
        let pitch = if parts { k.next_multiple_of(64) } else { pitch(k) };
        let parameters = Repack { k: k as u32, pitch: pitch as u32, ..Repack::default() };
        Self { parameters, count: 0, size, parts, bytes: 0 }
    }

    /// The columns of a copied row that a kernel reads, and their size.
    pub fn row_form(&self) -> (usize, usize) {
        let Repack { k, pitch, .. } = self.parameters;
        if self.parts { (3 * pitch as usize, 2) } else { (k as usize, self.size) }
    }

    /// Adds an operand. Its copy's address counts from the start of all the copies.
    pub fn add(
        &mut self,
        from: Strided,
        [batches, rows]: [usize; 2],
        sparse: bool,
    ) -> Result<Strided> {
        let pitch = self.parameters.pitch as usize;
        let blocks = (rows.div_ceil(64) * pitch.div_ceil(64)).saturating_mul(batches);
        let end_block = u32::try_from(blocks)
            .ok()
            .and_then(|blocks| blocks.checked_add(self.parameters.jobs[2].end_block))
            .filter(|&end| end < 1 << 31)
            .ok_or_else(|| Error::out_of_memory::<u8>(blocks.saturating_mul(4096 * self.size)))?;
        let (to, across) = (self.bytes as u64, from.lies_by_columns());
        let vectors = if across { from.transposed() } else { from }.has_aligned_rows(4, self.size);
        let [sparse, across, vectors] = [sparse, across, vectors].map(u32::from);
        let job = RepackJob { from, to, rows: rows as u32, sparse, across, vectors, end_block };
        // The unused jobs end where this one does, so they get no blocks.
        self.parameters.jobs[self.count..].fill(job);
        self.count += 1;

        let (row, size) = if self.parts { self.row_form() } else { (pitch, self.size) };
        self.bytes += (batches * rows * row * size).next_multiple_of(256);
        let batch = if batches > 1 { (rows * row) as u64 } else { 0 };
        Ok(Strided { batch, ..Strided::rows(to, row) })
    }

    /// # Safety
    /// The call may read the operands, and write `bytes` from `to`. For parts, it may also write the
    /// word at `unsplittable`.
    pub unsafe fn launch(mut self, call: &mut Call<'_>, to: u64, unsplittable: u64) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        self.parameters.unsplittable = unsplittable;
        self.parameters.jobs.iter_mut().for_each(|job| job.to += to);
        let kernel = match self.parts {
            true => call.kernel(&REPACK, "split_f32"),
            false => call.kernel(&REPACK, format_args!("copy_{}", self.size)),
        }?;
        let launch =
            Launch { dependent: true, ..Launch::new(self.parameters.jobs[2].end_block, 256) };
        // SAFETY: as the caller promises.
        unsafe { call.launch(kernel, launch, &self.parameters) }
    }
}

/// Dense weights on a CUDA device, in aligned rows along K.
pub struct CudaPrepacked<T> {
    pub(super) rows: CudaSlice<T>,
    shape: [usize; 2],
}

impl<T: Element> CudaPrepacked<T> {
    pub(super) fn new(device: &Cuda, weights: Matrix<'_, T, Cuda>) -> Result<Self> {
        let shape @ [n, k] = weights.shape;
        extent("N", n)?;
        extent("K", k)?;
        let mut rows = device.allocate(n * pitch(k))?;
        let mut call = device.call()?;
        let from = Strided::read(&mut call, "weights", &weights.elements)?;
        let to = call.write("out", &mut rows)?;
        let mut copies = Copies::new(k, size_of::<T>(), false);
        copies.add(from, [1, n], false)?;
        // SAFETY: the builder has checked the weights' bounds, and `rows` holds their copy.
        unsafe { copies.launch(&mut call, to, 0) }?;
        drop(call);
        Ok(Self { rows, shape })
    }

    pub(super) fn pitch(&self) -> usize {
        pitch(self.shape[1])
    }
}

impl<T: Element> Packed for CudaPrepacked<T> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }
}
