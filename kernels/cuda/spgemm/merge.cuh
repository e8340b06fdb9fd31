// The shortest rows: one thread merges the few rows of b, with a cursor for each in registers.
//
// A thread stages 8 entries at a time in shared memory, and 8 lanes then store them side by side.
#pragma once

#include "spgemm/accumulate.cuh"

namespace spgemm {

// Cursors are 32 bits wide; Problem::merge_limit is 0 where that is too few.
template <u32 WAYS>
struct Cursors {
    u32 places[WAYS], ends[WAYS];
    u32 columns[WAYS];  // NONE at the end
    u64 products = 0;

    DEVICE Cursors(const Problem& p, Row row) {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) {
            const Segment segment = way < row.length ? Segment(p, row.start + way) : Segment();
            places[way] = u32(segment.start), ends[way] = places[way] + segment.length;
            products += segment.length;
        }
    }

    DEVICE void look(const Problem& p, u32 way) {
        columns[way] = places[way] < ends[way] ? __ldg(p.b.columns + places[way]) : NONE;
    }

    DEVICE void start(const Problem& p) {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) look(p, way);
    }

    DEVICE u32 least() const {
        u32 column = NONE;
#pragma unroll
        for (const u32 next : columns) column = min(column, next);
        return column;
    }

    DEVICE void pass(const Problem& p, u32 column) {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) {
            if (columns[way] == column) places[way]++, look(p, way);
        }
    }
};

// Calls `body` with the fewest ways that serve every row of the warp.
template <class Body>
DEVICE void with_ways(u32 length, Body body) {
    const u32 longest = __reduce_max_sync(ALL_LANES, length);
    if (longest <= 4) body(std::integral_constant<u32, 4>());
    else if (longest <= 6) body(std::integral_constant<u32, 6>());
    else body(std::integral_constant<u32, MERGE_WAYS>());
}

template <class T>
struct MergeStage {
    static constexpr u32 DEPTH = 8;
    u64 starts[32];
    u32 counts[32];
    // The odd pitch spreads the lanes over the banks.
    u32 columns[32][DEPTH + 1];
    T values[32][DEPTH + 1];

    DEVICE void flush(const Problem& p, u64 start, u32 count) {
        starts[lane()] = start, counts[lane()] = count;
        __syncwarp();
        const u32 i = lane() % DEPTH;
#pragma unroll
        for (u32 group = 0; group < 32; group += 32 / DEPTH) {
            const u32 owner = group + lane() / DEPTH;
            if (i >= counts[owner]) continue;
            p.columns[starts[owner] + i] = columns[owner][i];
            static_cast<T*>(p.values)[starts[owner] + i] = values[owner][i];
        }
        __syncwarp();
    }
};

template <class T, u32 WAYS>
DEVICE void merge_row(const Problem& p, Row row, MergeStage<T>& stage) {
    using V = Accumulator<T>;
    const u64 start = row.exists() && p.columns ? p.offsets[row.index] : 0;
    V factors[WAYS];
#pragma unroll
    for (u32 way = 0; way < WAYS; way++) {
        factors[way] = way < row.length ? widen(__ldg(static_cast<const T*>(p.a.values) + row.start + way)) : 0;
    }
    Cursors<WAYS> cursors(p, row);
    cursors.start(p);
    u32 column = cursors.least(), written = 0;
    while (__any_sync(ALL_LANES, column != NONE)) {
        u32 staged = 0;
#pragma unroll 1
        for (; staged < stage.DEPTH && column != NONE; column = cursors.least()) {
            T right[WAYS];
            bool hits[WAYS];
#pragma unroll
            for (u32 way = 0; way < WAYS; way++) {
                hits[way] = cursors.columns[way] == column;
                right[way] = hits[way] ? __ldg(static_cast<const T*>(p.b.values) + cursors.places[way]) : T();
            }
            cursors.pass(p, column);
            V sum = Semiring::zero;
#pragma unroll
            for (u32 way = 0; way < WAYS; way++) {
                if (hits[way]) sum = Semiring::add(sum, Semiring::multiply(factors[way], widen(right[way])));
            }
            const T value = narrow<T>(sum);
            stage.columns[lane()][staged] = column;
            stage.values[lane()][staged] = value;
            staged += keeps(p, value);
        }
        if (p.columns) stage.flush(p, start + written, staged);
        written += staged;
    }
    if (!p.columns && row.exists()) p.lengths[row.index] = written;
}

template <class T>
DEVICE void merge_rows(const Problem& p) {
    __shared__ MergeStage<T> stages[Team<1>::BLOCK_THREADS / 32];
    const u32 place = Team<1>::in_grid();
    const Row row = place < p.list_length ? Row(p, p.lists[p.list_start + place]) : Row();
    with_ways(row.length, [&](auto ways) { merge_row<T, decltype(ways)::value>(p, row, stages[warp()]); });
}

}  // namespace spgemm
