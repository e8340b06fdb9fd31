//! The host's side of `kernels/cuda/spgemm/problem.cuh`.

use super::pieces::{MAX_PIECES, Piece};

/// The numeric kernel of one bin of rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bin {
    pub kernel: &'static str,
    pub threads: u32,
    pub rows_per_block: u32,
    /// Whether the kernel before it in [`BINS`] can take its rows too, if the result has fewer
    /// than [`NARROW`] columns.
    pub nested: bool,
}

/// Every ESC kernel's sort keys hold columns below this.
pub(super) const NARROW: u32 = u32::MAX / 2048;

const fn head(kernel: &'static str, threads: u32, rows_per_block: u32) -> Bin {
    Bin { kernel, threads, rows_per_block, nested: false }
}

const fn nested(kernel: &'static str, threads: u32, rows_per_block: u32) -> Bin {
    Bin { nested: true, ..head(kernel, threads, rows_per_block) }
}

/// The first bins, which run `masked` where a mask leads. Their shared memory is sized at launch.
pub(super) const BLOCK_BINS: usize = 6;

/// In the order of the kernels' `Bin`.
pub(super) const BINS: [Bin; 18] = [
    head("bitmap", 1024, 1),
    nested("bitmap", 512, 1),
    nested("bitmap", 256, 1),
    nested("bitmap", 128, 1),
    nested("bitmap", 64, 1),
    nested("bitmap", 32, 1),
    head("hash_windows", 256, 1),
    head("hash_256", 128, 4),
    nested("hash_128", 128, 4),
    head("merge", 128, 128),
    head("esc_windows", 256, 1),
    head("esc_wide", 128, 4),
    head("esc_2048", 256, 1),
    nested("esc_1024", 128, 1),
    nested("esc_512", 64, 1),
    nested("esc_256", 128, 4),
    nested("esc_128", 128, 8),
    nested("esc_64", 128, 16),
];

pub(super) const SYMBOLIC_THREADS: u32 = 256;
/// Of `tally` and `place`.
pub(super) const TILE_THREADS: u32 = 512;
const TILE_ROWS: u32 = 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Summary {
    pub entries: u64,
    pub products: u64,
    pub binned: [u32; BINS.len()],
    pub giants: u32,
    pub ready: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Csr {
    pub offsets: u64,
    pub columns: u64,
    pub values: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Filter {
    pub mask_offsets: u64,
    pub mask_columns: u64,
    pub least_magnitude: u64,
    pub least_rank: u64,
    pub nan_magnitude: u64,
    pub first_row: u32,
    pub top_k: u32,
    pub by_magnitude: bool,
    pub skip_diagonal: bool,
    pub upper_triangle: bool,
    pub mask_leads: bool,
    pub needs_count: bool,
}

impl Filter {
    /// Whether any entry may be left out.
    pub fn drops(&self) -> bool {
        self.needs_count || self.top_k != u32::MAX
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Problem {
    pub a: Csr,
    pub b: Csr,
    pub out: Csr,
    pub filter: Filter,

    pub profiles: u64,
    pub lengths: u64,
    pub bins: u64,
    pub lists: u64,
    pub tile_starts: u64,
    pub tile_places: u64,
    pub pieces: u64,
    pub counters: u64,
    pub summary: u64,

    pub rows: u32,
    pub width: u32,
    pub list_capacity: u32,
    pub algorithm: u32,
    pub is_bf16: u32,
    pub merge_limit: u32,
    pub count_limit: u32,
    pub giant_terms: u32,
    pub giant_products: u32,
    pub block_bytes: [u32; BLOCK_BINS],

    pub lead_blocks: u32,
    pub list_start: u32,
    pub list_length: u32,
    pub shared_bytes: u32,
    pub max_pieces: u32,
    pub piece_products: u32,
}

const _: () = assert!(size_of::<Problem>() == 288 && size_of::<Summary>() == 96);

impl Problem {
    pub fn tiles(&self) -> u32 {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// Lays out the scratch arrays from `base`, and returns the address after them.
    pub fn place_scratch(&mut self, base: u64, has_profiles: bool) -> u64 {
        let (rows, tiles) = (u64::from(self.rows), u64::from(self.tiles()));
        let pieces = if has_profiles { MAX_PIECES * size_of::<Piece>() } else { 0 };
        let arrays = [
            (&mut self.profiles, if has_profiles { 16 * rows } else { 0 }),
            (&mut self.lengths, 4 * rows),
            (&mut self.bins, rows),
            (&mut self.lists, 2 * 4 * u64::from(self.list_capacity)),
            (&mut self.tile_starts, 8 * tiles),
            (&mut self.tile_places, 4 * BINS.len() as u64 * (tiles + 1)),
            (&mut self.pieces, pieces as u64),
        ];
        lay_out(base, arrays)
    }
}

/// Sets the addresses of arrays of these bytes, from `base` on, and returns the address after them.
pub(super) fn lay_out<const N: usize>(base: u64, arrays: [(&mut u64, u64); N]) -> u64 {
    arrays.into_iter().fold(base, |start, (array, bytes)| {
        *array = start;
        start + bytes.next_multiple_of(128)
    })
}
