//! What the choice of a kernel knows of a product.

use sparsefuse_core::DType;

use crate::strided::{CHUNK_BYTES, Extent};

/// Splits of K start at multiples of this, which suits every tile and the 2:4 storage.
pub(super) const K_GRANULE: usize = 256;

/// How a kernel reaches the rows of A or of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Access {
    /// In aligned chunks along K.
    Chunks,
    /// In chunks, from a copy that each call makes.
    Copied,
    /// By elements, which are nearest along K.
    Unaligned,
    /// By elements, which are nearest across the rows.
    Transposed,
}

impl Access {
    pub(super) fn is_loose(self) -> bool {
        matches!(self, Self::Unaligned | Self::Transposed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub(super) dtype: DType,
    /// Batches, M and N.
    pub(super) extent: Extent,
    pub(super) k: usize,
    pub(super) sparse: bool,
    pub(super) gated: bool,
    /// Of A and of the weights.
    pub(super) access: [Access; 2],
    /// Whether the output's neighbours in memory lie along M, and whether along N.
    pub(super) out_runs: [bool; 2],
}

impl Problem {
    pub(super) fn packed(dtype: DType, extent: Extent, k: usize) -> Self {
        let (access, out_runs) = ([Access::Chunks; 2], [false, true]);
        Self { dtype, extent, k, sparse: false, gated: false, access, out_runs }
    }

    /// The product that gives the output's transpose, if the factors can change places.
    pub(super) fn flipped(self) -> Option<Self> {
        let ([batches, m, n], [a, weights], [down, along]) =
            (self.extent, self.access, self.out_runs);
        let (extent, access, out_runs) = ([batches, n, m], [weights, a], [along, down]);
        (!self.sparse && !self.gated).then_some(Self { extent, access, out_runs, ..self })
    }

    pub(super) fn sides(&self) -> usize {
        1 + usize::from(self.gated)
    }

    /// Elements in a chunk.
    pub(super) fn chunk(&self) -> usize {
        CHUNK_BYTES / self.dtype.size()
    }

    /// Dense chunks that one load of weights stands for.
    pub(super) fn unit_chunks(&self) -> usize {
        1 + usize::from(self.sparse)
    }
}
