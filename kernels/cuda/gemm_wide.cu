// f32 and f64 products in tiles, from operands of any layout.
//
// Blocks are persistent. One warpgroup copies operands into a ring, expanding 2:4 weights since no
// instruction multiplies these types sparsely, and eight warps multiply and finish their own parts
// of each tile. Tiles that would leave the last round ragged are cut along K into equal shares.
//
// Hopper's f64 tensor cores are as fast as its f32 FMA units and far easier to feed, so `wide`
// runs f32 on them too. `fma` is for chips with slow f64.
#include "gemm/wide_math.cuh"

// Some steps of a tile.
struct Share {
    uint32_t tile;
    int first, end;
};

// A block's work: whole tiles by turns, then its stretch of the other tiles' steps.
class Shares {
  public:
    DEVICE Shares(const WarpProblem& launch, int steps)
        : launch(launch), steps(steps),
          end(min((blockIdx.x + 1) * launch.stretch,
                  (launch.problem.tiles - launch.whole_tiles) * launch.span)) {}

    // A stretch runs from its last tile back, which keeps blocks at the same K, sharing loads in
    // L2.
    DEVICE bool take(Share& share) {
        if (next < launch.whole_tiles) {
            share = {next, 0, steps};
            next += gridDim.x;
            return true;
        }
        const uint32_t begin = blockIdx.x * launch.stretch;
        if (begin >= end) return false;
        const uint32_t tile = (end - 1) / launch.span, start = tile * launch.span;
        const uint32_t first = max(begin, start);
        share = {launch.whole_tiles + tile, int(first - start), min(int(end - start), steps)};
        end = first;
        return true;
    }

    DEVICE bool is_whole(Share share) const { return share.end - share.first == steps; }

    // From one share to the next, the block or the tile goes up, so their sum names a slot.
    DEVICE Sharers sharers_of(Share share, int warp) const {
        const uint32_t tile = share.tile - launch.whole_tiles;
        const uint32_t first = tile * launch.span / launch.stretch;
        const uint32_t last = ((tile + 1) * launch.span - 1) / launch.stretch;
        return {8 * tile + warp, 8 * (first + tile) + warp, 8, int(last - first + 1),
                int(blockIdx.x - first)};
    }

  private:
    const WarpProblem& launch;
    int steps;
    uint32_t end, next = blockIdx.x;
};

template <class T, template <class, int, int> class MathOf, int ROWS, int TOKENS, int WARP_ROWS>
struct WideKernel {
    using Sum = Accumulator<T>;
    static constexpr int WARPS_DOWN = ROWS / WARP_ROWS, WARP_TOKENS = TOKENS * WARPS_DOWN / 8;
    using Math = MathOf<T, WARP_ROWS, WARP_TOKENS>;
    using Half = Band<T, ROWS / 2, Math::MAY_CROSS>;
    using X = Band<T, TOKENS, Math::MAY_CROSS>;
    using Stages = Ring<T, 2 * Half::SIZE + X::SIZE>;
    static constexpr int STAGED_SIZE = 8 * WARP_PITCH<Sum, WARP_ROWS>;

