//! What `Sparse24Matrix::new` accepts and refuses.

use fastrand::Rng;
use sparsefuse_ops_sparse::Sparse24Matrix;

const MASKS: [u32; 6] = [0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100];

#[test]
fn every_nibble_is_checked_and_a_bad_one_is_named() {
    let random = &mut Rng::with_seed(1);
    for k in 1..=70usize {
        let (groups, words) = (k.div_ceil(4), k.div_ceil(32));
        let mut valid = vec![0; 3 * words];
        for (row, group) in (0..3).flat_map(|row| (0..groups).map(move |group| (row, group))) {
            valid[row * words + group / 8] |= MASKS[random.usize(..6)] << (group % 8 * 4);
        }
        for (group, mask) in (0..8 * words).flat_map(|group| (0..16).map(move |mask| (group, mask)))
        {
            let (row, shift, mut metadata) = (random.usize(..3), group % 8 * 4, valid.clone());
            let word = &mut metadata[row * words + group / 8];
            *word = *word & !(0xF << shift) | mask << shift;
            let allowed = if group < groups { MASKS.contains(&mask) } else { mask == 0 };
            match Sparse24Matrix::new([3, k], vec![0f32; 3 * 2 * groups], metadata) {
                Ok(_) => assert!(allowed, "K = {k}, group {group}, mask {mask:#b}"),
                Err(error) => {
                    let named = error.to_string().contains(&format!("row {row}, group {group},"));
                    assert!(!allowed && named, "K = {k}: {error}");
                }
            }
        }
    }
}

#[test]
fn a_kept_position_past_k_must_hold_zero() {
    let with = |k, values: [f32; 2]| Sparse24Matrix::new([1, k], values.to_vec(), vec![0b1010]);
    assert!(with(4, [1.0, 2.0]).is_ok());
    assert!(with(3, [1.0, -0.0]).is_ok());
    assert!(with(3, [1.0, f32::NAN]).unwrap_err().to_string().contains("column 3 in row 0"));
    assert!(with(1, [1.0, 0.0]).unwrap_err().to_string().contains("column 1 in row 0"));
}

#[test]
fn lengths_must_match_the_shape() {
    let with =
        |shape, values, words| Sparse24Matrix::new(shape, vec![0f64; values], vec![3; words]);
    assert!(with([2, 4], 4, 2).is_ok());
    assert!(with([0, 9], 0, 0).is_ok() && with([9, 0], 0, 0).is_ok());
    assert!(with([2, 4], 3, 2).unwrap_err().to_string().starts_with("values"));
    assert!(with([2, 4], 4, 1).unwrap_err().to_string().starts_with("metadata"));
    assert!(with([usize::MAX, 8], 0, 0).is_err() && with([usize::MAX, 1], 0, 0).is_err());
}
