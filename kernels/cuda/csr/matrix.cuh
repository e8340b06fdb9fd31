// A CSR matrix, and searches in it.
#pragma once

#include "ptx/sync.cuh"

namespace csr {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// The first index in `from..to` at which `before` no longer holds, or `to`.
template <class Index, class Before>
DEVICE Index partition_point(Index from, Index to, Before before) {
#pragma unroll 1
    while (from < to) {
        const Index middle = from + (to - from) / 2;
        if (before(middle)) from = middle + 1;
        else to = middle;
    }
    return from;
}

struct Place {
    // The entry that has the column, or the one that it would come before.
    u64 entry;
    bool found;
};

struct Matrix {
    u64* offsets;
    u32* columns;
    char* values;
    u64 rows, nnz;

    DEVICE u32 row_of(u64 entry) const {
        return partition_point<u32>(0, rows, [&](u32 row) { return offsets[row + 1] <= entry; });
    }

    DEVICE Place find(u32 row, u32 column) const {
        const u64 end = offsets[row + 1];
        const u64 entry =
            partition_point(offsets[row], end, [&](u64 at) { return columns[at] < column; });
        return {entry, entry < end && columns[entry] == column};
    }
};

DEVICE u64 thread_in_grid() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

}  // namespace csr
