// The one epilogue: from finished sums to the output.
//
// Kernels stage a panel's sums in shared memory as [token][feature]. A warp then takes four tokens,
// and each lane four features: adjacent ones if the operands allow vectors, else 32 apart. Either way
// the warp's accesses are contiguous.
#pragma once

#include "gemm/activation.cuh"
#include "gemm/problem.cuh"
#include "ptx/copy.cuh"
#include "sparse24/layout.cuh"

// The padding spreads a tensor core's fragment over all banks.
constexpr int STAGED_PITCH = PANEL + 4;

// One thread's outputs. Building it starts the loads, so that they overlap the wait for the sums.
// `PLAIN` knows at compile time what `Epilogue::plain` says, which saves branches and registers.
template <class T, int ROWS, int COLUMNS, bool PLAIN = false>
class Patch {
  public:
    using Sum = Accumulator<T>;
    using Values = Sum[ROWS][COLUMNS];

    DEVICE Patch(const Problem& problem, int batch, int token, int feature, int feature_end)
        : batch(batch), token(token), feature(feature), rows(problem.m - token),
          features(feature_end - feature) {
        const Epilogue& epilogue = problem.epilogue;
        if (epilogue.bias.address) fetch(epilogue, epilogue.bias, false, bias);
        if (epilogue.residual.address) {
            fetch(epilogue, epilogue.residual, epilogue.wide_residual, residual);
        }
    }

    // `read(values, gating)` gives the sums of the product, or those of the gating product.
    template <class Read>
    DEVICE void finish(const Problem& problem, Read read) {
        const Epilogue& epilogue = problem.epilogue;
        const Sum alpha = epilogue.alpha;
        Values values;
        read(values, false);
        decode(epilogue, false, bias);
        each([&](int r, int c) { values[r][c] = fma(values[r][c], alpha, bias[0][c]); });
        if (!PLAIN && epilogue.c.address) {
            Values addend = {};
            const Sum beta = epilogue.beta;
            fetch(epilogue, epilogue.c, epilogue.wide_c, addend);
            decode(epilogue, epilogue.wide_c, addend);
            each([&](int r, int c) { values[r][c] = fma(addend[r][c], beta, values[r][c]); });
        }
        Activations<T>::apply(epilogue.activation, values);
        if (!PLAIN && problem.gated()) {
            Values gates;
            Sum shift[1][COLUMNS] = {};
            if (epilogue.gating_bias.address) fetch(epilogue, epilogue.gating_bias, false, shift);
            decode(epilogue, false, shift);
            read(gates, true);
            each([&](int r, int c) { values[r][c] *= fma(gates[r][c], alpha, shift[0][c]); });
        }
        if (epilogue.residual.address) {
            decode(epilogue, epilogue.wide_residual, residual);
            each([&](int r, int c) { values[r][c] += residual[r][c]; });
        }
        store(epilogue, values);
    }

  private:
    int batch, token, feature;
    // How many tokens and features exist from this patch's first on.
    int rows, features;
    // As fetched: decoding them early would wait for the loads.
    Sum bias[1][COLUMNS] = {};
    Values residual = {};

    template <class Visit>
    static DEVICE void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++) visit(i / COLUMNS, i % COLUMNS);
    }

    // Calls `access` with a value of the operand's type, and the number of columns per access.
    template <class Access>
    static DEVICE void by_form(const Epilogue& epilogue, bool wide, Access access) {
        const auto typed = [&](auto width) {
            if (!PLAIN && sizeof(T) == 2 && wide) access(Sum{}, width);
            else access(T{}, width);
        };
        if (PLAIN || (COLUMNS > 1 && epilogue.vectors)) typed(std::integral_constant<int, COLUMNS>{});
        else typed(std::integral_constant<int, 1>{});
    }

    // Calls `access(row, first column, memory)` for each piece of the patch that exists.
    template <class Stored, int WIDTH, int HEIGHT, class Access>
    DEVICE void each_piece(const Strided& matrix, Access access) const {
        const int64_t column = WIDTH > 1 ? 1 : matrix.column;
        Stored* start = matrix.at<Stored>(batch, HEIGHT > 1 || ROWS == 1 ? token : 0, 0);
        start += feature * column;
#pragma unroll
        for (int r = 0; r < HEIGHT; r++, start += matrix.row) {
#pragma unroll
            for (int c = 0; c < COLUMNS; c += WIDTH) {
                auto* piece = reinterpret_cast<Vector<Stored, WIDTH>*>(start + 32 * c * column);
                if (r < rows && 32 * c < features) access(r, c, *piece);
            }
        }
    }

    template <int HEIGHT>
    DEVICE void fetch(const Epilogue& epilogue, const Strided& matrix, bool wide,
                      Sum (&raw)[HEIGHT][COLUMNS]) const {
        by_form(epilogue, wide, [&](auto stored, auto width) {
            using Stored = decltype(stored);
            constexpr int WIDTH = decltype(width)::value;
            each_piece<Stored, WIDTH, HEIGHT>(matrix, [&](int r, int c, auto& piece) {
                if constexpr (sizeof(piece) == 2) {
                    raw[r][c] = __uint_as_float(reinterpret_cast<uint16_t&>(piece));
                } else {
                    constexpr int WORDS = sizeof(piece) / sizeof(Sum);
                    const auto words = reinterpret_cast<Vector<Sum, WORDS>&>(piece);
#pragma unroll
                    for (int i = 0; i < WORDS; i++) raw[r][c + i] = words.at[i];
                }
            });
        });
    }

    template <int HEIGHT>
    static DEVICE void decode(const Epilogue& epilogue, bool wide, Sum (&raw)[HEIGHT][COLUMNS]) {
        by_form(epilogue, wide, [&](auto stored, auto width) {
            if constexpr (sizeof(stored) == 2) {
                constexpr int PER_WORD = decltype(width)::value > 1 ? 2 : 1;
#pragma unroll
                for (int i = HEIGHT * COLUMNS - 1; i >= 0; i--) {
                    const int r = i / COLUMNS, c = i % COLUMNS;
                    const uint32_t word = __float_as_uint(raw[r][c / PER_WORD]);
                    if constexpr (std::is_same_v<T, bf16>) {
                        raw[r][c] = __uint_as_float(c % PER_WORD ? word & 0xFFFF0000 : word << 16);
                    } else {
                        raw[r][c] = widen(__ushort_as_half(word >> 16 * (c % PER_WORD)));
                    }
                }
            }
        });
    }

    DEVICE void store(const Epilogue& epilogue, const Values& values) const {
        by_form(epilogue, epilogue.wide_out, [&](auto stored, auto width) {
            using Stored = decltype(stored);
            constexpr int WIDTH = decltype(width)::value;
            each_piece<Stored, WIDTH, ROWS>(epilogue.out, [&](int r, int c, auto& piece) {
                if constexpr (sizeof(Stored) == 2 && WIDTH == 4) {
                    reinterpret_cast<uint2&>(piece) = {narrow_pair(values[r][0], values[r][1]),
                                                       narrow_pair(values[r][2], values[r][3])};
                } else {
                    Vector<Stored, WIDTH> rounded;
#pragma unroll
                    for (int i = 0; i < WIDTH; i++) rounded.at[i] = narrow<Stored>(values[r][c + i]);
                    piece = rounded;
                }
            });
        });
    }

    static DEVICE uint32_t narrow_pair(f32 low, f32 high) {
        uint32_t pair;
        if constexpr (std::is_same_v<T, bf16>) {
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        } else {
            asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        }
        return pair;
    }
};

