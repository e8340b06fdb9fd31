//! The two steps that gain from vector instructions: sorting short rows, and turning marks into
//! columns. Neither sees a value, so one copy serves every element type.

#[cfg(target_arch = "x86_64")]
mod bitonic;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::operands::SLACK;

/// Marks are scanned this many at a time.
pub(super) const BLOCK: usize = 64;
pub(super) const MAX_SHORT_SORT: usize = 256;

/// The blocks of marks to scan.
#[derive(Clone, Copy)]
pub(super) enum Blocks<'a> {
    First(usize),
    Listed(&'a [u32]),
}

/// The products of consecutive short rows, listed row after row.
pub(super) struct ShortRows<'a> {
    /// Each product's column, then [`MAX_SHORT_SORT`] values of slack. Fewer than 2¹⁶ products.
    pub columns: &'a [u32],
    /// Each row's number of products. The sort replaces it with where the row's entries end.
    pub lengths: &'a mut [u32],
    /// No column is smaller.
    pub first_column: u32,
    /// No column is this far above `first_column`. With it, each row passes [`Simd::sorts_short`].
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub width: usize,
}

/// How listed products make up entries. Each array has [`SLACK`] more than it needs.
pub(super) struct Sorted<'a> {
    /// Each entry's column.
    pub columns: &'a mut [u32],
    /// For each entry, the place of its first product in the list.
    pub firsts: &'a mut [u32],
    /// For each further product, in sorted order: its rank among all products `<< 16 |` its place.
    pub repeats: &'a mut [u32],
}

/// A key is a column above this many bits, which hold the product's place in a row of `len`.
#[inline(always)]
fn place_bits(len: usize) -> u32 {
    (len.saturating_sub(1) | 15).ilog2() + 1
}

/// Kernels that this CPU can run.
#[derive(Clone, Copy)]
pub(super) struct Simd(&'static Kernels);

struct Kernels {
    has_avx2: bool,
    max_short_sort: usize,
    sort_short: unsafe fn(ShortRows, Sorted) -> usize,
    take_marks: unsafe fn(&mut [[u8; BLOCK]], Blocks, &mut [u32]) -> usize,
}

impl Simd {
    /// The fastest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let native = x86::supported();
        #[cfg(not(target_arch = "x86_64"))]
        let native = std::iter::empty();
        native.chain([&PORTABLE]).map(Self)
    }

    pub fn best() -> Self {
        Self::supported().next().unwrap_or(Self(&PORTABLE))
    }

    /// Runs `body`, which must be inlined, compiled for wider vectors than the target's if there are any.
    #[inline(always)]
    pub fn with_wide_vectors(self, body: impl FnOnce()) {
        match self.0.has_avx2 {
            // SAFETY: a `Simd` is only built from kernels that the CPU supports.
            #[cfg(target_arch = "x86_64")]
            true => unsafe { x86::with_avx2(body) },
            _ => body(),
        }
    }

    /// Whether a row of `len` products over `width` columns sorts in registers, on 32-bit keys.
    #[inline(always)]
    pub fn sorts_short(self, len: usize, width: usize) -> bool {
        len <= self.0.max_short_sort && (width as u64) << place_bits(len) <= 1 << 32
    }

    /// Sorts each row by column, equal columns in their listed order. Returns the number of entries.
    #[inline(always)]
    pub fn sort_short(self, rows: ShortRows, sorted: Sorted) -> usize {
        // SAFETY: a `Simd` is only built from kernels that the CPU supports.
        unsafe { (self.0.sort_short)(rows, sorted) }
    }

    /// Lists the places of the marks in `blocks`, clears them, and returns how many there were. A mark
    /// is `u8::MAX`. `places` has room for them and for [`SLACK`] more.
    #[inline(always)]
    pub fn take_marks(self, marks: &mut [u8], blocks: Blocks, places: &mut [u32]) -> usize {
        // SAFETY: a `Simd` is only built from kernels that the CPU supports.
        unsafe { (self.0.take_marks)(marks.as_chunks_mut().0, blocks, places) }
    }
}

