// Tensor-core fragments that a warp loads straight from global memory, in any layout.
//
// Four lanes share a row, each with its own runs along K. That permutes K, but alike in both
// operands.
#pragma once

#include "gemm/runs.cuh"
#include "gemm/warp_tile.cuh"
#include "ptx/mma.cuh"

// A lane's runs of one step, in `ROWS` rows of an operand.
template <class T, int ROWS, int RUNS>
struct Fragments {
    static constexpr int LENGTH = Run<T>::LENGTH, STEP = 4 * RUNS * LENGTH;
    using Values = typename Run<T>::Values[ROWS][RUNS];
    // For 2:4 weights, the row's first block.
    const T* starts[ROWS];
    Run<T> runs[ROWS][RUNS];

    // Calls `use(fetch, decode)` with the fastest pair of them that suits the step from `column`.
    // `stride_of(row)` is a row's stride along K.
    template <class Stride, class Use>
    DEVICE void by_layout(Layout layout, int column, int k, Stride stride_of, Use use) {
        const auto with = [&](auto fetch, auto decode) {
            use([&] { each(column, [&](int r, int i, int at) { fetch(runs[r][i], r, at); }); },
                [&](Values& values) {
                    each(column, [&](int r, int i, int) { values[r][i] = decode(runs[r][i], r); });
                });
        };
        if (layout == Layout::ALIGNED_ROWS && (column + STEP <= k || k % LENGTH == 0)) {
            return with(
                [&](Run<T>& run, int r, int at) { run.fetch_aligned(starts[r] + at, at < k); },
                [&](const Run<T>& run, int) { return run.from_aligned(); });
        }
        if constexpr (sizeof(T) == 2) {
            if (layout == Layout::ROWS && column + STEP + LENGTH <= k) {
                return with([&](Run<T>& run, int r, int at) { run.fetch_shifted(starts[r] + at); },
                            [&](const Run<T>& run, int r) { return run.from_shifted(starts[r]); });
            }
        }
        with([&](Run<T>& run, int r,
                 int at) { run.fetch_apart(starts[r] + at * stride_of(r), stride_of(r), k - at); },
             [&](const Run<T>& run, int) { return run.from_apart(); });
    }

    // `place_of(row)` is a row's place in its 2:4 block.
    template <class Place>
    DEVICE void expand(int column, Place place_of, Values& values) const {
        using Reader = RowReader<T, true>;
        typename Reader::Raw groups[ROWS][RUNS][LENGTH / 4];
        each(column, [&](int r, int i, int at) {
            Reader reader;
            reader.block = reinterpret_cast<const char*>(starts[r]), reader.row = place_of(r);
#pragma unroll
            for (int j = 0; j < LENGTH / 4; j++) groups[r][i][j] = reader.fetch_whole(at + 4 * j);
        });
        each(column, [&](int r, int i, int at) {
#pragma unroll
            for (int j = 0; j < LENGTH / 4; j++) {
                const Vector<T, 4> group = Reader::decode(groups[r][i][j], at + 4 * j);
                memcpy(values[r][i].at + 2 * j, &group, sizeof group);
            }
        });
    }

  private:
    template <class Visit>
    static DEVICE void each(int column, Visit visit) {
        __builtin_assume(column >= 0 && column % STEP == 0);
        each_of<RUNS, ROWS>(
            [&](int i, int r) { visit(r, i, column + (4 * i + threadIdx.x % 4) * LENGTH); });
    }
};

// Rows past an operand's last repeat it, and their sums go unused.
template <class T, int TOKENS, int RUNS>
class TokenFragments : public Fragments<T, TOKENS / 8, RUNS> {
  public:
    DEVICE TokenFragments(const WarpProblem& launch) : launch(launch) {}

    DEVICE void move_to(int batch, int token) {
#pragma unroll
        for (int j = 0; j < TOKENS / 8; j++) {
            const int row = min(token + 8 * j + int(threadIdx.x % 32 / 4), launch.problem.m - 1);
            this->starts[j] = launch.problem.x.template at<T>(batch, row, 0);
        }
    }

    // Other work may run between these two.
    DEVICE void fetch(int column) {
        use(column, [](auto fetch, auto) { fetch(); });
    }
    DEVICE void decode(int column, typename TokenFragments::Values& values) {
        use(column, [&](auto, auto decode) { decode(values); });
    }

  private:
    const WarpProblem& launch;

    template <class Use>
    DEVICE void use(int column, Use use) {
        const Problem& problem = launch.problem;
        this->by_layout(launch.x, column, problem.k, [&](int) { return problem.x.column; }, use);
    }
};

// In the gated form the later half of the rows gates the earlier.
template <class T, int FEATURES, int RUNS>
class WeightFragments : public Fragments<T, FEATURES / 8, RUNS> {
  public:
    // The tile's output features.
    const int count, first;

    DEVICE WeightFragments(const WarpProblem& launch, Tile tile)
        : count(launch.problem.gated() ? FEATURES / 2 : FEATURES), first(tile.feature_tile * count),
          launch(launch) {
#pragma unroll
        for (int r = 0; r < FEATURES / 8; r++) {
            this->starts[r] =
                launch.weights == Layout::PACKED
                    ? reinterpret_cast<const T*>(RowReader<T, true>(source(r), 0, first).block)
                    : source(r).template at<T>(tile.batch, min(row(r), launch.problem.n - 1), 0);
        }
    }

    DEVICE void load(int column, typename WeightFragments::Values& values) {
        if (launch.weights == Layout::PACKED) {
            this->expand(column, [&](int r) { return row(r) & 63; }, values);
        } else {
            this->by_layout(
                launch.weights, column, launch.problem.k, [&](int r) { return source(r).column; },
                [&](auto fetch, auto decode) { fetch(), decode(values); });
        }
    }

  private:
    const WarpProblem& launch;

    DEVICE const Strided& source(int r) const {
        return launch.problem.weights[launch.problem.source_of(r / (FEATURES / 16))];
    }
    DEVICE int row(int r) const { return first + (8 * r & (count - 1)) + threadIdx.x % 32 / 4; }
};

// The type that the tensor cores sum in. f32 widens on its way to them.
template <class T>
using FragmentSum = std::conditional_t<sizeof(T) == 2, f32, f64>;

// Adds one run of each row of weights, times one of eight tokens, to their fragments.
template <class T, class Values, int ROWS, int RUNS>
DEVICE void multiply_runs(FragmentSum<T>* sums, const Values (&weights)[ROWS][RUNS],
                          const Values (&x)[RUNS], int run) {
    each_of<2, ROWS / 2>([&](int half, int i) {
        using Pair = std::conditional_t<sizeof(T) == 2, uint2, double2>;
        const auto pair = [&](Values of) { return Pair{of.at[2 * half], of.at[2 * half + 1]}; };
        const auto upper = pair(weights[2 * i][run]), lower = pair(weights[2 * i + 1][run]);
        if constexpr (sizeof(T) == 2) {
            mma::dense<T>(sums + 4 * i, {upper.x, lower.x, upper.y, lower.y}, pair(x[run]));
        } else {
            mma::dense(sums + 4 * i, upper, lower, pair(x[run]));
        }
    });
}
