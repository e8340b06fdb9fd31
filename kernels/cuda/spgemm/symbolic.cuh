// The symbolic phase: how many entries each row has, and which accumulator suits it.
//
// `analyze` finds each row's products and column span, counts the shortest rows on the spot, and
// queues the others by size. `count` gives each queued row to 8 lanes, a warp or a block, which put
// its columns in a set: a bitmap where the span fits, else a hash table.
#pragma once

#include "spgemm/accumulate.cuh"
#include "spgemm/merge.cuh"

namespace spgemm {

constexpr u32 SYMBOLIC_THREADS = 256;
// The longest rows of a that one thread, and one warp, profiles. Longer ones wait for a block.
constexpr u32 THREAD_PROFILES = 32, WARP_PROFILES = 256;
// Rows with more work than this are counted first.
constexpr u32 LONG_WORK = 1 << 14;
// Words of a column set, for each thread of its team.
constexpr u32 SET_WORDS = 32;
// A set takes any products within this span, or this many products within any span.
template <u32 SIZE>
constexpr u32 SET_SPAN = SIZE * SET_WORDS * 32;
template <u32 SIZE>
constexpr u32 SET_PRODUCTS = SIZE * SET_WORDS * 3 / 4;

// Two queues grow towards each other in each half of the lists.
DEVICE u32& queue_slot(const Problem& p, u32 queue, u32 place) {
    return p.lists[u64(queue / 2) * p.list_capacity +
                   (queue % 2 ? p.list_capacity - 1 - place : place)];
}

// A team of 1 is a thread on its own.
template <u32 SIZE>
DEVICE Profile profile_row(const Problem& p, Row row) {
    using Threads = Team<SIZE>;
    constexpr u32 IN_FLIGHT = 8;
    u64 products = 0;
    u32 first = NONE, last = 0;
#pragma unroll 1
    for (u64 base = Threads::rank(); base < row.length; base += IN_FLIGHT * SIZE) {
        const u32 left = row.length - u32(base);
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            const Segment segment(p, row.start + base + i * SIZE, i * SIZE < left);
            const u32* columns = p.b.columns + segment.start;
            u32 low = NONE, high = 0;
            load_if(segment.length != 0, columns, low);
            load_if(segment.length != 0, columns + segment.length - 1, high);
            products += segment.length, first = min(first, low), last = max(last, high);
        }
    }
    if constexpr (SIZE > 1) {
        products = Threads::sum(products);
        first = Threads::least(first);
        last = ~Threads::least(~last);
    }
    return {u32(min(products, u64(NONE))), first, last, 0};
}

// Leaves a row to giants.cuh. The host sees from the count if the list overflows.
DEVICE void set_aside(const Problem& p, Row row) {
    p.bins[row.index] = Empty, p.lengths[row.index] = 0, p.profiles[row.index] = {};
    const u32 place = atomicAdd(&p.counters->giants, 1);
    if (place < MAX_PIECES) p.pieces[place] = {row.index, row.length};
}

// Every lane of the warp calls this, with a row or without.
DEVICE void enqueue(const Problem& p, Row row, Profile profile) {
    u32 queue = QUEUES;
    // The mask's row bounds the entries, so there is nothing to count.
    if (row.exists() && p.filter.mask_leads) {
        profile.entries = Span(p.filter.mask_offsets, row.index).length;
        if (profile.entries == 0) profile.products = 0;
    }
    if (row.length > p.giant_terms && profile.products != 0) set_aside(p, row), row = Row();
    if (row.exists()) {
        p.bins[row.index] = profile.products == 0 ? Empty : Undecided, p.lengths[row.index] = 0;
        if (profile.products != 0) p.profiles[row.index] = profile;
    }
    if (row.exists() && profile.products != 0 && profile.entries == 0) {
        const u32 work = estimate_work(row.length, profile);
        const bool fits_warp = work <= SET_PRODUCTS<32> || profile.span() <= SET_SPAN<32>;
        if (row.length > WARP_PROFILES || work > LONG_WORK) queue = LongRows;
        else if (work <= 128 && row.length <= 16) queue = ShortRows;
        else queue = work <= p.count_limit && fits_warp ? WarpRows : BlockRows;
    }
    const u32 products = Team<32>::sum(row.exists() ? min(profile.products, 1u << 26) : 0);
    if (lane() == 0 && products != 0) atomicAdd(&p.counters->products, u64(products));
    const u32 peers = __match_any_sync(ALL_LANES, queue), leader = __ffs(peers) - 1;
    u32 place = 0;
    if (queue != QUEUES && lane() == leader)
        place = atomicAdd(&p.counters->queued[queue], __popc(peers));
    place = __shfl_sync(ALL_LANES, place, leader) + __popc(peers & lanes_below());
    if (queue != QUEUES) queue_slot(p, queue, place) = row.index;
}

