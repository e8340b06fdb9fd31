//! Walks a dense matrix a panel at a time, through cells on the stack, for the 2:4 kernels.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Chunk;
use super::kernels::Span;
use crate::gemm::{Block, KernelSet, PackedWeights, blocks, for_each_panel};
use crate::simd::{Grid, LINE, Lines};

/// Steps along K that are converted at a time: a whole number of chunks.
const DEPTH: usize = 128;

struct Cells(Lines<DEPTH>);

impl Cells {
    fn new() -> Self {
        Self(Lines::new())
    }

    fn grid(&mut self) -> Grid {
        self.0.grid(1, 0)
    }

    /// Pairs these cells with the chunks that hold `depth`, in the panel at `panel`.
    fn span(&mut self, layout: Chunk, panel: *mut u8, depth: &Range<usize>) -> Span {
        let chunks = panel.wrapping_add(depth.start / layout.depth() * layout.bytes());
        Span { cells: self.grid().start, chunks, chunk_count: depth.len().div_ceil(layout.depth()) }
    }

    /// Copies part of `dense`, which must hold it, and pads it with zeros to whole chunks.
    unsafe fn fill(
        &mut self,
        set: &KernelSet,
        dense: Grid,
        rows: &Range<usize>,
        depth: &Range<usize>,
    ) {
        let (from, to) = (dense.from(rows.start, depth.start).t(), self.grid());
        let padding = depth.len().next_multiple_of(Chunk::new(set.dtype).depth()) - depth.len();
        // SAFETY: the caller vouches for `dense`, and `DEPTH` cells hold the rest.
        unsafe {
            (set.widen_bits)(&Block { from, to, shape: [depth.len(), rows.len()] });
            to.at(depth.len(), 0).write_bytes(0, padding * LINE);
        }
    }
}

/// `dense` must hold a matrix of the type of `set`, and of the shape of `out`.
pub unsafe fn prune(set: &KernelSet, dense: Grid, out: &mut PackedWeights) {
    let (shape, panels, layout) = (out.shape, out.panels_mut(), Chunk::new(set.dtype));
    for_each_panel(set, shape, &|panel, rows| {
        let mut cells = Cells::new();
        for depth in blocks(0..shape[1], DEPTH) {
            // SAFETY: the caller vouches for `dense`, and no other task writes this panel.
            unsafe {
                cells.fill(set, dense, &rows, &depth);
                (set.prune)(&cells.span(layout, panels.at(0, panel), &depth));
            }
        }
    });
}

/// `out` must be a writable matrix of the type of `set`, and of the shape of `packed`.
pub unsafe fn expand(set: &KernelSet, packed: &PackedWeights, out: Grid) {
    let layout = Chunk::new(set.dtype);
    for_each_panel(set, packed.shape, &|panel, rows| {
        let (mut cells, mut turned) = (Cells::new(), Cells::new());
        let size = layout.word_bytes();
        let steps = Grid { column: size, ..cells.grid() };
        let turned = Grid { row: DEPTH * size, column: LINE, ..turned.grid() };
        for depth in blocks(0..packed.shape[1], DEPTH) {
            let (shape, to) = ([rows.len(), depth.len()], out.from(rows.start, depth.start));
            // SAFETY: the caller vouches for `out`, and no other task writes these rows.
            unsafe {
                let span = cells.span(layout, packed.panels().at(0, panel), &depth);
                (set.expand)(&Span { cells: steps.start, ..span });
                (set.copy_sums)(&Block { from: steps.t(), to: turned, shape });
                (set.emit)(&Block { from: Grid { column: size, ..turned }, to, shape });
            }
        }
    });
}

/// The first `[row, group]` with over two non-zeros. `dense` must hold `[n, k]` of the set's type.
pub unsafe fn find_crowded(set: &KernelSet, dense: Grid, [n, k]: [usize; 2]) -> Option<[usize; 2]> {
    let (layout, groups) = (Chunk::new(set.dtype), k.div_ceil(4));
    let first = AtomicUsize::new(usize::MAX);
    for_each_panel(set, [n, k], &|_, rows| {
        let mut cells = Cells::new();
        for depth in blocks(0..k, DEPTH) {
            if first.load(Ordering::Relaxed) < rows.start * groups {
                return;
            }
            let mut words = [0u8; LINE];
            // SAFETY: the caller vouches for `dense`, and `words` is the line that the kernel fills.
            unsafe {
                cells.fill(set, dense, &rows, &depth);
                (set.find_crowded)(&cells.span(layout, words.as_mut_ptr(), &(0..depth.len())));
            }
            // A group's number within `DEPTH` fits the lowest byte of its word.
            let found = rows
                .clone()
                .zip(words.iter().step_by(layout.word_bytes()))
                .find(|found| *found.1 != 0);
            if let Some((row, &number)) = found {
                first.fetch_min(
                    row * groups + depth.start / 4 + usize::from(number) - 1,
                    Ordering::Relaxed,
                );
            }
        }
    });
    let first = first.into_inner();
    (first != usize::MAX).then(|| [first / groups, first % groups])
}
