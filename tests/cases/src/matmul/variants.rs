//! The gated form, and f32 results from 16-bit operands.

use sparsefuse_core::Activation;

use super::Products;
use super::case::Case;
use super::subject::Finish;
use crate::array::Storage;

/// One tile, several, more than a GPU runs at once, and few tokens with a long K.
const EXTENTS: [[usize; 3]; 12] = [
    [1, 1, 1],
    [37, 53, 71],
    [128, 256, 128],
    [300, 520, 328],
    [257, 263, 131],
    [1300, 1800, 24],
    [1, 136, 4096],
    [8, 264, 2048],
    [19, 67, 2051],
    [64, 72, 2056],
    [130, 64, 2048],
    [5, 24, 0],
];

/// Checks `vary` of a bare case in each layout and with batches.
fn check_layouts(products: &mut Products, vary: impl Fn(Case) -> Case) {
    for (turn, storage) in Storage::ALL.into_iter().enumerate() {
        let mut case = vary(Case::new([[136, 72, 40], [6, 40, 136]][turn % 2]));
        case.arrays_mut().for_each(|array| array.storage = storage);
        products.check(case);
    }
    products.check(vary(Case::batched(&[2], &[2], [72, 40, 24])));
    products.check(vary(Case::batched(&[2, 1], &[3], [3, 9, 10])));
}

pub fn gated(products: &mut Products) {
    for (turn, extents) in EXTENTS.into_iter().enumerate() {
        let (case, activation) = (Case::new(extents), Activation::ALL[turn % 7]);
        products.check(match turn % 4 {
            0 => case.gated_with_biases(activation).with_residual(),
            1 => Case { alpha: -0.7, ..case.gated_with_biases(activation) },
            2 => Case { activation: Activation::Silu, ..case.gated().finished_by(Finish::Run) },
            _ => case.gated().with_bias(activation).finished_by(Finish::AddInto),
        });
    }
    check_layouts(products, |case| case.gated_with_biases(Activation::Gelu).with_residual());

    // The two sets of weights need not share their batch stride.
    let batched = Case::batched(&[2], &[2], [8, 16, 24]);
    let mut case = Case::batched(&[2], &[], [8, 16, 24]);
    case.gating = Some(batched.weights);
    case.weights = case.weights.repeated(2);
    products.check(case);
}

pub fn f32_output(products: &mut Products) {
    if products.dtype.size() > 2 {
        let mut call = products.call(&Case::new([2, 3, 4]).finished_by(Finish::Run));
        call.f32_output = true;
        return products.report.expect_invalid(
            products.subject.matmul(&call, None),
            "a",
            "f32_output",
        );
    }
    for (turn, extents) in EXTENTS.into_iter().enumerate() {
        products.check(Case::new(extents).with_epilogue(turn + turn / 6).widened());
    }
    check_layouts(products, |case| case.with_c().finished_by(Finish::AddInto).widened());
    for extents in [[8, 72, 2048], [136, 144, 72]] {
        products.check(Case::new(extents).with_residual().finished_by(Finish::Update).widened());
        products.check(Case::new(extents).gated_with_biases(Activation::Silu).widened());
        // Far past f16's range.
        products.check(Case { alpha: 1e9, ..Case::new(extents).widened() });
    }
}
