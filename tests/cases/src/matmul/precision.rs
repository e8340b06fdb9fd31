//! What holds a kernel that splits or cuts f32 operands to the accuracy of an FMA loop.

use sparsefuse_core::DType;
use sparsefuse_core::accuracy::accumulator_roundoff;

use super::Products;
use super::case::Case;
use crate::array::Array;
use crate::values::largest;

/// Large enough for a backend to choose tensor cores.
const EXTENTS: [usize; 3] = [520, 520, 320];

pub fn precision(products: &mut Products) {
    let k = EXTENTS[2];
    let identity = Array::matrix([k, k], |row, column| f64::from(row == column));
    products.check(Case { exact: true, ..Case::of(Case::new(EXTENTS).a, identity) });

    // Infinities and NaN among ordinary values. A pruned weight need not meet those of A.
    let mut case = Case::new(EXTENTS);
    let sparse = products.form.is_sparse();
    for array in [Some(&mut case.weights), (!sparse).then_some(&mut case.a)].into_iter().flatten() {
        let (infinity, nan) = (f64::INFINITY, f64::NAN);
        for (row, column, value) in
            [(1, 7, infinity), (2, 300, nan), (3, 0, infinity), (3, 200, -infinity)]
        {
            array.block[row * k + column] = value;
        }
    }
    case.a.block[9 * k + 7] = 0.0;
    products.check(case);

    tf32(products);
    if products.dtype.size() > 2 && !products.cuts_to_tf32 {
        whole_range(products);
        all_positive(products);
    }
}

/// Allowing TF32 costs each f32 product at most 2⁻¹⁰ of itself, and other types nothing.
fn tf32(products: &mut Products) {
    let (dtype, form) = (products.dtype, products.form);
    let case = Case { allow_tf32: true, ..Case::new(EXTENTS) };
    let (_, magnitudes) = case.clone().made_positive().expected(dtype, form);
    let allowed = if dtype == DType::F32 { 1.0 / 1024.0 } else { 0.0 };
    products.check_adjusted(case, &|cell, expected| {
        expected.tolerance += allowed * magnitudes[cell].value
    });
}

/// Multiplies each element of a matrix by two to the power that `exponent` gives its place.
fn scale(array: &mut Array, exponent: impl Fn(usize, usize) -> f64) {
    let width = array.period_at(0);
    for (index, value) in array.block.iter_mut().enumerate() {
        *value *= exponent(index / width, index % width).round().exp2();
    }
}

fn whole_range(products: &mut Products) {
    let (top, k) = (largest(products.dtype).log2(), EXTENTS[2] as f64);
    let keeps_subnormals = products.subject.keeps_subnormals();
    let mut check = |a: &dyn Fn(usize, usize) -> f64, weights: &dyn Fn(usize, usize) -> f64| {
        let mut case = Case::new(EXTENTS);
        scale(&mut case.a, a);
        scale(&mut case.weights, weights);
        products.check(case);
    };
    // Exponents vary along K, where the operands make up for each other, and from row to row. The
    // shorter reach stays within what a kernel that splits its operands handles itself.
    for reach in [0.85 * top, 0.3 * top] {
        let along_k = |column: usize| reach * (2.0 * column as f64 / k - 1.0);
        check(&|_, column| along_k(column), &|_, column| -along_k(column));
        check(&|row, _| reach * (row as f64 / 30.0 - 1.0) * 0.8, &|_, _| 0.0);
    }
    check(&|_, _| top - 2.0, &|_, _| -8.0);
    if keeps_subnormals {
        // Subnormal operands, and then products whose low bits are subnormal.
        for [a, weights] in [[-top - 4.0, top / 2.0], [top / 2.0, -top], [6.0 - top / 2.0; 2]] {
            check(&|_, _| a, &|_, _| weights);
        }
    }
}

/// Here truncation adds up to about K roundings, where an FMA loop errs by √K/3 of them.
fn all_positive(products: &mut Products) {
    let k = 8192;
    let allowed = 3.0 * (k as f64).sqrt() * accumulator_roundoff(products.dtype);
    let case = Case::new([136, 264, k]).made_positive();
    products.check_adjusted(case, &|_, expected| expected.tolerance = allowed * expected.value);
}
