//! The dispatches of `csr/entries.wgsl`.

use std::ops::Range;

use sparsefuse_core::ops::{
    CsrArrays, CsrBuffers, CsrPattern, Filter, PatternBuffers, Spgemm, SpgemmOps,
};
use sparsefuse_core::{Algorithm, DType, Result};
use sparsefuse_shaders::Shader;

use super::entry_windows;
use crate::Wgpu;
use crate::capabilities::sum_size;
use crate::commands::{Dispatch, Window};
use crate::device::Gpu;
use crate::gemm::scalar_words;
use crate::spgemm::{Csr, check_entries, offsets_window};
use crate::strided::{Strided, blocks, excess};
use crate::transfer::pieces;

const UNION_SCRATCH_BYTES: usize = 64 << 20;

/// `Params` of the shader, after `groups`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Params {
    lead: u32,
    rows: u32,
    window: [u32; 2],
    first_row: u32,
    term_window: [u32; 2],
    vector: [u32; 4],
    scale: [u32; 2],
    is_first: u32,
    is_last: u32,
}

/// One dispatch on some rows.
struct Step<'a> {
    dispatch: Dispatch<'a>,
    rows: Range<usize>,
    size: usize,
    params: Params,
}

impl<'a> Step<'a> {
    fn new(gpu: &'a Gpu, dtype: DType, name: &'static str, rows: &Range<usize>) -> Result<Self> {
        let size = dtype.size();
        let dispatch = gpu.dispatch(Shader::CsrEntries, &gpu.can.element(dtype)?);
        let params =
            Params { rows: rows.len() as u32, first_row: rows.start as u32, ..Params::default() };
        Ok(Self {
            dispatch: dispatch.with(name, 1).with("HALF_OUT", size == 2),
            rows: rows.clone(),
            size,
            params,
        })
    }

