//! The launches of `kernels/cuda/spgemm/giants.cuh`, for rows that are too much for one block.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, result};
use sparsefuse_core::Result;

use super::pieces::{self, Batch, MAX_PIECES, Piece, SORT_THREADS};
use super::pipeline::Pipeline;
use super::problem::{Problem, lay_out};
use crate::driver::Check;
use crate::launch::Launch;

const DIGIT_BITS: u32 = 8;
/// Sorted items for each partial sum.
const GROUP: u64 = 256;
/// The fewest items that are worth a block.
const BLOCK_ITEMS: u32 = 2048;

/// The kernels' `Radix`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Radix {
    items: u64,
    spare: u64,
    counts: u64,
    runs: u64,
    length: u32,
    shift: u32,
}

/// The kernels' `Giants`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Parameters {
    problem: Problem,
    radix: Radix,
    pieces: u64,
    tile_products: u64,
    group_sums: u64,
    piece_count: u32,
    tiles: u32,
}

const _: () = assert!(size_of::<Parameters>() == size_of::<Problem>() + 72);

/// The giant rows of one product. Their pieces are listed at [`Problem::pieces`].
#[derive(Clone, Default)]
pub(super) struct Giants {
    batches: Arc<[Batch]>,
    /// The address of the scratch in which one batch at a time is sorted.
    pub scratch: u64,
}

impl Giants {
    /// Lays out the scratch, and returns the address after it.
    fn lay_out(&self, to: &mut Parameters, blocks: u32) -> u64 {
        let most = |of: fn(&Batch) -> u32| self.batches.iter().map(of).max().unwrap_or(0);
        let products = u64::from(most(|batch| batch.products));
        let arrays = [
            (&mut to.radix.items, 8 * products),
            (&mut to.radix.spare, 8 * products),
            (&mut to.radix.runs, 4 * (products + 2)),
            (&mut to.radix.counts, (4 << DIGIT_BITS) * u64::from(blocks)),
            (&mut to.tile_products, 4 * u64::from(most(|batch| batch.tiles))),
            (&mut to.group_sums, 8 * (products / GROUP)),
        ];
        lay_out(self.scratch, arrays)
    }
}

impl<'a> Pipeline<'a> {
    /// Counts the entries of the `count` rows that the symbolic kernels set aside. Returns false,
    /// with nothing counted, if a block for each would do better.
    pub fn count_giants(
        &mut self,
        count: usize,
        budget: usize,
        home: &'a mut Option<CudaSlice<u8>>,
    ) -> Result<bool> {
        if count > MAX_PIECES {
            return Ok(false);
        }
        let mut rows = vec![Piece::default(); count];
        self.download(&mut rows)?;
        let blocks = self.most_blocks();
        let cut = pieces::cut(rows, budget, blocks, |pieces, tiles| self.measure(pieces, tiles))?;
        let Some((pieces, batches)) = cut else { return Ok(false) };

        self.giants = Giants { batches: batches.into(), scratch: 0 };
        let bytes = self.giants.lay_out(&mut Parameters::default(), blocks);
        self.giants.scratch = self.allocate(home, bytes as usize)?;
        self.upload(&pieces)?;
        for batch in self.giants.batches.clone().iter() {
            let parameters = self.parameters(batch);
            self.sort(batch, parameters)?;
            self.launch_giants(["giants", "count_pieces"], 1, &parameters)?;
        }
        Ok(true)
    }

    /// Computes the giant rows, with the kernels for `element`.
    pub fn multiply_giants(&mut self, element: &str) -> Result<()> {
        let batches = self.giants.batches.clone();
        for batch in batches.iter() {
            let (parameters, blocks) = (self.parameters(batch), self.blocks(batch));
            // A single batch is still sorted.
            if batches.len() > 1 {
                self.sort(batch, parameters)?;
            }
            for name in ["giants_multiply", "giants_sum_groups"] {
                self.launch_giants([element, name], blocks, &parameters)?;
            }
            self.launch_giants([element, "giants_sum_runs"], 2 * blocks, &parameters)?;
            if self.problem.filter.drops() {
                let pieces = parameters.piece_count;
                self.launch_giants([element, "giants_filter"], pieces, &parameters)?;
            }
        }
        Ok(())
    }

