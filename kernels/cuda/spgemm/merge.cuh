// The shortest rows: one thread merges the few rows of b, with a cursor for each in registers.
//
// A thread stages 16 entries at a time in shared memory, and 16 lanes then store them side by side.
#pragma once

#include "spgemm/filter.cuh"
#include "spgemm/products.cuh"

namespace spgemm {

constexpr u32 MERGE_DEPTH = 16;

// Cursors are 32 bits wide; Problem::merge_limit is 0 where that is too few.
template <u32 WAYS>
struct Cursors {
    u32 places[WAYS], ends[WAYS];
    u32 columns[WAYS];  // NONE at the end
    u64 products = 0;

    DEVICE Cursors(const Problem& p, Row row) {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) {
            const Segment segment(p, row.start + way, way < row.length);
            places[way] = u32(segment.start), ends[way] = places[way] + segment.length;
            products += segment.length;
        }
    }

    DEVICE void start(const Problem& p) {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) {
            columns[way] = NONE;
            load_if(places[way] < ends[way], p.b.columns + places[way], columns[way]);
        }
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
            const bool hit = columns[way] == column;
            if (hit) places[way]++, columns[way] = NONE;
            load_if(hit && places[way] < ends[way], p.b.columns + places[way], columns[way]);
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
    static constexpr u32 DEPTH = MERGE_DEPTH;
    u64 starts[32];
    u32 counts[32];
    // The odd pitch spreads the lanes over the banks.
    u32 columns[32][DEPTH + 1];
    T values[32][DEPTH + 1];

    // Drops the lowest of this lane's entries, and of equals the last.
    DEVICE void evict(const Filter& filter, u32 count) {
        auto least = rank_of(filter, values[lane()][0]);
        u32 lowest = 0;
#pragma unroll 2
        for (u32 i = 1; i < count; i++) {
            const auto rank = rank_of(filter, values[lane()][i]);
            if (rank <= least) least = rank, lowest = i;
        }
#pragma unroll 1
        for (u32 i = lowest + 1; i < count; i++) {
            columns[lane()][i - 1] = columns[lane()][i];
            values[lane()][i - 1] = values[lane()][i];
        }
    }

    DEVICE void flush(const Problem& p, u64 start, u32 count) {
        starts[lane()] = start, counts[lane()] = count;
        __syncwarp();
        const u32 i = lane() % DEPTH;
#pragma unroll 4
        for (u32 group = 0; group < 32; group += 32 / DEPTH) {
            const u32 owner = group + lane() / DEPTH;
            const u64 place = starts[owner] + i;
            const u32 column = columns[owner][i];
            const T value = values[owner][i];
            if (i < counts[owner] && p.columns) p.columns[place] = column;
            if (i < counts[owner]) static_cast<T*>(p.values)[place] = value;
        }
        __syncwarp();
    }
};

template <class T, u32 WAYS>
DEVICE void merge_row(const Problem& p, Row row, MergeStage<T>& stage) {
    using V = Accumulator<T>;
    const u64 start = row.exists() && p.values ? p.offsets[row.index] : 0;
    V factors[WAYS];
#pragma unroll
    for (u32 way = 0; way < WAYS; way++) {
        T left = {};
        load_if(way < row.length, static_cast<const T*>(p.a.values) + row.start + way, left);
        factors[way] = widen(p, left);
    }
    Cursors<WAYS> cursors(p, row);
    cursors.start(p);
    u32 column = cursors.least(), written = 0;
    while (__any_sync(ALL_LANES, column != NONE)) {
        u32 staged = 0;
#pragma unroll 1
        for (; staged < stage.DEPTH && column != NONE; column = cursors.least()) {
            T right[WAYS] = {};
            bool hits[WAYS];
#pragma unroll
            for (u32 way = 0; way < WAYS; way++) {
                hits[way] = cursors.columns[way] == column;
                load_if(hits[way], static_cast<const T*>(p.b.values) + cursors.places[way],
                        right[way]);
            }
            cursors.pass(p, column);
            V sum = Semiring::zero;
#pragma unroll
            for (u32 way = 0; way < WAYS; way++) {
                if (hits[way])
                    sum =
                        Semiring::add(sum, Semiring::multiply(factors[way], widen(p, right[way])));
            }
            const T value = narrow<T>(p, sum);
            stage.columns[lane()][staged] = column;
            stage.values[lane()][staged] = value;
            staged += !p.filter.needs_count || keeps(p.filter, row.index, column, value, true);
            if (staged > p.filter.top_k) stage.evict(p.filter, staged--);
        }
        if (p.values) stage.flush(p, start + written, staged);
        written += staged;
    }
    if (!p.values && row.exists()) p.lengths[row.index] = written;
}

template <class T>
DEVICE void merge_rows(const Problem& p) {
    __shared__ MergeStage<T> stages[Team<1>::BLOCK_THREADS / 32];
    const u32 place = Team<1>::in_grid();
    const Row row = place < p.list_length ? Row(p, p.lists[p.list_start + place]) : Row();
    with_ways(row.length,
              [&](auto ways) { merge_row<T, decltype(ways)::value>(p, row, stages[warp()]); });
}

}  // namespace spgemm
