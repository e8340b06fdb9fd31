//! Runs each kernel on every call that it accepts, in every type and form.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use sparsefuse_core::DType;
use sparsefuse_core::accuracy::Expected;

use super::case::Form;
use super::subject::Call;
use super::{EVERY_KERNEL, FORMS, Products, Subjects, Test, shapes};
use crate::report::Report;

/// Larger cases lay out their buffers again for each kernel: together they would take gigabytes.
pub const MOST_KEPT_ELEMENTS: usize = 1 << 18;

/// The buffers and the reference of one case, made by the first kernel that needs them.
#[derive(Default)]
pub struct Prepared {
    pub call: OnceLock<Call>,
    pub expected: OnceLock<(Vec<usize>, Vec<Expected>)>,
}

/// The type, the form, whether operands are cut to TF32, and the case's place in the sequence.
type Key = (DType, Form, bool, usize);

/// Seeded tests. Every kernel meets the same cases in the same order, so kernels share their work.
pub struct Sequence {
    /// A kernel that accepts no call of the first, for a type and form, is spared the others.
    tests: Vec<Test>,
    includes: fn(DType, Form) -> bool,
    prepared: Mutex<HashMap<Key, Arc<Prepared>>>,
}

impl Sequence {
    pub fn full() -> Self {
        let tests = EVERY_KERNEL.map(|(_, test)| test).into();
        Self { tests, includes: |_, _| true, prepared: Mutex::default() }
    }

    /// Prepacked weights run the dense kernels, and those of f16 have the source of bf16's.
    pub fn brief() -> Self {
        let includes = |dtype, form| dtype != DType::F16 && form != Form::Prepacked;
        Self { tests: vec![shapes::brief], includes, prepared: Mutex::default() }
    }

    pub(super) fn prepared(&self, key: Key) -> Arc<Prepared> {
        self.prepared.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone()
    }

    /// With `at_once`, each type and form has a thread.
    pub fn force(
        &self,
        kernel: &'static str,
        subjects: &Subjects,
        at_once: bool,
        report: &mut Report,
    ) {
        let mut turns: Vec<_> =
            subjects.iter().flat_map(|typed| FORMS.map(|(_, form)| (&**typed, form))).collect();
        turns.retain(|(typed, form)| (self.includes)(typed.dtype, *form));
        // Kernels that start in different places do not wait for each other's references.
        let start = kernel.bytes().map(usize::from).sum::<usize>() % turns.len();
        turns.rotate_left(start);
        let take_turn = |(typed, form), report: &mut Report| {
            let before = report.checks();
            let mut products = Products {
                kernel: Some(kernel),
                sequence: Some((self, 0)),
                ..Products::new(typed, form, report)
            };
            fastrand::seed(0);
            self.tests[0](&mut products);
            if products.report.checks() == before && typed.dtype == DType::F32 {
                products.cuts_to_tf32 = true;
                self.tests[0](&mut products);
            }
            if products.report.checks() > before {
                self.tests[1..].iter().for_each(|test| test(&mut products));
            }
        };
        if !at_once {
            return turns.into_iter().for_each(|turn| take_turn(turn, report));
        }
        let mut parts: Vec<_> = turns.iter().map(|_| Report::new(report.name().into())).collect();
        std::thread::scope(|scope| {
            for (turn, part) in turns.into_iter().zip(&mut parts) {
                scope.spawn(move || take_turn(turn, part));
            }
        });
        parts.into_iter().for_each(|part| report.absorb(part));
    }
}
