//! CSR × CSR: the launches of `kernels/cuda/spgemm.cu`, with one wait for the result's size.

mod mailbox;
mod problem;

use std::fmt::Display;

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Filter, Spgemm, SpgemmOps, Transposed,
};
use sparsefuse_core::{Algorithm, DType, Device, Element, Error, Result};
use sparsefuse_kernels::SPGEMM;
use sparsefuse_ops_sparse::schedule::least_kept_magnitude;

pub(crate) use self::mailbox::Mailbox;
use self::problem::{BINS, Csr, Problem, SMALL_BITMAP_BYTES, SYMBOLIC_THREADS, Summary};
use crate::Cuda;
use crate::call::Call;
use crate::launch::Launch;

fn check_filter(filter: &Filter<'_, Cuda>) -> Result<()> {
    if filter.by_place() || filter.keep_above.is_some() || filter.top_k.is_some() {
        return Err(Error::Unsupported("this SpGEMM filter on this backend".into()));
    }
    Ok(())
}

impl SpgemmOps for Cuda {
    type SpgemmPlan = ();

    fn plan_spgemm<T: Element>(
        &self,
        _: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
    ) -> Result<()> {
        Err(Error::Unsupported("SpGEMM plans on this backend".into()))
    }

    fn refill_spgemm<T: Element>(
        &self,
        _: &mut (),
        _: Spgemm<'_, T, Self>,
        _: CsrPattern<'_, Self>,
        _: &mut Self::Memory<T>,
    ) -> Result<()> {
        Err(Error::Unsupported("SpGEMM plans on this backend".into()))
    }

    fn transpose_pattern(&self, _: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        Err(Error::Unsupported("CSR transposes on this backend".into()))
    }

    fn gather<T: Element>(
        &self,
        _: &Self::Memory<T>,
        _: &Self::Memory<u64>,
        _: &mut Self::Memory<T>,
        _: usize,
    ) -> Result<()> {
        Err(Error::Unsupported("CSR transposes on this backend".into()))
    }

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        check_filter(&call.filter)?;
        let mut scratch = None;
        Product::start(self, &call, &mut scratch)?
            .map_or(Ok(0), |mut product| Ok(product.summary()?.entries))
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        check_filter(&call.filter)?;
        let rows = call.a.shape[0];
        let (mut scratch, mut offsets, mut columns, mut values) = (None, None, None, None);
        let mut nnz = 0;
        if let Some(mut product) = Product::start(self, &call, &mut scratch)? {
            // While the device counts. An error waits for the count, which writes to the mailbox.
            let placed = product.allocate(&mut offsets, rows + 1).and_then(|at| product.place(at));
            let mut summary = product.summary()?;
            placed?;
            if product.problem.least_kept != 0 {
                // A first run only counts what stays, so the unfiltered product is never stored.
                product.multiply(T::DTYPE, &summary)?;
                product.tally()?;
                let placed = product.place(product.problem.out.offsets);
                summary = product.summary()?;
                placed?;
            }
            nnz = usize::try_from(summary.entries).unwrap_or(usize::MAX);
            product.problem.out.columns = product.allocate(&mut columns, nnz)?;
            product.problem.out.values = product.allocate(&mut values, nnz)?;
            product.multiply(T::DTYPE, &summary)?;
        }
        Ok(CsrBuffers {
            nnz,
            offsets: offsets.map_or_else(|| self.allocate_zeroed(rows + 1), Ok)?,
            columns: columns.map_or_else(|| self.allocate(0), Ok)?,
            values: values.map_or_else(|| self.allocate(0), Ok)?,
        })
    }
}

/// A product under way.
struct Product<'a> {
    call: Call<'a>,
    problem: Problem,
}

