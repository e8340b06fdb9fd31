//! 256-bit vectors.

use std::arch::x86_64::{
    _mm256_castpd_si256 as bits64, _mm256_castps_si256 as bits32, _mm256_castsi256_pd as floats64,
    _mm256_castsi256_ps as floats32, *,
};

use super::{Routine, Vector, Vector16, in_order, intrinsics, read_first, write_first};

pub type F32 = __m256;
pub type F64 = __m256d;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

/// Runs `R` on a processor that [`is_supported`].
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn enter<R: Routine>(args: &R::Args) {
    // SAFETY: the caller's promises carry over.
    unsafe { R::run(args) }
}

intrinsics! {
    unsafe fn first(words: usize) -> __m256i {
        _mm256_cmpgt_epi32(_mm256_set1_epi32(words as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }
}

impl Vector for F32 {
    type Scalar = f32;

    in_order!(F32, ymm_reg, "avx");

    intrinsics! {
        unsafe fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        unsafe fn load(from: *const u8, count: usize) -> Self {
            match count {
                8 => _mm256_loadu_ps(from.cast()),
                _ => _mm256_maskload_ps(from.cast(), first(count)),
            }
        }
        unsafe fn store(self, to: *mut u8, count: usize) {
            match count {
                8 => _mm256_storeu_ps(to.cast(), self),
                _ => _mm256_maskstore_ps(to.cast(), first(count), self),
            }
        }
        unsafe fn pick(self, group: *const u8) -> Self {
            let group = _mm_loadu_ps(group.cast());
            _mm256_permutevar_ps(_mm256_set_m128(group, group), bits32(self))
        }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn sub(self, other: Self) -> Self { _mm256_sub_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_ps(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm256_fmadd_ps(self, factor, term) }
        fn at_least(self, floor: Self) -> Self { _mm256_max_ps(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm256_min_ps(ceiling, self) }
        fn and(self, other: Self) -> Self { _mm256_and_ps(self, other) }
        fn or(self, other: Self) -> Self { _mm256_or_ps(self, other) }
        fn xor(self, other: Self) -> Self { _mm256_xor_ps(self, other) }
        fn sub_bits(self, other: Self) -> Self {
            floats32(_mm256_sub_epi32(bits32(self), bits32(other)))
        }
        fn shift_left(self, count: u32) -> Self {
            floats32(_mm256_sllv_epi32(bits32(self), _mm256_set1_epi32(count as _)))
        }
        fn shift_right(self, count: u32) -> Self {
            floats32(_mm256_srlv_epi32(bits32(self), _mm256_set1_epi32(count as _)))
        }
        fn by_sign(self, set: Self, clear: Self) -> Self {
            _mm256_blendv_ps(clear, set, self)
        }
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2] {
        let (a, b) = (self, other);
        // SAFETY: `self` proves that the processor has AVX2.
        unsafe {
            match WIDTH {
                1 => [
                    _mm256_blend_ps::<0xAA>(a, _mm256_moveldup_ps(b)),
                    _mm256_blend_ps::<0xAA>(_mm256_movehdup_ps(a), b),
                ],
                2 => [_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xEE>(a, b)],
                _ => [_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)],
            }
        }
    }
}

impl Vector for F64 {
    type Scalar = f64;

    in_order!(F64, ymm_reg, "avx");

    intrinsics! {
        unsafe fn splat(value: f64) -> Self { _mm256_set1_pd(value) }
        unsafe fn load(from: *const u8, count: usize) -> Self {
            match count {
                4 => _mm256_loadu_pd(from.cast()),
                _ => _mm256_maskload_pd(from.cast(), first(2 * count)),
            }
        }
        unsafe fn store(self, to: *mut u8, count: usize) {
            match count {
                4 => _mm256_storeu_pd(to.cast(), self),
                _ => _mm256_maskstore_pd(to.cast(), first(2 * count), self),
            }
        }
        unsafe fn pick(self, group: *const u8) -> Self {
            // AVX2 permutes only 32-bit words by a vector: position p names words 2p and 2p + 1.
            let doubled = _mm256_shuffle_epi32::<0xA0>(bits64(self.shift_left(1)));
            let words = _mm256_or_si256(doubled, _mm256_set1_epi64x(1 << 32));
            _mm256_castps_pd(_mm256_permutevar8x32_ps(_mm256_loadu_ps(group.cast()), words))
        }
        fn add(self, other: Self) -> Self { _mm256_add_pd(self, other) }
        fn sub(self, other: Self) -> Self { _mm256_sub_pd(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_pd(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_pd(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm256_fmadd_pd(self, factor, term) }
        fn at_least(self, floor: Self) -> Self { _mm256_max_pd(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm256_min_pd(ceiling, self) }
        fn and(self, other: Self) -> Self { _mm256_and_pd(self, other) }
        fn or(self, other: Self) -> Self { _mm256_or_pd(self, other) }
        fn xor(self, other: Self) -> Self { _mm256_xor_pd(self, other) }
        fn sub_bits(self, other: Self) -> Self {
            floats64(_mm256_sub_epi64(bits64(self), bits64(other)))
        }
        fn shift_left(self, count: u32) -> Self {
            floats64(_mm256_sllv_epi64(bits64(self), _mm256_set1_epi64x(count as _)))
        }
        fn shift_right(self, count: u32) -> Self {
            floats64(_mm256_srlv_epi64(bits64(self), _mm256_set1_epi64x(count as _)))
        }
        fn by_sign(self, set: Self, clear: Self) -> Self {
            _mm256_blendv_pd(clear, set, self)
        }
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2] {
        let (a, b) = (self, other);
        // SAFETY: `self` proves that the processor has AVX2.
        unsafe {
            match WIDTH {
                1 => [_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b)],
                _ => [_mm256_permute2f128_pd::<0x20>(a, b), _mm256_permute2f128_pd::<0x31>(a, b)],
            }
        }
    }
}

impl Vector16 for F32 {
    intrinsics! {
        unsafe fn load_f16(from: *const u8, count: usize) -> Self {
            _mm256_cvtph_ps(read_first(from, 2 * count))
        }
        unsafe fn store_f16(self, to: *mut u8, count: usize) {
            write_first(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self), to, 2 * count)
        }
        unsafe fn load_u16(from: *const u8, count: usize) -> Self {
            floats32(_mm256_cvtepu16_epi32(read_first(from, 2 * count)))
        }
        unsafe fn store_u16(self, to: *mut u8, count: usize) {
            let low = _mm256_castsi256_si128(bits32(self));
            let high = _mm256_extracti128_si256::<1>(bits32(self));
            write_first(_mm_packus_epi32(low, high), to, 2 * count)
        }
    }
}
