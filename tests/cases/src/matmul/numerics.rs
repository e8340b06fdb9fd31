//! Known values, the activations' error bounds, the precision of sums, and values that are not finite.

use sparsefuse_core::{Activation, DType};
use sparsefuse_ops_gemm::reference::Expected;

use super::Products;
use super::case::{Case, PERIODS};
use crate::array::Array;
use crate::compare::{Wanted, compare};
use crate::values::{self, epsilon, largest};

/// One M for kernels of few tokens, and one for kernels of many.
const TOKENS: [usize; 2] = [8, 72];

/// Results worked out on paper, so that they check the reference too.
pub fn known_values(products: &mut Products) {
    let sparse = products.form.is_sparse();
    let mut check = |case: Case, results: &[f64], scale: f64| {
        // The operands are rounded to the type, and the results are given to eight places.
        let tolerance = scale * epsilon(products.dtype) + 1e-8;
        let block: Vec<_> = results.iter().map(|&value| Expected::new(value, tolerance)).collect();
        let actual =
            products.subject.matmul(&products.call(&case), None).map_err(|error| error.to_string());
        let shape = &case.out.shape;
        let verdict = actual.and_then(|actual| compare(actual, shape, shape, Wanted::Near(&block)));
        products.report.record(verdict, || case.to_string());
    };
    if sparse {
        let x = Array::matrix([1, 8], |_, column| column as f64 + 1.0);
        let rows =
            [[1.0, -3.0, 2.0, 0.5, 0.1, 0.2, 0.3, 0.4], [4.0, 1.0, -5.0, 3.0, 0.0, 0.0, 0.0, 0.0]];
        check(Case::of(x, Array::new(&[2, 8], rows.as_flattened())), &[5.3, -11.0], 8.0);
    } else {
        let a = Array::new(&[2, 3], &[1.0, 2.0, -1.0, 3.0, -2.0, 4.0]);
        let weights = Array::new(&[2, 3], &[0.5, 0.1, -0.2, -0.3, 0.7, 0.4]);
        let case = Case { bias: Some(Array::new(&[2], &[-0.1, 0.2])), ..Case::of(a, weights) };
        check(case.clone(), &[0.8, 0.9, 0.4, -0.5], 4.0);
        let results = [0.63043169, 0.73422849, 0.26216117, -0.15428599];
        check(Case { activation: Activation::GeluTanh, ..case }, &results, 4.0);
    }
}

fn extremes(dtype: DType) -> Vec<f64> {
    let magnitudes = [0.0, 20.0, 88.0, 90.0, 710.0, 1000.0, 6e4, largest(dtype), f64::INFINITY];
    let huge = [1e13, 1e20, 1e110, 1e160].into_iter().filter(|&x| x < largest(dtype));
    magnitudes.into_iter().chain(huge).flat_map(|x| [x, -x]).chain([f64::NAN]).collect()
}

/// The bias holds the inputs and the product is zero, so the activation's own bound applies.
pub fn activations(products: &mut Products) {
    let mut inputs = extremes(products.dtype);
    inputs.extend((0..48).map(|step| values::random() * 0.5f64.powi(step % 8)));
    let steps = 1024 - inputs.len();
    inputs.extend(
        (0..steps).map(|step| 20.0 * (step as f64 + fastrand::f64()) / steps as f64 - 10.0),
    );
    let bias = Some(Array::new(&[inputs.len()], &inputs));
    for (m, activation) in TOKENS.into_iter().flat_map(|m| Activation::ALL.map(|f| (m, f))) {
        let mut case = Case::new([m, inputs.len(), 32]);
        case.a = Array::random(&[m, 32], &[2, 32], 0.0);
        products.check(Case { bias: bias.clone(), activation, exact: true, ..case });
    }
}

