//! Reaches what the conformance suite cannot choose: each instruction set, thread count and budget.

use std::collections::BTreeMap;

use sparsefuse_core::ops::{Gather, TopK};
use sparsefuse_core::{Algorithm, DType, Error, f16};
use sparsefuse_ops_sparse::prelude::*;
use sparsefuse_ops_sparse::schedule::rank_key;

use super::arithmetic::{Arithmetic, Real};
use super::filter::Filter;
use super::product::SAMPLES;
use super::simd::Simd;
use super::*;

const MIN_BUDGET: usize = 1 << 20;

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }
}

fn matrix(
    shape: [usize; 2],
    mut row: impl FnMut(usize, &mut Random) -> Vec<usize>,
) -> CsrMatrix<f64> {
    let mut random = Random(shape[0] as u64 ^ shape[1] as u64);
    let (mut offsets, mut columns) = (vec![0], vec![]);
    for index in 0..shape[0] {
        columns.extend(row(index, &mut random).into_iter().map(|column| column as u32));
        offsets.push(columns.len() as u64);
    }
    let values = columns.iter().map(|_| random.below(2001) as f64 / 1000.0 - 1.0).collect();
    CsrMatrix::new(shape, offsets, columns, values).unwrap()
}

/// Rows of up to `longest` entries, mostly short, in `distinct` columns spread over the width.
fn scattered(shape: [usize; 2], longest: usize, distinct: usize) -> CsrMatrix<f64> {
    matrix(shape, |_, random| {
        let len = random.below(longest + 1) >> random.below(6);
        (0..len).map(|_| shape[1] - 1 - random.below(distinct) * (shape[1] / distinct)).collect()
    })
}

/// Each row's entries, summed in A's order.
fn rows(a: &CsrMatrix<f64>, b: &CsrMatrix<f64>) -> Vec<Vec<(u32, f64)>> {
    let row = |&[start, end]: &[u64; 2]| {
        let mut sums = BTreeMap::new();
        for term in start as usize..end as usize {
            for entry in structure(b).entries(a.columns()[term] as usize) {
                *sums.entry(b.columns()[entry]).or_insert(0.0) +=
                    a.values()[term] * b.values()[entry];
            }
        }
        sums.into_iter().collect()
    };
    a.offsets().array_windows().map(row).collect()
}

/// The offsets, the columns and the bits of the values that pass `filter`.
fn expected(rows: &[Vec<(u32, f64)>], filter: &Filter) -> (Vec<u64>, Vec<u32>, Vec<u64>) {
    let (mut offsets, mut columns, mut values) = (vec![0], vec![], vec![]);
    for (row, mut entries) in rows.iter().cloned().enumerate() {
        let diagonal = filter.first_row + row as u32;
        entries.retain(|&(column, sum)| {
            filter.mask.is_none_or(|mask| mask.row(row).binary_search(&column).is_ok())
                && !(filter.skip_diagonal && column == diagonal
                    || filter.upper_triangle && column < diagonal)
                && sum.magnitude_bits() >= filter.least_magnitude
                && rank_key(sum, false) >= filter.least_rank
        });
        if let Some(TopK { k, by_magnitude }) = filter.top_k {
            entries.sort_by_key(|&(_, sum)| !rank_key(sum, by_magnitude));
            entries.truncate(k as usize);
            entries.sort_by_key(|&(column, _)| column);
        }
        columns.extend(entries.iter().map(|entry| entry.0));
        values.extend(entries.iter().map(|entry| entry.1.to_bits()));
        offsets.push(columns.len() as u64);
    }
    (offsets, columns, values)
}

fn structure(matrix: &CsrMatrix<f64>) -> Structure<'_> {
    Structure { width: matrix.shape()[1], offsets: matrix.offsets(), columns: matrix.columns() }
}

