//! The wgpu devices of the suite, and the cases that only wgpu has.

use sparsefuse_backend_wgpu::prelude::*;
use sparsefuse_backend_wgpu::wgpu::{Features, Limits};
use sparsefuse_conformance::Suite;

pub fn register(suite: &mut Suite) {
    if let Some(mut tests) = suite.open("wgpu", Wgpu::new) {
        tests.all();
    }

    // WebGPU's limits and no fast path. f64 stays, since it is a type rather than a path.
    let disabled_features = Features::all() - Features::SHADER_F64 - Features::SHADER_INT64;
    let plain = WgpuOptions { disabled_features, limits: Some(Limits::default()) };
    if let Some(mut tests) = suite.open("wgpu-plain", || Wgpu::with_options(&plain)) {
        tests.all();
    }

    // Bindings so small that ordinary cases are cut up as those of gigabytes would be.
    let limits = Limits {
        max_storage_buffer_binding_size: 1 << 17,
        max_compute_workgroups_per_dimension: 1 << 12,
        ..Limits::default()
    };
    let cramped = WgpuOptions { limits: Some(limits), ..WgpuOptions::default() };
    if let Some(mut tests) = suite.open("wgpu-cramped", || Wgpu::with_options(&cramped)) {
        tests.all();
    }
}
