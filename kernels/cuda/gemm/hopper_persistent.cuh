// Hopper's kernel for many tiles: one block per SM, which takes tile after tile.
//
// One warpgroup feeds the pipeline and two multiply. With one panel per tile they take turns, so each
// one's epilogue runs under the other's math. With two panels they share each tile's tokens, which
// needs less traffic into shared memory. Two blocks with adjacent tiles may also share their tokens.
#pragma once

#include "gemm/hopper_pipeline.cuh"

// Tokens that a warpgroup stages at once.
constexpr int CHUNK = 16;

// Registers cannot be indexed at run time, so this finds the chunk's own stores by bisection.
template <int FIRST, int END, int SUMS>
DEVICE void stage_chunk(f32* staged, const f32 (&sums)[2][SUMS], int chunk) {
    if constexpr (END - FIRST == 1) {
        stage_tokens<FIRST * CHUNK, CHUNK>(staged, sums);
        // A mark of its own keeps the compiler from merging the branches through copies.
        asm volatile("// chunk %0" ::"n"(FIRST) : "memory");
    } else if (chunk < (FIRST + END) / 2) {
        stage_chunk<FIRST, (FIRST + END) / 2>(staged, sums, chunk);
    } else {
        stage_chunk<(FIRST + END) / 2, END>(staged, sums, chunk);
    }
}

template <class T, bool PLAIN, int SUMS>
DEVICE void finish_panel(const Problem& problem, const f32 (&sums)[2][SUMS], f32* staged,
                         NamedBarrier<128> warpgroup, int batch, int token, int panel) {
    // The widest tiles leave registers for only two tokens of the full epilogue.
    constexpr int ROWS = PLAIN || SUMS <= 80 ? 4 : 2;
    const int tokens = min(2 * SUMS, problem.m - token);
#pragma unroll 1
    for (uint32_t first = 0; first < tokens; first += 4 * ROWS) {
        const uint32_t row = first + threadIdx.x % 128 / 32 * ROWS;
        StagedRows<T, ROWS, PLAIN> rows(problem, batch, token + row, panel);
        if (4 * ROWS == CHUNK || first % CHUNK == 0) {
            warpgroup.sync();
            stage_chunk<0, 2 * SUMS / CHUNK>(staged, sums, first / CHUNK);
            warpgroup.sync();
        }
        rows.finish(problem, staged + row % CHUNK * STAGED_PITCH);
    }
}

// Tensor cores truncate as they add, so each 64 columns' sum is added to the total outside them.
template <class Stages, int SUMS>
DEVICE void multiply_parts(Stages& pipeline, f32 (&totals)[2][SUMS], int panel, int steps) {
#pragma unroll
    for (int i = 0; i < 2 * SUMS; i++) totals[i / SUMS][i % SUMS] = 0;
    f32 sums[2][SUMS] = {};
    for (int step = 0; step < steps; step += 6) {
        pipeline.multiply(sums, panel, 6, [] {});
#pragma unroll
        for (int i = 0; i < 2 * SUMS; i++) totals[i / SUMS][i % SUMS] += sums[i / SUMS][i % SUMS];
    }
}

template <class Format, int PANELS, int TOKENS>
DEVICE void persistent_product(const HopperProblem& hopper) {
    using T = typename Format::Output;
    constexpr bool TAKE_TURNS = PANELS == 1;
    extern __shared__ __align__(1024) char shared[];
    const Problem& problem = hopper.problem;
    Pipeline<Format, PANELS, TOKENS> pipeline(hopper, shared);
    const int role = __shfl_sync(~0u, threadIdx.x / 128, 0);
    const int sharer = blockIdx.x & (hopper.sharers - 1);
    const uint32_t first = blockIdx.x >> (hopper.sharers - 1);
    const uint32_t stride = gridDim.x >> (hopper.sharers - 1);
    const auto first_panel = [&](Tile tile) {
        return (tile.feature_tile * hopper.sharers + sharer) * PANELS;
    };

    pipeline.init();
    __syncthreads();
    cluster::arrive();
    if (threadIdx.x == 256) {
        const Tile tile = problem.tile(first);
        pipeline.prefetch_weights(tile.batch, first_panel(tile), 0, hopper.steps);
    }
    __syncwarp();
    cluster::wait();
    wait_for_earlier_kernels();
    if (Format::SPLIT && problem.skipped()) return;

    if (role == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 256) {
            for (uint32_t index = first; index < problem.tiles; index += stride) {
                const Tile tile = problem.tile(index);
                pipeline.fill(tile.batch, tile.token_tile * TOKENS, first_panel(tile), 0,
                              hopper.steps, sharer);
            }
            pipeline.drain();
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        f32* staged = reinterpret_cast<f32*>(shared + pipeline.bytes()) + role * CHUNK * STAGED_PITCH;
        const NamedBarrier<256> my_turn{1 + role}, their_turn{2 - role};
        const int own_panel = TAKE_TURNS ? 0 : role;
        for (uint32_t index = first + (TAKE_TURNS ? role * stride : 0); index < problem.tiles;
             index += TAKE_TURNS ? 2 * stride : stride) {
            const Tile tile = problem.tile(index);
            const int token = tile.token_tile * TOKENS, panel = first_panel(tile) + own_panel;
            const bool exists = panel * problem.panel_features() < problem.n;
            if (TAKE_TURNS && index != first) {
                pipeline.skip(hopper.steps);
                my_turn.sync();
            }
            if (exists) prefetch_addends<T>(problem, tile.batch, token, TOKENS, panel);
            f32 sums[2][TOKENS / 2] = {};
            if constexpr (Format::SPLIT) {
                multiply_parts(pipeline, sums, own_panel, hopper.steps);
            } else {
                pipeline.multiply(sums, own_panel, hopper.steps, [&] {
                    if (TAKE_TURNS && index + stride < problem.tiles) their_turn.arrive();
                });
            }
            if (!exists) continue;
            if (problem.epilogue.plain) {
                finish_panel<T, true>(problem, sums, staged, {3 + role}, tile.batch, token, panel);
            } else {
                finish_panel<T, false>(problem, sums, staged, {3 + role}, tile.batch, token, panel);
            }
        }
    }
}

#define PERSISTENT_KERNEL(name, Format, PANELS, TOKENS)                                    \
    extern "C" __global__ void __launch_bounds__(384, 1)                                   \
        name(const __grid_constant__ HopperProblem hopper) {         \
        persistent_product<Format, PANELS, TOKENS>(hopper);                                \
    }
