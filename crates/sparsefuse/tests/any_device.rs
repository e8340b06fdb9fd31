//! What `AnyDevice` adds to the devices inside it.

use std::borrow::Cow;
use std::ops::Range;

use sparsefuse::prelude::*;
use sparsefuse::{Plain, Result};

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
fn memory_of_another_backend_is_an_error() -> Result<()> {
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
fn a_tensor_whose_memory_was_swapped_for_less_is_refused() -> Result<()> {
    let dev = AnyDevice::open(DeviceKind::Cpu)?;
    let (whole, mut shrunk) = (dev.zeros::<f32>([64, 64])?, dev.zeros([64, 64])?);
    *shrunk.memory_mut() = dev.allocate(1)?;
    let as_operand = dev.matmul(&shrunk, &whole).run();
    assert!(matches!(as_operand, Err(Error::Invalid { operand: "a", .. })));
    let as_output = dev.matmul(&whole, &whole).run_into(&mut shrunk);
    assert!(matches!(as_output, Err(Error::Invalid { operand: "out", .. })));
    Ok(())
}

#[test]
fn packed_weights_do_not_pass_for_another_type_or_kind() -> Result<()> {
    for kind in [DeviceKind::Cpu, DeviceKind::Cuda, DeviceKind::Wgpu] {
        let Ok(dev) = AnyDevice::open(kind).inspect_err(|why| eprintln!("skipped: {why}")) else {
            continue;
        };
        let (narrow, wide) = (dev.zeros::<f16>([8, 64])?, dev.zeros::<f32>([8, 64])?);
        let pruned = dev.prune24(&narrow).run()?;
        let Weights::Sparse24(inside) = pruned.t() else { panic!("pruned weights are 2:4") };
        let as_dense = dev.matmul(&narrow, Weights::Prepacked(inside)).run().map(drop);
        let as_f32 = dev.matmul(&wide, Weights::Sparse24(inside)).run().map(drop);
        for result in [as_dense, as_f32] {
            assert!(
                matches!(result, Err(Error::Invalid { operand: "b", .. })),
                "{kind}: {result:?}"
            );
        }
    }
    Ok(())
}

/// A program's own device, which has the CPU's buffers and overstates their size.
#[derive(Clone, Debug)]
struct Boastful(Cpu);

impl Device for Boastful {
    type Memory<T: Plain> = [T];
    type Buffer<T: Plain> = <Cpu as Device>::Buffer<T>;

    fn name(&self) -> String {
        "boastful".into()
    }

    fn capacity<T: Plain>(_: &[T]) -> usize {
        usize::MAX
    }

    fn allocate<T: Plain>(&self, len: usize) -> Result<Self::Buffer<T>> {
        self.0.allocate(len)
    }

    fn allocate_zeroed<T: Plain>(&self, len: usize) -> Result<Self::Buffer<T>> {
        self.0.allocate_zeroed(len)
    }

    fn write<T: Plain>(&self, memory: &mut [T], start: usize, values: &[T]) -> Result<()> {
        self.0.write(memory, start, values)
    }

    fn read<'a, T: Plain>(&self, memory: &'a [T], range: Range<usize>) -> Result<Cow<'a, [T]>> {
        self.0.read(memory, range)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn only_a_backend_vouches_for_the_size_of_its_buffers() -> Result<()> {
    let (dev, other) = (AnyDevice::open(DeviceKind::Cpu)?, Boastful(Cpu::new()));
    let short = sparsefuse::AnyBuffer::new(&other, other.allocate::<f32>(1)?);
    let x = Tensor::from_buffer(&dev, short, [4, 4])?;
    assert!(matches!(dev.matmul(&x, &x).run(), Err(Error::Invalid { operand: "a", .. })));
    Ok(())
}
