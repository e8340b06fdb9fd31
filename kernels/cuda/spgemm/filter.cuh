// The way out of every accumulator: rounding, filters, and the store.
//
// With filters by place or value the numeric kernels run twice, first only to count what stays, so
// the unfiltered product is never stored. `top_k` keeps a row's best so far in the result itself.
#pragma once

#include "spgemm/team.cuh"

namespace spgemm {

// How many of the `count` rising `columns` are below `column`.
DEVICE u32 count_below(const u32* columns, u32 count, u32 column) {
    if (count == 0) return 0;
    u32 low = 0;
#pragma unroll 1
    for (; count > 1; count -= count / 2) {
        if (columns[low + count / 2] < column) low += count / 2;
    }
    return low + (columns[low] < column);
}

template <class T>
struct Bits {
    static constexpr u64 SIGN = 1ull << (8 * sizeof(T) - 1);
    u64 bits = 0;

    DEVICE Bits(T value) { memcpy(&bits, &value, sizeof(T)); }
    DEVICE u64 magnitude() const { return bits & (SIGN - 1); }

    // As `rank_key` in ops-sparse.
    DEVICE u64 rank(const Filter& filter, bool by_magnitude) const {
        const u64 size = min(magnitude(), filter.nan_magnitude);
        if (by_magnitude) return size;
        return (bits & SIGN) && size < filter.nan_magnitude ? SIGN - size : SIGN + size;
    }
};

// Whether an entry passes by place and by value.
template <class T>
DEVICE bool keeps(const Filter& filter, u32 row, u32 column, T value, bool tests_mask) {
    const u32 diagonal = filter.first_row + row;
    if ((filter.skip_diagonal && column == diagonal) ||
        (filter.upper_triangle && column < diagonal))
        return false;
    const Bits<T> bits(value);
    if (bits.magnitude() < filter.least_magnitude || bits.rank(filter, false) < filter.least_rank)
        return false;
    if (!filter.mask_offsets || !tests_mask) return true;
    const Span mask(filter.mask_offsets, row);
    const u32 place = count_below(filter.mask_columns + mask.start, mask.length, column);
    return place < mask.length && filter.mask_columns[mask.start + place] == column;
}

template <class V>
struct Entry {
    u32 column;  // NONE for a gap, which only a filtered product may have
    V sum;
};

// Takes a row's entries in column order. Rows that `top_k` shortens go only to kernels with RANKS.
template <class T, u32 SIZE, bool RANKS>
struct RowWriter {
    using Threads = Team<SIZE>;
    const Problem& p;
    const Row row;
    const u64 start;
    u32 written = 0;

    DEVICE RowWriter(const Problem& p, Row row, u64 start) : p(p), row(row), start(start) {}
    DEVICE RowWriter(const Problem& p, Row row)
        : RowWriter(p, row, row.exists() && p.values ? p.offsets[row.index] : 0) {}

    // For a team within a warp: the writer of the team at `first_lane`, run by the whole warp.
    DEVICE RowWriter<T, 32, RANKS> for_warp(u32 first_lane) const {
        Row theirs;
        theirs.index = __shfl_sync(ALL_LANES, row.index, first_lane);
        return {p, theirs, __shfl_sync(ALL_LANES, start, first_lane)};
    }

    // Takes `entry(0)` to `entry(count - 1)`.
    template <class Source>
    DEVICE void append(u32 count, Source entry) {
        if (!p.filter.needs_count && (!RANKS || p.filter.top_k == NONE)) {
#pragma unroll 2
            for (u32 i = Threads::rank(); i < count; i += Threads::size()) {
                const auto [column, sum] = entry(i);
                store(written + i, {column, narrow<T>(p, sum)});
            }
            written += count;
            return;
        }
        // Where the row may overflow, what it holds competes with the newcomers.
        const bool contested = RANKS && p.values && u64(written) + count > p.filter.top_k;
        const u32 held = contested ? written : 0;
        const auto candidate = [&](u32 i) -> Rounded {
            if constexpr (RANKS) {
                if (i < held) return {p.columns[start + i], static_cast<T*>(p.values)[start + i]};
            }
            if (i - held >= count) return {NONE, T()};
            const auto [column, sum] = entry(i - held);
            const T value = narrow<T>(p, sum);
            const bool kept =
                column != NONE && (!p.filter.needs_count ||
                                   keeps(p.filter, row.index, column, value, !p.filter.mask_leads));
            return {kept ? column : NONE, value};
        };
        Cut cut = {};
        if (contested) {
            Threads::sync();
            cut = find_cut(held + count, candidate);
            written = 0;
        }
#pragma unroll 1
        for (u32 base = 0; base < held + count; base += Threads::size()) {
            const Rounded next = candidate(base + Threads::rank());
            bool kept = next.column != NONE;
            u32 total;
            if (contested) {
                const bool ties = kept && rank(next) == cut.rank;
                const u32 earlier_ties = Threads::scan(u32(ties), total);
                kept = ties ? earlier_ties < cut.ties : kept && rank(next) > cut.rank;
                cut.ties -= min(cut.ties, total);
                Threads::sync();
            }
            const u32 place = Threads::scan(u32(kept), total);
            if (kept && p.values) store(written + place, next);
            written += total;
        }
    }

    DEVICE void finish() const {
        if (!p.values && row.exists() && Threads::rank() == 0)
            p.lengths[row.index] = min(written, p.filter.top_k);
    }

private:
    struct Rounded {
        u32 column;
        T value;
    };

    // All that rank above `rank` stay, and the first `ties` of those that equal it.
    struct Cut {
        u64 rank;
        u32 ties;
    };

    DEVICE u64 rank(Rounded entry) const {
        return Bits<T>(entry.value).rank(p.filter, p.filter.by_magnitude);
    }

    // Settles the k-th rank from its top bit down, skipping the bits in which all candidates agree.
    template <class Candidate>
    DEVICE Cut find_cut(u32 count, Candidate candidate) const {
        const u32 k = p.filter.top_k;
        u64 least = 0, open_bits = 0, trial = 0;
        u32 above = 0;  // how many rank above anything that `least` can still become
        for (bool first = true;; first = false) {
            u64 ones = 0, zeros = 0;
            u32 reached = 0;
#pragma unroll 1
            for (u32 i = Threads::rank(); i < count; i += Threads::size()) {
                const Rounded next = candidate(i);
                if (next.column == NONE) continue;
                const u64 key = rank(next);
                ones |= key, zeros |= ~key, reached += key >= trial;
            }
            reached = Threads::sum(reached);
            if (reached == k || (first && reached < k)) return {trial, NONE};
            if (first) {
                zeros = Threads::any_bits(zeros);
                least = ~zeros, open_bits = Threads::any_bits(ones) & zeros;
            } else if (reached > k) {
                least = trial;
            } else {
                above = reached;
            }
            if (open_bits == 0) return {least, k - above};
            const u64 bit = 1ull << (63 - __clzll(open_bits));
            open_bits ^= bit, trial = least | bit;
        }
    }

    // Streaming stores leave the cache to b. A plan's repeat has its columns already.
    DEVICE void store(u32 place, Rounded entry) const {
        if (p.columns) __stcs(p.columns + start + place, entry.column);
        __stcs(static_cast<T*>(p.values) + start + place, entry.value);
    }
};

}  // namespace spgemm
