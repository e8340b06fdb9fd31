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
    using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;
    static constexpr Word SIGN = Word(1) << (8 * sizeof(T) - 1);
    Word bits = 0;

    DEVICE Bits(T value) { memcpy(&bits, &value, sizeof(T)); }
    DEVICE Word magnitude() const { return bits & (SIGN - 1); }

    // As `rank_key` in ops-sparse.
    DEVICE Word rank(const Filter& filter, bool by_magnitude) const {
        const Word nan = Word(filter.nan_magnitude), size = min(magnitude(), nan);
        if (by_magnitude) return size;
        return (bits & SIGN) && size < nan ? SIGN - size : SIGN + size;
    }
};

// What `top_k` compares.
template <class T>
DEVICE auto rank_of(const Filter& filter, T value) {
    return Bits<T>(value).rank(filter, filter.by_magnitude);
}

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

// Takes a row's entries in column order.
template <class T, u32 SIZE>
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
    DEVICE RowWriter<T, 32> for_warp(u32 first_lane) const {
        Row theirs;
        theirs.index = __shfl_sync(ALL_LANES, row.index, first_lane);
        return {p, theirs, __shfl_sync(ALL_LANES, start, first_lane)};
    }

    // Takes `entry(0)` to `entry(count - 1)`.
    template <class Source>
    DEVICE void append(u32 count, Source entry) {
        const bool overflows = u64(written) + count > p.filter.top_k;
        if (!p.filter.needs_count && !overflows) {
#pragma unroll 2
            for (u32 i = Threads::rank(); i < count; i += Threads::size()) {
                const auto [column, sum] = entry(i);
                store(written + i, {column, narrow<T>(p, sum)});
            }
            written += count;
            return;
        }
        // Where the row may overflow, what it holds competes with the newcomers.
        const bool contested = p.values && overflows;
        const u32 held = contested ? written : 0;
        const auto candidate = [&](u32 i) -> Rounded {
            if (i < held) return {p.columns[start + i], static_cast<T*>(p.values)[start + i]};
            if (i - held >= count) return {NONE, T()};
            const auto [column, sum] = entry(i - held);
            const T value = narrow<T>(p, sum);
            const bool kept =
                column != NONE && (!p.filter.needs_count ||
                                   keeps(p.filter, row.index, column, value, !p.filter.mask_leads));
            return {kept ? column : NONE, value};
        };
        Cut cut = {0, NONE};
        if (contested) {
            Threads::sync();
            cut = find_cut(held + count, candidate);
            written = 0;
        }
#pragma unroll 1
        for (u32 base = 0; base < held + count; base += Threads::size()) {
            const Rounded next = candidate(base + Threads::rank());
            const bool is_above = next.column != NONE && rank(next) > cut.rank;
            const bool ties = next.column != NONE && rank(next) == cut.rank;
            // One scan counts both kinds, the ties in its upper half.
            const auto staying = [&](u32 both) { return u16(both) + min(both >> 16, cut.ties); };
            u32 total;
            const u32 before = Threads::scan(u32(is_above | ties << 16), total);
            // The stores may overwrite what other lanes have just loaded.
            __syncwarp();
            if (p.values && (is_above || (ties && before >> 16 < cut.ties)))
                store(written + staying(before), next);
            written += staying(total);
            cut.ties -= min(cut.ties, total >> 16);
        }
    }

    DEVICE void finish() const {
        if (!p.values && row.exists() && Threads::rank() == 0)
            p.lengths[row.index] = min(written, p.filter.top_k);
    }

  private:
    using Rank = typename Bits<T>::Word;

    struct Rounded {
        u32 column;
        T value;
    };

    // All that rank above `rank` stay, and the first `ties` of those that equal it.
    struct Cut {
        Rank rank;
        u32 ties;
    };

    DEVICE Rank rank(Rounded entry) const { return rank_of(p.filter, entry.value); }

    // Settles the k-th rank from its top bit down, skipping the bits in which all candidates agree.
    // Each thread keeps its best few in registers, and looks at the others again only if they may
    // decide a bit.
    template <class Candidate>
    DEVICE Cut find_cut(u32 count, Candidate candidate) const {
        const auto for_each_rank = [&](auto visit) {
#pragma unroll 1
            for (u32 i = Threads::rank(); i < count; i += Threads::size()) {
                if (const Rounded next = candidate(i); next.column != NONE) visit(rank(next));
            }
        };
        constexpr u32 FEW = 3;
        const u32 k = p.filter.top_k;
        Rank best[FEW] = {}, ones = 0, zeros = 0;
        u32 own = 0;
        for_each_rank([&](Rank key) {
            ones |= key, zeros |= ~key, own++;
#pragma unroll
            for (Rank& held : best) {
                const Rank lower = min(held, key);
                held = max(held, key), key = lower;
            }
        });
        if (Threads::sum(own) <= k) return {0, NONE};

        zeros = Threads::any_bits(zeros);
        Rank least = ~zeros;
        u32 above = 0;  // how many rank above anything that `least` can still become
#pragma unroll 1
        for (Rank open_bits = Threads::any_bits(ones) & zeros; open_bits != 0;) {
            const Rank bit = Rank(1) << (63 - __clzll(open_bits)), trial = least | bit;
            open_bits ^= bit;
            u32 seen = 0;
#pragma unroll
            for (const Rank held : best) seen += held >= trial;
            const bool has_more = seen == FEW && own > FEW;
            const u32 both = Threads::sum(seen | u32(has_more) << 16);
            u32 reached = u16(both);
            if (reached <= k && both >> 16) {
                if (has_more) seen = 0, for_each_rank([&](Rank key) { seen += key >= trial; });
                reached = Threads::sum(seen);
            }
            if (reached == k) return {trial, NONE};
            if (reached > k) least = trial;
            else above = reached;
        }
        return {least, k - above};
    }

    // Streaming stores leave the cache to b. A plan's repeat has its columns already.
    DEVICE void store(u32 place, Rounded entry) const {
        if (p.columns) __stcs(p.columns + start + place, entry.column);
        __stcs(static_cast<T*>(p.values) + start + place, entry.value);
    }
};

}  // namespace spgemm
