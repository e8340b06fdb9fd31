//! The host's side of `spgemm/result.wgsl`: the filters, and where entries are written.

use std::ops::Range;

use sparsefuse_core::ops::{Filter, TopK};
use sparsefuse_core::{DType, Element, Result};
use sparsefuse_ops_sparse::schedule::{least_kept_magnitude, least_kept_rank};

use super::{check_pattern, offsets_window};
use crate::Wgpu;
use crate::commands::{Dispatch, Window};

/// `Sink` of `spgemm/result.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Sink {
    window: [u32; 2],
    diagonal: u32,
    places: u32,
    least: [[u32; 2]; 2],
    mask_row: u32,
    mask_window: [u32; 2],
}

impl Sink {
    /// The words of a `Params` that has `head` between `groups` and this.
    pub(super) fn after(&self, head: &[u32]) -> Vec<u32> {
        let mut words = head.to_vec();
        words.resize((head.len() + 1).next_multiple_of(4) - 1, 0);
        words.extend(bytemuck::cast_slice::<_, u32>(std::slice::from_ref(self)));
        words
    }
}

pub(super) struct Filters<'a> {
    filter: Filter<'a, Wgpu>,
    /// The least magnitude and the least rank that stay.
    least: [u64; 2],
}

impl<'a> Filters<'a> {
    pub(super) fn new<T: Element>(filter: Filter<'a, Wgpu>) -> Result<Self> {
        filter.mask.map(|mask| check_pattern("mask", mask)).transpose()?;
        let magnitude = least_kept_magnitude::<T>(filter.drop_tolerance);
        Ok(Self { filter, least: [magnitude, least_kept_rank::<T>(filter.keep_above)] })
    }

    pub(super) fn by_value(&self) -> bool {
        self.filter.by_value()
    }

    /// Whether the accumulators drop entries. `top_k` comes after them.
    pub(super) fn drops(&self) -> bool {
        self.filter.by_value() || self.filter.by_place()
    }

    pub(super) fn top_k(&self) -> Option<TopK> {
        self.filter.top_k
    }

    pub(super) fn is_masked(&self) -> bool {
        self.filter.mask.is_some()
    }

    pub(super) fn masks_all(&self) -> bool {
        self.filter.mask.is_some_and(|mask| mask.nnz == 0)
    }

    /// The mask's entries, or one if there is none, so that they always make a window.
    pub(super) fn mask_len(&self) -> usize {
        self.filter.mask.map_or(1, |mask| mask.nnz)
    }

    /// The mask's offsets for `rows`, and the index of the first within their window.
    pub(super) fn mask_offsets(&self, rows: &Range<usize>) -> Option<(Window<'a>, u32)> {
        self.filter.mask.map(|mask| offsets_window(mask.offsets, rows))
    }

    /// Turns the filters on for the panel of `rows`, with one window of the mask's entries.
    pub(super) fn bind<'b>(
        &self,
        dispatch: Dispatch<'b>,
        rows: &Range<usize>,
        mask_window: Range<usize>,
    ) -> (Dispatch<'b>, Sink)
    where
        'a: 'b,
    {
        let Filter { mask, skip_diagonal, upper_triangle, first_row, .. } = self.filter;
        let mut sink = Sink {
            diagonal: first_row + rows.start as u32,
            places: u32::from(skip_diagonal) | u32::from(upper_triangle) << 1,
            least: bytemuck::cast(self.least),
            mask_window: [mask_window.start as u32, mask_window.end as u32],
            ..Sink::default()
        };
        let mut dispatch = dispatch
            .with("FILTERS", self.drops())
            .with("BY_VALUE", self.by_value())
            .with("BY_PLACE", self.filter.by_place());
        if let Some(mask) = mask {
            let offsets;
            (offsets, sink.mask_row) = offsets_window(mask.offsets, rows);
            let columns = Window::of(mask.columns, 4, mask_window);
            dispatch = dispatch.with("MASKED", 1).read(9, offsets).read(10, columns);
        }
        (dispatch, sink)
    }
}

/// A window of a result's entries, and the memory that they go to.
pub(super) struct Target<'a> {
    /// A refill has none.
    columns: Option<Window<'a>>,
    values: Window<'a>,
    half: bool,
    entries: Range<usize>,
}

impl<'a> Target<'a> {
    /// The first of `entries` goes to index `first` of the buffers, which is aligned for a binding.
    pub(super) fn new(
        dtype: DType,
        columns: Option<&'a wgpu::Buffer>,
        values: &'a wgpu::Buffer,
        entries: Range<usize>,
        first: usize,
    ) -> Self {
        let window = |buffer, size| Window::of(buffer, size, first..first + entries.len());
        Self {
            columns: columns.map(|columns| window(columns, 4)),
            values: window(values, dtype.size()),
            half: dtype.size() == 2,
            entries,
        }
    }

    pub(super) fn bind(&self, dispatch: Dispatch<'a>, sink: &mut Sink) -> Dispatch<'a> {
        sink.window = [self.entries.start as u32, self.entries.len() as u32];
        let dispatch = dispatch.with("WRITES", 1).with("HALF_OUT", self.half).write(8, self.values);
        match self.columns {
            Some(columns) => dispatch.write(7, columns),
            None => dispatch.with("REFILLS", 1),
        }
    }
}
