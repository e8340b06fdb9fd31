//! The vector activations and roundings of each instruction set, over dense sweeps of inputs.

use sparsefuse_backend_cpu::prelude::*;
use sparsefuse_ops_gemm::reference::{activate, activation_tolerance};

/// One kernel of each instruction set. They differ in their epilogues.
fn kernels(device: &Cpu) -> impl Iterator<Item = &'static str> {
    let plain = |name: &&str| name.ends_with("-outer") && !name.contains("bf16");
    device.matmul_kernels().into_iter().filter(plain)
}

fn inputs() -> impl Iterator<Item = f64> {
    let near = (0..60_000).map(|step| f64::from(step) * 0.000_173_205_080_756_887_7);
    let far = (-1100..1100).map(|power| 2f64.powf(f64::from(power) * 0.93));
    let between = (0..3000).map(|step| 10.0 + f64::from(step) * 0.25);
    let limits = [f64::from(f32::MAX), f64::MAX, f64::INFINITY, f64::NAN];
    near.chain(far).chain(between).chain(limits).flat_map(|x| [x, -x])
}

fn check_activations<T: Element>() {
    let device = Cpu::new();
    let inputs: Vec<T> = inputs().map(T::from_f64).collect();
    let one = device.upload(&[T::from_f64(1.0)], [1, 1]).unwrap();
    let row = device.upload(&inputs, [1, inputs.len()]).unwrap();
    for activation in Activation::ALL {
        let exact: Vec<f64> = inputs.iter().map(|x| activate(activation, x.to_f64())).collect();
        for kernel in kernels(&device) {
            let results =
                device.matmul(&one, &row).activation(activation).kernel(kernel).run().unwrap();
            for ((x, y), &exact) in inputs.iter().zip(results.memory()).zip(&exact) {
                let (error, tolerance) = (
                    (y.to_f64() - exact).abs(),
                    activation_tolerance(T::DTYPE, activation, x.to_f64()),
                );
                let right = error <= tolerance
                    || y.to_f64() == exact
                    || (y.to_f64().is_nan() && exact.is_nan());
                assert!(right, "{kernel}: {activation}({x}) is {y}, not {exact}");
            }
        }
    }
}

#[test]
fn f32_activations_keep_their_error_bound() {
    check_activations::<f32>();
}

#[test]
fn f64_activations_keep_their_error_bound() {
    check_activations::<f64>();
}

/// Scales every 16-bit value by factors whose products are exact in `f32`, so only the store rounds.
fn check_rounding<T: Element>() {
    let device = Cpu::new();
    let values: Vec<T> = (0..=u16::MAX).map(bytemuck::cast).collect();
    let one = device.upload(&[T::from_f64(1.0)], [1, 1]).unwrap();
    let row = device.upload(&values, [1, values.len()]).unwrap();
    for kernel in kernels(&device) {
        for alpha in [1.5, 1.0 + 1.0 / 256.0, f64::from_bits(u64::MAX)] {
            let results = device.matmul(&one, &row).alpha(alpha).kernel(kernel).run().unwrap();
            for (x, y) in values.iter().zip(results.memory()) {
                let expected = T::from_f64(alpha * x.to_f64());
                let both_nan = y.to_f64().is_nan() && expected.to_f64().is_nan();
                assert!(*y == expected || both_nan, "{kernel}: {alpha}·{x} is {y}, not {expected}");
            }
        }
    }
}

#[test]
fn results_round_to_the_nearest_even_16_bit_value() {
    check_rounding::<f16>();
    check_rounding::<bf16>();
}
