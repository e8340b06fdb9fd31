//! Matrix Market and safetensors files for sparsefuse.
