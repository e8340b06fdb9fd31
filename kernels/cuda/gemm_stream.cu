// Products with up to eight tokens per pass, straight from global memory, for weights that the
// tensor-core kernels cannot stream: f32, f64, and 16-bit rows that are not aligned.
//
// A warp takes four rows of weights, with its lanes along K, and up to eight warps share those rows.
// In the gated form the four rows are two features of each set of weights.
#include "gemm/epilogue.cuh"
#include "gemm/reader.cuh"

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
    constexpr int VALUES = ROWS * TOKENS, UNROLL = TOKENS * sizeof(T) > 16 ? 1 : 2;
    __shared__ Sum totals[8][VALUES];
    const Tile tile = problem.tile(blockIdx.x);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, split = warp % problem.splits;
    const int features = problem.gated() ? ROWS / 2 : ROWS;
    const int feature = (tile.feature_tile * (8 / problem.splits) + warp / problem.splits) * features;
    const int token = tile.token_tile * TOKENS;

    // Rows past an operand's last repeat it, and their sums go unused.
    Reader rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        rows[r] = {problem.weights[problem.source_of(r / 2)], tile.batch, min(feature + (r & (features - 1)), problem.n - 1)};
    }
    Sum sums[VALUES] = {};
    const int stride = 128 * problem.splits;
    int first = 128 * split + 4 * lane;
    const auto multiply = [&]<int STEPS>(auto fetch) {
        typename Reader::Raw raw[STEPS][ROWS];
#pragma unroll
        for (int i = 0; i < STEPS * ROWS; i++) {
            raw[i / ROWS][i % ROWS] = fetch(rows[i % ROWS], problem.weights[0], first + i / ROWS * stride);
        }
#pragma unroll
        for (int step = 0; step < STEPS; step++, first += stride) {
            Vector<T, 4> weights[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) weights[r] = Reader::decode(raw[step][r], first);
#pragma unroll
            for (int t = 0; t < TOKENS; t++) {
                const RowReader<T> row(problem.x, tile.batch, min(token + t, problem.m - 1));
                const Vector<T, 4> x = fetch(row, problem.x, first);
#pragma unroll
                for (int i = 0; i < 4 * ROWS; i++) {
                    Sum& sum = sums[t * ROWS + i % ROWS];
                    sum = fma(widen(weights[i % ROWS].at[i / ROWS]), widen(x.at[i / ROWS]), sum);
                }
            }
        }
    };
    wait_for_earlier_kernels();
    if (problem.x_vectors && (SPARSE || problem.weight_vectors)) {
#pragma unroll 1
        while (first + (UNROLL - 1) * stride + 4 <= problem.k) {
            multiply.template operator()<UNROLL>([](const auto& row, const Strided&, int column) { return row.fetch_whole(column); });
        }
    }
#pragma unroll 1
    while (first < problem.k) {
        multiply.template operator()<1>([&](const auto& row, const Strided& of, int column) { return row.fetch_any(of, column, problem.k); });
    }
    const Sum total = sum_over_warp<VALUES>(sums);
    if (lane * VALUES % 32 == 0) totals[warp][lane * VALUES / 32] = total;
    __syncthreads();

    if (split != 0 || lane >= VALUES || lane % ROWS >= features) return;
    Patch<T, 1, 1>(problem, tile.batch, token + lane / ROWS, feature + lane % ROWS, problem.n)
        .finish(problem, [&](Sum(&value)[1][1], bool gating) {
            value[0][0] = 0;
            for (int i = 0; i < problem.splits; i++) value[0][0] += totals[warp + i][lane + 2 * gating];
        });
}

#define KERNEL(form, T, SPARSE, TOKENS)                                                \
    extern "C" __global__ void __launch_bounds__(256, TOKENS * sizeof(T) > 32 ? 1 : 2) \
        stream_1x##TOKENS##_##form##_##T(const __grid_constant__ Problem problem) {             \
        stream_product<T, SPARSE, TOKENS>(problem);                                    \
    }
#define KERNELS(TOKENS)                       \
    KERNEL(dense, f16, false, TOKENS)  \
    KERNEL(dense, bf16, false, TOKENS) \
    KERNEL(dense, f32, false, TOKENS)  \
    KERNEL(dense, f64, false, TOKENS)  \
    KERNEL(sparse, f32, true, TOKENS)  \
    KERNEL(sparse, f64, true, TOKENS)

KERNELS(1)
KERNELS(4)
KERNELS(8)
