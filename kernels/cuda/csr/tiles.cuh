// How the product with a dense operand is cut into tiles of equal work.
//
// The items of a matrix are its entries and its row ends, in storage order. Tile `t` starts at item
// `t * tile_items`. If that lies in a row of at most `longest_whole` entries, the tile starts with
// that row instead, so only long rows are split.
#pragma once

#include "csr/matrix.cuh"
#include "gemm/problem.cuh"

namespace csr {

// The row that holds an item. Past the last item it is the empty row after the matrix.
struct alignas(16) Mark {
    u64 start;
    u32 row, length;
};

struct Marking {
    Matrix a;
    Mark* marks;
    // If present, a zero that rises to the greatest length of any mark.
    u32* longest;
    u64 count, spacing;
};

DEVICE void mark(const Marking& p) {
    if (thread_in_grid() >= p.count) return;
    const u64 item = thread_in_grid() * p.spacing;
    const u32 row = partition_point<u32>(
        0, p.a.rows, [&](u32 row) { return p.a.offsets[row + 1] + row < item; });
    const u64 start = p.a.offsets[row];
    const u32 length = row < p.a.rows ? p.a.offsets[row + 1] - start : 0;
    p.marks[thread_in_grid()] = {start, row, length};
    if (p.longest) atomicMax(p.longest, length);
}

struct Product {
    Matrix a;
    // It has a row, even if `a` has no columns.
    Strided x;
    Epilogue epilogue;
    const Mark* marks;
    // Two rows of `n` sums for each tile: of a row that an earlier tile began, and of one that this
    // tile begins and a later one ends.
    char* partial_sums;
    u64 last_mark;
    u32 tiles, tile_items, marks_per_tile, longest_whole;
    // The columns of x, and the bytes from one of its rows to the next.
    u32 n, x_pitch;
    // A group of `1 << lane_bits` neighbouring threads takes a row, and each some of its columns.
    u32 lane_bits;
    // Whether the pattern and the marks were complete before the previous kernel was launched.
    u32 planned;
    // Whether the epilogue has no term but alpha.
    u32 is_bare;
};

// Where a tile starts.
struct Boundary {
    Mark mark;
    u64 entry;

    DEVICE Boundary(const Product& p, u32 tile)
        : mark(p.marks[min(u64(tile) * p.marks_per_tile, p.last_mark)]),
          entry(mark.length > p.longest_whole ? u64(tile) * p.tile_items - mark.row : mark.start) {}

    DEVICE bool splits_row() const { return entry > mark.start; }
};

}  // namespace csr
