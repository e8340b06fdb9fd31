//! Products in blocks of rows, under a memory budget, and with progress reports.

use std::ops::ControlFlow;
use std::sync::Mutex;

use sparsefuse_core::{DType, Error, Result};
use sparsefuse_ops_sparse::reference::Filters;

use super::Products;
use super::calls::{Call, Stream, entries, filtered};
use super::filters::{mask_for, random_filters, random_options, small_operands};
use super::matrices::{Sparse, ladder};

fn bytes(dtype: DType, rows: usize, nnz: usize) -> usize {
    8 * (rows + 1) + (4 + dtype.size()) * nnz
}

/// Joins the blocks, having checked that they follow each other and keep within the budget.
fn join(products: &mut Products, call: Call, stream: Result<Stream>) -> Result<Sparse> {
    let (total, blocks) = stream?;
    let mut whole = Sparse::from_rows(call.p.unwrap_or(call.b).shape[1], []);
    for (rows, block) in blocks {
        let follows = rows.start == whole.shape[0] && block.shape == [rows.len(), whole.shape[1]];
        let size = bytes(products.dtype, rows.len(), block.values.len());
        let fits = rows.len() == 1 || call.memory_budget.is_none_or(|budget| size <= budget / 4);
        let claim = format_args!("rows {rows:?} of {size} bytes follow and fit: {call}");
        products.report.expect(follows && fits && !rows.is_empty(), claim);
        let start = whole.values.len() as u64;
        whole.offsets.extend(block.offsets[1..].iter().map(|end| start + end));
        whole.columns.extend(block.columns);
        whole.values.extend(block.values);
        whole.shape[0] = rows.end;
    }
    let adds_up = total.is_none_or(|total| total == whole.values.len() as u64);
    products.report.expect(adds_up, format_args!("the blocks hold {total:?} entries: {call}"));
    Ok(whole)
}

pub fn streams(products: &mut Products) {
    let mut check = |mut call: Call, masked: bool, ask_total: bool| {
        let all = products.unfiltered(call);
        let mask = mask_for(&all, call.p.unwrap_or(call.b).shape[1], 100);
        // About eight blocks, since each is a call of its own.
        let size = bytes(products.dtype, all.len(), entries(&all) as usize + call.a.values.len());
        call.memory_budget = call.memory_budget.or(Some(size));
        let call = Call { mask: masked.then_some(&mask), ..call };
        let stream = products.subject.stream(call, ask_total);
        let whole = join(products, call, stream);
        products.expect_rows(call, whole, &filtered(call, &all));
    };
    let [a, b] = ladder(12, 12, 9000, || fastrand::usize(..9000)).map(Sparse::with_small_integers);
    check(Call::new(&a, &b), false, true);
    let ones = Sparse::ones([6, 6]);
    let above_diagonal =
        Filters { skip_diagonal: true, upper_triangle: true, ..Filters::default() };
    for memory_budget in [Some(1), Some(usize::MAX)] {
        check(
            Call { memory_budget, filters: above_diagonal, ..Call::new(&ones, &ones) },
            false,
            true,
        );
    }
    for turn in 0..10 {
        let [a, b, p] = small_operands();
        let (filters, options) = (random_filters(), random_options());
        let mut call = Call { filters, options, ..Call::new(&a, &b) };
        if turn >= 8 {
            (call.p, call.transposed) = (Some(&p), [true; 4]);
        }
        check(call, turn % 3 == 0, turn % 2 == 0);
    }
}

/// A result that just fits is computed, and one byte less is refused.
pub fn budgets(products: &mut Products) {
    let [a, b] = [[24, 30], [30, 60]].map(|shape| Sparse::random(shape, 20).with_small_integers());
    let all = products.exact_reference(&a, &b);
    let positive = Filters { keep_above: Some(0.0), ..Filters::default() };
    for filters in [Filters::default(), positive] {
        let call = Call { filters, ..Call::new(&a, &b) };
        let kept = filtered(call, &all);
        let size = bytes(products.dtype, kept.len(), entries(&kept) as usize);
        for budget in [size, 5 * size, usize::MAX] {
            let call = Call { memory_budget: Some(budget), ..call };
            products.expect_rows(call, products.subject.run(call), &kept);
        }
        let refused = products.subject.run(Call { memory_budget: Some(size - 1), ..call }).err();
        let claim = format_args!("{refused:?} asks for {size} bytes");
        products.report.expect(refused == Some(Error::OutOfMemory { bytes: size }), claim);
    }
}

pub fn progress(products: &mut Products) {
    let [a, b] = [[24, 30], [30, 60]].map(|shape| Sparse::random(shape, 20).with_small_integers());
    let all = products.exact_reference(&a, &b);
    let size = bytes(products.dtype, all.len(), entries(&all) as usize);
    let reports = Mutex::new(Vec::new());
    let reporter = |stop_at: usize| {
        let reports = &reports;
        move |done| {
            let mut reports = reports.lock().expect("no report panics");
            reports.push(done);
            if reports.len() == stop_at {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        }
    };
    let take = || std::mem::take(&mut *reports.lock().expect("no report panics"));

    let (never, third) = (reporter(0), reporter(3));
    for (memory_budget, fewest) in [(None, 2), (Some(size), 5)] {
        let call = Call { memory_budget, progress: Some(&never), ..Call::new(&a, &b) };
        products.expect_rows(call, products.subject.run(call), &all);
        let of_run = take();
        products.expect_count(call, &all);
        for shares in [of_run, take()] {
            let rises = shares.len() >= fewest && shares.is_sorted_by(|left, right| left < right);
            let spans = (shares.first(), shares.last()) == (Some(&0.0), Some(&1.0));
            products.report.expect(rises && spans, format_args!("{shares:?} rises from 0 to 1"));
        }
    }
    let call = Call { memory_budget: Some(size), progress: Some(&third), ..Call::new(&a, &b) };
    let subject = products.subject;
    let calls: [&dyn Fn() -> Option<Error>; 4] = [
        &|| subject.run(call).err(),
        &|| subject.count_by_place(call).err(),
        &|| subject.stream(call, false).err(),
        &|| subject.plan(call, call).err(),
    ];
    for cancelled in calls {
        let (error, shares) = (cancelled(), take());
        let stopped = error == Some(Error::Cancelled) && shares.len() == 3;
        products
            .report
            .expect(stopped, format_args!("{error:?} after {shares:?} is a cancellation"));
    }
}
