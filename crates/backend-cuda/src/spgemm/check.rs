//! Checks borrowed CSR arrays where they lie, since reading them back takes longer than a product.

use cudarc::driver::CudaSlice;
use sparsefuse_core::{Device, Result};
use sparsefuse_kernels::CHECK_PATTERN;

use crate::Cuda;
use crate::launch::Launch;

const THREADS: u32 = 512;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

#[repr(C)]
struct Check {
    offsets: u64,
    columns: u64,
    findings: u64,
    rows: u64,
    width: u64,
    column_capacity: u64,
}

pub(super) fn valid_entries(
    device: &Cuda,
    [rows, width]: [usize; 2],
    offsets: &CudaSlice<u64>,
    columns: &CudaSlice<u32>,
) -> Result<Option<usize>> {
    if offsets.len() <= rows {
        return Ok(None);
    }
    let mut findings = device.allocate_zeroed::<u64>(3)?;
    let mut call = device.call()?;
    let check = Check {
        offsets: call.read("offsets", offsets)?,
        columns: call.read("columns", columns)?,
        findings: call.write("findings", &mut findings)?,
        rows: rows as u64,
        width: width as u64,
        column_capacity: columns.len() as u64,
    };
    let kernel = call.kernel(&CHECK_PATTERN, "check_pattern")?;
    let blocks = BLOCKS_PER_MULTIPROCESSOR * device.facts().multiprocessors;
    // SAFETY: `Check` mirrors the kernel's parameter. There is an offset past the last row, and the
    // kernel reads no column past the capacity.
    unsafe { call.launch(kernel, Launch::new(blocks, THREADS), &check) }?;
    drop(call);
    Ok(match *device.read(&findings, 0..3)? {
        [entries, 0, 0] => Some(entries as usize),
        _ => None,
    })
}
