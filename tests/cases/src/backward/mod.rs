//! The backward pass of the fused product, against a naive reference and finite differences.

mod case;
mod subject;

use sparsefuse_core::accuracy::Expected;
use sparsefuse_core::{Activation, Backend, DType};

use self::case::{Case, Finish, random};
use self::subject::Subject;
pub use self::subject::{errors, reuse};
use crate::array::{Array, Storage};
use crate::compare::{Wanted, compare};
use crate::properties::extent;
use crate::report::Report;
use crate::runner::{Cost, Group, Typed};
use crate::values::{self, pick};

type Test = fn(&Typed<dyn Subject>, &mut Report);

pub fn register<D: Backend>(group: &mut Group, device: &D) {
    let tests: [(&str, Test); 5] = [
        ("activations", activations),
        ("slopes", slopes),
        ("batches", batches),
        ("empty", empty),
        ("large", large),
    ];
    for typed in subject::subjects(device) {
        for (name, test) in tests {
            group.add_typed(&format!("backward::{name}"), Cost::Light, &typed, test);
        }
        group.add_property("backward", &typed, |typed, report, largest| {
            check(typed, report, any_case(largest.min(80)));
        });
        group.add_typed("backward::millions", Cost::Heavy, &typed, millions);
        if typed.dtype.size() > 2 {
            group.add_typed("backward::differences", Cost::Light, &typed, finite_differences);
        }
    }
}

fn check(typed: &Typed<dyn Subject>, report: &mut Report, case: Case) {
    let case = case.rounded(typed.dtype);
    check_against(typed, report, &case, &case.expected(typed.dtype));
}

fn check_against(
    typed: &Typed<dyn Subject>,
    report: &mut Report,
    case: &Case,
    expected: &[Vec<Expected>],
) {
    let results = match typed.subject.pass(case) {
        Ok(results) => results,
        Err(error) => return report.record(Err(error.to_string()), || case.to_string()),
    };
    let arrays = [("the result", &case.dy)].into_iter().chain(case.variables());
    for ((actual, expected), (name, array)) in results.into_iter().zip(expected).zip(arrays) {
        let verdict = compare(actual, &array.shape, &array.shape, Wanted::Near(expected));
        report.record(verdict, || format!("{name} of {case}"));
    }
}

fn activations(typed: &Typed<dyn Subject>, report: &mut Report) {
    for activation in Activation::ALL {
        let case = Case { activation, residual: Some(random(&[9, 20])), ..Case::new([9, 20, 13]) };
        check(typed, report, Case { c: Some(random(&[20])), ..case.clone() });
        check(typed, report, case.clone().gated());
        check(typed, report, case.pruned());
    }
}

/// Each derivative on its own: the pre-activation is the bias, whose gradient has one term.
fn slopes(typed: &Typed<dyn Subject>, report: &mut Report) {
    let largest = values::largest(typed.dtype);
    let far = [0.0, 1e-3, 20.0, 50.0, 90.0, 200.0, 800.0, 1e4, largest, f64::INFINITY];
    let near = (1..400).map(|step| f64::from(step) * 0.0251);
    let points: Vec<_> = near.chain(far).flat_map(|x| [x, -x]).chain([f64::NAN]).collect();
    for activation in Activation::ALL {
        let mut case = Case { activation, ..Case::new([1, points.len(), 0]) };
        (case.bias, case.dy) = (Some(Array::new(&[points.len()], &points)), case.dy.filled(1.0));
        let case = case.rounded(typed.dtype);
        let mut expected = case.expected(typed.dtype);
        // Far out the bound grows with |x| for values, but slopes stay within a few roundings.
        let most = 16.0 * values::epsilon(typed.dtype);
        expected[3].iter_mut().for_each(|slope| slope.tolerance = slope.tolerance.min(4.0 * most));
        for (slope, x) in expected[3].iter_mut().zip(&points).filter(|(_, x)| x.abs() > 1e3) {
            *slope = Expected::new(sparsefuse_ops_gemm::reference::slope(activation, *x), most);
        }
        check_against(typed, report, &case, &expected);
    }
}

/// The batch dimensions of A, of the weights and of the result.
const BATCHES: [[&[usize]; 3]; 8] = [
    [&[], &[], &[]],
    [&[2, 3], &[], &[2, 3]],
    [&[3], &[3], &[3]],
    [&[], &[3], &[3]],
    [&[1], &[2, 3], &[2, 3]],
    [&[2, 1], &[1, 3], &[2, 3]],
    [&[2, 3], &[3], &[2, 3]],
    [&[2, 1, 2, 1], &[3, 1, 2], &[2, 3, 2, 2]],
];

