//! A layer's weights, in the order that their device multiplies fastest.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use sparsefuse::with_element;

use crate::Checkpoint;
use crate::bridge::{Bridge, Host, Wrap};
use crate::stored::{AnyStored, Source, Stored};

/// `[out, in]` weights, dense or 2:4, in f16, bf16, f32 or f64. Clones share the memory.
///
/// They are a copy: drop the tensor that they came from to free it.
#[derive(Clone)]
pub struct Weights {
    stored: Arc<dyn AnyStored>,
    dtype: DType,
    device: Device,
}

impl Weights {
    /// Keeps every weight.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::new(&[[1f32, -3., 2., 0.5]], &Device::Cpu)?;
    /// let layer = Linear::new(Weights::dense(&w)?);
    /// assert_eq!(layer.forward(&w.ones_like()?)?.to_vec2::<f32>()?, [[0.5]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn dense(weights: &Tensor) -> Result<Self> {
        Self::new(Source::Dense(weights), weights.dtype(), weights.device())
    }

    /// Keeps the two largest magnitudes of every four inputs.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::new(&[[1f32, -3., 2., 0.5]], &Device::Cpu)?;
    /// assert_eq!(Weights::prune(&w)?.decompress()?.to_vec2::<f32>()?, [[0., -3., 2., 0.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn prune(weights: &Tensor) -> Result<Self> {
        Self::new(Source::Prune { weights, scales: None }, weights.dtype(), weights.device())
    }

    /// Keeps the two largest of every four `|weight · scale|`, with one of `[in]` scales per input.
    ///
    /// With each input's norm over a calibration text, this is the Wanda method. It loses much less
    /// than [`prune`](Self::prune).
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::new(&[[1f32, -3., 2., 0.5]], &Device::Cpu)?;
    /// let norms = Tensor::new(&[1f32, 1., 1., 10.], &Device::Cpu)?;
    /// let pruned = Weights::prune_scaled(&w, &norms)?;
    /// assert_eq!(pruned.decompress()?.to_vec2::<f32>()?, [[0., -3., 0., 0.5]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn prune_scaled(weights: &Tensor, scales: &Tensor) -> Result<Self> {
        let scales = scales.to_dtype(DType::F32)?.to_device(weights.device())?;
        let source = Source::Prune { weights, scales: Some(&scales) };
        Self::new(source, weights.dtype(), weights.device())
    }

    /// Packs weights that are already 2:4. A group with more than two non-zeros is an error.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::new(&[[0f32, -3., 2., 0.]], &Device::Cpu)?;
    /// assert!(Weights::compress(&w)?.is_sparse());
    /// assert!(Weights::compress(&w.ones_like()?).is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn compress(weights: &Tensor) -> Result<Self> {
        Self::new(Source::Compress(weights), weights.dtype(), weights.device())
    }

    /// Reads weights, rounded to `dtype`. They are 2:4 if the checkpoint packs them or its zeros
    /// allow that, and dense otherwise: nothing is pruned.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.safetensors");
    /// # Tensor::new(&[[0f32, -3., 2., 0.]], &Device::Cpu)?.save_safetensors("up.weight", &path)?;
    /// let model = Checkpoint::open(&path)?; // holds `up.weight`, [[0, -3, 2, 0]]
    /// assert!(Weights::load(&model, "up.weight", DType::BF16, &Device::Cpu)?.is_sparse());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load(
        checkpoint: &Checkpoint,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::new(Source::Checkpoint(checkpoint, name), dtype, device)
    }

    fn new(source: Source<'_>, dtype: DType, device: &Device) -> Result<Self> {
        let stored = match device {
            Device::Cpu => store(Host, source, dtype)?,
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                let gpu = crate::cuda::Gpu::of(device)?;
                let stored = store(gpu.clone(), source, dtype)?;
                if matches!(source, Source::Checkpoint(..)) {
                    gpu.trim_memory()?;
                }
                stored
            }
            other => bail!(
                "found weights on {:?}, expected the CPU, or CUDA with sparsefuse-candle's \
                 feature `cuda`",
                other.location()
            ),
        };
        Ok(Self { stored, dtype, device: device.clone() })
    }

    /// `[out, in]`.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::zeros((2, 8), DType::F32, &Device::Cpu)?;
    /// assert_eq!(Weights::prune(&w)?.shape(), [2, 8]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn shape(&self) -> [usize; 2] {
        self.stored.shape()
    }

    /// The type of the weights, and of the tensors that they multiply.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::zeros((2, 8), DType::F32, &Device::Cpu)?;
    /// assert_eq!(Weights::dense(&w)?.dtype(), DType::F32);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds them.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::zeros((2, 8), DType::F32, &Device::Cpu)?;
    /// assert!(Weights::dense(&w)?.device().is_cpu());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether they are stored as 2:4.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::zeros((2, 8), DType::F32, &Device::Cpu)?;
    /// assert!(Weights::prune(&w)?.is_sparse() && !Weights::dense(&w)?.is_sparse());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn is_sparse(&self) -> bool {
        self.stored.is_sparse()
    }

    /// The memory that they take, less any padding to whole tiles.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::zeros((2, 8), DType::F32, &Device::Cpu)?;
    /// assert_eq!(Weights::dense(&w)?.size_in_bytes(), 64);
    /// assert_eq!(Weights::prune(&w)?.size_in_bytes(), 34);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn size_in_bytes(&self) -> usize {
        let count: usize = self.shape().iter().product();
        let dense = count * self.dtype.size_in_bytes();
        if self.is_sparse() { dense / 2 + count / 8 } else { dense }
    }

    /// 2:4 weights as a dense tensor with zeros. Dense weights are an error.
    ///
    /// ```
    /// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
    /// let w = Tensor::new(&[[0f32, -3., 2., 0.]], &Device::Cpu)?;
    /// assert_eq!(Weights::compress(&w)?.decompress()?.to_vec2::<f32>()?, w.to_vec2::<f32>()?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn decompress(&self) -> Result<Tensor> {
        self.stored.decompress()
    }

    pub(crate) fn stored(&self) -> &dyn AnyStored {
        &*self.stored
    }

    /// Fails unless `operand` has the weights' type and device.
    pub(crate) fn check(&self, operand: &str, dtype: DType, device: &Device) -> Result<()> {
        if dtype != self.dtype || !device.same_device(&self.device) {
            let Self { dtype: ours, device: here, .. } = self;
            bail!("{operand}: found {dtype:?} on {device:?}, expected {ours:?} on {here:?}")
        }
        Ok(())
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = if self.is_sparse() { "2:4" } else { "dense" };
        write!(f, "Weights({form} {:?} {:?} on {:?})", self.dtype, self.shape(), self.device)
    }
}

