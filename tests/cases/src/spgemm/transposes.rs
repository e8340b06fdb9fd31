//! Transposes on the device, and products of transposed operands and of three.

use sparsefuse_core::with_element;

use super::Products;
use super::calls::{Call, filtered};
use super::filters::{mask_for, random_options, small_operands};
use super::matrices::{Sparse, random_columns};
use crate::values::pick;

pub fn matrices(products: &mut Products) {
    // Columns of every length, and so rows of every length in the transpose.
    let skewed = |row: usize| {
        (0..16).filter(|bit| row.is_multiple_of(1 << bit)).map(|bit| 7 * bit).collect()
    };
    let mut special = Sparse::random([40, 50], 30);
    special.values.fill_with(|| pick(&[-0.0, f64::NAN, f64::NEG_INFINITY, 6e-8, 1e-40, 1e-310]));
    for matrix in [
        Sparse::ones([0, 0]),
        Sparse::ones([0, 5]),
        Sparse::ones([5, 0]),
        Sparse::random([9, 7], 0),
        Sparse::ones([1, 1]),
        Sparse::ones([33, 65]),
        special,
        Sparse::random([3000, 2000], 30),
        Sparse::from_rows(120, (0..70_000).map(skewed)),
        Sparse::from_rows(300_000, [50_000, 0, 1, 9000].map(|len| random_columns(300_000, len))),
    ] {
        let expected: Sparse = with_element!(products.dtype, T => {
            matrix.typed::<T>().and_then(|typed| typed.transpose()).expect("a valid matrix").into()
        });
        for as_csc in [false, true] {
            let verdict = match products.subject.transpose(&matrix, as_csc) {
                Ok(transpose) if transpose.same_bits(&expected) => Ok(()),
                Ok(_) => Err("differs from the transpose on the host".into()),
                Err(error) => Err(error.to_string()),
            };
            let case = || format!("the transpose of {:?}, as_csc: {as_csc}", matrix.shape);
            products.report.record(verdict, case);
        }
    }
}

pub fn products(products: &mut Products) {
    for turn in 0..32 {
        let [a, b, p] = small_operands();
        let transposed = [0, 1, 2, 3].map(|bit| turn >> bit & 1 == 1);
        let p = (turn >= 16).then_some(&p);
        let mut call = Call { p, transposed, options: random_options(), ..Call::new(&a, &b) };
        let all = products.unfiltered(call);
        let mask = mask_for(&all, p.unwrap_or(&b).shape[1], 100);
        call.mask = (turn % 3 == 0).then_some(&mask);
        call.filters.upper_triangle = turn % 5 == 0;
        products.expect_rows(call, products.subject.run(call), &filtered(call, &all));
        products.expect_count(call, &all);
    }
}
