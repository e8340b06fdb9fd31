// The Hopper kernels of one 16-bit type.
#pragma once

#include "gemm/hopper_cluster.cuh"
#include "gemm/hopper_persistent.cuh"

#define CLUSTER_KERNELS(T, TOKENS)                      \
    CLUSTER_KERNEL(cluster_1x##TOKENS##_dense_##T, Dense<T>, TOKENS) \
    CLUSTER_KERNEL(cluster_1x##TOKENS##_sparse_##T, Sparse<T>, TOKENS)

#define PERSISTENT_KERNELS(T, PANELS, TOKENS)                         \
    PERSISTENT_KERNEL(persistent_##PANELS##x##TOKENS##_dense_##T, Dense<T>, PANELS, TOKENS) \
    PERSISTENT_KERNEL(persistent_##PANELS##x##TOKENS##_sparse_##T, Sparse<T>, PANELS, TOKENS)

#define HOPPER_KERNELS(T)         \
    CLUSTER_KERNELS(T, 8)         \
    CLUSTER_KERNELS(T, 16)        \
    CLUSTER_KERNELS(T, 32)        \
    CLUSTER_KERNELS(T, 64)        \
    CLUSTER_KERNELS(T, 128)       \
    PERSISTENT_KERNELS(T, 1, 64)  \
    PERSISTENT_KERNELS(T, 1, 128) \
    PERSISTENT_KERNELS(T, 1, 160) \
    PERSISTENT_KERNELS(T, 1, 192) \
    PERSISTENT_KERNELS(T, 1, 208) \
    PERSISTENT_KERNELS(T, 2, 64)  \
    PERSISTENT_KERNELS(T, 2, 128) \
    PERSISTENT_KERNELS(T, 2, 160) \
    PERSISTENT_KERNELS(T, 2, 192)
