// The epilogue for outputs of any layout, by ordinary loads and stores.
//
// Kernels stage a panel's sums in shared memory as [token][feature]. A warp then takes a few
// tokens, and each lane every 32nd feature, so the warp's accesses are contiguous at any alignment.
#pragma once

#include "gemm/epilogue.cuh"
#include "ptx/copy.cuh"
#include "ptx/pairs.cuh"

// The padding spreads a tensor core's fragment over all banks.
constexpr int STAGED_PITCH = PANEL + 4;

// A thread's features, finished `ROWS` tokens at a time. `PLAIN` knows at compile time what
// `Epilogue::plain` says, which saves branches and registers.
template <class T, int ROWS, int COLUMNS, bool PLAIN>
class Patch {
  public:
    using Sum = Accumulator<T>;

    // The residual as fetched: widening it at once would wait for the loads.
    struct Started {
        int token;
        Sum residual[ROWS][COLUMNS];
    };

    DEVICE Patch(const Problem& problem, int batch, int feature, int feature_end)
        : problem(problem), epilogue(problem.epilogue), batch(batch), feature(feature),
          features(feature_end - feature) {
        if (epilogue.bias.address) fetch<T>(epilogue.bias, 0, bias);
    }

    // Starts the loads, so that they overlap the wait for the sums.
    DEVICE Started start(int token) const {
        Started started = {token};
        if (epilogue.residual.address) {
            by_type(epilogue.wide_residual, [&]<class Stored>(Stored) {
                fetch<Stored>(epilogue.residual, token, started.residual);
            });
        }
        return started;
    }

    // `sum(row, column, gating)` gives a sum of the product, or of the gating product.
    template <class Read>
    DEVICE void finish(const Started& started, Read sum) const {
        Sum values[ROWS][COLUMNS];
        each([&](int r, int c) {
            values[r][c] = scaled<T>(epilogue, sum(r, c, false), decode<T>(bias[0][c]));
        });
        const auto c_term = [&](auto use) {
            if (PLAIN || !epilogue.c.address) return;
            by_type(epilogue.wide_c, [&]<class Stored>(Stored) {
                Sum raw[ROWS][COLUMNS] = {};
                fetch<Stored>(epilogue.c, started.token, raw);
                each([&](int r, int c) { use(r, c, decode<Stored>(raw[r][c])); });
            });
        };
        const auto gates = [&](auto use) {
            if (PLAIN || !problem.gated()) return;
            Sum raw[1][COLUMNS] = {};
            if (epilogue.gating_bias.address) fetch<T>(epilogue.gating_bias, 0, raw);
            each([&](int r, int c) {
                use(r, c, scaled<T>(epilogue, sum(r, c, true), decode<T>(raw[0][c])));
            });
        };
        const auto residual = [&](auto use) {
            if (!epilogue.residual.address) return;
            by_type(epilogue.wide_residual, [&]<class Stored>(Stored) {
                each([&](int r, int c) { use(r, c, decode<Stored>(started.residual[r][c])); });
            });
        };
        finish_values<T>(epilogue, values, c_term, gates, residual);
        by_type(epilogue.wide_out, [&]<class Stored>(Stored) {
            if (!PLAIN && ROWS == 4 && store_columns<Stored>(started.token, values)) return;
            each_element<Stored, ROWS>(epilogue.out, started.token, [&](int r, int c, Stored& out) {
                out = narrow<Stored>(values[r][c]);
            });
        });
    }

  private:
    const Problem& problem;
    const Epilogue& epilogue;
    int batch, feature;
    // How many features exist from this thread's first on.
    int features;
    Sum bias[1][COLUMNS] = {};

    template <class Visit>
    static DEVICE void each(Visit visit) {
        each_of<ROWS, COLUMNS>(visit);
    }

    template <class Access>
    static DEVICE void by_type(bool wide, Access access) {
        if (!PLAIN && sizeof(T) == 2 && wide) access(Sum{});
        else access(T{});
    }

    // Calls `access(row, column, element)` for each element that exists.
    template <class Stored, int HEIGHT, class Access>
    DEVICE void each_element(const Strided& matrix, int token, Access access) const {
        const int64_t column = PLAIN ? 1 : matrix.column;
        const int rows = problem.m - token;
        Stored* first = matrix.at<Stored>(batch, token, 0) + feature * column;
        const auto visit = [&](bool whole) {
            each_of<HEIGHT, COLUMNS>([&](int r, int c) {
                if (whole || (r < rows && 32 * c < features)) access(r, c, first[32 * c * column]);
                if (c == COLUMNS - 1) first += matrix.row;
            });
        };
        if (PLAIN && HEIGHT > 1 && rows >= HEIGHT && features > 32 * (COLUMNS - 1)) visit(true);
        else visit(false);
    }

