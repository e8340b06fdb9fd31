//! The wgpu devices of the suite, and what only wgpu has: adopted devices and buffers, the API's
//! limits, and its faults.

use sparsefuse_backend_wgpu::prelude::*;
use sparsefuse_backend_wgpu::wgpu::{self, BufferUsages, Features, Limits};
use sparsefuse_conformance::{Report, Suite, Tests};
use sparsefuse_core::Result;
use sparsefuse_ops_sparse::reference::spgemm_row;

// The whole suite takes a software adapter too long for every change, so by default it runs
// these parts. `api::one_arena` forces each kernel.
const FULL_PARTS: &[&str] = &[
    "memory::",
    "api::",
    "prune::",
    "wgpu::gemm::",
    "wgpu::gemm24::",
    "wgpu::prepacked::",
    "backward::slopes",
    "backward::activations::f16",
    "backward::differences::f32",
    "backward::errors",
    "spgemm::long_b_rows::f64",
    "spgemm::long_a_rows::f64",
    "spgemm::widest::f64",
    "spgemm::laplacian",
    "spgemm::empty",
    "spgemm::errors",
    "filters::mask::f16",
    "filters::by_value::f16",
    "filters::top_k::f16",
    "transposes::matrices",
    "csr::long_rows::f64",
    "csr::vectors::f16",
    "csr::sums::f16",
];
const PLAIN_PARTS: &[&str] = &[
    "memory::",
    "api::",
    "gemm::tiles::f32",
    "gemm24::few_tokens::f16",
    "past_128_mib::gemm::",
    "spgemm::long_b_rows::f32",
];
const CRAMPED_PARTS: &[&str] = &[
    "csr::long_rows::f32",
    "csr::diagonals::f16",
    "api::",
    "prune::shapes",
    "backward::large::f16",
    "gemm::strides::f16",
    "gemm::batches::f16",
    "gemm24::few_tokens::f16",
];

const SPECIALISED_PARTS: &[&str] =
    &["gemm::strides::f16", "gemm::epilogues::f16", "gemm::tiles::f32", "gemm24::few_tokens::f16"];

fn suit_adapter(tests: &mut Tests<Wgpu>, parts: &'static [&'static str]) {
    match tests.device().is_hardware() {
        true => tests.force_at_once(),
        false => tests.by_default_only(parts),
    };
}

fn memory_in_use(dev: &Wgpu) -> Result<usize> {
    dev.synchronize()?;
    let report = dev.device().generate_allocator_report();
    Ok(report.map_or(0, |report| report.total_allocated_bytes as usize))
}

