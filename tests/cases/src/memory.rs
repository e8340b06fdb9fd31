//! Buffers, tensors and views.

use std::borrow::{Borrow, BorrowMut};

use sparsefuse_core::ops::GemmOps;
use sparsefuse_core::{Device, Error, Layout, Result, f16};
use sparsefuse_ops_gemm::MatmulExt;

use crate::Report;

/// Odd counts of f16 end, and odd starts begin, inside a 32-bit word.
pub fn copies<D: Device>(device: &D, report: &mut Report) -> Result<()> {
    for len in [0, 1, 3, 8, 1001] {
        let mut values: Vec<f16> = (1..=len).map(|value| f16::from_f32(value as f32)).collect();
        let mut tensor = device.upload(&values, [len])?;
        report.expect(tensor.to_vec()? == values, format_args!("{len} values come back"));
        for range in [len / 3..len / 2, len.min(1)..len.min(2), len / 2..len] {
            values[range.clone()].iter_mut().for_each(|value| *value = -*value);
            device.write(tensor.memory_mut(), range.start, &values[range.clone()])?;
            report.expect(tensor.to_vec()? == values, format_args!("a write changes {range:?}"));
            let part = device.read(tensor.memory(), range.clone())?;
            report.expect(*part == values[range.clone()], format_args!("a read gives {range:?}"));
        }
        // The freed buffer is likely to be used again.
        drop(tensor);
        let zeros = device.zeros::<f16>([len])?.to_vec()?;
        report.expect(zeros == vec![f16::ZERO; len], format_args!("{len} zeros are zero"));
    }
    device.synchronize()
}

/// A backend may move these in pieces. They start and end at odd places, and leave the rest alone.
pub fn large_copies<D: Device>(device: &D, report: &mut Report) -> Result<()> {
    let mut values: Vec<u32> = (0..6_000_001).collect();
    let mut buffer = device.buffer_from(&values)?;
    for range in [3..1 << 20, 1..(1 << 20) + 1, 1_000_003..5_999_999] {
        values[range.clone()].iter_mut().for_each(|value| *value = value.wrapping_mul(7) + 1);
        device.write(buffer.borrow_mut(), range.start, &values[range.clone()])?;
        let part = device.read::<u32>(buffer.borrow(), range.clone())?;
        report.expect(*part == values[range.clone()], format_args!("a read gives {range:?}"));
        let whole = device.download::<u32>(buffer.borrow(), values.len())?;
        report.expect(whole == values, format_args!("a write changes {range:?}"));
    }
    Ok(())
}

/// Operands are dropped as soon as a product is queued, and new buffers take their memory.
pub fn dropped_operands<D: GemmOps>(device: &D, report: &mut Report) -> Result<()> {
    const SIDE: usize = 512;
    let filled = |value| device.upload(&vec![value; SIDE * SIDE], [SIDE, SIDE]);
    let mut operands = Vec::new();
    for turn in 1..=8 {
        operands.push([filled(turn as f32)?, filled(1.0)?]);
    }
    let mut products = Vec::new();
    for [x, w] in operands {
        products.push(device.matmul(&x, &w).run()?);
        drop([x, w]);
        drop([device.zeros::<f32>([SIDE, SIDE])?, device.zeros([SIDE, SIDE])?]);
    }
    for (turn, product) in (1..).zip(products) {
        let right = product.to_vec()?.iter().all(|&sum| sum == (turn * SIDE) as f32);
        report.expect(right, format_args!("product {turn} read its operands before their reuse"));
    }
    Ok(())
}

pub fn errors<D: Device>(device: &D, report: &mut Report) -> Result<()> {
    report.expect_invalid(device.upload(&[f16::ONE; 5], [2, 3]), "values", "5 elements");
    report.expect_invalid(device.zeros::<f16>([1; 7]), "shape", "7 dimensions");
    report.expect_invalid(device.zeros::<f16>([usize::MAX, 2]), "shape", "elements");
    for len in [1 << 46, usize::MAX / 2, usize::MAX] {
        for result in [device.allocate::<f16>(len), device.allocate_zeroed(len)] {
            let error = result.err();
            let refused = matches!(error, Some(Error::OutOfMemory { .. }));
            report.expect(refused, format_args!("{len} values are out of memory, not {error:?}"));
        }
    }

    let mut buffer = device.buffer_from(&[f16::ONE; 64])?;
    let len = D::capacity::<f16>(buffer.borrow());
    for layout in [
        Layout::packed([len + 1])?,
        Layout::packed([len])?.at(1),
        Layout::packed([2])?.at(usize::MAX),
        Layout::strided([3, 2], [usize::MAX / 2 + 1, 1])?,
    ] {
        report.expect_invalid(device.view::<f16>(buffer.borrow(), layout), "view", "within");
    }
    for strides in [[0, 1], [3, 1], [1, 1], [4, 0]] {
        let view = device.view_mut::<f16>(buffer.borrow_mut(), Layout::strided([4, 4], strides)?);
        report.expect_invalid(view, "output view", "overlap");
    }
    for start in [len - 1, usize::MAX] {
        let written = device.write(buffer.borrow_mut(), start, &[f16::ZERO; 2]);
        report.expect(written.is_err(), format_args!("a write at {start} of {len} is refused"));
        let read = device.read::<f16>(buffer.borrow(), start..len + 1);
        report.expect(read.is_err(), format_args!("a read from {start} of {len} is refused"));
    }
    let kept = device.download::<f16>(buffer.borrow(), 64)? == [f16::ONE; 64];
    report.expect(kept, "the device and the buffer survive the errors");
    Ok(())
}
