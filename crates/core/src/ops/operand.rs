use crate::{Device, Element, Result, View, ViewMut};

/// Where a batch of matrices lies in memory, in elements.
///
/// A dimension of extent 1 has a canonical stride: 0 for batches and rows, 1 for columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The index of the first element.
    pub offset: usize,
    /// From one matrix to the next.
    pub batch: usize,
    /// From one row to the next.
    pub row: usize,
    /// From one column to the next.
    pub column: usize,
}

impl Placement {
    /// From `[batch, row, column]` extents and strides.
    #[inline]
    pub fn new(offset: usize, extents: [usize; 3], strides: [usize; 3]) -> Self {
        let stride =
            |axis: usize, canonical| if extents[axis] > 1 { strides[axis] } else { canonical };
        Self { offset, batch: stride(0, 0), row: stride(1, 0), column: stride(2, 1) }
    }

    /// The index of one element.
    #[inline]
    pub fn index(&self, batch: usize, row: usize, column: usize) -> usize {
        self.offset + batch * self.batch + row * self.row + column * self.column
    }
}

/// Memory to read. Any stride may be 0.
pub struct Operand<'a, T: Element, D: Device> {
    /// The whole buffer.
    pub memory: &'a D::Memory<T>,
    /// Where the elements lie.
    pub at: Placement,
}

/// Memory to write. No two elements overlap.
pub struct Output<'a, T: Element, D: Device> {
    /// The whole buffer. Elements outside the placement keep their values.
    pub memory: &'a mut D::Memory<T>,
    /// Where the elements lie.
    pub at: Placement,
}

/// The memory behind an output view.
///
/// It is not a method of the view, where a program could use it to swap in a smaller buffer.
pub fn output_memory<'a, T: Element, D: Device>(view: ViewMut<'a, T, D>) -> &'a mut D::Memory<T> {
    view.memory
}

/// One matrix to read. Either extent may be 0.
pub struct Matrix<'a, T: Element, D: Device> {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// The elements.
    pub elements: Operand<'a, T, D>,
}

impl<'a, T: Element, D: Device> Matrix<'a, T, D> {
    /// Fails, naming `operand`, unless the view has two dimensions.
    pub fn new(operand: &'static str, view: View<'a, T, D>) -> Result<Self> {
        let (shape, at) = view.layout.as_matrix(operand)?;
        Ok(Self { shape, elements: Operand { memory: view.memory, at } })
    }
}

/// One matrix to write. Either extent may be 0.
pub struct MatrixMut<'a, T: Element, D: Device> {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// The elements.
    pub elements: Output<'a, T, D>,
}

impl<'a, T: Element, D: Device> MatrixMut<'a, T, D> {
    /// Fails, naming `operand`, unless the view has two dimensions.
    pub fn new(operand: &'static str, view: ViewMut<'a, T, D>) -> Result<Self> {
        let (shape, at) = view.layout.as_matrix(operand)?;
        Ok(Self { shape, elements: Output { memory: view.memory, at } })
    }
}