// A warp's part of a panel: `ROWS` tokens, whose sums are staged in shared memory.
template <class T, int ROWS = 4, bool PLAIN = false>
class StagedRows {
  public:
    using Sum = Accumulator<T>;

    DEVICE StagedRows(const Problem& problem, int batch, int token, int panel)
        : patch(problem, batch, token, panel * width(problem) + first_column(problem),
                min(problem.n, (panel + 1) * width(problem))) {}

    // `rows` points at the first of the tokens.
    DEVICE void finish(const Problem& problem, const Sum* rows) {
        patch.finish(problem, [&](Sum(&values)[ROWS][4], bool gating) {
            const int column = first_column(problem), half = gating ? SLAB : 0;
            if (PLAIN || problem.epilogue.vectors) {
#pragma unroll
                for (int r = 0; r < ROWS; r++) {
                    const Sum* first = rows + r * STAGED_PITCH + (column ^ half);
                    const auto four = *reinterpret_cast<const Vector<Sum, 4>*>(first);
#pragma unroll
                    for (int c = 0; c < 4; c++) values[r][c] = four.at[c];
                }
            } else {
#pragma unroll
                for (int i = 0; i < ROWS * 4; i++) {
                    values[i / 4][i % 4] = rows[i / 4 * STAGED_PITCH + column + (i % 4 * 32 ^ half)];
                }
            }
        });
    }

  private:
    Patch<T, ROWS, 4, PLAIN> patch;

    static DEVICE int width(const Problem& problem) {
        return PLAIN ? PANEL : problem.panel_features();
    }
    static DEVICE int first_column(const Problem& problem) {
        return threadIdx.x % 32 * (PLAIN || problem.epilogue.vectors ? 4 : 1);
    }
};

// Stages one 16 x 8 fragment of a tensor core. `corner` is the place of its first token and feature.
template <class Sum>
DEVICE void stage_fragment(Sum* corner, const Sum* sums) {
    const int lane = threadIdx.x % 32;
    Sum* first = corner + lane % 4 * 2 * STAGED_PITCH + lane / 4;
#pragma unroll
    for (int i = 0; i < 4; i++) first[i % 2 * STAGED_PITCH + i / 2 * 8] = sums[i];
}

// Has a warpgroup ask L2 for the addends of a panel's tokens, ahead of its epilogue.
template <class T>
DEVICE void prefetch_addends(const Problem& problem, int batch, int token, int tokens, int panel) {
    const int first = panel * problem.panel_features();
    const int last = min(problem.n, first + problem.panel_features()) - 1;
    const auto prefetch = [&](const Strided& matrix, bool wide) {
        if (!matrix.address || matrix.column != 1) return;
        const int size = wide ? sizeof(f32) : sizeof(T), per_line = 128 / size;
        for (int row = token + threadIdx.x % 128; row < min(problem.m, token + tokens); row += 128) {
            const char* start = matrix.address + (batch * matrix.batch + row * matrix.row) * size;
#pragma unroll 1
            for (int column = first; column < last + per_line; column += per_line) {
                prefetch_to_l2(start + int64_t{min(column, last)} * size);
            }
        }
    };
    prefetch(problem.epilogue.c, problem.epilogue.wide_c);
    prefetch(problem.epilogue.residual, problem.epilogue.wide_residual);
}
