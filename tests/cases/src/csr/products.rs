//! CSR times dense. A case is one of the dense product's, with a sparse matrix in place of its A.

use sparsefuse_core::Activation;
use sparsefuse_ops_gemm::reference::{Expected, Product};
use sparsefuse_ops_sparse::reference::spmm_row;

use super::subject::Given;
use super::{Calls, any_way, erratic, with_lengths, with_typed};
use crate::array::{Array, Storage};
use crate::compare::{Wanted, compare};
use crate::matmul::case::{Case, Form, PERIODS};
use crate::matmul::random::epilogue;
use crate::matmul::subject::Finish;
use crate::properties::{add_special_values, extent, one_in};
use crate::spgemm::matrices::Sparse;

/// The bare product of `a` and a row-major `x`, which is given as its transpose.
fn of(a: &Sparse, x: Array) -> Case {
    Case::of(Array::random(&a.shape, &[1, 1], 1.0), x.stored(Storage::GUARDED.t()))
}

fn bare(a: &Sparse, n: usize) -> Case {
    of(a, Array::random(&[n, a.shape[1]], &[PERIODS[1], a.shape[1]], 1.0))
}

impl Calls<'_> {
    fn expected(&self, a: &Sparse, case: &Case) -> Vec<Expected> {
        let ([m, k], n) = (a.shape, case.weights.shape[0]);
        let whole = |array: &Array, shape| array.rounded(self.dtype).corner(&[], shape);
        let term = |given: &Option<Array>, role| {
            given
                .as_ref()
                .or((case.finish == role).then_some(&case.out))
                .map(|it| whole(it, [m, n]))
        };
        let (c, residual) = (term(&case.c, Finish::Update), term(&case.residual, Finish::AddInto));
        let (x, bias) =
            (whole(&case.weights, [n, k]), case.bias.as_ref().map(|it| whole(it, [1, n])));
        let dense = Product {
            alpha: case.alpha,
            beta: case.beta.unwrap_or(1.0),
            c: c.as_deref(),
            bias: bias.as_deref(),
            activation: case.activation,
            residual: residual.as_deref(),
            ..Product::new(self.dtype, [m, n, k], &[], &x)
        };
        with_typed!(self.dtype, [a] => (0..m).flat_map(|row| spmm_row(&a, &dense, row)).collect())
    }

    /// Checks the product, and that it has the same bits however the matrix is `given`.
    fn check_given(&mut self, a: &Sparse, case: &Case, given: &[Given], as_vector: bool) {
        let (expected, call) = (self.expected(a, case), case.call(self.dtype, Form::Dense));
        let mut first_bits = None;
        for &given in given {
            let actual = self.subject.spmm(a, given, &call, as_vector);
            let verdict = actual.map_err(|error| error.to_string()).and_then(|actual| {
                let bits = Vec::from_iter(actual.memory.widen().into_iter().map(f64::to_bits));
                compare(actual, &case.out.shape, &case.out.shape, Wanted::Near(&expected))?;
                let is_same = *first_bits.get_or_insert_with(|| bits.clone()) == bits;
                is_same.then_some(()).ok_or("has other bits than the first run".into())
            });
            let entries = a.columns.len();
            self.report.record(verdict, || {
                format!("{entries} entries, {given:?}, vector: {as_vector}, {case}")
            });
        }
    }

    fn check(&mut self, a: &Sparse, case: Case) {
        self.check_given(a, &case, &[Given::Owned, Given::Borrowed], false);
    }
}

pub fn known_values(calls: &mut Calls) {
    let a = Sparse::full([2, 3], &[1.0, 2.0, -1.0, 3.0, -2.0, 4.0]);
    let case = of(&a, Array::new(&[2, 3], &[2.0, 1.0, -1.0, 0.0, 3.0, 5.0]));
    let call =
        Case { bias: Some(Array::new(&[2], &[-1.0, 2.0])), ..case }.call(calls.dtype, Form::Dense);
    let actual = calls.subject.spmm(&a, Given::Owned, &call, false).map_err(|it| it.to_string());
    let wanted = Wanted::Bits(&[4.0, 3.0, -1.0, 16.0]);
    calls
        .report
        .record(actual.and_then(|it| compare(it, &[2, 2], &[2, 2], wanted)), || "2 by 3".into());

    // A sum in 16 bits would stall at 2048 or 256.
    let ones = Sparse::ones([3, 4096]);
    for n in [1, 8] {
        calls.check(&ones, of(&ones, Array::matrix([n, 4096], |_, _| 1.0)));
    }
}

pub fn widths(calls: &mut Calls) {
    let a = erratic([600, 300]);
    for n in (1..=9).chain([12, 16, 17, 24, 32, 40, 64, 65, 128, 136, 264, 523]) {
        calls.check(&a, bare(&a, n).with_epilogue(n));
    }
    // More columns than one launch takes, if x is column-major.
    let a = Sparse::random([5, 4], 4);
    let mut case = bare(&a, 8300).with_everything();
    case.weights.storage = Storage::GUARDED;
    calls.check(&a, case);
}

