//! What `CsrMatrix::new` accepts, repairs and refuses.

use std::collections::BTreeMap;

use fastrand::Rng;
use sparsefuse_core::{Error, f16};
use sparsefuse_ops_sparse::CsrMatrix;

type Entries = BTreeMap<(usize, u32), f64>;

fn entries(offsets: &[u64], columns: &[u32], values: &[f64]) -> Vec<((usize, u32), f64)> {
    let rows = offsets.array_windows().enumerate();
    let places =
        rows.flat_map(|(row, &[start, end])| (start..end).map(move |at| (row, at as usize)));
    places.map(|(row, at)| ((row, columns[at]), values[at])).collect()
}

fn stored(matrix: &CsrMatrix<f64>) -> Vec<((usize, u32), f64)> {
    entries(matrix.offsets(), matrix.columns(), matrix.values())
}

/// Valid arrays in which each row is out of order with the chance `unsorted`.
fn arrays(
    random: &mut Rng,
    [rows, width]: [usize; 2],
    unsorted: f64,
) -> (Vec<u64>, Vec<u32>, Vec<f64>) {
    let (mut offsets, mut columns) = (vec![0], vec![]);
    for _ in 0..rows {
        let len = random.usize(..40) >> random.u8(..6);
        let mut row: Vec<_> = (0..len).map(|_| random.u32(..width as u32)).collect();
        if random.f64() >= unsorted {
            row.sort_unstable();
            row.dedup();
        }
        columns.extend(row);
        offsets.push(columns.len() as u64);
    }
    let values = columns.iter().map(|_| random.f64() - 0.5).collect();
    (offsets, columns, values)
}

fn refusal(shape: [usize; 2], offsets: &[u64], columns: &[u32], values: usize) -> String {
    match CsrMatrix::new(shape, offsets.to_vec(), columns.to_vec(), vec![1f32; values]) {
        Err(error @ Error::Invalid { .. }) => error.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn any_valid_input_comes_out_sorted_with_repeats_summed_in_order() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let shape = [random.usize(..1500) >> random.u8(..10), random.usize(1..60)];
        let (offsets, columns, values) =
            arrays(random, shape, [0.0, 0.002, 0.5][seed as usize % 3]);
        let mut expected = Entries::new();
        for (place, value) in entries(&offsets, &columns, &values) {
            *expected.entry(place).or_default() += value;
        }
        let matrix = CsrMatrix::new(shape, offsets, columns, values).unwrap();
        assert_eq!(matrix.nnz(), expected.len(), "seed {seed}");
        assert!(stored(&matrix).into_iter().eq(expected.clone()), "seed {seed}");

        let flipped = expected
            .into_iter()
            .map(|((row, column), value)| ((column as usize, row as u32), value));
        let transposed = matrix.transpose().unwrap();
        assert_eq!(transposed.shape(), [shape[1], shape[0]]);
        assert!(stored(&transposed).into_iter().eq(flipped.collect::<Entries>()), "seed {seed}");
    }
}

#[test]
fn one_repeat_is_found_wherever_it_lies() {
    let len = 8200;
    for at in [1, 4095, 4096, 4097, 8192, len - 1] {
        let mut columns: Vec<u32> = (0..len as u32).collect();
        columns[at] -= 1;
        let matrix =
            CsrMatrix::new([1, len], vec![0, len as u64], columns, vec![1.0; len]).unwrap();
        assert_eq!((matrix.nnz(), matrix.values()[at - 1]), (len - 1, 2.0));
    }
}

#[test]
fn a_column_out_of_range_is_found_wherever_it_lies() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (offsets, mut columns, values) = arrays(random, [900, 50], (seed % 2) as f64);
        let at = random.usize(..columns.len());
        columns[at] = [50, u32::MAX][random.usize(..2)];
        let row = offsets.partition_point(|&start| start <= at as u64) - 1;
        let message = refusal([900, 50], &offsets, &columns, values.len());
        assert!(message.contains(&format!("column {} in row {row},", columns[at])), "{message}");
    }
}

