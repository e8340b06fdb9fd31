// f32 products by FMA, and f64 products on the f64 tensor cores.
//
// A block takes one panel by 32 to 128 tokens, through a `cp.async` ring of 16 columns per stage,
// and any strides will do. No instruction multiplies these types sparsely, so 2:4 weights pass
// through registers and expand on the way. The eight warps form 2 x 4: each takes a slab by a
// quarter of the tokens.
#include "gemm/block_tile.cuh"
#include "gemm/reader.cuh"
#include "ptx/mma.cuh"

constexpr int STEP = 16;
// The padding spreads a warp's rows over all banks.
constexpr int PITCH = STEP + 4;

template <class T, int TOKENS>
struct WarpTile;

// Lanes form 8 x 4, and each takes every eighth feature by every fourth token. Neighbours share one
// or the other, which halves the cost of their loads.
template <int TOKENS>
struct WarpTile<f32, TOKENS> {
    f32 sums[8 * TOKENS / 4] = {};
    int feature = threadIdx.x / 2 % 8, token = threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2;

    // Where this lane's operands start in a stage, given the warp's first row.
    DEVICE int first_weight(int row) const { return (row + feature) * PITCH; }
    DEVICE int first_x(int row) const { return (row + token) * PITCH; }

    DEVICE void multiply(const f32* weights, const f32* x, int half) {
        using Four = Vector<f32, 4>;
#pragma unroll
        for (int column = 8 * half; column < 8 * half + 8; column += 4) {
            Four b[TOKENS / 4];
#pragma unroll
            for (int j = 0; j < TOKENS / 4; j++) {
                b[j] = *reinterpret_cast<const Four*>(x + 4 * j * PITCH + column);
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const Four a = *reinterpret_cast<const Four*>(weights + 8 * i * PITCH + column);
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
#pragma unroll
        for (int i = 0; i < 2 * TOKENS; i++) {
            corner[(i / 8 * 4 + token) * STAGED_PITCH + i % 8 * 8 + feature] = sums[i];
        }
    }
};

template <int TOKENS>
struct WarpTile<f64, TOKENS> {
    static constexpr int FRAGMENTS = TOKENS / 8;
    f64 sums[4 * FRAGMENTS * 4] = {};

    DEVICE int first_weight(int row) const {
        return (row + threadIdx.x % 32 / 4) * PITCH + threadIdx.x % 4;
    }
    DEVICE int first_x(int row) const { return first_weight(row); }

    DEVICE void multiply(const f64* weights, const f64* x, int half) {
        const auto pair = [&](const f64* rows, int row) {
            const f64* first = rows + row * PITCH + 8 * half;
            return double2{first[0], first[4]};
        };
        double2 b[FRAGMENTS];
#pragma unroll
        for (int j = 0; j < FRAGMENTS; j++) b[j] = pair(x, 8 * j);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const double2 upper = pair(weights, 16 * i), lower = pair(weights, 16 * i + 8);
#pragma unroll
            for (int j = 0; j < FRAGMENTS; j++)
                mma::dense(sums + (i * FRAGMENTS + j) * 4, upper, lower, b[j]);
        }
    }

    DEVICE void stage(f64* corner) const {
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS; i++) {
            stage_fragment(corner + i % FRAGMENTS * 8 * STAGED_PITCH + i / FRAGMENTS * 16,
                           sums + 4 * i);
        }
    }
};

// Copies one step of up to 64 dense rows. Rows past the operand's last repeat it, and their sums go
// unused.
template <class T, int ROWS>
struct Band {
    const T* start;

    DEVICE Band(const Strided& matrix, int batch, int first, int rows)
        : start(matrix.at<T>(batch, min(first + Quarter(matrix).row, rows - 1), 0)) {}

    // For aligned rows along K, and a step within it.
    DEVICE void load_whole(T* rows, int step) const {
        constexpr int PER_VECTOR = 16 / sizeof(T);
        if (threadIdx.x / 4 >= ROWS && ROWS < 64) return;
        const int column = threadIdx.x % 4 * PER_VECTOR;
        const uint32_t to = shared_address(rows + threadIdx.x / 4 * PITCH + column);
#pragma unroll
        for (int i = 0; i < STEP; i += 4 * PER_VECTOR) {
            async_copy::load(to + i * sizeof(T), start + (step * STEP + column) + i, 16);
        }
    }

    DEVICE void load_any(T* rows, const Strided& matrix, int step, int k) const {
        const Quarter quarter(matrix);
        if (quarter.row >= ROWS && ROWS < 64) return;
        const uint32_t to = shared_address(rows + quarter.row * PITCH + quarter.piece);
        const int first = step * STEP + quarter.piece;
        const T* from = start + first * matrix.column;
#pragma unroll
        for (int i = 0; i < STEP; i += 4, from += 4 * matrix.column) {
            async_copy::load_value(to + i * sizeof(T), first + i < k ? from : start, first + i < k);
        }
    }
};

