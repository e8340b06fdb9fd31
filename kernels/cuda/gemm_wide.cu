// f32 products by FMA, and f64 products on the f64 tensor cores.
//
// A block takes one panel by 32 to 128 tokens, 16 columns at a time. The next columns pass through
// registers into the other of two shared buffers, so any strides will do, and 2:4 weights expand on
// the way: no instruction multiplies these types sparsely. The eight warps form 2 x 4: each takes a
// slab by a quarter of the tokens.
#include "gemm/block_tile.cuh"
#include "gemm/reader.cuh"
#include "ptx/mma.cuh"

constexpr int STEP = 16;
// Sixteen bytes of padding spread eight rows over all banks.
template <class T>
constexpr int PITCH = STEP + 16 / sizeof(T);

template <class T, int TOKENS>
struct WarpTile;

// Lanes form 8 x 4, and each takes every eighth feature by every fourth token.
template <int TOKENS>
struct WarpTile<f32, TOKENS> {
    f32 sums[8 * TOKENS / 4] = {};

    DEVICE void multiply(const f32* weights, const f32* x) {
        using Four = Vector<f32, 4>;
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int column = 0; column < STEP; column += 4) {
            Four b[TOKENS / 4];
#pragma unroll
            for (int j = 0; j < TOKENS / 4; j++) {
                b[j] = *reinterpret_cast<const Four*>(x + (4 * j + lane / 8) * PITCH<f32> + column);
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const Four a = *reinterpret_cast<const Four*>(weights + (8 * i + lane % 8) * PITCH<f32> + column);
#pragma unroll
                for (int c = 0; c < 4; c++) {
#pragma unroll
                    for (int j = 0; j < TOKENS / 4; j++) {
                        sums[j * 8 + i] = fma(a.at[c], b[j].at[c], sums[j * 8 + i]);
                    }
                }
            }
        }
    }

    DEVICE void stage(f32* corner) const {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < 2 * TOKENS; i++) {
            corner[(i / 8 * 4 + lane / 8) * STAGED_PITCH + i % 8 * 8 + lane % 8] = sums[i];
        }
    }
};

// Lane `l` feeds columns `4(l%4)..` to four products, so that its loads are vectors.
template <int TOKENS>
struct WarpTile<f64, TOKENS> {
    static constexpr int FRAGMENTS = TOKENS / 8;
    f64 sums[4 * FRAGMENTS * 4] = {};

    DEVICE void multiply(const f64* weights, const f64* x) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int column = 0; column < 4; column += 2) {
            const auto pair = [&](const f64* rows, int row) {
                return *reinterpret_cast<const double2*>(rows + (row + lane / 4) * PITCH<f64> + lane % 4 * 4 + column);
            };
            double2 b[FRAGMENTS];
#pragma unroll
            for (int j = 0; j < FRAGMENTS; j++) b[j] = pair(x, 8 * j);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const double2 upper = pair(weights, 16 * i), lower = pair(weights, 16 * i + 8);
                f64* band = sums + i * FRAGMENTS * 4;
#pragma unroll
                for (int j = 0; j < FRAGMENTS; j++) mma::dense(band + 4 * j, upper.x, lower.x, b[j].x);
#pragma unroll
                for (int j = 0; j < FRAGMENTS; j++) mma::dense(band + 4 * j, upper.y, lower.y, b[j].y);
            }
        }
    }

    DEVICE void stage(f64* corner) const {
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS; i++) {
            stage_fragment(corner + i % FRAGMENTS * 8 * STAGED_PITCH + i / FRAGMENTS * 16, sums + 4 * i);
        }
    }
};

