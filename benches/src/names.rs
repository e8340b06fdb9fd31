//! Made-up company names as trigram TF-IDF vectors: the input of a fuzzy match.

use std::collections::HashMap;

use fastrand::Rng;
use sparsefuse::prelude::*;

use crate::Result;

const TRADES: [&str; 12] = [
    "bank",
    "capital",
    "consulting",
    "energy",
    "foods",
    "holdings",
    "industries",
    "logistics",
    "media",
    "partners",
    "systems",
    "trading",
];
const FORMS: [&str; 8] = ["inc", "llc", "ltd", "gmbh", "corp", "group", "limited", "company"];

fn name(random: &mut Rng) -> String {
    let mut name = String::from(" ");
    for _ in 0..random.usize(1..=2) {
        for _ in 0..random.usize(2..=3) {
            name.extend(random.choice(b"bcdfghklmnprstvz").map(|&letter| char::from(letter)));
            name.extend(random.choice(b"aeiou").map(|&letter| char::from(letter)));
        }
        name.push(' ');
    }
    if random.bool() {
        name += TRADES[random.usize(..TRADES.len())];
        name.push(' ');
    }
    name + FORMS[random.usize(..FORMS.len())]
}

/// One row of unit length for each name, and one column for each trigram.
pub(crate) fn tf_idf(count: usize, random: &mut Rng) -> Result<CsrMatrix<f64>> {
    let (mut trigrams, mut offsets, mut columns) = (HashMap::new(), vec![0], Vec::new());
    for _ in 0..count {
        for &trigram in name(random).as_bytes().array_windows::<3>() {
            let next = trigrams.len() as u32;
            columns.push(*trigrams.entry(trigram).or_insert(next));
        }
        offsets.push(columns.len() as u64);
    }
    let (shape, ones) = ([count, trigrams.len()], vec![1.0; columns.len()]);
    let (offsets, columns, mut values) =
        CsrMatrix::<f64>::new(shape, offsets, columns, ones)?.into_parts();
    let mut names_with = vec![0.0; trigrams.len()];
    columns.iter().for_each(|&column| names_with[column as usize] += 1.0);
    for (value, &column) in values.iter_mut().zip(&columns) {
        *value *= 1.0 + (count as f64 / names_with[column as usize]).ln();
    }
    for &[start, end] in offsets.array_windows() {
        let row = &mut values[start as usize..end as usize];
        let length = row.iter().map(|value| value * value).sum::<f64>().sqrt();
        row.iter_mut().for_each(|value| *value /= length);
    }
    Ok(CsrMatrix::new(shape, offsets, columns, values)?)
}
