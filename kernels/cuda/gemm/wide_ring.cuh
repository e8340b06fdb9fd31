// The ring in shared memory that feeds `gemm_wide.cu`, and the warpgroup that fills it.
//
// A stage holds 128 bytes of K in three bands: two halves of the weights, then the tokens.
#pragma once

#include <algorithm>

#include "gemm/reader.cuh"
#include "gemm/warp_tile.cuh"

constexpr int MATH_THREADS = 256, COPY_THREADS = 128, MOST_STAGES = 8;

template <class T>
constexpr int STEP = 128 / sizeof(T);

// A band keeps the order that its operand has in memory, if `MAY_CROSS` lets it, so that copies are
// wide. Either padding spreads a fragment over all banks.
template <class T, int BAND_ROWS, bool MAY_CROSS>
struct Band {
    static constexpr int ROWS = BAND_ROWS;
    static constexpr int ROW_PITCH = STEP<T> + 4, COLUMN_PITCH = ROWS + 32 / sizeof(T);
    static constexpr int SIZE = std::max(ROWS * ROW_PITCH, STEP<T>* COLUMN_PITCH);

    static DEVICE bool crosses(Layout layout) {
        return MAY_CROSS && (layout == Layout::ALIGNED_COLUMNS || layout == Layout::COLUMNS);
    }

    static DEVICE int offset(bool across, int row, int column) {
        return across ? column * COLUMN_PITCH + row : row * ROW_PITCH + column;
    }

    // Starts the copies of one step, from `corner` on. What lies past `rows` or `columns` is zero.
    static DEVICE void load(uint32_t to, const T* corner, const Strided& matrix, Layout layout,
                            int rows, int columns) {
        constexpr int VECTOR = 16 / sizeof(T);
        if (layout == Layout::ALIGNED_ROWS) {
            copy<ROWS, STEP<T>, VECTOR, ROW_PITCH, 1>(to, corner, matrix.row, 1, rows, columns);
        } else if (layout == Layout::ALIGNED_COLUMNS && MAY_CROSS) {
            copy<STEP<T>, ROWS, VECTOR, COLUMN_PITCH, 1>(to, corner, matrix.column, 1, columns,
                                                         rows);
        } else if (layout == Layout::ALIGNED_COLUMNS || layout == Layout::COLUMNS) {
            copy<STEP<T>, ROWS, 1, MAY_CROSS ? COLUMN_PITCH : 1, MAY_CROSS ? 1 : ROW_PITCH>(
                to, corner, matrix.column, matrix.row, columns, rows);
        } else {
            copy<ROWS, STEP<T>, 1, ROW_PITCH, 1>(to, corner, matrix.row, matrix.column, rows,
                                                 columns);
        }
    }

  private:
    // Threads run along `LINES` lines of `LENGTH` values, and each takes `WIDTH` at a time.
    template <int LINES, int LENGTH, int WIDTH, int LINE_PITCH, int VALUE_PITCH>
    static DEVICE void copy(uint32_t to, const T* from, int64_t line_stride, int64_t value_stride,
                            int lines, int length) {
        constexpr int PER_LINE = LENGTH / WIDTH, AT_ONCE = COPY_THREADS / PER_LINE;
        const int line = threadIdx.x % COPY_THREADS / PER_LINE;
        const int place = threadIdx.x % PER_LINE * WIDTH;
        to += (line * LINE_PITCH + place * VALUE_PITCH) * sizeof(T);
        from += line * line_stride + place * value_stride;
        const auto each_line = [&](auto bytes_of) {
#pragma unroll 8
            for (int i = 0; i < LINES; i += AT_ONCE, from += AT_ONCE * line_stride) {
                const uint32_t at = to + i * LINE_PITCH * sizeof(T);
                if constexpr (WIDTH == 1) async_copy::load_value(at, from, bytes_of(i) != 0);
                else async_copy::load(at, from, bytes_of(i));
            }
        };
        if (WIDTH > 1 && lines >= LINES && length >= LENGTH) {
            each_line([](int) { return 16; });
        } else {
            const int bytes = min(length - place, WIDTH) * sizeof(T);
            const int wanted = place < length ? lines - line : 0;
            each_line([&](int i) { return i < wanted ? bytes : 0; });
        }
    }
};

// One thread's view of the ring. Stages fill behind barriers in shared memory, which can count
// copies, and empty behind the block's hardware barriers, which cost less.
template <class T, int STAGE_SIZE>
struct Ring {
    T* stages;
    uint32_t barriers;
    int depth;
    Cursor at = {};
    // The stages that the filling side has yet to use for the first time.
    int fresh = depth;

