//! CUDA backend of sparsefuse.
