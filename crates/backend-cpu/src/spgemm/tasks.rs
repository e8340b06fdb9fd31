//! A task is a run of whole rows, or a column range of one giant row. Either way its entries fit a
//! buffer of fixed size, which is what bounds the scratch.

use std::borrow::Cow;
use std::ops::Range;

use super::operands::Structure;
use super::plan::{Chunk, Plan, TASK_COSTS};

/// A giant row is cut for balance only while its pieces keep this many products for each term.
const MIN_PRODUCTS_PER_CUT_TERM: usize = 64;
/// With this many it is also cut to the size of other tasks, whose workers would soon wait for it.
const MIN_PRODUCTS_PER_FREELY_CUT_TERM: usize = 4096;
/// From this many terms on, one more walk over them costs more than pieces of a loose fit.
pub(super) const MANY_TERMS: usize = 2048;
/// Such a row is cut evenly, with no look at its columns, up to this many columns for each product.
const EVEN_COLUMNS_PER_PRODUCT: usize = 16;

/// What a worker computes in one go.
#[derive(Clone)]
pub(super) struct Task {
    /// The rows that it finishes. A piece of a row other than the last has `row..row`.
    pub rows: Range<usize>,
    /// The columns of row `rows.start`, if the task is a piece of it.
    pub piece: Option<Range<u32>>,
    /// Whether it may have more entries than [`Plan::task_entries`].
    pub is_wide: bool,
}

impl Task {
    pub fn whole(rows: Range<usize>) -> Self {
        Self { rows, piece: None, is_wide: false }
    }
}

impl<'a> Plan<'a> {
    /// The tasks, in the order of their entries. Giant rows are cut as they come up, unless they must
    /// stay `whole`; then their worker goes through the pieces. A wide piece has up to `wide` columns.
    pub fn tasks(&self, whole: bool, wide: usize) -> impl Iterator<Item = Task> + Send {
        self.chunks.iter().flat_map(move |chunk| {
            let row = chunk.rows.start;
            let mut pieces = if whole { None } else { self.pieces(chunk, self.workers, wide) };
            let uncut = pieces.is_none().then(|| Task::whole(chunk.rows.clone()));
            uncut.into_iter().chain(std::iter::from_fn(move || {
                let pieces = pieces.as_mut()?;
                let piece = Some(pieces.next()?);
                let rows = row..row + usize::from(pieces.rest.is_empty());
                Some(Task { rows, piece, is_wide: pieces.limit > self.task_entries })
            }))
        })
    }

    /// Cuts a row whose entries overflow a task, or whose products would leave some of `workers` idle.
    pub fn pieces(&self, chunk: &Chunk, workers: usize, wide: usize) -> Option<Pieces<'a>> {
        if chunk.rows.len() != 1 || chunk.products == 0 || chunk.max_entries == 0 {
            return None;
        }
        let terms = self.a.row(chunk.rows.start);
        let fair_share = (self.effort / (4 * workers)).max(TASK_COSTS.end);
        let most_pieces = chunk.effort / (MIN_PRODUCTS_PER_CUT_TERM * terms.len());
        let for_balance = if workers > 1 { chunk.effort / fair_share } else { 0 };
        let for_pace = if workers > 1 { chunk.max_entries / TASK_COSTS.end } else { 0 };
        let free_pieces = chunk.effort / (MIN_PRODUCTS_PER_FREELY_CUT_TERM * terms.len());
        let count = for_balance.min(most_pieces).max(for_pace.min(free_pieces)).max(1);
        (count > 1 || chunk.max_entries > self.task_entries).then(|| {
            let (matrix, rows) = match self.mask {
                None => (self.b, Cow::from(terms)),
                Some(mask) => (mask, vec![chunk.rows.start as u32].into()),
            };
            let is_even = self.mask.is_none()
                && terms.len() >= MANY_TERMS
                && chunk.max_entries > self.task_entries
                && matrix.width / EVEN_COLUMNS_PER_PRODUCT <= chunk.products;
            let (rest, count) = match is_even {
                true => (0..matrix.width as u32, count.max(self.even_pieces(workers, wide))),
                false => (matrix.span(&rows), count),
            };
            let widest = rest.len().div_ceil(count);
            let limit = if is_even { widest.max(self.task_entries) } else { self.task_entries };
            Pieces { matrix, rows, rest, width: widest, widest, limit }
        })
    }

    /// Into how many pieces a row of many terms is cut. Wide ones save walks, but keep all `workers` busy.
    fn even_pieces(&self, workers: usize, wide: usize) -> usize {
        let fewest = self.b.width.div_ceil(wide.max(1)).next_multiple_of(workers);
        fewest.min(self.b.width.div_ceil(self.task_entries))
    }
}

/// The column ranges of a giant row, each with at most `limit` entries.
pub(super) struct Pieces<'a> {
    /// The entries lie in these rows of this matrix: the row's terms in B, or its own mask.
    matrix: Structure<'a>,
    rows: Cow<'a, [u32]>,
    rest: Range<u32>,
    /// The width to try next. It follows the row's density.
    width: usize,
    widest: usize,
    limit: usize,
}

impl Iterator for Pieces<'_> {
    type Item = Range<u32>;

    fn next(&mut self) -> Option<Range<u32>> {
        if self.rest.is_empty() {
            return None;
        }
        let piece = loop {
            let piece = self.rest.start..self.rest.start + self.width.min(self.rest.len()) as u32;
            if self.widest <= self.limit {
                break piece;
            }
            let (products, span) = self.matrix.measure(&self.rows, &piece);
            let three_quarters_full = piece.len() as f64 * 0.75 * self.limit as f64;
            let fitting = (three_quarters_full / products.max(1) as f64) as usize;
            self.width = fitting.clamp(self.limit, self.widest);
            if products.min(span.len()) <= self.limit {
                break piece;
            }
        };
        self.rest.start = piece.end;
        Some(piece)
    }
}
