//! Plans: new values in known patterns, and the refusal of other patterns.

use sparsefuse_ops_sparse::reference::Filters;

use super::calls::{Call, filtered};
use super::filters::{ladders, mask_for, random_options, small_operands};
use super::matrices::{Sparse, random_columns};
use super::subject::Options;
use super::{ALGORITHMS, LEAST_BUDGET, Products, Row};
use crate::values::random;

/// Plans `first` and repeats it on `later`. `all` holds their references without filters.
pub fn check(products: &mut Products, first: Call, later: Call, all: &[Vec<Row>; 2]) {
    match products.subject.plan(first, later) {
        Err(error) => products.report.record(Err(error.to_string()), || first.to_string()),
        Ok([planned, uploaded, replaced]) => {
            products.expect_same_bits(later, &uploaded, Ok(replaced));
            products.expect_rows(first, Ok(planned), &filtered(first, &all[0]));
            products.expect_rows(later, Ok(uploaded), &filtered(later, &all[1]));
        }
    }
}

pub fn row_classes(products: &mut Products) {
    let giant = [
        Sparse::from_rows(3, [vec![0], vec![], vec![0, 1, 2]]),
        Sparse::from_rows(900_000, [30_000, 3, 40_000].map(|len| random_columns(900_000, len))),
    ];
    let short = [Sparse::laplacian(60), Sparse::laplacian(60)];
    for [mut a, b] in ladders().into_iter().chain([giant, short]) {
        let [new_a, new_b] = [&a, &b].map(|old| Sparse {
            values: old.values.iter().map(|_| random()).collect(),
            ..old.clone()
        });
        // What an earlier run leaves in the plan must not reach a later one.
        a.values.iter_mut().step_by(50).for_each(|value| *value = f64::NAN);
        let all = [products.reference(&a, &b, 1), products.reference(&new_a, &new_b, 1)];
        let mask = mask_for(&all[0], b.shape[1], 2);
        let cramped = Options { scratch_budget: Some(LEAST_BUDGET), ..random_options() };
        let plain = ALGORITHMS.map(|algorithm| (Options { algorithm, ..Options::default() }, None));
        for (options, mask) in plain.into_iter().chain([(cramped, Some(&mask))]) {
            let first = Call { options, mask, ..Call::new(&a, &b) };
            check(products, first, Call { a: &new_a, b: &new_b, ..first }, &all);
        }
    }
}

/// Masks, triangles, transposes and three operands.
pub fn mixed(products: &mut Products) {
    for turn in 0..24 {
        let [a, b, p] = small_operands();
        let [new_a, new_b, new_p] = [&a, &b, &p].map(|old| old.clone().with_small_integers());
        let [skip_diagonal, upper_triangle] = [(); 2].map(|()| fastrand::u8(..3) == 0);
        let mut first = Call {
            p: (turn % 3 == 0).then_some(&p),
            transposed: [(); 4].map(|()| fastrand::bool()),
            filters: Filters { skip_diagonal, upper_triangle, ..Filters::default() },
            options: random_options(),
            ..Call::new(&a, &b)
        };
        let mut later = Call { a: &new_a, b: &new_b, p: first.p.and(Some(&new_p)), ..first };
        let all = [first, later].map(|call| products.unfiltered(call));
        let mask = mask_for(&all[0], first.p.unwrap_or(&b).shape[1], 100);
        first.mask = (turn % 2 == 0).then_some(&mask);
        later.mask = first.mask;
        check(products, first, later, &all);
    }
}

pub fn errors(products: &mut Products) {
    let matrix = |rows: [&[usize]; 3]| Sparse::from_rows(3, rows.map(Vec::from));
    let a = matrix([&[0], &[1], &[2]]).with_small_integers();
    let planned = Call::new(&a, &a);
    let (other_columns, other_rows) = (matrix([&[0], &[2], &[1]]), matrix([&[0, 1], &[], &[2]]));
    let (more, wider) = (Sparse::ones([3, 3]), Sparse { shape: [3, 4], ..a.clone() });
    for borrowed in [false, true] {
        let planned = Call { options: Options { borrowed, ..Options::default() }, ..planned };
        for (later, operand, words) in [
            (Call { a: &other_columns, ..planned }, "a", "other places"),
            (Call { b: &other_rows, ..planned }, "b", "other places"),
            (Call { b: &more, ..planned }, "b", "9 entries"),
            (Call { a: &wider, ..planned }, "a", "[3, 4]"),
            (Call { transposed: [false, true, false, false], ..planned }, "b", "transposed"),
        ] {
            products.report.expect_invalid(products.subject.plan(planned, later), operand, words);
        }
    }
    let triple = Call { p: Some(&a), ..planned };
    let refused = products.subject.plan(triple, Call { p: Some(&other_rows), ..triple });
    products.report.expect_invalid(refused, "p", "other places");

    let refused = products.subject.plan_into(planned, &other_columns);
    products.report.expect_invalid(refused, "out", "other places");
    let accepted = products.subject.plan_into(planned, &a);
    products.expect_rows(planned, accepted, &products.unfiltered(planned));

    let none = Filters::default();
    for (filters, operand) in [
        (Filters { drop_tolerance: Some(1e-9), ..none }, "drop_tolerance"),
        (Filters { drop_zeros: true, ..none }, "drop_zeros"),
        (Filters { keep_above: Some(0.0), ..none }, "keep_above"),
        (Filters { top_k: Some(9), ..none }, "top_k"),
        (Filters { top_k: Some(1), by_magnitude: true, ..none }, "top_k_by_magnitude"),
    ] {
        let call = Call { filters, ..planned };
        products.report.expect_invalid(products.subject.plan(call, call), operand, "by place");
    }
}
