//! Cuts giant rows into pieces by column, and the pieces into batches that fit the scratch budget.

use std::ops::Range;

use sparsefuse_core::Result;

/// Also the entries of A in a tile.
pub(super) const SORT_THREADS: u32 = 1024;
pub(super) const MAX_PIECES: usize = 1024;
/// A sorted product takes 20 bytes. The margin is for the rest of the scratch.
const PRODUCT_BYTES: usize = 26;

/// The kernels' `Piece`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Piece {
    row: u32,
    terms: u32,
    window: [u32; 2],
    clips: u32,
    first_tile: u32,
    first_key: u32,
    first_product: u32,
    products: u64,
    extremes: [u32; 2],
    for_kernels: [u32; 4],
}

const _: () = assert!(size_of::<Piece>() == 64);

/// Pieces that are sorted together. No two are of the same row.
#[derive(Clone, Debug, Default)]
pub(super) struct Batch {
    pub pieces: Range<usize>,
    pub tiles: u32,
    pub products: u32,
    /// The keys are below this.
    pub keys: u64,
}

impl Piece {
    fn tiles(&self) -> u32 {
        self.terms.div_ceil(SORT_THREADS)
    }

    fn span(&self) -> u64 {
        u64::from(self.window[1] - self.window[0]) + 1
    }

    /// Equal windows with about `products` each, were the row even.
    fn split(self, products: u64) -> impl Iterator<Item = Self> {
        let count = self.products.div_ceil(products).min(self.span()).min(2 * MAX_PIECES as u64);
        let edge = move |part: u64| u64::from(self.window[0]) + self.span() * part / count;
        let window = move |part| [edge(part) as u32, (edge(part + 1) - 1) as u32];
        (0..count).map(move |part| Self { window: window(part), clips: 1, ..self })
    }

    /// A block walks the row's terms once for each part of its entries that shared memory holds.
    fn nanoseconds_in_a_block(&self) -> f64 {
        let walks = 4.0 + self.products.min(self.span()) as f64 / 16384.0;
        5.0 * walks * f64::from(self.terms) + 0.7 * self.products as f64
    }
}

/// With more than one batch, each is sorted in both phases.
fn nanoseconds_sorted(pieces: &[Piece], capacity: u64) -> f64 {
    let sum = |of: fn(&Piece) -> f64| pieces.iter().map(of).sum::<f64>();
    let (products, terms) = (sum(|piece| piece.products as f64), sum(|piece| piece.terms.into()));
    let batches = (products / capacity as f64).ceil();
    batches.min(2.0) * (80e3 * batches + 0.1 * products + 0.1 * terms)
}

/// The pieces and batches of these rows, unless `blocks` blocks would be faster with a row each, or one
/// column has more products than the budget holds.
///
/// `measure` fills in the products and extremes of pieces that have the given tiles in all.
pub(super) fn cut(
    mut pieces: Vec<Piece>,
    budget: usize,
    blocks: u32,
    mut measure: impl FnMut(&mut [Piece], u32) -> Result<()>,
) -> Result<Option<(Vec<Piece>, Vec<Batch>)>> {
    let capacity = (budget / PRODUCT_BYTES).min(1 << 30) as u64;
    // The shape of a sum follows its place in the batch, which must not depend on timing.
    pieces.sort_unstable_by_key(|piece| piece.row);
    let mut in_blocks = None;
    loop {
        let mut tiles = 0u32;
        for piece in &mut pieces {
            (piece.first_tile, piece.products, piece.extremes) = (tiles, 0, [u32::MAX, 0]);
            tiles = tiles.saturating_add(piece.tiles());
        }
        if pieces.len() > MAX_PIECES || i32::try_from(tiles).is_err() {
            return Ok(None);
        }
        measure(&mut pieces, tiles)?;
        pieces.retain(|piece| piece.products > 0);
        pieces.iter_mut().for_each(|piece| piece.window = piece.extremes);

        let in_blocks = *in_blocks.get_or_insert_with(|| {
            let times = pieces.iter().map(Piece::nanoseconds_in_a_block);
            times.clone().fold(times.sum::<f64>() / f64::from(blocks), f64::max)
        });
        let mut overflowing = pieces.iter().filter(|piece| piece.products > capacity).peekable();
        if nanoseconds_sorted(&pieces, capacity) > in_blocks {
            return Ok(None);
        } else if overflowing.peek().is_none() {
            let batches = pack(&mut pieces, capacity);
            return Ok(Some((pieces, batches)));
        } else if overflowing.any(|piece| piece.span() == 1) {
            return Ok(None);
        }
        let parts = pieces.iter().flat_map(|piece| {
            piece.split(if piece.products > capacity { capacity * 7 / 8 } else { capacity })
        });
        pieces = parts.take(MAX_PIECES + 1).collect();
    }
}

