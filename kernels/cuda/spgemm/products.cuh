// Walks the products of a row in a's order, one per lane, however long the rows of b are.
//
// The team loads one entry of a per thread. Each names a segment of b, and a scan lays the segments
// end to end. A warp then takes 32 consecutive products a step: one vote marks where segments start
// among them, and a population count tells each lane its own. Loads of several steps fly together.
#pragma once

#include "spgemm/team.cuh"

namespace spgemm {

// A range of columns, both ends included.
struct Window {
    u32 first, last;
    bool clips;  // false if it is known to hold the whole row

    static DEVICE Window whole(Profile row) { return {row.first, row.last, false}; }
    DEVICE u32 span() const { return last - first + 1; }
};

// The entries of b that one entry of a meets inside a window.
struct Segment {
    u64 start = 0;
    u32 length = 0;
    u32 beyond = 0;  // entries of the row after the window

    Segment() = default;
    DEVICE Segment(const Problem& p, u64 entry, Window window = {}) {
        const u64* offsets = p.b.offsets + __ldg(p.a.columns + entry);
        start = __ldg(offsets);
        length = u32(__ldg(offsets + 1) - start);
        if (!window.clips || length == 0) return;
        // Two binary searches side by side, so that their loads overlap.
        const u32* columns = p.b.columns + start;
        u32 from = 0, to = 0;
        for (u32 left = length; left > 1; left -= left / 2) {
            const u32 half = left / 2;
            const u32 at_from = __ldg(columns + from + half), at_to = __ldg(columns + to + half);
            if (at_from < window.first) from += half;
            if (at_to <= window.last) to += half;
        }
        from += __ldg(columns + from) < window.first;
        to += __ldg(columns + to) <= window.last;
        start += from;
        beyond = length - to;
        length = to - from;
    }
};

// One thread's share of STEPS steps.
template <class V, u32 STEPS>
struct Batch {
    u32 columns[STEPS];  // NONE past the end
    V values[STEPS];
    u32 segments[STEPS];  // counted from the warp's first; columns within one are distinct
    u32 segment_count;    // of this warp
    u32 position;         // of step 0 among the window's products; a step is Team::LANES long
    u32 busy_warps;
};

// In place of an element type, where only columns matter.
struct Pattern {};

template <class T, u32 SIZE>
class Products {
    using Threads = Team<SIZE>;
    using V = Accumulator<T>;
    static constexpr u32 LANES = Threads::LANES;
    static constexpr bool HAS_VALUES = !std::is_same_v<T, Pattern>;

    struct Place {
        u64 origin;  // plus a product's number gives its entry of b
    };
    struct alignas(16) PlaceAndFactor : Place {
        V factor;
    };

public:
    struct Shared {
        std::conditional_t<HAS_VALUES, PlaceAndFactor, Place> segments[SIZE];
        u32 starts[SIZE + LANES];  // NONE after the last segment
    };

    DEVICE Products(const Problem& p, Shared& shared, Row row) : p(p), shared(shared), row(row) {}

    // Calls `visit` in all threads for each batch, and returns the number of products, of which
    // SIZE entries of a must give fewer than 2^31. The team syncs before the first visit.
    template <u32 STEPS, bool VALUES = HAS_VALUES, class Visit>
    DEVICE u32 for_each(Window window, Visit visit) {
        u32 done = 0;
        const u32 rounds = Threads::in_step(row.length / SIZE + (row.length % SIZE != 0));
        for (u32 round = 0; round < rounds; round++) {
            if (holds_row && !window.clips) Threads::sync();
            else load(round * SIZE + Threads::rank(), window);
            holds_row = rounds == 1 && !window.clips;
            const u32 limit = Threads::in_step(loaded);
            for (u32 base = 0; base < limit; base += SIZE * STEPS) {
                Batch<V, STEPS> batch;
                fetch<STEPS, VALUES>(base, limit, batch);
                batch.position += done;
                visit(batch);
            }
            done += loaded;
        }
        return done;
    }

private:
    const Problem& p;
    Shared& shared;
    const Row row;
    u32 loaded = 0;  // products
    bool holds_row = false;

