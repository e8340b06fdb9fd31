//! The vector operations that every kernel is written in, and their form on each instruction set.
//!
//! Only `unsafe` functions make a [`Vector`], and they require a processor that supports it. A
//! vector in hand is therefore proof of support, and arithmetic on it is safe.

mod format;
mod grid;
mod lanes;
mod portable;

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;

pub use format::{Bf16, F16, Format, High16, Native, move_values};
pub use grid::{Grid, Lines};
pub use lanes::{Lanes, Scalar};
pub use portable::{Portable, enter as enter_portable};

const _: () = assert!(cfg!(target_endian = "little"), "packed weights are little-endian");

/// Bytes in a cache line, and in the widest vector.
pub const LINE: usize = 64;

/// The bytes in an odd number of lines that hold `bytes`. Runs that lie so far apart fall into
/// different sets of a cache.
#[inline]
pub fn odd_lines(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes.div_ceil(LINE) | 1).saturating_mul(LINE) }
}

/// The most lanes in any vector.
pub const MAX_LANES: usize = 16;

/// A function that is compiled once for each instruction set, by that set's `enter`.
pub trait Routine {
    type Args;

    /// # Safety
    ///
    /// The processor supports the routine's vectors, and `args` keeps the promises of its type.
    unsafe fn run(args: &Self::Args);
}

/// A register of `f32` or `f64`. Bitwise and `_bits` operations see lanes as unsigned integers.
///
/// The `unsafe` functions need a processor that supports the vector, and memory that holds the
/// values they touch, at any alignment. A `count` is at most [`LANES`](Self::LANES).
pub trait Vector: Copy {
    type Scalar: Scalar;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Scalar>();
    /// Whether [`mul_add`](Self::mul_add) rounds once.
    const FUSES: bool = true;

    unsafe fn splat(value: Self::Scalar) -> Self;
    /// Loads `count` values, and zeros the other lanes.
    unsafe fn load(from: *const u8, count: usize) -> Self;
    unsafe fn store(self, to: *mut u8, count: usize);
    /// In each lane, the one of the four values at `group` that the lane's two lowest bits name.
    unsafe fn pick(self, group: *const u8) -> Self;

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self·factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// Keeps a NaN in `self`.
    fn at_least(self, floor: Self) -> Self;
    /// Keeps a NaN in `self`.
    fn at_most(self, ceiling: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn sub_bits(self, other: Self) -> Self;
    fn shift_left(self, count: u32) -> Self;
    fn shift_right(self, count: u32) -> Self;
    /// `set` in the lanes where `self` has its sign bit set, and `clear` in the others.
    fn by_sign(self, set: Self, clear: Self) -> Self;

    /// Swaps the odd runs of `WIDTH` lanes in `self` with the even runs in `other`.
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2];

    /// `self`, computed before any later `in_order`. The compiler's scheduler would otherwise finish
    /// one chain of arithmetic before it starts the next, and leave the pipelines waiting.
    #[inline(always)]
    fn in_order(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller vouches for the processor.
        unsafe { Self::splat(Self::Scalar::with_bits(0)) }
    }

    #[inline(always)]
    fn splat_bits(self, bits: u64) -> Self {
        // SAFETY: `self` proves that the processor supports this vector.
        unsafe { Self::splat(Self::Scalar::with_bits(bits)) }
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(self.splat_bits(Self::Scalar::SIGN - 1))
    }
}

/// A register of `f32` that also moves 16-bit values, under the rules of [`Vector`].
pub trait Vector16: Vector<Scalar = f32> {
    unsafe fn load_f16(from: *const u8, count: usize) -> Self;
    /// Rounds to nearest, ties to even.
    unsafe fn store_f16(self, to: *mut u8, count: usize);
    /// Loads integers into the low half of each lane.
    unsafe fn load_u16(from: *const u8, count: usize) -> Self;
    /// Stores lanes that hold integers below 2¹⁶.
    unsafe fn store_u16(self, to: *mut u8, count: usize);
}

/// Transposes the square matrix whose rows are the first `LANES` vectors.
#[inline(always)]
pub fn transpose<V: Vector>(rows: &mut [V; MAX_LANES]) {
    #[inline(always)]
    fn round<V: Vector, const WIDTH: usize>(rows: &mut [V; MAX_LANES]) {
        if WIDTH < V::LANES {
            for pair in 0..V::LANES / 2 {
                let row = pair / WIDTH * 2 * WIDTH + pair % WIDTH;
                [rows[row], rows[row + WIDTH]] = rows[row].trade::<WIDTH>(rows[row + WIDTH]);
            }
        }
    }
    // Widest first, so that half of the work goes if only the first half of the result is used.
    round::<V, 8>(rows);
    round::<V, 4>(rows);
    round::<V, 2>(rows);
    round::<V, 1>(rows);
}

/// The size of a core's second-level cache, or 0 where the processor does not say.
pub fn second_level_bytes() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        static KIB: std::sync::LazyLock<u32> =
            std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid(0x8000_0006).ecx >> 16);
        (*KIB as usize) << 10
    }
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// Whether this is one of AMD's processors. They widen 16-bit values on ports that do not multiply,
/// load more for each multiply, and their bf16 dot product does the work of two FMAs in the time of
/// one, where Intel's is slower.
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static AMD: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth"
        });
        *AMD
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    // SAFETY: a prefetch never faults, and changes no register or memory.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// `address`, with its origin hidden. The compiler then keeps it in one register, where it would
/// otherwise spill a pointer for each address derived from it, or index every access.
#[inline(always)]
pub fn opaque(mut address: *mut u8) -> *mut u8 {
    // SAFETY: the assembly is empty.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) address, options(pure, nostack, readonly, preserves_flags));
    }
    address
}

/// The first `bytes` at `from` as a `T` whose other bytes are zero, which must be a valid `T`.
#[inline(always)]
unsafe fn read_first<T: Copy>(from: *const u8, bytes: usize) -> T {
    // SAFETY: the caller vouches for the memory and the type.
    unsafe {
        if bytes == size_of::<T>() {
            return from.cast::<T>().read_unaligned();
        }
        let mut value: T = std::mem::zeroed();
        from.copy_to_nonoverlapping((&raw mut value).cast(), bytes);
        value
    }
}

/// Writes the first `bytes` of `value` to `to`.
#[inline(always)]
unsafe fn write_first<T: Copy>(value: T, to: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if bytes == size_of::<T>() {
            to.cast::<T>().write_unaligned(value);
        } else {
            to.copy_from_nonoverlapping((&raw const value).cast(), bytes);
        }
    }
}

/// Defines methods of [`Vector`] and [`Vector16`] whose bodies call intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ ($($arguments)*) $(-> $result)? {
            // SAFETY: a vector in hand proves that the processor has these instructions. For the
            // functions that make one or touch memory, the caller vouches.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Defines [`Vector::in_order`] for a vector in a `$register`, which needs `$feature`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! in_order {
    ($vector:ty, $register:ident, $feature:literal) => {
        #[inline(always)]
        fn in_order(self) -> Self {
            #[inline]
            #[target_feature(enable = $feature)]
            #[allow(asm_sub_register)]
            fn barrier(mut vector: $vector) -> $vector {
                // SAFETY: the assembly is empty.
                unsafe { std::arch::asm!("/* {} */", inout($register) vector, options(nomem, nostack, preserves_flags)) };
                vector
            }
            // SAFETY: `self` proves that the processor has the feature.
            unsafe { barrier(self) }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use in_order;
