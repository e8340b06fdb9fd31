// Long rows: a block marks the row's columns in a bitmap, a window at a time if it is wide.
//
// Counts of the bits before each word give every column its place in the result, so a second walk
// adds the products straight into sorted order. If the sums outgrow shared memory, that walk takes
// a range of words at a time. If they fit many times over, groups of warps add into copies.
// Several blocks can share a giant row: each marks the columns, and sums its share of the entries.
#pragma once

#include "spgemm/accumulate.cuh"
#include "spgemm/filter.cuh"

namespace spgemm {

template <class T>
struct Bitmap {
    static constexpr u32 SIZE = ANY_BLOCK, STEPS = 4, MARK_STEPS = 8;
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;
    using Writer = RowWriter<T, SIZE>;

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
        products.template for_each<MARK_STEPS, false>(
            window, [&](const Batch<V, MARK_STEPS>& batch) {
                // Neighbouring columns share a word, where atomics queue and loads do not.
                u32* const halves = reinterpret_cast<u32*>(words);
                u32 bits[MARK_STEPS], held[MARK_STEPS];
#pragma unroll
                for (u32 step = 0; step < MARK_STEPS; step++) {
                    bits[step] = batch.columns[step] - window.first;
                    held[step] = batch.columns[step] == NONE
                                     ? ~0u
                                     : +static_cast<volatile u32*>(halves)[bits[step] / 32];
                }
#pragma unroll
                for (u32 step = 0; step < MARK_STEPS; step++) {
                    const u32 missing = ~held[step] & 1u << bits[step] % 32;
                    if (missing) atomicOr(halves + bits[step] / 32, missing);
                }
            });
    }

    DEVICE void mark_all() {
        for (u32 word = Threads::rank(); word < word_count; word += Threads::size()) {
            words[word] = ~0ull >> (64 - min(window.span() - 64 * word, 64u));
        }
    }

    // Fills `before`, and returns the number of entries.
    DEVICE u32 rank_columns() {
        // An odd share spreads the threads over the banks.
        const u32 share = (word_count + Threads::size() - 1) >> (__ffs(Threads::size()) - 1) | 1;
        const u32 from = Threads::rank() * share, to = min(from + share, word_count);
        u32 own = 0, entries;
        __syncthreads();
#pragma unroll 2
        for (u32 word = from; word < to; word++) own += __popcll(words[word]);
        u32 running = Threads::scan(own, entries);
#pragma unroll 2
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
    DEVICE void multiply(u32 from, u32 to, u32 max_sums, Ring& ring, Writer& out) {
        const u32 capacity = free_bytes / (sizeof(V) + sizeof(u16));
        while (before[from] < before[to]) {
            u32 end = to;
            if (before[end] - before[from] > capacity)
                end = word_after(before[from] + capacity + 1) - 1;
            if (before[end] > before[from]) multiply_range(from, end, max_sums, ring, out);
            from = end;
        }
    }

    DEVICE void multiply_range(u32 from, u32 to, u32 max_sums, Ring& ring, Writer& out) {
        const u32 skipped = before[from], entries = before[to] - skipped;
        // The warps that share a copy of the sums. A copy must save more than it costs to clear.
        u32 sharing = Threads::warps(), sum_count = entries;
        while (sharing > 1 && 2 * sum_count * sizeof(V) + entries * sizeof(u16) <= free_bytes &&
               sum_count <= max_sums) {
            sharing /= 2, sum_count *= 2;
        }
        V* const own_sums = sums + (warp() >> (__ffs(sharing) - 1)) * entries;
        u16* columns = reinterpret_cast<u16*>(sums + sum_count);
        const u32 first_column = window.first + 64 * from;
        const Window range =
            entries == before[word_count]
                ? window
                : Window{first_column, window.first + (min(64 * to, window.span()) - 1), true};

#pragma unroll 2
        for (u32 i = Threads::rank(); i < sum_count; i += Threads::size()) sums[i] = Semiring::zero;
        ring.open(sharing);
        products.template for_each<STEPS>(range, [&](const Batch<V, STEPS>& batch) {
            u32 slots[STEPS];
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                const bool exists = batch.columns[step] != NONE;
                const u32 bit = exists ? batch.columns[step] - window.first : 0;
                const u32 slot =
                    before[bit / 64] - skipped - 1 + __popcll(words[bit / 64] << (63 - bit % 64));
                slots[step] = exists ? slot : NONE;
            }
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                if (batch.columns[step] != NONE) {
                    columns[slots[step]] = u16(batch.columns[step] - first_column);
                }
            }
            add_in_order(own_sums, slots, batch, ring);
        });
        ring.close();
        __syncthreads();
        out.append(entries, [&](u32 i) {
            V sum = sums[i];
#pragma unroll 1
            for (u32 copy = i + entries; copy < sum_count; copy += entries)
                sum = Semiring::add(sum, sums[copy]);
            // The counts tell the high bits of the column.
            u32 word = from;
#pragma unroll 1
            while (word + 1024 < to && before[word + 1024] <= skipped + i) word += 1024;
            return Entry<V>{window.first + 64 * word + columns[i], sum};
        });
        __syncthreads();
    }
};

template <class T>
DEVICE void bitmap_rows(const Problem& p) {
    extern __shared__ uint4 shared[];
    const Task task(p, blockIdx.x / p.max_pieces);
    const Profile profile = task.profile;
    const u32 piece = blockIdx.x % p.max_pieces;
    const u32 pieces =
        max(1u, min(p.max_pieces, min(profile.products / p.piece_products, profile.entries / 512)));
    if (piece >= pieces) return;
    // This block takes the words whose first entry is among these.
    const u32 share = profile.entries / pieces;
    const u32 from = piece * share, to = piece + 1 == pieces ? NONE : from + share;

    Products<T, ANY_BLOCK> products(p, shared, task.row);
    typename Bitmap<T>::Writer out(p, task.row);
    Ring ring;
    const u32 taken = products.shared_bytes(blockDim.x), bytes = p.shared_bytes - taken;
    // 64 columns take 12 bytes. Unless the whole row fits, half of the memory is left for sums.
    const bool fits = profile.span() / 5 + max(u64(profile.entries), 64ull) * 10 + 64 <= bytes;
    const u32 window_span = fits ? profile.span() : bytes / 24 * 64;
    u32 passed = 0;
    for (u64 first = profile.first; first <= profile.last && passed < to; first += window_span) {
        const u32 last = u32(min(first + window_span - 1, u64(profile.last)));
        const Window window = {u32(first), last, profile.span() > window_span};
        Bitmap<T> bitmap(products, window, reinterpret_cast<u8*>(shared) + taken, bytes);
        if (profile.entries == profile.span()) bitmap.mark_all();
        else bitmap.mark();
        const u32 entries = bitmap.rank_columns();
        const u32 from_word = bitmap.word_after(from - min(from, passed));
        if (pieces > 1) out.written = passed + bitmap.before[from_word];
        bitmap.multiply(from_word, bitmap.word_after(to - passed), profile.products, ring, out);
        passed += entries;
        __syncthreads();
    }
    out.finish();
}

}  // namespace spgemm
