// A hash table in shared memory, at most half full, for up to SIZE * ITEMS entries at once.
//
// Which slot a column gets depends on timing, but the order of its sum does not. At the end, keys
// of (column, slot) are gathered from the table and sorted.
#pragma once

#include <bit>

#include "spgemm/accumulate.cuh"
#include "spgemm/filter.cuh"
#include "spgemm/sort.cuh"

namespace spgemm {

template <class T, u32 SIZE, u32 ITEMS, class Key>
struct Hash {
    static constexpr u32 CAPACITY = SIZE * ITEMS, SLOTS = 2 * CAPACITY, STEPS = 4;
    static constexpr u32 SLOT_BITS = std::countr_zero(SLOTS);
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;
    using Writer = RowWriter<T, SIZE>;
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
            shared.keys[place++] =
                Packed::pack(columns[i] - window.first, i * SIZE + Threads::rank());
        }
        return entries;
    }

    // The window holds at most CAPACITY entries.
    template <class Token>
    static DEVICE void multiply(const Problem& p, Shared& shared, Window window, Token& token,
                                Writer& out) {
        Threads::fill(shared.table, SLOTS, NONE);
#pragma unroll
        for (u32 i = 0; i < SLOTS; i += SIZE) shared.sums[i + Threads::rank()] = Semiring::zero;
        Products<T, SIZE> products(p, &shared.products, out.row);
        products.template for_each<STEPS>(window, [&](const Batch<V, STEPS>& batch) {
            u32 slots[STEPS];
            insert(shared.table, SLOT_BITS, batch.columns, slots);
            add_in_order(shared.sums, slots, batch, token);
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
    typename Method::Writer out(p, task.row);
    Alone token;
    Method::multiply(p, shared[warp()], Window::whole(task.profile), token, out);
    out.finish();
}

template <class T, u32 SIZE>
DEVICE void hash_windows(const Problem& p) {
    using Method = Hash<T, SIZE, 4, u64>;
    __shared__ typename Method::Shared shared;
    const Task task(p, blockIdx.x);
    typename Method::Writer out(p, task.row);
    Ring ring;
    __syncthreads();
    ring.open(SIZE / 32);
    // A row whose entries fit needs no windows, however many products it has.
    const u32 max_span = task.profile.entries <= Method::CAPACITY ? NONE : Method::CAPACITY;
    for_each_window<SIZE>(
        p, task.row, task.profile, Method::CAPACITY, max_span,
        [&](Window window, u32) { Method::multiply(p, shared, window, ring, out); });
    ring.close();
    out.finish();
}

}  // namespace spgemm
