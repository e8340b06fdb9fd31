//! The wgpu devices of the suite, and what only wgpu has: adopted devices and buffers, the API's
//! limits, and its faults.

use sparsefuse_backend_wgpu::prelude::*;
use sparsefuse_backend_wgpu::wgpu::{self, BufferUsages, Features, Limits};
use sparsefuse_conformance::{Report, Suite};
use sparsefuse_core::Result;

pub fn register(suite: &mut Suite) {
    if let Some(mut tests) = suite.open("wgpu", Wgpu::new) {
        tests.all();
        tests.add("api::adopted", adopted);
        tests.add("api::one_arena", one_arena);
        tests.add("api::read_async", read_async);
        tests.add("api::bad_buffers", bad_buffers);
        tests.add("api::lost_device", lost_device);
        tests.add("api::no_f64", no_f64);
    }
    // No build has the backend of this name.
    suite.add_hidden_device("wgpu", "WGPU_BACKEND", "noop");

    // WebGPU's limits and no fast path. f64 stays, since it is a type rather than a path.
    let disabled_features = Features::all() - Features::SHADER_F64 - Features::SHADER_INT64;
    let plain = WgpuOptions { disabled_features, limits: Some(Limits::default()) };
    if let Some(mut tests) = suite.open("wgpu-plain", || Wgpu::with_options(&plain)) {
        tests.memory().matmul_forcing(&["stream", "tiled-large"]).spgemm();
        tests.add("api::many_workgroups", many_workgroups);
    }

    // Bindings so small that ordinary cases are cut up as those of gigabytes would be.
    let limits = Limits { max_storage_buffer_binding_size: 1 << 17, ..Limits::default() };
    let cramped = WgpuOptions { limits: Some(limits), ..WgpuOptions::default() };
    if let Some(mut tests) = suite.open("wgpu-cramped", || Wgpu::with_options(&cramped)) {
        tests.matmul_forcing(&[]).spgemm();
    }
}

fn buffer(dev: &Wgpu, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    dev.device().create_buffer(&descriptor)
}

