//! The layers. Each call is one product, with the rest fused into it.

use candle_core::{Module, Result, Tensor, bail};

use crate::stored::Call;
use crate::{Activation, Weights};

/// `activation(x·Wᵀ + bias)`, for `x` of shape `[.., tokens, in]` with any strides.
#[derive(Clone, Debug)]
pub struct Linear {
    weights: Weights,
    bias: Option<Tensor>,
    activation: Activation,
}

impl Linear {
    /// A layer with no bias and no activation.
    pub fn new(weights: Weights) -> Self {
        Self { weights, bias: None, activation: Activation::None }
    }

    /// Adds an `[out]` bias of the weights' type and device.
    pub fn with_bias(self, bias: Tensor) -> Result<Self> {
        self.weights.check("bias", bias.dtype(), bias.device())?;
        let [outputs, _] = self.weights.shape();
        if bias.dims() != [outputs] {
            bail!("bias: found shape {:?}, expected [{outputs}]", bias.dims())
        }
        Ok(Self { bias: Some(bias), ..self })
    }

    /// Applies `activation` after the bias.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The weights.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The activation.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// `forward(x) + residual`, in the same kernel. The residual broadcasts to the output.
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.apply(x, None, Some(residual))
    }

    fn apply(
        &self,
        x: &Tensor,
        factor: Option<&Self>,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.weights.check("x", x.dtype(), x.device())?;
        if let Some(residual) = residual {
            self.weights.check("residual", residual.dtype(), residual.device())?;
        }
        self.weights.stored().multiply(&Call { layer: self, x, factor, residual })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x, None, None)
    }
}

/// `gate(x) ⊙ up(x)` in one kernel: SwiGLU if the gate's activation is SiLU, GeGLU if it is GELU.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use sparsefuse_candle::{Activation, Gated, Linear, Weights};
///
/// let layer = |row: [f32; 2]| Weights::dense(&Tensor::new(&[row], &Device::Cpu)?).map(Linear::new);
/// let reglu = Gated::new(layer([1., 2.])?.with_activation(Activation::Relu), layer([3., -4.])?)?;
/// let x = Tensor::new(&[[1f32, 1.], [-1., 0.]], &Device::Cpu)?;
/// assert_eq!(reglu.forward(&x)?.to_vec2::<f32>()?, [[-3.], [0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Gated {
    gate: Linear,
    up: Linear,
}

impl Gated {
    /// The two have one shape, type and device, and are both dense or both 2:4. Only the gate may
    /// have an activation.
    pub fn new(gate: Linear, up: Linear) -> Result<Self> {
        let (first, second) = (&gate.weights, &up.weights);
        first.check("up", second.dtype(), second.device())?;
        if (first.shape(), first.is_sparse()) != (second.shape(), second.is_sparse()) {
            bail!("up: found {second:?}, expected {first:?} like the gate")
        }
        if up.activation != Activation::None {
            bail!("up: found the activation {:?}, expected none", up.activation)
        }
        Ok(Self { gate, up })
    }

    /// `forward(x) + residual`, in the same kernel. The residual broadcasts to the output.
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.gate.apply(x, Some(&self.up), Some(residual))
    }
}

impl Module for Gated {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.gate.apply(x, Some(&self.up), None)
    }
}
