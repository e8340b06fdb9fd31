//! Pipelines, built on first use and kept.

use std::collections::HashMap;
use std::sync::Mutex;

use sparsefuse_core::Result;
use sparsefuse_shaders::{Constant, Shader};

use crate::capabilities::PARAMS_BYTES;
use crate::commands::Dispatch;
use crate::device::{Gpu, lock};

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) pipeline: wgpu::ComputePipeline,
    pub(crate) layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<(Shader, Vec<Constant>), Pipeline>>);

impl Pipelines {
    /// A shader and its constants must always come with the same kinds of binding.
    pub(crate) fn get(&self, gpu: &Gpu, dispatch: &Dispatch<'_>) -> Result<Pipeline> {
        let key = (dispatch.shader, dispatch.constants.clone());
        if let Some(known) = lock(&self.0).get(&key) {
            return Ok(known.clone());
        }
        let built = gpu.guard(|| build(gpu, dispatch))?;
        lock(&self.0).insert(key, built.clone());
        Ok(built)
    }
}

fn build(gpu: &Gpu, dispatch: &Dispatch<'_>) -> Pipeline {
    let (device, immediates) = (&gpu.device, gpu.can.immediates);
    let constants = [&dispatch.constants[..], &[("IMMEDIATES", immediates.into())]].concat();
    let label = Some(dispatch.shader.path());
    let source = wgpu::ShaderSource::Wgsl(dispatch.shader.source(&constants).into());
    let mut checks = wgpu::ShaderRuntimeChecks::unchecked();
    checks.bounds_checks = !matches!(
        dispatch.shader,
        Shader::Cooperative | Shader::Lookup | Shader::Reduce | Shader::Stream | Shader::Tiled
    );
    // SAFETY: the GEMM shaders take every index from extents and strides that the builders checked
    // against the buffers. The others follow indices in device memory, and keep their bounds checks.
    // Every loop advances towards a bound, and no divisor is 0, since no empty work is dispatched.
    let module = unsafe {
        device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
    };

    let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let storage = dispatch.bindings.iter().map(|binding| {
        entry(binding.slot, wgpu::BufferBindingType::Storage { read_only: !binding.written })
    });
    let entries: Vec<_> = storage.chain([entry(0, wgpu::BufferBindingType::Uniform)]).collect();
    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: if immediates { PARAMS_BYTES as u32 } else { 0 },
    });
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { pipeline, layout }
}
