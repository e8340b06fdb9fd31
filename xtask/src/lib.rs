//! Chores of the sparsefuse workspace.
