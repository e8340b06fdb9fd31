// A masked row: its entries can only be the mask's, so there is no set to build and nothing to
// sort.
//
// A block holds the mask's row in shared memory, as much of it at a time as fits. Each product
// finds its column there by binary search, or is dropped.
#pragma once

#include "spgemm/accumulate.cuh"
#include "spgemm/filter.cuh"

namespace spgemm {

template <class T>
DEVICE void masked_rows(const Problem& p) {
    using V = Accumulator<T>;
    constexpr u32 STEPS = 4;
    extern __shared__ uint4 shared[];
    const Task task(p, blockIdx.x);
    const Span mask(p.filter.mask_offsets, task.row.index);
    Products<T, ANY_BLOCK> products(p, shared, task.row);
    RowWriter<T, ANY_BLOCK> out(p, task.row);
    Ring ring;

    const u32 taken = products.shared_bytes(blockDim.x),
              capacity = (p.shared_bytes - taken) / MASKED_ENTRY_BYTES;
    V* const sums = reinterpret_cast<V*>(reinterpret_cast<u8*>(shared) + taken);
    u32* const columns = reinterpret_cast<u32*>(sums + capacity);
    bool* const reached = reinterpret_cast<bool*>(columns + capacity);
    // To count by place alone, the sums do not matter.
    const bool adds = p.values || p.filter.least_magnitude != 0 || p.filter.least_rank != 0;

    for (u32 done = 0, count; done < mask.length; done += count) {
        count = min(mask.length - done, capacity);
        for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
            columns[i] = p.filter.mask_columns[mask.start + done + i];
            sums[i] = Semiring::zero, reached[i] = false;
        }
        __syncthreads();
        ring.open(adds ? blockDim.x / 32 : 1);
        const Window window = {columns[0], columns[count - 1], count < mask.length};
        products.template for_each<STEPS>(window, [&](const Batch<V, STEPS>& batch) {
            u32 slots[STEPS] = {};
#pragma unroll 1
            for (u32 left = count; left > 1; left -= left / 2) {
#pragma unroll
                for (u32 step = 0; step < STEPS; step++) {
                    if (columns[slots[step] + left / 2] <= batch.columns[step])
                        slots[step] += left / 2;
                }
            }
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                if (columns[slots[step]] == batch.columns[step]) reached[slots[step]] = true;
                else slots[step] = NONE;
            }
            if (adds) add_in_order(sums, slots, batch, ring);
        });
        ring.close();
        __syncthreads();
        out.append(count, [&](u32 i) { return Entry<V>{reached[i] ? columns[i] : NONE, sums[i]}; });
        __syncthreads();
    }
    out.finish();
}

}  // namespace spgemm