/// The caller's own writes and copies are in order with an adopted device's calls.
fn adopted(host: &Wgpu, report: &mut Report) -> Result<()> {
    let dev = Wgpu::from_device(host.device().clone(), host.queue().clone())?;
    let encode = |values: [f32; 3]| values.map(|value| f16::from_f32(value).to_le_bytes());
    let x = buffer(&dev, 8, BufferUsages::STORAGE | BufferUsages::COPY_DST);
    let mut out = buffer(&dev, 8, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
    let write =
        |values| dev.queue().write_buffer(&x, 0, &[encode(values).concat(), vec![0; 2]].concat());
    write([1.0, 2.0, 3.0]);
    let (column, two) = (Layout::packed([3, 1])?, dev.upload(&[f16::from_f32(2.0)], [1, 1])?);
    dev.matmul(dev.view(&x, column)?, &two).run_into(dev.view_mut(&mut out, column)?)?;
    write([7.0, 7.0, 7.0]);

    let copy = host.zeros::<f16>([4])?;
    host.flush()?;
    let mut encoder = dev.device().create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(&out, 0, copy.memory(), 0, 8);
    dev.queue().submit([encoder.finish()]);
    let found = copy.to_vec()?;
    let expected = [2.0, 4.0, 6.0, 0.0].map(f16::from_f32);
    report.expect(found == expected, format_args!("{found:?} is {expected:?}"));
    Ok(())
}

/// wgpu refuses a dispatch that reads and writes one buffer, even in different places.
fn one_arena(dev: &Wgpu, report: &mut Report) -> Result<()> {
    let values = [1.0f32, 2.0, 3.0, 4.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.0];
    let arena = dev.buffer_from(&values)?.into_inner();
    let view = |shape: &[usize], start| dev.view::<f32>(&arena, Layout::packed(shape)?.at(start));
    let mut same = arena.clone();
    let out = dev.view_mut(&mut same, Layout::packed([1, 1])?.at(9))?;
    dev.matmul(view(&[1, 4], 0)?, view(&[1, 4], 4)?.t()).bias(view(&[1], 8)?).run_into(out)?;
    let found = dev.download::<f32>(&arena, 10)?;
    report.expect(
        found[..9] == values[..9] && found[9] == 10.5,
        format_args!("{found:?} ends in 10.5"),
    );
    Ok(())
}

fn read_async(dev: &Wgpu, report: &mut Report) -> Result<()> {
    let x = dev.upload(&[1.0f32, 2.0, 3.0], [3, 1])?;
    let y = dev.matmul(&x, x.t()).run()?;
    drop(dev.read_async::<f32>(y.memory(), 0..3));
    let found = pollster::block_on(dev.read_async::<f32>(y.memory(), 6..9))?;
    report.expect(found == [3.0, 6.0, 9.0], format_args!("{found:?} is the last row"));
    let past_the_end = pollster::block_on(dev.read_async::<f32>(y.memory(), 0..1 << 20));
    report.expect_invalid(past_the_end, "range", "within");
    Ok(())
}

fn bad_buffers(dev: &Wgpu, report: &mut Report) -> Result<()> {
    let one = dev.upload(&[1.0f32; 4], [1, 4])?;
    let times = |x: &wgpu::Buffer| dev.matmul(dev.view(x, Layout::packed([1, 4])?)?, one.t()).run();
    let uniform = buffer(dev, 16, BufferUsages::UNIFORM);
    report.expect_invalid(times(&uniform), "a", "STORAGE");
    report.expect_invalid(dev.read::<f32>(&uniform, 0..1), "memory", "COPY_SRC");

    let destroyed = buffer(dev, 16, BufferUsages::STORAGE);
    destroyed.destroy();
    let foreign = buffer(&Wgpu::new()?, 16, BufferUsages::STORAGE);
    for bad in [destroyed, foreign] {
        let error = times(&bad).err();
        report
            .expect(matches!(error, Some(Error::Device(_))), format_args!("{error:?} is a fault"));
    }
    report.expect(times(one.memory())?.to_vec()? == [4.0], "the device still works");
    Ok(())
}

fn lost_device(_: &Wgpu, report: &mut Report) -> Result<()> {
    let dev = Wgpu::new()?;
    let x = dev.upload(&[1.0f32], [1, 1])?;
    let a = dev.upload_csr(&CsrMatrix::new([1, 1], vec![0, 1], vec![0], vec![1.0f32])?)?;
    dev.device().destroy();
    let errors = [
        dev.matmul(&x, &x).run().err(),
        dev.prune24(&x).run().err(),
        dev.spgemm(&a, &a).run().err(),
        x.to_vec().err(),
        dev.synchronize().err(),
    ];
    for error in errors {
        report
            .expect(matches!(error, Some(Error::Device(_))), format_args!("{error:?} is a fault"));
    }
    Ok(())
}

fn no_f64(_: &Wgpu, report: &mut Report) -> Result<()> {
    let options = WgpuOptions { disabled_features: Features::SHADER_F64, limits: None };
    let dev = Wgpu::with_options(&options)?;
    let x = dev.upload(&[1.0f64], [1, 1])?;
    let error = dev.matmul(&x, &x).run().err();
    let says_so = matches!(&error, Some(Error::Unsupported(reason)) if reason.contains("f64"));
    report.expect(says_so, format_args!("{error:?} names f64"));
    Ok(())
}

/// The stream kernel gives each batch a workgroup of its own.
fn many_workgroups(dev: &Wgpu, report: &mut Report) -> Result<()> {
    let values: Vec<f32> = (0..70_001).map(|batch| (batch % 2039) as f32).collect();
    let x = dev.upload(&values, [values.len(), 1, 1])?;
    let squares = dev.matmul(&x, &x).kernel("stream").run()?.to_vec()?;
    let wrong = values.iter().zip(squares).position(|(value, square)| value * value != square);
    report.expect(wrong.is_none(), format_args!("the first wrong batch, {wrong:?}, is none"));
    Ok(())
}
