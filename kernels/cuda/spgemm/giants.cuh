// Rows that are too much for one block: expand, sort and compress on the whole device.
//
// The host cuts such rows into pieces by column and takes as many at a time as its budget holds.
// Their products are numbered in a's order, in tiles of SORT_THREADS entries of a, and sorted by
// piece and column. A run of equal keys is an entry. The sort needs no values, so it serves both
// phases and a plan's repeats: they only list the products' values and add up the runs.
#pragma once

#include "spgemm/filter.cuh"
#include "spgemm/products.cuh"
#include "spgemm/radix.cuh"

namespace spgemm {

// Sorted items are summed ahead in aligned groups of this many, for the longest runs.
constexpr u32 GROUP = 256;

// Mirrored in backend-cuda/src/spgemm/giants.rs.
struct Giants {
    Problem p;
    Radix radix;  // once the items are sorted, `spare` holds the products' values
    Piece* pieces;
    u32* tile_products;  // null while the host only measures the pieces
    void* group_sums;
    u32 piece_count, tiles;

    // The last piece whose `start` is at most `place`.
    DEVICE Piece& piece_at(u32 Piece::* start, u32 place) const {
        u32 found = 0;
#pragma unroll 1
        for (u32 left = piece_count; left > 1; left -= left / 2) {
            if (pieces[found + left / 2].*start <= place) found += left / 2;
        }
        return pieces[found];
    }
};

// One entry of a for each thread.
struct Tile {
    Piece& piece;
    const u32 first_term;
    const u64 start;  // in a
    const Segment segment;

    DEVICE Tile(const Giants& g, u32 tile)
        : piece(g.piece_at(&Piece::first_tile, tile)),
          first_term((tile - piece.first_tile) * SORT_THREADS),
          start(g.p.a.offsets[piece.row] + first_term),
          segment(g.p, start + threadIdx.x, threadIdx.x < piece.terms - first_term,
                  {piece.first, piece.last, piece.clips != 0}) {}
};

// A block for each tile.
DEVICE void measure_tiles(const Giants& g) {
    const Tile tile(g, blockIdx.x);
    const u32 length = tile.segment.length;
    const u64 products = Sorters::sum(u64(length));
    if (g.tile_products) {
        if (threadIdx.x == 0) g.tile_products[blockIdx.x] = u32(products);
        return;
    }
    const u32* columns = g.p.b.columns + tile.segment.start;
    const u32 least = Sorters::least(length ? columns[0] : NONE);
    const u32 greatest = ~Sorters::least(length ? ~columns[length - 1] : NONE);
    if (threadIdx.x != 0) return;
    atomicAdd(&tile.piece.products, products);
    atomicMin(&tile.piece.least, least), atomicMax(&tile.piece.greatest, greatest);
}

// Calls `visit(product, piece, entry of a, entry of b)` for this block's stretch of the products.
template <class Visit>
DEVICE void for_each_product(const Giants& g, Visit visit) {
    __shared__ u32 starts[SORT_THREADS];
    __shared__ u64 origins[SORT_THREADS];
    __shared__ uint2 found;
    const Stretch own(g.radix.length);
    if (own.from == own.to) return;
    for (u32 tile = threadIdx.x, passed = 0, total; passed <= own.from; tile += SORT_THREADS) {
        const u32 products = tile < g.tiles ? g.tile_products[tile] : 0;
        const u32 start = passed + Sorters::scan(products, total);
        if (start <= own.from && own.from < start + products) found = {tile, start};
        passed += total;
    }
    __syncthreads();
    for (u32 index = found.x, start = found.y, products; start < own.to; index++) {
        if (g.tile_products[index] == 0) continue;
        const Tile tile(g, index);
        starts[threadIdx.x] = start + Sorters::scan(tile.segment.length, products);
        origins[threadIdx.x] = tile.segment.start;
        __syncthreads();
        const u32 end = min(start + products, own.to);
#pragma unroll 2
        for (u32 i = max(start, own.from) + threadIdx.x; i < end; i += SORT_THREADS) {
            u32 term = 0;
#pragma unroll
            for (u32 step = SORT_THREADS / 2; step > 0; step /= 2)
                term += starts[term + step] <= i ? step : 0;
            visit(i, tile.piece, tile.start + term, origins[term] + (i - starts[term]));
        }
        start += products;
    }
}

DEVICE void list_keys(const Giants& g) {
    for_each_product(g, [&](u32 product, const Piece& piece, u64, u64 right) {
        g.radix.items[product] = {piece.first_key + (__ldg(g.p.b.columns + right) - piece.first),
                                  product};
    });
}

// A thread for each piece. The pieces of a row come in order, and never two at a time.
DEVICE void count_pieces(const Giants& g) {
    if (threadIdx.x >= g.piece_count) return;
    Piece& piece = g.pieces[threadIdx.x];
    const auto runs_before = [&](u32 product) {
        return count_below(g.radix.run_starts(), g.radix.runs[0], product);
    };
    piece.first_run = runs_before(piece.first_product);
    piece.entries = runs_before(piece.first_product + u32(piece.products)) - piece.first_run;
    u32& of_row = g.p.profiles[piece.row].entries;
    piece.entries_before = of_row, of_row += piece.entries;
    g.p.lengths[piece.row] = min(of_row, g.p.filter.top_k);
}

template <class T>
struct GiantSums {
    using V = Accumulator<T>;
    // One thread adds up a run of this many products, and a warp a longer one.
    static constexpr u32 SHORT_RUN = 16;
    const Giants& g;

