//! The layers and the example's model, on the CPU and, with the feature `cuda`, on GPU 0.

#[path = "../../examples/generate/llama.rs"]
mod llama;
mod model;
mod products;

use candle_core::{DType, Device, Result, Tensor};

/// Runs each function of a device as `cpu::name`, and as `cuda::name`.
#[macro_export]
macro_rules! on_every_device {
    ($($test:ident),*) => {
        mod cpu {
            $(#[test]
            fn $test() -> candle_core::Result<()> {
                super::$test(&candle_core::Device::Cpu)
            })*
        }

        mod cuda {
            $(#[test]
            #[cfg_attr(not(feature = "cuda"), ignore = "needs the feature `cuda` and a GPU")]
            fn $test() -> candle_core::Result<()> {
                super::$test(&candle_core::Device::new_cuda(0)?)
            })*
        }
    };
}

/// Seeded values within ±0.5.
fn random(seed: u64, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let values = (0..shape.iter().product()).map(|_: usize| random.f64() - 0.5);
    Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?.to_dtype(dtype)?.to_device(device)
}

/// The elements, row-major.
fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}
