//! The product kernels that the images hold.

use sparsefuse_core::DType;
use sparsefuse_kernels::{self as images, Module};

use crate::device::Facts;

/// Rows of weights that a warpgroup or a block takes: two slabs of 64.
pub(super) const PANEL: usize = 128;

/// A design of kernel. The source that each names describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// `hopper_cluster.cuh`.
    Cluster,
    /// `hopper_persistent.cuh` on 16-bit operands, with warpgroups that take turns.
    Turns,
    /// The same, with warpgroups that join on each tile.
    Joint,
    /// Joint, on f32 as three bf16 parts.
    Parts,
    /// In turns, on f32 rounded to TF32.
    Tf32,
    /// `gemm_ampere.cu`.
    Mma,
    /// `gemm_wide.cu`, on the f64 tensor cores.
    Wide,
    /// The same, on f32 by FMA.
    Fma,
    /// `gemm_direct.cu`.
    Direct,
    /// The same, for K within one step.
    Shallow,
    /// `gemm_dots.cu`.
    Dots,
    /// `gemm_stream.cu`.
    Stream,
}

impl Family {
    pub fn is_hopper(self) -> bool {
        self.is_persistent() || self == Self::Cluster
    }

    pub fn is_persistent(self) -> bool {
        matches!(self, Self::Turns | Self::Joint | Self::Parts | Self::Tf32)
    }

    /// Whether [`warp_tiles`](super::warp_tiles) describes it.
    pub fn has_warp_tiles(self) -> bool {
        matches!(self, Self::Wide | Self::Fma | Self::Direct | Self::Shallow | Self::Dots)
    }

    pub fn module(self, dtype: DType) -> &'static Module {
        match self {
            Self::Cluster | Self::Turns | Self::Joint if dtype == DType::F16 => {
                &images::GEMM_F16_SM90
            }
            Self::Cluster | Self::Turns | Self::Joint => &images::GEMM_BF16_SM90,
            Self::Parts | Self::Tf32 => &images::GEMM_F32_SM90,
            Self::Mma => &images::GEMM_AMPERE,
            Self::Wide | Self::Fma => &images::GEMM_WIDE,
            Self::Direct | Self::Shallow => &images::GEMM_DIRECT,
            Self::Dots => &images::GEMM_DOTS,
            Self::Stream => &images::GEMM_STREAM,
        }
    }
}

/// A family at one tile size. The images hold it for each type and form of weights that it takes.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Kernel {
    pub name: &'static str,
    /// The start of its symbols, which end in the form and the type. Hopper's kernels take their
    /// tokens at run time, so several sizes share one.
    pub symbol: &'static str,
    pub family: Family,
    /// Rows of weights in a block's tile.
    pub rows: usize,
    pub tokens: usize,
    pub variant: Variant,
}

/// What sets one of Hopper's kernels apart in its family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    Usual,
    /// Dense weights whose rows start at any element.
    Shifted,
    /// Outputs that the copy engine cannot move.
    Staged,
    /// Two blocks share each multiprocessor, for short K.
    Twin,
}

/// Each line is a family, its name, any symbol and variant that its sizes share, and those sizes.
macro_rules! kernels {
    (@one $family:ident $name:expr, [$($symbol:literal $variant:ident)?] $rows:literal $tokens:literal) => {
        Kernel {
            name: $name,
            symbol: [$($symbol,)? $name][0],
            family: Family::$family,
            rows: $rows,
            tokens: $tokens,
            variant: [$(Variant::$variant,)? Variant::Usual][0],
        }
    };
    (@line $family:ident $name:literal $shared:tt $rows:literal $($tokens:literal)*) => {
        &[$(kernels!(@one $family concat!($name, "_", $rows, "x", $tokens), $shared $rows $tokens)),*]
    };
    ($($family:ident $name:literal $(as $symbol:literal $variant:ident,)? $rows:literal x $($tokens:literal)*;)*) => {
        &[$(kernels!(@line $family $name [$($symbol $variant)?] $rows $($tokens)*)),*]
    };
}

static KERNELS: &[&[Kernel]] = kernels! {
    Cluster "cluster" as "small_cluster" Usual, 128 x 16 32 48 64;
    Cluster "cluster" as "cluster" Usual, 128 x 80 96 112 128 160 192;
    Cluster "shifted_cluster" as "small_shifted_cluster" Shifted, 128 x 16 32 64;
    Cluster "shifted_cluster" as "shifted_cluster" Shifted, 128 x 96 128;
    Turns "turns" as "turns" Usual, 128 x 64 96 112 128 144 160 176;
    Joint "joint" as "joint" Usual, 128 x 32 48 64 80 96 112 128 144 160 176 192 208 224 240 256;
    Joint "joint" as "tall" Usual, 256 x 64 80 96 112 128 144 160 176;
    Turns "staged_turns" as "staged_turns" Staged, 128 x 32 64 96 112 128;
    Joint "staged_joint" as "staged_tall" Staged, 256 x 64 96 112 128;
    Parts "parts" as "parts" Staged, 256 x 32 48 64 80 96;
    Tf32 "tf32" as "tf32" Staged, 128 x 64 96 128;
    Mma "mma" 128 x 16 64 128;
    Wide "wide" 128 x 32 64 128;
    Wide "wide" 64 x 64;
    Wide "twin" as "twin_64x64" Twin, 64 x 64;
    Fma "fma" 128 x 32 128;
    Direct "direct" 32 x 8;
    Direct "direct" 16 x 16;
    Shallow "shallow" 32 x 8;
    Dots "dots" 1 x 1;
    Stream "stream" 32 x 1 4;
};

impl Kernel {
    pub fn is_shifted(&self) -> bool {
        self.variant == Variant::Shifted
    }

    /// Whether the copy engine moves the output.
    pub fn is_boxed(&self) -> bool {
        self.family.is_persistent() && self.variant == Variant::Usual
    }

    /// Whether each warpgroup takes one slab, which leaves no room for the gated form.
    pub fn has_single_slabs(&self) -> bool {
        self.family == Family::Joint && self.rows == PANEL
    }

    /// Whether a device's image holds it for `dtype`, and the device is fit for it.
    pub fn is_offered(&self, dtype: DType, facts: &Facts) -> bool {
        let widens = dtype == DType::F32
            && matches!(self.family, Family::Wide | Family::Direct | Family::Shallow);
        !widens || (facts.capability == (9, 0) && facts.has_fast_f64)
    }

    fn needs_hopper(&self) -> bool {
        self.family.is_hopper()
            || self.variant == Variant::Twin
            || (self.family == Family::Wide && self.tokens == 128)
    }
}

/// The kernels that a device can run.
pub(super) fn on(facts: &Facts) -> impl Iterator<Item = &'static Kernel> + use<> {
    let hopper = facts.capability == (9, 0);
    KERNELS.iter().copied().flatten().filter(move |kernel| hopper || !kernel.needs_hopper())
}
