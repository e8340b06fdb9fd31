// How the device stores 2:4 weights: blocks of 64 rows by 64 columns, in row-major order.
//
// A block is the image that the tensor cores read from shared memory, so one plain copy loads it:
// 64 x 32 kept values in the 64-byte swizzle, then one metadata word for each thread of a
// warpgroup. A group's nibble is `first | second << 2`, its kept positions. Padding keeps positions
// 0 and 1 with zero values, as the hardware forbids a nibble of 0.
#pragma once

#include "ptx/sync.cuh"

template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
    T at[COUNT];
};

template <class T>
struct Packed24 {
    static constexpr int VALUE_BYTES = 64 * 32 * sizeof(T);
    static constexpr int BLOCK_BYTES = VALUE_BYTES + 512;

    // Where a block keeps the eight values of a row's span. A span is 16 columns: four groups.
    static DEVICE int span_offset(int row, int span) {
        return (row * 4 + (span ^ (row >> 1 & 3))) * 8 * sizeof(T);
    }

    // Where it keeps the span's four nibbles, first group lowest.
    static DEVICE int nibbles_offset(int row, int span) {
        const int thread = (row >> 4) * 32 + (row & 7) * 4 + span;
        return VALUE_BYTES + 4 * thread + 2 * (row >> 3 & 1);
    }
};

// A group's four values, with +0 where it is pruned.
template <class T>
DEVICE Vector<T, 4> expand_group(T first, T second, uint32_t nibble) {
    const uint32_t low = nibble & 3, high = nibble >> 2 & 3;
    const T zero = narrow<T>(0);
    return {low == 0 ? first : zero,
            low == 1    ? first
            : high == 1 ? second
                        : zero,
            low == 2    ? first
            : high == 2 ? second
                        : zero,
            high == 3 ? second : zero};
}
