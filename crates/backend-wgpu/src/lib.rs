//! wgpu backend of sparsefuse.
