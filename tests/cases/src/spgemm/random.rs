//! A sparse product of any patterns, filters and options, run, counted or planned.

use sparsefuse_core::Error;
use sparsefuse_ops_sparse::reference::Filters;

use super::calls::{Call, filtered};
use super::filters::{mask_for, random_filters, random_options};
use super::matrices::Sparse;
use super::subject::{Options, Subject};
use super::{LEAST_BUDGET, Products, plans};
use crate::properties::{add_special_values, extent, one_in};
use crate::report::Report;
use crate::runner::Typed;
use crate::values::pick;

/// Rows that are even, skewed, banded or alike, of about `entries` in all.
fn pattern([rows, width]: [usize; 2], entries: usize) -> Sparse {
    let (typical, style) = (extent(entries / rows.max(1) + 1), fastrand::u8(..4));
    let window = if one_in(2) { width } else { extent(width).min(width) };
    let shared: Vec<_> = (0..typical).map(|_| fastrand::usize(..window.max(1))).collect();
    let row = |row: usize| {
        let start = if style == 2 { row.min(width - window) } else { width - window };
        let len = match style {
            _ if width == 0 => 0,
            1 if one_in(rows as u32 / 2 + 1) => extent(entries),
            1 => extent(typical) - 1,
            3 => return shared.iter().map(|column| (row + column) % width).collect(),
            _ => fastrand::usize(..=typical),
        };
        (0..len).map(|_| start + fastrand::usize(..window)).collect()
    };
    Sparse::from_rows(width, (0..rows).map(row))
}

fn operands(largest: usize) -> [Sparse; 2] {
    loop {
        let [m, k, n] = [(); 3].map(|()| if one_in(60) { 0 } else { extent(largest) });
        let n = if one_in(4) { extent(u32::MAX as usize - 32) } else { n };
        let [a, b] = [[m, k], [k, n]].map(|shape| pattern(shape, 16 * largest));
        let products = a.columns.iter().map(|&row| b.span(row as usize).len());
        if products.sum::<usize>() <= 50 * largest {
            return [a, b];
        }
    }
}

/// Borrowed arrays with one index changed are refused exactly if the host's check would refuse or
/// reorder them.
pub fn damaged(typed: &Typed<dyn Subject>, report: &mut Report, largest: usize) {
    let mut a = pattern([extent(largest), extent(largest)], 16 * largest);
    let nudge = |value: u64| value.wrapping_add_signed(pick(&[-2, -1, 1, 2, 1 << 31, 1 << 40]));
    match fastrand::choice(&mut a.columns).filter(|_| !one_in(3)) {
        Some(column) => *column = nudge(u64::from(*column)) as u32,
        None => {
            // A lower last offset would only leave entries unused.
            let offset = &mut a.offsets[fastrand::usize(..a.shape[0])];
            *offset = nudge(*offset);
        }
    }
    let valid = a.typed::<f32>().is_ok_and(|matrix| matrix.columns() == a.columns);
    let options = Options { borrowed: true, ..Options::default() };
    let count = typed.subject.count(&a, &Sparse::random([a.shape[1], 1], 0), options);
    let right = if valid { count == Ok(0) } else { matches!(count, Err(Error::Invalid { .. })) };
    report.expect(right, format_args!("{count:?} suits arrays whose validity is {valid}"));
}

pub fn property(typed: &Typed<dyn Subject>, report: &mut Report, largest: usize) {
    let products = &mut Products { subject: &*typed.subject, dtype: typed.dtype, report };
    // Filters by value need sums that do not round.
    let exact = one_in(2);
    let [a, b] = operands(largest).map(|matrix| {
        let mut matrix = if exact { matrix.with_small_integers() } else { matrix };
        if one_in(6) {
            add_special_values(&mut matrix.values);
        }
        matrix
    });
    let all = if exact { products.exact_reference(&a, &b) } else { products.reference(&a, &b, 1) };
    let mask = one_in(3).then(|| mask_for(&all, b.shape[1], 100));
    let [skip_diagonal, upper_triangle] = [one_in(5), one_in(5)];
    // A transpose has an offset for each column.
    let narrow = b.shape[1] < 1 << 16;
    let call = Call {
        mask: mask.as_ref(),
        transposed: [true, narrow, false, narrow].map(|may| may && one_in(4)),
        filters: match exact {
            true => random_filters(),
            false => Filters { skip_diagonal, upper_triangle, ..Filters::default() },
        },
        options: Options { scratch_budget: one_in(3).then_some(LEAST_BUDGET), ..random_options() },
        ..Call::new(&a, &b)
    };
    match pick(&["once", "once", "twice", "count", "plan"]) {
        "count" => products.expect_count(call, &all),
        "plan" if !exact => {
            let [new_a, new_b] = [&a, &b].map(|old| old.clone().with_small_integers());
            let later = Call { a: &new_a, b: &new_b, ..call };
            plans::check(products, call, later, &[all, products.unfiltered(later)]);
        }
        how => {
            let first =
                products.expect_rows(call, products.subject.run(call), &filtered(call, &all));
            if let Some(first) = first.filter(|_| how == "twice") {
                products.expect_same_bits(call, &first, products.subject.run(call));
            }
        }
    }
}
