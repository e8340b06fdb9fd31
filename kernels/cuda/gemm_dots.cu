// Products too small or too thin for any tile: each thread takes one output, along all of K.
#include "gemm/reader.cuh"
#include "gemm/warp_tile.cuh"

template <class T, bool SPARSE>
DEVICE Accumulator<T> dot(const Problem& problem, const Strided& weights, Tile at) {
    const RowReader<T> x(problem.x, at.batch, at.token_tile);
    const RowReader<T, SPARSE> row(weights, at.batch, at.feature_tile);
    Accumulator<T> sum = 0;
#pragma unroll 1
    for (int column = 0; column < problem.k; column += 4) {
        const auto raw = row.fetch_any(weights, column, problem.k);
        const Vector<T, 4> b = x.fetch_any(problem.x, column, problem.k),
                           a = row.decode(raw, column);
#pragma unroll
        for (int i = 0; i < 4; i++) sum = fma(widen(a.at[i]), widen(b.at[i]), sum);
    }
    return sum;
}

template <class T>
DEVICE void dots_product(const WarpProblem& launch) {
    const Problem& problem = launch.problem;
    const uint32_t index = blockIdx.x * 256 + threadIdx.x;
    const Tile at = small_tile(problem, index);
    wait_for_earlier_kernels();
    if (index >= problem.tiles) return;
    const Patch<T, 1, 1, false> output(problem, at.batch, at.feature_tile, problem.n);
    output.finish(output.start(at.token_tile), [&](int, int, bool gating) {
        const Strided& weights = problem.weights[gating];
        return launch.weights == Layout::PACKED ? dot<T, true>(problem, weights, at)
                                                : dot<T, false>(problem, weights, at);
    });
}

#define KERNEL(T)                                                      \
    extern "C" __global__ void __launch_bounds__(256, 6)               \
        dots_1x1_any_##T(const __grid_constant__ WarpProblem launch) { \
        dots_product<T>(launch);                                       \
    }

KERNEL(f16)
KERNEL(bf16)
KERNEL(f32)
KERNEL(f64)
