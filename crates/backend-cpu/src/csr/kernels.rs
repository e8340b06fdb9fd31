//! Sums the rows of a block, for one column of x or for a strip of columns held in registers.
//!
//! A short row is one chain of additions, since the processor overlaps it with its neighbours. A
//! long one is several. The order of summation depends on nothing but a row's length.

use std::marker::PhantomData;
use std::sync::LazyLock;

use sparsefuse_core::DType;

use crate::simd::{
    self, Bf16, F16, Format, Grid, Lanes, MAX_LANES, Native, Portable, Routine, Scalar, Vector,
};

/// From this length on, a row is summed in several chains.
const LONG_ROW: usize = 24;
/// How many entries ahead of the kernel the matrix is prefetched.
const AHEAD: usize = 512;

/// Rows to sum. The pointers are those of a valid matrix, and the grids hold what it names.
#[derive(Clone, Copy)]
pub struct Rows {
    /// From the block's first row on.
    pub offsets: *const u64,
    pub count: usize,
    /// Each of the rows once, if they are not to be taken as stored.
    pub order: Option<*const [u8]>,
    /// Whether the matrix is too large for the cache, and worth prefetching.
    pub streams: bool,
    pub columns: *const u32,
    pub values: *const u8,
    /// For several columns, its rows are contiguous.
    pub x: Grid,
    /// The columns of the strip. They reach into the kernel's last vector.
    pub width: usize,
    /// Where each row's sums go, contiguous and in the type of sums.
    pub sums: Grid,
}

/// What a kernel keeps for one row. The safety rules are those of [`Vector`] and [`Rows`].
trait Sums: Copy {
    /// The bytes of an element.
    const SIZE: usize;
    /// How many chains fill the pipelines.
    const CHAINS: usize;

    unsafe fn zero() -> Self;
    /// Adds the element at `value` times the `width` elements at `x`.
    unsafe fn add_product(self, value: *const u8, x: *const u8, width: usize) -> Self;
    fn add(self, other: Self) -> Self;
    unsafe fn store(self, to: *mut u8, width: usize);
}

/// The element at `from` in every lane.
#[inline(always)]
unsafe fn broadcast<V: Vector, F: Format<V>>(from: *const u8) -> V {
    // SAFETY: the caller vouches for the processor and the element.
    unsafe {
        if F::SIZE > 2 {
            return V::splat(from.cast::<V::Scalar>().read());
        }
        F::load([from.cast::<u16>().read(); MAX_LANES].as_ptr().cast(), V::LANES)
    }
}

struct Single<V: Vector, F>(V::Scalar, PhantomData<F>);

impl<V: Vector, F: Format<V>> Single<V, F> {
    #[inline(always)]
    unsafe fn widen(from: *const u8) -> V::Scalar {
        // SAFETY: the caller's promises carry over, and a vector starts with its first lane.
        unsafe { std::mem::transmute_copy(&broadcast::<V, F>(from)) }
    }
}

impl<V: Vector, F> Clone for Single<V, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V: Vector, F> Copy for Single<V, F> {}

impl<V: Vector, F: Format<V>> Sums for Single<V, F> {
    const SIZE: usize = F::SIZE;
    const CHAINS: usize = 4;

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self(V::Scalar::with_bits(0), PhantomData)
    }

    #[inline(always)]
    unsafe fn add_product(self, value: *const u8, x: *const u8, _: usize) -> Self {
        // SAFETY: the caller's promises carry over.
        Self(self.0 + unsafe { Self::widen(value) * Self::widen(x) }, PhantomData)
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, PhantomData)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, _: usize) {
        // SAFETY: the caller's promises carry over.
        unsafe { to.cast::<V::Scalar>().write(self.0) }
    }
}

struct Strip<V, F, const N: usize>(Lanes<V, N>, PhantomData<F>);

impl<V: Vector, F, const N: usize> Strip<V, F, N> {
    #[inline(always)]
    fn count(vector: usize, width: usize) -> usize {
        if vector + 1 < N { V::LANES } else { width - vector * V::LANES }
    }
}

impl<V: Vector, F, const N: usize> Clone for Strip<V, F, N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V: Vector, F, const N: usize> Copy for Strip<V, F, N> {}

impl<V: Vector, F: Format<V>, const N: usize> Sums for Strip<V, F, N> {
    const SIZE: usize = F::SIZE;
    const CHAINS: usize = 4usize.div_ceil(N);

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller vouches for the processor.
        Self(Lanes([unsafe { V::zero() }; N]), PhantomData)
    }

    #[inline(always)]
    unsafe fn add_product(mut self, value: *const u8, x: *const u8, width: usize) -> Self {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let value = broadcast::<V, F>(value);
            for vector in 0..N {
                let x = F::load(x.add(vector * V::LANES * F::SIZE), Self::count(vector, width));
                self.0.0[vector] = x.mul_add(value, self.0.0[vector]);
            }
        }
        self
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, PhantomData)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, width: usize) {
        for vector in 0..N {
            // SAFETY: the caller's promises carry over.
            unsafe {
                self.0.0[vector].store(to.add(vector * size_of::<V>()), Self::count(vector, width))
            };
        }
    }
}

/// The kernel. With `PACKED`, x is one contiguous column.
struct Sum<S, const PACKED: bool>(PhantomData<S>);

impl<S: Sums, const PACKED: bool> Routine for Sum<S, PACKED> {
    type Args = Rows;