pub fn register(suite: &mut Suite) {
    if let Some(mut tests) = suite.open("wgpu", Wgpu::new) {
        suit_adapter(&mut tests, FULL_PARTS);
        tests.all().limits().threads(memory_in_use);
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
    let plain = WgpuOptions {
        disabled_features,
        limits: Some(Limits::default()),
        always_specialise: false,
    };
    if let Some(mut tests) = suite.open("wgpu-plain", || Wgpu::with_options(&plain)) {
        suit_adapter(&mut tests, PLAIN_PARTS);
        tests.memory().matmul_forcing(&["stream", "tiled-large"]).spgemm().csr();
        tests.add("api::many_workgroups", many_workgroups);
    }

    // Bindings so small that ordinary cases are cut up as those of gigabytes would be.
    let limits = Limits { max_storage_buffer_binding_size: 1 << 17, ..Limits::default() };
    let cramped = WgpuOptions { limits: Some(limits), ..WgpuOptions::default() };
    if let Some(mut tests) = suite.open("wgpu-cramped", || Wgpu::with_options(&cramped)) {
        suit_adapter(&mut tests, CRAMPED_PARTS);
        tests.matmul_forcing(&[]).backward().csr().add("api::spgemm_windows", spgemm_windows);
    }

    // On a GPU, this is the first device again.
    let specialised = WgpuOptions { always_specialise: true, ..WgpuOptions::default() };
    if let Some(mut tests) = suite.open("wgpu-specialised", || Wgpu::with_options(&specialised))
        && !tests.device().is_hardware()
    {
        tests.by_default_only(SPECIALISED_PARTS).matmul_forcing(&[]);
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
    // Eight ones, a bias of a half, and room for the result.
    let values = [&[1.0; 8][..], &[0.5, 0.0]].concat().into_iter().map(f16::from_f32);
    let arena = dev.buffer_from(&values.collect::<Vec<_>>())?.into_inner();
    let view = |shape: &[usize], start| dev.view::<f16>(&arena, Layout::packed(shape)?.at(start));
    let (ones, bias, expected) = (view(&[1, 8], 0)?, view(&[1], 8)?, [f16::from_f32(8.5)]);
    // `lookup` takes only 2:4 weights.
    for kernel in dev.matmul_kernels().into_iter().filter(|&kernel| kernel != "lookup") {
        let product = dev.matmul(ones, ones.t()).bias(bias).kernel(kernel);
        let mut same = arena.clone();
        dev.write(&mut same, 9, &[f16::ZERO])?;
        product.run_into(dev.view_mut(&mut same, Layout::packed([1, 1])?.at(9))?)?;
        for found in [dev.read::<f16>(&arena, 9..10)?.to_vec(), product.run()?.to_vec()?] {
            report.expect(found == expected, format_args!("{found:?} from {kernel} is 8.5"));
        }
    }
    let row = CsrMatrix::new([1, 8], vec![0, 2], vec![1, 7], vec![f16::ONE; 2])?;
    let (row, mut same) = (dev.upload_csr(&row)?, arena.clone());
    let out = dev.view_mut(&mut same, Layout::packed([1, 1])?.at(9))?;
    dev.spmm(&row, ones.t()).bias(bias).run_into(out)?;
    let found = dev.read::<f16>(&arena, 9..10)?[0];
    report.expect(found.to_f32() == 2.5, format_args!("{found} from a CSR product is 2.5"));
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
    let options = WgpuOptions { disabled_features: Features::SHADER_F64, ..Default::default() };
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

/// `per_row` entries in each row, `step` columns apart. Small integers keep every sum exact.
fn stripes<T: Element>(
    [rows, columns]: [usize; 2],
    per_row: usize,
    step: usize,
) -> Result<CsrMatrix<T>> {
    let offsets = (0..=rows).map(|row| (row * per_row) as u64).collect();
    let column = |entry: usize| ((entry / per_row * 7 + entry % per_row * step) % columns) as u32;
    let value = |entry: usize| T::from_f64((entry % 5) as f64 - 2.0);
    let entries = 0..rows * per_row;
    CsrMatrix::new(
        [rows, columns],
        offsets,
        entries.clone().map(column).collect(),
        entries.map(value).collect(),
    )
}

/// Columns and values.
type Row = Vec<(u32, f64)>;

/// Each array in turn is larger than a binding.
fn spgemm_windows(dev: &Wgpu, report: &mut Report) -> Result<()> {
    spgemm_windows_in::<f16>(dev, report)?;
    spgemm_windows_in::<f32>(dev, report)
}

fn spgemm_windows_in<T: Element>(dev: &Wgpu, report: &mut Report) -> Result<()> {
    let cases: [(&str, CsrMatrix<T>, CsrMatrix<T>); 7] = [
        ("the result", stripes([300, 50], 10, 3)?, stripes([50, 9000], 30, 101)?),
        ("windows of a row", stripes([5, 3], 3, 1)?, stripes([3, 30_000], 9000, 3)?),
        ("offsets", stripes([20_000, 20_000], 1, 1)?, stripes([20_000, 99], 1, 1)?),
        ("a", stripes([2, 40_000], 35_000, 1)?, stripes([40_000, 4000], 1, 1)?),
        ("b", stripes([3, 400], 9, 40)?, stripes([400, 5000], 100, 13)?),
        ("giant rows", stripes([9, 3000], 1500, 1)?, stripes([3000, 5000], 5, 17)?),
        ("one row", stripes([3, 2], 2, 1)?, stripes([2, 1 << 30], 17_000, 1001)?),
    ];
    for (name, a, b) in cases {
        let (left, right) = (dev.upload_csr(&a)?, dev.upload_csr(&b)?);
        let product = || dev.spgemm(&left, &right);
        let whole = product().run()?;
        let expected: Vec<Row> = (0..a.shape()[0])
            .map(|row| spgemm_row(&a, &b, row).iter().map(|(at, sum)| (*at, sum.value)).collect())
            .collect();
        let mut check = |call: &str, found: Csr<T, Wgpu>, keep: &dyn Fn(&mut Row)| {
            let found = found.to_host()?;
            let wrong = expected.iter().enumerate().position(|(row, entries)| {
                let mut kept = entries.clone();
                keep(&mut kept);
                let span = found.offsets()[row] as usize..found.offsets()[row + 1] as usize;
                !span.map(|at| (found.columns()[at], found.values()[at].to_f64())).eq(kept)
            });
            let claim = format_args!("{name}, {}, {call}: wrong row {wrong:?}", T::DTYPE);
            report.expect(wrong.is_none(), claim);
            Result::<()>::Ok(())
        };
        let non_zeros = product().drop_zeros().run()?;
        let drop_zeros = |row: &mut Row| row.retain(|(_, value)| *value != 0.0);
        check("mask", product().mask(&non_zeros).run()?, &drop_zeros)?;
        check("drop_zeros", non_zeros, &drop_zeros)?;
        check("plan", product().plan()?.run(&left, &right)?, &|_| ())?;
        if b.shape()[1] < 1 << 20 {
            check("two transposes", dev.transpose_csr(&dev.transpose_csr(&whole)?)?, &|_| ())?;
            check("top_k", product().top_k(200).run()?, &|row| {
                row.sort_by(|left, right| (right.1 + 0.0).total_cmp(&(left.1 + 0.0)));
                row.truncate(200);
                row.sort_by_key(|(column, _)| *column);
            })?;
        }
        check("no filter", whole, &|_| ())?;
    }
    Ok(())
}
