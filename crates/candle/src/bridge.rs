//! How a sparsefuse device reads and makes candle's tensors, and how the CPU does.

use std::sync::LazyLock;

#[cfg(feature = "cuda")]
use candle_core::cuda::CudaDType;
use candle_core::op::BackpropOp;
use candle_core::{Error, Result, Storage, Tensor, WithDType, bail};
use sparsefuse::{Backend, Cpu, Device, Element, Layout, View, ViewMut};

/// A type that both libraries compute in.
#[cfg(feature = "cuda")]
pub trait Scalar: Element + WithDType + CudaDType {}
/// A type that both libraries compute in.
#[cfg(not(feature = "cuda"))]
pub trait Scalar: Element + WithDType {}

impl Scalar for sparsefuse::f16 {}
impl Scalar for sparsefuse::bf16 {}
impl Scalar for f32 {}
impl Scalar for f64 {}

/// Turns sparsefuse's errors into candle's.
pub trait Wrap<T> {
    fn wrap(self) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Wrap<T> for std::result::Result<T, E> {
    fn wrap(self) -> Result<T> {
        self.map_err(Error::wrap)
    }
}

/// Writes a whole output.
pub type Fill<'a, T, D> = &'a dyn Fn(ViewMut<'_, T, D>) -> sparsefuse::Result<()>;

/// A sparsefuse device that shares its memory with a candle device.
pub trait Bridge: Send + Sync + 'static {
    type Device: Backend;

    fn device(&self) -> &Self::Device;

    fn memory<T: Scalar>(storage: &Storage) -> Result<&<Self::Device as Device>::Memory<T>>;

    fn new_storage<T: Scalar>(
        &self,
        layout: Layout,
        fill: Fill<'_, T, Self::Device>,
    ) -> Result<Storage>;

    /// A tensor as an operand, from its `storage_and_layout()`.
    fn view<'a, T: Scalar>(
        &self,
        (storage, layout): &'a (impl std::ops::Deref<Target = Storage>, &candle_core::Layout),
    ) -> Result<View<'a, T, Self::Device>> {
        let strided = Layout::strided(layout.dims(), layout.stride()).wrap()?;
        self.device().view(Self::memory(storage)?, strided.at(layout.start_offset())).wrap()
    }

    fn new_tensor<T: Scalar>(
        &self,
        shape: &[usize],
        fill: Fill<'_, T, Self::Device>,
    ) -> Result<Tensor> {
        let storage = self.new_storage(Layout::packed(shape).wrap()?, fill)?;
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

pub struct Host;

impl Bridge for Host {
    type Device = Cpu;

    fn device(&self) -> &Cpu {
        // Results live in candle's own vectors, so the pool need only keep scratch memory.
        static CPU: LazyLock<Cpu> = LazyLock::new(|| Cpu::with_pool_limit(256 << 20));
        &CPU
    }

    fn memory<T: Scalar>(storage: &Storage) -> Result<&[T]> {
        let Storage::Cpu(storage) = storage else { bail!("expected a tensor on the CPU") };
        storage.as_slice()
    }

    fn new_storage<T: Scalar>(&self, layout: Layout, fill: Fill<'_, T, Cpu>) -> Result<Storage> {
        let len = layout.shape().count();
        let values = bytemuck::try_zeroed_vec(len);
        let mut values = values.map_err(|()| sparsefuse::Error::out_of_memory::<T>(len)).wrap()?;
        self.device().view_mut(&mut values[..], layout).and_then(fill).wrap()?;
        Ok(Storage::Cpu(T::to_cpu_storage_owned(values)))
    }
}
