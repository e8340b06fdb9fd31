//! Copies between the host and the device. wgpu moves only whole words, and stages what it moves.

use std::ops::Range;

use futures_channel::oneshot;
use sparsefuse_core::{DType, Error, Plain, Result};
use sparsefuse_shaders::Shader;
use wgpu::{BufferSize, BufferUsages, WriteOnly};

use crate::buffer::WgpuBuffer;
use crate::commands::Window;
use crate::device::{Gpu, byte_range};

/// Blocking transfers go in pieces, so that staging never doubles a large buffer, and the host copies
/// one piece while the next crosses the link.
const PIECE_BYTES: usize = 16 << 20;
const ONE_THREAD_BYTES: usize = 1 << 20;

/// One core copies, and faults in fresh pages, at a fraction of the link's speed.
fn copy_in_parallel(mut target: WriteOnly<'_, [u8]>, source: &[u8]) {
    if source.len() <= ONE_THREAD_BYTES {
        return target.copy_from_slice(source);
    }
    let middle = (source.len() / 2).next_multiple_of(4096);
    let (first, second) = target.split_at(middle);
    rayon::join(
        || copy_in_parallel(first, &source[..middle]),
        || copy_in_parallel(second, &source[middle..]),
    );
}

/// Room for a read, whose pages nothing has touched yet.
pub(crate) fn untouched<T: Plain>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::out_of_memory::<T>(len))
}

/// A copy on its way to the host.
pub(crate) struct Read {
    staging: wgpu::Buffer,
    wanted: Range<usize>,
    mapped: oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Read {
    /// Fills `values`, once something has polled the device.
    pub(crate) async fn finish<T: Plain>(self, gpu: &Gpu, values: &mut [T]) -> Result<()> {
        let mapped = self.mapped.await.map_err(|error| gpu.fault(error))?;
        mapped.map_err(|error| gpu.fault(error))?;
        let view = self.staging.get_mapped_range(..).map_err(|error| gpu.fault(error))?;
        copy_in_parallel(WriteOnly::from_mut(bytemuck::cast_slice_mut(values)), &view[self.wanted]);
        drop(view);
        gpu.guard(|| self.staging.unmap())?;
        gpu.recycle(self.staging);
        Ok(())
    }
}

/// A fault found only at the submit would take the other calls of its batch with it.
pub(crate) fn check_usage(
    operand: &'static str,
    buffer: &wgpu::Buffer,
    needed: BufferUsages,
) -> Result<()> {
    if buffer.usage().contains(needed) {
        return Ok(());
    }
    let found = format_args!("a buffer with {:?}", buffer.usage());
    Err(Error::invalid(operand, found, format_args!("one with {needed:?}")))
}

impl Gpu {
    pub(crate) fn start_read<T: Plain>(
        &self,
        buffer: &wgpu::Buffer,
        range: Range<usize>,
    ) -> Result<Read> {
        check_usage("memory", buffer, BufferUsages::COPY_SRC)?;
        let bytes = byte_range::<T>(buffer, range)?;
        let words = bytes.start / 4 * 4..bytes.end.next_multiple_of(4);
        let staging = self.staging(words.len())?;
        self.copy(buffer, words.clone(), &staging, 0);
        self.flush()?;
        let (sender, mapped) = oneshot::channel();
        self.guard(|| {
            staging.map_async(wgpu::MapMode::Read, .., |result| drop(sender.send(result)))
        })?;
        Ok(Read { staging, wanted: bytes.start - words.start..bytes.end - words.start, mapped })
    }