template <class T, bool SPARSE, int TOKENS>
DEVICE void wide_product(const Problem& problem) {
    constexpr int X_ROWS = TOKENS < 64 ? TOKENS : 64, BUFFER = (PANEL + TOKENS) * PITCH;
    extern __shared__ __align__(16) char shared[];
    // Barriers per stage let the warps drift apart, so that one's loads run under another's math.
    __shared__ uint64_t barriers[8][2];
    const uint32_t first_barrier = opaque(shared_address(barriers));
    const auto full = [&](Cursor at) { return Mbarrier{first_barrier + 16 * at.slot}; };
    const auto empty = [&](Cursor at) { return Mbarrier{first_barrier + 16 * at.slot + 8}; };
    if (threadIdx.x < 8) {
        full({int(threadIdx.x)}).init(SPARSE ? 512 : 256);
        empty({int(threadIdx.x)}).init(256);
    }
    __syncthreads();
    wait_for_earlier_kernels();
    if (problem.skipped()) return;
    const Tile tile = problem.tile(blockIdx.x / problem.splits);
    const int2 steps = problem.share_of((problem.k + STEP - 1) / STEP, blockIdx.x % problem.splits);
    const auto row_in = [&](Cursor at, int row) {
        return reinterpret_cast<T*>(shared) + at.slot * BUFFER + row * PITCH;
    };

    const auto slab = [&](int half) {
        const Strided& weights = problem.weights[problem.source_of(half)];
        const int first = problem.slab_of(tile.feature_tile, half) * SLAB;
        if constexpr (SPARSE)
            return RowReader<T, true>(weights, 0, min(first + int(threadIdx.x / 4), problem.n - 1));
        else return Band<T, SLAB>(weights, tile.batch, first, problem.n);
    };
    const auto band = [&](int i) {
        return Band<T, X_ROWS>(problem.x, tile.batch, tile.token_tile * TOKENS + 64 * i, problem.m);
    };
    const decltype(slab(0)) slabs[2] = {slab(0), slab(1)};
    const Band<T, X_ROWS> bands[2] = {band(0), band(1)};
    // The 2:4 groups of the next step to load. Their blocks are padded to whole steps.
    typename RowReader<T, true>::Raw groups[2];
    const int group_column = threadIdx.x % 4 * 4;
    const auto fetch_groups = [&](int step) {
        if constexpr (SPARSE) {
            if (step >= steps.y) return;
#pragma unroll
            for (int i = 0; i < 2; i++)
                groups[i] = slabs[i].fetch_whole(step * STEP + group_column);
            // One step is too short to hide a trip to memory.
            const int block = step / 4 + 2, line = step % 4 * 64 + threadIdx.x % 64;
            if (threadIdx.x < 128 && block * 4 < steps.y && line * 128 < Packed24<T>::BLOCK_BYTES) {
                prefetch_to_l2(problem.packed_block<T>(tile.feature_tile, threadIdx.x / 64, block) +
                               line * 128);
            }
        }
    };
    Cursor filling, reading;
    const auto load = [&](int step) {
        if (step >= steps.y) return;
        empty(filling).wait(filling.parity ^ 1);
        const auto load_bands = [&]<int COUNT>(const auto& from, int row, const Strided& matrix,
                                               bool vectors) {
            if (vectors && (step + 1) * STEP <= problem.k) {
                each_of<COUNT, 1>(
                    [&](int i, int) { from[i].load_whole(row_in(filling, row + 64 * i), step); });
            } else {
                each_of<COUNT, 1>([&](int i, int) {
                    from[i].load_any(row_in(filling, row + 64 * i), matrix, step, problem.k);
                });
            }
        };
        if constexpr (SPARSE) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                T* group = row_in(filling, SLAB * i + threadIdx.x / 4) + group_column;
                *reinterpret_cast<Vector<T, 4>*>(group) = slabs[i].decode(groups[i], group_column);
            }
        } else {
            load_bands.template operator()<2>(slabs, 0, problem.weights[0], problem.weight_vectors);
        }
        load_bands.template operator()<TOKENS / X_ROWS>(bands, PANEL, problem.x, problem.x_vectors);
        full(filling).arrive_after_copies();
        if (SPARSE) full(filling).arrive();
        filling.advance(problem.stages);
        fetch_groups(step + 1);
    };

    const int warp_feature = threadIdx.x / 32 % 2 * SLAB,
              warp_token = threadIdx.x / 64 * TOKENS / 4;
    // A ring that is deep enough keeps one stage as slack for the slowest warp.
    const int ahead = max(problem.stages - 2, 1);
    WarpTile<T, TOKENS / 4> warp;
    fetch_groups(steps.x);
    // Of the two warps that share a tensor core, one refills while the other multiplies.
    const bool refills_first = problem.stages == 2 || opaque(threadIdx.x) < 128;
    const int weights_at = opaque(warp.first_weight(warp_feature)),
              x_at = opaque(warp.first_x(PANEL + warp_token));
#pragma unroll 1
    for (int step = steps.x; step < steps.x + ahead; step++) load(step);
#pragma unroll 1
    for (int step = steps.x; step < steps.y; step++) {
        const T* stage = row_in(reading, 0);
        if (refills_first) load(step + ahead);
        full(reading).wait(reading.parity);
        warp.multiply(stage + weights_at, stage + x_at, 0);
        if (!refills_first) load(step + ahead);
        warp.multiply(stage + weights_at, stage + x_at, 1);
        empty(reading).arrive();
        reading.advance(problem.stages);
    }
    if (!merge_splits(problem, warp.sums)) return;
    finish_tile<T, TOKENS>(problem, tile, shared, warp_token,
                           [&](T* corner) { warp.stage(corner + warp_feature); });
}

#define KERNEL(form, T, SPARSE, TOKENS)                                                 \
    extern "C" __global__ void __launch_bounds__(256, TOKENS * sizeof(T) > 256 ? 1 : 2) \
        wide_128x##TOKENS##_##form##_##T(const __grid_constant__ Problem problem) {     \
        wide_product<T, SPARSE, TOKENS>(problem);                                       \
    }
#define KERNELS(TOKENS)               \
    KERNEL(dense, f32, false, TOKENS) \
    KERNEL(dense, f64, false, TOKENS) \
    KERNEL(sparse, f32, true, TOKENS) \
    KERNEL(sparse, f64, true, TOKENS)

KERNELS(32)
KERNELS(64)
KERNELS(128)
