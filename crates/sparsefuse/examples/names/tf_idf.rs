//! Names as vectors of their runs of three letters, in which a rare run counts for more.

use std::collections::HashMap;

use sparsefuse::prelude::*;
use unicode_normalization::UnicodeNormalization;

/// Lower case without accents or punctuation, and one space on either side of each word.
fn letters(name: &str) -> Vec<char> {
    let plain = name.nfkd().filter(|letter| !('\u{300}'..='\u{36F}').contains(letter));
    let spaced = plain.map(|letter| if letter.is_alphanumeric() { letter } else { ' ' });
    let mut letters = vec![' '];
    letters.extend(spaced.flat_map(char::to_lowercase).chain([' ']));
    letters.dedup_by(|next, last| (*last, *next) == (' ', ' '));
    letters
}

/// For each list, a matrix with a row of unit length for each name. They share their columns.
pub fn vectors<const N: usize>(lists: [&[String]; N]) -> sparsefuse::Result<[CsrMatrix<f32>; N]> {
    let (mut trigrams, mut offsets, mut columns) = (HashMap::new(), vec![0], Vec::new());
    for name in lists.into_iter().flatten() {
        for &trigram in letters(name).array_windows::<3>() {
            let next = trigrams.len() as u32;
            columns.push(*trigrams.entry(trigram).or_insert(next));
        }
        offsets.push(columns.len() as u64);
    }
    // A new matrix sums its repeated entries, which counts each name's trigrams.
    let (count, width, ones) = (offsets.len() - 1, trigrams.len(), vec![1f32; columns.len()]);
    let (offsets, columns, mut values) =
        CsrMatrix::new([count, width], offsets, columns, ones)?.into_parts();

    let mut names_with = vec![0u32; width];
    columns.iter().for_each(|&column| names_with[column as usize] += 1);
    for (value, &column) in values.iter_mut().zip(&columns) {
        *value *= 1.0 + (count as f32 / names_with[column as usize] as f32).ln();
    }
    for &[start, end] in offsets.array_windows() {
        let row = &mut values[start as usize..end as usize];
        let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
        row.iter_mut().for_each(|value| *value /= length);
    }

    let (mut matrices, mut rest) = (Vec::new(), &offsets[..]);
    for len in lists.map(<[String]>::len) {
        let own = rest[..=len].iter().map(|offset| offset - rest[0]).collect();
        let entries = rest[0] as usize..rest[len] as usize;
        let (columns, values) = (columns[entries.clone()].to_vec(), values[entries].to_vec());
        matrices.push(CsrMatrix::new([len, width], own, columns, values)?);
        rest = &rest[len..];
    }
    Ok(matrices.try_into().expect("one for each list"))
}
