//! Dense operands on the host, and the ways to lay them out in a buffer.
//!
//! A large array repeats a small block, with a prime period that no tile size shares. The
//! reference then works on the block alone, and every element is still checked.

use std::fmt;

use sparsefuse_core::{DType, Element, Layout, with_element};

use crate::values::{self, Values, pick, poison};

/// How an array lies in its buffer. Everything around its elements is poison.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Storage {
    /// Elements before the first.
    pub before: usize,
    /// Elements after the last.
    pub after: usize,
    /// Elements added to each row and each matrix.
    pub padding: usize,
    /// Rows are then rounded up to a multiple of this.
    pub alignment: usize,
    /// From one element of a row to the next.
    pub step: usize,
    /// Whether columns take the place of rows above.
    pub transposed: bool,
    /// Whether batches lie between one row and the next, as the heads of attention do.
    pub interleaved: bool,
    /// From one row to the next, if they are to overlap.
    pub row_step: Option<usize>,
}

impl Storage {
    pub const PACKED: Self = Self {
        before: 0,
        after: 0,
        padding: 0,
        alignment: 1,
        step: 1,
        transposed: false,
        interleaved: false,
        row_step: None,
    };
    pub const GUARDED: Self = Self { before: 256, after: 1024, ..Self::PACKED };
    pub const PADDED: Self = Self { padding: 1, alignment: 16, ..Self::GUARDED };
    pub const SHIFTED: Self = Self { before: 1, ..Self::GUARDED };
    pub const ODD: Self = Self { before: 3, padding: 1, ..Self::GUARDED };
    pub const SPREAD: Self = Self { step: 3, ..Self::ODD };
    pub const ALL: [Self; 9] = [
        Self::PACKED,
        Self::PADDED,
        Self::SHIFTED,
        Self::ODD,
        Self::SPREAD,
        Self::PACKED.t(),
        Self::PADDED.t(),
        Self::ODD.t(),
        Self::SPREAD.t(),
    ];

    pub fn random() -> Self {
        Self {
            before: 64 * fastrand::usize(..3) + pick(&[0, 0, 0, 1, 2, 3, 4, 8]),
            after: pick(&[0, 300]),
            padding: pick(&[0, 0, 1, 2, 8]),
            alignment: pick(&[1, 1, 4, 8, 64]),
            step: pick(&[1, 1, 1, 1, 1, 2, 3]),
            transposed: fastrand::u8(..3) == 0,
            interleaved: fastrand::u8(..3) == 0,
            row_step: None,
        }
    }

    pub const fn t(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// The layout, and the length of its buffer. An axis with a period of 1 gets a stride of 0.
    fn arrange(self, shape: &[usize], period: &[usize]) -> (Layout, usize) {
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        if self.transposed && axes.len() > 1 {
            axes.swap(0, 1);
        }
        if self.interleaved && axes.len() > 2 {
            axes[1..].rotate_left(1);
        }
        let (mut strides, mut stride, mut last) = (vec![0; shape.len()], self.step, 0);
        for axis in axes.into_iter().filter(|&axis| period[axis] != 1 || shape[axis] == 1) {
            strides[axis] = stride;
            last += stride * shape[axis].saturating_sub(1);
            stride = (stride * shape[axis] + self.padding).next_multiple_of(self.alignment);
            stride = self.row_step.unwrap_or(stride);
        }
        let span = if shape.contains(&0) { 0 } else { last + 1 };
        let layout = Layout::strided(shape, strides).expect("a valid shape").at(self.before);
        (layout, self.before + span + self.after)
    }
}

/// A dense array whose element at `index` is its block's at `index % period`.
#[derive(Clone)]
pub struct Array {
    pub shape: Vec<usize>,
    pub period: Vec<usize>,
    pub block: Vec<f64>,
    pub storage: Storage,
}

impl Array {
    pub fn new(shape: &[usize], values: &[f64]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>(), "values for shape {shape:?}");
        let (block, storage) = (values.to_vec(), Storage::PACKED);
        Self { shape: shape.to_vec(), period: shape.to_vec(), block, storage }
    }

