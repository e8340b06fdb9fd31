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

    DEVICE bool operator==(const Window& other) const {
        return first == other.first && last == other.last;
    }
    static DEVICE Window whole(Profile row) { return {row.first, row.last, false}; }
    DEVICE u32 span() const { return last - first + 1; }
};

// The entries of b that one entry of a meets inside a window.
struct Segment {
    u64 start = 0;
    u32 length = 0;
    u32 beyond = 0;  // entries of the row after the window

    // Empty unless `exists`.
    DEVICE Segment(const Problem& p, u64 entry, bool exists, Window window = {}) {
        u32 row = 0, end = 0;
        load_if(exists, p.a.columns + entry, row);
        load_if(exists, p.b.offsets + row, start);
        load_if(exists, reinterpret_cast<const u32*>(p.b.offsets + row + 1), end);
        length = end - u32(start);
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
    u32 segments[STEPS];    // the columns of one segment are distinct
    u32 bounds[STEPS + 1];  // the warp's steps span the segments bounds[step..step + 1]
    u32 position;           // of step 0 among the window's products; a step is Team::LANES long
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
        const u32* origin;  // indexed by a product's number, gives its column
    };
    struct alignas(16) PlaceAndFactor : Place {
        V factor;
    };

    using Record = std::conditional_t<HAS_VALUES, PlaceAndFactor, Place>;

  public:
    // A record for each thread. A block then lists where its segments start, and NONE after the
    // last.
    static constexpr DEVICE u32 shared_bytes(u32 size) {
        return size * sizeof(Record) + (Threads::IS_BLOCK ? (size + 64) * sizeof(u32) : 0);
    }
    struct alignas(16) Shared {
        u8 bytes[shared_bytes(SIZE)];
    };

    DEVICE Products(const Problem& p, void* shared, Row row)
        : p(p), records(static_cast<Record*>(shared)), row(row) {}

    // Calls `visit` in all threads for each batch, and returns the number of products, of which
    // a team's load of entries must give fewer than 2^31. The team syncs before the first visit.
    template <u32 STEPS, bool VALUES = HAS_VALUES, class Visit>
    DEVICE u32 for_each(Window window, Visit visit) {
        const u32 size = Threads::size(), length = Threads::in_step(row.length);
        const u32 warp_start = Threads::IS_BLOCK ? warp() * 32 * STEPS : 0;
        u32 done = 0;
#pragma unroll 1
        for (u32 left = length; left > 0; left -= min(left, size)) {
            if (holds_row && window == held) Threads::sync();
            else load(length - left + Threads::rank(), window);
            holds_row = SIZE == ANY_BLOCK && length <= size, held = window;
            const u32 limit = Threads::in_step(loaded);
#pragma unroll 1
            for (u32 base = 0; base < limit; base += size * STEPS) {
                Batch<V, STEPS> batch;
                fetch<STEPS, VALUES>(base + warp_start, batch);
                batch.position += done;
                visit(batch);
            }
            done += loaded;
        }
        return done;
    }

  private:
    const Problem& p;
    Record* const records;
    const Row row;
    u32 loaded = 0;     // products
    u32 own_start = 0;  // within a warp, where this lane's segment starts; NONE for the first
    // A second walk over the same window reuses the segments, if one load took them all.
    bool holds_row = false;
    Window held = {};

    DEVICE u32* starts() const { return reinterpret_cast<u32*>(records + Threads::size()); }

