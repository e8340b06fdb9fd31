//! The launches of `kernels/cuda/csr/product.cuh`. `tiles.cuh` beside it explains each field.

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{CsrPattern, Spmm};
use sparsefuse_core::{Activation, DType, Device, Element, Error, Result};
use sparsefuse_kernels::CSR;

use super::choice::{Access, MARK_SPACING, Tiling};
use super::{Matrix, THREADS, covering};
use crate::Cuda;
use crate::call::Call;
use crate::gemm::{Epilogue, Strided, extent};
use crate::launch::Launch;

const MARK_BYTES: usize = 16;
/// Columns go in several launches where their partial sums would take more.
const PARTIAL_SUM_BYTES: usize = 64 << 20;
const MOST_STRIPS: usize = u16::MAX as usize;

/// Where the tiles of a pattern may start.
pub struct SpmmPlan {
    /// The marks, and then the greatest length among them.
    marks: CudaSlice<u32>,
    longest_marked_row: usize,
}

#[repr(C)]
struct Marking {
    a: Matrix,
    marks: u64,
    longest: u64,
    count: u64,
    spacing: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Product {
    a: Matrix,
    x: Strided,
    epilogue: Epilogue,
    marks: u64,
    partial_sums: u64,
    last_mark: u64,
    tiles: u32,
    tile_items: u32,
    marks_per_tile: u32,
    longest_whole: u32,
    n: u32,
    x_pitch: u32,
    lane_bits: u32,
    planned: u32,
    is_bare: u32,
}

impl Matrix {
    fn items(&self) -> usize {
        (self.rows + self.nnz) as usize
    }
}

/// Queues a mark at every `spacing`th item and one past the end.
///
/// # Safety
/// The call may write that many marks, and `longest` unless it is 0.
unsafe fn mark(
    call: &mut Call<'_>,
    a: Matrix,
    spacing: usize,
    marks: u64,
    longest: u64,
) -> Result<()> {
    let count = a.items().div_ceil(spacing) + 1;
    let marking = Marking { a, marks, longest, count: count as u64, spacing: spacing as u64 };
    let kernel = call.kernel(&CSR, "mark_tiles")?;
    // SAFETY: the pattern is valid, and the caller vouches for the rest.
    unsafe { call.launch(kernel, covering(count, THREADS)?, &marking) }
}

pub(super) fn plan(device: &Cuda, pattern: CsrPattern<'_, Cuda>) -> Result<Option<SpmmPlan>> {
    if device.call()?.is_capturing()? {
        return Ok(None);
    }
    let bytes = MARK_BYTES * ((pattern.shape[0] + pattern.nnz).div_ceil(MARK_SPACING) + 1);
    let mut marks = device.allocate_zeroed::<u32>(bytes / 4 + 1)?;
    let mut call = device.call()?;
    let (a, address) = (Matrix::pattern(&mut call, "a", pattern)?, call.write("plan", &mut marks)?);
    // SAFETY: the buffer holds the marks and one word more.
    unsafe { mark(&mut call, a, MARK_SPACING, address, address + bytes as u64) }?;
    drop(call);
    // This wait also lets any stream use the plan, and kernels read it before their turn.
    let longest_marked_row = device.read(&marks, bytes / 4..bytes / 4 + 1)?[0] as usize;
    Ok(Some(SpmmPlan { marks, longest_marked_row }))
}

pub(super) fn multiply<'a, T: Element>(call: &mut Call<'a>, spmm: Spmm<'a, T, Cuda>) -> Result<()> {
    let Spmm { a, plan, n, x, epilogue: terms, out } = spmm;
    let out = Strided::new::<T>(call.write("out", out.memory)?, out.at);
    let (matrix, x) = (Matrix::read(call, "a", a)?, Strided::read(call, "x", &x)?);
    let is_bare = terms.activation == Activation::None
        && terms.bias.is_none()
        && terms.c.is_none()
        && terms.residual.is_none();
    let operands = Operands {
        a: matrix,
        // Idle threads load from the first row, whose values do not matter if there is none.
        x: if a.shape[1] == 0 {
            Strided { address: matrix.offsets, ..Strided::default() }
        } else {
            x
        },
        epilogue: Epilogue::new(call, &terms, out, false)?,
        is_bare,
        n,
        dtype: T::DTYPE,
    };
    operands.launch(call, plan)
}