    // Stores each feature's tokens at once, if they are adjacent and aligned.
    template <class Stored>
    DEVICE bool store_columns(int token, const Sum (&values)[ROWS][COLUMNS]) const {
        using Column = Vector<Stored, ROWS>;
        const Strided& out = epilogue.out;
        Stored* first = out.at<Stored>(batch, token, feature);
        if (out.row != 1 || problem.m - token < ROWS ||
            (size_t(first) | out.column * sizeof(Stored)) % alignof(Column) != 0) {
            return false;
        }
        each_of<COLUMNS, 1>([&](int c, int) {
            Column column;
            each_of<ROWS, 1>([&](int r, int) { column.at[r] = narrow<Stored>(values[r][c]); });
            if (32 * c < features) *reinterpret_cast<Column*>(first + 32 * c * out.column) = column;
        });
        return true;
    }

    template <class Stored, int HEIGHT>
    DEVICE void fetch(const Strided& matrix, int token, Sum (&raw)[HEIGHT][COLUMNS]) const {
        each_element<Stored, HEIGHT>(matrix, token, [&](int r, int c, Stored& value) {
            if constexpr (sizeof(Stored) == 2)
                raw[r][c] = __uint_as_float(reinterpret_cast<uint16_t&>(value));
            else raw[r][c] = value;
        });
    }

    template <class Stored>
    static DEVICE Sum decode(Sum raw) {
        if constexpr (sizeof(Stored) == 2) return widen_half<Stored>(__float_as_uint(raw), 0);
        else return raw;
    }
};

// A thread's four tokens and first feature. Where the output runs `across` its rows, a warp takes
// 16 tokens of a few features instead.
struct Seat {
    int row, feature;

    DEVICE Seat(bool across, int thread)
        : row(4 * (across ? thread / 128 * 4 + thread % 4 : thread / 32)),
          feature(across ? thread % 128 / 4 : thread % 32) {}
};

// A warp's view of a panel whose sums are staged.
template <class T, int ROWS, bool PLAIN>
struct StagedPanel : Patch<T, ROWS, 4, PLAIN> {
    using Base = Patch<T, ROWS, 4, PLAIN>;

    // This thread's first feature in the panel.
    int place;

    DEVICE StagedPanel(const Problem& problem, int batch, int panel, int place = threadIdx.x % 32)
        : Base(problem, batch, panel * problem.panel_features() + place,
               min(problem.n, (panel + 1) * problem.panel_features())),
          place(place) {}

    // `rows` points at the first of the started tokens.
    DEVICE void finish(const typename Base::Started& started, const Accumulator<T>* rows) const {
        Base::finish(started, [&](int r, int c, bool gating) {
            return rows[r * STAGED_PITCH + place + (32 * c ^ (gating ? SLAB : 0))];
        });
    }
};

// Calls `finish` with whether the epilogue is plain, as a type.
template <class Finish>
DEVICE void by_plainness(const Problem& problem, Finish finish) {
    if (problem.epilogue.plain) finish(std::true_type{});
    else finish(std::false_type{});
}

// Stages one 16 x 8 fragment of a tensor core, whose rows are `SPREAD` features apart. `corner` is
// the place of its first token and feature.
template <int SPREAD = 1, class Sum>
DEVICE void stage_fragment(Sum* corner, const Sum* sums) {
    const int lane = threadIdx.x % 32;
    Sum* first = corner + lane % 4 * 2 * STAGED_PITCH + lane / 4 * SPREAD;
#pragma unroll
    for (int i = 0; i < 4; i++) first[i % 2 * STAGED_PITCH + i / 2 * 8 * SPREAD] = sums[i];
}

// Has a warpgroup ask L2 for the addends of a panel's tokens, ahead of its epilogue.
template <class T>
DEVICE void prefetch_addends(const Problem& problem, int batch, int token, int tokens, int panel) {
    const int first = panel * problem.panel_features();
    const int last = min(problem.n, first + problem.panel_features()) - 1;
    const auto prefetch = [&](const Strided& matrix, bool wide) {
        if (!matrix.address || matrix.column != 1) return;
        const int size = wide ? sizeof(f32) : sizeof(T), per_line = 128 / size;
        for (int row = token + threadIdx.x % 128; row < min(problem.m, token + tokens);
             row += 128) {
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
