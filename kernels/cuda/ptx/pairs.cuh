// Two 16-bit values in a register, and 8 x 8 blocks of them in shared memory.
#pragma once

#include "ptx/sync.cuh"

template <class T>
DEVICE f32 widen_half(uint32_t pair, int half) {
    if constexpr (std::is_same_v<T, bf16>)
        return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
    else
        return half ? __high2float(reinterpret_cast<__half2&>(pair))
                    : __low2float(reinterpret_cast<__half2&>(pair));
}

template <class T>
DEVICE uint32_t narrow_pair(f32 low, f32 high) {
    uint32_t pair;
    if constexpr (std::is_same_v<T, bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

DEVICE uint32_t load_shared(uint32_t address) {
    uint32_t word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
    return word;
}

// These move four blocks. Lane `8m + r` names row `r` of block `m` in memory.
#define LOAD_BLOCKS(name, FORM)                                                                 \
    DEVICE uint4 name(uint32_t row_address) {                                                   \
        uint4 blocks;                                                                           \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)           \
                     : "r"(row_address)                                                         \
                     : "memory");                                                               \
        return blocks;                                                                          \
    }
LOAD_BLOCKS(load_blocks, "")
LOAD_BLOCKS(load_blocks_transposed, ".trans")

DEVICE void store_blocks_transposed(uint32_t row_address, uint4 blocks) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(blocks.x), "r"(blocks.y), "r"(blocks.z), "r"(blocks.w)
        : "memory");
}
