// Long rows: a block marks the row's columns in a bitmap, BITMAP_COLUMNS at a time.
//
// Counts of the bits before each word give every column its place in the result, so a second walk
// adds the products straight into sorted order. If the sums outgrow shared memory, that walk takes
// a range of words at a time. If they fit many times over, each warp adds into a copy of its own.
// Several blocks can share a giant row: each marks the columns, and sums its share of the entries.
#pragma once

#include "spgemm/accumulate.cuh"

namespace spgemm {

template <class T, u32 SIZE>
struct Bitmap {
    static constexpr u32 STEPS = 4, MARK_STEPS = 8;
    // So that a column counted from the range's first takes 16 bits.
    static constexpr u32 RANGE_WORDS = 1024;
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;

    Products<T, SIZE>& products;
    const Window window;
    const u32 word_count;
    u64* words;
    u32* before;  // word_count + 1 running counts
    V* sums;      // and after them, the columns
    u32 free_bytes;

    DEVICE Bitmap(Products<T, SIZE>& products, Window window, u8* memory, u32 bytes)
        : products(products), window(window), word_count((window.span() + 63) / 64) {
        const u32 even = (word_count + 2) & ~1u;
        words = reinterpret_cast<u64*>(memory);
        before = reinterpret_cast<u32*>(words + even);
        sums = reinterpret_cast<V*>(before + even);
        free_bytes = bytes - 12 * even;
    }

    DEVICE void mark() {
        Threads::fill(words, 2 * word_count, 0);
        products.template for_each<MARK_STEPS, false>(window, [&](const Batch<V, MARK_STEPS>& batch) {
#pragma unroll
            for (const u32 column : batch.columns) {
                if (column == NONE) continue;
                const u32 bit = column - window.first;
                u32* half = reinterpret_cast<u32*>(words) + bit / 32;
                // Neighbouring columns share a word, where atomics queue and loads do not.
                if (!(*static_cast<volatile u32*>(half) >> bit % 32 & 1)) atomicOr(half, 1u << bit % 32);
            }
        });
    }

    DEVICE void mark_all() {
        for (u32 word = Threads::rank(); word < word_count; word += SIZE) {
            words[word] = ~0ull >> (64 - min(window.span() - 64 * word, 64u));
        }
    }

    // Fills `before`, and returns the number of entries.
    DEVICE u32 rank_columns() {
        // An odd share spreads the threads over the banks.
        const u32 share = (word_count + SIZE - 1) / SIZE | 1;
        const u32 from = Threads::rank() * share, to = min(from + share, word_count);
        u32 own = 0, entries;
        __syncthreads();
        for (u32 word = from; word < to; word++) own += __popcll(words[word]);
        u32 running = Threads::scan(own, entries);
        for (u32 word = from; word < to; word++) {
            before[word] = running;
            running += __popcll(words[word]);
        }
        if (Threads::rank() == 0) before[word_count] = entries;
        __syncthreads();
        return entries;
    }

    // The first word that has at least `entries` before it, or word_count.
    DEVICE u32 word_after(u32 entries) const {
        if (entries == 0) return 0;
        if (entries > before[word_count]) return word_count;
        u32 low = 0, high = word_count;
        while (low < high) {
            const u32 middle = (low + high) / 2;
            if (before[middle] < entries) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    // Sums and writes the entries of the words from `from` up to `to`.
    DEVICE void multiply(u32 from, u32 to, RowWriter<T, SIZE>& out) {
        const u32 capacity = free_bytes / (sizeof(V) + sizeof(u16));
        while (before[from] < before[to]) {
            u32 end = min(to, from + RANGE_WORDS);
            if (before[end] - before[from] > capacity) end = word_after(before[from] + capacity + 1) - 1;
            if (before[end] > before[from]) multiply_range(from, end, out);
            from = end;
        }
    }

    DEVICE void multiply_range(u32 from, u32 to, RowWriter<T, SIZE>& out) {
        const u32 skipped = before[from], entries = before[to] - skipped;
        const bool is_private = entries * (Threads::WARPS * sizeof(V) + sizeof(u16)) <= free_bytes;
        const u32 sum_count = is_private ? entries * Threads::WARPS : entries;
        u16* columns = reinterpret_cast<u16*>(sums + sum_count);
        const Window range = {window.first + 64 * from,
                              window.first + (min(64 * to, window.span()) - 1),
                              window.clips || entries < before[word_count]};

        for (u32 i = Threads::rank(); i < sum_count; i += SIZE) sums[i] = Semiring::zero;
        products.template for_each<STEPS>(range, [&](const Batch<V, STEPS>& batch) {
            u32 slots[STEPS];
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                slots[step] = NONE;
                if (batch.columns[step] == NONE) continue;
                const u32 bit = batch.columns[step] - window.first;
                slots[step] = before[bit / 64] - skipped - 1 + __popcll(words[bit / 64] << (63 - bit % 64));
                columns[slots[step]] = u16(bit - 64 * from);
            }
            if (is_private) add_in_order<false>(sums + warp() * entries, slots, batch);
            else add_in_order<true>(sums, slots, batch);
        });
        __syncthreads();
        out.append(entries, [&](u32 i) {
            V sum = sums[i];
            for (u32 copy = i + entries; copy < sum_count; copy += entries) sum = Semiring::add(sum, sums[copy]);
            return Entry<V>{range.first + columns[i], sum};
        });
        __syncthreads();
    }
};

template <class T, u32 SIZE>
DEVICE void bitmap_rows(const Problem& p) {
    extern __shared__ uint4 dynamic_shared[];
    __shared__ typename Products<T, SIZE>::Shared segments;
    const Task task(p, blockIdx.x / p.max_pieces);
    const Profile profile = task.profile;
    const u32 piece = blockIdx.x % p.max_pieces;
    const u32 pieces = max(1u, min(p.max_pieces, min(profile.products / p.piece_products, profile.entries / 128)));
    if (piece >= pieces) return;
    // This block takes the words whose first entry is among these.
    const u32 share = profile.entries / pieces;
    const u32 from = piece * share, to = piece + 1 == pieces ? NONE : from + share;

    Products<T, SIZE> products(p, segments, task.row);
    RowWriter<T, SIZE> out(p, task.row);
    u32 passed = 0;
    for (u64 first = profile.first; first <= profile.last && passed < to; first += BITMAP_COLUMNS) {
        const u32 last = u32(min(first + BITMAP_COLUMNS - 1, u64(profile.last)));
        const Window window = {u32(first), last, profile.span() > BITMAP_COLUMNS};
        Bitmap<T, SIZE> bitmap(products, window, reinterpret_cast<u8*>(dynamic_shared), p.shared_bytes);
        if (profile.entries == profile.span()) bitmap.mark_all();
        else bitmap.mark();
        const u32 entries = bitmap.rank_columns();
        const u32 from_word = bitmap.word_after(from - min(from, passed));
        if (!is_filtered(p)) out.written = passed + bitmap.before[from_word];
        bitmap.multiply(from_word, bitmap.word_after(to - passed), out);
        passed += entries;
        __syncthreads();
    }
    out.finish();
}

}  // namespace spgemm
