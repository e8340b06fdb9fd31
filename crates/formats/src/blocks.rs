//! What the writers share of a matrix that comes as consecutive blocks of rows.

use std::borrow::Cow;

use sparsefuse_core::{Device, Element, Error};
use sparsefuse_ops_sparse::{Csr, CsrMatrix};

use crate::Result;

/// Valid CSR arrays on the host, and how many rows of the file come before them.
pub(crate) struct Rows<'a, T: Element> {
    pub before: usize,
    pub offsets: Cow<'a, [u64]>,
    pub columns: Cow<'a, [u32]>,
    pub values: Cow<'a, [T]>,
}

/// Holds the blocks to the size that a file's header has declared.
#[derive(Debug)]
pub(crate) struct Tally {
    shape: [usize; 2],
    pub nnz: u64,
    /// The rows and entries so far.
    taken: (usize, u64),
}

impl Tally {
    pub fn new(shape: [usize; 2], nnz: u64) -> Self {
        Self { shape, nnz, taken: (0, 0) }
    }

    /// Counts a block, and reads it back if it is on a GPU.
    pub fn take<'a, T: Element, D: Device>(&mut self, block: &'a Csr<T, D>) -> Result<Rows<'a, T>> {
        let (device, [rows, width]) = (block.device(), block.shape());
        if width != self.shape[1] {
            let found = format_args!("{width} columns");
            return Err(Error::invalid("block", found, self.shape[1]).into());
        }
        Ok(self.count(
            device.read(block.offsets(), 0..rows + 1)?,
            device.read(block.columns(), 0..block.nnz())?,
            device.read(block.values(), 0..block.nnz())?,
        ))
    }

    pub fn take_matrix<'a, T: Element>(&mut self, matrix: &'a CsrMatrix<T>) -> Rows<'a, T> {
        self.count(matrix.offsets().into(), matrix.columns().into(), matrix.values().into())
    }

    fn count<'a, T: Element>(
        &mut self,
        offsets: Cow<'a, [u64]>,
        columns: Cow<'a, [u32]>,
        values: Cow<'a, [T]>,
    ) -> Rows<'a, T> {
        let (before, entries) = self.taken;
        self.taken = (before + offsets.len() - 1, entries + columns.len() as u64);
        Rows { before, offsets, columns, values }
    }

    pub fn check_complete(&self) -> Result<()> {
        let declared = (self.shape[0], self.nnz);
        if self.taken == declared {
            return Ok(());
        }
        let [found, expected] = [self.taken, declared]
            .map(|(rows, entries)| format!("{rows} rows with {entries} entries"));
        Err(Error::invalid("blocks", found, expected).into())
    }
}