/// Every length, in runs and shuffled, and so rows on either side of each tile's and chunk's edge.
pub fn row_lengths(calls: &mut Calls) {
    let mut shuffled: Vec<usize> = (0..=300).chain([0; 2500]).chain([1; 700]).collect();
    let in_order = with_lengths(700, shuffled.clone());
    fastrand::shuffle(&mut shuffled);
    for a in [
        in_order,
        with_lengths(700, shuffled),
        Sparse::laplacian(70),
        Sparse::random([5000, 90], 5),
    ] {
        [1, 3, 8].into_iter().for_each(|n| calls.check(&a, bare(&a, n)));
    }
}

pub fn long_rows(calls: &mut Calls) {
    let around =
        (7..13).flat_map(|bit| [(1 << bit) - 1, 1 << bit, 0, (1 << bit) + 1, 3, 3 << (bit - 1)]);
    let ladder = with_lengths(7000, around);
    for n in [1, 2, 8, 37, 72] {
        calls.check(&ladder, bare(&ladder, n).with_epilogue(n));
    }
    let giants = with_lengths(
        70_000,
        [70_000, 2, 0, 20_000, 17_000].into_iter().chain([1; 300]).chain([33_000]),
    );
    for n in [1, 8, 19] {
        calls.check(&giants, bare(&giants, n).with_everything());
    }
}

pub fn strides(calls: &mut Calls) {
    let a = with_lengths(2500, (0..300).map(|row| if row == 140 { 2400 } else { row % 7 }));
    for (storage, n) in Storage::ALL.into_iter().flat_map(|storage| [(storage, 1), (storage, 8)]) {
        let mut plain = bare(&a, n);
        plain.out.storage = storage;
        calls.check(&a, plain);
        // The first array is A.
        for changed in 1..6 {
            let mut case = bare(&a, n).with_everything();
            case.arrays_mut().skip(changed).take(1).for_each(|array| array.storage = storage);
            calls.check_given(&a, &case, &[Given::Owned], false);
        }
    }
    for periods in [[1, 2500], [8, 1]] {
        calls.check(&a, of(&a, Array::random(&[8, 2500], &periods, 1.0)));
    }
}

pub fn vectors(calls: &mut Calls) {
    let a = erratic([900, 1100]);
    for (turn, storage) in Storage::ALL.into_iter().enumerate() {
        let mut case = bare(&a, 1).with_epilogue(turn);
        let is_new = case.finish == Finish::Run;
        case.arrays_mut().filter(|_| !is_new).for_each(|array| array.storage = storage);
        calls.check_given(&a, &case, &[Given::Owned, Given::Transposed], true);
    }
}

pub fn epilogues(calls: &mut Calls) {
    let a = erratic([70, 64]);
    for turn in 0..42 {
        calls.check_given(
            &a,
            &bare(&a, [1, 8, 5][turn / 7 % 3]).with_epilogue(turn),
            &[any_way()],
            false,
        );
    }
    for shape in [&[][..], &[8], &[70, 1], &[1, 8]] {
        let term = || Some(Array::random(shape, &PERIODS, 1.0));
        calls.check(&a, Case { c: term(), residual: term(), ..bare(&a, 8) });
    }
}

pub fn not_finite(calls: &mut Calls) {
    let a = with_lengths(200, (0..300).map(|row| if row % 50 == 0 { 150 } else { row % 4 }));
    for (n, activation) in [1, 3, 8].into_iter().cycle().zip(Activation::ALL) {
        // Kernels read x's first row for entries that are not there.
        let mut case = bare(&a, n).with_bias(activation);
        case.weights.block[0] = f64::NAN;
        add_special_values(&mut case.weights.block);
        calls.check(&a, case);

        let case = Case { beta: Some(0.0), ..bare(&a, n) };
        calls.check(&a, Case { c: Some(case.addend().filled(f64::NAN)), ..case.clone() });
        calls.check(&a, Case { finish: Finish::Update, ..case });
    }
}

pub fn empty(calls: &mut Calls) {
    for a in [[0, 0], [0, 4], [5, 0], [3000, 6]].map(|shape| Sparse::random(shape, 0)) {
        for n in [0, 1, 3, 8] {
            let ways = [Given::Owned, Given::Borrowed, Given::Transposed];
            calls.check_given(&a, &bare(&a, n).with_everything(), &ways, false);
        }
    }
}

pub fn random(calls: &mut Calls, a: &Sparse) {
    let widest = (200_000 / (a.columns.len() + a.shape[0] + a.shape[1])).clamp(1, 300);
    let n = if one_in(3) { 1 } else { extent(widest) };
    let mut case =
        Case { gating: None, gating_bias: None, f32_output: false, ..epilogue(bare(a, n)) };
    let (out, plain) = (case.out.storage, one_in(2));
    for array in case.arrays_mut().filter(|_| !plain && one_in(2)) {
        array.storage = Storage::random();
    }
    if case.finish == Finish::Run {
        case.out.storage = out;
    }
    calls.check_given(a, &case, &[any_way()], n == 1 && one_in(2));
}
