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
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let x = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // the weights are [[1, -3]]
    /// assert_eq!(Linear::new(weights).forward(&x)?.to_vec2::<f32>()?, [[-2.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(weights: Weights) -> Self {
        Self { weights, bias: None, activation: Activation::None }
    }

    /// Adds an `[out]` bias of the weights' type and device.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let x = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // the weights are [[1, -3]]
    /// let layer = Linear::new(weights).with_bias(Tensor::new(&[10f32], &Device::Cpu)?)?;
    /// assert_eq!(layer.forward(&x)?.to_vec2::<f32>()?, [[8.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn with_bias(self, bias: Tensor) -> Result<Self> {
        self.weights.check("bias", bias.dtype(), bias.device())?;
        let [outputs, _] = self.weights.shape();
        if bias.dims() != [outputs] {
            bail!("bias: found shape {:?}, expected [{outputs}]", bias.dims())
        }
        Ok(Self { bias: Some(bias), ..self })
    }

    /// Applies `activation` after the bias.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let x = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // the weights are [[1, -3]]
    /// let layer = Linear::new(weights).with_activation(Activation::Relu);
    /// assert_eq!(layer.forward(&x)?.to_vec2::<f32>()?, [[0.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The weights.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let shape = weights.shape();
    /// assert_eq!(Linear::new(weights).weights().shape(), shape);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The bias, if there is one.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// assert!(Linear::new(weights).bias().is_none());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The activation.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// assert_eq!(Linear::new(weights).activation(), Activation::None);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// `forward(x) + residual`, in the same kernel. The residual broadcasts to the output.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let x = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // the weights are [[1, -3]]
    /// let residual = Tensor::new(&[10f32], &Device::Cpu)?;
    /// assert_eq!(Linear::new(weights).forward_add(&x, &residual)?.to_vec2::<f32>()?, [[8.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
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
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let up = Linear::new(weights);
    /// let gate = up.clone().with_activation(Activation::Silu);
    /// assert!(Gated::new(gate.clone(), up.clone()).is_ok() && Gated::new(up, gate).is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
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
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let weights = Weights::dense(&Tensor::new(&[[1f32, -3.]], &Device::Cpu)?)?;
    /// let x = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // the weights are [[1, -3]]
    /// let residual = Tensor::new(&[10f32], &Device::Cpu)?;
    /// let squared = Gated::new(Linear::new(weights.clone()), Linear::new(weights))?;
    /// assert_eq!(squared.forward_add(&x, &residual)?.to_vec2::<f32>()?, [[14.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.gate.apply(x, Some(&self.up), Some(residual))
    }
}

impl Module for Gated {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.gate.apply(x, Some(&self.up), None)
    }
}