    fn bind(self, bind: impl FnOnce(Dispatch<'a>) -> Dispatch<'a>) -> Self {
        Self { dispatch: bind(self.dispatch), ..self }
    }

    /// Binds offsets to `slot`, and columns to the next.
    fn pattern(mut self, slot: u32, matrix: Csr<'a>, window: &Range<usize>) -> Self {
        let offsets;
        (offsets, self.params.lead) = offsets_window(matrix.offsets, &self.rows);
        let columns = Window::of(matrix.columns, 4, window.clone());
        self.bind(|dispatch| dispatch.read(slot, offsets).read(slot + 1, columns))
    }

    /// Each thread takes one entry of `window`, and writes its place in `values`.
    fn visiting(
        mut self,
        matrix: Csr<'a>,
        window: &Range<usize>,
        values: &'a wgpu::Buffer,
    ) -> Self {
        self.params.window = [window.start as u32, window.len() as u32];
        let values = Window::of(values, self.size, window.clone());
        self.pattern(1, matrix, window).bind(|dispatch| dispatch.write(8, values))
    }

    fn looking_up(mut self, matrix: Csr<'a>, window: &Range<usize>) -> Self {
        self.params.term_window = [window.start as u32, window.len() as u32];
        let values = Window::of(matrix.values, self.size, window.clone());
        self.pattern(4, matrix, window).bind(|dispatch| dispatch.read(3, values))
    }

    /// The window of the rows' elements of `vector`.
    fn vector(&mut self, vector: Strided<'a>) -> Window<'a> {
        let window;
        (window, self.params.vector) =
            vector.from([0, self.rows.start, 0]).bind([1, self.rows.len(), 1]);
        window
    }

    fn run(self, items: usize) -> Result<()> {
        self.dispatch.run_items(items, bytemuck::cast_slice(&[self.params]))
    }
}

/// `rows` in parts whose offsets, and elements of `vector`, fit a binding.
fn row_windows(gpu: &Gpu, rows: usize, vector: Strided<'_>) -> impl Iterator<Item = Range<usize>> {
    let can = &gpu.can;
    let overflow =
        move |step| excess(step, can.window_len(8)).or(vector.overflow(step, can.binding_bytes));
    blocks([1, rows, 1], overflow).map(|([_, first, _], [_, rows, _])| first..first + rows)
}

pub(super) fn diagonal(
    gpu: &Gpu,
    dtype: DType,
    matrix: Csr<'_>,
    out: Strided<'_>,
    len: usize,
) -> Result<()> {
    for rows in row_windows(gpu, len, out) {
        for window in entry_windows(gpu, matrix.nnz) {
            let mut step = Step::new(gpu, dtype, "DIAGONAL", &rows)?.looking_up(matrix, &window);
            step.params.is_first = (window.start == 0).into();
            let out = step.vector(out);
            step.bind(|dispatch| dispatch.write(8, out)).run(rows.len())?;
        }
    }
    Ok(())
}

pub(super) fn scale_rows(
    gpu: &Gpu,
    dtype: DType,
    matrix: Csr<'_>,
    factors: Strided<'_>,
    divide: bool,
    out: &wgpu::Buffer,
) -> Result<()> {
    for rows in row_windows(gpu, matrix.rows, factors) {
        for window in entry_windows(gpu, matrix.nnz) {
            let mut step = Step::new(gpu, dtype, "SCALE", &rows)?.visiting(matrix, &window, out);
            let (factors, values) =
                (step.vector(factors), Window::of(matrix.values, dtype.size(), window.clone()));
            step.bind(|dispatch| dispatch.with("DIVIDE", divide).read(3, values).read(6, factors))
                .run(window.len())?;
        }
    }
    Ok(())
}

pub(super) fn sum(
    gpu: &Gpu,
    dtype: DType,
    scales: [f64; 2],
    terms: [Csr<'_>; 2],
    out: Csr<'_>,
) -> Result<()> {
    let parts = |term: usize| entry_windows(gpu, terms[term].nnz).map(move |part| (term, part));
    for window in entry_windows(gpu, out.nnz) {
        let scratch = gpu.allocate(window.len() * sum_size(dtype))?;
        let sums = Window::of(&scratch, sum_size(dtype), 0..window.len());
        for rows in pieces(0..out.rows, gpu.can.window_len(8)) {
            for (term, part) in parts(0).chain(parts(1)) {
                let step = Step::new(gpu, dtype, "SUM", &rows)?.visiting(out, &window, out.values);
                let mut step = step.looking_up(terms[term], &part);
                step.params.scale = scalar_words(dtype, scales[term]);
                step.params.is_first = (term == 0 && part.start == 0).into();
                step.params.is_last = (term == 1 && part.end == terms[1].nnz).into();
                step.bind(|dispatch| dispatch.write(6, sums)).run(window.len())?;
            }
        }
    }
    Ok(())
}

/// The pattern of `[I I]` times `a` stacked on `b`. SpGEMM copes with rows and arrays of any size.
pub(super) fn unite(
    device: &Wgpu,
    a: CsrPattern<'_, Wgpu>,
    b: CsrPattern<'_, Wgpu>,
) -> Result<PatternBuffers<Wgpu>> {
    let (gpu, [rows, width], nnz) = (&*device.0, a.shape, a.nnz + b.nnz);
    check_entries("the pair of terms", nnz.max(2 * rows) as u64)?;
    let (offsets, columns) = (gpu.allocate(8 * (2 * rows + 1))?, gpu.allocate(4 * nnz)?);
    let (pair_offsets, pair_columns) =
        (gpu.allocate(8 * (rows + 1))?, gpu.allocate(8 * (rows + 1))?);
    let values = gpu.allocate_zeroed(4 * nnz.max(2 * rows))?;
    gpu.copy_bytes(a.offsets, 0..8 * rows, &offsets, 0)?;
    gpu.copy_bytes(a.columns, 0..4 * a.nnz, &columns, 0)?;
    gpu.copy_bytes(b.columns, 0..4 * b.nnz, &columns, 4 * a.nnz)?;
    for part in pieces(0..rows + 1, gpu.can.window_len(8)) {
        let mut step = Step::new(gpu, DType::F32, "STACK", &part)?;
        let (lower, lead) =
            Window::around(&offsets, 8 * (rows + part.start)..8 * (rows + part.end));
        (step.params.lead, step.params.term_window) =
            (lead as u32 / 8, [rows as u32, a.nnz as u32]);
        let [given, starts, pairs] =
            [b.offsets, &pair_offsets, &pair_columns].map(|it| Window::of(it, 8, part.clone()));
        step.bind(|dispatch| {
            dispatch.read(1, given).write(6, lower).write(7, starts).write(9, pairs)
        })
        .run(part.len())?;
    }
    let arrays =
        |shape, nnz, offsets, columns| CsrArrays { shape, nnz, offsets, columns, values: &*values };
    let CsrBuffers { nnz, offsets, columns, .. } = device.launch_spgemm::<f32>(Spgemm {
        a: arrays([rows, 2 * rows], 2 * rows, &*pair_offsets, &*pair_columns),
        b: arrays([2 * rows, width], nnz, &*offsets, &*columns),
        algorithm: Algorithm::Auto,
        filter: Filter::NONE,
        scratch_budget: UNION_SCRATCH_BYTES,
    })?;
    Ok(PatternBuffers { nnz, offsets, columns })
}
