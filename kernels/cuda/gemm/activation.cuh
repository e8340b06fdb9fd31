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

    // GELU's tanh form, and a minimax fit of that form which leaves the true GELU within 1.3e-4 of
    // max(1, |x|).
    static constexpr Sum LINEAR = 0.79788456080286535588, CUBIC = 0.044715 * 0.79788456080286535588;
    static constexpr Sum FITTED_LINEAR = 0.7991706, FITTED_CUBIC = 0.0351465;

    static DEVICE Sum share_of(Sum x, Sum linear, Sum cubic) {
        return sigmoid_of_twice(x * fma(x * x, cubic, linear));
    }

    static DEVICE Sum normal_distribution(Sum x) {
        if constexpr (COARSE) return share_of(x, FITTED_LINEAR, FITTED_CUBIC);
        else return fma(erf(x * Sum(0.70710678118654752440)), Sum(0.5), Sum(0.5));
    }

    // `x * share`, where minus infinity meets a share of 0. A NaN comes through in `share`.
    static DEVICE Sum damped(Sum x, Sum share) { return fmax(x, Sum(-1e4)) * share; }

    // Calls `use` with the activation as a function. 16-bit types need only three, with constants
    // chosen at run time, so a whole loop can be compiled for each.
    template <class Use>
    static DEVICE void with(int activation, Use use) {
        if constexpr (COARSE) {
            if (activation <= RELU) {
                use([floor = activation == RELU ? 0 : -INFINITY](Sum x) {
                    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(floor));
                    return x;
                });
            } else if (activation <= SILU) {
                const auto pick = [&](Sum gelu, Sum gelu_tanh, Sum silu) {
                    return activation == GELU ? gelu : activation == GELU_TANH ? gelu_tanh : silu;
                };
                // SiLU has no cubic term, but zero would make a NaN of a square that overflows.
                use([linear = pick(FITTED_LINEAR, LINEAR, 0.5f),
                     cubic = pick(FITTED_CUBIC, CUBIC, 1e-30f)](Sum x) {
                    return damped(x, share_of(x, linear, cubic));
                });
            } else {
                use([scale = activation == TANH ? 1 : 0.5f](Sum x) {
                    return fma(hyperbolic_tangent(x * scale), scale, 1 - scale);
                });
            }
        } else {
            switch (activation) {
                case RELU: return use([](Sum x) { return x < 0 ? 0 : x; });
                case GELU: return use([](Sum x) { return damped(x, normal_distribution(x)); });
                case GELU_TANH:
                    return use([](Sum x) { return damped(x, share_of(x, LINEAR, CUBIC)); });
                case SILU: return use([](Sum x) { return damped(x, sigmoid_of_twice(x / 2)); });
                case SIGMOID: return use([](Sum x) { return sigmoid_of_twice(x / 2); });
                case TANH: return use([](Sum x) { return hyperbolic_tangent(x); });
                default: return use([](Sum x) { return x; });
            }
        }
    }

    template <int ROWS, int COLUMNS, class Function>
    static DEVICE void apply(Function function, Sum (&values)[ROWS][COLUMNS]) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            Sum& value = values[i / COLUMNS][i % COLUMNS];
            value = function(value);
        }
    }

    template <int ROWS, int COLUMNS>
    static DEVICE void apply(int activation, Sum (&values)[ROWS][COLUMNS]) {
        with(activation, [&](auto function) { apply(function, values); });
    }
};