    DEVICE V* values() const { return reinterpret_cast<V*>(g.radix.spare); }
    DEVICE V* groups() const { return static_cast<V*>(g.group_sums); }
    DEVICE V& value(u32 item) const { return values()[g.radix.items[item].source]; }

    // The same in every lane.
    template <class Term>
    static DEVICE V sum_in_warp(u32 count, Term term) {
        V sum = Semiring::zero;
#pragma unroll 4
        for (u32 i = lane(); i < count; i += 32) sum = Semiring::add(sum, term(i));
#pragma unroll
        for (u32 distance = 1; distance < 32; distance *= 2)
            sum = Semiring::add(sum, __shfl_xor_sync(ALL_LANES, sum, distance));
        return sum;
    }

    DEVICE void multiply() const {
        const Problem& p = g.p;
        for_each_product(g, [&](u32 product, const Piece&, u64 left, u64 right) {
            values()[product] =
                Semiring::multiply(widen(p, __ldg(static_cast<const T*>(p.a.values) + left)),
                                   widen(p, __ldg(static_cast<const T*>(p.b.values) + right)));
        });
    }

    // Only the groups that lie within one run.
    DEVICE void sum_groups() const {
        const Stretch own(g.radix.length / GROUP);
        for (u32 group = own.from + warp(); group < own.to; group += SORT_THREADS / 32) {
            const u32 first = group * GROUP;
            if (g.radix.items[first].key != g.radix.items[first + GROUP - 1].key) continue;
            const V sum = sum_in_warp(GROUP, [&](u32 i) { return value(first + i); });
            if (lane() == 0) groups()[group] = sum;
        }
    }

    // The items up to the first whole group, those groups, and the items after them.
    DEVICE V sum_long_run(u32 from, u32 to) const {
        const u32 head = min(-from % GROUP, to - from), whole = (to - from - head) / GROUP;
        const u32 skipped = whole * (GROUP - 1);
        return sum_in_warp(to - from - skipped, [&](u32 i) {
            if (i - head < whole) return groups()[(from + head) / GROUP + (i - head)];
            return value(from + i + (i < head ? 0 : skipped));
        });
    }

    // Stores the entries. With a filter, each sum takes its first product's place instead.
    DEVICE void sum_runs() const {
        const Problem& p = g.p;
        const u32 count = g.radix.runs[0];
        for (u32 run = blockIdx.x * blockDim.x + threadIdx.x; run - lane() < count;
             run += gridDim.x * blockDim.x) {
            const u32 from = g.radix.run_starts()[min(run, count)];
            const u32 to = g.radix.run_starts()[min(run + 1, count)];
            const bool is_long = to - from > SHORT_RUN;
            V sum = Semiring::zero;
#pragma unroll 1
            for (u32 i = from; i < to && !is_long; i++) sum = Semiring::add(sum, value(i));
            for (u32 waiting = __ballot_sync(ALL_LANES, is_long); waiting; waiting &= waiting - 1) {
                const u32 owner = __ffs(waiting) - 1;
                const V theirs = sum_long_run(__shfl_sync(ALL_LANES, from, owner),
                                              __shfl_sync(ALL_LANES, to, owner));
                if (lane() == owner) sum = theirs;
            }
            if (run >= count) continue;
            if (p.filter.drops()) {
                value(from) = sum;
                continue;
            }
            const Piece& piece = g.piece_at(&Piece::first_run, run);
            const u64 place = p.offsets[piece.row] + piece.entries_before + (run - piece.first_run);
            if (p.columns) p.columns[place] = piece.column(g.radix.items[from].key);
            static_cast<T*>(p.values)[place] = narrow<T>(p, sum);
        }
    }

    // A block passes each piece through the filters.
    DEVICE void filter() const {
        const Piece piece = g.pieces[blockIdx.x];
        RowWriter<T, SORT_THREADS> out(g.p, Row(g.p, piece.row));
        // A giant row has no other use for this word, so it carries the count to the next piece.
        u32& carried = g.p.profiles[piece.row].products;
        out.written = piece.entries_before == 0 ? 0 : carried;
        out.append(piece.entries, [&](u32 i) {
            const Item item = g.radix.items[g.radix.run_starts()[piece.first_run + i]];
            return Entry<V>{piece.column(item.key), values()[item.source]};
        });
        out.finish();
        __syncthreads();
        if (threadIdx.x == 0) carried = out.written;
    }
};

}  // namespace spgemm
