//! Fused products on dense, prepacked and 2:4 weights: with the backend's choice of kernel, and
//! with each kernel forced.

mod calls;
pub mod case;
mod forced;
mod layouts;
mod numerics;
mod precision;
pub mod random;
mod shapes;
pub mod subject;
mod variants;

use sparsefuse_core::accuracy::Expected;
use sparsefuse_core::{DType, Error};

use self::case::{Case, Form};
pub use self::forced::Sequence;
use self::shapes::{LONG, past_2_31};
use self::subject::{Call, Subject};
pub use self::subject::{Subjects, subjects};
use crate::compare::{Wanted, compare};
use crate::report::Report;
use crate::runner::{Cost, Group, Typed};

type Test = fn(&mut Products);

const EVERY_KERNEL: [(&str, Test); 15] = [
    ("small", shapes::small),
    ("remainders", shapes::remainders),
    ("tiles", shapes::tiles),
    ("few_tokens", shapes::few_tokens),
    ("empty", shapes::empty),
    ("strides", layouts::strides),
    ("batches", layouts::batches),
    ("epilogues", layouts::epilogues),
    ("gated", variants::gated),
    ("f32_output", variants::f32_output),
    ("activations", numerics::activations),
    ("accumulation", numerics::accumulation),
    ("precision", precision::precision),
    ("not_finite", numerics::not_finite),
    ("random", random::cases),
];

const CHOSEN_KERNEL: [(&str, Test); 6] = [
    ("known_values", numerics::known_values),
    ("broadcasts", layouts::broadcasts),
    ("chain", calls::chain),
    ("threads", calls::threads),
    ("absurd_views", calls::absurd_views),
    ("errors", calls::errors),
];

const HUGE_TYPES: [DType; 2] = [DType::BF16, DType::F32];

const LARGE: [(&str, Test, Cost, &[DType]); 7] = [
    ("many_blocks", shapes::many_blocks, Cost::Heavy, &DType::ALL),
    ("past_128_mib", shapes::past_128_mib, Cost::Light, &[DType::F32]),
    ("ragged_rounds", shapes::ragged_rounds, Cost::Heavy, &HUGE_TYPES),
    ("model_layers", shapes::model_layers, Cost::Heavy, &DType::ALL),
    ("past_2_31::a", |products| past_2_31(products, [LONG, 8, 2048]), Cost::Huge, &HUGE_TYPES),
    ("past_2_31::out", |products| past_2_31(products, [LONG, 2048, 8]), Cost::Huge, &HUGE_TYPES),
    ("past_2_31::b", |products| past_2_31(products, [8, LONG, 2048]), Cost::Huge, &HUGE_TYPES),
];

const FORMS: [(&str, Form); 3] =
    [("gemm", Form::Dense), ("prepacked", Form::Prepacked), ("gemm24", Form::Pruned)];

pub fn register(group: &mut Group, subjects: &Subjects) {
    subjects.iter().for_each(|typed| group.add_property("matmul", typed, random::property));
    for (typed, (family, form)) in subjects.iter().flat_map(|typed| FORMS.map(|form| (typed, form)))
    {
        let mut add = |name: String, cost, test: Test| {
            group.add_typed(&name, cost, typed, move |typed, report| {
                test(&mut Products::new(typed, form, report));
            });
        };
        for (name, test) in EVERY_KERNEL.into_iter().chain(CHOSEN_KERNEL) {
            add(format!("{family}::{name}"), Cost::Light, test);
        }
        if form.is_sparse() {
            add(format!("{family}::sources"), Cost::Light, calls::sources);
        }
        for (name, test, cost, _) in LARGE.iter().filter(|test| test.3.contains(&typed.dtype)) {
            add(format!("large::{name}::{family}"), *cost, *test);
        }
    }
}

/// Checks products of one type and form on one device.
pub struct Products<'a> {
    subject: &'a dyn Subject,
    dtype: DType,
    form: Form,
    kernel: Option<&'static str>,
    /// The forced kernel needs TF32, so each case allows it and has operands that it keeps exact.
    cuts_to_tf32: bool,
    /// Where a forced kernel finds cases prepared, and how many it has met.
    sequence: Option<(&'a Sequence, usize)>,
    report: &'a mut Report,
}

impl<'a> Products<'a> {
    fn new(typed: &'a Typed<dyn Subject>, form: Form, report: &'a mut Report) -> Self {
        Self {
            subject: &*typed.subject,
            dtype: typed.dtype,
            form,
            kernel: None,
            cuts_to_tf32: false,
            sequence: None,
            report,
        }
    }

    fn call(&self, case: &Case) -> Call {
        case.call(self.dtype, self.form)
    }

    /// Runs `case` and compares each element. Only dense weights have batches.
    fn check(&mut self, case: Case) {
        self.check_adjusted(case, &|_, _| {});
    }

    /// `adjust` may change the tolerance of each cell of the reference's block.
    fn check_adjusted(&mut self, case: Case, adjust: &dyn Fn(usize, &mut Expected)) {
        let case = if self.cuts_to_tf32 { case.cut_to_tf32() } else { case };
        if self.form != Form::Dense && case.weights.shape.len() > 2 {
            return;
        }
        let Self { subject, dtype, form, kernel, .. } = *self;
        let prepared = self.sequence.as_mut().map_or_else(Default::default, |(sequence, met)| {
            *met += 1;
            sequence.prepared((dtype, form, self.cuts_to_tf32, *met))
        });
        let result = if case.element_count() <= forced::MOST_KEPT_ELEMENTS {
            subject.matmul(prepared.call.get_or_init(|| self.call(&case)), kernel)
        } else {
            subject.matmul(&self.call(&case), kernel)
        };
        let verdict = match result {
            Err(Error::Unsupported(_)) if self.kernel.is_some() => return,
            Err(error) => Err(error.to_string()),
            Ok(actual) => {
                let (period, block) = prepared.expected.get_or_init(|| {
                    let (period, mut block) = case.expected(dtype, form);
                    block
                        .iter_mut()
                        .enumerate()
                        .for_each(|(cell, expected)| adjust(cell, expected));
                    (period, block)
                });
                compare(actual, &case.out.shape, period, Wanted::Near(block))
            }
        };
        self.report.record(verdict, || {
            let mut call = case.call(dtype, form);
            call.out.get_or_insert_with(|| case.out.store(case.output_type(dtype)));
            // `explain` takes no C from the output, so it refuses a beta that has no other.
            call.beta = call.beta.filter(|_| call.c.is_some());
            let kernel =
                subject.explain(&call, kernel).unwrap_or_else(|_| "an unknown kernel".into());
            format!("{dtype} {form:?} on {kernel}\n    {case}")
        });
    }
}
