//! CSR products under each algorithm, against the naive reference.

mod blocks;
mod calls;
mod contract;
#[cfg(feature = "data")]
mod data;
mod filters;
pub mod matrices;
mod patterns;
mod plans;
mod random;
mod row_classes;
mod subject;
mod transposes;

use sparsefuse_core::{Algorithm, DType, Element, with_element};
use sparsefuse_ops_sparse::reference::{Expected, spgemm_row};

use self::matrices::Sparse;
use self::subject::{Options, Subject};
pub use self::subject::{Subjects, subjects};
use crate::report::{Faults, Report, Verdict};
use crate::runner::{Cost, Group};
use crate::values::round;

const ALGORITHMS: [Algorithm; 3] = [Algorithm::Auto, Algorithm::Esc, Algorithm::Hash];
const LEAST_BUDGET: usize = 1 << 20;

type Test = fn(&mut Products);

const TESTS: &[(&str, Test)] = &[
    ("short_b_rows", patterns::short_b_rows),
    ("long_b_rows", patterns::long_b_rows),
    ("narrow", patterns::narrow),
    ("widest", patterns::widest),
    ("colliding", patterns::colliding),
    ("many_rows", patterns::many_rows),
    ("long_a_rows", patterns::long_a_rows),
    ("dominant_rows", row_classes::dominant),
    ("banded", patterns::banded),
    ("random", patterns::random),
    ("empty", patterns::empty),
    ("laplacian", contract::laplacian),
    ("kept_values", contract::kept_values),
    ("accumulation", contract::accumulation),
    ("drop_tolerance", contract::drop_tolerance),
    ("borrowed", contract::borrowed),
    ("unsorted_input", contract::unsorted_input),
    ("errors", contract::errors),
    ("filters::mask", filters::mask),
    ("filters::triangles", filters::triangles),
    ("filters::by_value", filters::by_value),
    ("filters::top_k", filters::top_k),
    ("filters::giant_rows", filters::giant_rows),
    ("filters::mixed", filters::mixed),
    ("filters::errors", filters::errors),
    ("transposes::matrices", transposes::matrices),
    ("transposes::products", transposes::products),
    ("plans::row_classes", plans::row_classes),
    ("plans::mixed", plans::mixed),
    ("plans::errors", plans::errors),
    ("blocks::streams", blocks::streams),
    ("blocks::budgets", blocks::budgets),
    ("blocks::progress", blocks::progress),
];

const LARGE: [(&str, Test, Cost, &[DType]); 4] = [
    ("ones_600", |products| patterns::all_ones(products, 600), Cost::Heavy, &DType::ALL),
    ("ones_1300", |products| patterns::all_ones(products, 1300), Cost::Heavy, &[DType::F32]),
    ("ones_1700", |products| patterns::all_ones(products, 1700), Cost::Heavy, &[DType::F64]),
    ("count_past_2_32", patterns::count_past_2_32, Cost::Heavy, &[DType::F32]),
];

pub fn register(group: &mut Group, subjects: &Subjects) {
    #[cfg(feature = "data")]
    data::register(group, subjects);
    group.add_property("damaged_csr", &subjects[1], random::damaged);
    for typed in subjects {
        group.add_property("spgemm", typed, random::property);
        let mut add = |name: String, cost, test: Test| {
            group.add_typed(&name, cost, typed, move |typed, report| {
                test(&mut Products { subject: &*typed.subject, dtype: typed.dtype, report });
            });
        };
        for &(name, test) in TESTS {
            add(format!("spgemm::{name}"), Cost::Light, test);
        }
        for (name, test) in row_classes::BRIEF {
            add(format!("brief::spgemm::{name}"), Cost::Heavy, test);
        }
        for (name, test, cost, _) in LARGE.iter().filter(|test| test.3.contains(&typed.dtype)) {
            add(format!("large::spgemm::{name}"), *cost, *test);
        }
    }
}

/// A row of a product: its number, and its entries.
type Row = (usize, Vec<(u32, Expected)>);

/// Checks CSR products of one type on one device.
pub struct Products<'a> {
    subject: &'a dyn Subject,
    dtype: DType,
    report: &'a mut Report,
}