pub fn accumulation(products: &mut Products) {
    let periodic = |rows, k, value: &dyn Fn(usize) -> f64| Array {
        shape: vec![rows, k],
        ..Array::matrix([2, k], |_, column| value(column))
    };
    let exact = |a, weights| Case { exact: true, ..Case::of(a, weights) };
    for m in TOKENS {
        // A 16-bit sum of ones stalls at 256 or 2048.
        products.check(exact(periodic(m, 4096, &|_| 1.0), periodic(16, 4096, &|_| 1.0)));

        // Partial sums pass f16's range, in any split of K, and then cancel.
        let swing = |column| match column {
            0 => 65.0,
            1..1024 => 64.0,
            _ => -64.0,
        };
        products.check(exact(periodic(m, 2048, &|_| 256.0), periodic(16, 2048, &swing)));

        // Every bit of either operand survives the identity.
        let identity = |rows| Array::matrix([rows, 72], |row, column| f64::from(row == column));
        products.check(exact(Array::random(&[m, 72], &[], 1.0), identity(72)));
        products.check(exact(identity(m), Array::random(&[40, 72], &[], 1.0)));

        // So does every bit of bf16's that f16 could not hold beside their row's greatest.
        if products.dtype == DType::BF16 {
            for depth in [30, 60] {
                let spread = |row: usize, column: usize| {
                    let exponent = (row % 9 * 12) as i32 - 40 - (column * depth / 71) as i32;
                    (1.0 + fastrand::f64()) * 2f64.powi(exponent)
                };
                products.check(exact(Array::matrix([m, 72], spread), identity(72)));
                products.check(exact(identity(m), Array::matrix([40, 72], spread)));
            }
        }

        // The one rounding comes last: the product alone would lose the bit that is left.
        let half_step = epsilon(products.dtype) / 2.0;
        if products.dtype.size() == 2 {
            let a = periodic(m, 32, &|column| [1.0, half_step, 0.0][column.min(2)]);
            let case = exact(a, periodic(16, 32, &|_| 1.0));
            let minus_one = |shape: &[usize]| Some(Array::random(shape, &[], 1.0).filled(-1.0));
            products.check(Case { bias: minus_one(&[16]), ..case.clone() });
            products.check(Case { c: minus_one(&[m, 16]), ..case.clone() });
            products.check(Case { residual: minus_one(&[m, 16]), ..case.clone() });

            // Each sum lies halfway between two values, and goes to the even one.
            let steps = Array::matrix([1, 16], |_, column| 2.0 * half_step * column as f64);
            products.check(Case { residual: Some(steps), ..case });
        }
    }
}

/// Extreme values come through the product, and stay in their own row or column.
pub fn not_finite(products: &mut Products) {
    let extremes = extremes(products.dtype);
    let first_column = |values: &[f64]| {
        Array::matrix([values.len(), 32], |row, column| if column == 0 { values[row] } else { 0.0 })
    };
    for (turn, m) in TOKENS.into_iter().enumerate() {
        for activation in [Activation::Relu, Activation::ALL[2 + 2 * turn], Activation::None] {
            let exact = |a, weights| Case { activation, exact: true, ..Case::of(a, weights) };
            let mut inputs: Vec<f64> = extremes.iter().rev().copied().cycle().take(m).collect();
            inputs[1..5].copy_from_slice(&extremes[14..18]);
            products.check(exact(first_column(&inputs), first_column(&[1.0; 16])));
            inputs = extremes.iter().copied().cycle().take(32).collect();
            products.check(exact(first_column(&vec![1.0; m]), first_column(&inputs)));
        }
        // A kernel that reads past the end of a row and multiplies by zero meets the next row's NaN.
        for k in [40, 43] {
            let mut case = Case::new([m, 24, k]);
            case.a.block[k..2 * k].fill(f64::NAN);
            case.weights.block[3 * k..4 * k].fill(f64::NAN);
            case.residual = Some(Array::random(&[m, 24], &PERIODS, 1.0));
            products.check(case);
        }
    }
}
