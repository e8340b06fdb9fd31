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
    SPGEMM = "spgemm",
}