fn store(bridge: impl Bridge, source: Source<'_>, dtype: DType) -> Result<Arc<dyn AnyStored>> {
    with_element!(element(dtype)?, T => Ok(Arc::new(Stored::<T, _>::new(bridge, source)?)))
}

fn element(dtype: DType) -> Result<sparsefuse::DType> {
    Ok(match dtype {
        DType::F16 => sparsefuse::DType::F16,
        DType::BF16 => sparsefuse::DType::BF16,
        DType::F32 => sparsefuse::DType::F32,
        DType::F64 => sparsefuse::DType::F64,
        other => bail!("found {other:?} weights, expected F16, BF16, F32 or F64"),
    })
}

/// Reads any of a checkpoint's tensors, rounded to `dtype`. Packed weights are expanded.
///
/// ```
/// # use {candle_core::{DType, Device, Module, Tensor}, sparsefuse_candle::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// # Tensor::new(&[[0f32, -3., 2., 0.]], &Device::Cpu)?.save_safetensors("up.weight", &path)?;
/// let model = Checkpoint::open(&path)?; // holds `up.weight`, [[0, -3, 2, 0]]
/// let tensor = load_tensor(&model, "up.weight", DType::F64, &Device::Cpu)?;
/// assert_eq!(tensor.to_vec2::<f64>()?, [[0., -3., 2., 0.]]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn load_tensor(
    checkpoint: &Checkpoint,
    name: &str,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    with_element!(element(dtype)?, T => {
        let tensor = checkpoint.load::<T, _>(Host.device(), name).wrap()?;
        Tensor::from_slice(tensor.memory(), &*tensor.shape(), device)
    })
}
