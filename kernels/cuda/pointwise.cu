// `out = f(sums) * gate * factor + residual`, where `f` is an activation or its derivative.
//
// Memory binds it. A thread takes a few runs of 16 bytes of sums, and asks for all the operands of
// the next before it computes one. A block covers part of one long row, or several short rows.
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
    // How many runs of a row a thread takes.
    int steps;
};

// The hardware's own f32 functions are within a few roundings for the arguments here.
DEVICE f32 decay(f32 x) { return __expf(-x); }
DEVICE f64 decay(f64 x) { return exp(-x); }
DEVICE f32 quotient(f32 x, f32 y) { return __fdividef(x, y); }
DEVICE f64 quotient(f64 x, f64 y) { return x / y; }

// The activation's derivative. It is found at -|x|, where nothing cancels, and then mirrored.
template <class Sum, int LENGTH>
DEVICE void slopes(int activation, Sum (&values)[LENGTH]) {
    const auto map = [&](auto function) {
#pragma unroll
        for (Sum& x : values) {
            // Every tail has vanished by here, and the cap keeps infinity out of the products.
            const Sum slope = function(x, fmin(fabs(x), Sum(1e3)));
            x = isnan(x) && activation != NONE ? x : slope;
        }
    };
    const auto mirrored = [](Sum x, Sum below) { return x < 0 ? below : 1 - below; };
    if (activation == NONE || activation == RELU)
        return map([&](Sum x, Sum) { return Sum(activation == NONE || x > 0); });
    if (activation == GELU) {
        return map([&](Sum x, Sum size) {
            const Sum density = decay(size * size / 2) * Sum(0.39894228040143267794);
            return mirrored(x, Activations<Sum>::normal_distribution(-size) - size * density);
        });
    }
    // The others are the logistic function of a cubic, or x times that.
    const Sum linear = activation == GELU_TANH ? 1.59576912160573071176 : 1 + (activation == TANH);
    const Sum cubic = activation == GELU_TANH ? linear * Sum(0.044715) : 0;
    map([&](Sum x, Sum size) {
        const Sum small = decay(size * fma(size * size, cubic, linear));
        const Sum tail = quotient(small, 1 + small), bell = tail * (1 - tail);
        if (activation == SIGMOID || activation == TANH) return linear * linear * bell;
        return mirrored(x, tail - size * fma(size * size, 3 * cubic, linear) * bell);
    });
}

// Steps along one row of an operand, a run of `LENGTH` columns at a time.
template <class T, int LENGTH>
struct RowWalker {
    using Run = Vector<T, LENGTH>;
    const Strided& in;
    T* at;

    DEVICE RowWalker(const Strided& in, int64_t batch, int64_t row, int64_t column)
        : in(in), at(reinterpret_cast<T*>(in.address) + batch * in.batch + row * in.row +
                     column * in.column) {}

    // `count` is 0 for a whole aligned run, and otherwise the columns to move one by one.
    DEVICE Run load(int count, int advance) {
        Run run{};
        if (!in.address) return run;
        if (count == 0) run = *reinterpret_cast<const Run*>(at);
        else each_column(count, [&](int i, T& value) { run.at[i] = value; });
        at += advance * in.column;
        return run;
    }

    DEVICE void store(int count, int advance, Run run) {
        if (count == 0) *reinterpret_cast<Run*>(at) = run;
        else each_column(count, [&](int i, T& value) { value = run.at[i]; });
        at += advance * in.column;
    }

    template <class Visit>
    DEVICE void each_column(int count, Visit visit) const {
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            if (i < count) visit(i, at[i * in.column]);
    }
};

template <class T, int LENGTH>
struct Operands {
    Vector<Accumulator<T>, LENGTH> sums, gate;
    Vector<T, LENGTH> factor, residual;

    DEVICE Vector<T, LENGTH> evaluate(const Formula& formula) const {
        Accumulator<T> values[1][LENGTH];
#pragma unroll
        for (int i = 0; i < LENGTH; i++) values[0][i] = sums.at[i];
        if (formula.derivative) slopes(formula.activation, values[0]);
        else Activations<T>::apply(formula.activation, values);

        Vector<T, LENGTH> out;
#pragma unroll
        for (int i = 0; i < LENGTH; i++) {
            auto value = values[0][i];
            if (formula.gate.address) value *= gate.at[i];
            if (formula.factor.address) value *= widen(factor.at[i]);
            if (formula.residual.address) value += widen(residual.at[i]);
            out.at[i] = narrow<T>(value);
        }
        return out;
    }
};

template <class T, int LENGTH>
DEVICE void along_row(const Formula& formula, int64_t batch, int64_t row, int64_t column) {
    RowWalker<Accumulator<T>, LENGTH> sums(formula.sums, batch, row, column);
    RowWalker<Accumulator<T>, LENGTH> gate(formula.gate, batch, row, column);
    RowWalker<T, LENGTH> factor(formula.factor, batch, row, column);
    RowWalker<T, LENGTH> residual(formula.residual, batch, row, column);
    RowWalker<T, LENGTH> out(formula.out, batch, row, column);
    const int advance = LENGTH << formula.row_threads_log2;
    const auto count = [&](int left) {
        return formula.vectors && left >= LENGTH ? 0 : min(left, LENGTH);
    };
    const auto load = [&](int count) {
        return Operands<T, LENGTH>{sums.load(count, advance), gate.load(count, advance),
                                   factor.load(count, advance), residual.load(count, advance)};
    };

    int left = min(formula.columns - column, int64_t{formula.steps * advance});
    auto next = load(count(left));
#pragma unroll 1
    for (; left > 0; left -= advance) {
        const auto operands = next;
        if (left > advance) next = load(count(left - advance));
        out.store(count(left), advance, operands.evaluate(formula));
    }
}

template <class T>
DEVICE void each_row(const Formula& formula) {
    constexpr int LENGTH = 16 / sizeof(Accumulator<T>);
    const int shift = formula.row_threads_log2, height = THREADS >> shift;
    const int64_t run =
        (int64_t{blockIdx.x} * formula.steps << shift) + threadIdx.x % (1u << shift);
    wait_for_earlier_kernels();
    if (run * LENGTH >= formula.columns) return;
    for (int64_t batch = blockIdx.z; batch < formula.batches; batch += gridDim.z) {
        const int64_t first = blockIdx.y * height + (threadIdx.x >> shift);
        for (int64_t row = first; row < formula.rows; row += gridDim.y * height)
            along_row<T, LENGTH>(formula, batch, row, run * LENGTH);
    }
}

#define KERNEL(T)                                                \
    extern "C" __global__ void __launch_bounds__(THREADS)        \
        pointwise_##T(const __grid_constant__ Formula formula) { \
        each_row<T>(formula);                                    \
    }

KERNEL(f16)
KERNEL(bf16)
KERNEL(f32)
KERNEL(f64)
