//! Compiled CUDA kernels of sparsefuse.
