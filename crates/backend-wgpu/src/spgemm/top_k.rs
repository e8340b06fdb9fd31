//! `top_k`: rows are computed into scratch, as many at a time as fit the budget, and each one's
//! highest entries are copied to the result.

use sparsefuse_core::ops::TopK;
use sparsefuse_core::{Error, Result};
use sparsefuse_ops_sparse::schedule::row_chunks;
use sparsefuse_shaders::Shader;

use super::panel::{Panel, Placed};
use super::sink::{Sink, Target};
use super::{Output, Product, offsets_window, totals};
use crate::capabilities::BINDING_ALIGNMENT;
use crate::commands::{ITEM_THREADS, Window};

/// A longer row would pass the limit that lavapipe puts on a thread's loops.
const LONGEST_EMULATED_ROW: usize = 1 << 18;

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
            let columns = gpu.allocate(4 * entries.len())?;
            let values = gpu.allocate(size * entries.len())?;
            let whole = Target::new(self.dtype, Some(&columns), &values, entries.clone(), 0);
            placed.fill(self, &[whole], rows.clone())?;

            let out_rows = placed.rows().start + rows.start..placed.rows().start + rows.end;
            let first = kept[out_rows.start] as usize / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
            let window = first..kept[out_rows.end] as usize;
            let target = Target::new(self.dtype, Some(&out.columns), &out.values, window, first);
            let (kept_offsets, first_kept) = offsets_window(&out.offsets, &out_rows);
            let mut sink = Sink::default();
            let mut dispatch = target.bind(gpu.dispatch(Shader::TopK, &self.element), &mut sink);
            dispatch.constants.push(gpu.can.subgroups_constant());
            let TopK { k, by_magnitude } = top_k;
            let head =
                [rows.start as u32, first_kept, entries.start as u32, k, by_magnitude.into()];
            dispatch
                .with("THREADS", ITEM_THREADS)
                .read(1, placed.offsets())
                .read(2, Window::of(&columns, 4, 0..entries.len()))
                .read(3, Window::of(&values, size, 0..entries.len()))
                .read(4, kept_offsets)
                .run(rows.len(), &sink.after(&head))?;
        }
        Ok(())
    }
}