    pub fn matrix([rows, columns]: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Self {
        let block = (0..rows * columns).map(|index| value(index / columns, index % columns));
        Self::new(&[rows, columns], &block.collect::<Vec<_>>())
    }

    /// Random values times `scale`. The last axes repeat with `periods`.
    pub fn random(shape: &[usize], periods: &[usize], scale: f64) -> Self {
        let mut period = shape.to_vec();
        for (extent, &limit) in period.iter_mut().rev().zip(periods.iter().rev()) {
            *extent = limit.min(*extent);
        }
        let block = (0..period.iter().product()).map(|_| scale * values::random()).collect();
        Self { shape: shape.to_vec(), period, block, storage: Storage::PACKED }
    }

    pub fn stored(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    /// `count` copies along a new first axis, with a stride of 0.
    pub fn repeated(mut self, count: usize) -> Self {
        self.shape.insert(0, count);
        self.period.insert(0, 1);
        self
    }

    pub fn filled(mut self, value: f64) -> Self {
        self.block.fill(value);
        self
    }

    pub fn rounded(&self, dtype: DType) -> Self {
        let block = Values::narrow(dtype, &self.block).widen();
        Self { shape: self.shape.clone(), period: self.period.clone(), block, ..*self }
    }

    /// The period of the axis `depth` places before the last; missing axes broadcast.
    pub fn period_at(&self, depth: usize) -> usize {
        self.period.iter().rev().nth(depth).copied().unwrap_or(1)
    }

    /// The first `[rows, columns]` of the matrix at `batch`, broadcast and packed.
    pub fn corner(&self, batch: &[usize], [rows, columns]: [usize; 2]) -> Vec<f64> {
        let mut corner = Vec::with_capacity(rows * columns);
        let (width, mut index) = (self.period_at(0), [batch, &[0, 0]].concat());
        for row in 0..if columns > 0 { rows } else { 0 } {
            index[batch.len()] = row;
            let start = block_index(&self.period, &index[index.len() - self.period.len()..]);
            corner.extend(self.block[start..][..width].iter().cycle().take(columns));
        }
        corner
    }

    pub fn layout(&self) -> Layout {
        self.storage.arrange(&self.shape, &self.period).0
    }

    pub fn store(&self, dtype: DType) -> Stored {
        let (layout, len) = self.storage.arrange(&self.shape, &self.period);
        let block = Values::narrow(dtype, &self.block);
        let memory = with_element!(dtype, T => {
            let (block, mut memory) = (block.as_slice::<T>(), vec![poison::<T>(); len]);
            for_each_element(&layout, &self.period, |slot, cell, _| memory[slot] = block[cell]);
            Values::new(memory)
        });
        Stored { layout, memory }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = self.layout();
        write!(f, "{:?} strides {:?} at {}", self.shape, layout.strides(), layout.offset())
    }
}

/// A whole buffer, and where an array lies in it.
pub struct Stored {
    pub layout: Layout,
    pub memory: Values,
}

impl Stored {
    pub fn packed<T: Element>(shape: &[usize], values: Vec<T>) -> Self {
        Self { layout: Layout::packed(shape).expect("a valid shape"), memory: Values::new(values) }
    }
}

fn block_index(period: &[usize], index: &[usize]) -> usize {
    period.iter().zip(index).fold(0, |start, (period, index)| start * period + index % period)
}

/// The coordinates of the element that comes at `position` in row-major order.
pub fn coordinates(shape: &[usize], mut position: usize) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (slot, extent) in index.iter_mut().zip(shape).rev() {
        (*slot, position) = (position % extent, position / extent);
    }
    index
}

/// Visits each element's index in memory, its index in the block, and its row-major position.
#[inline]
pub fn for_each_element(
    layout: &Layout,
    period: &[usize],
    mut visit: impl FnMut(usize, usize, usize),
) {
    let (shape, strides) = (layout.shape(), layout.strides());
    let Some(last) = shape.len().checked_sub(1) else { return visit(layout.offset(), 0, 0) };
    let (columns, step, width) = (shape[last], strides[last], period[last]);
    let mut index = vec![0; shape.len()];
    for position in (0..shape.count()).step_by(columns.max(1)) {
        let steps = index.iter().zip(strides).map(|(index, stride)| index * stride);
        let (slot, cell) = (layout.offset() + steps.sum::<usize>(), block_index(period, &index));
        for start in (0..columns).step_by(width) {
            for column in start..columns.min(start + width) {
                visit(slot + column * step, cell + column - start, position + column);
            }
        }
        for axis in (0..last).rev() {
            index[axis] = (index[axis] + 1) % shape[axis];
            if index[axis] != 0 {
                break;
            }
        }
    }
}
