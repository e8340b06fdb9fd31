use std::fmt;
use std::ops::Deref;

use crate::{Error, Result};

/// The most dimensions that a tensor can have.
pub const MAX_RANK: usize = 6;

/// The extents of a tensor, outermost first. It dereferences to `[usize]`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    extents: [usize; MAX_RANK],
    rank: usize,
}

impl Shape {
    /// `[0]`.
    pub(crate) const EMPTY: Self = Self { extents: [0; MAX_RANK], rank: 1 };

    /// Fails past [`MAX_RANK`] dimensions, or if the non-zero extents multiply past `isize::MAX`.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Shape::new(&[2, 3])?, [2, 3]);
    /// assert!(Shape::new(&[1; 7]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn new(extents: &[usize]) -> Result<Self> {
        let rank = extents.len();
        if rank > MAX_RANK {
            let expected = format_args!("at most {MAX_RANK}");
            return Err(Error::invalid("shape", format_args!("{rank} dimensions"), expected));
        }
        let count =
            extents.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent.max(1)));
        if count.is_none_or(|count| count > isize::MAX as usize) {
            let expected = "no more elements than memory can index";
            return Err(Error::invalid("shape", format_args!("{extents:?}"), expected));
        }
        Ok(Self {
            extents: std::array::from_fn(|axis| extents.get(axis).copied().unwrap_or(0)),
            rank,
        })
    }

    /// The number of elements.
    ///
    /// ```
    /// # use sparsefuse_core::prelude::*;
    /// assert_eq!(Shape::new(&[2, 3])?.count(), 6);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn count(&self) -> usize {
        self.iter().product()
    }

    #[inline]
    pub(crate) fn swap(&mut self, first: usize, second: usize) {
        self.extents.swap(first, second);
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.extents[..self.rank]
    }
}

impl<const RANK: usize> PartialEq<[usize; RANK]> for Shape {
    fn eq(&self, other: &[usize; RANK]) -> bool {
        **self == *other
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

impl AsRef<[usize]> for Shape {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        self
    }
}
