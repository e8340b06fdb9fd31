// The epilogue's arithmetic, written once: from a thread's sums to its results.
//
// `staged_output.cuh` and `hopper_boxes.cuh` feed it, each moving operands in its own way.
#pragma once

#include "gemm/activation.cuh"
#include "gemm/problem.cuh"

template <int ROWS, int COLUMNS, class Visit>
DEVICE void each_of(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++) visit(i / COLUMNS, i % COLUMNS);
}

template <class T>
DEVICE Accumulator<T> scaled(const Epilogue& epilogue, Accumulator<T> sum, Accumulator<T> bias) {
    return fma(sum, epilogue.alpha.as<T>(), bias);
}

// Takes `scaled` sums. Each of the three terms calls its argument with `(row, column, value)` for
// every element, or not at all if the call lacks that term. `activation` is the epilogue's, as its
// number or as a function.
template <class T, int ROWS, int COLUMNS, class C, class Gates, class Residual, class Function>
DEVICE void finish_values(const Epilogue& epilogue, Accumulator<T> (&values)[ROWS][COLUMNS], C c,
                          Gates gates, Residual residual, Function activation) {
    using Sum = Accumulator<T>;
    c([&](int i, int j, Sum value) {
        values[i][j] = fma(value, epilogue.beta.as<T>(), values[i][j]);
    });
    Activations<T>::apply(activation, values);
    gates([&](int i, int j, Sum value) { values[i][j] *= value; });
    residual([&](int i, int j, Sum value) { values[i][j] += value; });
}

template <class T, int ROWS, int COLUMNS, class C, class Gates, class Residual>
DEVICE void finish_values(const Epilogue& epilogue, Accumulator<T> (&values)[ROWS][COLUMNS], C c,
                          Gates gates, Residual residual) {
    finish_values<T>(epilogue, values, c, gates, residual, epilogue.activation);
}
