// CSR x CSR. The symbolic kernels run in this order: analyze, count, tally, place. Then one numeric
// kernel runs for each bin that has rows. docs/cuda-spgemm.md describes the design.

#include "spgemm/bitmap.cuh"
#include "spgemm/esc.cuh"
#include "spgemm/hash.cuh"
#include "spgemm/merge.cuh"
#include "spgemm/offsets.cuh"
#include "spgemm/symbolic.cuh"

using namespace spgemm;

static_assert(sizeof(Problem) == 200 && sizeof(Summary) == 80, "as on the host");

#define KERNEL(name, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Problem p)

#define SYMBOLIC(name, threads, blocks)      \
    KERNEL(spgemm_##name, threads, blocks) { \
        await_previous_kernel();             \
        release_next_kernel();               \
        name(p);                             \
    }

SYMBOLIC(analyze, SYMBOLIC_THREADS, 5)
SYMBOLIC(count, SYMBOLIC_THREADS, 5)
SYMBOLIC(tally, TILE_THREADS, 4)
SYMBOLIC(place, TILE_THREADS, 4)

// The bins are independent, so their kernels overlap. One thread waits for the kernel before, so
// that all have finished when the last has.
#define NUMERIC(name, T, team, threads_per_sm, ...)                                             \
    KERNEL(name##_##T, Team<team>::BLOCK_THREADS, threads_per_sm / Team<team>::BLOCK_THREADS) { \
        release_next_kernel();                                                                  \
        __VA_ARGS__(p);                                                                         \
        if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) await_previous_kernel();           \
    }

#define ALL_NUMERIC(T)                                           \
    NUMERIC(bitmap_large, T, 256, 1024, bitmap_rows<T, 256>)     \
    NUMERIC(bitmap_small, T, 128, 1024, bitmap_rows<T, 128>)     \
    NUMERIC(esc_windows, T, 256, 768, esc_windows<T, 256>)       \
    NUMERIC(esc_2048, T, 256, 1024, esc_rows<T, 256>)            \
    NUMERIC(esc_1024, T, 128, 1024, esc_rows<T, 128>)            \
    NUMERIC(esc_512, T, 64, 1280, esc_rows<T, 64>)               \
    NUMERIC(esc_wide, T, 32, 1024, esc_rows<T, 32, u64>)         \
    NUMERIC(esc_256, T, 32, 1024, esc_rows<T, 32>)               \
    NUMERIC(esc_128, T, 16, 1024, esc_rows<T, 16>)               \
    NUMERIC(esc_64, T, 8, 1024, esc_rows<T, 8>)                  \
    NUMERIC(hash_windows, T, 256, 768, hash_windows<T, 256>)     \
    NUMERIC(hash_256, T, 32, 1024, hash_rows<T, 8>)              \
    NUMERIC(hash_128, T, 32, 1280, hash_rows<T, 4>)              \
    NUMERIC(merge, T, 1, 768, merge_rows<T>)

ALL_NUMERIC(f16)
ALL_NUMERIC(bf16)
ALL_NUMERIC(f32)
ALL_NUMERIC(f64)
