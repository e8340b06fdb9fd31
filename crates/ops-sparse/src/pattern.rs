//! Where a device matrix has entries. Patterns never change, so matrices and plans share them.

use std::borrow::{Borrow, BorrowMut};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sparsefuse_core::ops::{CsrPattern, SpgemmOps, Transposed};
use sparsefuse_core::{Device, Plain, Result, try_filled};

/// A number that no other pattern has, and that spares a plan the comparison of arrays.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Identity(u64);

impl Identity {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The owned form of [`CsrPattern`].
pub(crate) struct Pattern<D: Device> {
    pub shape: [usize; 2],
    pub nnz: usize,
    offsets: D::Buffer<u64>,
    columns: D::Buffer<u32>,
    identity: Identity,
}

impl<D: Device> Pattern<D> {
    pub fn new(
        shape: [usize; 2],
        nnz: usize,
        offsets: D::Buffer<u64>,
        columns: D::Buffer<u32>,
    ) -> Arc<Self> {
        Arc::new(Self { shape, nnz, offsets, columns, identity: Identity::new() })
    }

    /// A copy of some rows of `whole`, and which of its entries they hold.
    pub fn of_rows(
        device: &D,
        whole: CsrPattern<'_, D>,
        rows: Range<usize>,
    ) -> Result<(Arc<Self>, Range<usize>)> {
        let starts = device.read(whole.offsets, rows.start..rows.end + 1)?;
        let entries = starts[0] as usize..starts[rows.len()] as usize;
        let offsets = device.buffer_from(&shifted(&starts, starts[0].wrapping_neg())?)?;
        let columns = copy_of(device, whole.columns, entries.clone())?;
        Ok((Self::new([rows.len(), whole.shape[1]], entries.len(), offsets, columns), entries))
    }

    /// The transpose of `pattern`, and the index in `pattern` of each of its entries.
    pub fn transpose(device: &D, pattern: CsrPattern<'_, D>) -> Result<(Arc<Self>, D::Buffer<u64>)>
    where
        D: SpgemmOps,
    {
        let Transposed { offsets, columns, sources } = device.transpose_pattern(pattern)?;
        let [rows, width] = pattern.shape;
        Ok((Self::new([width, rows], pattern.nnz, offsets, columns), sources))
    }

    pub fn arrays(&self) -> CsrPattern<'_, D> {
        let (offsets, columns) = (self.offsets.borrow(), self.columns.borrow());
        CsrPattern { shape: self.shape, nnz: self.nnz, offsets, columns }
    }

    pub fn view(self: &Arc<Self>) -> PatternView<'_, D> {
        let identity = self.identity;
        PatternView { stored: self.arrays(), transposed: false, identity, owner: Some(self) }
    }
}

/// A pattern as an operand.
pub(crate) struct PatternView<'a, D: Device> {
    pub stored: CsrPattern<'a, D>,
    /// Whether the operand is the transpose of what is stored.
    pub transposed: bool,
    pub identity: Identity,
    /// None if the arrays are the caller's.
    pub owner: Option<&'a Arc<Pattern<D>>>,
}

impl<D: Device> PatternView<'_, D> {
    pub fn shape(&self) -> [usize; 2] {
        let [rows, width] = self.stored.shape;
        if self.transposed { [width, rows] } else { [rows, width] }
    }

    /// The stored pattern, beyond the borrow. The caller's arrays are copied.
    pub fn keep(&self, device: &D) -> Result<Arc<Pattern<D>>> {
        match self.owner {
            Some(owner) => Ok(owner.clone()),
            None => Ok(Pattern::of_rows(device, self.stored, 0..self.stored.shape[0])?.0),
        }
    }
}

impl<D: Device> Clone for PatternView<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device> Copy for PatternView<'_, D> {}

/// A new buffer that holds `range` of `memory`.
pub(crate) fn copy_of<V: Plain, D: Device>(
    device: &D,
    memory: &D::Memory<V>,
    range: Range<usize>,
) -> Result<D::Buffer<V>> {
    let mut copy = device.allocate(range.len())?;
    device.copy::<V>(memory, range, copy.borrow_mut(), 0)?;
    Ok(copy)
}

/// Each offset plus `shift`, which wraps around to subtract.
pub(crate) fn shifted(offsets: &[u64], shift: u64) -> Result<Vec<u64>> {
    let mut moved = try_filled(shift, offsets.len())?;
    moved.iter_mut().zip(offsets).for_each(|(to, from)| *to = to.wrapping_add(*from));
    Ok(moved)
}
