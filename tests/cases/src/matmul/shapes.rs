//! Extents, as `[M, N, K]`: from empty to past 2³¹ elements, aligned and odd.

use sparsefuse_core::Activation;

use super::Products;
use super::case::Case;
use super::subject::Finish;
use crate::array::Storage;

fn check_each(products: &mut Products, extents: &[[usize; 3]]) {
    for (turn, &extents) in extents.iter().enumerate() {
        products.check(Case::new(extents).with_epilogue(turn));
    }
}

/// Something for every kind of kernel to accept.
pub fn small(products: &mut Products) {
    let aligned = [[1, 64, 512], [8, 8, 8], [16, 128, 256], [64, 64, 64], [128, 256, 128]];
    let ragged = [[1, 1, 1], [2, 3, 5], [33, 1, 70], [37, 53, 71], [65, 129, 33], [200, 136, 72]];
    for (turn, extents) in aligned.into_iter().chain(ragged).enumerate() {
        products.check(Case::new(extents));
        products.check(Case::new(extents).with_epilogue(turn));
    }
    for extents in [[4, 72, 136], [136, 72, 40]] {
        products.check(Case::new(extents).gated());
        products.check(Case::new(extents).widened());
        let (rows, columns) = (Storage::PACKED, Storage::PACKED.t());
        for storages in [[rows, columns], [columns, rows], [columns, columns]] {
            let mut case = Case::new(extents);
            [case.a.storage, case.weights.storage] = storages;
            products.check(case);
        }
    }
}

/// One call down each path of a kernel, for tools that slow it a hundredfold.
pub fn brief(products: &mut Products) {
    check_each(
        products,
        &[[1, 64, 512], [3, 131, 2051], [37, 53, 71], [65, 72, 2048], [264, 272, 200]],
    );
    products.check(Case::new([20, 72, 136]).gated_with_biases(Activation::Silu));
    products.check(Case::batched(&[2], &[2], [9, 24, 40]).with_epilogue(3).widened());
    for storage in [Storage::PACKED.t(), Storage::ODD] {
        let mut case = Case::new([136, 72, 40]).with_everything();
        case.arrays_mut().for_each(|array| array.storage = storage);
        products.check(case);
    }
}

/// Every remainder of each extent by 16, with K just short of a step of 64 among them.
pub fn remainders(products: &mut Products) {
    let extents: Vec<_> = (0..16).map(|turn| [1 + 9 * turn, 33 + 7 * turn, 49 + turn]).collect();
    check_each(products, &extents);
}

/// Several tiles each way, then more tiles than a large GPU runs at once.
pub fn tiles(products: &mut Products) {
    let several =
        [[300, 520, 330], [300, 520, 328], [257, 263, 515], [384, 512, 640], [520, 72, 1160]];
    check_each(products, &several);
    products.check(Case::new([2100, 2600, 72]).with_bias(Activation::Gelu).with_residual());
    products.check(Case::new([2177, 2055, 19]).with_bias(Activation::Relu));
}

/// K is long and tiles are few, so kernels split K. The epilogue must meet only the whole sum.
pub fn few_tokens(products: &mut Products) {
    for (turn, m) in [1, 3, 8, 16, 17, 33, 64, 65, 130].into_iter().enumerate() {
        products.check(Case::new([m, 136, 4096]).with_bias(Activation::Relu));
        products.check(Case::new([m, 131, 2051]).with_epilogue(turn + 1));
    }
    check_each(products, &[[2, 17_000, 256], [24, 4104, 520], [1, 8, 20_000], [5, 264, 2056]]);
    products.check(Case::new([7, 264, 3000]).with_everything());
    products.check(Case::new([12, 64, 4096]).finished_by(Finish::Update));
}

pub fn empty(products: &mut Products) {
    check_each(products, &[[5, 7, 0], [136, 264, 0], [1, 8, 0], [64, 64, 0], [3, 1, 0], [9, 9, 0]]);
    // No kernel sees these, so they must not count as accepted.
    if products.kernel.is_none() {
        check_each(products, &[[0, 7, 5], [7, 0, 5], [0, 0, 0], [0, 7, 0]]);
        products.check(Case::batched(&[2, 0], &[], [3, 4, 5]).with_everything());
        products.check(Case::batched(&[1], &[0], [3, 4, 5]).finished_by(Finish::Run));
    }
}

/// More than 65,535 tiles along one dimension of a launch.
pub fn many_blocks(products: &mut Products) {
    check_each(products, &[[8_500_000, 2, 3], [2, 8_500_000, 3]]);
    products.check(Case::batched(&[66_000], &[66_000], [2, 3, 4]).with_bias(Activation::Relu));
}

/// In f32, each operand in turn passes the size that every wgpu adapter can bind.
pub fn past_128_mib(products: &mut Products) {
    check_each(products, &[[66_000, 3, 520], [66_000, 520, 3], [3, 66_000, 520]]);
}

/// A few tiles more than whole rounds of a large GPU, which may then divide the output in two.
pub fn ragged_rounds(products: &mut Products) {
    for extents in [[1024, 4352, 4096], [512, 8704, 4096], [8480, 501, 4099]] {
        products.check(Case::new(extents).with_bias(Activation::Gelu).with_residual());
        products.check(Case::new(extents).with_everything());
        products.check(Case::new(extents).gated_with_biases(Activation::Silu).with_residual());
        products.check(Case::new(extents).widened().finished_by(Finish::Update));
    }
}

pub fn model_layers(products: &mut Products) {
    let layers =
        [[4096; 3], [1024, 14336, 4096], [16, 4096, 14336], [1, 14336, 4096], [4095, 4097, 4099]];
    check_each(products, &layers);
}

/// This many rows of 2048 pass 2³¹ elements.
pub const LONG: usize = (1 << 20) + 72;

pub fn past_2_31(products: &mut Products, extents: [usize; 3]) {
    products.check(Case::new(extents).with_bias(Activation::Relu).finished_by(Finish::Run));
}
