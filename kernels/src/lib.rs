//! Compiled CUDA kernels of sparsefuse. `cargo xtask kernels` builds them from `cuda/`.

/// The fatbin of one source file.
#[derive(Debug)]
pub struct Module {
    /// The source file's stem.
    pub name: &'static str,
    /// The fatbin, aligned as the driver requires.
    pub image: &'static [u8],
}

#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

macro_rules! modules {
    ($($constant:ident = $name:literal,)*) => {$(
        #[doc = concat!("The kernels of `cuda/", $name, ".cu`.")]
        pub static $constant: Module = {
            static IMAGE: &Aligned<[u8]> =
                &Aligned(*include_bytes!(concat!("../images/", $name, ".fatbin")));
            Module { name: $name, image: &IMAGE.0 }
        };
    )*};
}

modules! {
    CSR = "csr",
    SPGEMM = "spgemm",
    CHECK_PATTERN = "check_pattern",
    GEMM_AMPERE = "gemm_ampere",
    GEMM_BF16_SM90 = "gemm_bf16_sm90",
    GEMM_DIRECT = "gemm_direct",
    GEMM_DOTS = "gemm_dots",
    GEMM_F16_SM90 = "gemm_f16_sm90",
    GEMM_F32_SM90 = "gemm_f32_sm90",
    GEMM_STREAM = "gemm_stream",
    GEMM_WIDE = "gemm_wide",
    POINTWISE = "pointwise",
    REPACK = "repack",
    SPARSE24 = "sparse24",
}
