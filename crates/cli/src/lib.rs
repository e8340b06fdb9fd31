//! The parts of the `sparsefuse` command that other programs can use.

#![forbid(unsafe_code)]

pub mod timing;