    DEVICE void load(u32 entry, Window window) {
        Segment segment;
        V factor = 0;
        if (entry < row.length) {
            if constexpr (HAS_VALUES) {
                factor = widen(__ldg(static_cast<const T*>(p.a.values) + row.start + entry));
            }
            segment = Segment(p, row.start + entry, window);
        }
        // Empty segments are left out, so that no two start at the same product.
        const bool present = segment.length != 0;
        u32 start, index, count;
        if constexpr (Threads::IS_BLOCK) {
            u64 totals;
            const u64 before = Threads::scan(u64(present) << 32 | segment.length, totals);
            start = u32(before), index = before >> 32, loaded = u32(totals), count = totals >> 32;
        } else {
            const u32 others = Threads::own_bits(__ballot_sync(ALL_LANES, present));
            start = Threads::scan(segment.length, loaded);
            index = __popc(others & ((1u << Threads::rank()) - 1)), count = __popc(others);
            __syncwarp();
        }
        if (present) {
            shared.starts[index] = start;
            shared.segments[index].origin = segment.start - start;
            if constexpr (HAS_VALUES) shared.segments[index].factor = factor;
        }
        if (Threads::rank() >= count) shared.starts[Threads::rank()] = NONE;
        if (Threads::rank() < LANES) shared.starts[SIZE + Threads::rank()] = NONE;
        Threads::sync();
    }

    // The segment of the product before `product`, or 0.
    DEVICE u32 segment_before(u32 product) const {
        const auto passed = [&](u32 segment) {
            return __popc(Threads::own_bits(__ballot_sync(ALL_LANES, shared.starts[segment] < product)));
        };
        const u32 coarse = Threads::IS_BLOCK ? passed((lane() + 1) * Threads::WARPS) * Threads::WARPS : 0;
        return coarse + passed(coarse + 1 + lane() % LANES);
    }

    template <u32 STEPS, bool VALUES>
    DEVICE void fetch(u32 base, u32 limit, Batch<V, STEPS>& batch) const {
        const u32 place = lane() % LANES;
        batch.busy_warps = min(Threads::WARPS, (limit - base - 1) / (LANES * STEPS) + 1);
        if constexpr (Threads::IS_BLOCK) base += warp() * LANES * STEPS;
        batch.position = base + place;
        const u32 first = base == 0 ? 0 : segment_before(base);
        u32 current = first;
        T right[STEPS] = {};
#pragma unroll
        for (u32 step = 0; step < STEPS; step++, base += LANES) {
            batch.columns[step] = NONE;
            batch.segments[step] = 0;
            if (base >= limit) continue;
            const u32 ahead = shared.starts[current + 1 + place] - base;
            const u32 bit = ahead < LANES ? 1u << (ahead + lane() - place) : 0;
            const u32 starts = Threads::own_bits(__reduce_or_sync(ALL_LANES, bit));
            const u32 own = current + __popc(starts << (31 - place));
            current += __popc(starts);
            batch.segments[step] = own - first;
            if (base + place < loaded) {
                const u64 entry = shared.segments[own].origin + (base + place);
                batch.columns[step] = __ldg(p.b.columns + entry);
                if constexpr (VALUES) right[step] = __ldg(static_cast<const T*>(p.b.values) + entry);
            }
        }
        batch.segment_count = current - first + 1;
        if constexpr (VALUES) {
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                const V factor = shared.segments[first + batch.segments[step]].factor;
                batch.values[step] = Semiring::multiply(factor, widen(right[step]));
            }
        }
    }
};

// Cuts a row of any size into rising windows, each with at most `max_products` products or at most
// `max_span` columns, and calls `visit(window, products)` for each. The width of the next window is
// guessed from the density of the last, and gaps are skipped.
template <u32 SIZE, class Visit>
DEVICE void for_each_window(const Problem& p, Row row, Profile profile, u32 max_products,
                            u32 max_span, Visit visit) {
    using Threads = Team<SIZE>;
    Window window = Window::whole(profile);
    u64 products = profile.products;
    u32 next = NONE;
    for (;;) {
        const bool fits = products <= max_products || window.span() <= max_span;
        if (fits) {
            visit(window, u32(min(products, u64(NONE))));
            if (next == NONE) return;
        }
        const float growth = fminf(0.75f * max_products / float(products), fits ? 8.0f : 0.5f);
        const u64 span = max(u64(growth * window.span()), u64(max_span));
        if (fits) window.first = next;
        window.last = u32(min(window.first + span - 1, u64(profile.last)));
        window.clips = true;

        products = 0, next = NONE;
        for (u64 entry = Threads::rank(); entry < row.length; entry += SIZE) {
            const Segment segment(p, row.start + entry, window);
            products += segment.length;
            if (segment.beyond) next = min(next, __ldg(p.b.columns + segment.start + segment.length));
        }
        products = Threads::sum(products), next = Threads::least(next);
    }
}

}  // namespace spgemm