/// A product without its types.
struct Operands {
    a: Matrix,
    x: Strided,
    epilogue: Epilogue,
    is_bare: bool,
    n: usize,
    dtype: DType,
}

impl Operands {
    fn access(&self) -> Access {
        let Self { x, epilogue: Epilogue { out, c, residual, bias, .. }, n, dtype, .. } = *self;
        let width = 16 / dtype.size();
        let mut present = [x, out, c, residual, bias].into_iter().filter(|it| it.address != 0);
        if n == 1 || x.lies_by_columns() {
            Access::Vector
        } else if n % width == 0 && present.all(|it| it.has_aligned_rows(width, dtype.size())) {
            Access::Aligned
        } else {
            Access::Strided
        }
    }

    fn launch<'a>(&self, call: &mut Call<'a>, plan: Option<&'a SpmmPlan>) -> Result<()> {
        let &Self { a, x, epilogue, n, dtype, .. } = self;
        let (access, size) = (self.access(), dtype.size());
        let multiprocessors = call.device.facts().multiprocessors as usize;
        let Tiling { lanes, strip, tile_items, longest_whole } =
            Tiling::new(access, a.items(), n, size, multiprocessors);
        let x_pitch = u32::try_from(x.row * size as u64).map_err(|_| {
            Error::Unsupported("on CUDA, the rows of x must be less than 4 GiB apart".into())
        })?;

        let tiles = a.items().div_ceil(tile_items);
        let may_split = plan.map_or(a.nnz as usize, |plan| plan.longest_marked_row) > longest_whole;
        let column_bytes = if may_split { 2 * tiles * size.max(4) } else { 0 };
        // A join's strips are at least an eighth as wide.
        let strips = (PARTIAL_SUM_BYTES / (strip * column_bytes).max(1)).clamp(1, MOST_STRIPS / 8);
        let slab = n.min(strips * strip);
        let mark_bytes = if plan.is_some() { 0 } else { MARK_BYTES * (tiles + 1) };
        let scratch = match mark_bytes + slab * column_bytes {
            0 => 0,
            bytes => call.scratch(bytes)?.data,
        };
        let (marks, spacing) = match plan {
            Some(plan) => (call.read("a", &plan.marks)?, MARK_SPACING),
            None => {
                // SAFETY: the scratch starts with room for these marks.
                unsafe { mark(call, a, tile_items, scratch, 0) }?;
                (scratch, tile_items)
            }
        };
        let whole = Product {
            a,
            x,
            epilogue,
            marks,
            partial_sums: scratch + mark_bytes as u64,
            last_mark: a.items().div_ceil(spacing) as u64,
            tiles: extent("a grid", tiles)?,
            tile_items: tile_items as u32,
            marks_per_tile: (tile_items / spacing) as u32,
            longest_whole: longest_whole as u32,
            n: 0,
            x_pitch,
            lane_bits: lanes.ilog2(),
            planned: plan.is_some().into(),
            is_bare: self.is_bare.into(),
        };
        let launch = |blocks: usize, strips: usize| Launch {
            grid: [blocks as u32, strips as u32, 1],
            dependent: true,
            ..Launch::new(0, THREADS as u32)
        };
        for first in (0..n).step_by(slab) {
            let columns = slab.min(n - first);
            let mut product = Product { n: columns as u32, ..whole };
            let Product { x, epilogue: Epilogue { out, c, residual, bias, .. }, .. } = &mut product;
            for matrix in [x, out, c, residual, bias] {
                *matrix = matrix.skipping([0, first], size);
            }
            let kernel = call.kernel(&CSR, format_args!("{}_{dtype}", access.name()))?;
            // SAFETY: the builder has checked the operands, the marks are this pattern's, and the
            // scratch holds the partial sums of a slab if any row is split.
            unsafe { call.launch(kernel, launch(tiles, columns.div_ceil(strip)), &product) }?;
            if may_split {
                let lanes = strip.min(32);
                product.lane_bits = lanes.ilog2();
                let kernel = call.kernel(&CSR, format_args!("join_{dtype}"))?;
                let launch = launch(tiles.div_ceil(THREADS / 32), columns.div_ceil(lanes));
                // SAFETY: as above.
                unsafe { call.launch(kernel, launch, &product) }?;
            }
        }
        Ok(())
    }
}
