// Hopper's f16 products. Each type has a module of its own, so that only those in use load.
#include "gemm/hopper_16_bit.cuh"

HOPPER_KERNELS(f16)