fn check(a: &CsrMatrix<f64>, b: &CsrMatrix<f64>) {
    let (device, rows) = (&Cpu::new(), rows(a, b));
    let values = [a, b].map(|matrix| bytemuck::cast_slice(matrix.values()));
    // Its rows take turns at hitting most entries, a few and none, and have columns that hit nothing.
    let mask = matrix([rows.len(), b.shape()[1]], |row, random| {
        let near = rows[row]
            .iter()
            .map(|&(column, _)| (column as usize).saturating_sub(random.below(5) / 4));
        near.step_by([1, 300, 7, usize::MAX][row % 4]).skip(row % 2).collect()
    });
    let own_mask = Some(structure(a)).filter(|a| a.width == b.shape()[1]);
    let (none, mask) = (Filter::default(), Some(structure(&mask)));
    let top = |k, by_magnitude| Some(TopK { k, by_magnitude });
    let filters = [
        none,
        Filter { mask, ..none },
        Filter { upper_triangle: true, skip_diagonal: true, first_row: 9, ..none },
        Filter { least_magnitude: 0.3.magnitude_bits(), ..none },
        Filter { least_rank: rank_key(0.2, false), top_k: top(3, true), ..none },
        Filter { least_rank: rank_key(-0.2, false), top_k: top(5000, false), ..none },
        Filter { mask, upper_triangle: true, top_k: top(20, false), ..none },
        Filter { mask: own_mask, ..none },
        Filter { mask: own_mask, upper_triangle: true, ..none },
    ];
    let (a, b) = (structure(a), structure(b));
    for (index, filter) in
        filters.into_iter().enumerate().take(if own_mask.is_some() { 9 } else { 7 })
    {
        let want = expected(&rows, &filter);
        let pattern = Structure { width: b.width, offsets: &want.0, columns: &want.1 };
        for (threads, budget) in [(1, MIN_BUDGET), (3, 3 * MIN_BUDGET), (5, usize::MAX)] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let algorithms = [Algorithm::Auto, Algorithm::Esc, Algorithm::Hash];
            let kernels =
                Simd::supported().flat_map(|simd| algorithms.map(|algorithm| (simd, algorithm)));
            for (kernel, (simd, algorithm)) in
                kernels.enumerate().take(if index == 0 { usize::MAX } else { 2 })
            {
                let product = Product { device, simd, a, b, algorithm, filter, budget };
                let case = format!("filter {index}, kernel {kernel}, {threads} threads");
                pool.install(|| {
                    let got = product.multiply(DType::F64, values).unwrap();
                    assert!(
                        (got.0.to_vec(), got.1.to_vec(), got.2.cast::<u64>().to_vec()) == want,
                        "{case}"
                    );
                    if index < 3 {
                        assert_eq!(product.count(), Ok(want.1.len() as u64), "{case}");
                    }
                    if index < 3 && algorithm == Algorithm::Auto {
                        let mut plan = product.plan_refills(DType::F64, values, pattern).unwrap();
                        for _ in 0..2 {
                            let mut bits = vec![u64::MAX; want.2.len()];
                            product
                                .refill(
                                    &mut plan,
                                    DType::F64,
                                    values,
                                    pattern,
                                    bytemuck::cast_slice_mut(&mut bits),
                                )
                                .unwrap();
                            assert!(bits == want.2, "refill, {case}");
                        }
                    }
                });
            }
        }
    }
}

#[test]
fn rows_of_every_length_at_every_width() {
    let a = scattered([400, 300], 120, 300);
    for (width, distinct) in
        [(1, 1), (700, 700), (100_000, 100_000), (1 << 20, 200), (1 << 25, 1 << 25)]
    {
        check(&a, &scattered([300, width], 40, distinct));
    }
    check(&a, &scattered([300, u32::MAX as usize], 40, 1000));
}

#[test]
fn giant_rows_are_cut() {
    let a = matrix([3, 40], |row, _| (0..[40, 0, 1][row]).collect());
    for (width, distinct) in [(3000, 3000), (30_000, 30_000), (u32::MAX as usize, 50_000)] {
        check(&a, &scattered([40, width], 20_000, distinct));
    }
}

#[test]
fn giant_rows_of_many_terms_are_cut_evenly() {
    let a = matrix([3, 5000], |row, _| (0..[2, 5000, 2500][row]).collect());
    check(&a, &scattered([5000, 40_000], 12, 40_000));
}

#[test]
fn wide_pieces_take_turns_with_ordinary_tasks() {
    let a = matrix([900, 3000], |row, random| match row % 300 {
        150 => (0..3000).collect(),
        _ => (0..5).map(|_| random.below(3000)).collect(),
    });
    // A few rows are long enough to be searched, and the last ones end B in the middle of a step.
    let b = matrix([3000, 50_000], |row, random| {
        (0..if row % 500 == 0 { 2000 } else { row % 5 }).map(|_| random.below(50_000)).collect()
    });
    check(&a, &b);
}

#[test]
fn hubs_of_even_and_uneven_density_are_searched() {
    let b = matrix([3, 1 << 26], |row, random| {
        (1..6000).map(|entry| [7 * entry + random.below(7), entry * entry, entry][row]).collect()
    });
    check(&matrix([12, 3], |row, _| vec![row % 3, row / 4]), &b);
}

#[test]
fn rows_of_one_term_and_short_masked_rows() {
    let b = scattered([900, 700], 9, 700);
    check(&matrix([3000, 900], |row, random| vec![random.below(900); row % 9]), &b);
    check(&scattered([3000, 900], 8, 900), &scattered([900, 300], 9, 12));
}

