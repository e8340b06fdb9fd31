//! CSR times dense and the entry-wise CSR calls, against the naive references.

mod entries;
mod errors;
mod products;
mod subject;

use sparsefuse_core::{DType, with_element};

pub use self::subject::subjects;
use self::subject::{Given, Subject, Subjects};
use crate::properties::{extent, one_in};
use crate::report::Report;
use crate::runner::{Cost, Group, Typed};
use crate::spgemm::matrices::{Sparse, random_columns};
use crate::values::pick;

type Test = fn(&mut Calls);

const TESTS: [(&str, Test); 14] = [
    ("known_values", products::known_values),
    ("widths", products::widths),
    ("row_lengths", products::row_lengths),
    ("long_rows", products::long_rows),
    ("strides", products::strides),
    ("vectors", products::vectors),
    ("epilogues", products::epilogues),
    ("not_finite", products::not_finite),
    ("empty", products::empty),
    ("diagonals", entries::diagonals),
    ("scaled_rows", entries::scaled_rows),
    ("sums", entries::sums),
    ("transposes", entries::transposes),
    ("errors", |calls| {
        if let Err(error) = calls.subject.errors(calls.report) {
            calls.report.record(Err(error.to_string()), || "making the operands".into());
        }
    }),
];

pub fn register(group: &mut Group, subjects: &Subjects) {
    for typed in subjects {
        for (name, test) in TESTS {
            let run = move |typed: &Typed<dyn Subject>, report: &mut Report| {
                test(&mut Calls::new(typed, report));
            };
            group.add_typed(&format!("csr::{name}"), Cost::Light, typed, run);
        }
        group.add_property("csr", typed, |typed, report, largest| {
            let (mut calls, shape) =
                (Calls::new(typed, report), [(); 2].map(|()| extent(4 * largest)));
            match fastrand::u8(..6) {
                0 => calls.check_diagonal(&erratic(shape)),
                1 => calls.check_scaled_rows(&erratic(shape), fastrand::bool()),
                2 => calls.check_sum([&erratic(shape), &erratic(shape)]),
                _ => products::random(&mut calls, &erratic(shape)),
            }
        });
    }
}

/// Checks the calls of one device and type.
pub struct Calls<'a> {
    subject: &'a dyn Subject,
    dtype: DType,
    report: &'a mut Report,
}

impl<'a> Calls<'a> {
    fn new(typed: &'a Typed<dyn Subject>, report: &'a mut Report) -> Self {
        Self { subject: &*typed.subject, dtype: typed.dtype, report }
    }
}

/// Evaluates `$body` with each of the host matrices rounded to a `CsrMatrix` of `$dtype`.
macro_rules! with_typed {
    ($dtype:expr, [$($matrix:ident),*] => $body:expr) => {
        $crate::csr::with_element!($dtype, T => {
            $(let $matrix = $matrix.typed::<T>().expect("a valid matrix");)*
            $body
        })
    };
}
use with_typed;

/// Mostly short rows, and a few that are up to full.
fn erratic([rows, width]: [usize; 2]) -> Sparse {
    let usual = pick(&[1, 4, 12]).min(width);
    let length = || if one_in(100) { extent(width) } else { fastrand::usize(..=usual) };
    Sparse::from_rows(width, (0..rows).map(|_| random_columns(width, length())))
}

/// Rows of exactly these lengths, each spread over the whole `width`.
fn with_lengths(width: usize, lengths: impl IntoIterator<Item = usize>) -> Sparse {
    let spread = |length: usize| {
        let step = width / length.max(1);
        (0..length).map(|entry| entry * step + fastrand::usize(..step)).collect()
    };
    Sparse::from_rows(width, lengths.into_iter().map(spread))
}

fn any_way() -> Given {
    pick(&[Given::Owned, Given::Owned, Given::Borrowed, Given::Transposed])
}
