//! Products that repeat with the same patterns.

use std::borrow::{Borrow, BorrowMut};
use std::fmt;
use std::sync::Arc;

use sparsefuse_core::ops::{Gather, SpgemmOps};
use sparsefuse_core::{Element, Error, Result};

use super::product::Options;
use super::{Spgemm, operand_names};
use crate::pattern::{Identity, Pattern, PatternView, REMEMBERED};
use crate::{Csr, CsrView};

/// A product of `N` matrices whose structure is known, from [`Spgemm::plan`].
///
/// It takes operands with the patterns that it was made from, transposed in the same way; others are
/// errors. It recognises those matrices at once, whatever their values are now. Any other matrix is
/// compared on the host when it is first seen, which waits for the device.
///
/// ```
/// # use sparsefuse_backend_cpu::prelude::*;
/// let dev = Cpu::new();
/// let mut a = dev.upload_csr(&CsrMatrix::from_triplets([1, 2], &[0, 0], &[0, 1], &[1.0, 2.0])?)?;
/// let mut plan = dev.spgemm(&a, a.t()).plan()?;
/// let mut product = plan.run(&a, a.t())?;
///
/// a.set_values(&[3.0, 4.0])?;
/// plan.run_into(&a, a.t(), &mut product)?;
/// assert_eq!(product.to_host()?.values(), [25.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct SpgemmPlan<T: Element, D: SpgemmOps, const N: usize = 2> {
    device: D,
    operands: Vec<Operand<T, D>>,
    /// `a · p` within `r · (a · p)`, and where it is stored.
    inner: Option<(Stage<D>, Csr<T, D>)>,
    outer: Stage<D>,
    result: Expected<D>,
}

/// A pattern that a matrix must have.
struct Expected<D: SpgemmOps> {
    pattern: Arc<Pattern<D>>,
    transposed: bool,
    /// Patterns known to equal it, the latest first.
    equal: [Identity; REMEMBERED],
}

impl<D: SpgemmOps> Expected<D> {
    fn new(device: &D, view: PatternView<'_, D>) -> Result<Self> {
        let equal = [view.identity; REMEMBERED];
        Ok(Self { pattern: view.keep(device)?, transposed: view.transposed, equal })
    }

    fn check(&mut self, device: &D, name: &'static str, given: PatternView<'_, D>) -> Result<()> {
        let planned = PatternView { transposed: self.transposed, ..self.pattern.view() };
        let form = |view: &PatternView<'_, D>| (view.transposed, view.shape(), view.stored.nnz);
        if form(&given) != form(&planned) {
            let [found, expected] = [given, planned].map(|view| {
                let kind = if view.transposed { "a transposed view" } else { "a matrix" };
                format!("{kind} of shape {:?} with {} entries", view.shape(), view.stored.nnz)
            });
            return Err(Error::invalid(name, found, format_args!("{expected}, as planned")));
        }
        if given.identity == planned.identity || self.equal.contains(&given.identity) {
            return Ok(());
        }
        let [given_arrays, planned_arrays] = [given, planned].map(|view| -> Result<_> {
            let offsets = device.read(view.stored.offsets, 0..view.stored.shape[0] + 1)?;
            Ok((offsets, device.read(view.stored.columns, 0..view.stored.nnz)?))
        });
        if given_arrays? != planned_arrays? {
            let found = "entries in other places";
            return Err(Error::invalid(name, found, "the pattern that was planned"));
        }
        self.equal.rotate_right(1);
        self.equal[0] = given.identity;
        Ok(())
    }
}

struct Operand<T: Element, D: SpgemmOps> {
    expected: Expected<D>,
    /// For a transposed view: where the transpose is stored, and the source of each of its entries.
    transpose: Option<(Csr<T, D>, D::Buffer<u64>)>,
}

impl<T: Element, D: SpgemmOps> Operand<T, D> {
    fn new(device: &D, view: PatternView<'_, D>) -> Result<Self> {
        let mut transpose = None;
        if view.transposed {
            let (pattern, sources) = Pattern::transpose(device, view.stored)?;
            transpose = Some((Csr::allocate(device, pattern)?, sources));
        }
        Ok(Self { expected: Expected::new(device, view)?, transpose })
    }

