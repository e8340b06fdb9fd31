// From row lengths and bins to the result's offsets and a list of rows for each bin.
//
// `tally` sums tiles of rows, and its last block scans the tiles and tells the host the totals.
// `place` finishes each tile while the host allocates the result.
#pragma once

#include "spgemm/team.cuh"

namespace spgemm {

constexpr u32 TILE_THREADS = 512, TILE_ROUNDS = 2, TILE_ROWS = TILE_THREADS * TILE_ROUNDS;

// A warp has consecutive rows, 32 a round.
struct TileRows {
    u32 lengths[TILE_ROUNDS];
    Bin bins[TILE_ROUNDS];

    static DEVICE u64 row(u32 round) {
        return u64(blockIdx.x) * TILE_ROWS + (threadIdx.x / 32 * TILE_ROUNDS + round) * 32 + lane();
    }

    DEVICE TileRows(const Problem& p) {
#pragma unroll
        for (u32 round = 0; round < TILE_ROUNDS; round++) {
            lengths[round] = row(round) < p.rows ? p.lengths[row(round)] : 0;
            bins[round] = row(round) < p.rows ? p.bins[row(round)] : Empty;
        }
    }

    // Gives the rows that were counted their lengths and bins.
    DEVICE void decide(const Problem& p) {
        const u64 all_products = p.counters->products;
        Profile profiles[TILE_ROUNDS];
        u32 a_lengths[TILE_ROUNDS];
#pragma unroll
        for (u32 round = 0; round < TILE_ROUNDS; round++) {
            if (bins[round] != Undecided) continue;
            profiles[round] = p.profiles[row(round)];
            a_lengths[round] = Row(p, u32(row(round))).length;
        }
#pragma unroll
        for (u32 round = 0; round < TILE_ROUNDS; round++) {
            if (bins[round] != Undecided) continue;
            p.lengths[row(round)] = lengths[round] = min(profiles[round].entries, p.filter.top_k);
            p.bins[row(round)] = bins[round] =
                choose_bin(p, a_lengths[round], profiles[round], all_products);
        }
    }
};

// Takes the next place in `bin`. Rows of one warp keep their order.
DEVICE u32 take_place(u32 (&taken)[BINS + 1], Bin bin) {
    const u32 peers = __match_any_sync(ALL_LANES, u32(bin)), leader = __ffs(peers) - 1;
    const u32 place = lane() == leader ? atomicAdd(&taken[bin], __popc(peers)) : 0;
    return __shfl_sync(ALL_LANES, place, leader) + __popc(peers & lanes_below());
}

// Also leaves the counters zero for the next call.
DEVICE void summarize(const Problem& p) {
    using Threads = Team<TILE_THREADS>;
    const u32 bin = threadIdx.x, binned = bin < BINS ? __ldcg(&p.counters->binned[bin]) : 0;
    const u64 products = __ldcg(&p.counters->products);
    const u32 giants = __ldcg(&p.counters->giants);
    u64 entries = 0;
    for (u32 base = 0; base < gridDim.x; base += TILE_THREADS) {
        const u32 tile = base + threadIdx.x;
        u64 total;
        const u64 before =
            Threads::scan(tile < gridDim.x ? __ldcg(p.tile_starts + tile) : 0, total);
        if (tile < gridDim.x) p.tile_starts[tile] = entries + before;
        entries += total;
    }
    if (warp() != 0) return;
    u32 listed;
    const u32 bin_start = Team<32>::scan(binned, listed);
    if (bin < BINS)
        p.tile_places[gridDim.x * BINS + bin] = bin_start, p.summary->binned[bin] = binned;
    if (bin == 0) {
        p.summary->entries = entries, p.summary->products = products, p.summary->giants = giants;
        *p.counters = {};
    }
    __threadfence_system();
    __syncwarp();
    if (bin == 0) *static_cast<volatile u32*>(&p.summary->ready) = 1;
}

DEVICE void tally(const Problem& p) {
    __shared__ u32 taken[BINS + 1];
    if (threadIdx.x <= BINS) taken[threadIdx.x] = 0;
    TileRows rows(p);
    rows.decide(p);
    __syncthreads();
    u64 entries = 0;
#pragma unroll
    for (u32 round = 0; round < TILE_ROUNDS; round++) {
        entries += rows.lengths[round];
        take_place(taken, rows.bins[round]);
    }
    entries = Team<TILE_THREADS>::sum(entries);
    if (const u32 bin = threadIdx.x; bin < BINS) {
        p.tile_places[blockIdx.x * BINS + bin] =
            taken[bin] ? atomicAdd(&p.counters->binned[bin], taken[bin]) : 0;
        if (bin == 0) p.tile_starts[blockIdx.x] = entries;
        __threadfence();
    }
    __syncwarp();
    const bool is_last = threadIdx.x == 0 && atomicAdd(&p.counters->tiles_done, 1) == gridDim.x - 1;
    if (!__syncthreads_or(is_last)) return;
    __threadfence();
    summarize(p);
}

DEVICE void place(const Problem& p) {
    __shared__ u32 taken[BINS + 1];
    if (const u32 bin = threadIdx.x; bin <= BINS) {
        taken[bin] = bin == Empty ? 0
                                  : p.tile_places[gridDim.x * BINS + bin] +
                                        p.tile_places[blockIdx.x * BINS + bin];
    }
    const TileRows rows(p);
    const u64 tile_start = p.tile_starts[blockIdx.x];
    u64 ends[TILE_ROUNDS], of_warp = 0, total;
#pragma unroll
    for (u32 round = 0; round < TILE_ROUNDS; round++) {
        ends[round] =
            of_warp + Team<32>::scan(u64(rows.lengths[round]), total) + rows.lengths[round];
        of_warp += total;
    }
    const u64 warp_start = tile_start + Team<TILE_THREADS>::scan(lane() == 31 ? of_warp : 0, total);
    if (p.offsets && TileRows::row(0) == 0) p.offsets[0] = 0;
#pragma unroll
    for (u32 round = 0; round < TILE_ROUNDS; round++) {
        const u64 row = TileRows::row(round);
        const u32 listed = take_place(taken, rows.bins[round]);
        if (p.offsets && row < p.rows) p.offsets[row + 1] = warp_start + ends[round];
        if (rows.bins[round] != Empty) p.lists[listed] = u32(row);
    }
}

}  // namespace spgemm
