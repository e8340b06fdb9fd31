use std::borrow::Borrow;
use std::fmt;

use sparsefuse_core::ops::{CsrArrays, CsrBuffers};
use sparsefuse_core::{Device, Element, Error, Result};

use crate::CsrMatrix;
use crate::csr_matrix::{check_pattern, check_shape};

/// A CSR matrix that owns its device memory.
pub struct Csr<T: Element, D: Device> {
    pub(crate) device: D,
    pub(crate) shape: [usize; 2],
    pub(crate) buffers: CsrBuffers<T, D>,
}

impl<T: Element, D: Device> Csr<T, D> {
    pub(crate) fn upload(device: &D, matrix: &CsrMatrix<T>) -> Result<Self> {
        let buffers = CsrBuffers {
            nnz: matrix.nnz(),
            offsets: device.buffer_from(matrix.offsets())?,
            columns: device.buffer_from(matrix.columns())?,
            values: device.buffer_from(matrix.values())?,
        };
        Ok(Self { device: device.clone(), shape: matrix.shape(), buffers })
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The number of stored entries.
    pub fn nnz(&self) -> usize {
        self.buffers.nnz
    }

    /// The device memory that starts with the `rows + 1` offsets.
    pub fn offsets(&self) -> &D::Memory<u64> {
        self.buffers.offsets.borrow()
    }

    /// The device memory that starts with the [`nnz`](Self::nnz) columns.
    pub fn columns(&self) -> &D::Memory<u32> {
        self.buffers.columns.borrow()
    }

    /// The device memory that starts with the [`nnz`](Self::nnz) values.
    pub fn values(&self) -> &D::Memory<T> {
        self.buffers.values.borrow()
    }

    /// The matrix as an operand. `&matrix` converts to the same.
    pub fn view(&self) -> CsrView<'_, T, D> {
        CsrView(CsrArrays {
            shape: self.shape,
            nnz: self.nnz(),
            offsets: self.offsets(),
            columns: self.columns(),
            values: self.values(),
        })
    }

    /// Waits for the device and copies the matrix to the host.
    pub fn to_host(&self) -> Result<CsrMatrix<T>> {
        Ok(CsrMatrix {
            shape: self.shape,
            offsets: self.device.download(self.offsets(), self.shape[0] + 1)?,
            columns: self.device.download(self.columns(), self.nnz())?,
            values: self.device.download(self.values(), self.nnz())?,
        })
    }
}

impl<T: Element, D: Device> fmt::Debug for Csr<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Csr<{}>{:?} with {} entries on {}",
            T::DTYPE,
            self.shape,
            self.nnz(),
            self.device.name()
        )
    }
}

/// A CSR operand: borrowed device arrays that have been checked.
pub struct CsrView<'a, T: Element, D: Device>(pub(crate) CsrArrays<'a, T, D>);

impl<'a, T: Element, D: Device> CsrView<'a, T, D> {
    pub(crate) fn new(
        device: &D,
        shape: [usize; 2],
        offsets: &'a D::Memory<u64>,
        columns: &'a D::Memory<u32>,
        values: &'a D::Memory<T>,
    ) -> Result<Self> {
        check_shape(shape)?;
        let host_offsets = device.read(offsets, 0..D::capacity(offsets).min(shape[0] + 1))?;
        let claimed = host_offsets.last().map_or(0, |&end| end);
        let nnz = claimed.min(D::capacity(columns) as u64) as usize;
        if let Some(row) = check_pattern(shape, &host_offsets, &device.read(columns, 0..nnz)?)? {
            let expected = "rising columns in borrowed arrays; CsrMatrix::new sorts and sums";
            return Err(Error::invalid(
                "columns",
                format_args!("row {row} unsorted or with repeats"),
                expected,
            ));
        }
        if D::capacity(values) < nnz {
            return Err(Error::invalid(
                "values",
                format_args!("{} elements", D::capacity(values)),
                nnz,
            ));
        }
        Ok(Self(CsrArrays { shape, nnz, offsets, columns, values }))
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape
    }

    /// The number of stored entries.
    pub fn nnz(&self) -> usize {
        self.0.nnz
    }
}

impl<T: Element, D: Device> Clone for CsrView<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Element, D: Device> Copy for CsrView<'_, T, D> {}

impl<T: Element, D: Device> fmt::Debug for CsrView<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CsrView<{}>{:?} with {} entries", T::DTYPE, self.shape(), self.nnz())
    }
}

impl<'a, T: Element, D: Device> From<&'a Csr<T, D>> for CsrView<'a, T, D> {
    fn from(matrix: &'a Csr<T, D>) -> Self {
        matrix.view()
    }
}

impl<'a, T: Element, D: Device> From<&CsrView<'a, T, D>> for CsrView<'a, T, D> {
    fn from(view: &Self) -> Self {
        *view
    }
}
