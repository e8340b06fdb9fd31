// CSR x CSR. The symbolic kernels run in this order: analyze, count, tally, place. Then one numeric
// kernel runs for each bin that has rows. Giant rows have kernels of their own. docs/cuda-spgemm.md
// describes the design.

#include "spgemm/bitmap.cuh"
#include "spgemm/esc.cuh"
#include "spgemm/giants.cuh"
#include "spgemm/hash.cuh"
#include "spgemm/masked.cuh"
#include "spgemm/merge.cuh"
#include "spgemm/offsets.cuh"
#include "spgemm/symbolic.cuh"
#include "spgemm/transpose.cuh"

using namespace spgemm;

static_assert(sizeof(Problem) == 288 && sizeof(Summary) == 96 && sizeof(Piece) == 64 &&
                  sizeof(Giants) == 360,
              "as on the host");

#define KERNEL(name, threads, blocks)                             \
    extern "C" __global__ void __launch_bounds__(threads, blocks) \
        name(const __grid_constant__ Problem p)

#define SYMBOLIC(name, threads, blocks)      \
    KERNEL(spgemm_##name, threads, blocks) { \
        await_previous_kernel();             \
        release_next_kernel();               \
        name(p);                             \
    }

SYMBOLIC(analyze, SYMBOLIC_THREADS, 4)
SYMBOLIC(count, SYMBOLIC_THREADS, 5)
SYMBOLIC(tally, TILE_THREADS, 3)
SYMBOLIC(place, TILE_THREADS, 3)
SYMBOLIC(count_columns, SYMBOLIC_THREADS, 8)
SYMBOLIC(bin_columns, SYMBOLIC_THREADS, 8)
SYMBOLIC(deal_entries, SYMBOLIC_THREADS, 8)

#define GIANTS(name, blocks, ...)                                      \
    extern "C" __global__ void __launch_bounds__(SORT_THREADS, blocks) \
        name(const __grid_constant__ Giants g) {                       \
        await_previous_kernel();                                       \
        release_next_kernel();                                         \
        __VA_ARGS__;                                                   \
    }

GIANTS(giants_measure_tiles, 2, measure_tiles(g))
GIANTS(giants_list_keys, 1, list_keys(g))
GIANTS(giants_count_digits, 1, count_digits(g.radix))
GIANTS(giants_deal_by_digit, 1, deal_by_digit(g.radix))
GIANTS(giants_count_runs, 1, count_runs(g.radix))
GIANTS(giants_list_runs, 1, list_runs(g.radix))
GIANTS(giants_count_pieces, 1, count_pieces(g))

// The bins are independent, so their kernels overlap. One thread waits for the kernel before, so
// that all have finished when the last has.
#define PER_BIN(name, team, threads_per_sm, ...)                                          \
    KERNEL(name, Team<team>::BLOCK_THREADS, threads_per_sm / Team<team>::BLOCK_THREADS) { \
        release_next_kernel();                                                            \
        __VA_ARGS__(p);                                                                   \
        if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) await_previous_kernel();     \
    }

PER_BIN(sort_esc_windows, 1024, 1024, sort_long_rows<1024>)
PER_BIN(sort_esc_2048, 256, 1024, sort_rows<256>)
PER_BIN(sort_esc_256, 32, 1024, sort_rows<32>)
PER_BIN(sort_esc_64, 8, 1024, sort_rows<8>)

#define ALL_NUMERIC(T)                                             \
    PER_BIN(T##_bitmap, ANY_BLOCK, 1024, bitmap_rows<T>)           \
    PER_BIN(T##_masked, ANY_BLOCK, 1024, masked_rows<T>)           \
    PER_BIN(T##_hash_windows, 256, 768, hash_windows<T, 256>)      \
    PER_BIN(T##_hash_256, 32, 1024, hash_rows<T, 8>)               \
    PER_BIN(T##_hash_128, 32, 1280, hash_rows<T, 4>)               \
    PER_BIN(T##_merge, 1, 640, merge_rows<T>)                      \
    PER_BIN(T##_esc_windows, 256, 768, esc_windows<T, 256>)        \
    PER_BIN(T##_esc_wide, 32, 1024, esc_rows<T, 32, u64>)          \
    PER_BIN(T##_esc_2048, 256, 1024, esc_rows<T, 256>)             \
    PER_BIN(T##_esc_1024, 128, 1024, esc_rows<T, 128>)             \
    PER_BIN(T##_esc_512, 64, 1024, esc_rows<T, 64>)                \
    PER_BIN(T##_esc_256, 32, 1024, esc_rows<T, 32>)                \
    PER_BIN(T##_esc_128, 16, 1024, esc_rows<T, 16>)                \
    PER_BIN(T##_esc_64, 8, 1024, esc_rows<T, 8>)                   \
    GIANTS(T##_giants_multiply, 1, GiantSums<T>{g}.multiply())     \
    GIANTS(T##_giants_sum_groups, 1, GiantSums<T>{g}.sum_groups()) \
    GIANTS(T##_giants_sum_runs, 2, GiantSums<T>{g}.sum_runs())     \
    GIANTS(T##_giants_filter, 1, GiantSums<T>{g}.filter())         \
    extern "C" __global__ void T##_gather(const __grid_constant__ Gather g) { gather<T>(g); }

ALL_NUMERIC(u16)
ALL_NUMERIC(f32)
ALL_NUMERIC(f64)
