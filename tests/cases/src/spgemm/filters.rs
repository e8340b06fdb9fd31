//! Filters by place, by value and by rank. Those that look at values get sums that do not round.

use sparsefuse_ops_sparse::reference::Filters;

use super::calls::{Call, filtered};
use super::matrices::{Sparse, ladder, random_columns};
use super::subject::Options;
use super::{ALGORITHMS, LEAST_BUDGET, Products, Row};
use crate::values::{epsilon, largest, pick};

const WIDEST: usize = u32::MAX as usize;

/// Checks each algorithm, one of them under the least budget, against the unfiltered reference.
fn check(products: &mut Products, mut call: Call, all: &[Row]) {
    let (kept, cramped) = (filtered(call, all), pick(&ALGORITHMS));
    for algorithm in ALGORITHMS {
        let scratch_budget = (algorithm == cramped).then_some(LEAST_BUDGET);
        call.options = Options { algorithm, scratch_budget, ..call.options };
        products.expect_rows(call, products.subject.run(call), &kept);
    }
}

/// As [`check`], for filters by place: also the count, and the bits of a second run.
fn check_by_place(products: &mut Products, mut call: Call, all: &[Row]) {
    check(products, call, all);
    for algorithm in ALGORITHMS {
        call.options.algorithm = algorithm;
        products.expect_count(call, all);
    }
    call.options.algorithm = pick(&ALGORITHMS);
    if let Ok(first) = products.subject.run(call) {
        products.expect_same_bits(call, &first, products.subject.run(call));
    }
}

/// A mask of stored zeros and NaN. Its rows have none, few, many or all of the product's columns,
/// beside none, few or many others.
pub fn mask_for(all: &[Row], width: usize, most_others: usize) -> Sparse {
    let row = |(_, entries): &Row| {
        let (share, others) = (pick(&[0.0, 0.02, 0.5, 1.0]), pick(&[0, 0, 1, 30, most_others]));
        let own = entries.iter().filter(|_| fastrand::f64() < share).map(|entry| entry.0 as usize);
        own.chain(random_columns(width, others.min(width))).collect()
    };
    let mut mask = Sparse::from_rows(width, all.iter().map(row));
    mask.values.fill_with(|| pick(&[0.0, -0.0, 1.0, f64::NAN]));
    mask
}

/// Rows of every class: with few products to an entry, with many, and at the greatest width.
pub fn ladders() -> [[Sparse; 2]; 3] {
    [(13, 7, 400_000), (13, 40, 1500), (11, 24, WIDEST)]
        .map(|(top, length, width)| ladder(top, length, width, || fastrand::usize(..width)))
}

