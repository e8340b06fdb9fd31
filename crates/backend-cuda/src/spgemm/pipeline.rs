//! The launches that products, plans and transposes are made of.

use cudarc::driver::CudaSlice;
use sparsefuse_core::{Device, Error, Plain, Result};
use sparsefuse_kernels::SPGEMM;

use super::choice::{self, Run};
use super::giants::Giants;
use super::mailbox::Mailbox;
use super::problem::{BINS, BLOCK_BINS, Problem, SYMBOLIC_THREADS, Summary, TILE_THREADS};
use crate::call::Call;
use crate::launch::Launch;

pub(super) struct Pipeline<'a> {
    pub call: Call<'a>,
    pub problem: Problem,
    pub giants: Giants,
    /// Whether the next kernel may start beside the last. The first may not, since it reads its
    /// operands through the read-only cache.
    overlaps: bool,
}

impl<'a> Pipeline<'a> {
    pub fn new(call: Call<'a>, problem: Problem) -> Self {
        Self { call, problem, giants: Giants::default(), overlaps: false }
    }

    /// Allocates a buffer that outlives the call, and returns its address.
    pub fn allocate<P: Plain>(
        &mut self,
        home: &'a mut Option<CudaSlice<P>>,
        len: usize,
    ) -> Result<u64> {
        let buffer = home.insert(self.call.device.allocate(len)?);
        self.call.write("result", buffer)
    }

    /// Readies all that [`Self::tally`] needs, so that nothing fails on the way to it: only that
    /// kernel leaves the counters zero.
    pub fn prepare(
        &mut self,
        scratch: &'a mut Option<CudaSlice<u8>>,
        has_profiles: bool,
    ) -> Result<()> {
        if self.call.is_capturing()? {
            let reason =
                "a sparse result in a graph capture: its size takes a wait. Capture a plan";
            return Err(Error::Unsupported(reason.into()));
        }
        let bytes = self.problem.place_scratch(0, has_profiles);
        let base = self.allocate(scratch, bytes as usize)?;
        self.problem.place_scratch(base, has_profiles);
        self.problem.counters = self.call.scratch(0)?.counters;
        self.call.kernel(&SPGEMM, "spgemm_count")?;
        self.call.kernel(&SPGEMM, "spgemm_tally")?;
        self.mailbox().map(drop)
    }

    fn mailbox(&mut self) -> Result<&mut Mailbox> {
        let slot = &mut self.call.state.mailbox;
        let mailbox = slot.take().map_or_else(Mailbox::new, Ok)?;
        Ok(slot.insert(mailbox))
    }

    pub fn launch(&mut self, name: [&str; 2], launch: Launch) -> Result<()> {
        // SAFETY: `Problem` mirrors the kernels' parameter. The operands are valid CSR, the scratch
        // is laid out for their rows, and the result has the size that the symbolic phase found.
        unsafe { self.launch_with(name, launch, &{ self.problem }) }
    }

    /// # Safety
    /// As for [`Call::launch`].
    pub unsafe fn launch_with<P>(
        &mut self,
        [family, name]: [&str; 2],
        launch: Launch,
        parameters: &P,
    ) -> Result<()> {
        let kernel = self.call.kernel(&SPGEMM, format_args!("{family}_{name}"))?;
        let launch = Launch { dependent: std::mem::replace(&mut self.overlaps, true), ..launch };
        // SAFETY: as the caller promises.
        unsafe { self.call.launch(kernel, launch, parameters) }
    }

    /// Launches a kernel that starts by waiting for the one before it.
    pub fn symbolic(&mut self, name: &str, blocks: u32) -> Result<()> {
        self.launch(["spgemm", name], Launch::new(blocks, SYMBOLIC_THREADS))
    }

