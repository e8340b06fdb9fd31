// f32 products on Hopper's tensor cores: exact, as three bf16 parts, or cut to TF32.
#include "gemm/hopper_persistent.cuh"

PERSISTENT_KERNEL(parts_2x64_dense_f32, SplitF32, 2, 64)
PERSISTENT_KERNEL(parts_2x96_dense_f32, SplitF32, 2, 96)
PERSISTENT_KERNEL(tf32_1x64_dense_f32, Dense<f32>, 1, 64)
PERSISTENT_KERNEL(tf32_1x128_dense_f32, Dense<f32>, 1, 128)