    fn most_blocks(&self) -> u32 {
        self.call.device.facts().multiprocessors.min(SORT_THREADS)
    }

    fn blocks(&self, batch: &Batch) -> u32 {
        batch.products.div_ceil(BLOCK_ITEMS).min(self.most_blocks())
    }

    fn parameters(&self, batch: &Batch) -> Parameters {
        let mut parameters = Parameters {
            problem: self.problem,
            radix: Radix { length: batch.products, ..Radix::default() },
            pieces: self.problem.pieces + (batch.pieces.start * size_of::<Piece>()) as u64,
            piece_count: batch.pieces.len() as u32,
            tiles: batch.tiles,
            ..Parameters::default()
        };
        // Each entry is looked up in the mask.
        parameters.problem.filter.mask_leads = false;
        self.giants.lay_out(&mut parameters, self.most_blocks());
        parameters
    }

    /// Leaves the batch's products in `items`, sorted, and their runs listed.
    fn sort(&mut self, batch: &Batch, mut parameters: Parameters) -> Result<()> {
        let flip = |radix: &mut Radix| std::mem::swap(&mut radix.items, &mut radix.spare);
        let key_bits = batch.keys.next_power_of_two().ilog2();
        let (passes, blocks) = (key_bits.div_ceil(DIGIT_BITS), self.blocks(batch));
        if passes % 2 == 1 {
            flip(&mut parameters.radix);
        }
        self.launch_giants(["giants", "measure_tiles"], batch.tiles, &parameters)?;
        self.launch_giants(["giants", "list_keys"], blocks, &parameters)?;
        for pass in 0..passes {
            parameters.radix.shift = pass * DIGIT_BITS;
            self.launch_giants(["giants", "count_digits"], blocks, &parameters)?;
            self.launch_giants(["giants", "deal_by_digit"], blocks, &parameters)?;
            flip(&mut parameters.radix);
        }
        self.launch_giants(["giants", "count_runs"], blocks, &parameters)?;
        self.launch_giants(["giants", "list_runs"], blocks, &parameters)
    }

    /// Finds the products and the extreme columns of `pieces`, which have `tiles` in all.
    fn measure(&mut self, pieces: &mut [Piece], tiles: u32) -> Result<()> {
        self.upload(pieces)?;
        let parameters = Parameters {
            problem: self.problem,
            pieces: self.problem.pieces,
            piece_count: pieces.len() as u32,
            ..Parameters::default()
        };
        self.launch_giants(["giants", "measure_tiles"], tiles, &parameters)?;
        self.download(pieces)
    }

    fn launch_giants(&mut self, name: [&str; 2], blocks: u32, with: &Parameters) -> Result<()> {
        // SAFETY: `Parameters` mirrors the kernels' parameter, and the scratch holds any batch.
        unsafe { self.launch_with(name, Launch::new(blocks, SORT_THREADS), with) }
    }

    fn upload(&mut self, pieces: &[Piece]) -> Result<()> {
        let (stream, pieces) = (self.call.device.handle(), &pieces[..pieces.len().min(MAX_PIECES)]);
        // SAFETY: the scratch has room for that many. They are in pageable memory, which the driver
        // has read when it returns.
        unsafe { result::memcpy_htod_async(self.problem.pieces, pieces, stream.0) }.check()
    }

    fn download(&mut self, pieces: &mut [Piece]) -> Result<()> {
        let stream = self.call.device.handle();
        // SAFETY: they were listed there, any bytes are a piece, and the wait follows.
        unsafe { result::memcpy_dtoh_async(pieces, self.problem.pieces, stream.0) }.check()?;
        stream.synchronize()
    }
}