/// Small integers, so that ties and zeros abound, and now and then NaN or infinity of either sign.
fn with_ties([a, b]: [Sparse; 2]) -> [Sparse; 2] {
    let [a, mut b] = [a, b].map(Sparse::with_small_integers);
    for value in b.values.iter_mut().step_by(401) {
        *value = pick(&[f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
    }
    [a, b]
}

pub fn mask(products: &mut Products) {
    for [a, b] in ladders() {
        let all = products.reference(&a, &b, 1);
        let mask = mask_for(&all, b.shape[1], 6000);
        check_by_place(products, Call { mask: Some(&mask), ..Call::new(&a, &b) }, &all);
    }
    let ones = Sparse::ones([5, 5]);
    for mask in [&Sparse::random([5, 5], 0), &ones] {
        let call = Call { mask: Some(mask), ..Call::new(&ones, &ones) };
        check_by_place(products, call, &products.unfiltered(call));
    }
}

/// The diagonal crosses rows of every class, and in a tall product it leaves by the side.
pub fn triangles(products: &mut Products) {
    let near =
        || if fastrand::u8(..8) == 0 { fastrand::usize(..60) } else { fastrand::usize(..9000) };
    let cases = [
        ladder(13, 12, 9000, near),
        ladder(10, 5, 30, || fastrand::usize(..30)),
        [Sparse::random([700, 90], 9), Sparse::random([90, 500], 40)],
        [Sparse::laplacian(20), Sparse::laplacian(20)],
    ];
    for [a, b] in &cases {
        let all = products.reference(a, b, 1);
        for [skip_diagonal, upper_triangle] in [[true, false], [false, true], [true, true]] {
            let filters = Filters { skip_diagonal, upper_triangle, ..Filters::default() };
            check_by_place(products, Call { filters, ..Call::new(a, b) }, &all);
        }
    }
}

pub fn by_value(products: &mut Products) {
    let above = |threshold| Filters { keep_above: Some(threshold), ..Filters::default() };
    let nonzero = Filters { drop_zeros: true, ..Filters::default() };
    let mut check_each = |[a, b]: &[Sparse; 2], each: &[Filters]| {
        let all = products.exact_reference(a, b);
        each.iter().for_each(|&filters| check(products, Call { filters, ..Call::new(a, b) }, &all));
    };
    let [sparse, narrow, _] = ladders().map(with_ties);
    check_each(
        &sparse,
        &[nonzero, above(2.0), Filters { drop_tolerance: Some(2.0), ..above(-4.0) }],
    );
    check_each(&narrow, &[nonzero, above(-0.0), above(f64::NEG_INFINITY), above(f64::INFINITY)]);

    // The sums round down to 1, are 1, and overflow. The filter must see them rounded.
    let (nudge, most) = (epsilon(products.dtype) / 8.0, largest(products.dtype));
    let b = Sparse::full([2, 3], &[1.0, 1.0, most, nudge, 0.0, most]);
    let operands = [Sparse::ones([1, 2]), b];
    let all = products.exact_reference(&operands[0], &operands[1]);
    let best_two = Filters { top_k: Some(2), ..Filters::default() };
    for filters in [above(1.0), above(1f64.next_down()), above(f64::MAX), best_two] {
        check(products, Call { filters, ..Call::new(&operands[0], &operands[1]) }, &all);
    }
}

fn top(k: usize, by_magnitude: bool) -> Filters {
    Filters { top_k: Some(k), by_magnitude, ..Filters::default() }
}

pub fn top_k(products: &mut Products) {
    let choices: [&[usize]; 3] = [&[1, 33, 3000], &[10, 200, 1499], &[2, 64]];
    for ([a, b], choices) in ladders().map(with_ties).iter().zip(choices) {
        let all = products.exact_reference(a, b);
        for (turn, &k) in choices.iter().enumerate() {
            check(products, Call { filters: top(k, turn == 1), ..Call::new(a, b) }, &all);
        }
    }
    // Both zeros tie, and so do NaNs of either sign. The second sum rounds down into a tie.
    let (nan, nudge) = (f64::NAN, epsilon(products.dtype) / 8.0);
    let first = [1.0, 1.0, -0.0, 0.0, -nan, -2.0, nan, f64::NEG_INFINITY];
    let mut b = Sparse::from_rows(8, [(0..8).collect(), vec![1]]);
    b.values = [&first[..], &[nudge]].concat();
    let a = Sparse::ones([1, 2]);
    let all = products.exact_reference(&a, &b);
    for k in (0..=8).chain([usize::MAX]) {
        for by_magnitude in [false, true] {
            check(products, Call { filters: top(k, by_magnitude), ..Call::new(&a, &b) }, &all);
        }
    }
}

/// Rows that no accumulator holds at once, so that a rank spans its parts.
pub fn giant_rows(products: &mut Products) {
    let width = 3_000_000;
    let mut b = Sparse::from_rows(width, [70_000, 5, 40_000].map(|len| random_columns(width, len)));
    // Copies of B's rows, whose values differ down to their last bits.
    let mut copies = Sparse::from_rows(3, [vec![0], vec![], vec![1], vec![2]]);
    copies.values = vec![1.0, 2.0, -1.0];
    let all = products.exact_reference(&copies, &b);
    for filters in [top(10, false), top(20_000, true)] {
        check(products, Call { filters, ..Call::new(&copies, &b) }, &all);
    }

    let sums = Sparse::from_rows(3, [vec![1], vec![0, 1, 2]]).with_small_integers();
    b.values.fill_with(|| f64::from(fastrand::u8(1..=2)));
    let all = products.exact_reference(&sums, &b);
    let mask = Sparse::from_rows(width, [90_000, 300_000].map(|len| random_columns(width, len)));
    check(products, Call { filters: top(700, true), ..Call::new(&sums, &b) }, &all);
    let filters = Filters { keep_above: Some(-5.0), ..top(500, false) };
    check(products, Call { filters, mask: Some(&mask), ..Call::new(&sums, &b) }, &all);
}

/// Small operands on which no sum rounds, now and then empty.
pub fn small_operands<const N: usize>() -> [Sparse; N] {
    let extent = || fastrand::usize(..=pick(&[3, 40, 40, 150]));
    let mut rows = extent();
    [(); N].map(|()| {
        let shape = [rows, extent()];
        rows = shape[1];
        Sparse::random(shape, pick(&[2, 6, 40])).with_small_integers()
    })
}

pub fn random_filters() -> Filters {
    Filters {
        skip_diagonal: fastrand::bool(),
        upper_triangle: fastrand::bool(),
        drop_tolerance: pick(&[None, None, Some(2.0)]),
        drop_zeros: pick(&[false, false, true]),
        keep_above: pick(&[None, None, Some(-2.0), Some(0.5)]),
        top_k: pick(&[None, None, Some(1), Some(3), Some(20)]),
        by_magnitude: fastrand::bool(),
    }
}

pub fn random_options() -> Options {
    Options { algorithm: pick(&ALGORITHMS), borrowed: fastrand::bool(), ..Options::default() }
}

pub fn mixed(products: &mut Products) {
    for _ in 0..30 {
        let [a, b] = small_operands();
        let all = products.exact_reference(&a, &b);
        let mask = fastrand::bool().then(|| mask_for(&all, b.shape[1], 100));
        let (filters, options) = (random_filters(), random_options());
        let call = Call { mask: mask.as_ref(), filters, options, ..Call::new(&a, &b) };
        products.expect_rows(call, products.subject.run(call), &filtered(call, &all));
        products.expect_count(call, &all);
    }
    let [a, b] = with_ties(ladder(13, 12, 9000, || fastrand::usize(..9000)));
    let all = products.exact_reference(&a, &b);
    let filters = Filters { skip_diagonal: true, drop_zeros: true, ..top(40, false) };
    let mask = mask_for(&all, 9000, 4000);
    check(products, Call { mask: Some(&mask), filters, ..Call::new(&a, &b) }, &all);

    // Sums that round decide the ranks here, and must decide them alike each time.
    let [a, b] = ladder(13, 40, 600, || fastrand::usize(..600));
    let call = Call { filters: top(10, false), ..Call::new(&a, &b) };
    if let Ok(first) = products.subject.run(call) {
        products.expect_same_bits(call, &first, products.subject.run(call));
    }
}

pub fn errors(products: &mut Products) {
    let (a, b) = (Sparse::ones([2, 3]), Sparse::ones([3, 4]));
    let good = Call::new(&a, &b);
    let filters = Filters { keep_above: Some(f64::NAN), ..Filters::default() };
    for (call, operand, words) in [
        (Call { mask: Some(&b), ..good }, "mask", "[2, 4]"),
        (Call { filters, ..good }, "keep_above", "a number"),
        (Call { memory_budget: Some(0), ..good }, "memory_budget", "at least"),
        (Call { p: Some(&b), ..good }, "p", "4 rows"),
        (Call { p: Some(&b), ..Call::new(&a, &a) }, "a", "since r"),
        (Call { transposed: [true; 4], ..Call::new(&a, &a) }, "b", "3 rows"),
    ] {
        products.report.expect_invalid(products.subject.run(call), operand, words);
        products.report.expect_invalid(products.subject.count_by_place(call), operand, words);
        products.report.expect_invalid(products.subject.stream(call, true), operand, words);
        products.report.expect_invalid(products.subject.plan(call, call), operand, words);
    }
}
