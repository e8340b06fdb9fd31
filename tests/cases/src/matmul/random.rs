//! A product of any extents, batches, layouts, form, epilogue and kernel.

use sparsefuse_core::Activation;

use super::Products;
use super::case::{Case, Form, PERIODS};
use super::subject::{Finish, Subject};
use crate::array::{Array, Storage};
use crate::properties::{add_special_values, extent, one_in};
use crate::report::Report;
use crate::runner::Typed;
use crate::values::{self, pick};

const MOST_ELEMENTS: usize = 1 << 20;
const MOST_REFERENCE_PRODUCTS: usize = 1 << 21;

/// How many kernels are offered a case. Most refuse its type or its form.
const OFFERS: usize = 6;

pub fn property(typed: &Typed<dyn Subject>, report: &mut Report, largest: usize) {
    use Form::*;
    let form = pick(&[Dense, Dense, Dense, Dense, Prepacked, Pruned, PrunedInto, Imported]);
    let case = case(form, largest);
    let (mut kernels, before) = (typed.subject.kernels(), report.checks());
    fastrand::shuffle(&mut kernels);
    kernels.truncate(pick(&[0, OFFERS]));
    for kernel in kernels.into_iter().map(Some).chain([None]) {
        if report.checks() == before {
            Products { kernel, ..Products::new(typed, form, report) }.check(case.clone());
        }
    }
}

/// Several cases for a kernel that is forced on all of them.
pub fn cases(products: &mut Products) {
    for _ in 0..if products.kernel.is_some() { 12 } else { 30 } {
        products.check(case(products.form, 300));
    }
}

fn case(form: Form, largest: usize) -> Case {
    let mut case = epilogue(factors(form, largest));
    let (out, plain) = (case.out.storage, one_in(3));
    for array in case.arrays_mut().filter(|_| !plain && one_in(2)) {
        array.storage = Storage::random();
    }
    if case.finish == Finish::Run {
        case.out.storage = out;
    }
    if one_in(4) {
        // The contract leaves open whether a pruned weight hides an infinity or NaN in A.
        let arrays = case.arrays_mut().skip(usize::from(form.is_sparse()));
        arrays.filter(|_| one_in(2)).for_each(|array| add_special_values(&mut array.block));
    }
    case
}

fn factors(form: Form, largest: usize) -> Case {
    loop {
        let extents @ [m, n, k] =
            [1, 1, 4].map(|scale| if one_in(60) { 0 } else { extent(scale * largest) });
        let batches: Vec<_> = (0..pick(&[0, 0, 0, 1, 1, 2])).map(|_| extent(5)).collect();
        let count = batches.iter().product::<usize>();
        if count * (m * k + n * k + m * n) <= MOST_ELEMENTS
            && count * m.min(PERIODS[0]) * n.min(PERIODS[1]) * k <= MOST_REFERENCE_PRODUCTS
        {
            let weights = if form == Form::Dense { broadcastable(&batches) } else { Vec::new() };
            let a = if one_in(4) { broadcastable(&batches) } else { batches };
            return Case::batched(&a, &weights, extents);
        }
    }
}

/// `shape`, or now and then with extents of 1 or without its first axes.
fn broadcastable(shape: &[usize]) -> Vec<usize> {
    let start = if one_in(4) { fastrand::usize(..=shape.len()) } else { 0 };
    shape[start..].iter().map(|&extent| if one_in(6) { 1 } else { extent }).collect()
}

pub fn epilogue(case: Case) -> Case {
    let finish = pick(&[Finish::Run, Finish::RunInto, Finish::AddInto, Finish::Update]);
    let mut case = case.finished_by(finish);
    let shape = case.out.shape.clone();
    let sometimes = |shape: &[usize]| one_in(3).then(|| Array::random(shape, &PERIODS, 1.0));
    let scale = || pick(&[1.0, 1.0, 0.0, 2.0 * values::random(), 2.0 * values::random()]);
    let row = &shape[shape.len() - 1..];
    case.bias = sometimes(row);
    case.residual = sometimes(&broadcastable(&shape)).filter(|_| finish != Finish::AddInto);
    case.c = sometimes(&broadcastable(&shape)).filter(|_| finish != Finish::Update);
    if case.c.is_some() || finish == Finish::Update {
        case.beta = one_in(2).then(scale);
    } else if one_in(3) {
        case = Case { gating_bias: sometimes(row), ..case.gated() };
    }
    case.alpha = if one_in(2) { scale() } else { 1.0 };
    case.activation = if one_in(4) { Activation::None } else { pick(&Activation::ALL) };
    case.f32_output = one_in(4);
    if one_in(8) { case.cut_to_tf32() } else { case }
}
