// A hash table in shared memory, at most half full, for up to SIZE * ITEMS entries at once.
//
// Which slot a column gets depends on timing, but the order of its sum does not. At the end, keys
// of (column, slot) are gathered from the table and sorted.
#pragma once

#include "spgemm/accumulate.cuh"
#include "spgemm/sort.cuh"

namespace spgemm {

template <class T, u32 SIZE, u32 ITEMS, class Key>
struct Hash {
    static constexpr u32 CAPACITY = SIZE * ITEMS, SLOTS = 2 * CAPACITY, STEPS = 4;
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;
    using Packed = SortKey<Key, SLOTS>;

    struct Shared {
        typename Products<T, SIZE>::Shared products;
        V sums[SLOTS];
        union alignas(16) {
            u32 table[SLOTS];
            Key keys[CAPACITY];
        };
    };

    // Turns the table into a list of keys. Returns how many.
    static DEVICE u32 gather(Shared& shared, Window window) {
        u32 columns[SLOTS / SIZE], own = 0, entries;
#pragma unroll
        for (u32 i = 0; i < SLOTS / SIZE; i++) {
            columns[i] = shared.table[i * SIZE + Threads::rank()];
            own += columns[i] != NONE;
        }
        u32 place = Threads::scan(own, entries);
        Threads::sync();
#pragma unroll
        for (u32 i = 0; i < SLOTS / SIZE; i++) {
            if (columns[i] == NONE) continue;
            shared.keys[place++] = Packed::pack(columns[i] - window.first, i * SIZE + Threads::rank());
        }
        return entries;
    }

    // The window holds at most CAPACITY entries.
    static DEVICE void multiply(const Problem& p, Shared& shared, Window window, RowWriter<T, SIZE>& out) {
        Threads::fill(shared.table, SLOTS, NONE);
#pragma unroll
        for (u32 i = 0; i < SLOTS; i += SIZE) shared.sums[i + Threads::rank()] = Semiring::zero;
        Products<T, SIZE> products(p, shared.products, out.row);
        products.template for_each<STEPS>(window, [&](const Batch<V, STEPS>& batch) {
            u32 slots[STEPS];
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                const u32 column = batch.columns[step];
                slots[step] = NONE;
                if (column != NONE) insert(shared.table, __popc(SLOTS - 1), column, slots[step]);
            }
            add_in_order<Threads::IS_BLOCK>(shared.sums, slots, batch);
        });
        Threads::sync();

        const u32 entries = gather(shared, window);
        Key keys[ITEMS];
        sort<SIZE>(shared.keys, entries, keys);
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) shared.keys[Threads::rank() * ITEMS + i] = keys[i];
        Threads::sync();
        out.append(entries, [&](u32 i) {
            const Key key = shared.keys[i];
            return Entry<V>{window.first + Packed::column(key), shared.sums[Packed::index(key)]};
        });
        Threads::sync();
    }
};

template <class T, u32 ITEMS>
DEVICE void hash_rows(const Problem& p) {
    using Method = Hash<T, 32, ITEMS, u32>;
    __shared__ typename Method::Shared shared[Team<32>::PER_BLOCK];
    const Task task(p, Team<32>::in_grid());
    RowWriter<T, 32> out(p, task.row);
    Method::multiply(p, shared[warp()], Window::whole(task.profile), out);
    out.finish();
}

template <class T, u32 SIZE>
DEVICE void hash_windows(const Problem& p) {
    using Method = Hash<T, SIZE, 4, u64>;
    __shared__ typename Method::Shared shared;
    const Task task(p, blockIdx.x);
    RowWriter<T, SIZE> out(p, task.row);
    // A row whose entries fit needs no windows, however many products it has.
    const u32 max_span = task.profile.entries <= Method::CAPACITY ? NONE : Method::CAPACITY;
    for_each_window<SIZE>(p, task.row, task.profile, Method::CAPACITY, max_span,
                          [&](Window window, u32) { Method::multiply(p, shared, window, out); });
    out.finish();
}

}  // namespace spgemm
