//! A checked call as a backend takes it: two factors and a mask, none of them transposed.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sparsefuse_core::ops::{self, CsrArrays, CsrBuffers, CsrPattern, Filter, SpgemmOps, TopK};
use sparsefuse_core::{Algorithm, Element, Result};

use super::{RowBlocks, Spgemm};
use crate::pattern::{Pattern, copy_of};
use crate::{Csr, CsrView};

const DEFAULT_SCRATCH_BUDGET: usize = 256_000_000;
pub(super) const MIN_SCRATCH_BUDGET: usize = 1 << 20;

pub(super) type Progress<'a> = &'a (dyn Fn(f64) -> ControlFlow<()> + Sync);

/// The options of a call that borrow nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub algorithm: Algorithm,
    pub skip_diagonal: bool,
    pub upper_triangle: bool,
    pub drop_tolerance: f64,
    pub drop_zeros: bool,
    pub keep_above: Option<f64>,
    pub top_k: Option<usize>,
    pub by_magnitude: bool,
    pub scratch_budget: Option<usize>,
    pub memory_budget: Option<usize>,
}

impl Options {
    /// The name of a filter by value or by rank, if there is one.
    pub fn filter_on_values(&self) -> Option<&'static str> {
        let given = [
            (self.drop_tolerance > 0.0, "drop_tolerance"),
            (self.drop_zeros, "drop_zeros"),
            (self.keep_above.is_some(), "keep_above"),
            (self.top_k.is_some(), if self.by_magnitude { "top_k_by_magnitude" } else { "top_k" }),
        ];
        given.into_iter().find_map(|(is_given, name)| is_given.then_some(name))
    }

    /// The options for `a · p` within `r · (a · p)`.
    pub fn inner(&self) -> Self {
        Self { algorithm: self.algorithm, scratch_budget: Some(self.scratch()), ..Self::default() }
    }

    fn scratch(&self) -> usize {
        let share = self.memory_budget.unwrap_or(usize::MAX) / 4;
        self.scratch_budget.unwrap_or(share.clamp(MIN_SCRATCH_BUDGET, DEFAULT_SCRATCH_BUDGET))
    }

    /// The backend's call with the filters by place alone.
    pub fn by_place<'a, T: Element, D: SpgemmOps>(
        &self,
        [a, b]: [CsrArrays<'a, T, D>; 2],
        mask: Option<CsrPattern<'a, D>>,
    ) -> ops::Spgemm<'a, T, D> {
        let Self { algorithm, skip_diagonal, upper_triangle, .. } = *self;
        let filter = Filter { mask, skip_diagonal, upper_triangle, ..Filter::NONE };
        ops::Spgemm { a, b, algorithm, filter, scratch_budget: self.scratch() }
    }
}

pub(super) enum Factor<'a, T: Element, D: SpgemmOps> {
    /// A view that does not transpose.
    Given(CsrView<'a, T, D>),
    Made(Csr<T, D>),
}

impl<'a, T: Element, D: SpgemmOps> Factor<'a, T, D> {
    fn new(device: &D, view: CsrView<'a, T, D>) -> Result<Self> {
        Ok(if view.pattern.transposed {
            Self::Made(view.to_csr(device)?)
        } else {
            Self::Given(view)
        })
    }

    pub fn arrays(&self) -> CsrArrays<'_, T, D> {
        match self {
            Self::Given(view) => view.stored(),
            Self::Made(matrix) => matrix.view().stored(),
        }
    }
}

pub(super) enum Mask<'a, D: SpgemmOps> {
    Given(CsrPattern<'a, D>),
    Made(Arc<Pattern<D>>),
}

pub(super) struct Product<'a, T: Element, D: SpgemmOps> {
    pub device: &'a D,
    pub factors: [Factor<'a, T, D>; 2],
    pub mask: Option<Mask<'a, D>>,
    pub options: Options,
    pub progress: Option<Progress<'a>>,
}

