// The pattern of a's transpose, and where each of its entries came from.
//
// Atomics count the columns and then deal the entries to the new rows in any order; `tally` and
// `place` run in between. Sorting each new row makes the result unique. Here `rows` and `width` are
// those of the transpose, and `values` receives the sources.
#pragma once

#include "spgemm/filter.cuh"
#include "spgemm/sort.cuh"

namespace spgemm {

template <class Visit>
DEVICE void for_each_index(u64 count, Visit visit) {
    const u64 stride = u64(gridDim.x) * blockDim.x;
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += stride) visit(i);
}

// `lengths` starts as zeros.
DEVICE void count_columns(const Problem& p) {
    for_each_index(p.a.offsets[p.width],
                   [&](u64 entry) { atomicAdd(p.lengths + p.a.columns[entry], 1); });
}

// The ESC bins stand for sorts of the same sizes.
DEVICE void bin_columns(const Problem& p) {
    for_each_index(p.rows, [&](u64 row) {
        const u32 length = p.lengths[row];
        p.bins[row] = length == 0      ? Empty
                      : length <= 64   ? Esc64
                      : length <= 256  ? Esc256
                      : length <= 2048 ? Esc2048
                                       : EscWindows;
    });
}

DEVICE void deal_entries(const Problem& p) {
    for_each_index(p.a.offsets[p.width], [&](u64 entry) {
        u32 row = 0;
        for (u32 left = p.width; left > 1; left -= left / 2) {
            if (__ldg(p.a.offsets + row + left / 2) <= entry) row += left / 2;
        }
        const u32 column = p.a.columns[entry];
        p.columns[p.offsets[column] + (atomicSub(p.lengths + column, 1) - 1)] = row;
    });
}

template <u32 SIZE>
DEVICE void write_sorted(const Problem& p, u32 row, Span span, const u32* sorted) {
    for (u64 i = Team<SIZE>::rank(); i < span.length; i += SIZE) {
        const Span source(p.a.offsets, sorted[i]);
        p.columns[span.start + i] = sorted[i];
        static_cast<u64*>(p.values)[span.start + i] =
            source.start + count_below(p.a.columns + source.start, source.length, row);
    }
}

template <u32 SIZE>
DEVICE void sort_rows(const Problem& p) {
    using Threads = Team<SIZE>;
    constexpr u32 ITEMS = 8;
    __shared__ u32 of_team[Threads::PER_BLOCK][SIZE * ITEMS];
    u32* const memory = of_team[Threads::in_block()];
    const u32 place = Threads::in_grid(),
              row = place < p.list_length ? p.lists[p.list_start + place] : NONE;
    const Span span = row == NONE ? Span() : Span(p.offsets, row);
    for (u32 i = Threads::rank(); i < span.length; i += SIZE) memory[i] = p.columns[span.start + i];
    u32 keys[ITEMS];
    sort<SIZE>(memory, span.length, keys);
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) memory[Threads::rank() * ITEMS + i] = keys[i];
    Threads::sync();
    write_sorted<SIZE>(p, row, span, memory);
}

// The same network in place, for any length: partners past the end count as infinite.
template <u32 SIZE>
DEVICE void sort_long_rows(const Problem& p) {
    const u32 row = p.lists[p.list_start + blockIdx.x];
    const Span span(p.offsets, row);
    u32* const keys = p.columns + span.start;
    for (u64 run = 1; run < span.length; run *= 2) {
        for (u64 distance = run; distance > 0; distance /= 2) {
            for (u64 pair = threadIdx.x;; pair += SIZE) {
                const u64 low = 2 * pair - (pair & (distance - 1));
                const u64 high = low ^ (distance == run ? 2 * run - 1 : distance);
                if (low >= span.length) break;
                if (high >= span.length) continue;
                const u32 first = keys[low], second = keys[high];
                if (first > second) keys[low] = second, keys[high] = first;
            }
            __syncthreads();
        }
    }
    write_sorted<SIZE>(p, row, span, keys);
}

// Mirrored in backend-cuda/src/spgemm/transpose.rs.
struct Gather {
    const void* from;
    const u64* sources;
    void* to;
    u64 count;
};

template <class T>
DEVICE void gather(const Gather& g) {
    for_each_index(g.count, [&](u64 i) {
        static_cast<T*>(g.to)[i] = static_cast<const T*>(g.from)[g.sources[i]];
    });
}

}  // namespace spgemm
