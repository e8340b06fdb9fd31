//! Reduces operands of any rank to the one batch dimension that backends see.

use std::array::from_fn;

use sparsefuse_core::ops::Placement;
use sparsefuse_core::{Error, Layout, MAX_RANK, Result, Shape};

/// The operands that advance with the output, as indices into [`Strides`].
pub(crate) const A: usize = 0;
pub(crate) const B: usize = 1;
pub(crate) const C: usize = 2;
pub(crate) const RESIDUAL: usize = 3;
pub(crate) const GATING: usize = 4;
pub(crate) const OUT: usize = 5;

type Strides = [usize; 6];

/// One dimension of the output, and how far each operand moves along it.
#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    strides: Strides,
}

impl Axis {
    const UNIT: Self = Self { extent: 1, strides: [0; 6] };

    fn shares_weights(&self) -> bool {
        self.strides[B] == 0 && self.strides[GATING] == 0
    }

    /// `outer` and `self` as one axis, if every operand steps evenly across the two.
    fn merged_with(&self, outer: &Self) -> Option<Self> {
        if self.extent == 1 {
            return Some(*outer);
        }
        let mut pairs = self.strides.iter().zip(outer.strides);
        let even = pairs.all(|(inner, outer)| inner.checked_mul(self.extent) == Some(outer));
        even.then(|| Self { extent: self.extent * outer.extent, ..*self })
    }
}

/// The extent of the dimension `depth` places before the last; missing ones count as 1.
#[inline]
pub(crate) fn extent_at(shape: &[usize], depth: usize) -> usize {
    shape.len().checked_sub(depth + 1).map_or(1, |axis| shape[axis])
}

/// The stride of that dimension, or 0 where it broadcasts.
#[inline]
pub(crate) fn stride_at(layout: Option<&Layout>, depth: usize) -> usize {
    match layout {
        Some(layout) if extent_at(layout.shape(), depth) > 1 => {
            layout.strides()[layout.shape().len() - 1 - depth]
        }
        _ => 0,
    }
}

/// The extents and strides of the last two dimensions, with 0 for strides that are never taken.
pub(crate) fn last_two(layout: &Layout) -> ([usize; 2], [usize; 2]) {
    let extents = [1, 0].map(|depth| extent_at(layout.shape(), depth));
    let taken = Some(layout).filter(|_| !extents.contains(&0));
    (extents, [1, 0].map(|depth| stride_at(taken, depth)))
}

/// The shape of `a · b`.
#[inline(always)]
pub(crate) fn product_shape(a: &[usize], b: &[usize]) -> Result<Shape> {
    let invalid = |operand, shape: &[usize], expected: &dyn std::fmt::Display| {
        Error::invalid(operand, format_args!("shape {shape:?}"), expected)
    };
    let &[.., m, k] = a else { return Err(invalid("a", a, &"[.., M, K]")) };
    let &[.., b_rows, n] = b else { return Err(invalid("b", b, &"[.., K, N]")) };
    if b_rows != k {
        return Err(invalid("b", b, &format_args!("[.., {k}, N], since a has shape {a:?}")));
    }
    let rank = a.len().max(b.len());
    if rank == 2 {
        return Shape::new(&[m, n]);
    }
    let mut extents = [0; MAX_RANK];
    (extents[rank - 2], extents[rank - 1]) = (m, n);
    for depth in 2..rank {
        extents[rank - 1 - depth] = match (extent_at(a, depth), extent_at(b, depth)) {
            (1, extent) | (extent, 1) => extent,
            (left, right) if left == right => left,
            _ => {
                return Err(invalid(
                    "b",
                    b,
                    &format_args!("batch dimensions that broadcast with a's {a:?}"),
                ));
            }
        };
    }
    Shape::new(&extents[..rank])
}

pub(crate) fn check_broadcasts(
    operand: &'static str,
    shape: &[usize],
    out: &[usize],
) -> Result<()> {
    let fits = |depth| [1, extent_at(out, depth)].contains(&extent_at(shape, depth));
    if shape.len() <= out.len() && (0..shape.len()).all(fits) {
        return Ok(());
    }
    let expected = format_args!("one that broadcasts to the output's {out:?}");
    Err(Error::invalid(operand, format_args!("shape {shape:?}"), expected))
}

/// A non-empty product as few launches as its strides allow.
///
/// Batches that share their weights become more rows, and neighbouring batch dimensions merge. Of
/// those left, the longest is the batch of each launch and the others count the launches.
pub(crate) struct Launches {
    rows: Axis,
    /// The batch first, then the dimensions that count launches. Two matrices have none.
    batches: Option<[Axis; MAX_RANK - 2]>,
    n: usize,
    k: usize,
    offsets: Strides,
    /// Along the last dimension of each operand, with B as `[N, K]`.
    column_strides: Strides,
    weight_row_stride: usize,
}

