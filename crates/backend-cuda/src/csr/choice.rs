//! Picks the kernel and the tiles of a product with a dense operand.

use super::THREADS;

/// Tiles start at multiples of this many items.
pub(super) const MARK_SPACING: usize = 64;

const WARP: usize = 32;

/// How the threads of a block read x.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Access {
    /// One column to a block.
    Vector,
    /// One column to a thread.
    Strided,
    /// 16 bytes of a row to a thread.
    Aligned,
}

impl Access {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vector => "vector",
            Self::Strided => "strided",
            Self::Aligned => "aligned",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    /// The threads that share a row.
    pub lanes: usize,
    /// The columns of a block.
    pub strip: usize,
    /// The entries and row ends of a tile.
    pub tile_items: usize,
    /// Longer rows may be split between tiles.
    pub longest_whole: usize,
}

impl Tiling {
    /// For a matrix of `items` entries and rows, and `n` columns of `size` bytes.
    pub fn new(
        access: Access,
        items: usize,
        n: usize,
        size: usize,
        multiprocessors: usize,
    ) -> Self {
        // The capacities of `product.cuh`.
        let (capacity, width, most_lanes) = match access {
            Access::Vector => (2048, 1, 1),
            Access::Strided => (1024, 1, WARP),
            Access::Aligned => (1024, 16 / size, WARP),
        };
        let lanes = (n / width).min(most_lanes).next_power_of_two();
        let strip = lanes * width;
        // A tile's set-up costs as much as hundreds of entries, so a small matrix gets one tile for
        // each block that the device holds at once. Where a block takes only eight rows at a time,
        // tiles of short rows last long, and smaller ones even that out.
        let (per_multiprocessor, least, most) = match access {
            Access::Vector => (5, 128, capacity / 8 * 7),
            _ if lanes < WARP => (4, 128, capacity / 8 * 7),
            _ => (16, 256, capacity / 2),
        };
        let tiles = (per_multiprocessor * multiprocessors).div_ceil(n.div_ceil(strip));
        let tile_items = items.div_ceil(tiles).next_multiple_of(MARK_SPACING).clamp(least, most);
        // Splitting a row costs a second launch, which is about 32 entries for each group.
        let longest_whole = (32 * THREADS / lanes).max(tile_items).min(capacity - tile_items);
        Self { lanes, strip, tile_items, longest_whole }
    }
}