fn batches(typed: &Typed<dyn Subject>, report: &mut Report) {
    for batches in BATCHES {
        let case = Case::batched(batches, [5, 8, 6]);
        check(typed, report, case.clone());
        let padded = Case { a: case.a.clone().stored(Storage::ODD), ..case };
        check(typed, report, Case { finish: Finish::AddInto, scale: -0.25, ..padded.gated() });
    }
    check(typed, report, Case::batched(BATCHES[1], [1, 1, 4]).gated().pruned());
    // The gradient of a sum of the results repeats one value.
    for activation in [Activation::None, Activation::Silu] {
        let dy = random(&[]).repeated(8).repeated(5).repeated(3).repeated(2);
        check(typed, report, Case { dy, activation, ..Case::batched(BATCHES[1], [5, 8, 6]) });
    }
}

fn empty(typed: &Typed<dyn Subject>, report: &mut Report) {
    let flat = [[0, 3, 4], [2, 0, 4], [2, 3, 0], [0, 0, 0]].map(Case::new);
    let batched = [[&[0][..], &[], &[0]], [&[], &[0], &[0]]].map(|it| Case::batched(it, [2, 3, 4]));
    for case in flat.into_iter().chain(batched) {
        check(typed, report, Case { finish: Finish::RunInto(Storage::ODD), ..case.clone() });
        check(typed, report, Case { finish: Finish::AddInto, ..case.gated() });
    }
}

/// Several tasks and blocks, in long rows and in short ones. The same call gives the same bits.
fn large(typed: &Typed<dyn Subject>, report: &mut Report) {
    for (extents, storage) in [
        ([3001, 24, 8], Storage::PACKED),
        ([2, 20_004, 3], Storage::PADDED),
        ([700, 67, 5], Storage::ODD),
    ] {
        let mut case = Case::new(extents).rounded(typed.dtype);
        case.dy.storage = storage;
        let bits = || {
            let results = typed.subject.pass(&case).map(Vec::into_iter);
            results.map(|all| {
                all.flat_map(|it| it.memory.widen()).map(f64::to_bits).collect::<Vec<_>>()
            })
        };
        report.expect(bits() == bits(), format_args!("the same bits twice from {case}"));
        check(typed, report, case);
    }
}

/// Enough elements that each GPU thread takes several runs, with a ragged end, aligned and not.
fn millions(typed: &Typed<dyn Subject>, report: &mut Report) {
    for storage in [Storage::GUARDED, Storage::ODD] {
        let mut case = Case { residual: Some(random(&[1001, 3003])), ..Case::new([1001, 3003, 1]) };
        case.dy.storage = storage;
        check(typed, report, case);
    }
}

fn any_case(largest: usize) -> Case {
    let extents = [(); 3].map(|()| extent(largest));
    let (batches, stored) = (pick(&BATCHES[..7]), |it: Array| it.stored(pick(&Storage::ALL)));
    let case = Case::batched(batches, extents);
    let addend = || {
        let shape = &case.dy.shape[fastrand::usize(..case.dy.shape.len())..];
        fastrand::bool().then(|| stored(random(shape)))
    };
    let case = Case {
        c: addend(),
        residual: addend(),
        a: stored(case.a),
        w: stored(case.w),
        dy: stored(case.dy),
        bias: case.bias.filter(|_| fastrand::bool()).map(stored),
        activation: pick(&Activation::ALL),
        scale: pick(&[1.0, -0.3]),
        finish: pick(&[Finish::Run, Finish::RunInto(pick(&Storage::ALL)), Finish::AddInto]),
        ..case
    };
    let case = if fastrand::bool() { case.gated() } else { case };
    if batches[1].is_empty() && fastrand::bool() { case.pruned() } else { case }
}

/// Every element of every gradient, against central differences of the naive forward product.
fn finite_differences(typed: &Typed<dyn Subject>, report: &mut Report) {
    const STEP: f64 = 1e-6;
    let tolerance = if typed.dtype == DType::F64 { 1e-7 } else { 1e-4 };
    let loss = |case: &Case| -> f64 {
        let y = case.expected(DType::F64).swap_remove(0);
        y.iter().zip(&case.dy.block).map(|(y, dy)| y.value * dy).sum()
    };
    for activation in Activation::ALL {
        let case = Case { activation, ..Case::batched([&[2], &[], &[2]], [2, 3, 5]) };
        for case in [case.clone(), case.clone().gated(), case.pruned()] {
            let case = case.rounded(typed.dtype);
            let mut expected = case.expected(typed.dtype);
            for (variable, gradient) in expected[1..].iter_mut().enumerate() {
                for (element, wanted) in gradient.iter_mut().enumerate() {
                    let [below, above] = [-STEP, STEP].map(|step| {
                        let mut moved = case.clone();
                        moved.variable_mut(variable).block[element] += step;
                        loss(&moved)
                    });
                    *wanted = Expected::new((above - below) / (2.0 * STEP), tolerance);
                }
            }
            check_against(typed, report, &case, &expected);
        }
    }
}
