//! Products with filters, transposes and three operands, run at once, in blocks or by a plan.

use std::fmt;
use std::ops::{ControlFlow, Range};

use sparsefuse_core::ops::SpgemmOps;
use sparsefuse_core::{Element, Result, with_element};
use sparsefuse_ops_sparse::reference::Filters;
use sparsefuse_ops_sparse::{Csr, CsrMatrix, CsrView, Spgemm, SpgemmExt};

use super::matrices::Sparse;
use super::subject::{On, Options};
use super::{Products, Row, compare};
use crate::values::poison;

pub type Progress<'a> = &'a (dyn Fn(f64) -> ControlFlow<()> + Sync);

/// `a · b`, or `a · b · p`.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub a: &'a Sparse,
    pub b: &'a Sparse,
    pub p: Option<&'a Sparse>,
    pub mask: Option<&'a Sparse>,
    /// Which of those four reach the device as the transposed view of their transpose.
    pub transposed: [bool; 4],
    pub filters: Filters,
    pub options: Options,
    pub memory_budget: Option<usize>,
    pub progress: Option<Progress<'a>>,
}

impl<'a> Call<'a> {
    pub fn new(a: &'a Sparse, b: &'a Sparse) -> Self {
        let (transposed, filters, options) = Default::default();
        let (memory_budget, progress) = (None, None);
        Self { a, b, p: None, mask: None, transposed, filters, options, memory_budget, progress }
    }

    fn matrices(&self) -> [Option<&'a Sparse>; 4] {
        [Some(self.a), Some(self.b), self.p, self.mask]
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.matrices().map(|matrix| matrix.map(|x| (x.shape, x.columns.len())));
        let Self { transposed, filters, options, memory_budget, .. } = self;
        write!(f, "a, b, p and mask {sizes:?}, transposed {transposed:?}, in {memory_budget:?}")?;
        write!(f, "\n    {filters:?}\n    {options:?}")
    }
}

/// The total that a stream announced, if it was asked, and its blocks.
pub type Stream = (Option<u64>, Vec<(Range<usize>, Sparse)>);

pub trait Calls {
    fn run(&self, call: Call) -> Result<Sparse>;

    fn count_by_place(&self, call: Call) -> Result<u64>;

    fn stream(&self, call: Call, ask_total: bool) -> Result<Stream>;

    /// Plans `first` and runs it. Then runs the plan on `later`'s operands twice: as new matrices
    /// into a result full of NaN, and as new values of the first ones.
    fn plan(&self, first: Call, later: Call) -> Result<[Sparse; 3]>;

    /// Plans `call` and runs it into `out`.
    fn plan_into(&self, call: Call, out: &Sparse) -> Result<Sparse>;

    fn transpose(&self, matrix: &Sparse, as_csc: bool) -> Result<Sparse>;
}

type Uploaded<T, D> = [Option<Csr<T, D>>; 4];

/// Evaluates `$body` with `$builder` bound to the builder of `$call`, of two operands or three.
macro_rules! with_builder {
    ($on:expr, $call:expr, $builder:ident => $body:expr) => {{
        let uploaded = $on.upload($call)?;
        match $on.views($call, &uploaded)? {
            (a, b, None, mask) => {
                let $builder = configure($on.0.spgemm(a, b), $call, mask);
                $body
            }
            (r, a, Some(p), mask) => {
                let $builder = configure($on.0.triple_product(r, a, p), $call, mask);
                $body
            }
        }
    }};
}

type Views<'a, T, D> =
    (CsrView<'a, T, D>, CsrView<'a, T, D>, Option<CsrView<'a, T, D>>, Option<CsrView<'a, T, D>>);

type RunInto<'a, T, D> = dyn FnMut(Views<T, D>, &mut Csr<T, D>) -> Result<()> + 'a;

fn stored<T: Element>(matrix: &Sparse, transposed: bool) -> Result<CsrMatrix<T>> {
    if transposed { matrix.typed()?.transpose() } else { matrix.typed() }
}

