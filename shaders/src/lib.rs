//! WGSL shaders of sparsefuse.