    #[inline(always)]
    unsafe fn run(&rows: &Rows) {
        // A copy, which the stores cannot alias.
        let rows @ &Rows { offsets, count, order, streams, columns, values, width, sums, .. } =
            &rows;
        // SAFETY: `Rows` promises these offsets, their entries and the sums.
        unsafe {
            let offset = |row: usize| offsets.add(row).read() as usize;
            let prefetch = |entry: usize| {
                simd::prefetch(values.wrapping_add(entry * S::SIZE));
                simd::prefetch(columns.wrapping_add(entry).cast());
            };
            let mut start = offset(0);
            if let Some(order) = order {
                // The processor's own prefetcher loses rows that are taken out of order.
                let mut ahead = offset(count);
                for &row in &*order {
                    let (start, end) = (offset(row.into()), offset(usize::from(row) + 1));
                    if streams {
                        prefetch(ahead);
                        simd::prefetch(values.wrapping_add(ahead * S::SIZE + simd::LINE));
                    }
                    ahead += end - start;
                    Self::row(rows, start, end).store(sums.at(row.into(), 0), width);
                }
                return;
            }
            for row in 0..count {
                let end = offset(row + 1);
                if streams {
                    prefetch(start + AHEAD);
                }
                Self::row(rows, start, end).store(sums.at(row, 0), width);
                start = end;
            }
        }
    }
}

impl<S: Sums, const PACKED: bool> Sum<S, PACKED> {
    #[inline(always)]
    unsafe fn add_entry(sum: S, rows: &Rows, entry: usize) -> S {
        let pitch = if PACKED { S::SIZE } else { rows.x.row };
        // SAFETY: `Rows` promises every entry, and the row of x that it names.
        unsafe {
            let x = rows.x.start.add(rows.columns.add(entry).read() as usize * pitch);
            sum.add_product(rows.values.add(entry * S::SIZE), x, rows.width)
        }
    }

    #[inline(always)]
    unsafe fn row(rows: &Rows, mut entry: usize, end: usize) -> S {
        // SAFETY: the caller's promises carry over.
        unsafe {
            let mut sum = S::zero();
            if S::CHAINS > 1 && end - entry >= LONG_ROW {
                let mut chains = [sum; 4];
                while entry + S::CHAINS <= end {
                    for chain in 0..S::CHAINS {
                        chains[chain] = Self::add_entry(chains[chain], rows, entry + chain);
                    }
                    entry += S::CHAINS;
                }
                sum = chains[0];
                for chain in 1..S::CHAINS {
                    sum = sum.add(chains[chain]);
                }
            }
            while entry < end {
                sum = Self::add_entry(sum, rows, entry);
                // Hidden, or the compiler would unroll the loop into three that each mispredict.
                entry = simd::opaque(std::ptr::without_provenance_mut(entry + 1)).addr();
            }
            sum
        }
    }
}

pub type Kernel = unsafe fn(&Rows);

/// The kernels of one instruction set for one element type.
pub struct Kernels {
    pub lanes: usize,
    /// For one column, contiguous and not.
    pub packed_column: Kernel,
    pub strided_column: Kernel,
    /// For strips of a rising number of vectors.
    pub strips: [(usize, Kernel); 5],
}

/// The kernels of one instruction set, in the order of [`DType::ALL`].
macro_rules! kernels {
    ($enter:ident, $f32:ty, $f64:ty) => {
        &[
            kernels!(@one $enter, $f32, F16, [1, 2, 3, 4, 8]),
            kernels!(@one $enter, $f32, Bf16, [1, 2, 3, 4, 8]),
            kernels!(@one $enter, $f32, Native, [1, 2, 3, 4, 8]),
            kernels!(@one $enter, $f64, Native, [1, 2, 3, 4, 8]),
        ]
    };
    (@one $enter:ident, $vector:ty, $format:ty, [$($vectors:literal),*]) => {
        Kernels {
            lanes: <$vector as Vector>::LANES,
            packed_column: $enter::<Sum<Single<$vector, $format>, true>>,
            strided_column: $enter::<Sum<Single<$vector, $format>, false>>,
            strips: [$(($vectors, $enter::<Sum<Strip<$vector, $format, $vectors>, false>>)),*],
        }
    };
}

/// The sets that this processor runs, from the widest to the portable one.
pub static SUPPORTED: LazyLock<Vec<&[Kernels; 4]>> = LazyLock::new(|| {
    let mut sets: Vec<&[Kernels; 4]> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    if simd::avx512::is_supported() {
        use simd::avx512::{F32, F64, enter};
        sets.push(kernels!(enter, F32, F64));
    }
    #[cfg(target_arch = "x86_64")]
    if simd::avx2::is_supported() {
        use simd::avx2::{F32, F64, enter};
        sets.push(kernels!(enter, F32, F64));
    }
    #[cfg(target_arch = "aarch64")]
    if simd::neon::is_supported() {
        use simd::neon::{F32, F64, enter};
        sets.push(kernels!(enter, F32, F64));
    }
    use simd::enter_portable as enter;
    sets.push(kernels!(enter, Portable<f32, 4>, Portable<f64, 2>));
    sets
});

impl Kernels {
    /// The set for rows of `n` columns. A vector that is wider than a row would straddle cache lines
    /// for nothing.
    pub fn choose(dtype: DType, n: usize) -> &'static Self {
        let sets = &SUPPORTED[..(SUPPORTED.len() - 1).max(1)];
        let narrowest = sets.iter().map(|set| &set[dtype as usize]).rfind(|set| set.lanes >= n);
        narrowest.unwrap_or(&sets[0][dtype as usize])
    }

    /// The kernel for the next strip of `columns` that are left, and how many it takes.
    pub fn strip(&self, columns: usize) -> (Kernel, usize) {
        let fits = |(vectors, _): &&(usize, Kernel)| *vectors <= columns.div_ceil(self.lanes);
        let &(vectors, kernel) = self.strips.iter().rfind(fits).unwrap_or(&self.strips[0]);
        (kernel, columns.min(vectors * self.lanes))
    }
}
