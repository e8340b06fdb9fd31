//! Sums the rows of a block, in the order of its plan where that is faster than as they are stored.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::LazyLock;

use sparsefuse_core::DType;

use super::order::{BLOCK_ENTRIES, Block, SHORT_ROW};
use super::sums::{Single, Strip, Sums};
use crate::simd::{self, Bf16, F16, Grid, LINE, Native, Portable, Routine, Vector};

/// How many entries ahead of the kernel the matrix is prefetched, where rows are taken as stored.
const AHEAD: usize = 512;

/// Rows to sum. The pointers are those of a valid matrix, and the grids hold what it names.
#[derive(Clone, Copy)]
pub struct Rows {
    /// From the block's first row on.
    pub offsets: *const u64,
    pub count: usize,
    /// The plan for just these rows, if there is one.
    pub block: Option<*const Block>,
    /// Whether the matrix is too large for the cache, and worth prefetching.
    pub streams: bool,
    pub columns: *const u32,
    /// Where the matrix's columns end.
    pub end: *const u32,
    pub values: *const u8,
    /// For several columns, its rows are contiguous.
    pub x: Grid,
    /// The columns of the strip. They reach into the kernel's last vector.
    pub width: usize,
    /// Where each row's sums go, contiguous and in the type of sums. Those of a column adjoin.
    pub sums: Grid,
}

/// `number`, of which the compiler then knows nothing.
#[inline(always)]
pub fn hidden(number: usize) -> usize {
    simd::opaque(std::ptr::without_provenance_mut(number)).addr()
}

impl Rows {
    /// # Safety
    /// `row` is one of the rows.
    #[inline(always)]
    pub unsafe fn entries(&self, row: usize) -> Range<usize> {
        // SAFETY: each of the rows has an offset, and so has the one after them.
        unsafe { self.offsets.add(row).read() as usize..self.offsets.add(row + 1).read() as usize }
    }

    /// The same with entries counted from `first`, for values of `size` bytes. The addresses are hidden,
    /// so that the compiler reaches later entries by constants from them.
    #[inline(always)]
    pub fn starting_at(&self, first: usize, size: usize) -> Self {
        let columns = simd::opaque(self.columns.wrapping_add(first).cast_mut().cast()).cast();
        Self {
            columns,
            values: simd::opaque(self.values.wrapping_add(first * size).cast_mut()),
            ..*self
        }
    }

    /// The column of one of `count` entries from `first` on. Loads bind, so two share one.
    ///
    /// # Safety
    /// The matrix has those entries.
    #[inline(always)]
    pub unsafe fn column(&self, first: usize, index: usize, count: usize) -> usize {
        // SAFETY: as the caller promises.
        unsafe {
            if index | 1 >= count || cfg!(not(target_pointer_width = "64")) {
                return self.columns.add(first + index).read() as usize;
            }
            let pair = self.columns.add(first + (index & !1)).cast::<u64>().read_unaligned();
            // Hidden, or the compiler would merge the shift with the scaling, at twice the cost.
            hidden((pair >> (32 * (index & 1))) as u32 as usize)
        }
    }

    /// Asks for `count` entries from `first` on, whose values have `size` bytes.
    #[inline(always)]
    fn prefetch(&self, first: usize, count: usize, size: usize) {
        if self.streams {
            for line in 0..(count * size).div_ceil(LINE) {
                simd::prefetch(self.values.wrapping_add(first * size + line * LINE));
            }
            for line in 0..(count * size_of::<u32>()).div_ceil(LINE) {
                simd::prefetch(
                    self.columns.wrapping_add(first).cast::<u8>().wrapping_add(line * LINE),
                );
            }
        }
    }
}

/// The kernel. The safety rules of its functions are those of [`Sums`].
struct Sum<S>(PhantomData<S>);

impl<S: Sums> Routine for Sum<S> {
    type Args = Rows;

    #[inline(always)]
    unsafe fn run(&rows: &Rows) {
        // A copy, which the stores cannot alias.
        let rows = &rows;
        // SAFETY: `Rows` promises the plan, its rows, their entries and the sums.
        unsafe {
            let plan = rows.block.map(|block| &*block);
            let Some(block) = plan.filter(|block| S::UNROLLS || block.is_erratic) else {
                return Self::as_stored(rows, 0..rows.count);
            };
            let mut place = 0;
            if S::UNROLLS {
                let own = &rows.starting_at(rows.entries(0).start, S::SIZE);
                // Only one row of columns is read in each run, which no prefetcher foresees.
                for run in block.runs() {
                    let columns = own.columns.add(run.entries.start);
                    simd::prefetch(columns.cast());
                    simd::prefetch(columns.add(run.entries.len() - 1).cast());
                }
                for run in block.runs() {
                    place += run.rows.len();
                    if !S::store_run(own, &run) {
                        Self::as_stored(rows, run.rows);
                    }
                }
                macro_rules! lengths {
                    ($($length:literal)*) => {
                        const { assert!([$($length),*].len() == SHORT_ROW + 1) };
                        $(place = Self::of_length::<$length>(own, block, place);)*
                    };
                }
                lengths!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
            }
            for &row in &block.order[place..rows.count] {
                let entries = rows.entries(row.into());
                rows.prefetch(entries.start + BLOCK_ENTRIES, 2 * SHORT_ROW, S::SIZE);
                S::of_row(rows, entries).store(S::place(rows, row.into()), rows.width);
            }
        }
    }
}

