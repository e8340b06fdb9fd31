//! Sorts the rows of a new matrix and sums their repeats, in place, a band of rows at a time.

#[cfg(feature = "rayon")]
use rayon::prelude::*;
use sparsefuse_core::{Element, Error, Result};

use crate::CsrMatrix;
use crate::schedule::row_chunks;

const BAND_ENTRIES: u64 = 32 << 10;

/// Consecutive rows, whose entries start at `start` in the matrix.
struct Band<'a, T> {
    start: u64,
    ends: &'a mut [u64],
    columns: &'a mut [u32],
    values: &'a mut [T],
}

impl<T: Element> CsrMatrix<T> {
    /// The arrays are valid but for their order, and the rows before `first_row` are sorted.
    pub(crate) fn sort_and_sum(&mut self, first_row: usize) -> Result<()> {
        let offsets = &mut self.offsets[first_row..];
        let cuts: Vec<_> = row_chunks(offsets, BAND_ENTRIES)
            .map(|rows| (offsets[rows.start], offsets[rows.end], rows))
            .collect();
        let mut kept = offsets[0] as usize;
        let (mut columns, mut values) = (&mut self.columns[kept..], &mut self.values[kept..]);
        let mut ends = &mut offsets[1..];
        let mut bands = Vec::new();
        for (start, end, rows) in &cuts {
            const TILED: &str = "the bands tile the arrays";
            let entries = ..(end - start) as usize;
            bands.push(Band {
                start: *start,
                ends: ends.split_off_mut(..rows.len()).expect(TILED),
                columns: columns.split_off_mut(entries).expect(TILED),
                values: values.split_off_mut(entries).expect(TILED),
            });
        }
        #[cfg(feature = "rayon")]
        bands.into_par_iter().try_for_each(Band::sort_and_sum)?;
        #[cfg(not(feature = "rayon"))]
        bands.into_iter().try_for_each(Band::sort_and_sum)?;

        // Closes the gaps that repeats left behind the bands.
        for (start, _, rows) in cuts {
            let entries = start as usize..offsets[rows.end] as usize;
            if kept < entries.start {
                self.columns.copy_within(entries.clone(), kept);
                self.values.copy_within(entries.clone(), kept);
                let ends = &mut offsets[rows.start + 1..=rows.end];
                ends.iter_mut().for_each(|end| *end -= start - kept as u64);
            }
            kept += entries.len();
        }
        self.columns.truncate(kept);
        self.values.truncate(kept);
        Ok(())
    }
}

impl<T: Element> Band<'_, T> {
    /// Packs the finished rows towards the band's start.
    fn sort_and_sum(self) -> Result<()> {
        // Each entry's column above its place, so that an unstable sort keeps repeats in order.
        let (mut keys, mut given) = (Vec::<u64>::new(), Vec::<T>::new());
        let (mut next, mut kept) = (0, 0);
        for end in self.ends {
            let row = next..(*end - self.start) as usize;
            next = row.end;
            if self.columns[row.clone()].is_sorted_by(|left, right| left < right) {
                if kept < row.start {
                    self.columns.copy_within(row.clone(), kept);
                    self.values.copy_within(row.clone(), kept);
                }
                kept += row.len();
            } else {
                let len = u32::try_from(row.len()).map_err(|_| {
                    let found = format_args!("a row that lists {} entries", row.len());
                    Error::invalid("columns", found, "fewer than 2³², repeats included")
                })?;
                keys.clear();
                given.clear();
                let reserved = keys.try_reserve(row.len()).and(given.try_reserve(row.len()));
                reserved.map_err(|_| Error::out_of_memory::<(u64, T)>(row.len()))?;
                given.extend_from_slice(&self.values[row.clone()]);
                let columns = self.columns[row].iter().zip(0..u64::from(len));
                keys.extend(columns.map(|(&column, place)| u64::from(column) << 32 | place));
                keys.sort_unstable();
                let value = |&key: &u64| given[key as u32 as usize];
                for run in keys.chunk_by(|left, right| left >> 32 == right >> 32) {
                    self.columns[kept] = (run[0] >> 32) as u32;
                    self.values[kept] = match run {
                        [only] => value(only),
                        _ => T::from_f64(run.iter().map(|key| value(key).to_f64()).sum()),
                    };
                    kept += 1;
                }
            }
            *end = self.start + kept as u64;
        }
        Ok(())
    }
}
