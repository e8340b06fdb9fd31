// The Hopper kernels of one 16-bit type.
#pragma once

#include "gemm/hopper_cluster.cuh"
#include "gemm/hopper_persistent.cuh"

#define CLUSTER(T, form, Format, TOKENS) \
    CLUSTER_KERNEL(cluster_128x##TOKENS##_##form##_##T, Format<T>, TOKENS)
#define TURNS(T, form, Format, TOKENS) \
    PERSISTENT_KERNEL(turns_128x##TOKENS##_##form##_##T, Format<T>, true, 128, TOKENS)
#define JOINT(T, form, Format, ROWS, TOKENS) \
    PERSISTENT_KERNEL(joint_##ROWS##x##TOKENS##_##form##_##T, Format<T>, false, ROWS, TOKENS)

#define ALIGNED_KERNELS(T, form, Format) \
    CLUSTER(T, form, Format, 16)         \
    CLUSTER(T, form, Format, 32)         \
    CLUSTER(T, form, Format, 64)         \
    CLUSTER(T, form, Format, 128)        \
    TURNS(T, form, Format, 64)           \
    TURNS(T, form, Format, 128)          \
    TURNS(T, form, Format, 160)          \
    TURNS(T, form, Format, 192)          \
    JOINT(T, form, Format, 256, 128)     \
    JOINT(T, form, Format, 256, 160)     \
    JOINT(T, form, Format, 256, 192)

#define HOPPER_KERNELS(T)              \
    ALIGNED_KERNELS(T, dense, Dense)   \
    ALIGNED_KERNELS(T, sparse, Sparse) \
    JOINT(T, dense, Dense, 128, 128)   \
    JOINT(T, dense, Dense, 128, 192)   \
    JOINT(T, dense, Dense, 128, 256)   \
    CLUSTER(T, shifted, Shifted, 16)   \
    CLUSTER(T, shifted, Shifted, 64)   \
    CLUSTER(T, shifted, Shifted, 128)