// Long rows tend to be neighbours, so each warp looks for them among rows far apart.
DEVICE void analyze_long_rows(const Problem& p) {
    const u64 stride = p.lead_blocks * (SYMBOLIC_THREADS / 32) - 1;
    const u32 own = blockIdx.x * (SYMBOLIC_THREADS / 32) + warp();
    if (own == stride) return;
    for (u64 base = own; base < p.rows; base += 32 * stride) {
        const u64 index = base + lane() * stride;
        Row row = index < p.rows ? Row(p, u32(index)) : Row();
        if (row.length <= THREAD_PROFILES) row = Row();
        if (!__any_sync(ALL_LANES, row.exists())) continue;
        // A guess, for rows that wait for a block.
        Profile profile = {64 * min(row.length, 1u << 20), 0, 0, 0};
        u32 waiting = __ballot_sync(ALL_LANES, row.exists() && row.length <= WARP_PROFILES);
        for (; waiting; waiting &= waiting - 1) {
            const u32 owner = __ffs(waiting) - 1;
            const Profile found = profile_row<32>(p, Row(p, u32(base + owner * stride)));
            if (lane() == owner) profile = found;
        }
        enqueue(p, row, profile);
    }
}

DEVICE void analyze_short_rows(const Problem& p) {
    const u64 index = u64(blockIdx.x - p.lead_blocks) * SYMBOLIC_THREADS + threadIdx.x;
    Row row = index < p.rows ? Row(p, u32(index)) : Row();
    if (row.length > THREAD_PROFILES) row = Row();
    Profile profile = {0, 0, p.width - 1, 0};
    const bool few_ways = row.exists() && row.length <= MERGE_WAYS;
    with_ways(few_ways ? row.length : 0, [&](auto ways) {
        Cursors<decltype(ways)::value> cursors(p, few_ways ? row : Row());
        profile.products = u32(min(cursors.products, u64(NONE)));
        // Where neighbouring rows read neighbouring parts of b, as in meshes, longer merges pay.
        const u32 step = cursors.places[0] - __shfl_up_sync(ALL_LANES, cursors.places[0], 1);
        const bool is_regular = __popc(__ballot_sync(ALL_LANES, step - 1 < 16)) >= 24;
        if (profile.products > (is_regular && p.merge_limit != 0 ? 64 : p.merge_limit)) return;
        cursors.start(p);
        for (u32 column; (column = cursors.least()) != NONE; profile.entries++)
            cursors.pass(p, column);
    });
    __syncwarp();
    const u32 length = min(profile.entries, p.filter.top_k);
    // A merge selects by rank only among the entries that it stages.
    const bool merges = length == profile.entries || length < MERGE_DEPTH;
    if (profile.entries != 0 && merges && p.algorithm == Algorithm::Auto) {
        p.bins[row.index] = Merge, p.lengths[row.index] = length;
        row = Row();
    } else if (row.exists() && profile.entries == 0) {
        // The span costs two more loads for each entry, and short rows can do without.
        const bool needs_span = profile.products > 128 || !packs(p.width, 512);
        if (!few_ways || needs_span) profile = profile_row<1>(p, row);
    }
    if (__any_sync(ALL_LANES, row.exists())) enqueue(p, row, profile);
}

DEVICE void analyze(const Problem& p) {
    if (blockIdx.x < p.lead_blocks) analyze_long_rows(p);
    else analyze_short_rows(p);
}

template <u32 SIZE>
struct ColumnSet {
    typename Products<Pattern, SIZE>::Shared products;
    alignas(16) u32 words[SIZE * SET_WORDS];