impl<T: Element, D: SpgemmOps> On<T, D> {
    fn upload(&self, call: Call) -> Result<Uploaded<T, D>> {
        let mut uploaded = [const { None }; 4];
        for (index, matrix) in call.matrices().into_iter().enumerate() {
            let upload = |matrix| self.0.upload_csr(&stored(matrix, call.transposed[index])?);
            uploaded[index] = matrix.map(upload).transpose()?;
        }
        Ok(uploaded)
    }

    fn views<'a>(&self, call: Call, uploaded: &'a Uploaded<T, D>) -> Result<Views<'a, T, D>> {
        let view = |index: usize| -> Result<_> {
            let Some(x) = &uploaded[index] else { return Ok(None) };
            let view = match call.options.borrowed {
                true => self.0.view_csr(x.shape(), x.offsets(), x.columns(), x.values())?,
                false => x.view(),
            };
            Ok(Some(if call.transposed[index] { view.t() } else { view }))
        };
        Ok((view(0)?.expect("a is given"), view(1)?.expect("b is given"), view(2)?, view(3)?))
    }

    /// The steps of [`Calls::plan`], where `run_into` runs the plan and `out` is its first result.
    fn repeat(
        &self,
        mut uploaded: Uploaded<T, D>,
        later: Call,
        mut out: Csr<T, D>,
        run_into: &mut RunInto<T, D>,
    ) -> Result<[Sparse; 3]> {
        let first = out.to_host()?.into();
        out.set_values(&vec![poison(); out.nnz()])?;
        run_into(self.views(later, &self.upload(later)?)?, &mut out)?;
        let second = out.to_host()?.into();
        for (index, (old, new)) in uploaded.iter_mut().zip(later.matrices()).enumerate() {
            if let (Some(old), Some(new)) = (old, new) {
                old.set_values(stored(new, later.transposed[index])?.values())?;
            }
        }
        run_into(self.views(later, &uploaded)?, &mut out)?;
        Ok([first, second, out.to_host()?.into()])
    }
}

fn configure<'a, T: Element, D: SpgemmOps, const N: usize>(
    mut builder: Spgemm<'a, T, D, N>,
    call: Call<'a>,
    mask: Option<CsrView<'a, T, D>>,
) -> Spgemm<'a, T, D, N> {
    macro_rules! forward {
        ($($option:expr => $method:ident),*) => {$(
            if let Some(value) = $option {
                builder = builder.$method(value);
            }
        )*};
    }
    let Call { filters, options, .. } = call;
    // In the reverse of the order in which they apply.
    forward!(
        filters.top_k.filter(|_| filters.by_magnitude) => top_k_by_magnitude,
        filters.top_k.filter(|_| !filters.by_magnitude) => top_k,
        filters.keep_above => keep_above,
        filters.drop_tolerance => drop_tolerance,
        mask => mask,
        options.scratch_budget => scratch_budget,
        call.memory_budget => memory_budget,
        call.progress => progress
    );
    builder = if filters.drop_zeros { builder.drop_zeros() } else { builder };
    builder = if filters.skip_diagonal { builder.skip_diagonal() } else { builder };
    builder = if filters.upper_triangle { builder.upper_triangle() } else { builder };
    builder.algorithm(options.algorithm)
}

impl<T: Element, D: SpgemmOps> Calls for On<T, D> {
    fn run(&self, call: Call) -> Result<Sparse> {
        Ok(with_builder!(self, call, builder => builder.run()?).to_host()?.into())
    }

    fn count_by_place(&self, call: Call) -> Result<u64> {
        with_builder!(self, call, builder => builder.count())
    }

    fn stream(&self, call: Call, ask_total: bool) -> Result<Stream> {
        with_builder!(self, call, builder => {
            let mut blocks = builder.blocks()?;
            let total = ask_total.then(|| blocks.nnz()).transpose()?;
            let mut on_host = Vec::new();
            for block in blocks {
                let block = block?;
                on_host.push((block.rows, block.matrix.to_host()?.into()));
            }
            Ok((total, on_host))
        })
    }