    /// Finds every row's entries, or a bound on them if there are filters.
    pub fn count(&mut self) -> Result<()> {
        let Problem { rows, list_capacity, .. } = self.problem;
        let warps = SYMBOLIC_THREADS / 32;
        let wave = 5 * self.call.device.facts().multiprocessors;
        self.problem.lead_blocks = (rows / warps + 1).min(wave / 2);
        self.symbolic("analyze", self.problem.lead_blocks + rows.div_ceil(SYMBOLIC_THREADS))?;
        if self.problem.filter.mask_leads {
            return Ok(());
        }
        self.problem.lead_blocks = list_capacity.min(wave);
        let light_blocks = list_capacity.div_ceil(warps).min(2 * wave);
        self.symbolic("count", self.problem.lead_blocks + light_blocks)
    }

    /// Totals the rows' lengths and bins, and waits for the totals. `meanwhile` queues more work.
    pub fn tally(&mut self, meanwhile: impl FnOnce(&mut Self) -> Result<()>) -> Result<Summary> {
        self.problem.summary = self.mailbox()?.open();
        self.launch(["spgemm", "tally"], Launch::new(self.problem.tiles(), TILE_THREADS))?;
        // Even an error waits, since the kernel will write to the mailbox.
        let queued = meanwhile(self);
        let stream = self.call.device.handle();
        let summary = self.mailbox()?.receive(stream)?;
        queued.map(|()| summary)
    }

    /// The first tally of a product, which also settles the rows that were set aside as giants.
    pub fn first_tally(
        &mut self,
        budget: usize,
        home: &'a mut Option<CudaSlice<u8>>,
        meanwhile: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Summary> {
        let first = self.tally(meanwhile)?;
        if first.giants == 0 {
            return Ok(first);
        }
        if !self.count_giants(first.giants as usize, budget, home)? {
            (self.problem.giant_terms, self.problem.giant_products) = (u32::MAX, u32::MAX);
            self.count()?;
        }
        let second = self.tally(Self::place)?;
        Ok(Summary { products: first.products.max(second.products), ..second })
    }

    /// Lists the rows by bin, and writes the result's offsets if it has any.
    pub fn place(&mut self) -> Result<()> {
        self.launch(["spgemm", "place"], Launch::new(self.problem.tiles(), TILE_THREADS))
    }

    /// Calls `launch` for each run of bins, with the problem set to its rows. The kernels overlap
    /// each other, but not what came before.
    pub fn for_each_run(
        &mut self,
        summary: &Summary,
        mut launch: impl FnMut(&mut Self, Run, Launch) -> Result<()>,
    ) -> Result<()> {
        self.overlaps = false;
        for run in choice::runs(summary.binned, self.problem.width, self.call.device.facts()) {
            let bin = BINS[run.bin];
            (self.problem.list_start, self.problem.list_length) = (run.start, run.rows);
            launch(self, run, Launch::new(run.rows.div_ceil(bin.rows_per_block), bin.threads))?;
        }
        Ok(())
    }

    /// Runs the numeric kernels for `element`.
    pub fn multiply(&mut self, element: &str, summary: &Summary) -> Result<()> {
        let multiprocessors = self.call.device.facts().multiprocessors;
        // No block should have much more than a multiprocessor's share of the products.
        let share = summary.products / u64::from(2 * multiprocessors);
        self.problem.piece_products = share.clamp(8192, u32::MAX.into()) as u32;
        self.multiply_giants(element)?;
        let filter = self.problem.filter;
        // With a filter, a piece of a row cannot know where its entries start.
        let may_split = !filter.drops();
        self.for_each_run(summary, |this, run, mut launch| {
            let splits = run.bin == 0 && may_split;
            this.problem.max_pieces =
                if splits { (16 * multiprocessors / run.rows).clamp(1, 32) } else { 1 };
            this.problem.shared_bytes =
                this.problem.block_bytes.get(run.bin).map_or(0, |&bytes| bytes);
            launch.grid[0] *= this.problem.max_pieces;
            launch.shared_bytes = this.problem.shared_bytes;
            let is_masked = filter.mask_leads && run.bin < BLOCK_BINS;
            this.launch([element, if is_masked { "masked" } else { BINS[run.bin].kernel }], launch)
        })
    }
}
