// Reads one row of an operand in groups of four along K, whatever its layout.
//
// Fetching only starts the loads, and `decode` makes the values from them, so that math can run
// between the two. Columns past K read as zero.
#pragma once

#include "gemm/problem.cuh"
#include "sparse24/layout.cuh"

// The bits of a value, or zero if it is not `wanted`. With a condition of its own, the compiler
// computes each address anew under that condition, at three times the cost.
template <class T>
DEVICE auto load_bits_if(bool wanted, const T* address) {
    std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t> bits = 0;
#define LOAD_IF(TYPE, REGISTER)                                                            \
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global." TYPE \
                 " %0, [%1]; }"                                                            \
                 : REGISTER(bits)                                                          \
                 : "l"(address), "r"(int{wanted}))
    if constexpr (sizeof(T) == 2) LOAD_IF("u16", "+r");
    else if constexpr (sizeof(T) == 4) LOAD_IF("u32", "+r");
    else LOAD_IF("u64", "+l");
#undef LOAD_IF
    return bits;
}

template <class T, bool SPARSE = false>
struct RowReader {
    using Raw = Vector<T, 4>;
    const T* start;

    RowReader() = default;
    DEVICE RowReader(const Strided& matrix, int batch, int row)
        : start(matrix.at<T>(batch, row, 0)) {}

    // For an aligned group within K. A loop that moves by multiples of 64 passes them as `offset`.
    DEVICE Raw fetch_whole(int column, int offset = 0) const {
        return *reinterpret_cast<const Raw*>(start + column + offset);
    }

    DEVICE Raw fetch_any(const Strided& matrix, int column, int k) const {
        Raw group;
        const T* value = start + column * matrix.column;
#pragma unroll
        for (int i = 0; i < 4; i++, value += matrix.column) {
            const auto bits = load_bits_if(column + i < k, value);
            memcpy(group.at + i, &bits, sizeof(T));
        }
        return group;
    }

    static DEVICE Vector<T, 4> decode(Raw raw, int) { return raw; }
};

template <class T>
struct RowReader<T, true> {
    struct Raw {
        Vector<T, 2> kept;
        uint32_t nibbles;
    };
    // The row's first block, and the row within it.
    const char* block;
    int row;

    RowReader() = default;
    DEVICE RowReader(const Strided& matrix, int, int row)
        : block(matrix.address + row / 64 * matrix.row), row(row % 64) {}

    DEVICE Raw fetch_whole(int column, int offset = 0) const {
        using Layout = Packed24<T>;
        const char* at = block + int64_t{(column + offset) >> 6} * Layout::BLOCK_BYTES;
        const int span = column >> 4 & 3;
        return {reinterpret_cast<const Vector<T, 2>*>(
                    at + Layout::span_offset(row, span))[column >> 2 & 3],
                *reinterpret_cast<const uint16_t*>(at + Layout::nibbles_offset(row, span))};
    }

    DEVICE Raw fetch_any(const Strided&, int column, int k) const {
        return column < k ? fetch_whole(column) : Raw{{narrow<T>(0), narrow<T>(0)}, 0x4444};
    }

    static DEVICE Vector<T, 4> decode(Raw raw, int column) {
        return expand_group(raw.kept.at[0], raw.kept.at[1], raw.nibbles >> (column & 12));
    }
};

// Calls `read(fetch)`, where `fetch(reader, matrix, column)` suits all of its groups. One test for
// many groups keeps their loads together.
template <class Read>
DEVICE void with_fetch(bool whole, int k, Read read) {
    if (whole) {
        read([&](const auto& row, const Strided&, int column) { return row.fetch_whole(column); });
    } else {
        read([&](const auto& row, const Strided& of, int column) {
            return row.fetch_any(of, column, k);
        });
    }
}

// Shares 64 rows of four pieces among 256 threads, so that a warp's loads are contiguous.
struct Quarter {
    int row, piece;

    DEVICE explicit Quarter(const Strided& matrix)
        : row(crosses(matrix) ? threadIdx.x % 64 : threadIdx.x / 4),
          piece(crosses(matrix) ? threadIdx.x / 64 : threadIdx.x % 4) {}

    static DEVICE bool crosses(const Strided& matrix) {
        return matrix.row != 0 && matrix.row < matrix.column;
    }
};