    DEVICE Mbarrier full() const { return {barriers + 8 * at.slot}; }
    DEVICE NamedBarrier<MATH_THREADS + COPY_THREADS> empty() const { return {1 + at.slot}; }

    DEVICE T* wait_until_empty() {
        if (fresh > 0) fresh--;
        else empty().sync();
        return stage();
    }
    // `stored` says that the stage has ordinary stores as well as copies.
    DEVICE void publish(bool stored) {
        full().arrive_after_copies();
        if (stored) full().arrive();
        at.advance(depth);
    }
    // Leaves no barrier half reached.
    DEVICE void drain() {
#pragma unroll 1
        for (int i = 0; i < depth; i++, at.advance(depth)) wait_until_empty();
    }

    DEVICE T* stage() const { return stages + at.slot * STAGE_SIZE; }
    DEVICE bool is_full() const {
        int done;
        asm volatile(
            "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
            "selp.b32 %0, 1, 0, done; }"
            : "=r"(done)
            : "r"(full().address), "r"(at.parity)
            : "memory");
        return done;
    }
    DEVICE const T* wait_until_full() const {
        full().wait(at.parity);
        return stage();
    }
    // Moves on. Arriving at the result gives back the stage that was left.
    DEVICE auto leave() {
        const auto left = empty();
        at.advance(depth);
        return left;
    }
};

// Expands 2:4 weights into their two bands, through registers.
template <class T, class Half>
class Expander {
    using Layout = Packed24<T>;
    using Reader = RowReader<T, true>;
    // A thread takes the same group of several rows.
    static constexpr int PER_ROW = STEP<T> / 4, AT_ONCE = COPY_THREADS / PER_ROW;
    static constexpr int PASSES = Half::ROWS / AT_ONCE;

  public:
    using Groups = typename Reader::Raw[2][PASSES];

    // `rows` are the bands' first rows. A band past the end repeats the last, and goes unused.
    DEVICE Expander(const Problem& problem, const int (&rows)[2], int column, int end)
        : end(min(end, problem.k)), prefetched(column / 64) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int first = min(rows[half], (problem.n - 1) / Half::ROWS * Half::ROWS);
            readers[half] = {problem.weights[problem.source_of(half)], 0, first};
            if (Half::ROWS == SLAB) readers[half].row = 0;
        }
    }

    DEVICE void fetch(Groups& groups, int column) const {
        if (column >= end) return;
        const int span = (column + group()) >> 4 & 3;
        const uint32_t kept_at = Layout::span_offset(row(), span) + group() % 16 / 2 * sizeof(T);
        const uint32_t nibbles_at = Layout::nibbles_offset(row(), span);
        each_of<2, PASSES>([&](int half, int i) {
            // Sixteen rows further on, both offsets differ by a constant.
            const int further = readers[half].row + i * AT_ONCE;
            const char* block = readers[half].block + int64_t{column >> 6} * Layout::BLOCK_BYTES;
            groups[half][i] = {
                *reinterpret_cast<const Vector<T, 2>*>(block + kept_at + further * 32 * sizeof(T)),
                *reinterpret_cast<const uint16_t*>(block + nibbles_at + further * 8)};
        });
    }

    DEVICE void store(const Groups& groups, T* bands) const {
        each_of<2, PASSES>([&](int half, int i) {
            T* to = bands + half * Half::SIZE + Half::offset(false, row() + i * AT_ONCE, group());
            *reinterpret_cast<Vector<T, 4>*>(to) = Reader::decode(groups[half][i], group());
        });
    }

    // The registers are too few to hide a trip to memory.
    DEVICE void prefetch(int column) {
#pragma unroll 1
        for (; prefetched * 64 < min(column + 129, end); prefetched++) {
            constexpr int BYTES = Layout::BLOCK_BYTES, AT_A_TIME = COPY_THREADS * 128;
            each_of<2, (BYTES + AT_A_TIME - 1) / AT_A_TIME>([&](int half, int i) {
                const int at = i * AT_A_TIME + threadIdx.x % COPY_THREADS * 128;
                if (at < BYTES)
                    prefetch_to_l2(readers[half].block + int64_t{prefetched} * BYTES + at);
            });
        }
    }

  private:
    Reader readers[2];
    int end, prefetched;

    static DEVICE int row() { return threadIdx.x % COPY_THREADS / PER_ROW; }
    static DEVICE int group() { return threadIdx.x % PER_ROW * 4; }
};
