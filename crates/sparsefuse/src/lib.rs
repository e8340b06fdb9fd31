//! Fused GEMM, 2:4 sparsity and SpGEMM on CPU, CUDA and wgpu.
