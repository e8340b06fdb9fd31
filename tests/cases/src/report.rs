//! Collects what went wrong in a test, so that one run shows many failures.

use std::fmt::Display;

use sparsefuse_core::accuracy::Expected;
use sparsefuse_core::{Element, Error, Result};

use crate::array::Stored;
use crate::compare::{Wanted, compare};

const SHOWN_FAULTS: usize = 6;
const SHOWN_FAILURES: usize = 3;

/// Nothing, or what is wrong with one result.
pub type Verdict = Result<(), String>;

/// The wrong parts of one result: all are counted, the first few described.
#[derive(Default)]
pub struct Faults {
    count: usize,
    first: Vec<String>,
}

impl Faults {
    pub fn add(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        if self.first.len() < SHOWN_FAULTS {
            self.first.push(describe());
        }
    }

    pub fn verdict(self, what: impl FnOnce() -> String) -> Verdict {
        match self.count {
            0 => Ok(()),
            count => Err(format!("{count} {}\n      {}", what(), self.first.join("\n      "))),
        }
    }
}

/// The checks of one test. Failures are printed at once, since a crash or a hang may follow.
pub struct Report {
    name: String,
    checks: usize,
    failures: usize,
}

impl Report {
    pub(crate) fn new(name: String) -> Self {
        Self { name, checks: 0, failures: 0 }
    }

    /// Counts one check. If it failed, `case` says what was run.
    pub fn record(&mut self, verdict: Verdict, case: impl FnOnce() -> String) {
        self.checks += 1;
        let Err(fault) = verdict else { return };
        self.failures += 1;
        if self.failures <= SHOWN_FAILURES {
            // One write, so that other threads' lines do not cut in.
            let text = format!("FAILED {}: {}\n    {fault}\n", self.name, case());
            eprint!("{text}");
        }
    }

    /// Checks that `holds`.
    pub fn expect(&mut self, holds: bool, claim: impl Display) {
        self.record(if holds { Ok(()) } else { Err("is not so".into()) }, || claim.to_string());
    }

    /// Checks each of `actual` against its reference.
    pub fn expect_elements<T: Element>(
        &mut self,
        actual: &[T],
        expected: &[Expected],
        case: impl Display,
    ) {
        let (actual, len) = (Stored::packed(&[actual.len()], actual.to_vec()), [expected.len()]);
        self.record(compare(actual, &len, &len, Wanted::Near(expected)), || case.to_string());
    }

    /// Checks that `result` is an [`Error::Invalid`] for `operand` whose message has `words`.
    pub fn expect_invalid<T>(&mut self, result: Result<T>, operand: &str, words: &str) {
        let verdict = match result.err() {
            Some(error @ Error::Invalid { operand: named, .. })
                if named == operand && error.to_string().contains(words) =>
            {
                Ok(())
            }
            error => Err(format!("got {error:?}")),
        };
        self.record(verdict, || format!("an error that names {operand} and says {words:?}"));
    }

    pub(crate) fn checks(&self) -> usize {
        self.checks
    }

    pub(crate) fn has_shown_enough(&self) -> bool {
        self.failures >= SHOWN_FAILURES
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn absorb(&mut self, other: Self) {
        self.checks += other.checks;
        self.failures += other.failures;
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match (self.checks, self.failures) {
            (0, _) => Err("nothing was checked: every call was refused".into()),
            (_, 0) => Ok(()),
            (checks, failures) => Err(format!("{failures} of {checks} checks failed; see above")),
        }
    }
}
