//! AVX-512 and AVX2 kernels. The sort is a bitonic network over up to 16 vectors.

use std::arch::x86_64::*;

use super::{BLOCK, Blocks, Kernels, ShortColumns, list_bits, scan};

pub(super) fn supported() -> impl Iterator<Item = &'static Kernels> {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt");
    let avx512 = avx2 && is_x86_feature_detected!("avx512vbmi2");
    avx512.then_some(&AVX512).into_iter().chain(avx2.then_some(&AVX2))
}

static AVX512: Kernels =
    Kernels { max_short_sort: 256, sort_short: sort_avx512, take_marks: take_marks_avx512 };
static AVX2: Kernels =
    Kernels { max_short_sort: 128, sort_short: sort_avx2, take_marks: take_marks_avx2 };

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

/// Defines a short sort from the operations on one vector of `$lanes` keys.
macro_rules! short_sort {
    ($name:ident, $feature:literal, $lanes:literal, $vector:ty, $min:ident, $max:ident, $permute:expr, $select:expr) => {
        #[target_feature(enable = $feature)]
        fn $name(
            columns: &ShortColumns,
            len: usize,
            first: u32,
            bits: u32,
            keys: &mut ShortColumns,
        ) {
            /// Lane `i` takes lane `i ^ DISTANCE`.
            #[target_feature(enable = $feature)]
            #[inline]
            fn swap<const DISTANCE: u32>(keys: $vector) -> $vector {
                let from: [u32; $lanes] = std::array::from_fn(|lane| lane as u32 ^ DISTANCE);
                $permute(keys, bytemuck::cast(from))
            }

            /// Orders each pair of lanes `i` and `i ^ DISTANCE`.
            #[target_feature(enable = $feature)]
            #[inline]
            fn order<const DISTANCE: u32>(keys: $vector) -> $vector {
                if DISTANCE >= $lanes {
                    return keys;
                }
                let upper: [i32; $lanes] =
                    std::array::from_fn(|lane| -i32::from(lane as u32 ^ DISTANCE < lane as u32));
                let other = swap::<DISTANCE>(keys);
                $select($min(keys, other), $max(keys, other), bytemuck::cast(upper))
            }

            /// Sorts one vector that is bitonic.
            #[target_feature(enable = $feature)]
            #[inline]
            fn finish(keys: $vector) -> $vector {
                order::<1>(order::<2>(order::<4>(order::<8>(keys))))
            }

            /// Merges sorted runs of `RUN` vectors in pairs. Vectors past `N` count as infinite.
            #[target_feature(enable = $feature)]
            #[inline]
            fn merge<const N: usize, const RUN: usize>(keys: &mut [$vector; N]) {
                if RUN >= N {
                    return;
                }
                for low in 0..N {
                    let high = low ^ (2 * RUN - 1);
                    if low < high && high < N {
                        let reversed = swap::<{ $lanes - 1 }>(keys[high]);
                        keys[high] = swap::<{ $lanes - 1 }>($max(keys[low], reversed));
                        keys[low] = $min(keys[low], reversed);
                    }
                }
                for distance in [RUN / 2, RUN / 4, RUN / 8] {
                    for low in 0..N {
                        let high = low ^ distance;
                        if low < high && high < N {
                            (keys[low], keys[high]) =
                                ($min(keys[low], keys[high]), $max(keys[low], keys[high]));
                        }
                    }
                }
                for vector in keys {
                    *vector = finish(*vector);
                }
            }

            #[target_feature(enable = $feature)]
            fn sort<const N: usize>(
                columns: &ShortColumns,
                len: u32,
                first: u32,
                bits: u32,
                out: &mut ShortColumns,
            ) {
                let mut keys = [bytemuck::Zeroable::zeroed(); N];
                for (index, vector) in keys.iter_mut().enumerate() {
                    let mut lanes = [0u32; $lanes];
                    for (place, key) in (index * $lanes..).zip(&mut lanes) {
                        let padding = if (place as u32) < len { 0 } else { u32::MAX };
                        *key = columns[place].wrapping_sub(first) << bits | place as u32 | padding;
                    }
                    let fours = order::<1>(order::<3>(order::<1>(bytemuck::cast(lanes))));
                    *vector = order::<1>(order::<2>(order::<7>(fours)));
                    if $lanes == 16 {
                        *vector = order::<1>(order::<2>(order::<4>(order::<15>(*vector))));
                    }
                }
                merge::<N, 1>(&mut keys);
                merge::<N, 2>(&mut keys);
                merge::<N, 4>(&mut keys);
                merge::<N, 8>(&mut keys);
                out[..N * $lanes].copy_from_slice(bytemuck::cast_slice(&keys));
            }

            let sort = match len.div_ceil($lanes) {
                0 | 1 => sort::<1>,
                2 => sort::<2>,
                3 | 4 => sort::<4>,
                5 | 6 => sort::<6>,
                7 | 8 => sort::<8>,
                9..=12 => sort::<12>,
                _ => sort::<16>,
            };
            sort(columns, len as u32, first, bits, keys)
        }
    };
}

short_sort!(
    sort_avx512,
    "avx512f",
    16,
    __m512i,
    _mm512_min_epu32,
    _mm512_max_epu32,
    |keys, from| _mm512_permutexvar_epi32(from, keys),
    |low, high, upper| _mm512_mask_blend_epi32(_mm512_test_epi32_mask(upper, upper), low, high)
);
short_sort!(
    sort_avx2,
    "avx2",
    8,
    __m256i,
    _mm256_min_epu32,
    _mm256_max_epu32,
    _mm256_permutevar8x32_epi32,
    _mm256_blendv_epi8
);
