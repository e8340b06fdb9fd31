// The Hopper kernels of one 16-bit type.
#pragma once

#include "gemm/hopper_cluster.cuh"
#include "gemm/hopper_persistent.cuh"

// Each names the most tokens that it has registers for.
#define ALIGNED_KERNELS(T, form, Format)                                           \
    CLUSTER_KERNEL(small_cluster_##form##_##T, Format<T>, 64)                      \
    CLUSTER_KERNEL(cluster_##form##_##T, Format<T>, 192)                           \
    PERSISTENT_KERNEL(turns_##form##_##T, Format<T>, true, true, 128, 176)         \
    PERSISTENT_KERNEL(joint_##form##_##T, Format<T>, false, true, 128, 256)        \
    PERSISTENT_KERNEL(tall_##form##_##T, Format<T>, false, true, 256, 176)         \
    PERSISTENT_KERNEL(staged_turns_##form##_##T, Format<T>, true, false, 128, 128) \
    PERSISTENT_KERNEL(staged_tall_##form##_##T, Format<T>, false, false, 256, 128)

#define HOPPER_KERNELS(T)                                           \
    ALIGNED_KERNELS(T, dense, Dense)                                \
    ALIGNED_KERNELS(T, sparse, Sparse)                              \
    CLUSTER_KERNEL(small_shifted_cluster_dense_##T, Shifted<T>, 64) \
    CLUSTER_KERNEL(shifted_cluster_dense_##T, Shifted<T>, 128)
