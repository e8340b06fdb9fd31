// CSR times dense, and the entry-wise CSR calls.
#include "csr/entries.cuh"
#include "csr/product.cuh"

using namespace csr;

#define KERNEL(name, Parameters, threads, ...)                                     \
    extern "C" __global__ __launch_bounds__(                                       \
        threads, 1024 / threads) void name(const __grid_constant__ Parameters p) { \
        __VA_ARGS__(p);                                                            \
    }

#define PRODUCTS(T)                                                                      \
    KERNEL(vector_##T, Product, THREADS, multiply<T, StagedProducts<T>>)                 \
    KERNEL(strided_##T, Product, THREADS, multiply<T, StagedEntries<T, 1>>)              \
    KERNEL(aligned_##T, Product, THREADS, multiply<T, StagedEntries<T, 16 / sizeof(T)>>) \
    KERNEL(join_##T, Product, THREADS, join<T>)

PRODUCTS(f16)
PRODUCTS(bf16)
PRODUCTS(f32)
PRODUCTS(f64)

KERNEL(mark_tiles, Marking, THREADS, mark)
KERNEL(diagonal, RowWise, THREADS, copy_diagonal)
KERNEL(scale, RowWise, THREADS, scale_rows)
KERNEL(sum, Sum, THREADS, add)
KERNEL(union_count, Union, UNION_THREADS, count_new)
KERNEL(union_total, Union, UNION_THREADS, total_new)
KERNEL(union_merge, Union, UNION_THREADS, merge)
