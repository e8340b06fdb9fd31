// `out = f(sums) * gate * factor + residual`, where `f` is an activation or its derivative.
//
// Memory binds it. A thread takes one run of 16 bytes of sums, and asks for all its operands before
// it computes. A block covers part of one long row, or several short rows.
#include "gemm/activation.cuh"
#include "gemm/problem.cuh"

constexpr int THREADS = 256;

struct Formula {
    Strided sums, gate, factor, residual, out;
    int64_t batches, rows, columns;
    int activation, derivative;
    // Whether every whole run of every operand is contiguous and aligned.
    int vectors;
    int row_threads_log2;
};

// The activation's derivative. It is found at -|x|, where nothing cancels, and then mirrored.
template <class Sum>
DEVICE Sum slope(int activation, Sum x) {
    using Exact = Activations<Sum>;
    if (activation == NONE) return 1;
    if (isnan(x)) return x;
    if (activation == RELU) return x > 0;
    // Every tail has vanished by here, and the cap keeps infinity out of the products.
    const Sum size = fmin(fabs(x), Sum(1e3));
    Sum below;
    if (activation == GELU) {
        const Sum density = exp(size * size / -2) * Sum(0.39894228040143267794);
        below = Exact::normal_distribution(-size) - size * density;
    } else {
        // The logistic function's argument, and `size` times that argument's derivative.
        Sum argument = activation == TANH ? 2 * size : size, growth = size;
        if (activation == GELU_TANH) {
            const Sum linear = size * Sum(1.59576912160573071176);
            const Sum cubic = linear * size * size * Sum(0.044715);
            argument = linear + cubic, growth = linear + 3 * cubic;
        }
        const Sum tail = Exact::sigmoid_of_twice(argument / -2), bell = tail * (1 - tail);
        if (activation == SIGMOID) return bell;
        if (activation == TANH) return 4 * bell;
        below = tail - growth * bell;
    }
    return x < 0 ? below : 1 - below;
}

// A thread's columns of one row.
template <int LENGTH>
struct Run {
    int64_t batch, row, column;
    int count;
    bool whole;

    template <class T>
    DEVICE T* start(const Strided& in) const {
        return reinterpret_cast<T*>(in.address) + batch * in.batch + row * in.row +
               column * in.column;
    }

    template <class T>
    DEVICE Vector<T, LENGTH> load(const Strided& from) const {
        Vector<T, LENGTH> values{};
        if (!from.address) return values;
        if (whole) return *reinterpret_cast<const Vector<T, LENGTH>*>(start<T>(from));
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            if (i < count) values.at[i] = start<T>(from)[i * from.column];
        return values;
    }

    template <class T>
    DEVICE void store(const Strided& to, Vector<T, LENGTH> values) const {
        if (whole) {
            *reinterpret_cast<Vector<T, LENGTH>*>(start<T>(to)) = values;
            return;
        }
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            if (i < count) start<T>(to)[i * to.column] = values.at[i];
    }
};

template <class T, int LENGTH>
DEVICE void evaluate(const Formula& formula, Run<LENGTH> run) {
    using Sum = Accumulator<T>;
    const auto sums = run.template load<Sum>(formula.sums);
    const auto gate = run.template load<Sum>(formula.gate);
    const auto factor = run.template load<T>(formula.factor);
    const auto residual = run.template load<T>(formula.residual);

    Sum values[1][LENGTH];
#pragma unroll
    for (int i = 0; i < LENGTH; i++)
        values[0][i] = formula.derivative ? slope(formula.activation, sums.at[i]) : sums.at[i];
    if (!formula.derivative) Activations<T>::apply(formula.activation, values);

    Vector<T, LENGTH> out;
#pragma unroll
    for (int i = 0; i < LENGTH; i++) {
        Sum value = values[0][i];
        if (formula.gate.address) value *= gate.at[i];
        if (formula.factor.address) value *= widen(factor.at[i]);
        if (formula.residual.address) value += widen(residual.at[i]);
        out.at[i] = narrow<T>(value);
    }
    run.store(formula.out, out);
}

template <class T>
DEVICE void each_run(const Formula& formula) {
    constexpr int LENGTH = 16 / sizeof(Accumulator<T>);
    const int shift = formula.row_threads_log2, height = THREADS >> shift;
    const int64_t column = ((int64_t{blockIdx.x} << shift) + threadIdx.x % (1u << shift)) * LENGTH;
    wait_for_earlier_kernels();
    if (column >= formula.columns) return;
    const int count = min(formula.columns - column, int64_t{LENGTH});
    const bool whole = formula.vectors && count == LENGTH;
    for (int64_t batch = blockIdx.z; batch < formula.batches; batch += gridDim.z) {
        const int64_t first = blockIdx.y * height + (threadIdx.x >> shift);
        for (int64_t row = first; row < formula.rows; row += gridDim.y * height)
            evaluate<T>(formula, Run<LENGTH>{batch, row, column, count, whole});
    }
}

#define KERNEL(T)                                                \
    extern "C" __global__ void __launch_bounds__(THREADS)        \
        pointwise_##T(const __grid_constant__ Formula formula) { \
        each_run<T>(formula);                                    \
    }

KERNEL(f16)
KERNEL(bf16)
KERNEL(f32)
KERNEL(f64)
