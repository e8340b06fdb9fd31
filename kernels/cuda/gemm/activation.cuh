// The activations, each as accurate as its element type needs.
#pragma once

#include "ptx/sync.cuh"

// In the order of the Rust enum.
enum Activation { NONE, RELU, GELU, GELU_TANH, SILU, SIGMOID, TANH };

template <class T>
struct Activations {
    using Sum = Accumulator<T>;
    // The hardware's tanh, good to 11 bits, is enough for 16-bit types.
    static constexpr bool COARSE = sizeof(T) == 2;

    static DEVICE Sum hyperbolic_tangent(Sum x) {
        if constexpr (COARSE) {
            asm("tanh.approx.f32 %0, %0;" : "+f"(x));
            return x;
        } else {
            return tanh(x);
        }
    }

    static DEVICE Sum sigmoid_of_twice(Sum x) {
        if constexpr (COARSE) return fma(hyperbolic_tangent(x), 0.5f, 0.5f);
        else return 1 / (1 + exp(-2 * x));
    }

    static DEVICE Sum normal_distribution(Sum x) {
        if constexpr (COARSE) {
            // A minimax fit, which leaves GELU within 1.3e-4 of max(1, |x|).
            return sigmoid_of_twice(x * fma(x * x, 0.0351465f, 0.7991706f));
        } else {
            return fma(erf(x * Sum(0.70710678118654752440)), Sum(0.5), Sum(0.5));
        }
    }

    // `x * share`, where minus infinity meets a share of 0. A NaN comes through in `share`.
    static DEVICE Sum damped(Sum x, Sum share) { return fmax(x, Sum(-1e4)) * share; }

    template <int ROWS, int COLUMNS>
    static DEVICE void apply(int activation, Sum (&values)[ROWS][COLUMNS]) {
        const auto map = [&](auto function) {
#pragma unroll
            for (int i = 0; i < ROWS * COLUMNS; i++) {
                Sum& value = values[i / COLUMNS][i % COLUMNS];
                value = function(value);
            }
        };
        constexpr Sum ROOT_2_OVER_PI = 0.79788456080286535588;
        constexpr Sum CUBIC = 0.044715 * 0.79788456080286535588;
        switch (activation) {
            case RELU: return map([](Sum x) { return x < 0 ? 0 : x; });
            case GELU: return map([](Sum x) { return damped(x, normal_distribution(x)); });
            case GELU_TANH:
                return map([](Sum x) {
                    return damped(x, sigmoid_of_twice(x * fma(x * x, CUBIC, ROOT_2_OVER_PI)));
                });
            case SILU: return map([](Sum x) { return damped(x, sigmoid_of_twice(x / 2)); });
            case SIGMOID: return map([](Sum x) { return sigmoid_of_twice(x / 2); });
            case TANH: return map([](Sum x) { return hyperbolic_tangent(x); });
        }
    }
};