impl<'a, T: Element, D: SpgemmOps> Product<'a, T, D> {
    pub fn new<const N: usize>(call: &Spgemm<'a, T, D, N>) -> Result<Self> {
        let &Spgemm { device, operands, mask, options, progress } = call;
        let right = match operands[1..] {
            [a, p] => {
                let inner = Spgemm { options: options.inner(), ..Spgemm::new(device, [a, p]) };
                Factor::Made(inner.run()?)
            }
            _ => Factor::new(device, operands[1])?,
        };
        let mask = match mask {
            Some(mask) if mask.transposed => {
                Some(Mask::Made(Pattern::transpose(device, mask.stored)?.0))
            }
            _ => mask.map(|mask| Mask::Given(mask.stored)),
        };
        let factors = [Factor::new(device, operands[0])?, right];
        Ok(Self { device, factors, mask, options, progress })
    }

    /// The whole product, with the filters by place alone.
    pub fn whole(&self) -> ops::Spgemm<'_, T, D> {
        let mask = self.mask.as_ref().map(|mask| match mask {
            Mask::Given(pattern) => *pattern,
            Mask::Made(pattern) => pattern.arrays(),
        });
        self.options.by_place(self.factors.each_ref().map(Factor::arrays), mask)
    }

    pub fn shape(&self) -> [usize; 2] {
        [0, 1].map(|side| self.factors[side].arrays().shape[side])
    }

    pub fn run(self) -> Result<Csr<T, D>> {
        if self.progress.is_none() && self.options.memory_budget.is_none() {
            return self.compute_rows(0..self.shape()[0]);
        }
        RowBlocks::new(self)?.join()
    }

    pub fn count(self) -> Result<u64> {
        match self.progress {
            None => self.count_rows(0..self.shape()[0]),
            Some(_) => RowBlocks::new(self)?.count_by_place(),
        }
    }

    pub fn count_rows(&self, rows: Range<usize>) -> Result<u64> {
        self.with_rows(rows, |call| self.device.count_spgemm(call))
    }

    pub fn compute_rows(&self, rows: Range<usize>) -> Result<Csr<T, D>> {
        let Options { drop_tolerance, drop_zeros, keep_above, top_k, by_magnitude, .. } =
            self.options;
        let (device, shape) = (self.device, [rows.len(), self.shape()[1]]);
        if top_k == Some(0) {
            let offsets = device.allocate_zeroed(rows.len() + 1)?;
            return Csr::allocate(device, Pattern::new(shape, 0, offsets, device.allocate(0)?));
        }
        // Only the zeros lie below the least positive number.
        let drop_tolerance = drop_tolerance.max(if drop_zeros { 0f64.next_up() } else { 0.0 });
        let top_k = top_k.filter(|&k| k < shape[1]).map(|k| TopK { k: k as u32, by_magnitude });
        let buffers: CsrBuffers<T, D> = self.with_rows(rows, |mut call| {
            call.filter = Filter { drop_tolerance, keep_above, top_k, ..call.filter };
            device.launch_spgemm(call)
        })?;
        Ok(Csr::new(device, shape, buffers))
    }

    /// Runs `work` on the product of some rows of A, which are copied so that they start at 0.
    fn with_rows<R>(
        &self,
        rows: Range<usize>,
        work: impl FnOnce(ops::Spgemm<'_, T, D>) -> Result<R>,
    ) -> Result<R> {
        let (device, whole) = (self.device, self.whole());
        if rows.len() == whole.a.shape[0] {
            return work(whole);
        }
        let (pattern, entries) = Pattern::of_rows(device, whole.a.pattern(), rows.clone())?;
        let values = copy_of(device, whole.a.values, entries)?;
        let a = Csr::<T, D> { device: device.clone(), pattern, values };
        let mask = whole.filter.mask.map(|mask| Pattern::of_rows(device, mask, rows.clone()));
        let mask = mask.transpose()?;
        let mask = mask.as_ref().map(|(pattern, _)| pattern.arrays());
        let mut call = self.options.by_place([a.view().stored(), whole.b], mask);
        call.filter.first_row = rows.start as u32;
        work(call)
    }
}
