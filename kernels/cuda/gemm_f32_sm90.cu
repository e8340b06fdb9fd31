// f32 products on Hopper's tensor cores: exact, as three bf16 parts, or rounded to TF32.
#include "gemm/hopper_persistent.cuh"

PERSISTENT_KERNEL(parts_256x32_dense_f32, Parts, false, 256, 32)
PERSISTENT_KERNEL(parts_256x64_dense_f32, Parts, false, 256, 64)
PERSISTENT_KERNEL(parts_256x96_dense_f32, Parts, false, 256, 96)
PERSISTENT_KERNEL(tf32_128x64_dense_f32, Dense<f32>, true, 128, 64)
PERSISTENT_KERNEL(tf32_128x128_dense_f32, Dense<f32>, true, 128, 128)
