//! Benchmarks of sparsefuse, alone and beside its peers.
