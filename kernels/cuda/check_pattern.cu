// Checks a caller's CSR offsets and columns in one pass, whatever they hold.
//
// Threads stride over the entries and then over the rows, so long rows cost nothing extra. The rows
// are sorted if the columns fall only where a row starts: the first loop counts every fall, and the
// second takes off those that are allowed.
#include <stdint.h>

using u64 = unsigned long long;

// It starts at zero.
struct Findings {
    u64 entries, faults, falls_within_rows;
};

struct Check {
    const u64* offsets;
    const uint32_t* columns;
    Findings* findings;
    u64 rows, width, column_capacity;
};

extern "C" __global__ void check_pattern(const Check check) {
    const auto [offsets, columns, findings, rows, width, column_capacity] = check;
    const u64 first = u64{blockIdx.x} * blockDim.x + threadIdx.x;
    const u64 step = u64{gridDim.x} * blockDim.x;
    const u64 entries = min(offsets[rows], column_capacity);
    bool faulty = offsets[0] != 0 || offsets[rows] != entries;
    int falls = 0;
#pragma unroll 4
    for (u64 entry = first; entry < entries; entry += step) {
        faulty |= columns[entry] >= width;
        falls += entry > 0 && columns[entry - 1] >= columns[entry];
    }
    for (u64 row = first; row < rows; row += step) {
        const u64 start = offsets[row], end = offsets[row + 1];
        faulty |= start > end;
        falls -= 0 < start && start < min(end, entries) && columns[start - 1] >= columns[start];
    }

    falls = __reduce_add_sync(~0u, falls);
    if (threadIdx.x % 32 == 0 && falls) atomicAdd(&findings->falls_within_rows, u64(falls));
    if (faulty) atomicOr(&findings->faults, 1);
    if (first == 0) findings->entries = entries;
}
