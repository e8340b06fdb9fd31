//! What `AnyDevice` adds to the devices inside it.

use sparsefuse::prelude::*;

#[test]
fn kinds_parse_from_their_names() {
    for kind in DeviceKind::ALL {
        assert_eq!(kind.to_string().parse(), Ok(kind));
    }
    assert!(matches!("tpu".parse::<DeviceKind>(), Err(Error::Invalid { operand: "device", .. })));
}

#[test]
fn a_kind_opens_as_itself_or_is_missing() {
    assert_ne!(AnyDevice::auto().unwrap().kind(), DeviceKind::Auto);
    for kind in [DeviceKind::Cpu, DeviceKind::Cuda, DeviceKind::Wgpu] {
        match AnyDevice::open(kind) {
            Ok(device) => assert_eq!(device.kind(), kind),
            Err(error) => assert!(kind != DeviceKind::Cpu && matches!(error, Error::NoDevice(_))),
        }
    }
}

#[test]
fn memory_of_another_backend_is_an_error() -> sparsefuse::Result<()> {
    let cpu = AnyDevice::open(DeviceKind::Cpu)?;
    // The box of a box is no buffer of the CPU's.
    let foreign = sparsefuse::AnyBuffer::new(&cpu, cpu.buffer_from(&[1.0f32])?);
    let (foreign, ours) = (Tensor::from_buffer(&cpu, foreign, [1, 1])?, cpu.zeros([1, 1])?);
    let error = cpu.matmul(&ours, &ours).residual(&foreign).run().unwrap_err();
    assert!(matches!(error, Error::Invalid { operand: "residual", .. }), "{error}");
    assert!(foreign.memory().memory::<Cpu>().is_none());
    assert_eq!(ours.memory().memory::<Cpu>(), Some(&[0.0][..]));
    Ok(())
}

#[test]
fn a_tensor_whose_memory_was_swapped_for_less_is_refused() -> sparsefuse::Result<()> {
    let dev = AnyDevice::open(DeviceKind::Cpu)?;
    let (whole, mut shrunk) = (dev.zeros::<f32>([64, 64])?, dev.zeros([64, 64])?);
    *shrunk.memory_mut() = dev.allocate(1)?;
    let as_operand = dev.matmul(&shrunk, &whole).run();
    assert!(matches!(as_operand, Err(Error::Invalid { operand: "a", .. })));
    let as_output = dev.matmul(&whole, &whole).run_into(&mut shrunk);
    assert!(matches!(as_output, Err(Error::Invalid { operand: "out", .. })));
    Ok(())
}
