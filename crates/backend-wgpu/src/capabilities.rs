//! What a device offers, in the terms that kernel choice needs.

use sparsefuse_core::{DType, Error, Result};
use sparsefuse_shaders::Constant;
use wgpu::{CooperativeScalarType, DeviceType, Features};

/// Bindings start at a multiple of this, which no adapter's alignment exceeds.
pub(crate) const BINDING_ALIGNMENT: usize = 256;

/// The size of the largest `Params`.
pub(crate) const PARAMS_BYTES: usize = 176;

/// WGSL reaches the bits of an f64 only through a u64.
const F64_FEATURES: Features = Features::SHADER_F64.union(Features::SHADER_INT64);

/// The optional features that some kernel uses.
pub(crate) const USEFUL_FEATURES: Features = Features::SHADER_F16
    .union(F64_FEATURES)
    .union(Features::SUBGROUP)
    .union(Features::IMMEDIATES)
    .union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    pub(crate) f64: bool,
    /// Whether `Params` travel in the command buffer, which saves a copy and a load.
    pub(crate) immediates: bool,
    /// The narrowest and the widest subgroup, if shaders may use them.
    pub(crate) subgroups: Option<[usize; 2]>,
    /// The side of the square f16 fragments that sum in f32.
    pub(crate) fragment_side: Option<usize>,
    pub(crate) storage_bindings: usize,
    pub(crate) workgroup_bytes: usize,
    pub(crate) workgroup_threads: usize,
    pub(crate) groups_per_dimension: usize,
    /// The bytes that one binding can reach, wherever they start.
    pub(crate) binding_bytes: usize,
    pub(crate) buffer_bytes: u64,
    pub(crate) hardware: bool,
    /// Whether each kind of call gets a shader of its own. A driver on the CPU takes seconds to compile
    /// one, so it gets a few short ones: no unrolling, no gathered factors, and a separate epilogue.
    pub(crate) specialises: bool,
    /// A guess at the number of cores, which wgpu does not report.
    pub(crate) cores: usize,
    /// The multiply-adds of one dispatch: well under a second's worth, as watchdogs demand.
    pub(crate) dispatch_work: usize,
}

impl Capabilities {
    pub(crate) fn new(
        device: &wgpu::Device,
        fragments: &[wgpu::CooperativeMatrixProperties],
        always_specialise: bool,
    ) -> Result<Self> {
        let (info, features, limits) = (device.adapter_info(), device.features(), device.limits());
        let binding = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let needs = [
            ("storage buffers", limits.max_storage_buffers_per_shader_stage.into(), 8),
            ("threads in a workgroup", limits.max_compute_invocations_per_workgroup.into(), 256),
            ("bytes in a workgroup", limits.max_compute_workgroup_storage_size.into(), 1 << 14),
            ("workgroups", limits.max_compute_workgroups_per_dimension.into(), 1 << 12),
            ("bytes in a binding", binding, 1 << 16),
        ];
        if let Some((what, found, least)) = needs.iter().find(|(_, found, least)| found < least) {
            return Err(Error::Unsupported(format!(
                "the device allows {found} {what}, and the kernels need {least}"
            )));
        }

        let subgroups = features
            .contains(Features::SUBGROUP)
            .then_some([info.subgroup_min_size as usize, info.subgroup_max_size as usize]);
        let has_side = |&side: &u32| {
            fragments.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                    && shape.ab_type == CooperativeScalarType::F16
                    && shape.cr_type == CooperativeScalarType::F32
            })
        };
        // The kernel loads fragments through vectors, which only SPIR-V allows.
        let cooperative = info.backend == wgpu::Backend::Vulkan
            && features.contains(USEFUL_FEATURES - F64_FEATURES - Features::IMMEDIATES);
        let (cores, work_bits) = match info.device_type {
            DeviceType::DiscreteGpu => (128, 37),
            _ => (16, 34),
        };
        Ok(Self {
            f64: features.contains(F64_FEATURES),
            immediates: features.contains(Features::IMMEDIATES)
                && limits.max_immediate_size as usize >= PARAMS_BYTES,
            subgroups,
            fragment_side: [16, 8]
                .into_iter()
                .find(has_side)
                .filter(|_| cooperative)
                .map(|side| side as usize),
            storage_bindings: limits.max_storage_buffers_per_shader_stage as usize,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            workgroup_threads: limits
                .max_compute_invocations_per_workgroup
                .min(limits.max_compute_workgroup_size_x) as usize,
            groups_per_dimension: limits.max_compute_workgroups_per_dimension as usize,
            binding_bytes: binding.min(1 << 31) as usize - 2 * BINDING_ALIGNMENT,
            buffer_bytes: limits.max_buffer_size,
            hardware: info.device_type != DeviceType::Cpu,
            specialises: always_specialise || info.device_type != DeviceType::Cpu,
            cores,
            dispatch_work: 1 << work_bits,
        })
    }

    /// The constants of `common/element.wgsl`, or an error if the device lacks the type.
    pub(crate) fn element(&self, dtype: DType) -> Result<Vec<Constant>> {
        let name = match dtype {
            DType::F16 => "F16",
            DType::BF16 => "BF16",
            DType::F32 => "F32",
            DType::F64 if self.f64 => "F64",
            DType::F64 => {
                let reason = "f64 needs SHADER_F64 and SHADER_INT64, which this wgpu device lacks";
                return Err(Error::Unsupported(reason.into()));
            }
        };
        let size = dtype.size() as u32;
        Ok(vec![(name, 1), ("HALF", (size == 2).into()), ("CHUNK", 16 / size)])
    }

    /// How many items of `size` bytes make a window, such that the next window is aligned too.
    pub(crate) fn window_len(&self, size: usize) -> usize {
        self.binding_bytes / size / BINDING_ALIGNMENT * BINDING_ALIGNMENT
    }

    /// The workgroups of one dispatch, which spreads them over two dimensions.
    pub(crate) fn most_groups(&self) -> usize {
        self.groups_per_dimension.min(1 << 15).pow(2)
    }

    /// The constant that turns on subgroup operations in `common/team.wgsl` and others.
    pub(crate) fn subgroups_constant(&self) -> Constant {
        ("SUBGROUPS", self.subgroups.is_some().into())
    }
}

/// The bytes of the type that sums products of `dtype`.
pub(crate) fn sum_size(dtype: DType) -> usize {
    dtype.size().max(4)
}