#[test]
fn bad_offsets_and_lengths_are_refused_by_name() {
    for (offsets, values, expected) in [
        (&[][..], 3, "offsets: found 0 elements"),
        (&[0, 3], 3, "offsets: found 2 elements"),
        (&[1, 2, 3, 3], 3, "row 0 starting at 1"),
        (&[0, 2, 1, 3], 3, "row 1 running from 2 to 1"),
        (&[0, 1, u64::MAX, 3], 3, "row 1 running from 1 to"),
        (&[0, 1, 2, 2], 3, "row 2 ending at 2"),
        (&[0, 1, 2, 3], 1, "part at row 1"),
    ] {
        let message = refusal([3, 3], offsets, &[0, 1, 2], values);
        assert!(message.contains(expected), "{message}");
    }
    assert!(refusal([1, 0], &[0, 1], &[0], 1).starts_with("columns"));
    assert!(refusal([usize::MAX, 1], &[0], &[], 0).starts_with("shape"));
}

#[test]
fn repeats_of_16_bit_values_round_once() {
    let values = [2048.0, 1.0, 1.0].map(f16::from_f32).to_vec();
    let matrix = CsrMatrix::new([1, 1], vec![0, 3], vec![0; 3], values).unwrap();
    assert_eq!(matrix.values(), [f16::from_f32(2050.0)]);
}

#[test]
fn triplets_in_any_order_give_the_sums_across_many_bands() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut rows, mut columns, mut values) = (Vec::new(), Vec::new(), Vec::new());
    let mut sums = std::collections::BTreeMap::new();
    for _ in 0..200_000 {
        // Row 7 alone is longer than a band.
        let row = if random.u8(..4) == 0 { 7 } else { random.usize(3..900) };
        let (column, value) = (random.i32(0..500), f64::from(random.i8(-9..9)));
        *sums.entry((row, column as u32)).or_insert(0.0) += value;
        rows.push(row);
        columns.push(column);
        values.push(value);
    }
    let matrix = CsrMatrix::from_triplets([1000, 500], &rows, &columns, &values).unwrap();
    let spans = matrix.offsets().array_windows().enumerate();
    let rows = spans.flat_map(|(row, &[start, end])| (start..end).map(move |_| row));
    let places = rows.zip(matrix.columns().iter().copied());
    assert!(places.zip(matrix.values().iter().copied()).eq(sums));
}

#[test]
fn foreign_indices_out_of_range_are_named() {
    let message =
        |refused: sparsefuse_core::Result<CsrMatrix<f32>>| refused.unwrap_err().to_string();
    for (refused, words) in [
        (CsrMatrix::from_indices([2, 3], &[0, -1, 1], &[0], &[1.0]), "row 1 starting at -1"),
        (CsrMatrix::from_indices([2, 3], &[0, 0, 1], &[-2i64], &[1.0]), "column -2 in row 1"),
        (CsrMatrix::from_indices([1, 3], &[0, 1], &[1u64 << 32], &[1.0]), "column 4294967296"),
        (CsrMatrix::from_indices([2, 3], &[1, 1, 1], &[0], &[1.0]), "row 0 starting at 1"),
        (CsrMatrix::from_triplets([2, 3], &[0, 2], &[0, 0], &[1.0; 2]), "row 2 in triplet 1"),
        (CsrMatrix::from_triplets([2, 3], &[0], &[-1], &[1.0]), "column -1 in triplet 0"),
        (CsrMatrix::from_triplets([2, 3], &[0], &[0], &[]), "values: found 0 elements"),
        (CsrMatrix::from_triplets([usize::MAX, 3], &[0], &[0], &[1.0]), "at most"),
    ] {
        let message = message(refused);
        assert!(message.contains(words), "{message}");
    }
}
