use std::fmt;
use std::str::FromStr;

use sparsefuse_core::Error;

/// Which device [`AnyDevice::open`](super::AnyDevice::open) opens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum DeviceKind {
    /// CUDA, or else a hardware wgpu adapter, or else the CPU.
    #[default]
    Auto,
    /// The host's processors.
    Cpu,
    /// The first NVIDIA GPU.
    Cuda,
    /// The adapter that wgpu prefers.
    Wgpu,
}

impl DeviceKind {
    /// Every kind, whether or not its backend is built in.
    pub const ALL: [Self; 4] = [Self::Auto, Self::Cpu, Self::Cuda, Self::Wgpu];

    /// The name that [`FromStr`] reads.
    ///
    /// ```
    /// # use sparsefuse::prelude::*;
    /// assert_eq!(DeviceKind::Cuda.name().parse(), Ok(DeviceKind::Cuda));
    /// ```
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|kind| kind.name() == name);
        known.ok_or_else(|| Error::invalid("device", name, "auto, cpu, cuda or wgpu"))
    }
}
