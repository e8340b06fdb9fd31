// Expand, sort, compress: a team of SIZE threads takes up to 8 * SIZE products at once.
//
// Values stay in shared memory while keys of (column, position) are sorted in registers, so equal
// columns end up in a's order. Each thread then sums the runs among its 8 keys, and a run that
// crosses threads is finished by the thread where it began.
#pragma once

#include "spgemm/filter.cuh"
#include "spgemm/products.cuh"
#include "spgemm/sort.cuh"

namespace spgemm {

template <class T, u32 SIZE, class Key>
struct Esc {
    static constexpr u32 ITEMS = 8, CAPACITY = SIZE * ITEMS;
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;
    using Writer = RowWriter<T, SIZE>;
    using Packed = SortKey<Key, CAPACITY>;

    struct Carries {
        V leads[SIZE];    // the sum of a thread's products before its first new column
        bool ends[SIZE];  // whether it has a new column
    };
    struct Shared {
        union {
            typename Products<T, SIZE>::Shared products;
            Carries carries;
        };
        V values[CAPACITY];
        Key keys[CAPACITY];
    };

    // Leaves one key, now a plain column, and one value for each entry. Returns how many.
    static DEVICE u32 compress(Shared& shared, const Key (&keys)[ITEMS], u32 count) {
        const u32 rank = Threads::rank();
        shared.keys[rank] = keys[ITEMS - 1];
        Threads::sync();
        u32 previous = rank == 0 ? NONE : Packed::column(shared.keys[rank - 1]), heads = 0;
        V values[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) {
            const bool present = keys[i] != Packed::PADDING;
            values[i] = present ? shared.values[Packed::index(keys[i])] : V(Semiring::zero);
            if (present && Packed::column(keys[i]) != previous) heads |= 1 << i;
            previous = Packed::column(keys[i]);
        }
        u32 entries;
        u32 place = Threads::scan(u32(__popc(heads)), entries);
        Threads::sync();

        V run = Semiring::zero;
        V* target = &shared.carries.leads[rank];
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) {
            if (heads >> i & 1) {
                *target = run;
                run = Semiring::zero;
                shared.keys[place] = Packed::column(keys[i]);
                target = &shared.values[place++];
            }
            run = Semiring::add(run, values[i]);
        }
        if (heads == 0) *target = run;
        shared.carries.ends[rank] = heads != 0;
        Threads::sync();
        if (heads != 0) {
#pragma unroll 1
            for (u32 next = rank + 1; next * ITEMS < count; next++) {
                run = Semiring::add(run, shared.carries.leads[next]);
                if (shared.carries.ends[next]) break;
            }
            *target = run;
        }
        Threads::sync();
        return entries;
    }

    // Leaves the entries of a window with at most CAPACITY products in `shared`. Returns how many.
    static DEVICE u32 multiply(const Problem& p, Shared& shared, Row row, Window window) {
        Products<T, SIZE> products(p, &shared.products, row);
        const u32 count =
            products.template for_each<ITEMS>(window, [&](const Batch<V, ITEMS>& batch) {
#pragma unroll
                for (u32 step = 0; step < ITEMS; step++) {
                    const u32 position = batch.position + step * Threads::LANES;
                    const Key key = Packed::pack(batch.columns[step] - window.first, position);
                    if (batch.columns[step] != NONE) shared.keys[position] = key;
                    if (batch.columns[step] != NONE) shared.values[position] = batch.values[step];
                }
            });
        Key keys[ITEMS];
        sort<SIZE>(shared.keys, count, keys);
        return compress(shared, keys, count);
    }

    template <class Out>
    static DEVICE void write(const Shared& shared, u32 first_column, u32 entries, Out& out) {
        out.append(entries, [&](u32 i) {
            return Entry<V>{first_column + u32(shared.keys[i]), shared.values[i]};
        });
    }

    // The window is one column with any number of products, so there is nothing to sort.
    static DEVICE void sum_column(const Problem& p, Shared& shared, Window window, Writer& out) {
        V sum = Semiring::zero;
        for (u64 i = Threads::rank(); i < out.row.length; i += SIZE) {
            const Segment segment(p, out.row.start + i, true, window);
            if (segment.length == 0) continue;
            const V left = widen(p, static_cast<const T*>(p.a.values)[out.row.start + i]);
            const V right = widen(p, static_cast<const T*>(p.b.values)[segment.start]);
            sum = Semiring::add(sum, Semiring::multiply(left, right));
        }
        Threads::sync();
        shared.values[Threads::rank()] = sum;
        Threads::sync();
        out.append(1, [&](u32) {
            V total = Semiring::zero;
#pragma unroll 1
            for (u32 i = 0; i < SIZE; i++) total = Semiring::add(total, shared.values[i]);
            return Entry<V>{window.first, total};
        });
    }
};

template <class T, u32 SIZE, class Key = u32>
DEVICE void esc_rows(const Problem& p) {
    using Method = Esc<T, SIZE, Key>;
    __shared__ typename Method::Shared shared[Team<SIZE>::PER_BLOCK];
    const Task task(p, Team<SIZE>::in_grid());
    typename Method::Writer out(p, task.row);
    const u32 own = Team<SIZE>::in_block();
    const u32 entries = Method::multiply(p, shared[own], task.row, Window::whole(task.profile));
    if constexpr (SIZE >= 32) {
        Method::write(shared[own], task.profile.first, entries, out);
        out.finish();
    } else {
        // The cache serves requests, not bytes, so the whole warp stores one row at a time.
#pragma unroll 1
        for (u32 first_lane = 0; first_lane < 32; first_lane += SIZE) {
            const auto theirs = [&](u32 value) {
                return __shfl_sync(ALL_LANES, value, first_lane);
            };
            auto wide = out.for_warp(first_lane);
            Method::write(shared[theirs(own)], theirs(task.profile.first), theirs(entries), wide);
            wide.finish();
        }
    }
}

template <class T, u32 SIZE>
DEVICE void esc_windows(const Problem& p) {
    using Method = Esc<T, SIZE, u64>;
    __shared__ typename Method::Shared shared;
    const Task task(p, blockIdx.x);
    typename Method::Writer out(p, task.row);
    for_each_window<SIZE>(
        p, task.row, task.profile, Method::CAPACITY, 1, [&](Window window, u32 products) {
            if (products > Method::CAPACITY) return Method::sum_column(p, shared, window, out);
            Method::write(shared, window.first, Method::multiply(p, shared, task.row, window), out);
        });
    out.finish();
}

}  // namespace spgemm
