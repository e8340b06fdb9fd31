// Warp-wide products of Ampere and later: 16 rows by 8 columns.
//
// Lane `l` holds sum `i` at row `l/4 + 8(i/2)`, column `2(l%4) + i%2`.
#pragma once

#include "ptx/sync.cuh"

namespace mma {

// Four 8 x 8 blocks of 16-bit values. Each lane names one row of one block.
DEVICE uint4 load_blocks(uint32_t row_address) {
    uint4 blocks;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)
                 : "r"(row_address)
                 : "memory");
    return blocks;
}

#define MMA_16_BIT(SHAPE, OPERANDS, ...)                                                         \
    if constexpr (std::is_same_v<T, f16>) MMA_TYPED(SHAPE, "f16", OPERANDS, __VA_ARGS__);        \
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

// Over 4 columns of K, of which lane `l` holds column `l%4`: of rows `l/4` and `l/4 + 8` of `a`.
DEVICE void dense(f64* sums, f64 upper, f64 lower, f64 b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6},"
        " {%0, %1, %2, %3};"
        : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
        : "d"(upper), "d"(lower), "d"(b));
#else
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[i]), "+d"(sums[i + 1])
            : "d"(i == 0 ? upper : lower), "d"(b));
    }
#endif
}

}  // namespace mma
