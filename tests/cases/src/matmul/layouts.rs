//! Strides, batches and the terms of the epilogue.

use sparsefuse_core::Activation;

use super::Products;
use super::case::{Case, PERIODS};
use super::subject::Finish;
use crate::array::{Array, Storage};
use crate::values::pick;

/// Few tokens and more than one tile, with rows that alignment allows on every fast path.
const ALIGNED: [[usize; 3]; 2] = [[8, 72, 264], [136, 144, 72]];

pub fn strides(products: &mut Products) {
    for extents in ALIGNED {
        // One operand at a time leaves the fast path.
        for storage in [Storage::SHIFTED, Storage::PACKED.t()] {
            for operand in 0..6 {
                let mut case = Case::new(extents).with_everything();
                case.arrays_mut().nth(operand).expect("six arrays").storage = storage;
                products.check(case);
            }
        }
    }
    // A backend may exchange A and B for few columns or an output by columns. The bias must
    // still run along N.
    for extents in [[40, 3, 136], [72, 1, 259], [72, 40, 24]] {
        for storage in [Storage::PACKED, Storage::PACKED.t()] {
            let mut case = Case::new(extents).with_bias(Activation::Gelu).with_residual();
            case.out.storage = storage;
            products.check(case);
        }
    }
    // Sliding windows: each row starts eight elements after the one before.
    for [m, n, k] in ALIGNED {
        let windows = |rows| {
            let line = Array::random(&[8 * rows + k], &[], 0.25).block;
            let storage = Storage { row_step: Some(8), ..Storage::GUARDED };
            Array::matrix([rows, k], |row, column| line[8 * row + column]).stored(storage)
        };
        products.check(Case::of(windows(m), windows(n)));
    }
    for extents in [[3, 45, 77], [131, 75, 69]] {
        for (turn, storage) in Storage::ALL.into_iter().enumerate() {
            let mut case = Case::new(extents).with_epilogue([1, 3, 4, 5][turn % 4]);
            case.arrays_mut().for_each(|array| array.storage = storage);
            products.check(case);
        }
    }
}

pub fn batches(products: &mut Products) {
    for extents in ALIGNED.into_iter().chain([[5, 19, 21]]) {
        products.check(Case::batched(&[3], &[3], extents).with_everything());
        products.check(Case::batched(&[], &[2], extents).with_epilogue(3));

        // Gaps between matrices keep batches that share weights from becoming rows.
        let mut case = Case::batched(&[3], &[], extents).with_epilogue(1);
        case.arrays_mut().for_each(|array| array.storage = Storage::PADDED);
        products.check(case);

        let mut case = Case::batched(&[3], &[3], extents).with_epilogue(1);
        case.arrays_mut().for_each(|array| array.storage.interleaved = true);
        products.check(case);

        let Case { a, weights, .. } = Case::new(extents);
        products.check(Case::of(a.repeated(2), weights.clone()).with_c());
        products.check(Case::of(Case::batched(&[2], &[], extents).a, weights.repeated(2)));
    }
    products.check(Case::batched(&[2], &[2], [4, 40, 2048]).with_bias(Activation::Relu));
}

pub fn broadcasts(products: &mut Products) {
    let pairs: [[&[usize]; 2]; 7] = [
        [&[2, 3], &[]],
        [&[2, 3], &[2, 3]],
        [&[2, 3], &[3]],
        [&[2, 1], &[1, 3]],
        [&[1], &[4, 1]],
        [&[2, 1, 3, 1], &[2, 1, 2]],
        [&[2, 2, 2, 2], &[]],
    ];
    for (turn, [a, weights]) in pairs.into_iter().enumerate() {
        products.check(Case::batched(a, weights, [1, 9, 6]).with_epilogue(turn));
        let mut case = Case::batched(a, weights, [5, 9, 6]).with_everything();
        case.arrays_mut().for_each(|array| array.storage = pick(&Storage::ALL));
        products.check(case);
    }
    let addends: [&[usize]; 8] =
        [&[], &[1], &[9], &[5, 1], &[5, 9], &[3, 1, 9], &[2, 1, 5, 1], &[2, 3, 1, 1]];
    for (c, residual) in addends.into_iter().zip(addends.into_iter().rev()) {
        let [c, residual] = [c, residual].map(|shape| Some(Array::random(shape, &[], 1.0)));
        products.check(Case { c, residual, ..Case::batched(&[2, 3], &[], [5, 9, 6]) });
    }
    // Strides of 0 inside a matrix.
    let repeated = |shape, periods: [usize; 2]| Array::random(shape, &periods, 1.0);
    products.check(Case::of(repeated(&[20, 24], [1, 24]), repeated(&[40, 24], [40, 1])));
    let bias = Some(Array::random(&[40], &[1], 1.0));
    products.check(Case {
        bias,
        ..Case::of(repeated(&[20, 24], [20, 1]), repeated(&[40, 24], [1, 24]))
    });
}

pub fn epilogues(products: &mut Products) {
    for extents @ [m, n, _] in ALIGNED {
        let new = || Case::new(extents);
        products.check(new().with_residual());
        products.check(Case { alpha: 0.0, ..new().with_everything() });
        products.check(Case { beta: None, ..new().with_c() });
        products.check(new().with_c().finished_by(Finish::AddInto));
        products
            .check(new().with_bias(Activation::Silu).with_residual().finished_by(Finish::Update));

        // With beta at 0, NaN in C and in the output must not show.
        let c = Some(new().addend().filled(f64::NAN));
        products.check(Case { beta: Some(0.0), c, ..new() });
        products.check(Case { beta: Some(0.0), finish: Finish::Update, ..new() });

        let [row, column] =
            [[1, n], [m, 1]].map(|shape| Some(Array::random(&shape, &PERIODS, 1.0)));
        products.check(Case { c: row.clone(), residual: column.clone(), ..new() });
        products.check(Case { c: column, residual: row, ..new() });
    }
    // On a square, a bias along the wrong axis fits too.
    products.check(Case::new([64, 64, 64]).with_bias(Activation::None));
}
