// The entry-wise calls. A thread takes one element and finds its place by binary search, so rows of
// any length cost the same. Memory sets their pace, so one kernel serves every type, in f64.
#pragma once

#include <cub/block/block_scan.cuh>

#include "csr/matrix.cuh"

namespace csr {

// In the order of the Rust enum.
enum Type { F16, BF16, F32, F64 };

template <class Visit>
DEVICE auto with_elements(int type, char* values, Visit visit) {
    if (type == F16) return visit(reinterpret_cast<f16*>(values));
    if (type == BF16) return visit(reinterpret_cast<bf16*>(values));
    if (type == F32) return visit(reinterpret_cast<f32*>(values));
    return visit(reinterpret_cast<f64*>(values));
}

DEVICE f64 load(int type, char* values, u64 index) {
    return with_elements(type, values, [&](auto* elements) { return f64(widen(elements[index])); });
}

DEVICE void store(int type, char* values, u64 index, f64 value) {
    with_elements(type, values, [&]<class T>(T* elements) { elements[index] = T(value); });
}

// A matrix, and a vector with an element for each of its rows.
struct RowWise {
    Matrix a;
    char* vector;
    u64 stride, count;
    char* out;
    int type, divide;
};

DEVICE void copy_diagonal(const RowWise& p) {
    const u64 row = thread_in_grid();
    if (row >= p.count) return;
    const Place place = p.a.find(row, row);
    with_elements(p.type, p.vector, [&]<class T>(T* out) {
        out[row * p.stride] = place.found ? reinterpret_cast<T*>(p.a.values)[place.entry] : T{};
    });
}

DEVICE void scale_rows(const RowWise& p) {
    const u64 entry = thread_in_grid();
    if (entry >= p.count) return;
    const f64 value = load(p.type, p.a.values, entry);
    const f64 factor = load(p.type, p.vector, p.a.row_of(entry) * p.stride);
    store(p.type, p.out, entry, p.divide ? value / factor : value * factor);
}

struct Sum {
    Matrix terms[2], out;
    f64 scales[2];
    int type;
};

DEVICE void add(const Sum& p) {
    const u64 entry = thread_in_grid();
    if (entry >= p.out.nnz) return;
    const u32 column = p.out.columns[entry], row = p.out.row_of(entry);
    f64 sum = 0;
#pragma unroll 1
    for (int term = 0; term < 2; term++) {
        const Place place = p.terms[term].find(row, column);
        if (!place.found) continue;
        sum = fma(p.scales[term], load(p.type, p.terms[term].values, place.entry), sum);
    }
    store(p.type, p.out.values, entry, sum);
}

constexpr u32 UNION_THREADS = 512;

// The union is `a` with the entries of `b` that it lacks, which are called new. An entry's place
// follows from how many old and new ones come before it.
struct Union {
    Matrix a, b, out;
    // The new entries before each block of `b`'s, and last their total.
    u64* before_block;
    // The new entries before each of `b`'s, and before its end, within the block.
    u16* within_block;
    u64 blocks;

    DEVICE u64 new_before(u64 entry) const {
        return before_block[entry / UNION_THREADS] + within_block[entry];
    }
};

// Leaves each block's own count in `before_block`.
DEVICE void count_new(const Union& p) {
    const u64 entry = thread_in_grid();
    const bool is_new = entry < p.b.nnz && !p.a.find(p.b.row_of(entry), p.b.columns[entry]).found;
    u32 before, total;
    cub::BlockScan<u32, UNION_THREADS, cub::BLOCK_SCAN_WARP_SCANS>().ExclusiveSum(is_new, before,
                                                                                  total);
    p.within_block[entry] = before;
    if (threadIdx.x == 0) p.before_block[blockIdx.x] = total;
}

// Runs as one block.
DEVICE void total_new(const Union& p) {
    u64 earlier = 0;
#pragma unroll 1
    for (u64 block = threadIdx.x; block - threadIdx.x < p.blocks; block += UNION_THREADS) {
        u32 before, total;
        cub::BlockScan<u32, UNION_THREADS, cub::BLOCK_SCAN_WARP_SCANS>().ExclusiveSum(
            block < p.blocks ? p.before_block[block] : 0, before, total);
        if (block < p.blocks) p.before_block[block] = earlier + before;
        earlier += total;
        __syncthreads();
    }
    if (threadIdx.x == 0) p.before_block[p.blocks] = earlier;
}

// A thread takes an offset, an entry of `a` and an entry of `b`, as far as there are any.
DEVICE void merge(const Union& p) {
    const u64 index = thread_in_grid();
    if (index <= p.a.rows)
        p.out.offsets[index] = p.a.offsets[index] + p.new_before(p.b.offsets[index]);
    if (index < p.a.nnz) {
        const u32 column = p.a.columns[index];
        p.out.columns[index + p.new_before(p.b.find(p.a.row_of(index), column).entry)] = column;
    }
    if (index < p.b.nnz && p.new_before(index + 1) > p.new_before(index)) {
        const u32 column = p.b.columns[index];
        p.out.columns[p.a.find(p.b.row_of(index), column).entry + p.new_before(index)] = column;
    }
}

}  // namespace csr
