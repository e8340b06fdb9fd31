//! The SpGEMM cases beyond the plain product. Filtered results are checked by the scripts, which
//! compare the sum of their values with the peer's.

use std::path::Path;

use serde_json::{Value, json};
use sparsefuse::formats::{FileError, matrix_market};
use sparsefuse::prelude::*;
use sparsefuse_cli::timing::{Method, time_spgemm};

use crate::Result;
use crate::matrices::converted;

/// `a` and what it is multiplied with: itself, or its transpose if it is not square.
fn operands<T: Element, D: Backend>(device: &D, a: &CsrMatrix<T>) -> Result<[Csr<T, D>; 2]> {
    let [rows, columns] = a.shape();
    let transposed = (rows != columns).then(|| a.transpose()).transpose()?;
    Ok([device.upload_csr(a)?, device.upload_csr(transposed.as_ref().unwrap_or(a))?])
}

fn time_and_total<T: Element, D: Backend>(
    product: &Spgemm<T, D>,
    device: &D,
    method: Method,
) -> Result<Value> {
    let (us, result) = method
        .time_blocking(|| product.run().and_then(|result| device.synchronize().map(|()| result)))?;
    let values = device.read(result.values(), 0..result.nnz())?;
    Ok(json!({ "us": us, "total": values.iter().map(|value| value.to_f64()).sum::<f64>() }))
}

/// Each row's `k` most similar rows, in f32.
pub(crate) fn top_k(
    device: &AnyDevice,
    a: CsrMatrix<f64>,
    k: usize,
    keep_above: Option<f64>,
    method: Method,
) -> Result<Value> {
    let [a, b] = operands(device, &converted::<_, f32>(a)?)?;
    let product = device.spgemm(&a, &b).top_k(k);
    time_and_total(&keep_above.into_iter().fold(product, Spgemm::keep_above), device, method)
}

/// The square of a strict lower triangle, masked by itself. Its total is the graph's triangles.
pub(crate) fn triangles(
    device: &AnyDevice,
    lower: &CsrMatrix<f64>,
    method: Method,
) -> Result<Value> {
    let lower = device.upload_csr(lower)?;
    time_and_total(&device.spgemm(&lower, &lower).mask(&lower), device, method)
}

/// A planned repeat into an earlier result. The plan is made on zeros, so stale values cannot pass.
pub(crate) fn planned(device: &AnyDevice, a: &CsrMatrix<f64>, method: Method) -> Result<Value> {
    const CHECKED: usize = 1 << 16;
    let [left, right] = operands(device, a)?;
    let zeros = device.allocate_zeroed::<f64>(a.nnz())?;
    let blank = device.view_csr(left.shape(), left.offsets(), left.columns(), &zeros)?;
    let mut plan = device.spgemm(blank, &right).plan()?;
    let mut out = plan.run(blank, &right)?;
    let (us, ()) = method
        .time_blocking(|| plan.run_into(&left, &right, &mut out).and(device.synchronize()))?;

    let fresh = device.spgemm(&left, &right).run()?;
    for start in [0, fresh.nnz() / 2, fresh.nnz().saturating_sub(CHECKED)] {
        let range = start..fresh.nnz().min(start + CHECKED);
        let (want, got) =
            (device.read(fresh.values(), range.clone())?, device.read(out.values(), range)?);
        if !want.iter().zip(&*got).all(|(want, got)| (want - got).abs() <= 1e-10 * want) {
            return Err("the planned product differs from the fresh one".into());
        }
    }
    Ok(json!({ "us": us, "nnz": out.nnz() }))
}

/// The most memory that a product takes beyond its operands and its result.
pub(crate) fn scratch(device: &AnyDevice, a: &CsrMatrix<f64>) -> Result<Value> {
    let [left, right] = operands(device, a)?;
    let product = device.spgemm(&left, &right);
    // The first call loads the kernels and starts the threads.
    product.run()?;
    let before = peak_bytes(device, true)?;
    let result = product.run()?;
    let result_bytes = 8 * (result.shape()[0] + 1) + 12 * result.nnz();
    let scratch = peak_bytes(device, false)?.saturating_sub(before + result_bytes);
    Ok(json!({ "scratch_bytes": scratch, "result_bytes": result_bytes }))
}

/// A product's scratch, its time, and the products and entries that both should follow.
pub(crate) fn growth(device: &AnyDevice, a: &CsrMatrix<f64>, method: Method) -> Result<Value> {
    let (mut answer, timed) = (scratch(device, a)?, time_spgemm(device, a, method)?);
    answer["us"] = timed.median_us.into();
    answer["work"] = (timed.products + timed.nnz as u64).into();
    Ok(answer)
}

/// The times to read the file at `path` into CSR, and to write that to `copy`.
pub(crate) fn matrix_market(path: &Path, copy: &Path, method: Method) -> Result<Value> {
    let failed = |error: FileError| Error::Device(error.to_string());
    let (read_us, matrix) =
        method.time_blocking(|| matrix_market::read::<f64>(path).map_err(failed))?;
    let (write_us, ()) =
        method.time_blocking(|| matrix_market::write(copy, &matrix).map_err(failed))?;
    let total: f64 = matrix.values().iter().sum();
    Ok(json!({ "read_us": read_us, "write_us": write_us, "nnz": matrix.nnz(), "total": total }))
}

/// The memory in use at its highest since the last `reset`. A CPU device must keep no freed buffers.
fn peak_bytes(device: &AnyDevice, reset: bool) -> Result<usize> {
    device.synchronize()?;
    match device {
        AnyDevice::Cpu(_) => {
            if reset {
                std::fs::write("/proc/self/clear_refs", "5")?;
            }
            let status = std::fs::read_to_string("/proc/self/status")?;
            let peak = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1);
            Ok(peak.ok_or("the system reports no peak memory")?.parse::<usize>()? << 10)
        }
        // A GPU's pool keeps what it has lent, until it is trimmed.
        #[cfg(feature = "cuda")]
        AnyDevice::Cuda(cuda) => {
            if reset {
                cuda.trim_memory()?;
            }
            Ok(cuda.memory_held()?)
        }
        #[cfg(feature = "wgpu")]
        AnyDevice::Wgpu(wgpu) => {
            if reset {
                wgpu.trim_memory();
                wgpu.synchronize()?;
            }
            let report = wgpu.device().generate_allocator_report();
            Ok(report.ok_or("the adapter reports no memory")?.total_allocated_bytes as usize)
        }
        _ => Err("this device's peak memory cannot be measured".into()),
    }
}