static PORTABLE: Kernels = Kernels {
    has_avx2: false,
    max_short_sort: 16,
    sort_short: sort_by_ranks,
    take_marks: |marks, blocks, places| {
        scan(marks, blocks, places, |block, first, places| {
            let gather = |word| {
                (u64::from_le_bytes(word) & 0x8040_2010_0804_0201).wrapping_mul(!0 / 255) >> 56
            };
            let words = block.as_chunks().0.iter().rev();
            list_bits(words.fold(0, |bits, &word| bits << 8 | gather(word)), first, places)
        })
    },
};

/// A product's rank is a count of smaller keys, which needs no branch and vectorises anywhere.
fn sort_by_ranks(rows: ShortRows, sorted: Sorted) -> usize {
    let (mut listed, mut entries) = (0, 0);
    for length in rows.lengths {
        let (columns, len) = (&rows.columns[listed..listed + 16], *length as usize);
        let keys: [u32; 16] = std::array::from_fn(|place| {
            let padding = if place < len { 0 } else { u32::MAX };
            columns[place].wrapping_sub(rows.first_column) << 4 | place as u32 | padding
        });
        let mut by_rank = [0; 16];
        for (place, &key) in keys[..len].iter().enumerate() {
            by_rank[keys.iter().map(|&other| u32::from(other < key)).sum::<u32>() as usize] = place;
        }
        let mut previous = u32::MAX;
        for (rank, &place) in (listed..).zip(&by_rank[..len]) {
            let (column, place) = (columns[place], (listed + place) as u32);
            (sorted.columns[entries], sorted.firsts[entries]) = (column, place);
            sorted.repeats[rank - entries] = (rank as u32) << 16 | place;
            entries += usize::from(std::mem::replace(&mut previous, column) != column);
        }
        (listed, *length) = (listed + len, entries as u32);
    }
    entries
}

/// The loop of `take_marks`, around `list`, which writes one block's places and counts them.
#[inline(always)]
fn scan(
    marks: &mut [[u8; BLOCK]],
    blocks: Blocks,
    places: &mut [u32],
    list: impl Fn(&[u8; BLOCK], u32, &mut [u32; SLACK]) -> usize,
) -> usize {
    let mut len = 0;
    let mut visit = |block: &mut [u8; BLOCK], index: usize| {
        let room = places[len..].first_chunk_mut().expect("places has slack");
        len += list(block, (index * BLOCK) as u32, room);
        *block = [0; BLOCK];
    };
    match blocks {
        Blocks::First(count) => {
            for (index, block) in marks[..count].iter_mut().enumerate() {
                visit(block, index);
            }
        }
        Blocks::Listed(indices) => {
            for &index in indices {
                visit(&mut marks[index as usize], index as usize);
            }
        }
    }
    len
}

/// The places of the set bits of each byte.
static BIT_PLACES: [[u32; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        let (byte, bit) = (index / 8, index % 8);
        if byte >> bit & 1 == 1 {
            table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u32;
        }
        index += 1;
    }
    table
};

/// Writes `first` plus the place of each set bit, with one branch for few bits or many.
#[inline(always)]
fn list_bits(mut bits: u64, first: u32, places: &mut [u32; SLACK]) -> usize {
    const FEW: usize = 5;
    let count = bits.count_ones() as usize;
    if count <= FEW {
        for place in &mut places[..FEW] {
            *place = first + bits.trailing_zeros();
            bits &= bits.wrapping_sub(1);
        }
    } else {
        let mut len = 0;
        for (index, byte) in (0..).zip(bits.to_le_bytes()) {
            let listed = BIT_PLACES[usize::from(byte)].map(|bit| first + 8 * index + bit);
            places[len..len + 8].copy_from_slice(&listed);
            len += byte.count_ones() as usize;
        }
    }
    count
}

/// The columns in one compare.
pub(super) const COMPARED: usize = 16;

/// A bit for each of `columns` that equals `column`.
#[inline(always)]
pub(super) fn equal_bits(columns: &[u32; COMPARED], column: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE2.
    return unsafe { x86::equal_bits(columns, column) };
    #[cfg(not(target_arch = "x86_64"))]
    columns.iter().enumerate().map(|(lane, &other)| u32::from(other == column) << lane).sum()
}

/// Asks for the cache line of `values[index]`, which may lie out of bounds.
#[inline(always)]
pub(super) fn prefetch<T>(values: &[T], index: usize) {
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() > 0 {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_add(index).cast()) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (values, index);
}
