use std::borrow::{Borrow, BorrowMut};
use std::fmt;
use std::sync::Arc;

use sparsefuse_core::ops::{CsrArrays, CsrBuffers, CsrPattern, Gather, SpgemmOps};
use sparsefuse_core::{Device, Element, Error, Result};

use crate::CsrMatrix;
use crate::csr_matrix::{check_pattern, check_shape};
use crate::pattern::{Identity, Pattern, PatternView, Transpose, copy_of};

/// A CSR matrix that owns its device memory.
pub struct Csr<T: Element, D: Device> {
    pub(crate) device: D,
    pub(crate) pattern: Arc<Pattern<D>>,
    pub(crate) values: D::Buffer<T>,
}

impl<T: Element, D: Device> Csr<T, D> {
    pub(crate) fn new(device: &D, shape: [usize; 2], buffers: CsrBuffers<T, D>) -> Self {
        let CsrBuffers { nnz, offsets, columns, values } = buffers;
        Self { device: device.clone(), pattern: Pattern::new(shape, nnz, offsets, columns), values }
    }

    /// A matrix of unspecified values.
    pub(crate) fn allocate(device: &D, pattern: Arc<Pattern<D>>) -> Result<Self> {
        Ok(Self { device: device.clone(), values: device.allocate(pattern.nnz)?, pattern })
    }

    pub(crate) fn upload(device: &D, matrix: &CsrMatrix<T>) -> Result<Self> {
        let buffers = CsrBuffers {
            nnz: matrix.nnz(),
            offsets: device.buffer_from(matrix.offsets())?,
            columns: device.buffer_from(matrix.columns())?,
            values: device.buffer_from(matrix.values())?,
        };
        Ok(Self::new(device, matrix.shape(), buffers))
    }

    /// The device that holds the matrix.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(matrix.device().name(), dev.name());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn device(&self) -> &D {
        &self.device
    }

    /// Rows and columns.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(matrix.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.pattern.shape
    }

    /// The number of stored entries.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(matrix.nnz(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn nnz(&self) -> usize {
        self.pattern.nnz
    }

    /// The device memory that starts with the `rows + 1` offsets.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(dev.download(matrix.offsets(), 3)?, [0, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn offsets(&self) -> &D::Memory<u64> {
        self.pattern.arrays().offsets
    }

    /// The device memory that starts with the [`nnz`](Self::nnz) columns.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(dev.download(matrix.columns(), matrix.nnz())?, [2, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn columns(&self) -> &D::Memory<u32> {
        self.pattern.arrays().columns
    }

    /// The device memory that starts with the [`nnz`](Self::nnz) values.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(dev.download(matrix.values(), matrix.nnz())?, [5.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn values(&self) -> &D::Memory<T> {
        self.values.borrow()
    }

    /// Replaces the values with one from the host for each entry, in the order of
    /// [`CsrMatrix::values`]. Plans go on accepting the matrix.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?;
    /// let mut matrix = dev.upload_csr(&matrix)?;
    /// matrix.set_values(&[1.0, 2.0])?;
    /// assert_eq!(matrix.to_host()?.values(), [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn set_values(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.nnz() {
            return Err(wrong_values(values.len(), self.nnz()));
        }
        self.device.write(self.values.borrow_mut(), 0, values)
    }

    /// The matrix as an operand. `&matrix` converts to the same.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(matrix.view().shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn view(&self) -> CsrView<'_, T, D> {
        CsrView { pattern: self.pattern.view(), values: self.values() }
    }

    /// The transpose as an operand, with no copy.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(matrix.t().shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(&self) -> CsrView<'_, T, D> {
        self.view().t()
    }

    /// Waits for the device and copies the matrix to the host.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let matrix = dev.upload_csr(&CsrMatrix::from_triplets([2, 3], &[0, 1], &[2, 0], &[5.0, 7.0])?)?;
    /// assert_eq!(matrix.to_host()?.values(), [5.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_host(&self) -> Result<CsrMatrix<T>> {
        Ok(CsrMatrix {
            shape: self.shape(),
            offsets: self.device.download(self.offsets(), self.shape()[0] + 1)?,
            columns: self.device.download(self.columns(), self.nnz())?,
            values: self.device.download(self.values(), self.nnz())?,
        })
    }
}

/// The number of entries in a caller's arrays, or what is wrong with them.
fn check_on_host<D: Device>(
    device: &D,
    shape: [usize; 2],
    offsets: &D::Memory<u64>,
    columns: &D::Memory<u32>,
) -> Result<usize> {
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
    Ok(nnz)
}

fn wrong_values(found: usize, nnz: usize) -> Error {
    let expected = format_args!("{nnz}, one for each entry");
    Error::invalid("values", format_args!("{found} elements"), expected)
}

