//! Patterns: rows of every size class, widths up to the limit, and products too large to expand.

use sparsefuse_ops_sparse::reference::Expected;

use super::matrices::{Sparse, ladder, random_columns};
use super::subject::Options;
use super::{ALGORITHMS, LEAST_BUDGET, Products};
use crate::values::pick;

const WIDEST: usize = u32::MAX as usize;

fn check_ladder(products: &mut Products, top: u32, length: usize, width: usize) {
    let [a, b] = ladder(top, length, width, || fastrand::usize(..width));
    products.check(&a, &b);
}

/// Nearly every product is an entry of its own.
pub fn short_b_rows(products: &mut Products) {
    check_ladder(products, 12, 1, 300_000);
    check_ladder(products, 15, 7, 3_000_000);
}

pub fn long_b_rows(products: &mut Products) {
    check_ladder(products, 16, 700, 90_000);
    let b = Sparse::from_rows(200_000, [30_000, 3, 50_000].map(|len| random_columns(200_000, len)));
    products.check(&Sparse::from_rows(3, [vec![0], vec![1], vec![0, 1, 2], vec![1, 2]]), &b);
}

/// Many products share each column.
pub fn narrow(products: &mut Products) {
    check_ladder(products, 12, 3, 20);
    check_ladder(products, 13, 40, 300);
    check_ladder(products, 15, 33, 5000);
}

/// No accumulator can have a slot for each column, and the first and last columns are used.
pub fn widest(products: &mut Products) {
    let column = || match fastrand::u8(..32) {
        0 => pick(&[0, 1 << 31, WIDEST - 1]),
        _ => fastrand::usize(..WIDEST),
    };
    let [a, b] = ladder(15, 24, WIDEST, column);
    products.check(&a, &b);
}

/// Columns that agree in their low bits, then columns that crowd into a small part of the width.
pub fn colliding(products: &mut Products) {
    let [a, b] = ladder(13, 16, 1 << 28, || fastrand::usize(..1 << 14) << 14);
    products.check(&a, &b);
    let crowded = || if fastrand::u8(..) == 0 { 0 } else { (1 << 27) + fastrand::usize(..9000) };
    let [a, b] = ladder(13, 16, 1 << 28, crowded);
    products.check(&a, &b);
}

/// More rows than one dimension of a launch has blocks, in the smallest class and in a middle one.
pub fn many_rows(products: &mut Products) {
    products.check(&Sparse::random([140_000, 9000], 2), &Sparse::random([9000, 70_000], 3));
    products.check(&Sparse::random([1500, 800], 24), &Sparse::random([800, 4000], 40));
}

/// Long rows of A that make few entries.
pub fn long_a_rows(products: &mut Products) {
    let inner = 70_000;
    let a = Sparse::from_rows(inner, [(0..inner).collect(), vec![], random_columns(inner, 3000)]);
    products.check(&a, &Sparse::from_rows(9, (0..inner).map(|_| vec![4])));
    let seldom = |_| random_columns(1 << 20, usize::from(fastrand::u16(..5000) == 0));
    products.check(&a, &Sparse::from_rows(1 << 20, (0..inner).map(seldom)));
}

/// Runs of neighbouring columns, and neighbouring rows with one pattern, as in finite elements.
pub fn banded(products: &mut Products) {
    let band = |row: usize| (row / 3 * 3..row / 3 * 3 + 21).map(|column| column % 600).collect();
    let a = Sparse::from_rows(600, (0..600).map(band));
    products.check(&a, &a);
    let dense = Sparse::from_rows(70, (0..70).map(|_| (0..70).collect()));
    products.check(&dense, &dense);
}

pub fn random(products: &mut Products) {
    for _ in 0..24 {
        let [m, k] = [(); 2].map(|()| fastrand::usize(1..=pick(&[4, 40, 150])));
        let n = fastrand::usize(1..=pick(&[4, 70, 3000, 1 << 24]));
        let a = Sparse::random([m, k], pick(&[1, 5, 40]));
        let b = Sparse::random([k, n], pick(&[1, 5, 40]));
        let options = Options {
            algorithm: pick(&ALGORITHMS),
            scratch_budget: pick(&[None, Some(LEAST_BUDGET), Some(usize::MAX)]),
            borrowed: fastrand::bool(),
            drop_tolerance: pick(&[None, Some(0.0)]),
        };
        products.check_run(&a, &b, options, &products.reference(&a, &b, 1));
    }
}

pub fn empty(products: &mut Products) {
    for [m, k, n] in [[0, 0, 0], [0, 4, 5], [3, 0, 5], [3, 4, 0]] {
        products.check(&Sparse::ones([m, k]), &Sparse::ones([k, n]));
    }
    let (none, some) = (Sparse::random([4, 4], 0), Sparse::ones([4, 4]));
    products.check(&none, &some);
    products.check(&some, &none);
    // Both have entries, which never meet.
    let corner = Sparse::from_rows(2, [vec![1], vec![]]);
    products.check(&corner, &corner);
}

/// The `n³` products far exceed the scratch budget.
pub fn all_ones(products: &mut Products, n: usize) {
    let ones = Sparse::ones([n, n]);
    let entries = || (0..n as u32).map(|column| (column, Expected::new(n as f64, 0.0))).collect();
    let rows: Vec<_> = (0..n).map(|row| (row, entries())).collect();
    for algorithm in ALGORITHMS {
        let options =
            Options { algorithm, scratch_budget: Some(256_000_000), ..Options::default() };
        products.check_run(&ones, &ones, options, &rows);
    }
}

pub fn count_past_2_32(products: &mut Products) {
    let (column, row) = (Sparse::ones([66_000, 1]), Sparse::ones([1, 66_000]));
    products.check_count(&column, &row, Options::default(), 4_356_000_000);
}