#[test]
fn repeated_and_shifted_patterns() {
    let n = 3000;
    let stencil = matrix([n, n], |row, random| {
        let columns =
            [0, 49, 50, 51, 100].into_iter().filter_map(|step| (row + step).checked_sub(50));
        columns.filter(|&column| column < n && random.below(200) > 0).collect()
    });
    let blocks = matrix([n, n], |row, _| (0..6).map(|i| (row / 3 * 7 + i * i) % n).collect());
    check(&stencil, &stencil);
    let band = matrix([n, n], |row, _| (row.saturating_sub(10)..n.min(row + 11)).collect());
    check(&band, &band);
    check(&matrix([200, n], |row, _| (0..9).map(|i| row / 23 + i * i).collect()), &stencil);
    check(&blocks, &stencil);
    check(&stencil, &blocks);
}

#[test]
fn runs_of_tiny_rows_and_of_masked_ones() {
    let n = 2000;
    let diagonals = |steps: &[usize]| {
        matrix([n, n], |row, random| {
            let columns = steps.iter().filter_map(|&step| row.checked_sub(step));
            columns.filter(|_| random.below(40 * steps.len()) > 0).collect()
        })
    };
    // The last has no triangles, so its own mask leaves nothing.
    for steps in [&[2, 1, 0][..], &[42, 41, 40, 22, 21, 20, 2, 1], &[15, 13, 11, 9, 7, 5, 3, 1]] {
        let lower = diagonals(steps);
        check(&lower, &lower);
        check(&lower.transpose().unwrap(), &lower.transpose().unwrap());
    }
    let gaps = matrix([n, n], |row, _| (0..20).filter(|_| row % 3 > 0).map(|i| i * i).collect());
    check(&matrix([200, n], |row, _| (0..20).map(|i| row / 23 + i).collect()), &gaps);
}

#[test]
fn nearly_dense_rows() {
    let a = matrix([70, 70], |row, random| {
        (0..70).filter(|_| row < 9 || random.below(30) > 0).collect()
    });
    check(&a, &a);
}

#[test]
fn infinity_does_not_meet_the_padding_of_tiles() {
    let b = matrix([4, 64], |row, _| (0..64).filter(|column| column % 5 != row).collect());
    let (offsets, columns, mut values) = matrix([40, 4], |_, _| (0..4).collect()).into_parts();
    values[41] = f64::INFINITY;
    check(&CsrMatrix::new([40, 4], offsets, columns, values).unwrap(), &b);
}

#[test]
fn empty_operands() {
    for [m, k, n] in [[0, 3, 4], [3, 0, 4], [3, 4, 0], [3, 4, 5]] {
        check(&matrix([m, k], |_, _| (0..k).collect()), &matrix([k, n], |_, _| vec![]));
    }
}

#[test]
fn a_result_that_the_sample_misses_is_still_whole() {
    // The samples fall midway between the few rows that keep their entries.
    let (rows, width) = (SAMPLES * 10, 500);
    let scales = (0..rows).map(|row| if row % 10 == 0 { 1.0 } else { 1e-9 }).collect();
    let a = CsrMatrix::new([rows, 1], (0..=rows as u64).collect(), vec![0; rows], scales).unwrap();
    check(&a, &matrix([1, width], |_, _| (0..width).collect()));
}

#[test]
fn a_result_beyond_memory_is_an_error() {
    let (device, n) = (Cpu::new(), 1 << 22);
    let row =
        CsrMatrix::new([1, n], vec![0, n as u64], (0..n as u32).collect(), vec![1.0; n]).unwrap();
    let [column, row] =
        [&row.transpose().unwrap(), &row].map(|host| device.upload_csr::<f64>(host).unwrap());
    assert!(matches!(device.spgemm(&column, &row).run(), Err(Error::OutOfMemory { .. })));
}

#[test]
fn every_f16_widens_exactly() {
    for value in (0..=u16::MAX).map(f16::from_bits) {
        let (got, want) = (Real::<f16>::widen(value), value.to_f32());
        assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{value}");
    }
}

#[test]
fn transposes_on_any_number_of_threads() {
    for host in [
        scattered([3000, 5000], 200, 5000),
        scattered([50_000, 3], 9, 3),
        matrix([2, 0], |_, _| vec![]),
    ] {
        let (device, want) = (Cpu::new(), host.transpose().unwrap());
        for threads in [1, 4] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let got =
                pool.install(|| transpose::transpose(&device.pool, structure(&host))).unwrap();
            let mut values = vec![0.0; host.nnz()];
            let (from, len) = (host.values(), host.nnz());
            let call = Gather::<f64, Cpu> { from, sources: &got.sources, to: &mut values, len };
            device.gather(call).unwrap();
            assert!(
                (&*got.offsets, &*got.columns, &*values)
                    == (want.offsets(), want.columns(), want.values())
            );
        }
    }
}
