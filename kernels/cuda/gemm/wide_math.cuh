// How a warp of `gemm_wide.cu` multiplies its `FEATURES` rows of weights by its `TOKENS`.
#pragma once

#include "gemm/wide_ring.cuh"
#include "ptx/mma.cuh"

// Where a warp's rows start: the band's place in a stage, and the row in the band.
struct Start {
    int band, row;
};

// The two halves of the warp's weights, and its tokens.
struct Starts {
    Start weights[2], x;
};

// On the f64 tensor cores. f32 widens on its way to them.
template <class T, int FEATURES, int TOKENS>
struct TensorMath {
    static constexpr bool MAY_CROSS = true;
    static constexpr int DOWN = FEATURES / 16, ACROSS = TOKENS / 8;

    template <class Half, class X, class Ring>
    static DEVICE void multiply(Ring& ring, int steps, Starts starts, const WarpProblem& launch,
                                Accumulator<T> (&totals)[FEATURES * TOKENS / 32]) {
        f64 sums[FEATURES * TOKENS / 32] = {};
        // With a loop for each order of the bands, every load has a constant offset.
        const auto on_weights = [&]<bool WEIGHTS_CROSS>() {
            if (X::crosses(launch.x)) run<Half, X, WEIGHTS_CROSS, true>(ring, steps, starts, sums);
            else run<Half, X, WEIGHTS_CROSS, false>(ring, steps, starts, sums);
        };
        if (Half::crosses(launch.weights)) on_weights.template operator()<true>();
        else on_weights.template operator()<false>();
#pragma unroll
        for (int i = 0; i < FEATURES * TOKENS / 32; i++) totals[i] = Accumulator<T>(sums[i]);
    }

    static DEVICE void stage(Accumulator<T>* staged, const Accumulator<T>* totals, int eighth) {
        stage_tokens<FEATURES>(staged, totals + eighth * DOWN * 4);
    }

  private:
    // Fragments are loaded one row of products ahead, from one stage into the next too. A step has
    // no branch or wait within it, so its loads spread among its products.
    template <class Half, class X, bool WEIGHTS_CROSS, bool X_CROSSES, class Ring>
    static DEVICE void run(Ring& ring, int steps, Starts starts, f64* sums) {
        constexpr int UNITS = STEP<T> / 8 * DOWN;
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        const auto lane_at = [&](Start start) {
            return opaque(start.band + Half::offset(WEIGHTS_CROSS, start.row + g, t));
        };
        const int weights_at[2] = {int(lane_at(starts.weights[0])),
                                   int(lane_at(starts.weights[1]))};
        const int x_at = opaque(starts.x.band + X::offset(X_CROSSES, starts.x.row + g, t));
        struct {
            double2 upper, lower, b[ACROSS];
        } next;
        const auto load = [&](const T* stage, int unit) {
            const int column = unit / DOWN * 8, i = unit % DOWN;
            const auto pair = [&](const T* first, int apart) {
                return double2{first[0], first[apart]};
            };
            const T* weights = stage + weights_at[i / (DOWN / 2)];
            const int row = i % (DOWN / 2) * 16, apart = Half::offset(WEIGHTS_CROSS, 0, 4);
            next.upper = pair(weights + Half::offset(WEIGHTS_CROSS, row, column), apart);
            next.lower = pair(weights + Half::offset(WEIGHTS_CROSS, row + 8, column), apart);
            if (i != 0) return;
#pragma unroll
            for (int j = 0; j < ACROSS; j++) {
                next.b[j] = pair(stage + x_at + X::offset(X_CROSSES, 8 * j, column),
                                 X::offset(X_CROSSES, 0, 4));
            }
        };
        const T* stage = ring.wait_until_full();
        load(stage, 0);
        bool is_ready = false;
#pragma unroll 1
        for (; steps > 0; steps--) {
            const auto empty = ring.leave();
            if (steps > 1 && !is_ready) ring.wait_until_full();
            const T* following = steps > 1 ? ring.stage() : stage;
#pragma unroll
            for (int unit = 0; unit < UNITS; unit++) {
                const auto now = next;
                load(unit + 1 < UNITS ? stage : following, (unit + 1) % UNITS);
                if (unit == UNITS / 2) {
                    Ring later = ring;
                    later.leave();
                    is_ready = later.is_full();
                }
#pragma unroll
                for (int j = 0; j < ACROSS; j++) {
                    mma::dense(sums + (j * DOWN + unit % DOWN) * 4, now.upper, now.lower, now.b[j]);
                }
            }
            empty.arrive();
            stage = following;
        }
    }
};

// f32 by FMA. Lanes form 8 x 4, and each takes every eighth feature by every fourth token.
// Neighbours share one or the other, which halves the cost of their loads.
template <class T, int FEATURES, int TOKENS>
struct FmaMath {
    static constexpr bool MAY_CROSS = false;
    static constexpr int DOWN = FEATURES / 8, ACROSS = TOKENS / 4;

    template <class Half, class X, class Ring>
    static DEVICE void multiply(Ring& ring, int steps, Starts starts, const WarpProblem&,
                                f32 (&sums)[DOWN * ACROSS]) {
        const auto lane_at = [](Start start, int row) {
            return int(opaque(start.band + X::offset(false, start.row + row, 0)));
        };
        const int weights_at[2] = {lane_at(starts.weights[0], feature()),
                                   lane_at(starts.weights[1], feature())};
        const int x_at = lane_at(starts.x, token());
#pragma unroll
        for (f32& sum : sums) sum = 0;
#pragma unroll 1
        for (; steps > 0; steps--) {
            const f32* stage = ring.wait_until_full();
#pragma unroll 2
            for (int column = 0; column < STEP<f32>; column += 4) {
                const auto four = [&](int at, int row) {
                    return *reinterpret_cast<const Vector<f32, 4>*>(stage + at +
                                                                    X::offset(false, row, column));
                };
                Vector<f32, 4> b[ACROSS];
#pragma unroll
                for (int j = 0; j < ACROSS; j++) b[j] = four(x_at, 4 * j);
#pragma unroll
                for (int i = 0; i < DOWN; i++) {
                    const auto a = four(weights_at[i / (DOWN / 2)], i % (DOWN / 2) * 8);
                    each_of<4, ACROSS>([&](int c, int j) {
                        sums[j * DOWN + i] = fma(a.at[c], b[j].at[c], sums[j * DOWN + i]);
                    });
                }
            }
            ring.leave().arrive();
        }
    }

    static DEVICE void stage(f32* staged, const f32* sums, int eighth) {
        each_of<2, DOWN>([&](int j, int i) {
            staged[(4 * j + token()) * WARP_PITCH<f32, FEATURES> + 8 * i + feature()] =
                sums[(2 * eighth + j) * DOWN + i];
        });
    }

  private:
    static DEVICE int feature() { return threadIdx.x / 2 % 8; }
    static DEVICE int token() { return threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2; }
};
