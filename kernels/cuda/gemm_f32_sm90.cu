// f32 products on Hopper's tensor cores: exact, as three bf16 parts, or rounded to TF32.
#include "gemm/hopper_persistent.cuh"

PERSISTENT_KERNEL(parts_dense_f32, Parts, false, false, 256, 96)
PERSISTENT_KERNEL(tf32_dense_f32, Dense<f32>, true, false, 128, 128)
