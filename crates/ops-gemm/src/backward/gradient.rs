//! A gradient as a sum of products, over the gate and over the batches that share an operand.

use sparsefuse_core::ops::{GemmOps, MatrixMut, Packed, PointwiseOps, Sparse24Ops, output_memory};
use sparsefuse_core::{
    Activation, Element, Layout, MAX_RANK, Result, Shape, Tensor, View, ViewMut,
};

use super::saved::Forward;
use super::sums::{Formula, Sums};
use crate::Matmul;
use crate::broadcast::{extent_at, stride_at};
use crate::epilogue::{Earlier, EpilogueTerms, check_output};
use crate::terms::Terms;

/// One operand's gradient, ready to run. It is summed in f32 or f64 and rounded once.
#[must_use = "a gradient does nothing until it is run"]
pub struct Gradient<'a, T: Element, D: GemmOps> {
    forward: &'a Forward<D>,
    products: Result<Products<'a, T, D>>,
    scale: f64,
    transposed: bool,
}

/// `alpha·(first + second)`, summed over batches down to `shape`.
pub(super) struct Products<'a, T: Element, D: GemmOps> {
    pub shape: Shape,
    pub alpha: f64,
    pub first: Factors<'a, T, D>,
    pub second: Option<Factors<'a, T, D>>,
}

/// A left and a right operand. 2:4 weights count as `[N, K]`, not as their transpose.
pub(super) enum Factors<'a, T: Element, D: GemmOps> {
    Dense(View<'a, T, D>, View<'a, T, D>),
    Sparse24(View<'a, T, D>, &'a D::Packed24<T>),
}

impl<'a, T: Element, D: GemmOps> Gradient<'a, T, D> {
    pub(super) fn new(forward: &'a Forward<D>, products: Result<Products<'a, T, D>>) -> Self {
        Self { forward, products, scale: 1.0, transposed: false }
    }

    /// Multiplies the gradient by `scale`, such as minus a learning rate.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let x = dev.upload(&[2.0f32], [1, 1])?;
    /// let y = dev.matmul(&x, &x).run_saving(&mut saved)?;
    /// assert_eq!(saved.backward(&y)?.grad_b(&x).scale(0.25).run()?.to_vec()?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: self.scale * scale, ..self }
    }

    /// The last two dimensions swapped: for an operand given as `w.t()`, the gradient of `w`.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let (x, w) = (dev.zeros::<f32>([5, 2])?, dev.zeros([3, 2])?);
    /// let y = dev.matmul(&x, w.t()).run_saving(&mut saved)?;
    /// assert_eq!(saved.backward(&y)?.grad_b(&x).t().run()?.shape(), w.shape());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

impl<'a, T: Element, D: Sparse24Ops + PointwiseOps> Gradient<'a, T, D> {
    /// Queues the gradient into a new tensor.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let x = dev.upload(&[2.0f32], [1, 1])?;
    /// let y = dev.matmul(&x, &x).run_saving(&mut saved)?;
    /// assert_eq!(saved.backward(&y)?.grad_b(&x).run()?.to_vec()?, [8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Tensor<T, D>> {
        let (device, (_, shape)) = (&self.forward.device, self.check()?);
        let mut out = Tensor::allocate(device, shape)?;
        self.run_into(&mut out)?;
        Ok(out)
    }

    /// Queues the gradient into `out`, whose contents are not read.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let (x, mut dw) = (dev.upload(&[2.0f32], [1, 1])?, dev.zeros([1, 1])?);
    /// let y = dev.matmul(&x, &x).run_saving(&mut saved)?;
    /// saved.backward(&y)?.grad_b(&x).run_into(&mut dw)?;
    /// assert_eq!(dw.to_vec()?, [8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Nothing)
    }

    /// Queues the addition of the gradient to `out`: an earlier gradient, or the weights themselves.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let (dev, mut saved) = (Cpu::new(), Saved::new());
    /// let (x, mut w) = (dev.upload(&[2.0f32], [1, 1])?, dev.upload(&[3.0], [1, 1])?);
    /// let y = dev.matmul(&x, &w).run_saving(&mut saved)?;
    /// saved.backward(&y)?.grad_b(&x).scale(-0.125).add_into(&mut w)?;
    /// assert_eq!(w.to_vec()?, [1.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add_into<'o>(&self, out: impl Into<ViewMut<'o, T, D>>) -> Result<()> {
        self.launch(out.into(), Earlier::Residual)
    }

    /// The products, and the shape that an output must have.
    fn check(&self) -> Result<(&Products<'a, T, D>, Shape)> {
        let products = self.products.as_ref().map_err(Clone::clone)?;
        let layout = Layout::from(products.shape);
        Ok((products, *if self.transposed { layout.t() } else { layout }.shape()))
    }

    fn launch(&self, out: ViewMut<'_, T, D>, earlier: Earlier) -> Result<()> {
        let (device, (products, shape)) = (&self.forward.device, self.check()?);
        check_output(&out.shape(), &shape)?;
        if shape.count() == 0 {
            return Ok(());
        }
        let out = if self.transposed { out.t() } else { out };
        let layout = match (out.layout(), out.layout().strides()) {
            (vector, &[stride]) => Layout::strided([1, shape[0]], [0, stride])?.at(vector.offset()),
            (layout, _) => *layout,
        };
        // Kernels write rows fastest, so a column-major output takes the transposed product.
        let flipped = stride_at(Some(&layout), 1) == 1 && stride_at(Some(&layout), 0) > 1;
        let mut out =
            device.view_mut(output_memory(out), if flipped { layout.t() } else { layout })?;
        let shape = out.shape();

        // Several products in 16 bits meet in f32 first.
        let (mut sums, mut written) = (None, false);
        for factors in [&products.first].into_iter().chain(&products.second) {
            let expanded;
            let (left, right) = match *factors {
                Factors::Dense(left, right) => (left, right),
                Factors::Sparse24(left, packed) => {
                    expanded = expand(device, packed)?;
                    (left, expanded.view())
                }
            };
            let views = if flipped { [right.t(), left.t()] } else { [left, right] };
            let fold = Fold::new(views.each_ref().map(View::layout), &self.forward.out, &shape);
            if size_of::<T>() == 2 && !written && (fold.count() > 1 || products.second.is_some()) {
                sums.insert(Sums::new()).resize(device, shape, 1)?;
            }
            for step in 0..fold.count() {
                let view =
                    |side: usize| device.view(views[side].memory(), fold.layout(step, side)?);
                let product = Matmul::new(Terms {
                    epilogue: EpilogueTerms {
                        alpha: products.alpha * self.scale,
                        ..EpilogueTerms::NONE
                    },
                    allow_tf32: self.forward.allow_tf32,
                    ..Terms::new(device, view(0)?, view(1)?.into())
                });
                let or_first = |first| if written { Earlier::Residual } else { first };
                match &mut sums {
                    Some(sums) => sums.fill(0, product, or_first(Earlier::Nothing)),
                    None => product.launch((&mut out).into(), or_first(earlier)),
                }?;
                written = true;
            }
        }
        let rounding = Formula { earlier, ..Formula::new(Activation::None) };
        sums.map_or(Ok(()), |sums| sums.finish(rounding, out))
    }
}

