//! Known values, what is kept and dropped, borrowed arrays, and bad input.

use sparsefuse_core::DType;

use super::matrices::{Sparse, ladder};
use super::subject::Options;
use super::{ALGORITHMS, LEAST_BUDGET, Products};
use crate::values::{epsilon, largest};

pub fn laplacian(products: &mut Products) {
    for g in [2, 7, 50] {
        let a = Sparse::laplacian(g);
        products.check_against(&a, &a, &products.exact_reference(&a, &a));
        let Ok(square) = products.subject.spgemm(&a, &a, Options::default()) else { continue };
        let found = (square.values.len(), square.values.iter().sum::<f64>());
        let known = (13 * g * g + 4 - 20 * g, (4 * g + 8) as f64);
        products.report.expect(found == known, format_args!("{found:?} is {known:?}"));

        let cube = products.check_run(
            &square,
            &a,
            Options::default(),
            &products.reference(&square, &a, 1),
        );
        let same = cube.zip(products.subject.cube(&a).ok()).is_some_and(|(x, y)| x.same_bits(&y));
        products.report.expect(same, "a result serves as an operand");
    }
}

/// Zeros, stored or computed, tiny values and NaN are entries like any other.
pub fn kept_values(products: &mut Products) {
    let tiny = if products.dtype == DType::F16 { 1e-4 } else { 1e-15 };
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    let pairs = [
        [[1.0, -1.0], [1.0, 1.0]],
        [[0.0, -0.0], [0.0, 5.0]],
        [[tiny, 0.0], [tiny, 0.0]],
        [[nan, 1.0], [1.0, 1.0]],
        [[infinity, 1.0], [-1.0, 1.0]],
        [[infinity, 1.0], [0.0, 1.0]],
        [[largest(products.dtype), 0.0], [2.0, 0.0]],
    ];
    for [row, column] in pairs {
        products.check(&Sparse::full([1, 2], &row), &Sparse::full([2, 1], &column));
    }
    // The same at the ends of a row that the whole device shares, with a column for each pair.
    let inner = 15_000;
    let pairs = [[1.0, -1.0], [-0.0, 0.0], [nan, 1.0], [infinity, -infinity], [infinity, infinity]];
    let sizes = [[-infinity, 1.0], [tiny, tiny], [-tiny, 1e4], [largest(products.dtype), 0.0]];
    let pairs = [&pairs[..], &sizes].concat();
    let term = |at: usize| match (at / pairs.len(), pairs[at % pairs.len()]) {
        (0, [first, _]) => first,
        (row, [_, last]) if row == inner - 1 => last,
        _ => 0.0,
    };
    let terms: Vec<_> = (0..inner * pairs.len()).map(term).collect();
    products.check(&Sparse::ones([1, inner]), &Sparse::full([inner, pairs.len()], &terms));
    // The same in rows of every class. A stale NaN in an accumulator would reach another row.
    let [mut a, mut b] = ladder(13, 9, 20_000, || fastrand::usize(..20_000));
    (a, b) = (a.with_small_integers(), b.with_small_integers());
    b.values.iter_mut().step_by(97).for_each(|value| *value = nan);
    products.check_against(&a, &b, &products.exact_reference(&a, &b));
}

/// 16-bit sums would stall, or overflow before they cancel.
pub fn accumulation(products: &mut Products) {
    for len in [4, 300, 4096] {
        let swing = |index| if index < len / 2 { 256.0 } else { -256.0 };
        let mut column: Vec<f64> = (0..len).map(swing).collect();
        column[0] += 2.0;
        let swings = [Sparse::full([1, len], &vec![256.0; len]), Sparse::full([len, 1], &column)];
        for [a, b] in [[Sparse::ones([2, len]), Sparse::ones([len, 3])], swings] {
            products.check_against(&a, &b, &products.exact_reference(&a, &b));
        }
    }
}