    pub(crate) fn read<T: Plain>(
        &self,
        buffer: &wgpu::Buffer,
        range: Range<usize>,
    ) -> Result<Vec<T>> {
        byte_range::<T>(buffer, range.clone())?;
        let (mut values, len) = (untouched(range.len())?, self.piece_bytes() / size_of::<T>());
        let mut reads = pieces(range, len).map(|piece| self.start_read::<T>(buffer, piece));
        let (mut started, mut parts) = (reads.next(), values.chunks_mut(len));
        while let Some((read, part)) = started.transpose()?.zip(parts.next()) {
            self.wait()?;
            started = reads.next();
            pollster::block_on(read.finish(self, part))?;
        }
        Ok(values)
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> Result<WgpuBuffer> {
        let buffer = self.allocate(bytes.len())?;
        let (whole, rest) = bytes.split_at(bytes.len() / 4 * 4);
        self.write(&buffer, 0, whole)?;
        if !rest.is_empty() {
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            self.write_words(&buffer, whole.len(), &last)?;
        }
        Ok(buffer)
    }

    pub(crate) fn write(&self, buffer: &wgpu::Buffer, start: usize, bytes: &[u8]) -> Result<()> {
        check_usage("memory", buffer, BufferUsages::COPY_DST)?;
        let (head, rest) = bytes.split_at((start.next_multiple_of(4) - start).min(bytes.len()));
        let (whole, tail) = rest.split_at(rest.len() / 4 * 4);
        self.write_within_word(buffer, start, head)?;
        self.write_within_word(buffer, start + head.len() + whole.len(), tail)?;
        for (index, piece) in whole.chunks(self.piece_bytes()).enumerate() {
            if index > 0 {
                // The piece before last has long arrived, and this frees its staging.
                self.wait()?;
                self.flush()?;
            }
            self.write_words(buffer, start + head.len() + index * self.piece_bytes(), piece)?;
        }
        Ok(())
    }

    /// Queues a write of whole words, after everything gathered so far.
    fn write_words(&self, buffer: &wgpu::Buffer, start: usize, bytes: &[u8]) -> Result<()> {
        let Some(size) = BufferSize::new(bytes.len() as u64) else { return Ok(()) };
        let staging = self.guard(|| self.queue.write_buffer_with(buffer, start as u64, size))?;
        let mut staging = staging.ok_or(Error::OutOfMemory { bytes: bytes.len() })?;
        copy_in_parallel(staging.slice(..), bytes);
        self.queue_write(staging)
    }

    fn write_within_word(&self, buffer: &wgpu::Buffer, start: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let first = start / 4 * 4;
        let mut word = self.read::<u8>(buffer, first..first + 4)?;
        word[start - first..][..bytes.len()].copy_from_slice(bytes);
        self.write_words(buffer, first, &word)
    }

    /// Copies `bytes` of `from` to byte `start` of `to`.
    pub(crate) fn copy_bytes(
        &self,
        from: &wgpu::Buffer,
        bytes: Range<usize>,
        to: &wgpu::Buffer,
        start: usize,
    ) -> Result<()> {
        let alignment = 1 << (bytes.start | bytes.end | start | 4).trailing_zeros();
        if from == to || alignment == 1 {
            return self.write(to, start, &self.read::<u8>(from, bytes)?);
        }
        if alignment == 4 {
            check_usage("from", from, BufferUsages::COPY_SRC)?;
            check_usage("to", to, BufferUsages::COPY_DST)?;
            self.copy(from, bytes, to, start);
            return self.check_alive();
        }
        // Only a shader can move half a word.
        for piece in pieces(bytes.clone(), self.piece_bytes()) {
            let first = start + piece.start - bytes.start;
            let (source, lead) = Window::around(from, piece.clone());
            let (target, first_out) = Window::around(to, first..first + piece.len());
            let params = [
                piece.len() / 2,
                (lead / 2).wrapping_neg(),
                (lead + piece.len()) / 2,
                first_out / 2,
            ];
            self.dispatch(Shader::Gather, &self.can.element(DType::BF16)?)
                .with("HALF_OUT", 1)
                .read(1, source)
                .write(8, target)
                .run_items(piece.len() / 2, &params.map(|word| word as u32))?;
        }
        Ok(())
    }

    fn piece_bytes(&self) -> usize {
        PIECE_BYTES.min(self.can.binding_bytes / 16 * 16)
    }
}

/// `range` in consecutive pieces of at most `len`.
pub(crate) fn pieces(
    range: Range<usize>,
    len: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