    // This thread's share of the distinct columns in a window that the set takes.
    DEVICE u32 count(const Problem& p, Row row, Window window, u32 product_count) {
        constexpr u32 STEPS = 8, MAX_WORDS = SIZE * SET_WORDS;
        const u32 hash_words = min(5 * min(product_count, MAX_WORDS), MAX_WORDS);
        const u32 bitmap_words = (window.span() - 1) / 32 + 1;
        // Marking is cheaper than probing, which pays for clearing a few more words.
        const bool is_bitmap =
            __all_sync(ALL_LANES, bitmap_words <= min(3 * hash_words, MAX_WORDS));
        const u32 bits = 32 - __clz(max(is_bitmap ? bitmap_words : hash_words, 32u) - 1);
        Team<SIZE>::sync();
        Team<SIZE>::fill(words, 1 << bits, is_bitmap ? 0 : NONE);

        u32 distinct = 0;
        Products<Pattern, SIZE>(p, &products, row)
            .template for_each<STEPS>(window, [&](const auto& batch) {
                if (!is_bitmap) {
                    u32 slots[STEPS];
                    distinct += insert(words, bits, batch.columns, slots);
                    return;
                }
#pragma unroll
                for (const u32 column : batch.columns) {
                    // Neighbouring columns go to different words, so their atomics do not queue.
                    const u32 offset = column == NONE ? lane() : column - window.first;
                    const u32 bit = column == NONE ? 0 : 1u << (offset >> bits);
                    distinct += (~atomicOr(words + (offset & ((1 << bits) - 1)), bit) & bit) != 0;
                }
            });
        return distinct;
    }
};

DEVICE void count_heavy_rows(const Problem& p, ColumnSet<SYMBOLIC_THREADS>& set) {
    constexpr u32 SIZE = SYMBOLIC_THREADS;
    __shared__ u32 ticket;
    const u32 longest = p.counters->queued[LongRows];
    const u32 total = longest + p.counters->queued[BlockRows];
    for (u32 place = blockIdx.x; place < total; place = ticket) {
        u32 next = 0;
        if (threadIdx.x == 0) next = atomicAdd(&p.counters->heavy_taken, 1);
        const Row row(p, place < longest ? queue_slot(p, LongRows, place)
                                         : queue_slot(p, BlockRows, place - longest));
        Profile profile =
            row.length > WARP_PROFILES ? profile_row<SIZE>(p, row) : p.profiles[row.index];
        // Skewed operands have more products than the host could tell.
        const bool is_giant =
            profile.products > p.giant_products && profile.products > p.counters->products / 24;
        u32 distinct = 0;
        if (is_giant) __syncthreads();
        else
            for_each_window<SIZE>(
                p, row, profile, SET_PRODUCTS<SIZE>, SET_SPAN<SIZE>,
                [&](Window window, u32 count) { distinct += set.count(p, row, window, count); });
        if (threadIdx.x == 0) ticket = p.lead_blocks + next;
        profile.entries = Team<SIZE>::sum(distinct);
        if (threadIdx.x == 0 && is_giant) set_aside(p, row);
        else if (threadIdx.x == 0) p.profiles[row.index] = profile;
    }
}

template <u32 SIZE>
DEVICE void count_light_rows(const Problem& p, Queue queue, ColumnSet<SIZE>& set) {
    constexpr u32 TEAMS = SYMBOLIC_THREADS / SIZE;
    const u32 total = p.counters->queued[queue];
    const u64 stride = (gridDim.x - p.lead_blocks) * TEAMS;
    for (u64 base = (blockIdx.x - p.lead_blocks) * TEAMS + warp() * (32 / SIZE); base < total;
         base += stride) {
        const u64 place = base + (SIZE == 32 ? 0 : lane() / SIZE);
        const Row row = place < total ? Row(p, queue_slot(p, queue, u32(place))) : Row();
        const Profile profile = row.exists() ? p.profiles[row.index] : Profile{};
        const u32 entries =
            Team<SIZE>::sum(set.count(p, row, Window::whole(profile), profile.products));
        if (row.exists() && Team<SIZE>::rank() == 0) p.profiles[row.index].entries = entries;
    }
}

DEVICE void count(const Problem& p) {
    union WarpSets {
        ColumnSet<32> whole;
        ColumnSet<8> quarters[4];
    };
    __shared__ union {
        ColumnSet<SYMBOLIC_THREADS> block;
        WarpSets warps[SYMBOLIC_THREADS / 32];
    } sets;
    if (blockIdx.x < p.lead_blocks) return count_heavy_rows(p, sets.block);
    count_light_rows(p, WarpRows, sets.warps[warp()].whole);
    count_light_rows(p, ShortRows, sets.warps[warp()].quarters[lane() / 8]);
}

}  // namespace spgemm