fn pack(pieces: &mut [Piece], capacity: u64) -> Vec<Batch> {
    let (mut batches, mut last_row) = (Vec::<Batch>::new(), None);
    for (index, piece) in pieces.iter_mut().enumerate() {
        let is_new_row = last_row.replace(piece.row) != Some(piece.row);
        let fits = |batch: &Batch| {
            u64::from(batch.products) + piece.products <= capacity
                && batch.keys + piece.span() <= 1 << 32
        };
        let mut batch = batches
            .pop_if(|batch| is_new_row && fits(batch))
            .unwrap_or(Batch { pieces: index..index, ..Batch::default() });
        (piece.first_tile, piece.first_product) = (batch.tiles, batch.products);
        piece.first_key = batch.keys as u32;
        batch.pieces.end += 1;
        batch.tiles += piece.tiles();
        batch.products += piece.products as u32;
        batch.keys += piece.span();
        batches.push(batch);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows of `terms` each, whose products have these columns.
    fn cut_rows(rows: &[Vec<u32>], terms: u32, budget: usize) -> Option<(Vec<Piece>, Vec<Batch>)> {
        let listed =
            (0..rows.len() as u32).rev().map(|row| Piece { row, terms, ..Piece::default() });
        let measure = |pieces: &mut [Piece], _| {
            for piece in pieces {
                for &column in &rows[piece.row as usize] {
                    if piece.clips == 0 || (piece.window[0]..=piece.window[1]).contains(&column) {
                        let [least, greatest] = piece.extremes;
                        piece.extremes = [least.min(column), greatest.max(column)];
                        piece.products += 1;
                    }
                }
            }
            Ok(())
        };
        cut(listed.collect(), budget, 132, measure).unwrap()
    }

    #[test]
    fn batches_hold_every_product_once_within_the_budget_and_32_bit_keys() {
        let crowded = (0..150_000).chain([u32::MAX - 1]).collect();
        let rows = [vec![7; 900], vec![], crowded, vec![0, u32::MAX - 1], vec![3, 1 << 31]];
        let (pieces, batches) = cut_rows(&rows, 100_000, 1 << 20).unwrap();
        assert!(pieces.is_sorted_by(|a, b| (a.row, a.window[1]) < (b.row, b.window[0])));
        assert_eq!(batches.iter().map(|batch| batch.products).sum::<u32>(), 150_905);
        for batch in batches {
            assert!(batch.products as usize * PRODUCT_BYTES <= 1 << 20 && batch.keys <= 1 << 32);
            assert!(pieces[batch.pieces].is_sorted_by(|a, b| a.row < b.row));
        }
    }

    #[test]
    fn blocks_keep_rows_that_fill_the_device_and_columns_beyond_the_budget() {
        assert!(
            cut_rows(&vec![(0..50_000).map(|i| i % 9).collect(); 132], 5000, 256 << 20).is_none()
        );
        assert!(cut_rows(&[vec![5; 50_000]], 50_000, 1 << 20).is_none());
        assert!(cut_rows(&[vec![5; 50_000]], 50_000, 2 << 20).is_some());
    }
}
