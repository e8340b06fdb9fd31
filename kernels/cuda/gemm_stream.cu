// Products by FMA, straight from global memory: up to four tokens per pass, or one in 16-bit types.
//
// A warp takes four rows of weights, with its lanes along K, and up to eight warps share those
// rows. In the gated form the four rows are two features of each set of weights.
#include "gemm/reader.cuh"
#include "gemm/staged_output.cuh"

constexpr int ROWS = 4;

// Sums each value over the warp with few shuffles: while several remain, each half of the lanes
// takes half of them. Lane `l` returns the sum of value `l * COUNT / 32`.
template <int COUNT, int DISTANCE = 16, class Sum>
DEVICE Sum sum_over_warp(Sum* values) {
    if constexpr (DISTANCE == 0) {
        return values[0];
    } else {
        constexpr int HALF = COUNT / 2, KEPT = HALF ? HALF : 1;
        const bool upper = threadIdx.x & DISTANCE;
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            const Sum low = values[i], high = values[i + HALF];
            values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, DISTANCE);
        }
        return sum_over_warp<KEPT, DISTANCE / 2>(values);
    }
}

template <class T, bool SPARSE, int TOKENS>
DEVICE void stream_product(const Problem& problem) {
    using Sum = Accumulator<T>;
    using Reader = RowReader<T, SPARSE>;
    constexpr int VALUES = ROWS * TOKENS;
    __shared__ Sum totals[8][VALUES];
    const Tile tile = problem.tile(blockIdx.x);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, split = warp % problem.splits;
    const int features = problem.gated() ? ROWS / 2 : ROWS;
    const int feature =
        (tile.feature_tile * (8 / problem.splits) + warp / problem.splits) * features;
    const int token = tile.token_tile * TOKENS;

    // Rows past an operand's last repeat it, and their sums go unused.
    Reader rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        rows[r] = {problem.weights[problem.source_of(r / 2)], tile.batch,
                   min(feature + (r & (features - 1)), problem.n - 1)};
    }
    Sum sums[VALUES] = {};
    const int stride = 128 * problem.splits, column = 128 * split + 4 * lane;
    // x travels with the weights: loads return in order, so a later one would wait for all of them.
    struct Groups {
        typename Reader::Raw weights[ROWS];
        Vector<T, 4> x[TOKENS];
    };
    const auto fetch = [&](Groups& groups, auto read) {
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            groups.x[t] =
                read(RowReader<T>(problem.x, tile.batch, min(token + t, problem.m - 1)), problem.x);
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) groups.weights[r] = read(rows[r], problem.weights[0]);
    };
    const auto multiply = [&](const Groups& groups) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const Vector<T, 4> weights = Reader::decode(groups.weights[r], column);
            each_of<4, TOKENS>([&](int i, int t) {
                sums[t * ROWS + r] =
                    fma(widen(weights.at[i]), widen(groups.x[t].at[i]), sums[t * ROWS + r]);
            });
        }
    };
    wait_for_earlier_kernels();

    // Whole steps run from a ring of registers, as deep as they allow.
    constexpr int FITTING = (TOKENS * sizeof(T) > 16 ? 560 : 300) / sizeof(Groups),
                  DEPTH = FITTING < 4 ? FITTING : 4;
    const bool aligned = problem.x_vectors && (SPARSE || problem.weight_vectors);
    const int whole_end = aligned ? problem.k / stride * stride : 0;
    Groups ring[DEPTH];
    const auto fetch_whole = [&](Groups& groups, int offset) {
        if (offset >= whole_end) return;
        fetch(groups,
              [&](const auto& row, const Strided&) { return row.fetch_whole(column, offset); });
    };
#pragma unroll
    for (int i = 0; i < DEPTH; i++) fetch_whole(ring[i], i * stride);
#pragma unroll 1
    for (int first = 0; first < whole_end; first += DEPTH * stride) {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            const int offset = first + i * stride;
            if (offset >= whole_end) break;
            multiply(ring[i]);
            fetch_whole(ring[i], offset + DEPTH * stride);
        }
    }
#pragma unroll 1
    for (int at = whole_end + column; at < problem.k; at += stride) {
        fetch(ring[0],
              [&](const auto& row, const Strided& of) { return row.fetch_any(of, at, problem.k); });
        multiply(ring[0]);
    }
    const Sum total = sum_over_warp<VALUES>(sums);
    if (lane * VALUES % 32 == 0) totals[warp][lane * VALUES / 32] = total;
    __syncthreads();

    if (split != 0 || lane >= VALUES || lane % ROWS >= features) return;
    const Patch<T, 1, 1, false> output(problem, tile.batch, feature + lane % ROWS, problem.n);
    output.finish(output.start(token + lane / ROWS), [&](int, int, bool gating) {
        Sum sum = 0;
        for (int i = 0; i < problem.splits; i++) sum += totals[warp + i][lane + 2 * gating];
        return sum;
    });
}

#define KERNEL(form, T, SPARSE, TOKENS)                                                \
    extern "C" __global__ void __launch_bounds__(256, TOKENS * sizeof(T) > 16 ? 1 : 2) \
        stream_32x##TOKENS##_##form##_##T(const __grid_constant__ Problem problem) {   \
        stream_product<T, SPARSE, TOKENS>(problem);                                    \
    }
#define KERNELS(TOKENS)               \
    KERNEL(dense, f32, false, TOKENS) \
    KERNEL(dense, f64, false, TOKENS) \
    KERNEL(sparse, f32, true, TOKENS) \
    KERNEL(sparse, f64, true, TOKENS)

KERNEL(dense, f16, false, 1)
KERNEL(dense, bf16, false, 1)
KERNELS(1)
KERNELS(4)
