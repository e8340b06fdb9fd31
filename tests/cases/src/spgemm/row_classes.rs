//! One class of rows at a time, through each kind of call.

use sparsefuse_core::Algorithm;
use sparsefuse_ops_sparse::reference::Filters;

use super::calls::{Call, filtered};
use super::filters::mask_for;
use super::matrices::{Sparse, random_columns};
use super::subject::Options;
use super::{LEAST_BUDGET, Products, Test, plans};

const WIDEST: usize = u32::MAX as usize;

/// The product whole, ranked and masked, and if `is_thorough` also counted, planned and filtered by
/// value.
fn check_calls(
    products: &mut Products,
    [a, b]: [Sparse; 2],
    options: &[Options],
    is_thorough: bool,
) {
    let [a, b] = [a, b].map(Sparse::with_small_integers);
    let new_a = a.clone().with_small_integers();
    let all = [&a, &new_a].map(|a| products.exact_reference(a, &b));
    let mask = mask_for(&all[0], b.shape[1], 50);
    let best = Filters { top_k: Some(5), ..Filters::default() };
    let placed = Filters { skip_diagonal: true, ..Filters::default() };
    let picky = Filters { keep_above: Some(0.0), top_k: Some(1500), ..placed };
    for &options in options {
        let whole = Call { options, ..Call::new(&a, &b) };
        let masked = Call { mask: Some(&mask), filters: placed, ..whole };
        let calls =
            [whole, Call { filters: best, ..whole }, masked, Call { filters: picky, ..whole }];
        for call in calls.into_iter().take(3 + usize::from(is_thorough)) {
            products.expect_rows(call, products.subject.run(call), &filtered(call, &all[0]));
        }
        for call in [whole, masked].into_iter().filter(|_| is_thorough) {
            products.expect_count(call, &all[0]);
            plans::check(products, call, Call { a: &new_a, ..call }, &all);
        }
    }
}

fn cramped() -> Options {
    Options { scratch_budget: Some(LEAST_BUDGET), ..Options::default() }
}

/// Two long rows of A among short ones. Their entries are sums of one, of dozens and of thousands of
/// products.
fn long_terms(inner: usize, width: usize) -> [Sparse; 2] {
    let rows =
        [vec![3], (0..inner).collect(), vec![], random_columns(inner, 2 * inner), vec![0, 9]];
    let b_row = |row: usize| match row % 4 {
        0 => vec![1, fastrand::usize(..width)],
        1 => vec![],
        _ => [random_columns(width, 3), random_columns(inner / 100, 1)].concat(),
    };
    [Sparse::from_rows(inner, rows), Sparse::from_rows(width, (0..inner).map(b_row))]
}

/// Rows that are most of the product's work, so that the whole device must share each.
pub fn dominant(products: &mut Products) {
    check_calls(products, long_terms(40_000, 90_000), &[Options::default(), cramped()], true);
    check_calls(products, long_terms(7000, WIDEST), &[Options::default()], true);
    let b = Sparse::from_rows(150_000, [110_000; 3].map(|len| random_columns(150_000, len)));
    products.check(&Sparse::from_rows(3, [vec![1], vec![0, 1, 2]]), &b);
}

/// Together these reach every kernel with few rows, for tools that slow them a hundredfold.
pub const BRIEF: [(&str, Test); 5] = [
    ("short", |products| {
        let classes = [3, 12, 25, 50, 100, 200, 400].map(|terms| [terms, 4, 500_000]);
        check_classes(products, &classes, Algorithm::Auto);
    }),
    ("long", |products| {
        let classes = [[12, 4, WIDEST], [900, 4, WIDEST], [300, 70, 3000], [9, 3000, 400_000]];
        check_classes(products, &classes, Algorithm::Auto);
    }),
    ("hashed", |products| {
        check_classes(products, &[[20, 20, 100], [30, 30, 200], [40, 50, 3000]], Algorithm::Hash);
    }),
    ("giant", |products| check_calls(products, long_terms(14_000, 200_000), &[cramped()], false)),
    ("transposed", transposed),
];

/// A class is the entries in a row of A, the entries in a row of B, and the width.
fn check_classes(products: &mut Products, classes: &[[usize; 3]], algorithm: Algorithm) {
    for &[terms, length, width] in classes {
        let b = Sparse::from_rows(width, (0..terms).map(|_| random_columns(width, length)));
        let options = Options { algorithm, ..Options::default() };
        check_calls(products, [Sparse::ones([2, terms]), b], &[options], false);
    }
}

fn transposed(products: &mut Products) {
    for height in [50, 200, 2000, 3000] {
        let (a, b) = (Sparse::ones([2, height]), Sparse::ones([height, 2]));
        let call = Call { transposed: [true; 4], ..Call::new(&a, &b) };
        products.expect_rows(call, products.subject.run(call), &products.exact_reference(&a, &b));
    }
}
