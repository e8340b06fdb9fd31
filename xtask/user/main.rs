//! A new user's program: the three products on each device that its one dependency gives.

use dependency::prelude::*;

fn products<D: Backend>(name: &str, dev: Result<D, Error>) -> Result<(), Error> {
    let dev = match dev {
        Err(Error::NoDevice(reason)) if name != "cpu" => {
            println!("{name}: built, and skipped: {reason}");
            return Ok(());
        }
        dev => dev?,
    };
    let x = dev.upload(&[1.0f32, 2.0, 3.0, 4.0], [1, 4])?;
    let w = dev.upload(&[1.0, -3.0, 2.0, 0.5, -4.0, 1.0, -5.0, 3.0], [2, 4])?;
    assert_eq!(dev.matmul(&x, w.t()).activation(Activation::Relu).run()?.to_vec()?, [3.0, 0.0]);

    let w24 = dev.prune24(&w).run()?;
    assert_eq!(dev.matmul(&x, w24.t()).run()?.to_vec()?, [0.0, -19.0]);

    let a = CsrMatrix::new([2, 2], vec![0, 2, 3], vec![0, 1, 1], vec![1.0f32, 2.0, 3.0])?;
    let a = dev.upload_csr(&a)?;
    assert_eq!(dev.spgemm(&a, &a).run()?.to_host()?.values(), [1.0, 8.0, 9.0]);
    println!("{name}: the three products are right on {}", dev.name());
    Ok(())
}

fn main() -> Result<(), Error> {
    #[cfg(feature = "cpu")]
    products("cpu", Ok(Cpu::new()))?;
    #[cfg(feature = "cuda")]
    products("cuda", Cuda::new(0))?;
    #[cfg(feature = "wgpu")]
    products("wgpu", Wgpu::new())?;
    Ok(())
}
