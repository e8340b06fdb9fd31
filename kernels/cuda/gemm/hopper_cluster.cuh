// Hopper's kernel for few tiles: a cluster of up to eight blocks shares one tile's K.
//
// In each block one warpgroup multiplies a panel by the tokens, fed by one thread of the other. The
// blocks stage their sums, and each then adds up some of the tokens from all blocks' shared memory,
// in rank order, and finishes them. With few tokens this streams the weights at memory bandwidth.
#pragma once

#include "gemm/hopper_pipeline.cuh"

// Has a warp replace four staged rows by their sum over the cluster.
DEVICE void gather_rows(f32* rows, int blocks) {
    float4* mine = reinterpret_cast<float4*>(rows) + threadIdx.x % 32;
    constexpr int PITCH = STAGED_PITCH / 4;
    float4 totals[4] = {};
    // Two blocks at a time, to overlap their latency.
    for (int rank = 0; rank < blocks; rank += 2) {
        float4 parts[8] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (rank + i / 4 >= blocks) continue;
            parts[i] = cluster::load(
                cluster::address_in(rank + i / 4, shared_address(mine + i % 4 * PITCH)));
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float4& total = totals[i % 4];
            total = {total.x + parts[i].x, total.y + parts[i].y, total.z + parts[i].z,
                     total.w + parts[i].w};
        }
    }
#pragma unroll
    for (int row = 0; row < 4; row++) mine[row * PITCH] = totals[row];
    __syncwarp();
}

// For three warps. L2 sees any later write, so this need not wait for earlier kernels.
template <class T>
DEVICE void prefetch_weights(const HopperProblem& hopper, Tile tile, int2 steps, int thread) {
    const Problem& problem = hopper.problem;
#pragma unroll 1
    for (int i = thread; i < PANEL * hopper.lead; i += 96) {
        const int half = i / 4 % PANEL / SLAB, step = steps.x + i / (4 * PANEL) * 4 + i % 4;
        const int row = problem.slab_of(tile.feature_tile, half) * SLAB + i / 4 % SLAB;
        if (row >= problem.n || step >= steps.y) continue;
        prefetch_to_l2(problem.weights[problem.source_of(half)].at<T>(tile.batch, row, 64 * step));
    }
}

// Calls `visit` with the first of each 16 of the `tokens`, as a constant.
template <int END, int FIRST = 0, class Visit>
DEVICE void each_chunk_of(int tokens, Visit visit) {
    visit.template operator()<FIRST>();
    if constexpr (FIRST + 16 < END) {
        if (FIRST + 16 < tokens) each_chunk_of<END, FIRST + 16>(tokens, visit);
    }
}

template <class Format, int TOKENS>
DEVICE void cluster_product(const typename Format::Parameters& hopper) {
    using T = typename Format::Output;
    extern __shared__ __align__(1024) char shared[];
    const Problem& problem = hopper.problem;
    Pipeline<Format, 1, 2, TOKENS> pipeline(hopper, shared);
    const int warp = uniform(threadIdx.x / 32), rank = blockIdx.x % problem.splits;
    const Tile tile = problem.tile(blockIdx.x / problem.splits);
    const int token = tile.token_tile * hopper.tokens, panel = tile.feature_tile;
    const int tokens = min(hopper.tokens, problem.m - token);
    const int2 steps = problem.share_of(hopper.steps, rank);
    // The sums take the place of the stages, once those are spent.
    f32* staged = reinterpret_cast<f32*>(shared);

    // racecheck misreads a hardware barrier at which warps wait while others pass another.
    const Mbarrier summed{pipeline.spare_barriers()};
    if (threadIdx.x == 0) summed.init(256);
    pipeline.init();
    __syncthreads();
    if (warp < 4) {
        hopper.begin();
        if (hopper.admits_early) hopper.admit_next();
        if (tokens > 16 && rank == 0)
            prefetch_addends<T>(problem, tile.batch, token, tokens, panel);
        f32 sums[2][TOKENS / 2] = {};
        pipeline.multiply(sums, 0, panel, tokens, steps.y - steps.x, [] {});
        NamedBarrier<128>{1}.sync();
        each_chunk_of<TOKENS>(tokens, [&]<int FIRST>() {
            stage_tokens<Format, FIRST>(staged + FIRST * STAGED_PITCH, sums);
        });
    } else if (warp == 4) {
        pipeline.fill(tile, panel, steps.x, steps.y, 0, true);
        // The next kernel's early loads then fill the time in which memory would be idle.
        hopper.admit_next();
    } else {
        if (!Format::SETTLED) prefetch_weights<T>(hopper, tile, steps, threadIdx.x - 160);
        hopper.begin();
    }
    // Before any load of the epilogue, which the release would wait for.
    if (problem.splits > 1) cluster::arrive_releasing();

    // The last warps have been idle, so they get the first rows and have their addends at hand.
    const bool across = problem.epilogue.out.row == 1;
    const Seat seat(across, threadIdx.x ^ 224), gathering(false, threadIdx.x ^ 224);
    // The blocks take turns with runs of as many rows as a warp finishes at once.
    const auto first_row = [&](Seat seat) {
        const int run = across ? 16 : 4, within = seat.row & (run - 1);
        return (seat.row - within) * problem.splits + run * rank + within;
    };
    const int first = first_row(seat), stride = 32 * problem.splits;
    by_plainness(problem, [&](auto plain) {
        const StagedPanel<T, 4, plain.value> output(problem, tile.batch, panel, seat.feature);
        const auto start = [&](int row) {
            return output.start(row < tokens ? token + row : problem.m);
        };
        auto started = start(first);
        if (problem.splits > 1) {
            cluster::wait();
            for (int row = first_row(gathering); row < tokens; row += stride) {
                gather_rows(staged + row * STAGED_PITCH, problem.splits);
            }
            cluster::arrive();
        }
        if (problem.splits == 1 || across) summed.arrive(), summed.wait(0);
#pragma unroll 1
        for (int row = first; row < tokens; row += stride) {
            const auto following = start(row + stride);
            output.finish(started, staged + row * STAGED_PITCH);
            started = following;
        }
    });
    // No block leaves while another may still read its sums.
    if (problem.splits > 1) cluster::wait();
    if (warp == 0) hopper.end();
}

#define CLUSTER_KERNEL(name, Format, TOKENS)                                \
    extern "C" __global__ void __launch_bounds__(256, TOKENS <= 64 ? 2 : 1) \
        name(const __grid_constant__ Format::Parameters hopper) {           \
        cluster_product<Format, TOKENS>(hopper);                            \
    }
