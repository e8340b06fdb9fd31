// Expand, sort, compress: a team of SIZE threads takes up to 8 * SIZE products at once.
//
// Values stay in shared memory while keys of (column, position) are sorted in registers, so equal
// columns end up in a's order. Each thread then sums the runs among its 8 keys, and a run that
// crosses threads is finished by the thread where it began.
#pragma once

#include "spgemm/accumulate.cuh"
#include "spgemm/sort.cuh"

namespace spgemm {

template <class T, u32 SIZE, class Key>
struct Esc {
    static constexpr u32 ITEMS = 8, CAPACITY = SIZE * ITEMS;
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;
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

    // The window holds at most CAPACITY products.
    static DEVICE void multiply(const Problem& p, Shared& shared, Window window, RowWriter<T, SIZE>& out) {
        Products<T, SIZE> products(p, shared.products, out.row);
        const u32 count = products.template for_each<ITEMS>(window, [&](const Batch<V, ITEMS>& batch) {
#pragma unroll
            for (u32 step = 0; step < ITEMS; step++) {
                if (batch.columns[step] == NONE) continue;
                const u32 position = batch.position + step * Threads::LANES;
                shared.keys[position] = Packed::pack(batch.columns[step] - window.first, position);
                shared.values[position] = batch.values[step];
            }
        });
        Key keys[ITEMS];
        sort<SIZE>(shared.keys, count, keys);
        out.append(compress(shared, keys, count), [&](u32 i) {
            return Entry<V>{window.first + u32(shared.keys[i]), shared.values[i]};
        });
    }

    // The window is one column with any number of products, so there is nothing to sort.
    static DEVICE void sum_column(const Problem& p, Window window, RowWriter<T, SIZE>& out) {
        V sum = Semiring::zero;
        for (u64 i = Threads::rank(); i < out.row.length; i += SIZE) {
            const Segment segment(p, out.row.start + i, window);
            if (segment.length == 0) continue;
            const V left = widen(static_cast<const T*>(p.a.values)[out.row.start + i]);
            const V right = widen(static_cast<const T*>(p.b.values)[segment.start]);
            sum = Semiring::add(sum, Semiring::multiply(left, right));
        }
        sum = Threads::reduce(sum, [](V a, V b) { return Semiring::add(a, b); });
        out.append(1, [&](u32) { return Entry<V>{window.first, sum}; });
    }
};

template <class T, u32 SIZE, class Key = u32>
DEVICE void esc_rows(const Problem& p) {
    using Method = Esc<T, SIZE, Key>;
    __shared__ typename Method::Shared shared[Team<SIZE>::PER_BLOCK];
    const Task task(p, Team<SIZE>::in_grid());
    RowWriter<T, SIZE> out(p, task.row);
    Method::multiply(p, shared[Team<SIZE>::in_block()], Window::whole(task.profile), out);
    out.finish();
}

template <class T, u32 SIZE>
DEVICE void esc_windows(const Problem& p) {
    using Method = Esc<T, SIZE, u64>;
    __shared__ typename Method::Shared shared;
    const Task task(p, blockIdx.x);
    RowWriter<T, SIZE> out(p, task.row);
    for_each_window<SIZE>(p, task.row, task.profile, Method::CAPACITY, 1, [&](Window window, u32 products) {
        if (products <= Method::CAPACITY) Method::multiply(p, shared, window, out);
        else Method::sum_column(p, window, out);
    });
    out.finish();
}

}  // namespace spgemm
