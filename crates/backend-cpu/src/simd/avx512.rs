//! 512-bit vectors, and the bf16 dot product on them.

use std::arch::x86_64::{
    _mm512_castpd_si512 as bits64, _mm512_castps_si512 as bits32, _mm512_castsi512_pd as floats64,
    _mm512_castsi512_ps as floats32, *,
};
use std::mem::transmute;

use super::{Format, Routine, Vector, Vector16, in_order, intrinsics};

pub type F32 = __m512;
pub type F64 = __m512d;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("bmi2")
}

pub fn has_bf16() -> bool {
    is_supported() && is_x86_feature_detected!("avx512bf16")
}

/// Runs `R` on a processor that [`is_supported`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
pub unsafe fn enter<R: Routine>(args: &R::Args) {
    // SAFETY: the caller's promises carry over.
    unsafe { R::run(args) }
}

/// Runs `R` on a processor that [`has_bf16`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512bf16")]
pub unsafe fn enter_bf16<R: Routine>(args: &R::Args) {
    // SAFETY: the caller's promises carry over.
    unsafe { R::run(args) }
}

/// The mask of the first `count` lanes.
#[inline(always)]
fn first(count: usize) -> __mmask16 {
    1u32.wrapping_shl(count as u32).wrapping_sub(1) as __mmask16
}

/// Where each 32-bit lane of a trade's two results comes from.
const fn trades(width: usize) -> [[u32; 16]; 2] {
    let (mut sources, mut lane) = ([[0; 16]; 2], 0);
    while lane < 16 {
        let source = if lane & width == 0 { lane } else { 16 + lane - width };
        (sources[0][lane], sources[1][lane]) = (source as u32, (source + width) as u32);
        lane += 1;
    }
    sources
}

impl Vector for F32 {
    type Scalar = f32;

    in_order!(F32, zmm_reg, "avx512f");

    intrinsics! {
        unsafe fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        unsafe fn load(from: *const u8, count: usize) -> Self {
            _mm512_maskz_loadu_ps(first(count) as _, from.cast())
        }
        unsafe fn store(self, to: *mut u8, count: usize) {
            _mm512_mask_storeu_ps(to.cast(), first(count) as _, self)
        }
        unsafe fn pick(self, group: *const u8) -> Self {
            _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(group.cast())), bits32(self))
        }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn sub(self, other: Self) -> Self { _mm512_sub_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_ps(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_ps(self, factor, term) }
        fn at_least(self, floor: Self) -> Self { _mm512_max_ps(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm512_min_ps(ceiling, self) }
        fn and(self, other: Self) -> Self { _mm512_and_ps(self, other) }
        fn or(self, other: Self) -> Self { _mm512_or_ps(self, other) }
        fn xor(self, other: Self) -> Self { _mm512_xor_ps(self, other) }
        fn sub_bits(self, other: Self) -> Self {
            floats32(_mm512_sub_epi32(bits32(self), bits32(other)))
        }
        fn shift_left(self, count: u32) -> Self {
            floats32(_mm512_sllv_epi32(bits32(self), _mm512_set1_epi32(count as _)))
        }
        fn shift_right(self, count: u32) -> Self {
            floats32(_mm512_srlv_epi32(bits32(self), _mm512_set1_epi32(count as _)))
        }
        fn by_sign(self, set: Self, clear: Self) -> Self {
            _mm512_mask_blend_ps(_mm512_movepi32_mask(bits32(self)), clear, set)
        }
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves that the processor has AVX-512, and any bits are a valid vector.
        unsafe {
            let [low, high] = transmute::<[[u32; 16]; 2], [__m512i; 2]>(const { trades(WIDTH) });
            [_mm512_permutex2var_ps(self, low, other), _mm512_permutex2var_ps(self, high, other)]
        }
    }
}

impl Vector for F64 {
    type Scalar = f64;

    in_order!(F64, zmm_reg, "avx512f");