fn expand<T: Element, D: Sparse24Ops>(device: &D, packed: &D::Packed24<T>) -> Result<Tensor<T, D>> {
    let shape = Shape::new(&packed.shape())?;
    let mut dense = Tensor::allocate(device, shape)?;
    device.launch_decompress24::<T>(packed, MatrixMut::new("b", dense.view_mut())?)?;
    Ok(dense)
}

/// A dimension's extent, and its strides in the left and the right operand.
#[derive(Clone, Copy)]
struct Axis(usize, [usize; 2]);

/// `left·right`, summed over the batch dimensions that the output lacks, as few products as the
/// strides allow. A dimension that continues the inner one lengthens it, and others count steps.
struct Fold<'a> {
    layouts: [&'a Layout; 2],
    out: &'a [usize],
    inner: Axis,
    steps: [Axis; MAX_RANK - 2],
}

impl<'a> Fold<'a> {
    /// `result` is the shape of the forward call's result.
    fn new(layouts: [&'a Layout; 2], result: &[usize], out: &'a [usize]) -> Self {
        let mut fold =
            Self { layouts, out, inner: Axis(0, [0; 2]), steps: [Axis(1, [0; 2]); MAX_RANK - 2] };
        // The gradient is then zero: one product with no terms.
        if result.contains(&0) {
            return fold;
        }
        let [left, right] = layouts.map(Some);
        fold.inner =
            Axis(extent_at(layouts[0].shape(), 0), [stride_at(left, 0), stride_at(right, 1)]);
        for depth in (2..result.len()).filter(|&depth| extent_at(out, depth) == 1) {
            let strides = [left, right].map(|layout| stride_at(layout, depth));
            let (extent, Axis(inner, inner_strides)) = (extent_at(result, depth), fold.inner);
            if inner == 1 {
                fold.inner = Axis(extent, strides);
            } else if inner_strides.map(|stride| stride.checked_mul(inner)) == strides.map(Some) {
                fold.inner.0 *= extent;
            } else {
                fold.steps[depth - 2] = Axis(extent, strides);
            }
        }
        fold
    }

    fn count(&self) -> usize {
        self.steps.iter().map(|axis| axis.0).product()
    }

    /// The left (0) or right (1) operand of one step.
    fn layout(&self, mut step: usize, side: usize) -> Result<Layout> {
        let (layout, rank) = (self.layouts[side], self.out.len());
        let (mut shape, mut strides) = ([0; MAX_RANK], [0; MAX_RANK]);
        for (axis, &extent) in self.out.iter().enumerate() {
            (shape[axis], strides[axis]) = match rank - 1 - axis {
                depth if depth == side => (self.inner.0, self.inner.1[side]),
                depth => (extent, stride_at(Some(layout), depth)),
            };
        }
        if self.inner.0 == 0 {
            return Layout::packed(&shape[..rank]);
        }
        let mut offset = layout.offset();
        for Axis(extent, strides) in self.steps {
            offset += step % extent * strides[side];
            step /= extent;
        }
        Ok(Layout::strided(&shape[..rank], &strides[..rank])?.at(offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_batches_of_shared_weights_lengthen_one_product() {
        let [a, dz] = [[2, 3, 4, 5], [2, 3, 4, 6]].map(|shape| Layout::packed(shape).unwrap());
        let a = a.t();
        let fold = Fold::new([&a, &dz], &[2, 3, 4, 6], &[5, 6]);
        assert_eq!(fold.count(), 1);
        assert_eq!(fold.layout(0, 0), Layout::strided([5, 24], [1, 5]));
        assert_eq!(fold.layout(0, 1), Layout::strided([24, 6], [6, 1]));
    }

    #[test]
    fn batches_of_a_shared_left_operand_are_steps() {
        let [dz, b] = [[3, 4, 6], [3, 6, 5]].map(|shape| Layout::packed(shape).unwrap());
        let fold = Fold::new([&dz, &b], &[3, 4, 6], &[4, 5]);
        assert_eq!(fold.count(), 3);
        assert_eq!(fold.layout(2, 1), Ok(Layout::packed([6, 5]).unwrap().at(60)));
    }
}
