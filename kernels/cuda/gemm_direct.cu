// Small, thin and batched products of every type and layout, in one launch.
//
// Each warp takes a tile of its own, and loads fragments straight from global memory.
#include "gemm/fragments.cuh"

// Warps that share a tile take its steps by turns, and add their sums in shared memory, or past
// eight warps, in scratch.
template <class T, int FEATURES, int TOKENS>
DEVICE void direct_product(const WarpProblem& launch) {
    using Sum = Accumulator<T>;
    constexpr int PITCH = WARP_PITCH<Sum, FEATURES>;
    // As many as the registers hold.
    constexpr int RUNS = sizeof(T) == 4 || (sizeof(T) == 2 && FEATURES == 16) ? 2 : 1;
    using Weights = WeightFragments<T, FEATURES, RUNS>;
    using X = TokenFragments<T, TOKENS, RUNS>;
    __shared__ Sum staged[8][TOKENS * PITCH];
    const Problem& problem = launch.problem;
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
    // `splits` is a power of two.
    const uint32_t index = (blockIdx.x * 8 + warp) >> (31 - __clz(problem.splits));
    const int split = (blockIdx.x * 8 + warp) & (problem.splits - 1), team = min(problem.splits, 8);
    const bool idle = index >= problem.tiles;
    const Tile tile = small_tile(problem, idle ? 0 : index);
    const int token = tile.token_tile * TOKENS;
    Weights weights(launch, tile);
    X x(launch);
    x.move_to(tile.batch, token);
    wait_for_earlier_kernels();

    // The team finishes the tile in chunks, of which each lane takes four tokens of one feature.
    constexpr int CHUNK_TOKENS = 4 * 32 / FEATURES, CHUNKS = TOKENS / CHUNK_TOKENS;
    const int chunks =
        idle ? 0 : min(CHUNKS, (problem.m - token + CHUNK_TOKENS - 1) / CHUNK_TOKENS);
    const auto first_of = [&](int chunk) { return chunk * CHUNK_TOKENS + lane / FEATURES * 4; };
    const Patch<T, 4, 1, false> output(problem, tile.batch, weights.first + lane % FEATURES,
                                       min(problem.n, weights.first + weights.count));
    const int member = warp & (team - 1);
    typename Patch<T, 4, 1, false>::Started started;
    if (member < chunks) started = output.start(token + first_of(member));

    FragmentSum<T> sums[TOKENS / 8][FEATURES / 4] = {};
#pragma unroll 1
    for (int column = split * X::STEP; column < (idle ? 0 : problem.k);
         column += problem.splits * X::STEP) {
        typename Weights::Values a;
        typename X::Values b;
        x.fetch(column);
        weights.load(column, a);
        x.decode(column, b);
        each_of<RUNS, TOKENS / 8>([&](int run, int j) { multiply_runs<T>(sums[j], a, b[j], run); });
    }
#pragma unroll
    for (int j = 0; j < TOKENS / 8; j++)
        stage_tokens<FEATURES>(staged[warp] + 8 * j * PITCH, sums[j]);
    if (team > 1) __syncthreads();
    else __syncwarp();

#pragma unroll 1
    for (int chunk = member; chunk < chunks; chunk += team) {
        const auto current = started;
        if (chunk + team < chunks) started = output.start(token + first_of(chunk + team));
        const auto sum_of = [&](int other, int r) {
            return staged[warp - member + other][(first_of(chunk) + r) * PITCH + lane % FEATURES];
        };
        Sum totals[4] = {sum_of(0, 0), sum_of(0, 1), sum_of(0, 2), sum_of(0, 3)};
        if (team > 1) {
            each_of<7, 4>([&](int other, int r) {
                if (other + 1 < team) totals[r] += sum_of(other + 1, r);
            });
        }
        if (problem.splits > 8) {
            const uint32_t counter = index * CHUNKS + chunk, blocks = problem.splits / 8;
            if (!merge_sums(problem, {counter, counter * blocks, 1, int(blocks), split / 8},
                            totals)) {
                continue;
            }
        }
        output.finish(current, [&](int r, int, bool gating) {
            return gating ? __shfl_xor_sync(~0u, totals[r], FEATURES / 2) : totals[r];
        });
    }
}

// For K within one step. The weights stay in registers while a long run of tokens goes by.
template <class T>
DEVICE void shallow_product(const WarpProblem& launch) {
    constexpr int FEATURES = 32, RUNS = sizeof(T) == 2 ? 2 : 1;
    using Weights = WeightFragments<T, FEATURES, RUNS>;
    using X = TokenFragments<T, 8, RUNS>;
    __shared__ Accumulator<T> staged[8][8 * WARP_PITCH<Accumulator<T>, FEATURES>];
    const Problem& problem = launch.problem;
    const int warp = uniform(threadIdx.x / 32);
    const uint32_t index = blockIdx.x * 8 + warp;
    const Tile tile = small_tile(problem, index);
    const int token = tile.token_tile * launch.tokens;
    Weights weights(launch, tile);
    X x(launch);
    x.move_to(tile.batch, token);
    if (index >= problem.tiles) return wait_for_earlier_kernels();
    // Registers hold only the next eight tokens, which is too few in flight for memory's latency.
    const auto prefetch = [&](int row) {
        if (row < launch.tokens && token + row < problem.m && problem.x.column == 1)
            prefetch_to_l2(problem.x.at<T>(tile.batch, token + row, 0));
    };
    prefetch(threadIdx.x % 32 + 8);
    wait_for_earlier_kernels();

    x.fetch(0);
    typename Weights::Values a;
    weights.load(0, a);
    const auto stage = [&](int eighth) {
        typename X::Values b;
        x.decode(0, b);
        x.move_to(tile.batch, token + 8 * eighth + 8);
        x.fetch(0);
        if (eighth % 4 == 0) prefetch(8 * eighth + threadIdx.x % 32 + 40);
        FragmentSum<T> sums[FEATURES / 4] = {};
#pragma unroll
        for (int run = 0; run < RUNS; run++) multiply_runs<T>(sums, a, b[0], run);
        stage_tokens<FEATURES>(staged[warp], sums);
    };
    finish_warp_tile<T, FEATURES>(problem, tile.batch, weights.first, token, launch.tokens,
                                  staged[warp], stage);
}

#define KERNEL(name, ...)                                  \
    extern "C" __global__ void __launch_bounds__(256, 2)   \
        name(const __grid_constant__ WarpProblem launch) { \
        __VA_ARGS__(launch);                               \
    }
#define KERNELS(T)                                          \
    KERNEL(direct_32x8_any_##T, direct_product<T, 32, 8>)   \
    KERNEL(direct_16x16_any_##T, direct_product<T, 16, 16>) \
    KERNEL(shallow_32x8_any_##T, shallow_product<T>)

KERNELS(f16)
KERNELS(bf16)
KERNELS(f64)
#if __CUDA_ARCH__ >= 900
KERNELS(f32)
#endif