impl Launches {
    /// `layouts` is indexed by [`A`] to [`OUT`], with `None` for absent operands and packed weights.
    #[inline(always)]
    pub(crate) fn new(out: &[usize], k: usize, layouts: [Option<&Layout>; 6]) -> Self {
        let axis = |depth| Axis {
            extent: extent_at(out, depth),
            strides: from_fn(|operand| stride_at(layouts[operand], depth)),
        };
        let (mut rows, mut columns) = (axis(1), axis(0));
        let [weight_row_stride, _] = [B, GATING].map(|weights| {
            let along_k = std::mem::take(&mut rows.strides[weights]);
            std::mem::replace(&mut columns.strides[weights], along_k)
        });

        Self {
            batches: if out.len() > 2 {
                Some(Self::merge(&mut rows, (2..out.len()).map(axis)))
            } else {
                None
            },
            rows,
            n: columns.extent,
            k,
            offsets: from_fn(|operand| layouts[operand].map_or(0, Layout::offset)),
            column_strides: columns.strides,
            weight_row_stride,
        }
    }

    /// The batch dimensions, given innermost first, that do not become `rows`.
    #[inline]
    fn merge(rows: &mut Axis, axes: impl Iterator<Item = Axis>) -> [Axis; MAX_RANK - 2] {
        let (mut batches, mut count) = ([Axis::UNIT; MAX_RANK - 2], 0usize);
        for outer in axes.filter(|axis| axis.extent > 1) {
            if let Some(merged) = rows.merged_with(&outer).filter(Axis::shares_weights) {
                *rows = merged;
            } else if let Some(merged) =
                count.checked_sub(1).and_then(|last| batches[last].merged_with(&outer))
            {
                batches[count - 1] = merged;
            } else {
                batches[count] = outer;
                count += 1;
            }
        }
        batches[..count].sort_unstable_by_key(|axis| std::cmp::Reverse(axis.extent));
        batches
    }

    #[inline]
    fn batch(&self) -> &Axis {
        self.batches.as_ref().map_or(&Axis::UNIT, |batches| &batches[0])
    }

    /// The dimensions that count launches.
    #[inline]
    fn outer(&self) -> &[Axis] {
        self.batches.as_ref().map_or(&[], |batches| &batches[1..])
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.outer().iter().map(|axis| axis.extent).product()
    }

    /// The batches, M, N and K of each launch.
    #[inline]
    pub(crate) fn extents(&self) -> [usize; 4] {
        [self.batch().extent, self.rows.extent, self.n, self.k]
    }

    #[inline]
    pub(crate) fn placement(&self, launch: usize, operand: usize) -> Placement {
        let (mut offset, mut rest) = (self.offsets[operand], launch);
        for axis in self.outer() {
            if rest == 0 {
                break;
            }
            offset = offset.wrapping_add(rest % axis.extent * axis.strides[operand]);
            rest /= axis.extent;
        }
        let [batches, m, n, k] = self.extents();
        let (rows, columns, row_stride) = match operand {
            A => (m, k, self.rows.strides[A]),
            B | GATING => (n, k, self.weight_row_stride),
            _ => (m, n, self.rows.strides[operand]),
        };
        let strides = [self.batch().strides[operand], row_stride, self.column_strides[operand]];
        Placement::new(offset, [batches, rows, columns], strides)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launches(a: &[usize], b: &[usize]) -> Launches {
        let out = product_shape(a, b).unwrap();
        let [a, b, out_layout] = [a, b, &out].map(|shape| Layout::packed(shape).unwrap());
        let k = extent_at(a.shape(), 0);
        Launches::new(&out, k, [Some(&a), Some(&b), None, None, None, Some(&out_layout)])
    }

    #[test]
    fn batches_that_share_weights_become_rows() {
        assert_eq!(launches(&[2, 3, 4, 5], &[5, 6]).extents(), [1, 24, 6, 5]);
        assert_eq!(launches(&[7, 1, 5], &[5, 6]).extents(), [1, 7, 6, 5]);
    }

    #[test]
    fn packed_batch_dimensions_merge() {
        let plan = launches(&[2, 3, 1, 5], &[2, 3, 5, 6]);
        assert_eq!((plan.count(), plan.extents()), (1, [6, 1, 6, 5]));
    }

    #[test]
    fn crossed_broadcasts_launch_along_the_shorter_dimension() {
        let plan = launches(&[2, 1, 4, 5], &[1, 3, 5, 6]);
        assert_eq!((plan.count(), plan.extents()), (2, [3, 4, 6, 5]));
        assert_eq!(plan.placement(1, A), Placement { offset: 20, batch: 0, row: 5, column: 1 });
        assert_eq!(plan.placement(1, B), Placement { offset: 0, batch: 30, row: 1, column: 6 });
        assert_eq!(plan.placement(1, OUT), Placement { offset: 72, batch: 24, row: 6, column: 1 });
    }
}
