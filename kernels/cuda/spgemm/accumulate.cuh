// Pieces that the accumulators share: sets of columns, sums in a fixed order, and the way out.
#pragma once

#include "spgemm/products.cuh"

namespace spgemm {

// Finds or claims the slot of `column` in a table of 2^bits that never fills. Says if it is new.
DEVICE bool insert(u32* table, u32 bits, u32 column, u32& slot) {
    slot = column * 0x9e3779b1u >> (32 - bits);
    for (u32 stride = 1;; stride++) {
        const u32 held = atomicCAS(table + slot, NONE, column);
        if (held == NONE || held == column) return held == NONE;
        slot = (slot + stride) & ((1u << bits) - 1);
    }
}

// Adds a batch's values to `sums[slots]` in a's order, with no atomics: products that may share a
// slot take turns, and so do the warps of a block. A slot of NONE is skipped.
template <bool WARPS_SHARE, class V, u32 STEPS>
DEVICE void add_in_order(V* sums, const u32 (&slots)[STEPS], const Batch<V, STEPS>& batch) {
    // A turn is one segment where they are long, else the n-th product of a step for each slot.
    const bool by_segment = batch.segment_count <= 2 * STEPS;
    u32 turns[STEPS], turn_counts[STEPS];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
        turns[step] = batch.segments[step], turn_counts[step] = 0;
        if (!by_segment) turns[step] = __popc(__match_any_sync(ALL_LANES, slots[step]) & lanes_below());
        if (slots[step] == NONE) turns[step] = NONE;
        if (!by_segment) turn_counts[step] = __reduce_max_sync(ALL_LANES, turns[step] + 1);
    }
    const auto add = [&] {
        if (by_segment) {
            for (u32 turn = 0; turn < batch.segment_count; turn++) {
                V before[STEPS];
#pragma unroll
                for (u32 step = 0; step < STEPS; step++) {
                    before[step] = turns[step] == turn ? sums[slots[step]] : V(Semiring::zero);
                }
#pragma unroll
                for (u32 step = 0; step < STEPS; step++) {
                    const V sum = Semiring::add(before[step], batch.values[step]);
                    if (turns[step] == turn) sums[slots[step]] = sum;
                }
                __syncwarp();
            }
            return;
        }
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
#pragma unroll 1
            for (u32 turn = 0; turn < turn_counts[step]; turn++) {
                if (turns[step] == turn) {
                    sums[slots[step]] = Semiring::add(sums[slots[step]], batch.values[step]);
                }
                __syncwarp();
            }
        }
    };
    if constexpr (WARPS_SHARE) {
#pragma unroll 1
        for (u32 turn = 0; turn < batch.busy_warps; turn++) {
            if (turn == warp()) add();
            __syncthreads();
        }
    } else {
        add();
    }
}

DEVICE bool is_filtered(const Problem& p) { return p.least_kept != 0; }

// Whether the filters keep a final, rounded value.
template <class T>
DEVICE bool keeps(const Problem& p, T value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof(T));
    return (bits & ((1ull << (8 * sizeof(T) - 1)) - 1)) >= p.least_kept;
}

template <class V>
struct Entry {
    u32 column;
    V sum;
};

// Rounds, filters and stores a row's entries, or only counts those that the filters keep.
template <class T, u32 SIZE>
struct RowWriter {
    using Threads = Team<SIZE>;
    const Problem& p;
    const Row row;
    const u64 start;
    u32 written = 0;

    DEVICE RowWriter(const Problem& p, Row row)
        : p(p), row(row), start(row.exists() && p.columns ? p.offsets[row.index] : 0) {}

    // Takes `entry(0)` to `entry(count - 1)`.
    template <class Source>
    DEVICE void append(u32 count, Source entry) {
        if (!is_filtered(p)) {
#pragma unroll 2
            for (u32 i = Threads::rank(); i < count; i += SIZE) {
                const auto [column, sum] = entry(i);
                store(written + i, column, narrow<T>(sum));
            }
            written += count;
            return;
        }
        const u32 limit = Threads::in_step(count);
        for (u32 base = 0; base < limit; base += SIZE) {
            const u32 i = base + Threads::rank();
            const auto [column, sum] = i < count ? entry(i) : Entry<Accumulator<T>>{};
            const T value = narrow<T>(sum);
            const bool kept = i < count && keeps(p, value);
            u32 total;
            const u32 place = Threads::scan(u32(kept), total);
            if (kept && p.columns) store(written + place, column, value);
            written += total;
        }
    }

    DEVICE void finish() const {
        if (!p.columns && row.exists() && Threads::rank() == 0) p.lengths[row.index] = written;
    }

private:
    // Streaming stores leave the cache to b.
    DEVICE void store(u32 place, u32 column, T value) const {
        __stcs(p.columns + start + place, column);
        __stcs(static_cast<T*>(p.values) + start + place, value);
    }
};

}  // namespace spgemm