    /// The operand with these values, which are as many as its entries, and no longer transposed.
    fn load<'a>(&'a mut self, device: &D, values: &'a D::Memory<T>) -> Result<CsrView<'a, T, D>> {
        let Some((matrix, sources)) = &mut self.transpose else {
            return Ok(CsrView { pattern: self.expected.pattern.view(), values });
        };
        let nnz = matrix.nnz();
        let (sources, to) = ((*sources).borrow(), matrix.values.borrow_mut());
        device.gather::<T>(Gather { from: values, sources, to, len: nnz })?;
        Ok(matrix.view())
    }
}

/// The planned product of two factors.
struct Stage<D: SpgemmOps> {
    options: Options,
    mask: Option<Arc<Pattern<D>>>,
    product: Arc<Pattern<D>>,
    plan: D::SpgemmPlan,
}

impl<D: SpgemmOps> Stage<D> {
    /// Also returns the product. No operand of `call` is transposed.
    fn new<T: Element>(call: Spgemm<'_, T, D>) -> Result<(Self, Csr<T, D>)> {
        let Spgemm { device, operands, options, .. } = call;
        let mask = call.mask.map(|mask| match mask.transposed {
            true => Ok(Pattern::transpose(device, mask.stored)?.0),
            false => mask.keep(device),
        });
        let mask = mask.transpose()?;
        let product = Spgemm { mask: mask.as_ref().map(Pattern::view), ..call }.run()?;
        let factors = operands.map(|operand| operand.stored());
        let call = options.by_place(factors, mask.as_deref().map(Pattern::arrays));
        let plan = device.plan_spgemm(call, product.pattern.arrays())?;
        Ok((Self { options, mask, product: product.pattern.clone(), plan }, product))
    }

    fn refill<T: Element>(
        &mut self,
        device: &D,
        factors: [CsrView<'_, T, D>; 2],
        out: &mut Csr<T, D>,
    ) -> Result<()> {
        let mask = self.mask.as_deref().map(Pattern::arrays);
        let call = self.options.by_place(factors.map(|factor| factor.stored()), mask);
        device.refill_spgemm(&mut self.plan, call, self.product.arrays(), out.values.borrow_mut())
    }
}

impl<T: Element, D: SpgemmOps, const N: usize> SpgemmPlan<T, D, N> {
    pub(super) fn new(call: &Spgemm<'_, T, D, N>) -> Result<Self> {
        let &Spgemm { device, operands: views, mask, options, progress } = call;
        let operands = views.iter().map(|view| Operand::new(device, view.pattern));
        let mut operands = operands.collect::<Result<Vec<_>>>()?;
        let factors = Self::load(device, &mut operands, views)?;
        let inner = match factors[1..] {
            [a, p] => Some(Stage::new(Spgemm {
                options: options.inner(),
                ..Spgemm::new(device, [a, p])
            })?),
            _ => None,
        };
        let right = inner.as_ref().map_or(factors[1], |(_, product)| product.view());
        let (outer, product) =
            Stage::new(Spgemm { device, operands: [factors[0], right], mask, options, progress })?;
        let result = Expected::new(device, product.pattern.view())?;
        Ok(Self { device: device.clone(), operands, inner, outer, result })
    }

    /// The rows and columns of the product.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).plan()?.shape(), [2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.result.pattern.shape
    }