    static DEVICE void fill(const WarpProblem& launch, Stages ring, Shares shares) {
        const Problem& problem = launch.problem;
        const bool packed = launch.weights == Layout::PACKED;
        for (Share share; shares.take(share);) {
            const Tile tile = problem.tile(share.tile);
            const int token = tile.token_tile * TOKENS, end = share.end * STEP<T>;
            const int rows[2] = {problem.slab_of(tile.feature_tile, 0) * Half::ROWS,
                                 problem.slab_of(tile.feature_tile, 1) * Half::ROWS};
            int column = share.first * STEP<T>;
            const T* x = problem.x.at<T>(tile.batch, token, column);
            const auto load_x = [&](T* stage) {
                X::load(shared_address(stage + 2 * Half::SIZE), x, problem.x, launch.x,
                        problem.m - token, problem.k - column);
                x += STEP<T> * problem.x.column;
            };
            if (packed) {
                // The largest tile's steps are long enough to hide a trip to L2.
                constexpr int AHEAD = TOKENS < 128 ? 2 : 1;
                Expander<T, Half> expander(problem, rows, column, end);
                typename Expander<T, Half>::Groups groups[AHEAD] = {};
#pragma unroll
                for (int i = 0; i < AHEAD; i++) expander.fetch(groups[i], column + i * STEP<T>);
#pragma unroll 1
                while (column < end) {
                    expander.prefetch(column);
#pragma unroll
                    for (int i = 0; i < AHEAD; i++, column += STEP<T>) {
                        if (column >= end) break;
                        T* stage = ring.wait_until_empty();
                        load_x(stage);
                        expander.store(groups[i], stage);
                        ring.publish(true);
                        expander.fetch(groups[i], column + AHEAD * STEP<T>);
                    }
                }
                continue;
            }
            const Strided& first = problem.weights[0];
            const Strided& second = problem.weights[problem.source_of(1)];
            const T* halves[2] = {first.at<T>(tile.batch, rows[0], column),
                                  second.at<T>(tile.batch, rows[1], column)};
#pragma unroll 1
            for (; column < end; column += STEP<T>) {
                T* stage = ring.wait_until_empty();
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const Strided& matrix = half ? second : first;
                    Half::load(shared_address(stage + half * Half::SIZE), halves[half], matrix,
                               launch.weights, problem.n - rows[half], problem.k - column);
                    halves[half] += STEP<T> * matrix.column;
                }
                load_x(stage);
                ring.publish(false);
            }
        }
        ring.drain();
    }

    static DEVICE void multiply(const WarpProblem& launch, Stages ring, Shares shares,
                                Sum* staged) {
        const Problem& problem = launch.problem;
        const int warp = threadIdx.x / 32, token = warp / WARPS_DOWN * WARP_TOKENS;
        const int feature = warp % WARPS_DOWN * (problem.gated() ? WARP_ROWS / 2 : WARP_ROWS);
        const auto start = [](int row) {
            return Start{row / Half::ROWS * Half::SIZE, row % Half::ROWS};
        };
        const Starts starts = {
            {start(feature), start(feature + (problem.gated() ? Half::ROWS : WARP_ROWS / 2))},
            {2 * Half::SIZE, token}};
        staged += warp * STAGED_SIZE;
        for (Share share; shares.take(share);) {
            const Tile tile = problem.tile(share.tile);
            Sum sums[WARP_ROWS * WARP_TOKENS / 32];
            const int first_feature = problem.slab_of(tile.feature_tile, 0) * Half::ROWS + feature;
            const int first_token = tile.token_tile * TOKENS + token;
            // A warp past the edge leaves its tensor core to the others.
            if (first_feature >= problem.n || first_token >= problem.m) {
#pragma unroll 1
                for (int step = share.first; step < share.end; step++) {
                    ring.wait_until_full();
                    ring.leave().arrive();
                }
                continue;
            }
            Math::template multiply<Half, X>(ring, share.end - share.first, starts, launch, sums);
            if (shares.is_whole(share) ||
                merge_sums(problem, shares.sharers_of(share, warp), sums)) {
                finish_warp_tile<T, WARP_ROWS>(
                    problem, tile.batch, first_feature, first_token, WARP_TOKENS, staged,
                    [&](int eighth) {
                        with_constant<WARP_TOKENS / 8>(
                            eighth, [&](int j) { Math::stage(staged, sums, j); });
                    });
            }
        }
    }

    static DEVICE void run(const WarpProblem& launch) {
        extern __shared__ __align__(128) char shared[];
        const Problem& problem = launch.problem;
        // The barriers, each warp's staged sums, then the ring.
        Sum* staged = reinterpret_cast<Sum*>(shared + 128);
        const Stages ring = {reinterpret_cast<T*>(staged + 8 * STAGED_SIZE), shared_address(shared),
                             problem.stages};
        if (threadIdx.x < MOST_STAGES) {
            Mbarrier{ring.barriers + 8 * threadIdx.x}.init(
                launch.weights == Layout::PACKED ? 2 * COPY_THREADS : COPY_THREADS);
        }
        __syncthreads();
        const Shares shares(launch, max((problem.k + STEP<T> - 1) / STEP<T>, 1));
        wait_for_earlier_kernels();
        if (problem.skipped()) return;
        // Sums of 64 x 32 in f64 need more than an even share of the registers.
        constexpr bool LENDS = Math::MAY_CROSS && WARP_ROWS * WARP_TOKENS > 1024;
        if (threadIdx.x >= MATH_THREADS) {
            if constexpr (LENDS) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
            fill(launch, ring, shares);
        } else {
            if constexpr (LENDS) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
            multiply(launch, ring, shares, staged);
        }
    }
};

#define KERNEL(name, Math, T, ROWS, TOKENS, WARP_ROWS, BLOCKS)                           \
    extern "C" __global__ void __launch_bounds__(MATH_THREADS + COPY_THREADS, BLOCKS)    \
        name##_##ROWS##x##TOKENS##_any_##T(const __grid_constant__ WarpProblem launch) { \
        WideKernel<T, Math, ROWS, TOKENS, WARP_ROWS>::run(launch);                       \
    }
#define KERNELS(T)                              \
    KERNEL(wide, TensorMath, T, 64, 64, 32, 1)  \
    KERNEL(wide, TensorMath, T, 128, 32, 32, 1) \
    KERNEL(wide, TensorMath, T, 128, 64, 32, 1)

KERNELS(f64)
KERNEL(fma, FmaMath, f32, 128, 32, 32, 1)
KERNEL(fma, FmaMath, f32, 128, 128, 64, 1)
#if __CUDA_ARCH__ >= 900
KERNELS(f32)
KERNEL(wide, TensorMath, f32, 128, 128, 64, 1)
KERNEL(wide, TensorMath, f64, 128, 128, 64, 1)
// With two blocks in a multiprocessor, one multiplies while the other finishes a tile. f64 has too
// few registers for that.
KERNEL(twin, TensorMath, f32, 64, 64, 32, 2)
#endif
