//! The diagonal, row scaling, sums and repeated transposes.

use sparsefuse_ops_sparse::reference::{Expected, diagonal, scale_rows, sum_row};

use super::subject::Given;
use super::{Calls, any_way, erratic, with_lengths, with_typed};
use crate::array::{Array, Storage, Stored};
use crate::compare::{Wanted, compare};
use crate::report::Verdict;
use crate::spgemm::matrices::Sparse;
use crate::values::{self, Values, pick};

impl Calls<'_> {
    pub(super) fn check_diagonal(&mut self, matrix: &Sparse) {
        let expected = with_typed!(self.dtype, [matrix] => diagonal(&matrix));
        let (len, given) = ([expected.len()], any_way());
        let out = Array::random(&len, &len, 1.0).stored(Storage::random()).store(self.dtype);
        for out in [None, Some(&out)] {
            let actual =
                self.subject.diagonal(matrix, given, out).map_err(|error| error.to_string());
            let verdict = actual.and_then(|it| compare(it, &len, &len, Wanted::Bits(&expected)));
            self.report
                .record(verdict, || format!("the diagonal of {:?}, {given:?}", matrix.shape));
        }
    }

    pub(super) fn check_scaled_rows(&mut self, matrix: &Sparse, divide: bool) {
        let (rows, given) = (matrix.shape[0], any_way());
        let factors =
            Array::random(&[rows], &[pick(&[1, 61, 61, 61])], 2.0).stored(Storage::random());
        let (rounded, stored) =
            (factors.rounded(self.dtype).corner(&[], [1, rows]), factors.store(self.dtype));
        let expected = with_typed!(self.dtype, [matrix] => scale_rows(&matrix, &rounded, divide));
        for out in [None, Some(matrix)] {
            let actual = self.subject.scale_rows((matrix, given), &stored, divide, out);
            let case =
                || format!("{:?}, {given:?}, scaled by {factors}, divide: {divide}", matrix.shape);
            self.report.record(self.judge(actual, matrix, &expected), case);
        }
    }

    /// Into a new matrix, and into one with more entries than the sum has.
    pub(super) fn check_sum(&mut self, [a, b]: [&Sparse; 2]) {
        let ([rows, width], given) = (a.shape, [any_way(), any_way()]);
        let scales = [(); 2].map(|()| pick(&[1.0, -1.0, 0.0, 3.0 * values::random()]));
        let mut sums: Vec<_> = with_typed!(self.dtype, [a, b] => {
            (0..rows).map(|row| sum_row(scales, [&a, &b], row)).collect()
        });
        for into_larger in [false, true] {
            for row in sums.iter_mut().step_by(3).filter(|_| into_larger && width > 0) {
                let column = fastrand::u32(..width as u32);
                if let Err(place) = row.binary_search_by_key(&column, |entry| entry.0) {
                    row.insert(place, (column, Expected::new(0.0, 0.0)));
                }
            }
            let columns = |row: &Vec<(u32, _)>| row.iter().map(|entry| entry.0 as usize).collect();
            let pattern = Sparse::from_rows(width, sums.iter().map(columns));
            let expected = Vec::from_iter(sums.iter().flatten().map(|entry| entry.1));
            let terms = [(scales[0], a, given[0]), (scales[1], b, given[1])];
            let actual = self.subject.sum(terms, into_larger.then_some(&pattern));
            let case = || format!("{scales:?} times {:?}, {given:?}, into: {into_larger}", a.shape);
            self.report.record(self.judge(actual, &pattern, &expected), case);
        }
    }

    fn judge(
        &self,
        actual: sparsefuse_core::Result<Sparse>,
        pattern: &Sparse,
        expected: &[Expected],
    ) -> Verdict {
        let Sparse { shape, offsets, columns, values } =
            actual.map_err(|error| error.to_string())?;
        if (shape, &offsets, &columns) != (pattern.shape, &pattern.offsets, &pattern.columns) {
            return Err(format!("{} entries in the wrong places", columns.len()));
        }
        let len = [values.len()];
        let actual = Stored {
            memory: Values::narrow(self.dtype, &values),
            ..Stored::packed::<f64>(&len, vec![])
        };
        compare(actual, &len, &len, Wanted::Near(expected))
    }
}

fn matrices() -> [Sparse; 10] {
    [
        Sparse::ones([0, 0]),
        Sparse::ones([0, 5]),
        Sparse::ones([5, 0]),
        Sparse::random([9, 7], 0),
        Sparse::ones([1, 1]),
        Sparse::random([40, 50], 60),
        Sparse::random([50, 9], 9),
        Sparse::laplacian(150),
        erratic([3000, 2500]),
        with_lengths(80_000, [0, 70_000, 0, 1, 512, 0]),
    ]
}

pub fn diagonals(calls: &mut Calls) {
    matrices().iter().for_each(|matrix| calls.check_diagonal(matrix));
    let mut special = Sparse::ones([40, 40]);
    special.values.fill_with(|| pick(&[-0.0, f64::NAN, f64::NEG_INFINITY, 6e-8, 1e-40, 1e-310]));
    calls.check_diagonal(&special);
}

pub fn scaled_rows(calls: &mut Calls) {
    for matrix in matrices() {
        [false, true].into_iter().for_each(|divide| calls.check_scaled_rows(&matrix, divide));
    }
}

pub fn sums(calls: &mut Calls) {
    for matrix in matrices() {
        let (other, none) = (Sparse::random(matrix.shape, 3), Sparse::random(matrix.shape, 0));
        for terms in [[&matrix, &other], [&other, &matrix], [&matrix, &matrix], [&none, &matrix]] {
            calls.check_sum(terms);
        }
    }
    let long = || with_lengths(80_000, [40_000, 3, 0, 1024]);
    calls.check_sum([&long(), &long()]);
}

pub fn transposes(calls: &mut Calls) {
    for matrix in &matrices()[..8] {
        let expected: Sparse =
            with_typed!(calls.dtype, [matrix] => matrix.transpose().expect("memory").into());
        let out = expected.clone().with_small_integers();
        for given in [Given::Owned, Given::Borrowed, Given::Transposed] {
            let actual = calls.subject.transpose_into(matrix, given, &out);
            let claim = format_args!("{:?}, {given:?}, is transposed", matrix.shape);
            calls.report.expect(actual.is_ok_and(|actual| actual.same_bits(&expected)), claim);
        }
    }
}