impl<T: Element, D: Device> fmt::Debug for Csr<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, nnz, device) = (self.shape(), self.nnz(), self.device.name());
        write!(f, "Csr<{}>{shape:?} with {nnz} entries on {device}", T::DTYPE)
    }
}

/// A CSR operand: borrowed device arrays that have been checked, or their transpose.
pub struct CsrView<'a, T: Element, D: Device> {
    pub(crate) pattern: PatternView<'a, D>,
    pub(crate) values: &'a D::Memory<T>,
}

impl<'a, T: Element, D: Device> CsrView<'a, T, D> {
    pub(crate) fn new(
        device: &D,
        shape: [usize; 2],
        offsets: &'a D::Memory<u64>,
        columns: &'a D::Memory<u32>,
        values: &'a D::Memory<T>,
    ) -> Result<Self>
    where
        D: SpgemmOps,
    {
        check_shape(shape)?;
        let nnz = match device.valid_entries(shape, offsets, columns)? {
            Some(nnz) => nnz,
            None => check_on_host(device, shape, offsets, columns)?,
        };
        let stored = CsrPattern { shape, nnz, offsets, columns };
        let pattern =
            PatternView { stored, transposed: false, identity: Identity::new(), owner: None };
        Self { pattern, values }.with_values(values)
    }

    /// Rows and columns.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let view = dev.view_csr([2, 3], &[0, 1, 2], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(view.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.pattern.shape()
    }

    /// The number of stored entries.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let view = dev.view_csr([2, 3], &[0, 1, 2], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(view.nnz(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn nnz(&self) -> usize {
        self.pattern.stored.nnz
    }

    /// The transpose, with no copy. A product that takes it transposes the arrays on the device.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let view = dev.view_csr([2, 3], &[0, 1, 2], &[2, 0], &[5.0, 7.0])?;
    /// assert_eq!(view.t().shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(mut self) -> Self {
        self.pattern.transposed ^= true;
        self
    }

    /// The same pattern with values from other device memory, in the order in which the entries
    /// are stored. Nothing is copied or read back, and plans go on accepting the matrix.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let view = dev.view_csr([2, 3], &[0, 1, 2], &[2, 0], &[5.0, 7.0])?;
    /// let ones = view.with_values(&[1.0, 1.0])?;
    /// assert_eq!(dev.spgemm(view, ones.t()).run()?.to_host()?.values(), [5.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn with_values(self, values: &'a D::Memory<T>) -> Result<Self> {
        if D::capacity(values) < self.nnz() {
            return Err(wrong_values(D::capacity(values), self.nnz()));
        }
        Ok(Self { values, ..self })
    }

    /// The arrays, whether or not the view transposes them.
    pub(crate) fn stored(&self) -> CsrArrays<'a, T, D> {
        let CsrPattern { shape, nnz, offsets, columns } = self.pattern.stored;
        CsrArrays { shape, nnz, offsets, columns, values: self.values }
    }

    /// The matrix that the view shows, with values of its own.
    pub(crate) fn to_csr(self, device: &D) -> Result<Csr<T, D>>
    where
        D: SpgemmOps,
    {
        if !self.pattern.transposed {
            let values = copy_of(device, self.values, 0..self.nnz())?;
            return Ok(Csr { device: device.clone(), pattern: self.pattern.keep(device)?, values });
        }
        self.gathered(device, &Pattern::transpose(device, self.pattern.stored)?)
    }

    /// The same matrix as a view that does not transpose. If that takes a copy, it goes in `home`.
    pub(crate) fn upright<'h>(
        self,
        device: &D,
        home: &'h mut Option<Csr<T, D>>,
    ) -> Result<CsrView<'h, T, D>>
    where
        D: SpgemmOps,
        'a: 'h,
    {
        if !self.pattern.transposed {
            return Ok(self);
        }
        let copy = self.gathered(device, self.pattern.transpose(device, &mut None)?)?;
        Ok(home.insert(copy).view())
    }

    /// The stored values, in the order of their pattern's transpose.
    fn gathered(self, device: &D, (pattern, sources): &Transpose<D>) -> Result<Csr<T, D>>
    where
        D: SpgemmOps,
    {
        let mut matrix = Csr::<T, D>::allocate(device, pattern.clone())?;
        self.gather_into(sources, &mut matrix)?;
        Ok(matrix)
    }

    /// Gives each entry of `out` the stored value that `sources` names.
    pub(crate) fn gather_into(self, sources: &D::Buffer<u64>, out: &mut Csr<T, D>) -> Result<()>
    where
        D: SpgemmOps,
    {
        let (from, to, len) = (self.values, out.values.borrow_mut(), self.nnz());
        out.device.gather::<T>(Gather { from, sources: sources.borrow(), to, len })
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
