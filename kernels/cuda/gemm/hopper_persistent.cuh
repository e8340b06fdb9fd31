// Hopper's kernel for many tiles: one block per SM, which takes tile after tile.
//
// One warpgroup moves data and two multiply. They either take turns, each on its own tile, so that
// one's epilogue runs under the other's math; or they join on a larger tile, which needs less
// traffic into shared memory. Two blocks with adjacent tiles may also share their tokens.
#pragma once

#include "gemm/hopper_boxes.cuh"

template <class Format, bool PLAIN, int SUMS>
DEVICE void finish_staged(const Problem& problem, const f32 (&sums)[2][SUMS], f32* staged,
                          NamedBarrier<128> warpgroup, Corner corner, int panel) {
    const StagedPanel<typename Format::Output, 4, PLAIN> output(problem, corner.batch, panel);
    const int row = threadIdx.x / 32 % 4 * 4, tokens = min(2 * SUMS, problem.m - corner.token);
    auto started = output.start(corner.token + row);
#pragma unroll 1
    for (int chunk = 0; chunk * 16 < tokens; chunk++) {
        const int next = (chunk + 1) * 16;
        const auto following = output.start(next < tokens ? corner.token + next + row : problem.m);
        warpgroup.sync();
        with_constant<0, SUMS / 8>(
            chunk, [&](auto index) { stage_tokens<Format, index.value * 16, 16>(staged, sums); });
        warpgroup.sync();
        output.finish(started, staged + row * STAGED_PITCH);
        started = following;
    }
}

template <int DRAIN, class Stages, int SUMS>
DEVICE void multiply_and_drain(Stages& pipeline, f32 (&totals)[2][SUMS], int group, int steps) {
    f32 sums[2][SUMS] = {};
    for (int step = 0; step < steps; step += DRAIN) {
        pipeline.multiply(sums, group, 0, DRAIN, [] {});
        each_of<2, SUMS>([&](int i, int j) { totals[i][j] += sums[i][j]; });
    }
}

template <class Format, bool TAKE_TURNS, int ROWS, int TOKENS>
DEVICE void persistent_product(const typename Format::Parameters& hopper) {
    using T = typename Format::Output;
    constexpr int GROUPS = TAKE_TURNS ? 1 : 2, SLABS = ROWS / SLAB / GROUPS;
    constexpr bool MAY_BOX = sizeof(T) == 2;
    // The larger tiles leave no registers for the staged epilogue.
    constexpr bool MAY_STAGE = SLABS == 2 && TOKENS <= 128;
    constexpr int MOVER_REGISTERS = SLABS * TOKENS > 320 || Format::DRAIN ? 24 : 40;
    using Output = Boxes<T, SLABS, TOKENS>;
    extern __shared__ __align__(1024) char shared[];
    const Problem& problem = hopper.problem;
    Pipeline<Format, GROUPS, SLABS, TOKENS> pipeline(hopper, shared);
    const bool boxed = MAY_BOX && (!MAY_STAGE || hopper.boxed);
    const int warp = uniform(threadIdx.x / 32), sharer = blockIdx.x & (hopper.sharers - 1);
    const uint32_t first = blockIdx.x >> (hopper.sharers - 1),
                   stride = gridDim.x >> (hopper.sharers - 1);
    const auto first_panel = [&](Tile tile) {
        return (tile.feature_tile * hopper.sharers + sharer) * (ROWS / PANEL);
    };
    const auto buffers_of = [&](int role) {
        return shared + pipeline.stage_bytes() + role * hopper.buffers * BUFFER_BYTES;
    };
    const auto output_of = [&](int role) {
        return Output(hopper, shared_address(buffers_of(role)),
                      pipeline.spare_barriers() + 16 * role * hopper.buffers);
    };
    // Calls `visit(index, corner, panel)` for each tile that a multiplying warpgroup has a part in.
    const auto each_tile = [&](int role, auto visit) {
#pragma unroll 1
        for (uint32_t index = first + (TAKE_TURNS ? role * stride : 0); index < problem.tiles;
             index += TAKE_TURNS ? 2 * stride : stride) {
            const Tile tile = problem.tile(index);
            const int slab = TAKE_TURNS ? 0 : role * SLABS, panel = first_panel(tile) + slab / 2;
            const int feature = panel * problem.panel_features() + slab % 2 * SLAB;
            visit(index, Corner{tile.batch, tile.token_tile * TOKENS, feature}, panel);
        }
    };

    Output::init(hopper, pipeline.spare_barriers());
    pipeline.init();
    __syncthreads();
    if (hopper.sharers > 1) cluster::arrive(), cluster::wait();

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(MOVER_REGISTERS));
        if (warp == 8) {
            if (Format::DRAIN && (hopper.begin(), problem.skipped())) return;
#pragma unroll 1
            for (uint32_t index = first; index < problem.tiles; index += stride) {
                const Tile tile = problem.tile(index);
                pipeline.fill(tile.batch, tile.token_tile * TOKENS, first_panel(tile), 0,
                              hopper.steps, sharer, index == first);
            }
            pipeline.drain();
            hopper.end();
        } else if (boxed && warp >= 10 && elect_one()) {
            hopper.begin();
            Output output = output_of(warp - 10);
            each_tile(warp - 10, [&](uint32_t, Corner corner, int) { output.move(corner); });
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((3 * 168 - MOVER_REGISTERS) / 2));
        hopper.begin();
        if (Format::DRAIN && problem.skipped()) return;
        const int role = warp / 4, group = TAKE_TURNS ? 0 : role;
        const NamedBarrier<256> my_turn{1 + role}, their_turn{2 - role};
        Output output = output_of(role);
        each_tile(role, [&](uint32_t index, Corner corner, int panel) {
            const bool exists = corner.feature < problem.n;
            typename Output::Biases biases = {};
            if (boxed) output.fetch_biases(biases, corner);
            else if (exists)
                prefetch_addends<T>(problem, corner.batch, corner.token, TOKENS, panel);
            f32 sums[SLABS][TOKENS / 2] = {};
            if (TAKE_TURNS && index != first) {
                pipeline.skip(hopper.steps);
                my_turn.sync();
            }
            if constexpr (Format::DRAIN) {
                multiply_and_drain<Format::DRAIN>(pipeline, sums, group, hopper.steps);
            } else {
                pipeline.multiply(sums, group, panel, hopper.steps, [&] {
                    if (TAKE_TURNS && index + stride < problem.tiles) their_turn.arrive();
                });
            }
            if constexpr (MAY_BOX) {
                if (boxed) return output.finish(sums, biases, corner);
            }
            if constexpr (MAY_STAGE) {
                if (!exists) return;
                by_plainness(problem, [&](auto plain) {
                    finish_staged<Format, plain.value>(problem, sums,
                                                       reinterpret_cast<f32*>(buffers_of(role)),
                                                       {3 + role}, corner, panel);
                });
            }
        });
    }
}

#define PERSISTENT_KERNEL(name, Format, TAKE_TURNS, ROWS, TOKENS)     \
    extern "C" __global__ void __launch_bounds__(384, 1)              \
        name(const __grid_constant__ Format::Parameters hopper) {     \
        persistent_product<Format, TAKE_TURNS, ROWS, TOKENS>(hopper); \
    }
