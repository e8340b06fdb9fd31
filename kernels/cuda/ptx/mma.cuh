// Warp-wide products of Ampere and later: 16 rows by 8 columns.
//
// Lane `l` holds sum `i` at row `l/4 + 8(i/2)`, column `2(l%4) + i%2`.
#pragma once

#include "ptx/pairs.cuh"

namespace mma {

#define MMA_16_BIT(SHAPE, OPERANDS, ...)                                                  \
    if constexpr (std::is_same_v<T, f16>) MMA_TYPED(SHAPE, "f16", OPERANDS, __VA_ARGS__); \
    else MMA_TYPED(SHAPE, "bf16", OPERANDS, __VA_ARGS__)

#define MMA_TYPED(SHAPE, TYPE, OPERANDS, ...)                                                    \
    asm(SHAPE ".row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " OPERANDS \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), __VA_ARGS__)

// Over 16 columns of K.
template <class T>
DEVICE void dense(f32* sums, uint4 a, uint2 b) {
    MMA_16_BIT("mma.sync.aligned.m16n8k16", "{%8, %9}, {%0, %1, %2, %3};", "r"(b.x), "r"(b.y));
}

// Over 32 columns of K, described by `HALF` of the metadata.
template <class T, int HALF>
DEVICE void sparse(f32* sums, uint4 a, uint4 b, uint32_t metadata) {
    MMA_16_BIT("mma.sp::ordered_metadata.sync.aligned.m16n8k32",
               "{%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;", "r"(b.x), "r"(b.y), "r"(b.z),
               "r"(b.w), "r"(metadata), "n"(HALF));
}

// Over 8 columns of K, of which each lane holds two: of rows `l/4` and `l/4 + 8` of `a`.
DEVICE void dense(f64* sums, double2 upper, double2 lower, double2 b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
        : "d"(upper.x), "d"(lower.x), "d"(upper.y), "d"(lower.y), "d"(b.x), "d"(b.y));
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const double2 a = i % 2 ? lower : upper;
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
            : "d"(i < 2 ? a.x : a.y), "d"(i < 2 ? b.x : b.y));
    }
#endif
}

}  // namespace mma