pub fn drop_tolerance(products: &mut Products) {
    let nudge = epsilon(products.dtype) / 8.0;
    let mut check = |a: &Sparse, b: &Sparse, tolerances: &[f64]| {
        let all = products.exact_reference(a, b);
        for (turn, &tolerance) in tolerances.iter().enumerate() {
            let mut kept = all.clone();
            for (_, entries) in &mut kept {
                entries.retain(|(_, entry)| entry.value.is_nan() || entry.value.abs() >= tolerance);
            }
            let scratch_budget = (turn % 2 == 1).then_some(LEAST_BUDGET);
            let options =
                Options { drop_tolerance: Some(tolerance), scratch_budget, ..Options::default() };
            for algorithm in ALGORITHMS {
                products.check_run(a, b, Options { algorithm, ..options }, &kept);
            }
            products.check_count(a, b, options, all.iter().map(|(_, row)| row.len() as u64).sum());
        }
    };
    let [a, mut b] =
        ladder(14, 12, 30_000, || fastrand::usize(..30_000)).map(Sparse::with_small_integers);
    check(&a, &b, &[f64::MIN_POSITIVE, 4.0, 1e6]);
    b.values.iter_mut().step_by(89).for_each(|value| *value = f64::NAN);
    b.values.iter_mut().step_by(101).for_each(|value| *value = f64::NEG_INFINITY);
    check(&a, &b, &[2.0, f64::INFINITY]);

    // The first sum rounds up to 1, which is what the filter must see. The second is 1.
    let b = Sparse::full([2, 2], &[1.0, 1.0, -nudge, 0.0]);
    check(&Sparse::ones([1, 2]), &b, &[1.0, 1.0 + f64::EPSILON]);
}

pub fn borrowed(products: &mut Products) {
    let [a, b] = ladder(11, 5, 4000, || fastrand::usize(..4000));
    for [a, b] in [[&a, &b], [&Sparse::ones([0, 3]), &Sparse::random([3, 3], 0)]] {
        let rows = products.reference(a, b, 1);
        for algorithm in ALGORITHMS {
            products.check_run(
                a,
                b,
                Options { algorithm, borrowed: true, ..Options::default() },
                &rows,
            );
        }
    }
}

fn raw(offsets: &[u64], columns: &[u32], values: &[f64]) -> Sparse {
    Sparse {
        shape: [3, 3],
        offsets: offsets.into(),
        columns: columns.into(),
        values: values.into(),
    }
}

pub fn unsorted_input(products: &mut Products) {
    let identity = raw(&[0, 1, 2, 3], &[0, 1, 2], &[1.0; 3]);
    let given = raw(&[0, 1, 5, 7], &[1, 2, 0, 2, 1, 1, 1], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, -6.0]);
    let tidy = raw(&[0, 1, 4, 5], &[1, 0, 1, 2, 1], &[1.0, 3.0, 5.0, 6.0, 0.0]);
    let rows = products.exact_reference(&tidy, &identity);
    products.check_run(&given, &identity, Options::default(), &rows);
    products.check_run(&identity, &given, Options::default(), &rows);
    let result = products.subject.spgemm(
        &given,
        &identity,
        Options { borrowed: true, ..Options::default() },
    );
    products.report.expect_invalid(result, "columns", "row 1");
}

pub fn errors(products: &mut Products) {
    let (good, plain) = (Sparse::ones([3, 3]), Options::default());
    let mut check = |a: &Sparse, options, operand, words| {
        products.report.expect_invalid(products.subject.spgemm(a, &good, options), operand, words);
        products.report.expect_invalid(products.subject.count(a, &good, options), operand, words);
    };
    for options in [plain, Options { borrowed: true, ..plain }] {
        check(&raw(&[0, 2, 1, 3], &[0, 1, 2], &[1.0; 3]), options, "offsets", "row 1");
        check(&raw(&[1, 1, 2, 3], &[0, 1, 2], &[1.0; 3]), options, "offsets", "row 0");
        check(&raw(&[0, 1, 2, 1 << 40], &[0, 1, 2], &[1.0; 3]), options, "offsets", "row 2");
        check(&raw(&[0, 1, 2, 3], &[0, 1, 3], &[1.0; 3]), options, "columns", "row 2");
        check(&Sparse { shape: [3, 1 << 32], ..good.clone() }, options, "shape", "at most");
        check(&Sparse::ones([3, 4]), options, "b", "4 rows");
    }
    check(&raw(&[0, 1, 2, 3], &[0, 1, 2], &[1.0; 2]), plain, "values", "row 2");
    check(&raw(&[0, 1, 2, 2], &[0, 1, 2], &[1.0; 3]), plain, "offsets", "row 2");
    check(&raw(&[0, 1, 3], &[0, 1, 2], &[1.0; 3]), plain, "offsets", "3 elements");
    for tolerance in [-1.0, f64::NAN] {
        check(
            &good,
            Options { drop_tolerance: Some(tolerance), ..plain },
            "drop_tolerance",
            "0 or more",
        );
    }
    check(&good, Options { scratch_budget: Some(0), ..plain }, "scratch_budget", "at least");
}
