//! `top_k`: rows are computed into scratch, as many at a time as fit the budget, and each one's
//! highest entries are copied to the result. Long rows are first thinned, a segment to a workgroup.

use std::ops::Range;

use sparsefuse_core::ops::TopK;
use sparsefuse_core::{Error, Result};
use sparsefuse_ops_sparse::schedule::row_chunks;
use sparsefuse_shaders::Shader;

use super::panel::{Panel, Placed};
use super::sink::{Sink, Target};
use super::{Output, Product, offsets_window, totals};
use crate::buffer::WgpuBuffer;
use crate::capabilities::BINDING_ALIGNMENT;
use crate::commands::{Dispatch, ITEM_THREADS, Window};
use crate::transfer::pieces;

/// A longer row would pass the limit that lavapipe puts on a thread's loops.
const LONGEST_EMULATED_ROW: usize = 1 << 18;

/// A workgroup selects from a row of fewer segments in the time that the further dispatches take.
const LEAST_SEGMENTS: u32 = 4;

/// The entries that a workgroup takes of a long row. It keeps at most an eighth.
fn segment(top_k: TopK) -> u32 {
    top_k.k.saturating_mul(8).max(4096)
}

/// A first and an end entry, and the place of the first that is kept.
type Span = [u32; 3];

/// Rows of the product in scratch.
struct Candidates {
    columns: WgpuBuffer,
    values: WgpuBuffer,
    len: usize,
}

impl Product<'_> {
    pub(super) fn keep_top(&self, panels: Vec<Panel>, top_k: TopK) -> Result<Output> {
        let counts: Vec<_> = panels.iter().map(|it| it.read_counts(self)).collect::<Result<_>>()?;
        let kept = totals(counts.iter().flatten().map(|&count| count.min(top_k.k)));
        let out = self.allocate(kept[kept.len() - 1])?;
        self.gpu.write(&out.offsets, 0, bytemuck::cast_slice(&kept))?;
        for (panel, counts) in panels.into_iter().zip(counts) {
            let placed = panel.place(self, 0, None)?;
            self.keep_top_of(&placed, &totals(counts.into_iter()), top_k, &out, &kept)?;
        }
        Ok(out)
    }

    /// `offsets` are those of the panel's whole rows, and `kept` those of the result.
    fn keep_top_of(
        &self,
        placed: &Placed,
        offsets: &[u64],
        top_k: TopK,
        out: &Output,
        kept: &[u64],
    ) -> Result<()> {
        let (gpu, size) = (self.gpu, self.dtype.size());
        // A window of the result starts at an aligned entry, and so may be longer than its chunk.
        let bindable = self.window_entries() - BINDING_ALIGNMENT;
        let longest = if gpu.can.hardware { bindable } else { bindable.min(LONGEST_EMULATED_ROW) };
        for rows in row_chunks(offsets, (self.budget / (4 + size)).min(longest) as u64) {
            let entries = offsets[rows.start] as usize..offsets[rows.end] as usize;
            if entries.is_empty() {
                continue;
            }
            if entries.len() > longest {
                return Err(Error::Unsupported(format!(
                    "top_k of a row with {} entries, where this device takes {longest}",
                    entries.len()
                )));
            }
            let candidates = self.candidates(entries.len())?;
            placed.fill(self, &[self.target(&candidates, entries.clone())], rows.clone())?;

            let out_rows = placed.rows().start + rows.start..placed.rows().start + rows.end;
            let first = kept[out_rows.start] as usize / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
            let window = first..kept[out_rows.end] as usize;
            let target = Target::new(self.dtype, Some(&out.columns), &out.values, window, first);
            let (kept_offsets, first_kept) = offsets_window(&out.offsets, &out_rows);
            let most = segment(top_k).saturating_mul(LEAST_SEGMENTS);
            let (select, sink) = self.selector(&candidates, &target);
            let head = [rows.start as u32, first_kept, entries.start as u32, most];
            let params = [&[top_k.k, top_k.by_magnitude.into()][..], &head].concat();
            (select.read(1, placed.offsets()).read(4, kept_offsets))
                .run(rows.len(), &sink.after(&params))?;

            let spans = rows.zip(out_rows).map(|(row, out_row)| {
                let [start, end] = [row, row + 1].map(|at| offsets[at] - entries.start as u64);
                [start, end, kept[out_row]].map(|word| word as u32)
            });
            let long: Vec<_> = spans.filter(|[start, end, _]| end - start > most).collect();
            if !long.is_empty() {
                self.select_long(&candidates, &long, top_k, &target)?;
            }
        }
        Ok(())
    }

    fn candidates(&self, len: usize) -> Result<Candidates> {
        let columns = self.gpu.allocate(4 * len)?;
        Ok(Candidates { columns, values: self.gpu.allocate(self.dtype.size() * len)?, len })
    }

    fn target<'a>(&self, candidates: &'a Candidates, entries: Range<usize>) -> Target<'a> {
        Target::new(self.dtype, Some(&candidates.columns), &candidates.values, entries, 0)
    }

    /// Selects from each segment of the `rows`, and then from what their segments kept.
    fn select_long(
        &self,
        from: &Candidates,
        rows: &[Span],
        top_k: TopK,
        target: &Target<'_>,
    ) -> Result<()> {
        let (mut segments, mut thinned_rows, mut kept) = (Vec::new(), Vec::new(), 0);
        for &[start, end, place] in rows {
            let first = kept;
            for piece in pieces(start as usize..end as usize, segment(top_k) as usize) {
                segments.push([piece.start as u32, piece.end as u32, kept]);
                kept += top_k.k.min(piece.len() as u32);
            }
            thinned_rows.push([first, kept, place]);
        }
        let thinned = self.candidates(kept as usize)?;
        let to_thinned = self.target(&thinned, 0..thinned.len);
        for (from, spans, to) in [(from, segments, &to_thinned), (&thinned, thinned_rows, target)] {
            let list = self.gpu.upload(bytemuck::cast_slice(&spans))?;
            let (select, sink) = self.selector(from, to);
            // The four words that follow are of rows, not of a list.
            let params = sink.after(&[top_k.k, top_k.by_magnitude.into(), 0, 0, 0, 0]);
            (select
                .with("LISTED", 1)
                .read(1, Window::of(&list, size_of::<Span>(), 0..spans.len())))
            .run(spans.len(), &params)?;
        }
        Ok(())
    }

    fn selector<'b>(&'b self, from: &'b Candidates, to: &Target<'b>) -> (Dispatch<'b>, Sink) {
        let mut sink = Sink::default();
        let dispatch = (to.bind(self.accumulating(Shader::TopK, true), &mut sink))
            .with("THREADS", ITEM_THREADS)
            .read(2, Window::of(&from.columns, 4, 0..from.len))
            .read(3, Window::of(&from.values, self.dtype.size(), 0..from.len));
        (dispatch, sink)
    }
}
