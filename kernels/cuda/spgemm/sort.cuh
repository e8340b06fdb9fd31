// A bitonic sort of keys held in registers. Rank r ends with keys r * ITEMS and up.
//
// Each merge begins by comparing mirrored places, so every comparison sorts upwards. Partners are
// met in the thread, by shuffle in the warp, or through shared memory in the block.
#pragma once

#include "spgemm/team.cuh"

namespace spgemm {

// A column, counted from the window's first, above an index below SLOTS. All ones is padding.
template <class Key, u32 SLOTS>
struct SortKey {
    static constexpr Key PADDING = ~Key(0);
    static DEVICE Key pack(u32 column, u32 index) { return Key(column) * SLOTS + index; }
    static DEVICE u32 column(Key key) { return u32(key / SLOTS); }
    static DEVICE u32 index(Key key) { return u32(key % SLOTS); }
};

template <class Key, u32 ITEMS>
DEVICE void compare_in_thread(Key (&keys)[ITEMS], u32 flipped_bits) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        const u32 j = i ^ flipped_bits;
        if (j < i) continue;
        const Key low = min(keys[i], keys[j]), high = max(keys[i], keys[j]);
        keys[i] = low, keys[j] = high;
    }
}

template <u32 SIZE, bool MIRRORED, class Key, u32 ITEMS>
DEVICE void compare_across_threads(Key (&keys)[ITEMS], u32 distance, Key* exchange) {
    const u32 rank = Team<SIZE>::rank(), flipped_bits = MIRRORED ? 2 * distance - 1 : distance;
    Key others[ITEMS];
    if (Team<SIZE>::IS_BLOCK && distance >= 32) {
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) exchange[i * SIZE + rank] = keys[i];
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) others[i] = exchange[i * SIZE + (rank ^ flipped_bits)];
    } else {
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++)
            others[i] = __shfl_xor_sync(ALL_LANES, keys[i], flipped_bits);
    }
    const bool upper = rank & distance;
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        const Key other = others[MIRRORED ? ITEMS - 1 - i : i];
        keys[i] = upper ? max(keys[i], other) : min(keys[i], other);
    }
}

// Sorts the `count` keys in `memory`, which has room for SIZE * ITEMS and is free afterwards.
template <u32 SIZE, class Key, u32 ITEMS>
DEVICE void sort(Key* memory, u32 count, Key (&keys)[ITEMS]) {
    Team<SIZE>::sync();
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        const u32 place = i * SIZE + Team<SIZE>::rank();
        keys[i] = place < count ? memory[place] : ~Key(0);
    }
    constexpr u32 UNROLL = SIZE <= 32 && sizeof(Key) == 4 ? 5 : 1;
    const auto finish_merge = [&](u32 run) {
#pragma unroll
        for (u32 distance = ITEMS / 2; distance > 0; distance /= 2) {
            if (distance < run) compare_in_thread(keys, distance);
        }
    };
#pragma unroll
    for (u32 run = 1; run < ITEMS; run *= 2) {
        compare_in_thread(keys, 2 * run - 1);
        finish_merge(run);
    }
#pragma unroll UNROLL
    for (u32 threads = 1; threads < SIZE; threads *= 2) {
        compare_across_threads<SIZE, true>(keys, threads, memory);
#pragma unroll UNROLL
        for (u32 distance = threads / 2; distance > 0; distance /= 2) {
            compare_across_threads<SIZE, false>(keys, distance, memory);
        }
        finish_merge(ITEMS);
    }
    Team<SIZE>::sync();
}

}  // namespace spgemm
