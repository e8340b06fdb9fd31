//! Descriptions of operands for Hopper's copy engine.

use cudarc::driver::sys::{
    self, CUtensorMapDataType as DataType, CUtensorMapFloatOOBfill as Fill,
    CUtensorMapInterleave as Interleave, CUtensorMapL2promotion as Promotion,
    CUtensorMapSwizzle as Swizzle,
};
use sparsefuse_core::Result;

use super::parameters::Strided;
use crate::driver::Check;

/// A `CUtensorMap`, with the alignment that the kernels were compiled for.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct TensorMap([u64; 16]);

impl TensorMap {
    /// Whether a map can describe `rows` rows of `matrix`.
    pub fn suits(matrix: &Strided, rows: usize, size: usize) -> bool {
        let strides_fit = (matrix.row | matrix.batch) < (1 << 40) / size as u64;
        matrix.has_aligned_rows(16 / size, size) && strides_fit && (matrix.row != 0 || rows == 1)
    }

    /// Boxes of `box_rows` rows of 128 swizzled bytes. What overhangs the extents reads as zero.
    pub fn new(
        matrix: &Strided,
        extents: [usize; 3],
        size: usize,
        box_rows: usize,
    ) -> Result<Self> {
        Self::encode(
            matrix,
            extents,
            size,
            [128 / size, box_rows],
            Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        )
    }

    /// Whether [`row_class`](Self::row_class) can describe `rows` rows of 16-bit values.
    pub fn suits_row_classes(matrix: &Strided, rows: usize) -> bool {
        rows >= 8 && Self::suits(&Self::every_eighth_row(matrix, 0).0, rows, 2)
    }

    /// Every eighth row from row `class`, for `Shifted` in `hopper_formats.cuh`.
    pub fn row_class(
        matrix: &Strided,
        [batches, rows, columns]: [usize; 3],
        class: usize,
    ) -> Result<Self> {
        let (matrix, early) = Self::every_eighth_row(matrix, class);
        let extents = [batches, (rows - class).div_ceil(8), early + columns];
        Self::encode(&matrix, extents, 2, [72, 16], Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE)
    }

    /// The rows from the 16-byte boundary before each, and how many elements early that is.
    fn every_eighth_row(matrix: &Strided, class: usize) -> (Strided, usize) {
        let start = matrix.address + 2 * class as u64 * matrix.row;
        (Strided { address: start & !15, row: 8 * matrix.row, ..*matrix }, start as usize % 16 / 2)
    }

    fn encode(
        matrix: &Strided,
        [batches, rows, columns]: [usize; 3],
        size: usize,
        [box_columns, box_rows]: [usize; 2],
        swizzle: Swizzle,
    ) -> Result<Self> {
        let batches = if matrix.batch == 0 { 1 } else { batches };
        let extents = [columns, rows, batches].map(|extent| extent as u64);
        // A dimension of one still needs a valid stride.
        let strides = [matrix.row, matrix.batch].map(|stride| (stride * size as u64).max(16));
        let box_extents = [box_columns as u32, box_rows as u32, 1];
        let data_type = match size {
            2 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            // The engine rounds to TF32, where the tensor cores would truncate.
            _ => DataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        };
        let promotion = match matrix.is_line_aligned(size) {
            true => Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            false => Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        };
        let mut map = Self::default();
        // SAFETY: `map` has the size and alignment of a `CUtensorMap`, and the arrays suit rank 3.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                data_type,
                3,
                matrix.address as *mut _,
                extents.as_ptr(),
                strides.as_ptr(),
                box_extents.as_ptr(),
                [1; 3].as_ptr(),
                Interleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                promotion,
                Fill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .check()?;
        Ok(map)
    }
}
