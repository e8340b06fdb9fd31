//! Runs on a candle GPU's own stream, so that its kernels and ours are ordered without a wait.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use candle_core::cuda::cudarc::driver::CudaSlice;
use candle_core::{CudaDevice, CudaStorage, Result, Storage, bail};
use sparsefuse::{Cuda, Device, Layout};

use crate::bridge::{Bridge, Fill, Scalar, Wrap};

pub struct Gpu {
    theirs: CudaDevice,
    ours: Cuda,
}

impl Gpu {
    /// The layers of one device share a handle, and with it their scratch memory and kernels.
    pub fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|gpu| gpu.strong_count() > 0);
        let mut living = open.iter().filter_map(Weak::upgrade);
        if let Some(gpu) = living.find(|gpu| gpu.theirs.id() == device.id()) {
            return Ok(gpu);
        }
        let ours = Cuda::from_stream(device.cuda_stream()).wrap()?;
        let gpu = Arc::new(Self { theirs: device.clone(), ours });
        open.push(Arc::downgrade(&gpu));
        Ok(gpu)
    }

    /// Hands back the memory that loading weights passed through, which candle could not reuse.
    pub fn trim_memory(&self) -> Result<()> {
        self.ours.trim_memory().wrap()
    }
}

impl Bridge for Arc<Gpu> {
    type Device = Cuda;

    fn device(&self) -> &Cuda {
        &self.ours
    }

    fn memory<T: Scalar>(storage: &Storage) -> Result<&CudaSlice<T>> {
        let Storage::Cuda(storage) = storage else { bail!("expected a tensor on a CUDA device") };
        storage.as_cuda_slice()
    }

    fn new_storage<T: Scalar>(&self, layout: Layout, fill: Fill<'_, T, Cuda>) -> Result<Storage> {
        let mut values = self.ours.allocate(layout.shape().count()).wrap()?;
        self.ours.view_mut(&mut values, layout).and_then(fill).wrap()?;
        Ok(Storage::Cuda(CudaStorage::wrap_cuda_slice(values, self.theirs.clone())))
    }
}
