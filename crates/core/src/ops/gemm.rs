use super::{Matrix, Operand, Output, Placement};
use crate::{Activation, Device, Element, Result};

/// Weights that a backend keeps in its own order.
pub trait Packed: Send + Sync + 'static {
    /// `[N, K]` of the dense matrix that they stand for.
    fn shape(&self) -> [usize; 2];
}

/// A backend's fused product.
pub trait GemmOps: Device {
    /// Dense weights in the order that this backend's kernels read fastest.
    type Prepacked<T: Element>: Packed;

    /// 2:4 weights in the order that this backend's kernels read.
    type Packed24<T: Element>: Packed;

    /// The names of the kernels that this device can run, for forcing one.
    fn gemm_kernels(&self) -> Vec<&'static str>;

    /// The kernel that [`launch_gemm`](Self::launch_gemm) would run: its name, then any
    /// parameters after a space.
    fn choose_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<String>;

    /// Queues the product.
    fn launch_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<()>;

    /// Queues a copy of `[N, K]` weights into this backend's order.
    fn launch_prepack<T: Element>(
        &self,
        weights: Matrix<'_, T, Self>,
    ) -> Result<Self::Prepacked<T>>;
}

/// `out[b] = epilogue(a[b] · weights[b]ᵀ)` for each batch `b`.
pub struct Gemm<'a, T: Element, D: GemmOps> {
    /// The number of products, at least 1.
    pub batches: usize,
    /// Rows of `a` and `out`, at least 1.
    pub m: usize,
    /// Rows of `weights` and columns of `out`, at least 1.
    pub n: usize,
    /// Columns of `a` and `weights`. At 0 neither may be read, and their placements mean nothing.
    pub k: usize,
    /// `[M, K]`.
    pub a: Operand<'a, T, D>,
    /// `[N, K]`: the transpose of B.
    pub weights: GemmWeights<'a, T, D>,
    /// A second product that multiplies the activation's result. With it there is no `c`.
    pub gating: Option<Gating<'a, T, D>>,
    /// What follows the product.
    pub epilogue: Epilogue<'a, T, D>,
    /// `[M, N]`.
    pub out: GemmOutput<'a, T, D>,
    /// Whether f32 operands may be rounded to TF32. A backend may keep more bits.
    pub allow_tf32: bool,
    /// A name from [`GemmOps::gemm_kernels`] to run instead of the backend's choice. If that kernel
    /// cannot run this call, the result is [`Error::Unsupported`](crate::Error::Unsupported).
    pub kernel: Option<&'a str>,
}

/// The `[N, K]` weights of a [`Gemm`]. Packed ones serve every batch.
pub enum GemmWeights<'a, T: Element, D: GemmOps> {
    /// In the caller's layout.
    Dense(Operand<'a, T, D>),
    /// Dense, in the backend's order.
    Prepacked(&'a D::Prepacked<T>),
    /// 2:4, in the backend's order.
    Sparse24(&'a D::Packed24<T>),
}

/// The factor `alpha·a·weightsᵀ + bias`, applied after the activation and before the residual.
pub struct Gating<'a, T: Element, D: GemmOps> {
    /// Of the same kind and shape as the call's own. Dense ones have the same row and column
    /// strides too.
    pub weights: GemmWeights<'a, T, D>,
    /// One value per column: its batch and row strides are 0.
    pub bias: Option<Operand<'a, T, D>>,
}

/// Where a [`Gemm`] writes. [`Addend::Output`] reads this type; other addends are of type `T`.
pub enum GemmOutput<'a, T: Element, D: Device> {
    /// In the operands' type.
    Same(Output<'a, T, D>),
    /// In f32, from 16-bit operands. The activation keeps the error bound of 16-bit types.
    F32(Output<'a, f32, D>),
}

impl<T: Element, D: Device> GemmOutput<'_, T, D> {
    /// Where the elements lie.
    #[inline]
    pub fn at(&self) -> Placement {
        match self {
            Self::Same(out) => out.at,
            Self::F32(out) => out.at,
        }
    }
}

/// `activation(alpha·product + beta·c + bias) + residual`, rounded once at the end.
pub struct Epilogue<'a, T: Element, D: Device> {
    /// Scales the product.
    pub alpha: f64,
    /// Scales `c`.
    pub beta: f64,
    /// Present exactly when `beta` is not 0.
    pub c: Option<Addend<'a, T, D>>,
    /// One value per column: its batch and row strides are 0.
    pub bias: Option<Operand<'a, T, D>>,
    /// Applied to the sum of the terms above.
    pub activation: Activation,
    /// Added last.
    pub residual: Option<Addend<'a, T, D>>,
}

/// An `[M, N]` term of an [`Epilogue`].
pub enum Addend<'a, T: Element, D: Device> {
    /// Other memory.
    Operand(Operand<'a, T, D>),
    /// What the output holds before the call.
    Output,
}
