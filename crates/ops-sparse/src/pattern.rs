//! Where a device matrix has entries. Patterns never change, so matrices and plans share them.

use std::any::Any;
use std::borrow::{Borrow, BorrowMut};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use sparsefuse_core::ops::{CsrOps, CsrPattern, SpgemmOps, Transposed};
use sparsefuse_core::{Device, Plain, Result, try_filled};

/// How many other patterns are remembered to have passed a comparison.
pub(crate) const REMEMBERED: usize = 8;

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
    /// The device's `SpmmPlan`, from the first product with a dense operand on.
    spmm_plan: OnceLock<Box<dyn Any + Send + Sync>>,
    transpose: OnceLock<Transpose<D>>,
    /// Patterns known to have no entry that this one lacks, the latest first.
    covered: Mutex<[Identity; REMEMBERED]>,
}

/// The transpose of a pattern, and the index in the pattern of each of its entries.
pub(crate) type Transpose<D> = (Arc<Pattern<D>>, <D as Device>::Buffer<u64>);

impl<D: Device> Pattern<D> {
    pub fn new(
        shape: [usize; 2],
        nnz: usize,
        offsets: D::Buffer<u64>,
        columns: D::Buffer<u32>,
    ) -> Arc<Self> {
        let identity = Identity::new();
        let (spmm_plan, transpose) = (OnceLock::new(), OnceLock::new());
        let covered = Mutex::new([identity; REMEMBERED]);
        Arc::new(Self { shape, nnz, offsets, columns, identity, spmm_plan, transpose, covered })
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

    pub fn transpose(device: &D, pattern: CsrPattern<'_, D>) -> Result<Transpose<D>>
    where
        D: SpgemmOps,
    {
        let Transposed { offsets, columns, sources } = device.transpose_pattern(pattern)?;
        let [rows, width] = pattern.shape;
        Ok((Self::new([width, rows], pattern.nnz, offsets, columns), sources))
    }

    /// The plan for products with dense operands, which is made on first use and kept.
    pub fn spmm_plan(&self, device: &D) -> Result<Option<&D::SpmmPlan>>
    where
        D: CsrOps,
    {
        if self.spmm_plan.get().is_none()
            && let Some(plan) = device.plan_spmm(self.arrays())?
        {
            self.spmm_plan.get_or_init(|| Box::new(plan));
        }
        Ok(self.spmm_plan.get().and_then(|plan| plan.downcast_ref()))
    }

    /// Whether this has every entry that `other`, upright and of the same shape, has. Waits for the
    /// device unless the answer is remembered.
    pub fn covers(&self, device: &D, other: PatternView<'_, D>) -> Result<bool>
    where
        D: CsrOps,
    {
        let PatternView { stored, identity, .. } = other;
        if identity == self.identity || stored.nnz == 0 || self.covered().contains(&identity) {
            return Ok(true);
        }
        let covers = stored.nnz <= self.nnz
            && device.unite_patterns([self.arrays(), stored])?.nnz == self.nnz;
        if covers {
            self.note_covered(identity);
        }
        Ok(covers)
    }

    pub fn note_covered(&self, other: Identity) {
        let mut covered = self.covered();
        let last = covered.iter().position(|&known| known == other).unwrap_or(REMEMBERED - 1);
        covered[..=last].rotate_right(1);
        covered[0] = other;
    }

    fn covered(&self) -> MutexGuard<'_, [Identity; REMEMBERED]> {
        self.covered.lock().unwrap_or_else(PoisonError::into_inner)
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

impl<'a, D: Device> PatternView<'a, D> {
    pub fn shape(&self) -> [usize; 2] {
        let [rows, width] = self.stored.shape;
        if self.transposed { [width, rows] } else { [rows, width] }
    }

    /// The transpose of what is stored. An owned pattern keeps it; for the caller's arrays it is made
    /// in `home`.
    pub fn transpose<'h>(
        &self,
        device: &D,
        home: &'h mut Option<Transpose<D>>,
    ) -> Result<&'h Transpose<D>>
    where
        D: SpgemmOps,
        'a: 'h,
    {
        if let Some(kept) = self.owner.and_then(|owner| owner.transpose.get()) {
            return Ok(kept);
        }
        let transpose = Pattern::transpose(device, self.stored)?;
        let Some(owner) = self.owner else { return Ok(home.insert(transpose)) };
        // Other threads may use it at once, from streams of their own.
        device.synchronize()?;
        Ok(owner.transpose.get_or_init(|| transpose))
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
