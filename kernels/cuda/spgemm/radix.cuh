// A stable radix sort on the whole device, a byte at a time, and a list of the runs of equal keys.
//
// Each block has one stretch of the items. A first kernel counts in it, and a second finds its
// block's places from the counts of all blocks, so no kernel is needed to scan them.
#pragma once

#include "spgemm/team.cuh"

namespace spgemm {

constexpr u32 SORT_THREADS = 1024, DIGITS = 256;
using Sorters = Team<SORT_THREADS>;

struct alignas(8) Item {
    u32 key, source;
};

// Mirrored in backend-cuda/src/spgemm/giants.rs.
struct Radix {
    Item* items;
    Item* spare;
    u32* counts;  // DIGITS for each block
    u32* runs;    // how many there are, then where each starts, then `length`
    u32 length, shift;

    DEVICE u32 digit(Item item) const { return item.key >> shift & (DIGITS - 1); }
    DEVICE bool starts_run(u32 i) const { return i == 0 || items[i].key != items[i - 1].key; }
    DEVICE const u32* run_starts() const { return runs + 1; }
};

// This block's part of `length` items.
struct Stretch {
    u32 from, to;

    DEVICE Stretch(u32 length) {
        const u32 share = (length + gridDim.x - 1) / gridDim.x;
        from = min(blockIdx.x * share, length), to = min(from + share, length);
    }
};

DEVICE void count_digits(const Radix& r) {
    __shared__ u32 counts[DIGITS];
    if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
    __syncthreads();
    const Stretch own(r.length);
#pragma unroll 4
    for (u32 i = own.from + threadIdx.x; i < own.to; i += SORT_THREADS)
        atomicAdd(counts + r.digit(r.items[i]), 1);
    __syncthreads();
    if (threadIdx.x < DIGITS) r.counts[blockIdx.x * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// From `items` to `spare`.
DEVICE void deal_by_digit(const Radix& r) {
    constexpr u32 ITEMS = 8, WARPS = SORT_THREADS / 32, PARTS = SORT_THREADS / DIGITS;
    // First each warp's count of a digit, then its first place for it.
    __shared__ u32 of_warp[WARPS][DIGITS + 1];
    // PARTS neighbouring threads look after one digit.
    const u32 digit = threadIdx.x / PARTS, part = threadIdx.x % PARTS;
    u32 in_all = 0, in_earlier = 0, total;
#pragma unroll 4
    for (u32 block = part; block < gridDim.x; block += PARTS) {
        const u32 count = r.counts[block * DIGITS + digit];
        in_all += count, in_earlier += block < blockIdx.x ? count : 0;
    }
    const u32 of_lower_digits = Sorters::scan(in_all, total);
    u32 next = Team<PARTS>::sum(in_earlier + (part == 0 ? of_lower_digits : 0));

    const Stretch own(r.length);
    u32* const counts = of_warp[warp()];
    for (u32 base = own.from; base < own.to; base += ITEMS * SORT_THREADS) {
        const u32 first = base + warp() * 32 * ITEMS + lane();
        Item items[ITEMS];
        u32 ranks[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++)
            items[i] = first + 32 * i < own.to ? r.items[first + 32 * i] : Item{};
        __syncwarp();
        for (u32 i = lane(); i <= DIGITS; i += 32) counts[i] = 0;
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) {
            const u32 slot = first + 32 * i < own.to ? r.digit(items[i]) : DIGITS;
            const u32 peers = __match_any_sync(ALL_LANES, slot);
            __syncwarp();
            ranks[i] = counts[slot] + __popc(peers & lanes_below());
            __syncwarp();
            if (peers >> lane() == 1) counts[slot] = ranks[i] + 1;
        }
        __syncthreads();
        u32(*const rows)[DIGITS + 1] = of_warp + part * (WARPS / PARTS);
        u32 in_part = 0;
#pragma unroll
        for (u32 i = 0; i < WARPS / PARTS; i++) in_part += rows[i][digit];
        u32 place = next + Team<PARTS>::scan(in_part, total);
        next += total;
#pragma unroll
        for (u32 i = 0; i < WARPS / PARTS; i++) {
            const u32 count = rows[i][digit];
            rows[i][digit] = place, place += count;
        }
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) {
            if (first + 32 * i < own.to) r.spare[counts[r.digit(items[i])] + ranks[i]] = items[i];
        }
    }
}

DEVICE void count_runs(const Radix& r) {
    const Stretch own(r.length);
    u32 count = 0;
#pragma unroll 4
    for (u32 i = own.from + threadIdx.x; i < own.to; i += SORT_THREADS) count += r.starts_run(i);
    count = Sorters::sum(count);
    if (threadIdx.x == 0) r.counts[blockIdx.x] = count;
}

// There are at most SORT_THREADS blocks.
DEVICE void list_runs(const Radix& r) {
    constexpr u32 ITEMS = 4;
    const Stretch own(r.length);
    u32 listed = Sorters::sum(threadIdx.x < blockIdx.x ? r.counts[threadIdx.x] : 0);
    for (u32 base = own.from; base < own.to; base += ITEMS * SORT_THREADS) {
        const u32 first = base + ITEMS * threadIdx.x;
        u32 starts = 0, total;
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++)
            starts |= (first + i < own.to && r.starts_run(first + i)) << i;
        u32 place = listed + Sorters::scan(u32(__popc(starts)), total);
        for (; starts; starts &= starts - 1) r.runs[1 + place++] = first + __ffs(starts) - 1;
        listed += total;
    }
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0)
        r.runs[0] = listed, r.runs[1 + listed] = r.length;
}

}  // namespace spgemm
