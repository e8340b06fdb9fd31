//! Weights in panels: dense or 2:4.

use std::marker::PhantomData;
use std::ops::Range;

use sparsefuse_core::ops::Packed;
use sparsefuse_core::{DType, Device, Element, Result};

use super::{Block, KernelSet, tasks};
use crate::simd::{Grid, LINE, odd_lines};
use crate::sparse24::Chunk;
use crate::{Cpu, CpuBuffer};

/// What a step of a panel is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// A cell along K, of one row. Weights that would fill only part of a wider panel lie so.
    Rows,
    /// A cell of elements, for one place along K.
    Single,
    /// A cell of pairs of `bf16`, for two places along K.
    Pairs,
    /// A [`Chunk`].
    Sparse24,
}

/// `[N, K]` weights in the order that the CPU's kernels read, dense or 2:4.
///
/// The parameters keep safe code from passing weights off as those of another type or kind.
pub struct CpuWeights<T, const SPARSE: bool>(pub(crate) PackedWeights, PhantomData<T>);

impl<T, const SPARSE: bool> CpuWeights<T, SPARSE> {
    pub(crate) fn new(packed: PackedWeights) -> Self {
        Self(packed, PhantomData)
    }
}

impl<T: Element, const SPARSE: bool> Packed for CpuWeights<T, SPARSE> {
    fn shape(&self) -> [usize; 2] {
        self.0.shape
    }
}

/// The contents of [`CpuWeights`].
pub struct PackedWeights {
    pub(crate) shape: [usize; 2],
    pub(crate) order: Order,
    /// The extent of a step along K.
    pub(crate) step_depth: usize,
    step_bytes: usize,
    pub(crate) panel_bytes: usize,
    pub(crate) bytes: CpuBuffer<u8>,
    /// Of 2:4 weights whose panels are so much padding that dense ones take fewer multiplies.
    pub(crate) dense_twin: Option<Box<Self>>,
}

impl PackedWeights {
    /// Storage whose contents are unspecified.
    pub(crate) fn new(device: &Cpu, dtype: DType, order: Order, shape: [usize; 2]) -> Result<Self> {
        let chunk = Chunk::new(dtype);
        let (step_depth, step_bytes) = match order {
            Order::Rows => (chunk.rows(), chunk.rows() * dtype.size()),
            Order::Single => (1, chunk.rows() * dtype.size()),
            Order::Pairs => (2, LINE),
            Order::Sparse24 => (chunk.depth(), chunk.bytes()),
        };
        let panel_bytes = odd_lines(shape[1].div_ceil(step_depth).saturating_mul(step_bytes));
        let panels = if order == Order::Rows { shape[0] } else { shape[0].div_ceil(chunk.rows()) };
        let bytes = device.allocate(panels.saturating_mul(panel_bytes))?;
        Ok(Self { shape, order, step_depth, step_bytes, panel_bytes, bytes, dense_twin: None })
    }

    /// Packs the matrix at `dense`, which must hold `shape` elements of the set's type.
    pub(crate) unsafe fn dense(
        device: &Cpu,
        set: &KernelSet,
        dense: Grid,
        shape: [usize; 2],
    ) -> Result<Self> {
        if shape[0] < set.cell_width() {
            let mut packed = Self::new(device, set.dtype, Order::Rows, shape)?;
            let to = packed.panels_mut().t();
            // SAFETY: the caller vouches for `dense`, and each row has room for whole cells.
            unsafe { (set.copy_bits)(&Block { from: dense, to, shape }) };
            return Ok(packed);
        }
        let order = if set.copy_pairs.is_some() { Order::Pairs } else { Order::Single };
        let mut packed = Self::new(device, set.dtype, order, shape)?;
        let panels = packed.panels_mut();
        for_each_panel(set, shape, &|panel, rows| {
            let (from, to) = (dense.from(rows.start, 0).t(), panels.from(0, panel));
            // SAFETY: the caller vouches for `dense`, and no other task writes this panel.
            unsafe { set.pack(set.copy_bits, &Block { from, to, shape: [shape[1], rows.len()] }) };
        });
        Ok(packed)
    }

    /// Its rows are steps, and its columns are panels.
    pub(crate) fn panels(&self) -> Grid {
        Grid {
            start: self.bytes.as_ptr().cast_mut(),
            row: self.step_bytes,
            column: self.panel_bytes,
        }
    }

    /// The elements of weights in [`Order::Rows`], which are `size` bytes each.
    pub(crate) fn rows(&self, size: usize) -> Grid {
        Grid { column: size, ..self.panels().t() }
    }

    pub(crate) fn panels_mut(&mut self) -> Grid {
        let start = self.bytes.as_mut_ptr();
        Grid { start, row: self.step_bytes, column: self.panel_bytes }
    }
}

/// Calls `work` with the index and the rows of each panel of an `[n, k]` matrix, in parallel.
pub fn for_each_panel(
    set: &KernelSet,
    [n, k]: [usize; 2],
    work: &(dyn Fn(usize, Range<usize>) + Sync),
) {
    let width = set.cell_width();
    let panels = if k == 0 { 0 } else { n.div_ceil(width) };
    let workers = tasks::workers_for(n.saturating_mul(k));
    tasks::run(workers, panels, &|_, panel| {
        work(panel, panel * width..n.min((panel + 1) * width));
    });
}
