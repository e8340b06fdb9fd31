// Hopper's kernel for many tiles: one block per SM, which takes tile after tile.
//
// One warpgroup moves data and two multiply. They either take turns, each on its own tile, so that
// one's epilogue runs under the other's math; or they join on a larger tile, which needs less
// traffic into shared memory. Two blocks with adjacent tiles may also share an operand.
#pragma once

#include "gemm/hopper_boxes.cuh"

template <class Format, bool PLAIN, int SUMS>
DEVICE void finish_staged(const Problem& problem, const f32 (&sums)[2][SUMS], f32* staged,
                          NamedBarrier<128> warpgroup, Corner corner, int panel) {
    const Seat seat(!PLAIN && problem.epilogue.out.row == 1, threadIdx.x % 128);
    const StagedPanel<typename Format::Output, 4, PLAIN> output(problem, corner.batch, panel,
                                                                seat.feature);
    const int row = seat.row, tokens = corner.tokens;
    auto started = output.start(corner.token + row);
#pragma unroll 1
    for (int chunk = 0; chunk * 16 < tokens; chunk++) {
        const int next = (chunk + 1) * 16;
        const auto following = output.start(next < tokens ? corner.token + next + row : problem.m);
        warpgroup.sync();
        with_constant<0, SUMS / 8>(
            chunk, [&](auto index) { stage_tokens<Format, index.value * 16>(staged, sums); });
        warpgroup.sync();
        output.finish(started, staged + row * STAGED_PITCH);
        started = following;
    }
}

// The output is `BOXED`, or else staged.
template <class Format, bool TAKE_TURNS, bool BOXED, int ROWS, int TOKENS>
DEVICE void persistent_product(const typename Format::Parameters& hopper) {
    using T = typename Format::Output;
    constexpr int GROUPS = TAKE_TURNS ? 1 : 2, SLABS = ROWS / SLAB / GROUPS;
    constexpr int MOVER_REGISTERS = SLABS * TOKENS > 320 || Format::IN_PARTS ? 24 : 40;
    using Output = Boxes<T, SLABS, TOKENS>;
    extern __shared__ __align__(1024) char shared[];
    const Problem& problem = hopper.problem;
    Pipeline<Format, GROUPS, SLABS, TOKENS> pipeline(hopper, shared);
    const int warp = uniform(threadIdx.x / 32), sharer = blockIdx.x & (hopper.sharers - 1);
    const uint32_t first = blockIdx.x >> (hopper.sharers - 1),
                   stride = gridDim.x >> (hopper.sharers - 1);
    // A pair's tile is twice as long one way, and this block takes half.
    const auto my_tile = [&](uint32_t index) {
        Tile tile = problem.tile(index);
        if (hopper.shares_weights) tile.token_tile = 2 * tile.token_tile + sharer;
        else tile.feature_tile = hopper.sharers * tile.feature_tile + sharer;
        return tile;
    };
    const auto first_panel = [](Tile tile) { return tile.feature_tile * (ROWS / PANEL); };
    const auto buffers_of = [&](int role) {
        return shared + pipeline.ring_bytes() + role * hopper.buffers * BUFFER_BYTES;
    };
    const auto output_of = [&](int role) {
        return Output(hopper, shared_address(buffers_of(role)),
                      pipeline.spare_barriers() + 16 * role * hopper.buffers);
    };
    // Calls `visit(index, corner, panel)` for each tile that a multiplying warpgroup has a part in.
    const auto each_tile = [&](int role, auto visit) INLINED {
#pragma unroll 1
        for (uint32_t index = first + (TAKE_TURNS ? role * stride : 0); index < problem.tiles;
             index += TAKE_TURNS ? 2 * stride : stride) {
            const Tile tile = my_tile(index);
            const int slab = TAKE_TURNS ? 0 : role * SLABS, panel = first_panel(tile) + slab / 2;
            const int feature = panel * problem.panel_features() + slab % 2 * SLAB;
            const int token = tile.token_tile * hopper.tokens;
            const int tokens =
                feature < problem.n ? max(min(hopper.tokens, problem.m - token), 0) : 0;
            visit(index, Corner{tile.batch, token, feature, tokens}, panel);
        }
    };

    // The first addends wait for the first stage, which they would otherwise delay.
    const NamedBarrier<192> under_way{5};

    if (BOXED) Output::init(hopper, pipeline.spare_barriers());
    pipeline.init();
    __syncthreads();
    if (hopper.sharers > 1) cluster::arrive(), cluster::wait();

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(MOVER_REGISTERS));
        if (warp == 8) {
            if (Format::IN_PARTS && (hopper.begin(), problem.skipped())) return;
#pragma unroll 1
            for (uint32_t index = first; index < problem.tiles; index += stride) {
                const Tile tile = my_tile(index);
                pipeline.fill(tile, first_panel(tile), 0, hopper.steps, sharer, index == first);
            }
            pipeline.drain();
            hopper.end();
        } else if constexpr (BOXED) {
            if (warp == 9) return;
            under_way.sync();
            if (!elect_one()) return;
            Output output = output_of(warp - 10);
            each_tile(warp - 10, [&](uint32_t, Corner corner, int) { output.move(corner); });
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((3 * 168 - MOVER_REGISTERS) / 2));
        hopper.begin();
        hopper.admit_next();
        if (Format::IN_PARTS && problem.skipped()) return;
        const int role = warp / 4, group = TAKE_TURNS ? 0 : role;
        const NamedBarrier<256> my_turn{1 + role}, their_turn{2 - role};
        Output output = output_of(role);
        f32 sums[SLABS][TOKENS / 2] = {};
        each_tile(role, [&](uint32_t index, Corner corner, int panel) INLINED {
            typename Output::Biases biases = {};
            if (BOXED) output.fetch_biases(biases, corner);
            else prefetch_addends<T>(problem, corner.batch, corner.token, corner.tokens, panel);
            if (TAKE_TURNS && index != first) {
                pipeline.skip(hopper.steps);
                my_turn.sync();
            }
            if (BOXED && role == 0 && index == first) {
                pipeline.wait_for_next_stage();
                under_way.arrive();
            }
            pipeline.multiply(sums, group, panel, max(corner.tokens, 1), hopper.steps, [&] {
                if (TAKE_TURNS && index + stride < problem.tiles) their_turn.arrive();
            });
            if constexpr (BOXED) {
                output.finish(sums, biases, corner);
            } else if (corner.tokens > 0) {
                by_plainness(problem, [&](auto plain) INLINED {
                    finish_staged<Format, plain.value>(problem, sums,
                                                       reinterpret_cast<f32*>(buffers_of(role)),
                                                       {3 + role}, corner, panel);
                });
            }
        });
    }
}

#define PERSISTENT_KERNEL(name, Format, ...)                      \
    extern "C" __global__ void __launch_bounds__(384, 1)          \
        name(const __grid_constant__ Format::Parameters hopper) { \
        persistent_product<Format, __VA_ARGS__>(hopper);          \
    }