impl<'a> Product<'a> {
    /// Queues the symbolic phase, unless an operand has no entries.
    fn start<T: Element>(
        device: &'a Cuda,
        operands: &Spgemm<'a, T, Cuda>,
        scratch: &'a mut Option<CudaSlice<u8>>,
    ) -> Result<Option<Self>> {
        let &Spgemm { a, b, algorithm, filter: Filter { drop_tolerance, .. }, .. } = operands;
        let mut call = device.call()?;
        if call.is_capturing()? {
            return Err(Error::Unsupported(
                "SpGEMM in a graph capture: it waits for the result's size".into(),
            ));
        }
        let mut addresses = |operand, matrix: CsrArrays<'a, T, Cuda>| -> Result<Csr> {
            Ok(Csr {
                offsets: call.read(operand, matrix.offsets)?,
                columns: call.read(operand, matrix.columns)?,
                values: call.read(operand, matrix.values)?,
            })
        };
        let problem = Problem {
            a: addresses("a", a)?,
            b: addresses("b", b)?,
            least_kept: least_kept_magnitude::<T>(drop_tolerance),
            rows: a.shape[0] as u32,
            width: b.shape[1] as u32,
            list_capacity: a.shape[0].min(a.nnz) as u32,
            algorithm: match algorithm {
                Algorithm::Auto => 0,
                Algorithm::Esc => 1,
                Algorithm::Hash => 2,
            },
            merge_limit: if u32::try_from(b.nnz).is_ok() { 64 } else { 0 },
            // One warp's row must stay a small part of the whole, for which a's size stands in.
            warp_limit: (a.nnz / 128).clamp(1024, 16384) as u32,
            small_bitmap_bytes: SMALL_BITMAP_BYTES,
            ..Problem::default()
        };
        if a.nnz == 0 || b.nnz == 0 {
            return Ok(None);
        }
        let mut product = Self { call, problem };
        product.count(scratch)?;
        Ok(Some(product))
    }

    fn allocate<P: sparsefuse_core::Plain>(
        &mut self,
        home: &'a mut Option<CudaSlice<P>>,
        len: usize,
    ) -> Result<u64> {
        let buffer = home.insert(self.call.device.allocate(len)?);
        self.call.write("result", buffer)
    }

    fn launch(&mut self, name: impl Display, launch: Launch) -> Result<()> {
        let kernel = self.call.kernel(&SPGEMM, name)?;
        // SAFETY: `Problem` mirrors the kernels' parameter. The operands are valid CSR, the scratch
        // is laid out for their rows, and the result has the size that the symbolic phase found.
        unsafe { self.call.launch(kernel, launch, &self.problem) }
    }

    /// Launches a kernel that starts by waiting for the one before it.
    fn symbolic(&mut self, name: &str, blocks: u32) -> Result<()> {
        self.launch(name, Launch { dependent: true, ..Launch::new(blocks, SYMBOLIC_THREADS) })
    }

    /// Finds every row's length and bin.
    fn count(&mut self, scratch: &'a mut Option<CudaSlice<u8>>) -> Result<()> {
        let bytes = self.problem.place_scratch(0);
        let base = self.allocate(scratch, bytes as usize)?;
        self.problem.place_scratch(base);
        self.problem.counters = self.call.scratch(0)?.counters;
        // Only `tally` leaves the counters zero, so nothing may fail to load on the way to it.
        self.call.kernel(&SPGEMM, "spgemm_count")?;
        self.call.kernel(&SPGEMM, "spgemm_tally")?;
        self.mailbox()?;

        let Problem { rows, list_capacity, .. } = self.problem;
        let warps = SYMBOLIC_THREADS / 32;
        let wave = 5 * self.call.device.facts().multiprocessors;
        self.problem.lead_blocks = (rows / warps + 1).min(wave / 2);
        self.symbolic(
            "spgemm_analyze",
            self.problem.lead_blocks + rows.div_ceil(SYMBOLIC_THREADS),
        )?;
        self.problem.lead_blocks = list_capacity.min(wave);
        let light_blocks = list_capacity.div_ceil(warps).min(2 * wave);
        self.symbolic("spgemm_count", self.problem.lead_blocks + light_blocks)?;
        self.tally()
    }

    fn mailbox(&mut self) -> Result<&mut Mailbox> {
        let slot = &mut self.call.state.mailbox;
        let mailbox = slot.take().map_or_else(Mailbox::new, Ok)?;
        Ok(slot.insert(mailbox))
    }

    /// Has the device total the rows' lengths and bins for [`Self::summary`].
    fn tally(&mut self) -> Result<()> {
        self.problem.summary = self.mailbox()?.open();
        self.symbolic("spgemm_tally", self.problem.tiles())
    }

    fn summary(&mut self) -> Result<Summary> {
        let stream = self.call.device.handle();
        self.mailbox()?.receive(stream)
    }

    /// Writes the result's offsets and lists the rows by bin.
    fn place(&mut self, offsets: u64) -> Result<()> {
        self.problem.out.offsets = offsets;
        self.symbolic("spgemm_place", self.problem.tiles())
    }

    /// Runs the numeric kernel of each bin. All but the first start beside the one before.
    fn multiply(&mut self, dtype: DType, summary: &Summary) -> Result<()> {
        // About as many large blocks as run at once. None should have more than its share.
        let wave = 4 * self.call.device.facts().multiprocessors;
        let share = summary.heavy_products / u64::from(wave);
        self.problem.piece_products = share.clamp(8192, u32::MAX.into()) as u32;
        self.problem.list_start = 0;
        for (bin, rows) in BINS.iter().zip(summary.binned).filter(|&(_, rows)| rows > 0) {
            // With a filter, a piece cannot know where its entries start.
            let splits = bin.splits && self.problem.least_kept == 0;
            let pieces = if splits { (16 * wave / rows).clamp(1, 32) } else { 1 };
            self.problem.max_pieces = pieces;
            self.problem.list_length = rows;
            self.problem.shared_bytes = bin.shared_bytes;
            let launch = Launch {
                shared_bytes: bin.shared_bytes,
                dependent: self.problem.list_start > 0,
                ..Launch::new(rows.div_ceil(bin.rows_per_block) * pieces, bin.threads)
            };
            self.launch(format_args!("{}_{dtype}", bin.kernel), launch)?;
            self.problem.list_start += rows;
        }
        Ok(())
    }
}
