// What the kernels share whose warps each finish their own part of the output.
#pragma once

#include "gemm/staged_output.cuh"

// How an operand lies in memory. Aligned lines start on 16 bytes.
enum class Layout { ALIGNED_ROWS, ROWS, ALIGNED_COLUMNS, COLUMNS, SCATTERED, PACKED };

struct WarpProblem {
    Problem problem;
    Layout x, weights;
    // For `gemm_wide.cu`: the tiles that blocks take whole. The others lie end to end, `span` steps
    // apart, and each block takes a `stretch` of those steps.
    uint32_t whole_tiles, span, stretch;
    // For `shallow` kernels: the tokens of a tile.
    int tokens;
};

// Features run fastest. Divisions are much of a small tile's work, so this has few.
DEVICE Tile small_tile(const Problem& problem, uint32_t index) {
    const uint32_t line = index / problem.feature_tiles, down = problem.token_tiles;
    const uint32_t batch = line < down ? 0 : line / down;
    return {int(batch), int(line - batch * down), int(index - line * problem.feature_tiles)};
}

// Staged sums lie as [token][feature]. The padding spreads a fragment over all banks.
template <class Sum, int FEATURES>
constexpr int WARP_PITCH = FEATURES + 16 / sizeof(Sum);

// Stages eight tokens of a warp's fragments, which lie feature after feature in `sums`.
template <int FEATURES, class Sum, class Held>
DEVICE void stage_tokens(Sum* staged, const Held* sums) {
    constexpr int PITCH = WARP_PITCH<Sum, FEATURES>;
    Sum* first = staged + threadIdx.x % 4 * 2 * PITCH + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < FEATURES / 4; i++) first[i % 2 * PITCH + i / 2 * 8] = Sum(sums[i]);
}

// Warps of different blocks that hold sums for the same outputs, over different parts of K.
struct Sharers {
    uint32_t counter;
    // Each has a slot in scratch.
    uint32_t first_slot, slot_stride;
    int count, own;
};

// Adds up the sharers' sums, in a fixed order. True in the one warp that then holds the total: the
// last to arrive.
template <class Sum, int COUNT>
DEVICE bool merge_sums(const Problem& problem, Sharers sharers, Sum (&sums)[COUNT]) {
    constexpr int PER_WORD = 16 / sizeof(Sum), WORDS = COUNT / PER_WORD;
    using Word = Vector<Sum, PER_WORD>;
    const int lane = threadIdx.x % 32;
    const auto words_of = [&](int sharer) {
        const size_t slot = sharers.first_slot + sharer * sharers.slot_stride;
        return reinterpret_cast<Word*>(problem.partial_sums) + slot * WORDS * 32 + lane;
    };
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        Word word;
#pragma unroll
        for (int j = 0; j < PER_WORD; j++) word.at[j] = sums[i * PER_WORD + j];
        words_of(sharers.own)[i * 32] = word;
    }
    // The counter wraps, which leaves it zero for the next call.
    const uint32_t last = sharers.count - 1;
    uint32_t earlier = 0;
    __syncwarp();
    if (lane == 0) {
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(earlier)
                     : "l"(problem.arrivals + sharers.counter), "r"(last)
                     : "memory");
    }
    __syncwarp();
    if (uniform(earlier) != last) return false;
    // Addition commutes, so either of the first two can start from what it holds.
    const int held = sharers.own < 2 ? sharers.own : -1;
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] = held < 0 ? 0 : sums[i];
    // Enough loads are in flight to hide the trips to L2.
    constexpr int TOGETHER = WORDS < 16 ? 16 / WORDS : 1;
#pragma unroll 1
    for (int first = 0; first < sharers.count; first += TOGETHER) {
        if (TOGETHER == 1 && first == held) continue;
        each_of<TOGETHER, WORDS>([&](int next, int i) {
            const bool wanted =
                TOGETHER == 1 || (first + next < sharers.count && first + next != held);
            const Word word = wanted ? words_of(first + next)[i * 32] : Word{};
#pragma unroll
            for (int j = 0; j < PER_WORD; j++) sums[i * PER_WORD + j] += word.at[j];
        });
    }
    return true;
}

// Calls `visit` with `index` as a constant, since registers cannot be indexed at run time.
template <int COUNT, class Visit>
DEVICE void with_constant(int index, Visit visit) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if (index == i) visit(i);
    }
}

// Runs the epilogue on a warp's `FEATURES` rows of weights, eight tokens at a time:
// `stage(eighth)` puts their sums in `staged`. In the gated form the later rows gate the earlier.
template <class T, int FEATURES, class Stage>
DEVICE void finish_warp_tile(const Problem& problem, int batch, int feature, int token, int tokens,
                             const Accumulator<T>* staged, Stage stage) {
    constexpr int COLUMNS = FEATURES / 32;
    const int lane = threadIdx.x % 32;
    const int end = min(problem.n, feature + (problem.gated() ? FEATURES / 2 : FEATURES));
    tokens = min(tokens, problem.m - token);
    const auto finish = [&]<int ROWS, bool PLAIN>(const Problem& problem) {
        const Patch<T, ROWS, COLUMNS, PLAIN> output(problem, batch, feature + lane, end);
#pragma unroll 1
        for (int row = 0; row < tokens; row += ROWS) {
            const auto started = output.start(token + row);
            const int in_eighth = ROWS == 8 ? 0 : row % 8;
            if (in_eighth == 0) {
                __syncwarp();
                stage(row / 8);
                __syncwarp();
            }
            output.finish(started, [&](int r, int c, bool gating) {
                const int column = (lane + 32 * c) ^ (gating ? FEATURES / 2 : 0);
                return staged[(in_eighth + r) * WARP_PITCH<Accumulator<T>, FEATURES> + column];
            });
        }
    };
    // At short K the epilogue is most of the work, so the commonest has a loop without branches.
    // The activations of f64 are long, so its patches are short.
    if (problem.epilogue.plain && problem.epilogue.activation == NONE) {
        // The copy lets the compiler drop the activations.
        Problem linear = problem;
        linear.epilogue.activation = NONE;
        finish.template operator()<8, true>(linear);
    } else {
        finish.template operator()<(sizeof(T) == 8 ? 4 : 8) / COLUMNS, false>(problem);
    }
}
