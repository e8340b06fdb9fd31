//! The conformance suite: every case, checked element by element against the naive references.
//!
//! Cases are written once, on f64 host data. Only the `subject` modules and `memory` are generic
//! over the device, so a change to a backend recompiles little.

mod array;
mod backward;
mod compare;
mod csr;
mod limits;
mod matmul;
mod memory;
mod properties;
mod prune;
mod report;
mod runner;
mod spgemm;
mod values;

pub use report::Report;
pub use runner::{Suite, Tests};
