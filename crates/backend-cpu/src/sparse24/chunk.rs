//! The packed 2:4 layout.
//!
//! Each cell's worth of rows (16, or 8 of `f64`) is a panel, and a panel is a run of chunks along K.
//! A chunk opens with a cache line that has one word for each row: the positions of its kept values,
//! two bits each and the first lowest. The values of those groups follow: for each group, every
//! row's first value and then every row's second. `bf16` keeps a row's two side by side instead, as
//! its dot product wants them. Rows past N and groups past K hold zeros.

use sparsefuse_core::DType;

use crate::simd::{Format, LINE, Vector};

/// The sizes in a chunk of one element type.
#[derive(Clone, Copy)]
pub struct Chunk {
    /// Bytes in a value.
    pub size: usize,
    /// Whether a row's two values lie side by side.
    pub paired: bool,
}

impl Chunk {
    pub const fn new(dtype: DType) -> Self {
        Self { size: dtype.size(), paired: matches!(dtype, DType::BF16) }
    }

    pub const fn of<V: Vector, F: Format<V>>() -> Self {
        Self { size: F::SIZE / F::DEPTH, paired: F::PAIRED || F::DEPTH == 2 }
    }

    /// Bytes in a word of positions: as many as in a sum.
    pub const fn word_bytes(self) -> usize {
        if self.size == 8 { 8 } else { 4 }
    }

    pub const fn rows(self) -> usize {
        LINE / self.word_bytes()
    }

    pub const fn groups(self) -> usize {
        2 * self.word_bytes()
    }

    /// The extent along K.
    pub const fn depth(self) -> usize {
        4 * self.groups()
    }

    pub const fn group_bytes(self) -> usize {
        2 * self.rows() * self.size
    }

    pub const fn bytes(self) -> usize {
        LINE + self.groups() * self.group_bytes()
    }

    /// The offset of a group's values within their panel.
    pub const fn values_of(self, group: usize) -> usize {
        group / self.groups() * self.bytes() + LINE + group % self.groups() * self.group_bytes()
    }

    /// The offset of a row's first or second value within its group's.
    pub const fn value_of(self, row: usize, kept: usize) -> usize {
        self.size * if self.paired { 2 * row + kept } else { kept * self.rows() + row }
    }

    /// The byte of a panel, and the shift within it, of a row's two positions in a group.
    #[inline]
    pub fn nibble_of(self, row: usize, group: usize) -> (usize, usize) {
        let word = group / self.groups() * self.bytes() + row * self.word_bytes();
        (word + group % self.groups() / 2, group % 2 * 4)
    }

    /// The two positions that a row keeps in a group.
    #[inline]
    pub fn positions(self, panel: &[u8], row: usize, group: usize) -> [usize; 2] {
        let (byte, shift) = self.nibble_of(row, group);
        [shift, shift + 2].map(|shift| usize::from(panel[byte] >> shift & 3))
    }

    /// Sets them, where both were 0, to the two bits of `mask`.
    #[inline]
    pub fn set_mask(self, panel: &mut [u8], row: usize, group: usize, mask: u32) {
        let (byte, shift) = self.nibble_of(row, group);
        panel[byte] |= ((mask.trailing_zeros() | mask.ilog2() << 2) << shift) as u8;
    }

    /// The first or second values of the rows from `row` on, from the group at `values`.
    #[inline(always)]
    pub unsafe fn load_kept<V: Vector, F: Format<V>>(
        values: *const u8,
        row: usize,
        kept: usize,
    ) -> V {
        let layout = const { Self::of::<V, F>() };
        // SAFETY: the caller vouches for the group.
        unsafe {
            if !F::PAIRED {
                return F::load(values.add(layout.value_of(row, kept)), V::LANES);
            }
            let pairs = V::load(values.add(layout.value_of(row, 0)), V::LANES);
            if kept == 0 { pairs.shift_left(16) } else { pairs.and(pairs.splat_bits(0xFFFF_0000)) }
        }
    }

    /// Stores both values of the rows from `row` on, in the group at `values`.
    #[inline(always)]
    pub unsafe fn store_kept<V: Vector, F: Format<V>>(
        [first, second]: [V; 2],
        values: *mut u8,
        row: usize,
    ) {
        let layout = const { Self::of::<V, F>() };
        // SAFETY: the caller vouches for the group.
        unsafe {
            let target = values.add(layout.value_of(row, 0));
            if F::PAIRED {
                first.shift_right(16).or(second).store(target, V::LANES);
            } else {
                F::store(first, target, V::LANES);
                F::store(second, values.add(layout.value_of(row, 1)), V::LANES);
            }
        }
    }
}
