//! Reaches what the conformance suite cannot choose: each instruction set, with a plan and without.

use sparsefuse_core::ops::{Epilogue, Operand, Placement};
use sparsefuse_core::{Activation, DType, with_element};

use super::kernels::{Kernels, SUPPORTED};
use super::*;

/// The columns of every pattern.
const K: usize = 400;

struct Pattern {
    offsets: Vec<u64>,
    columns: Vec<u32>,
}

impl Pattern {
    fn new(rows: impl IntoIterator<Item = Vec<usize>>) -> Self {
        let (mut offsets, mut columns) = (vec![0], vec![]);
        for row in rows {
            columns.extend(row.into_iter().map(|column| column as u32));
            offsets.push(columns.len() as u64);
        }
        Self { offsets, columns }
    }

    /// For each length, a run of shifted rows too short or long enough, and an unrelated row.
    fn of_every_length() -> Self {
        Self::new((0..75).rev().flat_map(|length: usize| {
            let step = 1 + length % 3;
            let row = move |first: usize| (0..length).map(|entry| first + entry * step).collect();
            (0..5 + length % 17).chain([150]).map(row)
        }))
    }

    /// The product with an x of `n` columns, in rows of `pitch`.
    fn multiply<T: Element>(
        &self,
        kernels: &'static Kernels,
        plan: Option<&RowOrder>,
        [values, x]: [&[T]; 2],
        [n, pitch]: [usize; 2],
    ) -> Vec<T> {
        let Self { offsets, columns } = self;
        let (m, nnz) = (offsets.len() - 1, columns.len());
        let mut out = vec![T::from_f64(0.5); m * n];
        let at = |rows, pitch| Placement::new(0, [1, rows, n], [0, pitch, 1]);
        let (alpha, beta, activation) = (1.0, 0.0, Activation::None);
        let mut call = Spmm::<T, Cpu> {
            a: CsrArrays { shape: [m, K], nnz, offsets, columns, values },
            plan,
            n,
            x: Operand { memory: x, at: at(K, pitch) },
            epilogue: Epilogue { alpha, beta, c: None, bias: None, activation, residual: None },
            out: Output { memory: &mut out, at: at(m, n) },
        };
        let mut product = Product::new(&mut call);
        product.kernels = kernels;
        // SAFETY: the call is valid, and the processor supports the kernels.
        unsafe { product.multiply() };
        out
    }

    /// The values are small integers, so every order of summation is exact. One row of x is infinite.
    fn check<T: Element>(&self, kernels: &'static Kernels, shape @ [n, pitch]: [usize; 2]) {
        let number = |index: usize| T::from_f64([1.0, -2.0, 2.0, -1.0][index * index / 7 % 4]);
        let values = Vec::from_iter((0..self.columns.len()).map(number));
        let mut x = Vec::from_iter((0..K * pitch).map(number));
        x[150 * pitch..][..n].fill(T::from_f64(f64::INFINITY));
        let plan = RowOrder::new(&self.offsets, &self.columns).unwrap();
        for plan in [None, Some(&plan)] {
            for (index, actual) in
                self.multiply(kernels, plan, [&values, &x], shape).iter().enumerate()
            {
                let entries =
                    self.offsets[index / n] as usize..self.offsets[index / n + 1] as usize;
                let product = |entry: usize| {
                    values[entry].to_f64()
                        * x[self.columns[entry] as usize * pitch + index % n].to_f64()
                };
                let expected: f64 = entries.map(product).sum();
                assert_eq!(
                    actual.to_f64(),
                    expected,
                    "{} lanes, {n} of {}",
                    kernels.lanes,
                    T::DTYPE
                );
            }
        }
    }
}

fn all_kernels() -> impl Iterator<Item = (&'static Kernels, DType)> {
    SUPPORTED.iter().flat_map(|set| set.iter().zip(DType::ALL))
}

#[test]
fn every_instruction_set_multiplies_every_width() {
    let pattern = Pattern::new([0..3, 3..3, 3..30, 30..31].map(Vec::from_iter));
    for (kernels, dtype) in all_kernels() {
        for shape in (1..200).flat_map(|n| [[n, n], [n, n + 3]]) {
            with_element!(dtype, T => pattern.check::<T>(kernels, shape));
        }
    }
}

#[test]
fn rows_of_every_length_in_runs_and_at_the_end_of_the_matrix() {
    let last_runs =
        (1..42).map(|length| Pattern::new((0..12).map(|row| (row..row + length).collect())));
    for pattern in last_runs.chain([Pattern::of_every_length()]) {
        for (kernels, dtype) in all_kernels() {
            for shape in [[1, 1], [1, 2], [3, 3], [kernels.lanes; 2], [kernels.lanes + 1; 2]] {
                with_element!(dtype, T => pattern.check::<T>(kernels, shape));
            }
        }
    }
}

#[test]
fn a_plan_changes_no_bit() {
    let pattern = Pattern::of_every_length();
    let plan = RowOrder::new(&pattern.offsets, &pattern.columns).unwrap();
    // At the smaller scales, products underflow to zeros that have a sign.
    for scale in [1.0, 1e-30, 1e-200] {
        for ((kernels, dtype), n) in all_kernels().flat_map(|set| [(set, 1), (set, set.0.lanes)]) {
            with_element!(dtype, T => {
                let numbers = |len, sign: f64| {
                    let number = |index| T::from_f64(sign * scale * (1.5 + (index as f64).sin()));
                    Vec::from_iter((0..len).map(number))
                };
                let (values, x) = (numbers(pattern.columns.len(), -1.0), numbers(K * n, 1.0));
                let [planned, unplanned] = [Some(&plan), None].map(|plan| {
                    let out = pattern.multiply(kernels, plan, [&values, &x], [n, n]);
                    Vec::from_iter(out.iter().map(|sum| sum.to_f64().to_bits()))
                });
                assert!(planned == unplanned, "{} lanes, {n} of {dtype}", kernels.lanes);
            });
        }
    }
}
