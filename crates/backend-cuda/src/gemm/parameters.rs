//! The kernels' parameters. `kernels/cuda/gemm/problem.cuh` and its neighbours explain each field.

use sparsefuse_core::ops::{self, Addend, Operand, Placement};
use sparsefuse_core::{DType, Element, Result};

use super::tensor_map::TensorMap;
use crate::Cuda;
use crate::call::Call;

/// A batch of matrices on the device, with strides in elements. Address 0 marks an absent operand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Strided {
    pub address: u64,
    pub batch: u64,
    pub row: u64,
    pub column: u64,
}

impl Strided {
    pub fn new<T>(buffer: u64, at: Placement) -> Self {
        let [offset, batch, row, column] =
            [at.offset, at.batch, at.row, at.column].map(|n| n as u64);
        // An empty operand's offset may be anything, and is never used.
        let address = buffer.wrapping_add(offset.wrapping_mul(size_of::<T>() as u64));
        Self { address, batch, row, column }
    }

    /// An operand that `call` reads. Errors give its `name`.
    pub fn read<'a, T: Element>(
        call: &mut Call<'a>,
        name: &'static str,
        operand: &Operand<'a, T, Cuda>,
    ) -> Result<Self> {
        Ok(Self::new::<T>(call.read(name, operand.memory)?, operand.at))
    }

    /// As [`read`](Self::read), or absent.
    pub fn read_optional<'a, T: Element>(
        call: &mut Call<'a>,
        name: &'static str,
        operand: Option<&Operand<'a, T, Cuda>>,
    ) -> Result<Self> {
        operand.map_or(Ok(Self::default()), |operand| Self::read(call, name, operand))
    }

    /// Rows of `pitch` elements, with nothing between them.
    pub fn rows(address: u64, pitch: usize) -> Self {
        Self { address, batch: 0, row: pitch as u64, column: 1 }
    }

    /// The same matrix from a later row and column. An absent one stays absent.
    pub fn skipping(self, [row, column]: [usize; 2], size: usize) -> Self {
        let elements = row as u64 * self.row + column as u64 * self.column;
        Self {
            address: if self.address == 0 { 0 } else { self.address + elements * size as u64 },
            ..self
        }
    }

    /// Whether every row, or every column, starts on a cache line.
    pub fn is_line_aligned(&self, size: usize) -> bool {
        let steps = (self.row.max(self.column) | self.batch).wrapping_mul(size as u64);
        (self.address | steps).is_multiple_of(128)
    }

    pub fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }

    /// Whether neighbours in a column are nearer than neighbours in a row.
    pub fn lies_by_columns(&self) -> bool {
        0 < self.row && self.row < self.column
    }

    /// Whether each row is contiguous and starts on a boundary of `count` elements of `size` bytes.
    /// No access is wider than 16 bytes, so no more is asked.
    pub fn has_aligned_rows(&self, count: usize, size: usize) -> bool {
        let starts = self.address | (self.batch | self.row).wrapping_mul(size as u64);
        self.column == 1 && starts.is_multiple_of((count * size).min(16) as u64)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Epilogue {
    pub out: Strided,
    pub c: Strided,
    pub residual: Strided,
    pub bias: Strided,
    pub gating_bias: Strided,
    pub alpha: u64,
    pub beta: u64,
    pub activation: u32,
    pub plain: u32,
    pub wide_out: u32,
    pub wide_c: u32,
    pub wide_residual: u32,
}

/// The kernels read a scalar in the type of their sums.
pub(super) fn scalar(value: f64, dtype: DType) -> u64 {
    match dtype {
        DType::F64 => value.to_bits(),
        _ => (value as f32).to_bits().into(),
    }
}

impl Epilogue {
    /// Asks for every term. `wide_out` says that `out` is f32, though `T` has 16 bits.
    pub fn new<'a, T: Element>(
        call: &mut Call<'a>,
        terms: &ops::Epilogue<'a, T, Cuda>,
        out: Strided,
        wide_out: bool,
    ) -> Result<Self> {
        let bias = Strided::read_optional(call, "bias", terms.bias.as_ref())?;
        let mut addend = |name, addend: &Option<Addend<'a, T, Cuda>>| -> Result<(Strided, bool)> {
            Ok(match addend {
                Some(Addend::Output) => (out, wide_out),
                Some(Addend::Operand(operand)) => (Strided::read(call, name, operand)?, false),
                None => (Strided::default(), false),
            })
        };
        let ((c, wide_c), (residual, wide_residual)) =
            (addend("c", &terms.c)?, addend("residual", &terms.residual)?);
        Ok(Self {
            out,
            c,
            residual,
            bias,
            gating_bias: Strided::default(),
            alpha: scalar(terms.alpha, T::DTYPE),
            beta: scalar(terms.beta, T::DTYPE),
            activation: terms.activation as u32,
            plain: 0,
            wide_out: wide_out.into(),
            wide_c: wide_c.into(),
            wide_residual: wide_residual.into(),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Problem {
    pub x: Strided,
    pub weights: [Strided; 2],
    pub epilogue: Epilogue,
    pub partial_sums: u64,
    pub arrivals: u64,
    pub condition: u64,
    pub run_if: u32,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub tiles: u32,
    pub token_tiles: u32,
    pub feature_tiles: u32,
    pub band: u32,
    pub stages: u32,
    pub splits: u32,
    pub x_vectors: u32,
    pub weight_vectors: u32,
}

impl Problem {
    /// How many sets of weights there are: two in the gated form.
    pub fn sources(&self) -> usize {
        1 + usize::from(self.weights[1].address != 0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Layout {
    AlignedRows,
    Rows,
    AlignedColumns,
    Columns,
    Scattered,
    Packed,
}

#[repr(C)]
pub(super) struct WarpProblem {
    pub problem: Problem,
    pub x: Layout,
    pub weights: Layout,
    pub whole_tiles: u32,
    pub span: u32,
    pub stretch: u32,
    pub tokens: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct HopperProblem {
    pub x_map: TensorMap,
    pub weight_maps: [TensorMap; 2],
    pub out_map: TensorMap,
    pub addend_map: TensorMap,
    pub x_edge_map: TensorMap,
    pub weight_edge_maps: [TensorMap; 2],
    pub problem: Problem,
    pub steps: u32,
    pub tokens: u32,
    pub stage_bytes: u32,
    pub sharers: u32,
    pub shares_weights: u32,
    pub x_across: u32,
    pub weights_across: u32,
    pub buffers: u32,
    pub independent: u32,
    pub weights_once: u32,
    pub lead: u32,
    pub admits_early: u32,
}

/// Other Hopper kernels take only the first field, and the driver copies no more.
#[repr(C)]
pub(super) struct ShiftedProblem {
    pub hopper: HopperProblem,
    pub row_class_maps: [TensorMap; 8],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct RepackJob {
    pub from: Strided,
    pub to: u64,
    pub rows: u32,
    pub sparse: u32,
    pub across: u32,
    pub vectors: u32,
    pub end_block: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Repack {
    pub jobs: [RepackJob; 3],
    pub unsplittable: u64,
    pub k: u32,
    pub pitch: u32,
}
