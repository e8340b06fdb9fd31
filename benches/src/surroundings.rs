//! What a program pays around the kernels: opening a device, its first call, transfers and checks.

use std::time::Instant;

use serde::Deserialize;
use serde_json::{Value, json};
use sparsefuse::prelude::*;
use sparsefuse::reference::prune24;
use sparsefuse_cli::timing::{Method, NormalMatrix};

use crate::Result;
use crate::matrices::Source;

fn timed<R>(work: impl FnOnce() -> R) -> (f64, R) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1e6, result)
}

/// Opens a device, and says how long that took beyond the start of CUDA's driver and context.
pub fn open(name: &str) -> Result<(AnyDevice, Value)> {
    let (driver_us, _context) = timed(|| {
        #[cfg(feature = "cuda")]
        (name == "cuda" && Cuda::count().is_ok())
            .then(|| sparsefuse::cuda::cudarc::driver::CudaContext::new(0))
    });
    let (open_us, device) = timed(|| match name {
        "cpu-unpooled" => Ok(AnyDevice::Cpu(Cpu::with_pool_limit(0))),
        _ => AnyDevice::open(name.parse()?),
    });
    let device = device?;
    let facts = json!({ "name": device.name(), "driver_us": driver_us, "open_us": open_us });
    Ok((device, facts))
}

/// One of the three products.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Work {
    Dense,
    Sparse24,
    Spgemm,
}

/// One small product from host to host, timed once.
pub(crate) fn round_trip<T: Element>(device: &AnyDevice, work: Work) -> Result<f64> {
    let shape @ [side, _] = [256, 256];
    let values = vec![T::from_f64(1.0); side * side];
    let (offsets, columns) = ((0..=side as u64).collect(), (0..side as u32).collect());
    let identity = CsrMatrix::new(shape, offsets, columns, values[..side].to_vec())?;
    let (us, last) = timed(|| -> Result<_> {
        let x = device.upload(&values, shape)?;
        Ok(match work {
            Work::Dense => (device.matmul(&x, x.t()).run()?.to_vec()?[0], side),
            Work::Sparse24 => {
                let pruned = device.prune24(&x).run()?;
                (device.matmul(&x, pruned.t()).run()?.to_vec()?[0], side / 2)
            }
            Work::Spgemm => {
                let a = device.upload_csr(&identity)?;
                (device.spgemm(&a, &a).run()?.to_host()?.values()[0], 1)
            }
        })
    });
    let (actual, expected) = last?;
    (actual.to_f64() == expected as f64).then_some(us).ok_or_else(|| "wrong result".into())
}

/// `upload` and `to_vec` of ordinary host memory, and what the link allows each way.
pub(crate) fn transfers(device: &AnyDevice, bytes: usize, method: Method) -> Result<Value> {
    let values = NormalMatrix::<f32>::new([bytes / 4096, 1024], 1.0, 1).to_vec()?;
    let (upload, tensor) = method.time_blocking(|| {
        device
            .upload(&values, [values.len()])
            .and_then(|tensor| device.synchronize().map(|()| tensor))
    })?;
    let (read, back) = method.time_blocking(|| tensor.to_vec())?;
    if back != values {
        return Err("other values came back".into());
    }
    let peers = match device {
        #[cfg(feature = "cuda")]
        AnyDevice::Cuda(cuda) => driver_transfers(cuda, &values, method)?,
        _ => {
            let copy = json!({ "Vec::clone": method.time_blocking(|| Ok(values.clone()))?.0 });
            [copy.clone(), copy]
        }
    };
    Ok(json!({ "upload": [upload, peers[0]], "read-back": [read, peers[1]] }))
}

/// The link's times are those of page-locked memory. The driver's are those of the same vectors.
#[cfg(feature = "cuda")]
fn driver_transfers(cuda: &Cuda, values: &[f32], method: Method) -> Result<[Value; 2]> {
    use sparsefuse::cuda::cudarc::driver::DriverError;

    let stream = cuda.stream();
    let time = |copy: &mut dyn FnMut() -> std::result::Result<Vec<f32>, DriverError>| {
        let wait = |made| stream.synchronize().map(|()| made);
        let call = || copy().and_then(wait).map_err(|error| Error::Device(error.to_string()));
        method.time_blocking(call).map(|(us, _)| us)
    };
    let mut on_device = stream.clone_htod(values)?;
    // SAFETY: the memory is only copied, and any bits are valid.
    let mut locked = unsafe { cuda.context().alloc_pinned::<f32>(values.len()) }?;
    let none = |()| Vec::new();
    let up = json!({
        "link": time(&mut || stream.memcpy_htod(&locked, &mut on_device).map(none))?,
        "driver": time(&mut || stream.memcpy_htod(values, &mut on_device).map(none))?,
    });
    let down = json!({
        "link": time(&mut || stream.memcpy_dtoh(&on_device, &mut locked).map(none))?,
        "driver": time(&mut || stream.clone_dtoh(&on_device))?,
    });
    Ok([up, down])
}

/// Each call that checks a caller's arrays: its time, and the bytes that it has to read.
pub(crate) fn validation(device: &AnyDevice, source: &Source, method: Method) -> Result<Value> {
    let matrix = source.matrix()?;
    let (shape, on_device) = (matrix.shape(), device.upload_csr(&matrix)?);
    let pattern_bytes = size_of_val(matrix.offsets()) + size_of_val(matrix.columns());
    let (offsets, columns, values) = (on_device.offsets(), on_device.columns(), on_device.values());
    let (view, ()) = method
        .time_blocking(|| device.view_csr::<f64>(shape, offsets, columns, values).map(drop))?;
    let mut parts = matrix.into_parts();
    let (new, ()) = method.time_blocking(|| {
        let (offsets, columns, values) = std::mem::take(&mut parts);
        CsrMatrix::new(shape, offsets, columns, values).map(|matrix| parts = matrix.into_parts())
    })?;

    let shape = [2048, 4096];
    let mut parts =
        prune24(&NormalMatrix::<f16>::new(shape, 1.0, 1).to_vec()?, shape)?.into_parts();
    let metadata_bytes = size_of_val(&*parts.1);
    let (new24, ()) = method.time_blocking(|| {
        let (values, metadata) = std::mem::take(&mut parts);
        Sparse24Matrix::new(shape, values, metadata).map(|weights| parts = weights.into_parts())
    })?;
    Ok(json!({
        "CsrMatrix::new": [new, pattern_bytes],
        "view_csr": [view, pattern_bytes],
        "Sparse24Matrix::new": [new24, metadata_bytes],
    }))
}
