//! Calls in sequence, calls from many threads, and calls that break the contract.

use sparsefuse_core::{Activation, Error, Layout};

use super::Products;
use super::case::{Case, Form};
use super::subject::{By, Finish, HostWeights, Source};
use crate::array::{Array, Stored};
use crate::compare::{Wanted, compare};
use crate::report::Report;
use crate::values::Values;

/// Each layer reads what the one before wrote, with no wait between.
pub fn chain(products: &mut Products) {
    let Products { subject, dtype, form, .. } = *products;
    let widths = [132, 70, 33, 1031, 257, 2048, 512, 2048, 64, 7];
    for m in [1, 19, 140] {
        let layers: Vec<Array> =
            widths.array_windows().map(|&[k, n]| Case::new([m, n, k]).weights).collect();
        let weights: Vec<_> = layers.iter().map(|layer| form.weights(layer, dtype)).collect();
        let mut input = Case::new([m, 1, widths[0]]).a;
        let results = match subject.chain(&input.store(dtype), &weights) {
            Ok(results) => results,
            Err(error) => return products.report.expect(false, error),
        };
        for (layer, result) in layers.into_iter().zip(results) {
            let output = Array::new(result.layout.shape(), &result.memory.widen());
            let case = Case { activation: Activation::Tanh, ..Case::of(input, layer) };
            let (period, block) = case.expected(dtype, form);
            let verdict = compare(result, &case.out.shape, &period, Wanted::Near(&block));
            products.report.record(verdict, || case.to_string());
            input = output;
        }
    }
}

/// Products that need scratch overlap on one device.
pub fn threads(products: &mut Products) {
    let Products { subject, dtype, form, kernel, cuts_to_tf32, .. } = *products;
    let name = products.report.name().to_owned();
    let work = |seed: usize| {
        fastrand::seed(seed as u64);
        let mut report = Report::new(name.clone());
        for turn in 0..4 {
            let case = Case::new([1 + seed, 40 + 8 * turn, 2048 + seed]).with_epilogue(turn);
            Products {
                subject,
                dtype,
                form,
                kernel,
                cuts_to_tf32,
                sequence: None,
                report: &mut report,
            }
            .check(case);
        }
        report
    };
    std::thread::scope(|scope| {
        for thread in [0, 1, 2, 8].map(|seed| scope.spawn(move || work(seed))) {
            products.report.absorb(thread.join().expect("no call panics"));
        }
    });
}

/// Imported and re-pruned weights multiply as freshly pruned ones do.
pub fn sources(products: &mut Products) {
    for form in [Form::Pruned, Form::PrunedInto, Form::Imported] {
        products.form = form;
        for extents in [[1, 70, 132], [70, 70, 132], [9, 131, 77], [130, 256, 512]] {
            products.check(Case::new(extents).with_bias(Activation::Silu));
        }
    }
}

/// Strides of 0 let one value stand for more than memory can hold, and empty views point anywhere.
pub fn absurd_views(products: &mut Products) {
    let Products { dtype, form, .. } = *products;
    let view = |shape: [usize; 2], stride, offset| Stored {
        layout: Layout::strided(shape, [stride; 2]).expect("a valid shape").at(offset),
        memory: Values::narrow(dtype, &[1.0]),
    };
    let mut run = |[m, n, k]: [usize; 3], stride, offset| {
        let mut call = Case::new([1, 1, 1]).finished_by(Finish::Run).call(dtype, form);
        let weights = view([n, k], stride, offset);
        call.a = view([m, k], stride, offset);
        call.weights = match form {
            Form::Dense => HostWeights::Dense(weights),
            Form::Prepacked => HostWeights::Prepacked(weights),
            _ => HostWeights::Sparse24(Source::Prune(weights, By::Magnitude).into()),
        };
        let result = products.subject.matmul(&call, None).map(|out| out.memory.widen());
        let right = match &result {
            Ok(values) => k == 0 && values.len() == m * n && values.iter().all(|&x| x == 0.0),
            Err(Error::OutOfMemory { .. } | Error::Unsupported(_) | Error::Invalid { .. }) => {
                n > 1 << 31 || m > 1 << 31
            }
            Err(_) => false,
        };
        products.report.expect(right, format_args!("{result:?} suits {:?}", [m, n, k]));
    };
    for extents in
        [[1 << 50, 4, 4], [1, 1 << 62, 1], [1, 1 << 45, 1 << 17], [1 << 62, 4, 1], [0, 1 << 62, 0]]
    {
        run(extents, 0, 0);
    }
    run([3, 5, 0], 1 << 40, 1 << 50);
}

pub fn errors(products: &mut Products) {
    let new = || Case::new([3, 4, 5]);
    let array = |shape: &[usize]| Array::random(shape, &[], 1.0);
    let mut cases = vec![
        (Case { a: array(&[5]), ..new() }, "a", "[5]"),
        (Case { a: array(&[3, 6]), ..new() }, "b", "[5, 4]"),
        (Case { bias: Some(array(&[3])), ..new() }, "bias", "expected [4]"),
        (Case { bias: Some(array(&[1, 4])), ..new() }, "bias", "[1, 4]"),
        (Case { c: Some(array(&[4, 3])), ..new() }, "c", "[4, 3]"),
        (Case { residual: Some(array(&[2, 3, 4])), ..new() }, "residual", "[2, 3, 4]"),
        (Case { out: array(&[4, 3]), ..new() }, "out", "expected [3, 4]"),
        (Case { out: Array::random(&[3, 4], &[1, 4], 1.0), ..new() }, "output view", "overlap"),
        (Case { beta: Some(2.0), ..new() }, "beta", "no C"),
        (new().with_c().finished_by(Finish::Update), "c", "update"),
        (new().with_residual().finished_by(Finish::AddInto), "residual", "add_into"),
        (new().with_c().gated(), "c", "gated"),
        (Case { gating: Some(array(&[3, 5])), ..new() }, "gated", "shape"),
        (Case { gating_bias: Some(array(&[3])), ..new().gated() }, "gated_bias", "[4]"),
        (Case { gating_bias: Some(array(&[4])), ..new() }, "gated_bias", "no weights"),
    ];
    cases.push(match products.form {
        Form::Dense => (Case::batched(&[2], &[3], [3, 4, 5]), "b", "broadcast"),
        _ => (Case::batched(&[], &[2], [3, 4, 5]), "weights", "two dimensions"),
    });
    for (case, operand, words) in cases {
        let result = products.subject.matmul(&products.call(&case), None);
        products.report.expect_invalid(result, operand, words);
    }
    let result = products.subject.matmul(&products.call(&new()), Some("fastest"));
    products.report.expect_invalid(result, "kernel", "fastest");

    let kernel = products.subject.explain(&products.call(&new()), None);
    let named = kernel.as_ref().is_ok_and(|kernel| !kernel.is_empty());
    products.report.expect(named, format_args!("explain names a kernel: {kernel:?}"));
    products.check(new());
}
