// 16-bit products on `mma.sync` and `mma.sp`, for every chip without `wgmma`.
//
// A block takes one panel by 16 to 128 tokens, through a `cp.async` ring of 64 columns per stage
// that fits in 99 KB. Its eight warps form 4 x 2: each takes 32 rows of weights by half the
// tokens. Operands run along K and are aligned to 16 bytes.
#include "gemm/warp_tile.cuh"
#include "ptx/mma.cuh"

// Where the 16-byte piece of a 128-byte row lies, so that eight rows cover all banks.
DEVICE int swizzled(int row, int piece) { return row * 128 + (piece ^ (row & 7)) * 16; }

template <class T, bool SPARSE, int TOKENS>
struct AmpereTile {
    static constexpr int X_BYTES = TOKENS * 128;
    static constexpr int SLAB_BYTES = SPARSE ? Packed24<T>::BLOCK_BYTES : SLAB * 128;
    static constexpr int STAGE_BYTES = X_BYTES + 2 * SLAB_BYTES;
    static constexpr int STAGES = TOKENS == 128 ? 3 : 4;
    static constexpr int FRAGMENTS = TOKENS / 16;

    const Problem& problem;
    Tile tile;
    f32 sums[2 * FRAGMENTS * 4] = {};

    // Rows past the operand's last repeat it, and their sums go unused.
    template <int ROWS>
    DEVICE void load_rows(uint32_t to, const Strided& matrix, int first, int rows, int step) const {
        const int piece = threadIdx.x % 8, column = step * 64 + piece * 8;
        const int bytes = min(max(problem.k - column, 0), 8) * 2;
        const T* start = matrix.at<T>(tile.batch, 0, 0) + (bytes ? column : 0);
#pragma unroll
        for (int band = 0; band < ROWS; band += 32) {
            const int row = band + threadIdx.x / 8;
            if (ROWS < 32 && row >= ROWS) return;
            async_copy::load(to + swizzled(row, piece),
                             start + min(first + row, rows - 1) * matrix.row, bytes);
        }
    }

    DEVICE void load(uint32_t stage, int step) const {
        load_rows<TOKENS>(stage, problem.x, tile.token_tile * TOKENS, problem.m, step);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t to = stage + X_BYTES + half * SLAB_BYTES;
            if constexpr (SPARSE) {
                const char* block = problem.packed_block<T>(tile.feature_tile, half, step);
                for (int at = threadIdx.x * 16; at < SLAB_BYTES; at += 4096) {
                    async_copy::load(to + at, block + at, 16);
                }
            } else {
                load_rows<SLAB>(to, problem.weights[problem.source_of(half)],
                                problem.slab_of(tile.feature_tile, half) * SLAB, problem.n, step);
            }
        }
    }

    // Over the 32 columns in `HALF` of a stage.
    template <int HALF>
    DEVICE void multiply(const char* stage, int warp_feature, int warp_token) {
        const int lane = threadIdx.x % 32;
        uint4 a[2][2];
        uint32_t metadata[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t first = warp_feature + i * (problem.gated() ? SLAB : 16);
            const char* slab = stage + X_BYTES + first / SLAB * SLAB_BYTES;
            const int band = first % SLAB, row = band + lane % 16;
            if constexpr (SPARSE) {
                a[i][0] = load_blocks(shared_address(slab) +
                                      Packed24<T>::span_offset(row, 2 * HALF + lane / 16));
                metadata[i] = reinterpret_cast<const uint32_t*>(
                    slab + Packed24<T>::VALUE_BYTES)[band * 2 + lane];
            } else {
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    a[i][j] = load_blocks(shared_address(slab) +
                                          swizzled(row, 4 * HALF + 2 * j + lane / 16));
                }
            }
        }
#pragma unroll
        for (int j = 0; j < FRAGMENTS; j++) {
            const uint4 b =
                load_blocks(shared_address(stage) +
                            swizzled(warp_token + 8 * j + lane % 8, 4 * HALF + lane / 8));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                f32* fragment = sums + (2 * j + i) * 4;
                if constexpr (SPARSE) {
                    mma::sparse<T, HALF>(fragment, a[i][0], b, metadata[i]);
                } else {
                    mma::dense<T>(fragment, a[i][0], {b.x, b.y});
                    mma::dense<T>(fragment, a[i][1], {b.z, b.w});
                }
            }
        }
    }

    DEVICE void run() {
        extern __shared__ __align__(128) char shared[];
        const int warp = threadIdx.x / 32, split = blockIdx.x % problem.splits;
        const int warp_feature = warp % 4 * (problem.gated() ? 16 : 32);
        const int warp_token = warp / 4 * TOKENS / 2;
        const int2 steps = problem.share_of((problem.k + 63) / 64, split);
        const auto stage_of = [&](uint32_t step) { return shared + step % STAGES * STAGE_BYTES; };
        wait_for_earlier_kernels();
#pragma unroll 1
        for (int step = steps.x - (STAGES - 1); step < steps.y; step++) {
            async_copy::wait<STAGES - 2>();
            __syncthreads();
            const int ahead = step + STAGES - 1;
            if (ahead < steps.y) load(shared_address(stage_of(ahead)), ahead);
            async_copy::commit();
            if (step < steps.x) continue;
            multiply<0>(stage_of(step), warp_feature, warp_token);
            multiply<1>(stage_of(step), warp_feature, warp_token);
        }
        // The sums are staged where the operands were.
        __syncthreads();
        f32* staged = reinterpret_cast<f32*>(shared) + warp * 8 * WARP_PITCH<f32, 32>;
        const Sharers sharers = {blockIdx.x / problem.splits * 8 + warp,
                                 (blockIdx.x - split) * 8 + warp, 8, problem.splits, split};
        if (problem.splits > 1 && !merge_sums(problem, sharers, sums)) return;
        finish_warp_tile<T, 32>(
            problem, tile.batch, tile.feature_tile * problem.panel_features() + warp_feature,
            tile.token_tile * TOKENS + warp_token, TOKENS / 2, staged, [&](int eighth) {
                with_constant<FRAGMENTS>(eighth,
                                         [&](int j) { stage_tokens<32>(staged, sums + 8 * j); });
            });
    }
};

#define KERNEL(form, T, SPARSE, TOKENS)                                                          \
    extern "C" __global__ void __launch_bounds__(256, 2)                                         \
        mma_128x##TOKENS##_##form##_##T(const __grid_constant__ Problem problem) {               \
        AmpereTile<T, SPARSE, TOKENS>{problem, problem.tile(blockIdx.x / problem.splits)}.run(); \
    }
#define KERNELS(TOKENS)                \
    KERNEL(dense, f16, false, TOKENS)  \
    KERNEL(dense, bf16, false, TOKENS) \
    KERNEL(sparse, f16, true, TOKENS)  \
    KERNEL(sparse, bf16, true, TOKENS)

KERNELS(16)
KERNELS(64)
KERNELS(128)
