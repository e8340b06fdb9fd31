//! SIMD CPU kernels for sparsefuse.
