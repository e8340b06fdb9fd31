// The end of a tile, for kernels in which a block of 256 threads takes one panel by some tokens.
#pragma once

#include "gemm/staged_output.cuh"

// Adds up the sums of the blocks that share a tile, in a fixed order. True in the one block that
// then holds the total: the last to arrive.
template <class Sum, int COUNT>
DEVICE bool merge_splits(const Problem& problem, Sum (&sums)[COUNT]) {
    if (problem.splits == 1) return true;
    constexpr int PER_WORD = 16 / sizeof(Sum), WORDS = COUNT / PER_WORD;
    using Word = Vector<Sum, PER_WORD>;
    const uint32_t tile = blockIdx.x / problem.splits;
    const auto words_of = [&](uint32_t block) {
        return reinterpret_cast<Word*>(problem.partial_sums) + size_t{block} * WORDS * 256 +
               threadIdx.x;
    };
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        Word word;
#pragma unroll
        for (int j = 0; j < PER_WORD; j++) word.at[j] = sums[i * PER_WORD + j];
        words_of(blockIdx.x)[i * 256] = word;
    }
    __threadfence();
    __syncthreads();
    // The counter wraps, which leaves it zero for the next call.
    const uint32_t last = problem.splits - 1;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(problem.arrivals + tile, last) == last)) {
        return false;
    }
    __threadfence();
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] = 0;
    for (int split = 0; split < problem.splits; split++) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const Word word = words_of(tile * problem.splits + split)[i * 256];
#pragma unroll
            for (int j = 0; j < PER_WORD; j++) sums[i * PER_WORD + j] += word.at[j];
        }
    }
    return true;
}

// Runs the epilogue in the shared memory that the operands have left, which holds 64 tokens of f64.
// `stage(corner)` writes this warp's sums, which start at `warp_token`.
template <class T, int TOKENS, class Stage>
DEVICE void finish_tile(const Problem& problem, Tile tile, char* shared, int warp_token,
                        Stage stage) {
    // The wide types' activations are long, so their patches are short.
    constexpr int ROUND = sizeof(T) == 8 && TOKENS > 64 ? 64 : TOKENS, ROWS = 8 / sizeof(T);
    auto* staged = reinterpret_cast<Accumulator<T>*>(shared);
    const int token = tile.token_tile * TOKENS, tokens = min(TOKENS, problem.m - token);
#pragma unroll 1
    for (int first = 0; first < TOKENS; first += ROUND) {
        __syncthreads();
        if (warp_token / ROUND * ROUND == first) stage(staged + warp_token % ROUND * STAGED_PITCH);
        const StagedPanel<T, ROWS, false> output(problem, tile.batch, tile.feature_tile);
        __syncthreads();
#pragma unroll 1
        for (int row = threadIdx.x / 32 * ROWS; row < min(ROUND, tokens - first); row += 8 * ROWS) {
            output.finish(output.start(token + first + row), staged + row * STAGED_PITCH);
        }
    }
}
