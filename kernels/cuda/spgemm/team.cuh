// The threads that share a row: part of a warp, a warp, or a whole block.
//
// Teams within a warp keep in step, so that every shuffle and vote names all 32 lanes: a loop runs
// until the last of them is done.
#pragma once

#include "spgemm/bins.cuh"

namespace spgemm {

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE u32 lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, which spares it checks for divergence.
DEVICE u32 warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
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

// Loads `*address` into `value` if `wanted`. Unlike an `if`, this never becomes a branch, so that
// neighbouring loads overlap.
template <class V>
DEVICE void load_if(bool wanted, const V* address, V& value) {
#define LOAD_IF(type, Bits, constraint)                                              \
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc." type " %0, [%1]; }" \
        : constraint(reinterpret_cast<Bits&>(value))                                 \
        : "l"(address), "r"(u32(wanted)))
    if constexpr (sizeof(V) == 2) LOAD_IF("b16", u16, "+h");
    else if constexpr (sizeof(V) == 4) LOAD_IF("b32", u32, "+r");
    else LOAD_IF("b64", u64, "+l");
#undef LOAD_IF
}

// As a team's size: the block, however many warps it has.
constexpr u32 ANY_BLOCK = 2048;

template <u32 SIZE>
struct Team {
    static constexpr bool IS_BLOCK = SIZE > 32;
    static constexpr u32 LANES = IS_BLOCK ? 32 : SIZE;
    // Of a numeric kernel.
    static constexpr u32 BLOCK_THREADS = SIZE == ANY_BLOCK ? 1024 : IS_BLOCK ? SIZE : 128;
    static constexpr u32 PER_BLOCK = IS_BLOCK ? 1 : BLOCK_THREADS / SIZE;

    static DEVICE u32 size() { return SIZE == ANY_BLOCK ? blockDim.x : SIZE; }
    static DEVICE u32 warps() { return size() / LANES; }
    static DEVICE u32 rank() { return IS_BLOCK ? threadIdx.x : threadIdx.x % SIZE; }
    static DEVICE u32 in_block() { return IS_BLOCK ? 0 : SIZE == 32 ? warp() : threadIdx.x / SIZE; }
    static DEVICE u32 in_grid() { return blockIdx.x * PER_BLOCK + in_block(); }

    static DEVICE void sync() {
        if constexpr (IS_BLOCK) __syncthreads();
        else __syncwarp();
    }

    // The trip count for a loop that this team needs `count` of.
    static DEVICE u32 in_step(u32 count) { return __reduce_max_sync(ALL_LANES, count); }

    // This team's lanes, as a mask over the warp.
    static DEVICE u32 own_lanes() { return ALL_LANES >> (32 - LANES) << (lane() & ~(LANES - 1)); }

    // In lane w, what the last lane of warp w passes, or `absent` if there is no such warp.
    template <class V>
    static DEVICE V from_each_warp(V value, V absent) {
        __shared__ V of_warp[32];
        __syncthreads();
        if (lane() == 31) of_warp[threadIdx.x / 32] = value;
        __syncthreads();
        return lane() < warps() ? of_warp[lane()] : absent;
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
            const V of_warp = from_each_warp(sum, V(0));
            sum += Team<32>::sum(lane() < threadIdx.x / 32 ? of_warp : 0);
            total = Team<32>::sum(of_warp);
        } else {
            total = __shfl_sync(ALL_LANES, sum, LANES - 1, LANES);
        }
        return sum - value;
    }

    template <class V>
    static DEVICE V sum(V value) {
        if constexpr (IS_BLOCK) {
            return Team<32>::sum(from_each_warp(Team<32>::sum(value), V(0)));
        } else if constexpr (SIZE == 32 && std::is_same_v<V, u32>) {
            return __reduce_add_sync(ALL_LANES, value);
        } else {
#pragma unroll
            for (u32 distance = 1; distance < LANES; distance *= 2) {
                value += __shfl_xor_sync(ALL_LANES, value, distance);
            }
            return value;
        }
    }

    static DEVICE u32 least(u32 value) {
        static_assert(SIZE >= 32);
        value = __reduce_min_sync(ALL_LANES, value);
        return IS_BLOCK ? __reduce_min_sync(ALL_LANES, from_each_warp(value, NONE)) : value;
    }

    static DEVICE u32 any_bits(u32 bits) {
        static_assert(SIZE >= 32);
        bits = __reduce_or_sync(ALL_LANES, bits);
        return IS_BLOCK ? __reduce_or_sync(ALL_LANES, from_each_warp(bits, 0u)) : bits;
    }

    static DEVICE u64 any_bits(u64 bits) {
        return u64(any_bits(u32(bits >> 32))) << 32 | any_bits(u32(bits));
    }

    // Fills `words`, rounded up to a multiple of 4, from an address aligned to 16 bytes.
    static DEVICE void fill(void* memory, u32 words, u32 word) {
#pragma unroll 2
        for (u32 i = rank(); i * 4 < words; i += size()) {
            static_cast<uint4*>(memory)[i] = make_uint4(word, word, word, word);
        }
    }
};

}  // namespace spgemm