impl<S: Sums> Sum<S> {
    #[inline(always)]
    unsafe fn as_stored(rows: &Rows, some: Range<usize>) {
        for row in some {
            // SAFETY: the caller's promises carry over.
            unsafe {
                let entries = rows.entries(row);
                rows.prefetch(entries.start + AHEAD, 1, S::SIZE);
                S::of_row(rows, entries).store(S::place(rows, row), rows.width);
            }
        }
    }

    /// Sums the rows of `LENGTH` entries, which start at `first` in the order, and returns where they
    /// end. Entries count from the block's first.
    #[inline(always)]
    unsafe fn of_length<const LENGTH: usize>(rows: &Rows, block: &Block, first: usize) -> usize {
        let (mut place, end) = (first, first + usize::from(block.by_length[LENGTH]));
        // SAFETY: the plan lists so many rows of this length, and where their entries start.
        unsafe {
            while place < end {
                let own =
                    &rows.starting_at(usize::from(*block.starts.get_unchecked(place)), S::SIZE);
                // The processor's own prefetcher loses rows that are taken out of order. But for the
                // shortest, asking costs more than they do.
                if LENGTH > 2 {
                    own.prefetch(BLOCK_ENTRIES, LENGTH, S::SIZE);
                }
                let row = usize::from(*block.order.get_unchecked(place));
                S::of_short_row::<LENGTH>(own).store(S::place(rows, row), rows.width);
                place = hidden(place + 1);
            }
        }
        end
    }
}

pub type Kernel = unsafe fn(&Rows);

/// The kernels of one instruction set for one element type.
pub struct Kernels {
    pub lanes: usize,
    /// For one column, contiguous and not.
    pub packed_column: Kernel,
    pub strided_column: Kernel,
    /// For a strip of exactly one vector.
    pub full_vector: Kernel,
    /// For strips of a rising number of vectors.
    pub strips: [(usize, Kernel); 5],
}

/// The kernels of one instruction set, in the order of [`DType::ALL`]. Those for one column may come
/// from a narrower set.
macro_rules! kernels {
    ($set:tt) => { kernels!($set, $set) };
    (($enter:ident, $f32:ty, $f64:ty), ($narrow:ident, $narrow_f32:ty, $narrow_f64:ty)) => {
        &[
            kernels!(@one $enter, $f32, $narrow, $narrow_f32, F16),
            kernels!(@one $enter, $f32, $narrow, $narrow_f32, Bf16),
            kernels!(@one $enter, $f32, $narrow, $narrow_f32, Native),
            kernels!(@one $enter, $f64, $narrow, $narrow_f64, Native),
        ]
    };
    (@one $enter:ident, $vector:ty, $narrow:ident, $column:ty, $format:ty) => {
        Kernels {
            lanes: <$vector as Vector>::LANES,
            packed_column: $narrow::<Sum<Single<$column, $format, true>>>,
            strided_column: $narrow::<Sum<Single<$column, $format, false>>>,
            full_vector: $enter::<Sum<Strip<$vector, $format, 1, true>>>,
            strips: kernels!(@strips $enter, $vector, $format, 1 2 3 4 8),
        }
    };
    (@strips $enter:ident, $vector:ty, $format:ty, $($vectors:literal)*) => {
        [$(($vectors, $enter::<Sum<Strip<$vector, $format, $vectors, false>>>)),*]
    };
}

/// The sets that this processor runs, from the widest to the portable one.
pub static SUPPORTED: LazyLock<Vec<&[Kernels; 4]>> = LazyLock::new(|| {
    let mut sets: Vec<&[Kernels; 4]> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    if simd::avx2::is_supported() {
        use simd::avx2::{F32, F64, enter};
        use simd::avx512::{self, enter as enter_avx512};
        if avx512::is_supported() {
            sets.push(kernels!((enter_avx512, avx512::F32, avx512::F64), (enter, F32, F64)));
        }
        sets.push(kernels!((enter, F32, F64)));
    }
    #[cfg(target_arch = "aarch64")]
    if simd::neon::is_supported() {
        use simd::neon::{F32, F64, enter};
        sets.push(kernels!((enter, F32, F64)));
    }
    use simd::enter_portable as enter;
    sets.push(kernels!((enter, Portable<f32, 4>, Portable<f64, 2>)));
    sets
});

impl Kernels {
    /// The set for rows of `n` columns. A vector that is wider than a row would straddle cache lines
    /// for nothing.
    pub fn choose(dtype: DType, n: usize) -> &'static Self {
        let portable = &SUPPORTED[SUPPORTED.len() - 1][dtype as usize];
        // It is slow only where it converts, or loads part of a vector.
        if n == portable.lanes && dtype.size() > 2 {
            return portable;
        }
        let sets = &SUPPORTED[..(SUPPORTED.len() - 1).max(1)];
        let narrowest = sets.iter().map(|set| &set[dtype as usize]).rfind(|set| set.lanes >= n);
        narrowest.unwrap_or(&sets[0][dtype as usize])
    }

    /// The kernel for the next strip of `columns` that are left, and how many it takes.
    pub fn strip(&self, columns: usize) -> (Kernel, usize) {
        if columns == self.lanes {
            return (self.full_vector, columns);
        }
        let fits = |(vectors, _): &&(usize, Kernel)| *vectors <= columns.div_ceil(self.lanes);
        let &(vectors, kernel) = self.strips.iter().rfind(fits).unwrap_or(&self.strips[0]);
        (kernel, columns.min(vectors * self.lanes))
    }
}