    /// The number of entries in the product.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// assert_eq!(dev.spgemm(a, a.t()).plan()?.nnz(), 4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn nnz(&self) -> usize {
        self.result.pattern.nnz
    }

    fn load<'a>(
        device: &D,
        operands: &'a mut [Operand<T, D>],
        mut views: [CsrView<'a, T, D>; N],
    ) -> Result<[CsrView<'a, T, D>; N]> {
        for (operand, view) in operands.iter_mut().zip(&mut views) {
            *view = operand.load(device, view.values)?;
        }
        Ok(views)
    }

    fn fill_new(&mut self, views: [CsrView<'_, T, D>; N]) -> Result<Csr<T, D>> {
        let mut out = Csr::allocate(&self.device, self.result.pattern.clone())?;
        self.fill(views, &mut out)?;
        Ok(out)
    }

    fn fill(&mut self, views: [CsrView<'_, T, D>; N], out: &mut Csr<T, D>) -> Result<()> {
        let device = &self.device;
        for ((operand, view), name) in self.operands.iter_mut().zip(&views).zip(operand_names(N)) {
            operand.expected.check(device, name, view.pattern)?;
        }
        self.result.check(device, "out", out.pattern.view())?;
        let factors = Self::load(device, &mut self.operands, views)?;
        let mut right = factors[N - 1];
        if let Some((stage, product)) = &mut self.inner {
            stage.refill(device, [factors[1], right], product)?;
            right = product.view();
        }
        self.outer.refill(device, [factors[0], right], out)
    }
}

impl<T: Element, D: SpgemmOps> SpgemmPlan<T, D> {
    /// `a · b` as a new matrix. Only its values are allocated: it shares the plan's pattern.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let mut plan = dev.spgemm(a, a.t()).plan()?;
    /// assert_eq!(plan.run(a, a.t())?.to_host()?.values(), [1.0, -2.0, -2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run<'a>(
        &mut self,
        a: impl Into<CsrView<'a, T, D>>,
        b: impl Into<CsrView<'a, T, D>>,
    ) -> Result<Csr<T, D>> {
        self.fill_new([a.into(), b.into()])
    }

    /// Overwrites the values of `out`, an earlier result, with `a · b`. Neither allocates nor waits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let mut plan = dev.spgemm(a, a.t()).plan()?;
    /// let mut c = plan.run(a, a.t())?;
    /// plan.run_into(a.with_values(&[0.0, 1.0])?, a.t(), &mut c)?;
    /// assert_eq!(c.to_host()?.values(), [0.0, 0.0, 1.0, -2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into<'a>(
        &mut self,
        a: impl Into<CsrView<'a, T, D>>,
        b: impl Into<CsrView<'a, T, D>>,
        out: &mut Csr<T, D>,
    ) -> Result<()> {
        self.fill([a.into(), b.into()], out)
    }
}

impl<T: Element, D: SpgemmOps> SpgemmPlan<T, D, 3> {
    /// `r · (a · p)` as a new matrix. Only its values are allocated: it shares the plan's pattern.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let mut plan = dev.triple_product(a, a.t(), a).plan()?;
    /// assert_eq!(plan.run(a, a.t(), a)?.to_host()?.values(), [5.0, -10.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run<'a>(
        &mut self,
        r: impl Into<CsrView<'a, T, D>>,
        a: impl Into<CsrView<'a, T, D>>,
        p: impl Into<CsrView<'a, T, D>>,
    ) -> Result<Csr<T, D>> {
        self.fill_new([r.into(), a.into(), p.into()])
    }

    /// Overwrites the values of `out`, an earlier result, with `r · (a · p)`. Neither allocates nor
    /// waits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.view_csr([2, 1], &[0, 1, 2], &[0, 0], &[1.0, -2.0])?; // a·aᵀ is [[1, -2], [-2, 4]]
    /// let mut plan = dev.triple_product(a, a.t(), a).plan()?;
    /// let mut c = plan.run(a, a.t(), a)?;
    /// plan.run_into(a.with_values(&[0.0, 1.0])?, a.t(), a, &mut c)?;
    /// assert_eq!(c.to_host()?.values(), [0.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into<'a>(
        &mut self,
        r: impl Into<CsrView<'a, T, D>>,
        a: impl Into<CsrView<'a, T, D>>,
        p: impl Into<CsrView<'a, T, D>>,
        out: &mut Csr<T, D>,
    ) -> Result<()> {
        self.fill([r.into(), a.into(), p.into()], out)
    }
}

impl<T: Element, D: SpgemmOps, const N: usize> fmt::Debug for SpgemmPlan<T, D, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, nnz, device) = (self.shape(), self.nnz(), self.device.name());
        write!(f, "SpgemmPlan<{}>{shape:?} with {nnz} entries on {device}", T::DTYPE)
    }
}
