use crate::ops::Placement;
use crate::{Error, MAX_RANK, Result, Shape};

/// Where a tensor's elements lie in a buffer: a shape, strides and an offset, all in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Shape,
    strides: [usize; MAX_RANK],
    offset: usize,
}

impl Layout {
    /// Row-major with no gaps, from the buffer's first element.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Layout::packed([2, 3])?, Layout::strided([2, 3], [3, 1])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn packed(shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Shape::new(shape.as_ref())?.into())
    }

    /// Any strides. A stride of 0 repeats an operand along that dimension.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// let column_major = Layout::strided([2, 3], [1, 2])?;
    /// assert_eq!(column_major, Layout::packed([3, 2])?.t());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn strided(shape: impl AsRef<[usize]>, strides: impl AsRef<[usize]>) -> Result<Self> {
        let (mut layout, strides) = (Self::packed(shape)?, strides.as_ref());
        if strides.len() != layout.shape.len() {
            let expected = format_args!("one for each dimension of {:?}", layout.shape);
            return Err(Error::invalid("strides", format_args!("{strides:?}"), expected));
        }
        layout.strides[..strides.len()].copy_from_slice(strides);
        Ok(layout)
    }

    /// The same layout, starting `offset` elements into the buffer.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// let last_two_of_four_rows = Layout::packed([2, 3])?.at(6);
    /// assert_eq!(last_two_of_four_rows.offset(), 6);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The last two dimensions swapped. Vectors and scalars stay as they are.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Layout::packed([5, 2, 3])?.t(), Layout::strided([5, 3, 2], [6, 1, 3])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[inline]
    pub fn t(mut self) -> Self {
        if let Some(rows) = self.shape.len().checked_sub(2) {
            self.shape.swap(rows, rows + 1);
            self.strides.swap(rows, rows + 1);
        }
        self
    }

    /// The extents.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(*Layout::packed([2, 3])?.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The distance between neighbours along each dimension.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Layout::packed([5, 2, 3])?.strides(), [6, 3, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.shape.len()]
    }

    /// The index of the first element.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Layout::packed([2, 3])?.offset(), 0);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The extents and placement of a two-dimensional layout; an error names `operand` otherwise.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Layout::packed([2, 3])?.as_matrix("x")?.0, [2, 3]);
    /// assert!(Layout::packed([6])?.as_matrix("x").is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn as_matrix(&self, operand: &'static str) -> Result<([usize; 2], Placement)> {
        let (&[rows, columns], &[row, column]) = (&*self.shape, self.strides()) else {
            let found = format_args!("shape {:?}", self.shape);
            return Err(Error::invalid(operand, found, "two dimensions"));
        };
        // An empty view may point anywhere.
        let [offset, row, column] =
            if rows == 0 || columns == 0 { [0, 0, 1] } else { [self.offset, row, column] };
        Ok(([rows, columns], Placement::new(offset, [1, rows, columns], [0, row, column])))
    }

    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.strides.into_iter().zip(self.shape.iter().copied())
    }

    pub(crate) fn check_fits(&self, capacity: usize) -> Result<()> {
        let last = self.axes().try_fold(self.offset, |last, (stride, extent)| {
            last.checked_add(stride.checked_mul(extent.saturating_sub(1))?)
        });
        if last.is_some_and(|last| last < capacity || self.shape.count() == 0) {
            return Ok(());
        }
        let (shape, strides, offset) = (self.shape, self.strides(), self.offset);
        Err(Error::invalid(
            "view",
            format_args!("shape {shape:?} with strides {strides:?} at offset {offset}"),
            format_args!("a layout within the buffer's {capacity} elements"),
        ))
    }

    /// Outputs need this: each stride must step over everything that the smaller ones span.
    pub(crate) fn check_distinct(&self) -> Result<()> {
        let mut axes = [(0, 1); MAX_RANK];
        axes.iter_mut().zip(self.axes()).for_each(|(slot, axis)| *slot = axis);
        axes.sort_unstable();
        let span =
            axes.iter().filter(|(_, extent)| *extent > 1).try_fold(0, |span, (stride, extent)| {
                (*stride > span).then(|| span + stride * (extent - 1))
            });
        if span.is_some() || self.shape.count() == 0 {
            return Ok(());
        }
        Err(Error::invalid(
            "output view",
            format_args!("shape {:?} with strides {:?}", self.shape, self.strides()),
            "strides under which no two elements overlap",
        ))
    }
}

impl From<Shape> for Layout {
    #[inline]
    fn from(shape: Shape) -> Self {
        let (mut strides, mut step) = ([0; MAX_RANK], 1);
        for (stride, extent) in strides.iter_mut().zip(shape.iter()).rev() {
            *stride = step;
            step *= (*extent).max(1);
        }
        Self { shape, strides, offset: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_must_end_inside_its_buffer() {
        let padded = Layout::strided([3, 4], [5, 1]).unwrap().at(1);
        assert!(padded.check_fits(15).is_ok());
        assert!(padded.check_fits(14).is_err());
        assert!(Layout::strided([3, 4], [usize::MAX, 1]).unwrap().check_fits(usize::MAX).is_err());
        assert!(Layout::packed([0, 4]).unwrap().check_fits(0).is_ok());
    }

    #[test]
    fn outputs_may_be_transposed_but_not_overlap() {
        assert!(Layout::packed([2, 3, 4]).unwrap().t().check_distinct().is_ok());
        assert!(Layout::strided([1, 4], [0, 1]).unwrap().check_distinct().is_ok());
        assert!(Layout::strided([3, 4], [3, 1]).unwrap().check_distinct().is_err());
        assert!(Layout::strided([3, 4], [0, 1]).unwrap().check_distinct().is_err());
    }
}