    fn plan(&self, first: Call, later: Call) -> Result<[Sparse; 3]> {
        let uploaded = self.upload(first)?;
        match self.views(first, &uploaded)? {
            (a, b, None, mask) => {
                let mut plan = configure(self.0.spgemm(a, b), first, mask).plan()?;
                let out = plan.run(a, b)?;
                self.repeat(uploaded, later, out, &mut |(a, b, ..), out| plan.run_into(a, b, out))
            }
            (r, a, Some(p), mask) => {
                let mut plan = configure(self.0.triple_product(r, a, p), first, mask).plan()?;
                let out = plan.run(r, a, p)?;
                self.repeat(uploaded, later, out, &mut |(r, a, p, _), out| {
                    plan.run_into(r, a, p.expect("as many operands as before"), out)
                })
            }
        }
    }

    fn plan_into(&self, call: Call, out: &Sparse) -> Result<Sparse> {
        let (uploaded, mut out) = (self.upload(call)?, self.0.upload_csr(&out.typed()?)?);
        let (a, b, ..) = self.views(call, &uploaded)?;
        self.0.spgemm(a, b).plan()?.run_into(a, b, &mut out)?;
        Ok(out.to_host()?.into())
    }

    fn transpose(&self, matrix: &Sparse, as_csc: bool) -> Result<Sparse> {
        let x = self.0.upload_csr(&stored::<T>(matrix, as_csc)?)?;
        let view = match as_csc {
            true => self.0.view_csc(matrix.shape, x.offsets(), x.columns(), x.values())?,
            false => x.view(),
        };
        Ok(self.0.transpose_csr(view)?.to_host()?.into())
    }
}

/// The rows of an unfiltered reference that pass the call's filters.
pub fn filtered(call: Call, all: &[Row]) -> Vec<Row> {
    let mut kept = all.to_vec();
    for (row, entries) in &mut kept {
        let mask = call.mask.map(|mask| &mask.columns[mask.span(*row)]);
        call.filters.apply(*row, mask, entries);
    }
    kept
}

pub fn entries(rows: &[Row]) -> u64 {
    rows.iter().map(|(_, row)| row.len() as u64).sum()
}

impl Products<'_> {
    /// The reference without filters, for operands on which no sum rounds before the last step.
    pub(super) fn unfiltered(&self, call: Call) -> Vec<Row> {
        let Some(p) = call.p else { return self.exact_reference(call.a, call.b) };
        let rows = self.exact_reference(call.b, p);
        let columns =
            rows.iter().map(|(_, row)| row.iter().map(|entry| entry.0 as usize).collect());
        let mut inner = Sparse::from_rows(p.shape[1], columns);
        inner.values = rows.iter().flat_map(|(_, row)| row).map(|entry| entry.1.value).collect();
        self.exact_reference(call.a, &inner)
    }

    /// Checks a result of `call` against its filtered reference, and returns it if it is right.
    pub(super) fn expect_rows(
        &mut self,
        call: Call,
        product: Result<Sparse>,
        rows: &[Row],
    ) -> Option<Sparse> {
        // Only its shape and the lengths of its rows are used.
        let width = call.p.unwrap_or(call.b).shape[1];
        let right = Sparse { shape: [call.b.shape[0], width], ..call.b.clone() };
        let verdict = product.as_ref().map_err(ToString::to_string).and_then(
            |product| with_element!(self.dtype, T => compare::<T>(product, [call.a, &right], rows)),
        );
        let product = product.ok().filter(|_| verdict.is_ok());
        self.report.record(verdict, || call.to_string());
        product
    }

    pub(super) fn expect_same_bits(&mut self, call: Call, first: &Sparse, again: Result<Sparse>) {
        let same = again.is_ok_and(|again| again.same_bits(first));
        let verdict = if same { Ok(()) } else { Err("a second run differs".into()) };
        self.report.record(verdict, || call.to_string());
    }

    /// Checks the call's count, given the reference without filters.
    pub(super) fn expect_count(&mut self, call: Call, all: &[Row]) {
        let Filters { skip_diagonal, upper_triangle, .. } = call.filters;
        let filters = Filters { skip_diagonal, upper_triangle, ..Filters::default() };
        let expected = entries(&filtered(Call { filters, ..call }, all));
        let verdict = match self.subject.count_by_place(call) {
            Ok(count) if count == expected => Ok(()),
            count => Err(format!("the count is {count:?}, expected {expected}")),
        };
        self.report.record(verdict, || call.to_string());
    }
}
