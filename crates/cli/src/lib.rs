//! The sparsefuse command.