    intrinsics! {
        unsafe fn splat(value: f64) -> Self { _mm512_set1_pd(value) }
        unsafe fn load(from: *const u8, count: usize) -> Self {
            _mm512_maskz_loadu_pd(first(count) as _, from.cast())
        }
        unsafe fn store(self, to: *mut u8, count: usize) {
            _mm512_mask_storeu_pd(to.cast(), first(count) as _, self)
        }
        unsafe fn pick(self, group: *const u8) -> Self {
            _mm512_permutexvar_pd(bits64(self), _mm512_broadcast_f64x4(_mm256_loadu_pd(group.cast())))
        }
        fn add(self, other: Self) -> Self { _mm512_add_pd(self, other) }
        fn sub(self, other: Self) -> Self { _mm512_sub_pd(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_pd(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_pd(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_pd(self, factor, term) }
        fn at_least(self, floor: Self) -> Self { _mm512_max_pd(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm512_min_pd(ceiling, self) }
        fn and(self, other: Self) -> Self { _mm512_and_pd(self, other) }
        fn or(self, other: Self) -> Self { _mm512_or_pd(self, other) }
        fn xor(self, other: Self) -> Self { _mm512_xor_pd(self, other) }
        fn sub_bits(self, other: Self) -> Self {
            floats64(_mm512_sub_epi64(bits64(self), bits64(other)))
        }
        fn shift_left(self, count: u32) -> Self {
            floats64(_mm512_sllv_epi64(bits64(self), _mm512_set1_epi64(count as _)))
        }
        fn shift_right(self, count: u32) -> Self {
            floats64(_mm512_srlv_epi64(bits64(self), _mm512_set1_epi64(count as _)))
        }
        fn by_sign(self, set: Self, clear: Self) -> Self {
            _mm512_mask_blend_pd(_mm512_movepi64_mask(bits64(self)), clear, set)
        }
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves that the processor has AVX-512, and any bits are a valid vector.
        unsafe {
            let [low, high] =
                transmute::<[[u32; 16]; 2], [__m512i; 2]>(const { trades(2 * WIDTH) });
            let (a, b) = (_mm512_castpd_ps(self), _mm512_castpd_ps(other));
            let (low, high) =
                (_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b));
            [_mm512_castps_pd(low), _mm512_castps_pd(high)]
        }
    }
}

impl Vector16 for F32 {
    intrinsics! {
        unsafe fn load_f16(from: *const u8, count: usize) -> Self {
            _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first(count), from.cast()))
        }
        unsafe fn store_f16(self, to: *mut u8, count: usize) {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self);
            _mm256_mask_storeu_epi16(to.cast(), first(count), halves)
        }
        unsafe fn load_u16(from: *const u8, count: usize) -> Self {
            floats32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from.cast())))
        }
        unsafe fn store_u16(self, to: *mut u8, count: usize) {
            _mm256_mask_storeu_epi16(to.cast(), first(count), _mm512_cvtepi32_epi16(bits32(self)))
        }
    }
}

/// Two `bf16` that neighbour along K in each lane. Needs a processor that [`has_bf16`].
pub struct Bf16Pairs;

/// For each nibble of two positions, the bytes of those two values within their group.
const PAIR_BYTES: [u32; 16] = {
    let (mut bytes, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        bytes[nibble as usize] = 0x0100_0100 + nibble % 4 * 0x0202 + nibble / 4 * 0x0202_0000;
        nibble += 1;
    }
    bytes
};

impl Format<F32> for Bf16Pairs {
    const SIZE: usize = 4;
    const DEPTH: usize = 2;

    intrinsics! {
        unsafe fn load(from: *const u8, count: usize) -> F32 { F32::load(from, count) }
        unsafe fn store(values: F32, to: *mut u8, count: usize) { values.store(to, count) }
        unsafe fn pick(positions: F32, group: *const u8) -> F32 {
            let table = transmute::<[u32; 16], __m512i>(PAIR_BYTES);
            let group = _mm512_set1_epi64(group.cast::<i64>().read_unaligned());
            floats32(_mm512_shuffle_epi8(group, _mm512_permutexvar_epi32(bits32(positions), table)))
        }
        unsafe fn accumulate(sum: F32, left: F32, right: F32) -> F32 {
            let [left, right] = transmute::<[F32; 2], [__m512bh; 2]>([left, right]);
            _mm512_dpbf16_ps(sum, left, right)
        }
    }
}