impl Products<'_> {
    /// Every `step`th row of the reference's product.
    fn reference(&self, a: &Sparse, b: &Sparse, step: usize) -> Vec<Row> {
        with_element!(self.dtype, T => {
            let [a, b] = [a, b].map(|matrix| matrix.typed::<T>().expect("a valid matrix"));
            (0..a.shape()[0]).step_by(step).map(|row| (row, spgemm_row(&a, &b, row))).collect()
        })
    }

    /// The reference's product for operands on which no sum rounds.
    fn exact_reference(&self, a: &Sparse, b: &Sparse) -> Vec<Row> {
        let mut rows = self.reference(a, b, 1);
        for (_, entry) in rows.iter_mut().flat_map(|(_, entries)| entries) {
            *entry = Expected::new(round(self.dtype, entry.value), 0.0);
        }
        rows
    }

    /// Checks each algorithm's product, its count, its bits on a second run, and the least budget.
    fn check(&mut self, a: &Sparse, b: &Sparse) {
        self.check_against(a, b, &self.reference(a, b, 1));
    }

    fn check_against(&mut self, a: &Sparse, b: &Sparse, rows: &[Row]) {
        for algorithm in ALGORITHMS {
            let options = Options { algorithm, ..Options::default() };
            self.check_count(a, b, options, rows.iter().map(|(_, row)| row.len() as u64).sum());
            if let Some(first) = self.check_run(a, b, options, rows) {
                let same = self.subject.spgemm(a, b, options).is_ok_and(|x| x.same_bits(&first));
                let verdict = if same { Ok(()) } else { Err("a second run differs".into()) };
                self.report.record(verdict, || describe(a, b, options));
            }
            self.check_run(a, b, Options { scratch_budget: Some(LEAST_BUDGET), ..options }, rows);
        }
    }

    /// Returns the product if it is right.
    fn check_run(
        &mut self,
        a: &Sparse,
        b: &Sparse,
        options: Options,
        rows: &[Row],
    ) -> Option<Sparse> {
        let product = self.subject.spgemm(a, b, options).map_err(|error| error.to_string());
        let verdict = product.as_ref().map_err(String::clone).and_then(
            |product| with_element!(self.dtype, T => compare::<T>(product, [a, b], rows)),
        );
        let product = product.ok().filter(|_| verdict.is_ok());
        self.report.record(verdict, || describe(a, b, options));
        product
    }

    fn check_count(&mut self, a: &Sparse, b: &Sparse, options: Options, expected: u64) {
        let verdict = match self.subject.count(a, b, options) {
            Ok(count) if count == expected => Ok(()),
            count => Err(format!("the count is {count:?}, expected {expected}")),
        };
        self.report.record(verdict, || describe(a, b, options));
    }
}

fn describe(a: &Sparse, b: &Sparse, options: Options) -> String {
    let [a, b] = [a, b].map(|x| format!("{:?} with {} entries", x.shape, x.columns.len()));
    format!("{a} times {b}\n    {options:?}")
}

fn compare<T: Element>(product: &Sparse, [a, b]: [&Sparse; 2], rows: &[Row]) -> Verdict {
    let Sparse { shape, offsets, columns, values } = product;
    if *shape != [a.shape[0], b.shape[1]] {
        return Err(format!("the product has shape {shape:?}"));
    }
    let ends = [offsets[0], offsets[shape[0]]];
    if ends != [0, columns.len() as u64] || !offsets.is_sorted() {
        let fall = offsets.array_windows().position(|[start, end]| end < start);
        return Err(format!("offsets span {ends:?} for {} entries; fall: {fall:?}", columns.len()));
    }
    let mut faults = Faults::default();
    for (row, expected) in rows {
        let span = product.span(*row);
        let mut pairs = span.clone().zip(expected).enumerate();
        let wrong = pairs.find(|(_, (entry, (column, value)))| {
            columns[*entry] != *column || !value.accepts(T::from_f64(values[*entry]))
        });
        if wrong.is_none() && span.len() == expected.len() {
            continue;
        }
        faults.add(|| {
            let inner = &a.columns[a.span(*row)];
            let products: usize = inner.iter().map(|&inner| b.span(inner as usize).len()).sum();
            let first = wrong.map_or(String::new(), |(index, (entry, wanted))| {
                format!(
                    "; entry {index} is {:?}, expected {wanted:?}",
                    (columns[entry], values[entry])
                )
            });
            format!(
                "row {row} ({} in A, {products} products) has {} entries of {}{first}",
                inner.len(),
                span.len(),
                expected.len(),
            )
        });
    }
    faults.verdict(|| format!("wrong rows of {}", rows.len()))
}
