//! Runs the conformance suite on each backend that a Cargo feature builds in.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::process::ExitCode;

use sparsefuse_conformance::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::from_args();
    #[cfg(feature = "cpu")]
    if let Some(mut tests) = suite.open("cpu", || Ok(sparsefuse_backend_cpu::Cpu::new())) {
        tests.all().limits().threads(|_| Ok(0));
    }

    #[cfg(feature = "cuda")]
    if let Some(mut tests) = suite.open("cuda", || sparsefuse_backend_cuda::Cuda::new(0)) {
        tests.force_kernels_on(|| sparsefuse_backend_cuda::Cuda::new(0)).all().limits();
        cuda::add(tests.threads(sparsefuse_backend_cuda::Cuda::memory_in_use));
    }

    #[cfg(feature = "cuda")]
    suite.add_hidden_device("cuda", "CUDA_VISIBLE_DEVICES", "-1");

    #[cfg(feature = "any")]
    if let Some(mut tests) = suite.open("any", sparsefuse::AnyDevice::auto) {
        // The device inside has had its kernels forced under its own name.
        tests.memory().matmul_forcing(&[]).backward().spgemm().csr();
    }

    #[cfg(feature = "wgpu")]
    wgpu::register(&mut suite);

    suite.run()
}
