//! AVX-512 and AVX2 kernels.

use std::arch::x86_64::*;

use super::bitonic::bitonic_sort;
use super::{BIT_PLACES, BLOCK, Blocks, COMPARED, Kernels, list_bits, scan};

pub(super) fn supported() -> impl Iterator<Item = &'static Kernels> {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt");
    let avx512 = avx2 && is_x86_feature_detected!("avx512vbmi2");
    avx512.then_some(&AVX512).into_iter().chain(avx2.then_some(&AVX2))
}

static AVX512: Kernels = Kernels {
    has_avx2: true,
    max_short_sort: 256,
    sort_short: avx512::sort_short,
    take_marks: take_marks_avx512,
};
static AVX2: Kernels = Kernels {
    has_avx2: true,
    max_short_sort: 128,
    sort_short: avx2::sort_short,
    take_marks: take_marks_avx2,
};

#[target_feature(enable = "avx2")]
pub(super) fn with_avx2(body: impl FnOnce()) {
    body();
}

#[target_feature(enable = "sse2")]
#[inline]
pub(super) fn equal_bits(columns: &[u32; COMPARED], column: u32) -> u32 {
    let (quarters, column) =
        (bytemuck::cast::<_, [__m128i; 4]>(*columns), _mm_set1_epi32(column as i32));
    let equal = |quarter: usize| _mm_cmpeq_epi32(quarters[quarter], column);
    let halves = (_mm_packs_epi32(equal(0), equal(1)), _mm_packs_epi32(equal(2), equal(3)));
    _mm_movemask_epi8(_mm_packs_epi16(halves.0, halves.1)) as u32
}

#[target_feature(enable = "avx512vbmi2,popcnt")]
fn take_marks_avx512(marks: &mut [[u8; BLOCK]], blocks: Blocks, places: &mut [u32]) -> usize {
    let rising: __m512i = bytemuck::cast::<[u8; BLOCK], _>(std::array::from_fn(|i| i as u8));
    scan(marks, blocks, places, |block, first, places| {
        let bits = _mm512_movepi8_mask(bytemuck::cast(*block));
        let count = bits.count_ones() as usize;
        let listed: [__m128i; 4] = bytemuck::cast(_mm512_maskz_compress_epi8(bits, rising));
        let (quarters, first) = (places.as_chunks_mut::<16>().0, _mm512_set1_epi32(first as i32));
        let widen = |bytes| bytemuck::cast(_mm512_add_epi32(_mm512_cvtepu8_epi32(bytes), first));
        quarters[0] = widen(listed[0]);
        if count > 16 {
            (1..4).for_each(|quarter| quarters[quarter] = widen(listed[quarter]));
        }
        count
    })
}

#[target_feature(enable = "avx2,bmi1,popcnt")]
fn take_marks_avx2(marks: &mut [[u8; BLOCK]], blocks: Blocks, places: &mut [u32]) -> usize {
    scan(marks, blocks, places, |block, first, places| {
        let [low, high]: [__m256i; 2] = bytemuck::cast(*block);
        let (low, high) = (_mm256_movemask_epi8(low) as u32, _mm256_movemask_epi8(high) as u32);
        list_bits(u64::from(high) << 32 | u64::from(low), first, places)
    })
}

mod avx512 {
    use super::*;

    bitonic_sort! {
        features: "avx512f,popcnt",
        vector: [__m512i; 16],
        splat: _mm512_set1_epi32,
        add: _mm512_add_epi32,
        sub: _mm512_sub_epi32,
        and: _mm512_and_si512,
        or: _mm512_or_si512,
        shift_left: _mm512_sllv_epi32,
        shift_right: _mm512_srlv_epi32,
        min: _mm512_min_epu32,
        max: _mm512_max_epu32,
        widen: |bytes: [u8; 16]| _mm512_cvtepu8_epi32(bytemuck::cast(bytes)),
        permute: |vector, from| _mm512_permutexvar_epi32(from, vector),
        greater: _mm512_cmpgt_epi32_mask,
        select: _mm512_mask_blend_epi32,
        equal_bits: |left, right| u32::from(_mm512_cmpeq_epi32_mask(left, right)),
        compress: |vector, bits| _mm512_maskz_compress_epi32(bits as u16, vector),
        shift_in: |vector, before| _mm512_alignr_epi32::<15>(vector, before),
    }
}

mod avx2 {
    use super::*;

    bitonic_sort! {
        features: "avx2,popcnt",
        vector: [__m256i; 8],
        splat: _mm256_set1_epi32,
        add: _mm256_add_epi32,
        sub: _mm256_sub_epi32,
        and: _mm256_and_si256,
        or: _mm256_or_si256,
        shift_left: _mm256_sllv_epi32,
        shift_right: _mm256_srlv_epi32,
        min: _mm256_min_epu32,
        max: _mm256_max_epu32,
        widen: |bytes| _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(bytes))),
        permute: _mm256_permutevar8x32_epi32,
        greater: _mm256_cmpgt_epi32,
        select: |mask, clear, set| _mm256_blendv_epi8(clear, set, mask),
        equal_bits: |left, right| {
            _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(left, right))) as u32
        },
        compress: |vector, bits| {
            _mm256_permutevar8x32_epi32(vector, bytemuck::cast(BIT_PLACES[bits as u8 as usize]))
        },
        shift_in: |vector, before| {
            _mm256_alignr_epi8::<12>(vector, _mm256_permute2x128_si256::<0x21>(before, vector))
        },
    }
}
