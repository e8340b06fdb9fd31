//! The conformance suite that every sparsefuse backend passes.