template <class T, bool SPARSE, int TOKENS>
DEVICE void wide_product(const Problem& problem) {
    constexpr int X_BANDS = (TOKENS + 63) / 64, BUFFER = (PANEL + TOKENS) * PITCH<T>;
    extern __shared__ __align__(16) char shared[];
    wait_for_earlier_kernels();
    if (problem.skipped()) return;
    const Tile tile = problem.tile(blockIdx.x / problem.splits);
    const int2 steps = problem.share_of((problem.k + STEP - 1) / STEP, blockIdx.x % problem.splits);

    // Rows past an operand's last repeat it, and their sums go unused.
    const Quarter of_weights(problem.weights[0]), of_x(problem.x);
    const bool loads_x = TOKENS >= 64 || of_x.row < TOKENS;
    RowReader<T, SPARSE> weight_rows[2];
    RowReader<T> x_rows[X_BANDS];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int row = problem.slab_of(tile.feature_tile, i) * SLAB + of_weights.row;
        weight_rows[i] = {problem.weights[problem.source_of(i)], tile.batch, min(row, problem.n - 1)};
    }
#pragma unroll
    for (int i = 0; i < X_BANDS; i++) {
        const int row = tile.token_tile * TOKENS + 64 * i + of_x.row;
        x_rows[i] = {problem.x, tile.batch, min(row, problem.m - 1)};
    }

    const int warp_feature = threadIdx.x / 32 % 2 * SLAB, warp_token = threadIdx.x / 64 * TOKENS / 4;
    const auto row_in = [&](int step, int row) {
        return reinterpret_cast<T*>(shared) + (step & 1) * BUFFER + row * PITCH<T>;
    };
    WarpTile<T, TOKENS / 4> warp;
    typename RowReader<T, SPARSE>::Raw weights[2];
    Vector<T, 4> x[X_BANDS];
    const auto fetch = [&](int step) {
        const bool within = (step + 1) * STEP <= problem.k;
        with_fetch(within && (SPARSE || problem.weight_vectors), problem.k, [&](auto fetch) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                weights[i] = fetch(weight_rows[i], problem.weights[0], step * STEP + 4 * of_weights.piece);
            }
        });
        if (!loads_x) return;
        with_fetch(within && problem.x_vectors, problem.k, [&](auto fetch) {
#pragma unroll
            for (int i = 0; i < X_BANDS; i++) x[i] = fetch(x_rows[i], problem.x, step * STEP + 4 * of_x.piece);
        });
    };
    const auto store = [&](int step) {
        const auto group = [&](int band, Quarter of) {
            return reinterpret_cast<Vector<T, 4>*>(row_in(step, 64 * band + of.row)) + of.piece;
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            *group(i, of_weights) = RowReader<T, SPARSE>::decode(weights[i], 4 * of_weights.piece);
        }
#pragma unroll
        for (int i = 0; i < X_BANDS; i++) {
            if (loads_x) *group(2 + i, of_x) = x[i];
        }
    };

    // Columns past K read as zero, so the steps beyond the last need no test.
    fetch(steps.x);
    store(steps.x);
    fetch(steps.x + 1);
#pragma unroll 1
    for (int step = steps.x; step < steps.y; step++) {
        __syncthreads();
        // Half of the warps multiply while the other half move operands.
        const bool moves_first = threadIdx.x >= 128;
#pragma unroll 1
        for (int turn = 0; turn < 2; turn++) {
            if (moves_first == (turn == 0)) {
                store(step + 1);
                fetch(step + 2);
            } else {
                warp.multiply(row_in(step, warp_feature), row_in(step, PANEL + warp_token));
            }
        }
    }
    if (!merge_splits(problem, warp.sums)) return;
    finish_tile<T, TOKENS>(problem, tile, shared, warp_token,
                           [&](T* corner) { warp.stage(corner + warp_feature); });
}

#define KERNEL(form, T, SPARSE, TOKENS)                                                 \
    extern "C" __global__ void __launch_bounds__(256, TOKENS * sizeof(T) > 256 ? 1 : 2) \
        wide_1x##TOKENS##_##form##_##T(const __grid_constant__ Problem problem) {              \
        wide_product<T, SPARSE, TOKENS>(problem);                                       \
    }
#define KERNELS(TOKENS)                    \
    KERNEL(dense, f32, false, TOKENS) \
    KERNEL(dense, f64, false, TOKENS) \
    KERNEL(sparse, f32, true, TOKENS) \
    KERNEL(sparse, f64, true, TOKENS)

KERNELS(32)
KERNELS(64)
KERNELS(128)