    DEVICE void load(u32 entry, Window window) {
        const bool exists = entry < row.length;
        T left = {};
        if constexpr (HAS_VALUES)
            load_if(exists, static_cast<const T*>(p.a.values) + row.start + entry, left);
        const Segment segment(p, row.start + entry, exists, window);
        // Empty segments are left out, so that no two start at the same product.
        const bool present = segment.length != 0;
        const u32 others = __ballot_sync(ALL_LANES, present) & Threads::own_lanes();
        u32 start = Team<LANES>::scan(segment.length, loaded),
            index = __popc(others & lanes_below());
        if constexpr (Threads::IS_BLOCK) {
            const uint2 of_warp =
                Threads::from_each_warp(uint2{loaded, u32(__popc(others))}, uint2{0, 0});
            const bool earlier = lane() < threadIdx.x / 32;
            start += Team<32>::sum(earlier ? of_warp.x : 0),
                index += Team<32>::sum(earlier ? of_warp.y : 0);
            loaded = Team<32>::sum(of_warp.x);
            if (Threads::rank() >= Team<32>::sum(of_warp.y)) starts()[Threads::rank()] = NONE;
            if (Threads::rank() < 32)
                starts()[Threads::size() + lane()] = starts()[Threads::size() + 32 + lane()] = NONE;
            if (present) starts()[index] = start;
        } else {
            own_start = present && index > 0 ? start : NONE;
            __syncwarp();
        }
        Record record;
        record.origin = p.b.columns + segment.start - start;
        if constexpr (HAS_VALUES) record.factor = widen(p, left);
        if (present) records[index] = record;
        Threads::sync();
    }

    // Sets, in the mask of each step, the lanes whose product starts a segment.
    template <u32 STEPS>
    static DEVICE void mark_starts(u32 ahead, u32 (&masks)[STEPS]) {
        const u32 bit = 1u << (ahead % LANES + (lane() & ~(LANES - 1)));
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            masks[step] |= __reduce_or_sync(ALL_LANES, ahead / LANES == step ? bit : 0);
        }
    }

    // Fills `masks`, and returns the segment of the product before `base`, or 0.
    template <u32 STEPS>
    DEVICE u32 find_starts(u32 base, u32 (&masks)[STEPS]) const {
        const auto passed = [&](u32 start) {
            return __popc(__ballot_sync(ALL_LANES, start < base) & Threads::own_lanes());
        };
        if constexpr (Threads::IS_BLOCK) {
            u32 first = passed(starts()[(lane() + 1) * Threads::warps()]) * Threads::warps();
            first += passed(starts()[first + 1 + lane()]);
#pragma unroll 1
            for (u32 segment = first + 1 + lane();; segment += 32) {
                const u32 ahead = starts()[segment] - base;
                mark_starts(ahead, masks);
                if (__any_sync(ALL_LANES, ahead >= 32 * STEPS)) return first;
            }
        } else {
            mark_starts(own_start - base, masks);
            return passed(own_start);
        }
    }

    // Goes from one address to the other, which takes fewer instructions than through an index.
    DEVICE const T* value_beside(const u32* column) const {
        const auto scaled = [](const u32* address) {
            return sizeof(T) == 2 ? u64(address) / 2 : u64(address) * (sizeof(T) / 4);
        };
        u64 shift = u64(p.b.values) - scaled(p.b.columns);
        asm("" : "+l"(shift));  // keeps the compiler from undoing this
        return reinterpret_cast<const T*>(scaled(column) + shift);
    }

    // Free of branches, so that the steps overlap.
    template <u32 STEPS, bool VALUES>
    DEVICE void fetch(u32 base, Batch<V, STEPS>& batch) const {
        u32 masks[STEPS] = {};
        batch.bounds[0] = find_starts(base, masks);
        batch.position = base + lane() % LANES;
        const int left = int(loaded - batch.position);
        const u32 up_to_own = ((2u << lane()) - 1) & Threads::own_lanes();
        T right[STEPS] = {};
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            batch.segments[step] = batch.bounds[step] + __popc(masks[step] & up_to_own);
            batch.bounds[step + 1] =
                batch.bounds[step] + __popc(masks[step] & Threads::own_lanes());
            const u32* column = records[batch.segments[step]].origin + batch.position;
            const bool exists = int(step * LANES) < left;
            batch.columns[step] = NONE;
            load_if(exists, column + step * LANES, batch.columns[step]);
            if constexpr (VALUES) load_if(exists, value_beside(column) + step * LANES, right[step]);
        }
        if constexpr (VALUES) {
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                batch.values[step] =
                    Semiring::multiply(records[batch.segments[step]].factor, widen(p, right[step]));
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
            const Segment segment(p, row.start + entry, true, window);
            products += segment.length;
            if (segment.beyond)
                next = min(next, __ldg(p.b.columns + segment.start + segment.length));
        }
        products = Threads::sum(products), next = Threads::least(next);
    }
}

}  // namespace spgemm
