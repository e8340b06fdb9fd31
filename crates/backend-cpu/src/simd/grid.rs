use std::mem::MaybeUninit;

use sparsefuse_core::ops::Placement;

use super::LINE;

/// Where the items of a matrix lie, in bytes, whatever their type. It reads and writes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub start: *mut u8,
    pub row: usize,
    pub column: usize,
}

// SAFETY: a grid is only an address. Code that follows it answers for the memory.
unsafe impl Send for Grid {}
// SAFETY: as above.
unsafe impl Sync for Grid {}

impl Grid {
    /// The first matrix that `at` places in `memory`.
    #[inline]
    pub fn new<T>(memory: *const T, at: Placement) -> Self {
        Self {
            start: memory.wrapping_add(at.offset).cast_mut().cast(),
            row: at.row.wrapping_mul(size_of::<T>()),
            column: at.column.wrapping_mul(size_of::<T>()),
        }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut u8 {
        let offset = row.wrapping_mul(self.row).wrapping_add(column.wrapping_mul(self.column));
        self.start.wrapping_add(offset)
    }

    /// The part that starts at one item.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    #[inline(always)]
    pub fn t(self) -> Self {
        Self { start: self.start, row: self.column, column: self.row }
    }
}

/// `N` cache lines of scratch memory, to keep on the stack.
#[repr(align(64))]
pub struct Lines<const N: usize>(MaybeUninit<[[u8; LINE]; N]>);

impl<const N: usize> Lines<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    /// The memory as rows of `lines` lines, with items `column` bytes apart.
    #[inline(always)]
    pub fn grid(&mut self, lines: usize, column: usize) -> Grid {
        Grid { start: self.0.as_mut_ptr().cast(), row: lines * LINE, column }
    }
}
