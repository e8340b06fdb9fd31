// The threads that share a row: part of a warp, a warp, or a whole block.
//
// Teams within a warp keep in step, so that every shuffle and vote names all 32 lanes: a loop runs
// until the last of them is done.
#pragma once

#include "spgemm/problem.cuh"

namespace spgemm {

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
DEVICE u32 lanes_below() { return (1u << lane()) - 1; }

// Lets the next kernel in the stream start beside this one.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the kernel before this one has finished.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <u32 SIZE>
struct Team {
    static constexpr bool IS_BLOCK = SIZE > 32;
    static constexpr u32 LANES = IS_BLOCK ? 32 : SIZE;
    static constexpr u32 WARPS = SIZE / LANES;
    // Of a numeric kernel.
    static constexpr u32 BLOCK_THREADS = IS_BLOCK ? SIZE : 128;
    static constexpr u32 PER_BLOCK = BLOCK_THREADS / SIZE;

    static DEVICE u32 rank() { return IS_BLOCK ? threadIdx.x : threadIdx.x % SIZE; }
    static DEVICE u32 in_block() { return IS_BLOCK ? 0 : threadIdx.x / SIZE; }
    static DEVICE u32 in_grid() { return blockIdx.x * PER_BLOCK + in_block(); }

    static DEVICE void sync() {
        if constexpr (IS_BLOCK) __syncthreads();
        else __syncwarp();
    }

    // The trip count for a loop that this team needs `count` of.
    static DEVICE u32 in_step(u32 count) {
        return SIZE < 32 ? __reduce_max_sync(ALL_LANES, count) : count;
    }

    // This team's bits of a mask over the warp, from bit 0.
    static DEVICE u32 own_bits(u32 mask) {
        if constexpr (LANES == 32) return mask;
        else return mask >> (lane() & ~(LANES - 1)) & ((1u << LANES) - 1);
    }

    // The sum over lower ranks.
    template <class V>
    static DEVICE V scan(V value, V& total) {
        V sum = value;
#pragma unroll
        for (u32 distance = 1; distance < LANES; distance *= 2) {
            const V below = __shfl_up_sync(ALL_LANES, sum, distance, LANES);
            if (rank() % LANES >= distance) sum += below;
        }
        if constexpr (IS_BLOCK) {
            __shared__ V of_warp[WARPS];
            __syncthreads();
            if (lane() == 31) of_warp[warp()] = sum;
            __syncthreads();
            total = 0;
#pragma unroll
            for (u32 w = 0; w < WARPS; w++) {
                if (w == warp()) sum += total;
                total += of_warp[w];
            }
        } else {
            total = __shfl_sync(ALL_LANES, sum, LANES - 1, LANES);
        }
        return sum - value;
    }

    // Every thread gets the same result, if `combine` is commutative.
    template <class V, class Combine>
    static DEVICE V reduce(V value, Combine combine) {
#pragma unroll
        for (u32 distance = 1; distance < LANES; distance *= 2) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
        if constexpr (IS_BLOCK) {
            __shared__ V of_warp[WARPS];
            __syncthreads();
            if (lane() == 0) of_warp[warp()] = value;
            __syncthreads();
            value = of_warp[0];
#pragma unroll
            for (u32 w = 1; w < WARPS; w++) value = combine(value, of_warp[w]);
        }
        return value;
    }

    template <class V>
    static DEVICE V sum(V value) {
        if constexpr (SIZE == 32 && sizeof(V) == 4) return __reduce_add_sync(ALL_LANES, value);
        else return reduce(value, [](V a, V b) { return a + b; });
    }

    static DEVICE u32 least(u32 value) {
        if constexpr (SIZE == 32) return __reduce_min_sync(ALL_LANES, value);
        else return reduce(value, [](u32 a, u32 b) { return min(a, b); });
    }

    // Fills `words`, rounded up to a multiple of 4, from an address aligned to 16 bytes.
    static DEVICE void fill(void* memory, u32 words, u32 word) {
        for (u32 i = rank(); i * 4 < words; i += SIZE) {
            static_cast<uint4*>(memory)[i] = make_uint4(word, word, word, word);
        }
    }
};

}  // namespace spgemm
