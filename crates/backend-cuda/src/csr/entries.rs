//! The launches of `kernels/cuda/csr/entries.cuh`, whose structs these mirror.

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{CsrArrays, CsrPattern, CsrSum, Output, PatternBuffers, ScaleRows};
use sparsefuse_core::{Device, Element, Error, Result};
use sparsefuse_kernels::CSR;

use super::{Matrix, THREADS, covering};
use crate::Cuda;
use crate::call::Call;
use crate::gemm::Strided;

const UNION_THREADS: usize = 512;

#[derive(Default)]
#[repr(C)]
struct RowWise {
    a: Matrix,
    vector: u64,
    stride: u64,
    count: u64,
    out: u64,
    dtype: u32,
    divide: u32,
}

impl RowWise {
    fn new<T: Element>(a: Matrix, vector: Strided, count: usize) -> Self {
        let Strided { address: vector, row: stride, .. } = vector;
        Self { a, vector, stride, count: count as u64, dtype: T::DTYPE as u32, ..Self::default() }
    }
}

#[repr(C)]
struct Sum {
    terms: [Matrix; 2],
    out: Matrix,
    scales: [f64; 2],
    dtype: u32,
}

#[repr(C)]
struct Union {
    terms: [Matrix; 2],
    out: Matrix,
    before_block: u64,
    within_block: u64,
    blocks: u64,
}

pub(super) fn diagonal<'a, T: Element>(
    call: &mut Call<'a>,
    matrix: CsrArrays<'a, T, Cuda>,
    out: Output<'a, T, Cuda>,
) -> Result<()> {
    let len = matrix.shape[0].min(matrix.shape[1]);
    let out = Strided::new::<T>(call.write("out", out.memory)?, out.at);
    let parameters = RowWise::new::<T>(Matrix::read(call, "matrix", matrix)?, out, len);
    let kernel = call.kernel(&CSR, "diagonal")?;
    // SAFETY: the matrix is valid, and the output holds `len` elements.
    unsafe { call.launch(kernel, covering(len, THREADS)?, &parameters) }
}

pub(super) fn scale_rows<'a, T: Element>(
    call: &mut Call<'a>,
    ScaleRows { matrix, factors, divide }: ScaleRows<'a, T, Cuda>,
    values: &'a mut CudaSlice<T>,
) -> Result<()> {
    let factors = Strided::read(call, "factors", &factors)?;
    let parameters = RowWise {
        out: call.write("out", values)?,
        divide: divide.into(),
        ..RowWise::new::<T>(Matrix::read(call, "matrix", matrix)?, factors, matrix.nnz)
    };
    let kernel = call.kernel(&CSR, "scale")?;
    // SAFETY: the matrix is valid, with a factor for each row and an output for each entry.
    unsafe { call.launch(kernel, covering(matrix.nnz, THREADS)?, &parameters) }
}

pub(super) fn sum<'a, T: Element>(
    call: &mut Call<'a>,
    CsrSum { scales, terms: [a, b], pattern }: CsrSum<'a, T, Cuda>,
    values: &'a mut CudaSlice<T>,
) -> Result<()> {
    let terms = [Matrix::read(call, "a", a)?, Matrix::read(call, "b", b)?];
    let values = call.write("out", values)?;
    let out = Matrix { values, ..Matrix::pattern(call, "out", pattern)? };
    let parameters = Sum { terms, out, scales, dtype: T::DTYPE as u32 };
    let kernel = call.kernel(&CSR, "sum")?;
    // SAFETY: the three matrices are valid and of one shape.
    unsafe { call.launch(kernel, covering(pattern.nnz, THREADS)?, &parameters) }
}

pub(super) fn unite(
    device: &Cuda,
    [a, b]: [CsrPattern<'_, Cuda>; 2],
) -> Result<PatternBuffers<Cuda>> {
    let (rows, blocks) = (a.shape[0], (b.nnz + 1).div_ceil(UNION_THREADS));
    if device.handle().is_capturing()? {
        return Err(Error::Unsupported("finding the pattern of a sum in a graph capture".into()));
    }
    let mut before_block = device.allocate::<u64>(blocks + 1)?;
    let mut within_block = device.allocate::<u8>(2 * blocks * UNION_THREADS)?;
    let mut call = device.call()?;
    let mut union = Union {
        terms: [Matrix::pattern(&mut call, "a", a)?, Matrix::pattern(&mut call, "b", b)?],
        out: Matrix::default(),
        before_block: call.write("scratch", &mut before_block)?,
        within_block: call.write("scratch", &mut within_block)?,
        blocks: blocks as u64,
    };
    for (name, items) in [("union_count", b.nnz + 1), ("union_total", 1)] {
        let kernel = call.kernel(&CSR, name)?;
        // SAFETY: the patterns are valid and of one shape, and the scratch suits this grid.
        unsafe { call.launch(kernel, covering(items, UNION_THREADS)?, &union) }?;
    }
    drop(call);

    let nnz = a.nnz + device.read(&before_block, blocks..blocks + 1)?[0] as usize;
    let (mut offsets, mut columns) = (device.allocate(rows + 1)?, device.allocate(nnz)?);
    let mut call = device.call()?;
    union.terms = [Matrix::pattern(&mut call, "a", a)?, Matrix::pattern(&mut call, "b", b)?];
    union.before_block = call.read("scratch", &before_block)?;
    union.within_block = call.read("scratch", &within_block)?;
    union.out.offsets = call.write("out", &mut offsets)?;
    union.out.columns = call.write("out", &mut columns)?;
    let kernel = call.kernel(&CSR, "union_merge")?;
    let items = a.nnz.max(b.nnz).max(rows + 1);
    // SAFETY: as above, and the result has room for the entries that were counted.
    unsafe { call.launch(kernel, covering(items, UNION_THREADS)?, &union) }?;
    drop(call);
    Ok(PatternBuffers { nnz, offsets, columns })
}
