//! The host's side of `kernels/cuda/spgemm/problem.cuh`.

/// The numeric kernel of one bin of rows.
pub(super) struct Bin {
    pub kernel: &'static str,
    pub threads: u32,
    pub rows_per_block: u32,
    /// A bitmap kernel's dynamic shared memory.
    pub shared_bytes: u32,
    /// Whether several blocks may share a row.
    pub splits: bool,
}

/// With the static part, 8 and 4 blocks fill a Hopper multiprocessor.
pub(super) const SMALL_BITMAP_BYTES: u32 = 24 << 10;
const LARGE_BITMAP_BYTES: u32 = 49 << 10;

const fn bin(kernel: &'static str, threads: u32, rows_per_block: u32) -> Bin {
    Bin { kernel, threads, rows_per_block, shared_bytes: 0, splits: false }
}

/// In the order of the kernels' `Bin`.
pub(super) const BINS: [Bin; 15] = [
    Bin { shared_bytes: LARGE_BITMAP_BYTES, splits: true, ..bin("bitmap_large", 256, 1) },
    bin("esc_windows", 256, 1),
    bin("hash_windows", 256, 1),
    Bin { shared_bytes: LARGE_BITMAP_BYTES, ..bin("bitmap_large", 256, 1) },
    Bin { shared_bytes: SMALL_BITMAP_BYTES, ..bin("bitmap_small", 128, 1) },
    bin("esc_2048", 256, 1),
    bin("esc_1024", 128, 1),
    bin("hash_256", 128, 4),
    bin("hash_128", 128, 4),
    bin("esc_512", 64, 1),
    bin("esc_wide", 128, 4),
    bin("esc_256", 128, 4),
    bin("esc_128", 128, 8),
    bin("esc_64", 128, 16),
    bin("merge", 128, 128),
];

/// Of `analyze`, `count`, `tally` and `place`.
pub(super) const SYMBOLIC_THREADS: u32 = 256;
pub(super) const TILE_ROWS: u32 = 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Summary {
    pub entries: u64,
    pub heavy_products: u64,
    pub binned: [u32; BINS.len()],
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
pub(super) struct Problem {
    pub a: Csr,
    pub b: Csr,
    pub out: Csr,
    pub least_kept: u64,

    pub profiles: u64,
    pub lengths: u64,
    pub bins: u64,
    pub lists: u64,
    pub tile_starts: u64,
    pub tile_places: u64,
    pub counters: u64,
    pub summary: u64,

    pub rows: u32,
    pub width: u32,
    pub list_capacity: u32,
    pub algorithm: u32,
    pub merge_limit: u32,
    pub warp_limit: u32,
    pub small_bitmap_bytes: u32,

    pub lead_blocks: u32,
    pub list_start: u32,
    pub list_length: u32,
    pub shared_bytes: u32,
    pub max_pieces: u32,
    pub piece_products: u32,
}

const _: () = assert!(size_of::<Problem>() == 200 && size_of::<Summary>() == 80);

impl Problem {
    pub fn tiles(&self) -> u32 {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// Lays out the scratch arrays from `base`, and returns the address after them.
    pub fn place_scratch(&mut self, base: u64) -> u64 {
        let (rows, tiles) = (u64::from(self.rows), u64::from(self.tiles()));
        let mut end = base;
        for (array, bytes) in [
            (&mut self.profiles, 16 * rows),
            (&mut self.lengths, 4 * rows),
            (&mut self.bins, rows),
            (&mut self.lists, 2 * 4 * u64::from(self.list_capacity)),
            (&mut self.tile_starts, 8 * tiles),
            (&mut self.tile_places, 4 * BINS.len() as u64 * (tiles + 1)),
        ] {
            *array = end;
            end += bytes.next_multiple_of(128);
        }
        end
    }
}
