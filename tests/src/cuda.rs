//! What only CUDA has: graphs, adopted streams and memory, the per-thread stream, and contexts.

use std::mem::ManuallyDrop;
use std::process::{Command, ExitStatus};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::ScopedJoinHandle;

use sparsefuse_backend_cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use sparsefuse_backend_cuda::cudarc::driver::{CudaContext, CudaGraph, DriverError, result};
use sparsefuse_backend_cuda::prelude::*;
use sparsefuse_conformance::{Report, Tests};
use sparsefuse_core::Result;
use sparsefuse_ops_gemm::reference::Product;
use sparsefuse_ops_sparse::reference::{decompress24, prune24};

/// `[M, N, K]` that split K, that fill whole tiles, and that are odd.
const EXTENTS: [[usize; 3]; 3] = [[4, 64, 4096], [136, 128, 72], [70, 67, 515]];

pub fn add(tests: &mut Tests<Cuda>) {
    tests.add("streams::graph_replay", graph_replay);
    tests.add("streams::planned_spgemm", planned_spgemm);
    tests.add("streams::csr_replay", csr_replay);
    tests.add("streams::adopted", adopted);
    tests.add("streams::per_thread", per_thread);
    tests.add_ignored("limits::lost_device", lost_device);
    tests.add("streams::raw_pointers", raw_pointers);
    tests.add("streams::several_devices", several_devices);
    tests.add("streams::no_such_ordinal", |_, report| {
        let error = Cuda::new(usize::MAX).err();
        report.expect(
            matches!(error, Some(Error::NoDevice(_))),
            format_args!("{error:?} is NoDevice"),
        );
        Ok(())
    });
}

/// A kernel's fault ends every context of its process, so this one runs in a process of its own.
fn lost_device(device: &Cuda, report: &mut Report) -> Result<()> {
    const ALONE: [&str; 3] = ["--ignored", "--exact", "cuda::limits::lost_device"];
    if !std::env::args().skip(1).eq(ALONE) {
        let status =
            std::env::current_exe().and_then(|path| Command::new(path).args(ALONE).status());
        let passed = status.as_ref().is_ok_and(ExitStatus::success);
        report.expect(passed, format_args!("{status:?} is success"));
        return Ok(());
    }
    let x = device.zeros::<f32>([8, 8])?;
    let a = device.upload_csr(&CsrMatrix::new([1, 1], vec![0, 1], vec![0], vec![1.0])?)?;
    // SAFETY: nothing is mapped there, so reading it faults. It is never freed.
    let nowhere = ManuallyDrop::new(unsafe { device.stream().upgrade_device_ptr(256, 64) });
    device.matmul(device.view(&nowhere, Layout::packed([8, 8])?)?, &x).run()?;
    let results = [
        device.synchronize(),
        x.to_vec().map(drop),
        device.upload(&vec![0f32; 4 << 20], [4 << 20]).map(drop),
        device.matmul(&x, &x).run().map(drop),
        device.prune24(&x).run().map(drop),
        device.spgemm(&a, &a).run().map(drop),
    ];
    for result in results {
        report
            .expect(matches!(result, Err(Error::Device(_))), format_args!("{result:?} is a fault"));
    }
    Ok(())
}

/// cudarc may wait for the whole context when it makes a stream, which would end any capture.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn driver<T>(result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|error| Error::Device(error.to_string()))
}

/// The operands of `x · wᵀ` on the host.
struct Layer<T> {
    extents: [usize; 3],
    x: Vec<T>,
    w: Vec<T>,
}

impl<T: Element> Layer<T> {
    fn random(extents @ [m, n, k]: [usize; 3]) -> Self {
        let draw = |len| (0..len).map(|_| T::from_f64(fastrand::f64() - 0.5)).collect();
        Self { extents, x: draw(m * k), w: draw(n * k) }
    }

    fn pruned(&self) -> Result<Self> {
        let w = decompress24(&prune24(&self.w, [self.extents[1], self.extents[2]])?);
        Ok(Self { extents: self.extents, x: self.x.clone(), w })
    }

    fn upload(&self, device: &Cuda) -> Result<[Tensor<T, Cuda>; 2]> {
        let [m, n, k] = self.extents;
        Ok([device.upload(&self.x, [m, k])?, device.upload(&self.w, [n, k])?])
    }

    fn check(&self, report: &mut Report, what: &str, actual: &[T]) {
        let [x, w] =
            [&self.x, &self.w].map(|values| Vec::from_iter(values.iter().map(|x| x.to_f64())));
        let expected = Product::new(T::DTYPE, self.extents, &x, &w).elements();
        report.expect_elements(actual, &expected, format_args!("{what} of {:?}", self.extents));
    }
}

fn capture(device: &Cuda, work: &mut dyn FnMut() -> Result<()>) -> Result<CudaGraph> {
    let stream = device.stream();
    driver(stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
    let queued = work();
    let graph = driver(stream.end_capture(CUgraphInstantiate_flags(0)));
    queued.and(graph)?.ok_or_else(|| Error::Device("the capture made no graph".into()))
}

fn graph_replay(_: &Cuda, report: &mut Report) -> Result<()> {
    let _turn = take_turn();
    for extents @ [m, n, _] in EXTENTS {
        let device = Cuda::new(0)?;
        let [mut x, mut w] = Layer::<bf16>::random(extents).upload(&device)?;
        let (mut y, mut y24) = (device.zeros([m, n])?, device.zeros([m, n])?);
        let mut w24 = device.prune24(&w).run()?;
        let mut work = || {
            device.matmul(&x, w.t()).run_into(&mut y)?;
            device.prune24(&w).run_into(&mut w24)?;
            device.matmul(&x, w24.t()).run_into(&mut y24)
        };
        work()?;
        let graph = capture(&device, &mut work)?;
        for larger in [[33, 136, 8192], [1031, 1033, 1039]] {
            // A call that wants more scratch must leave the graph's where it is.
            let [a, b] = Layer::<bf16>::random(larger).upload(&device)?;
            device.matmul(&a, b.t()).run()?;
            let layer = Layer::random(extents);
            device.write(x.memory_mut(), 0, &layer.x)?;
            device.write(w.memory_mut(), 0, &layer.w)?;
            driver(graph.launch())?;
            layer.check(report, "a dense replay", &y.to_vec()?);
            layer.pruned()?.check(report, "a 2:4 replay", &y24.to_vec()?);
        }
    }
    Ok(())
}

/// The matrices' first products are in the capture, where no pattern can be analysed.
fn csr_replay(_: &Cuda, report: &mut Report) -> Result<()> {
    const N: usize = 5000;
    let _turn = take_turn();
    let device = Cuda::new(0)?;
    let random = |len| Vec::from_iter((0..len).map(|_| 0.5 + fastrand::f64()));
    // The diagonal and a full first row.
    let rows = Vec::from_iter((0..N).chain([0; N]));
    let columns = Vec::from_iter((0..N).chain(0..N));
    let mut a =
        device.upload_csr(&CsrMatrix::from_triplets([N, N], &rows, &columns, &random(2 * N))?)?;
    let (x, mut y) = (device.upload(&random(N), [N])?, device.zeros([N])?);
    let mut diagonal = device.diagonal(&a).run()?;
    let mut scaled = device.scale_rows(&a, &diagonal).run()?;
    let mut transpose = device.transpose_csr(&a)?;
    let mut sum = device.add_csr(&scaled, &transpose).run()?;
    device.transpose_csr_into(&a, &mut transpose)?;
    let mut work = |a: &Csr<f64, Cuda>, y: &mut Tensor<f64, Cuda>| {
        device.diagonal(a).run_into(&mut diagonal)?;
        device.scale_rows(a, &diagonal).run_into(&mut scaled)?;
        device.transpose_csr_into(a, &mut transpose)?;
        device.add_csr(&scaled, &transpose).run_into(&mut sum)?;
        device.spmm(&sum, &x).run_into(&mut *y)?;
        device.spmm(a, &x).add_into(y)
    };
    // The second capture has the analyses of the first round's direct calls.
    for _ in 0..2 {
        let graph = capture(&device, &mut || work(&a, &mut y))?;
        a.set_values(&random(a.nnz()))?;
        driver(graph.launch())?;
        let replayed = y.to_vec()?;
        work(&a, &mut y)?;
        report.expect(replayed == y.to_vec()? && replayed[0] > 0.0, "a replay equals the calls");
    }
    Ok(())
}

/// A capture fails if a call waits, so this also shows that a plan's repeat does not.
fn planned_spgemm(_: &Cuda, report: &mut Report) -> Result<()> {
    let _turn = take_turn();
    let device = Cuda::new(0)?;
    let small_integers = |len| Vec::from_iter((0..len).map(|_| f64::from(fastrand::i8(-3..=3))));
    let random = |shape: [usize; 2], len| {
        let [rows, columns] =
            shape.map(|extent| Vec::from_iter((0..len).map(|_| fastrand::usize(..extent))));
        device.upload_csr(&CsrMatrix::from_triplets(shape, &rows, &columns, &small_integers(len))?)
    };
    let (mut a, mut p) = (random([900, 900], 9000)?, random([900, 300], 2700)?);
    let mut plan = device.triple_product(p.t(), &a, &p).upper_triangle().plan()?;
    let mut coarse = plan.run(p.t(), &a, &p)?;
    let graph = capture(&device, &mut || plan.run_into(p.t(), &a, &p, &mut coarse))?;
    for _ in 0..2 {
        a.set_values(&small_integers(a.nnz()))?;
        p.set_values(&small_integers(p.nnz()))?;
        driver(graph.launch())?;
        let fresh = device.triple_product(p.t(), &a, &p).upper_triangle().run()?;
        report.expect(coarse.to_host()? == fresh.to_host()?, "a replay equals a fresh product");
    }
    Ok(())
}

/// The caller's slices serve as operands and output, with no wait by the caller.
fn adopted(_: &Cuda, report: &mut Report) -> Result<()> {
    let _turn = take_turn();
    let context = driver(CudaContext::new(0))?;
    let streams = [context.default_stream(), driver(context.new_stream())?];
    for (ours, theirs) in [(0, 0), (1, 1), (0, 1), (1, 0)] {
        let (device, stream) = (Cuda::from_stream(streams[ours].clone())?, &streams[theirs]);
        for extents @ [m, n, k] in EXTENTS {
            let layer = Layer::<f32>::random(extents);
            let (x, w) =
                (driver(stream.clone_htod(&layer.x))?, driver(stream.clone_htod(&layer.w))?);
            let mut y = driver(stream.alloc_zeros(m * n))?;
            let (x, w) = (
                device.view(&x, Layout::packed([m, k])?)?,
                device.view(&w, Layout::packed([n, k])?)?,
            );
            device.matmul(x, w.t()).run_into(device.view_mut(&mut y, Layout::packed([m, n])?)?)?;
            let actual = driver(stream.clone_dtoh(&y))?;
            driver(stream.synchronize())?;
            layer.check(report, &format!("stream {ours} on slices of stream {theirs}"), &actual);
        }
    }
    Ok(())
}

/// One handle is a different stream on each thread, so these calls overlap on the GPU.
fn per_thread(_: &Cuda, report: &mut Report) -> Result<()> {
    let _turn = take_turn();
    let device = Cuda::from_stream(driver(CudaContext::new(0))?.per_thread_stream())?;
    let repeat = |layer: &Layer<bf16>| -> Result<Vec<Vec<bf16>>> {
        let [x, w] = layer.upload(&device)?;
        let queued: Result<Vec<_>> = (0..24).map(|_| device.matmul(&x, w.t()).run()).collect();
        queued?.iter().map(Tensor::to_vec).collect()
    };
    // The second round's threads may inherit the scratch of the first's.
    for extents in [EXTENTS[0], EXTENTS[2]] {
        let layers = [extents; 6].map(Layer::random);
        let results = std::thread::scope(|scope| {
            let threads = layers.each_ref().map(|layer| scope.spawn(|| repeat(layer)));
            threads.map(|thread| thread.join().expect("no call panics"))
        });
        for (layer, results) in layers.iter().zip(results) {
            let mut results = results?;
            results.dedup();
            results.iter().for_each(|actual| layer.check(report, "a thread's product", actual));
        }
    }
    Ok(())
}

/// Memory and a stream that cudarc does not own serve as they are, and outlive their borrowers.
fn raw_pointers(_: &Cuda, report: &mut Report) -> Result<()> {
    const BYTES: usize = 4 << 20;
    let _turn = take_turn();
    let context = driver(CudaContext::new(0))?;
    let stream = driver(result::stream::create(result::stream::StreamKind::NonBlocking))?;
    // SAFETY: the stream is destroyed after the device.
    let device = Cuda::from_stream(unsafe { context.wrap_borrowed_stream(stream) })?;
    // SAFETY: the memory is written before it is read.
    let blocks = unsafe { [result::malloc_sync(BYTES), result::malloc_async(stream, BYTES)] };
    for block in blocks {
        let block = driver(block)?;
        // The second start is aligned to an element and no more.
        for (extents @ [m, n, k], start) in EXTENTS.into_iter().flat_map(|e| [(e, 0), (e, 2)]) {
            let layer = Layer::<bf16>::random(extents);
            let [x_at, w_at, y_at] = [0, 1, 2].map(|part| block + start + (part << 20));
            // SAFETY: the three ranges lie apart within the block, and all work is on one stream.
            let (x, w, mut y) = unsafe {
                driver(result::memcpy_htod_async(x_at, &layer.x, stream))?;
                driver(result::memcpy_htod_async(w_at, &layer.w, stream))?;
                let borrow = |address, len| device.borrow_raw::<bf16>(address, len);
                (borrow(x_at, m * k)?, borrow(w_at, n * k)?, borrow(y_at, m * n)?)
            };
            report.expect(x.view(Layout::packed([m + 1, k])?).is_err(), "a view is bounded");
            let (x, w) = (x.view(Layout::packed([m, k])?)?, w.view(Layout::packed([n, k])?)?);
            let out = Layout::packed([m, n])?;
            device.matmul(x, w.t()).run_into(y.view_mut(out)?)?;
            layer.check(report, "a raw product", &device.download(y.memory(), m * n)?);
            device.matmul(x, device.prune24(w).run()?.t()).run_into(y.view_mut(out)?)?;
            layer.pruned()?.check(
                report,
                "a raw 2:4 product",
                &device.download(y.memory(), m * n)?,
            );
        }
        let host = [0.0f32; 4];
        let on_host = host.as_ptr().addr() as u64;
        for (address, len) in
            [(0, 1), (block + 2, 1), (block, 1 << 44), (block, usize::MAX), (on_host, 4)]
        {
            // SAFETY: no call uses the memory.
            let error = unsafe { device.borrow_raw::<f32>(address, len) }.err();
            let is_refused = matches!(error, Some(Error::Invalid { operand: "address", .. }));
            report.expect(is_refused, format_args!("{len} at {address:#x} is refused: {error:?}"));
        }
        // SAFETY: the device has been waited for. This fails if a borrower freed the block.
        driver(unsafe { result::free_sync(block) })?;
    }
    drop(device);
    // SAFETY: nothing holds the stream any more.
    driver(unsafe { result::stream::destroy(stream) })
}

/// Every GPU, and a second context on the first: to the driver, that is as foreign as another GPU.
fn several_devices(_: &Cuda, report: &mut Report) -> Result<()> {
    let _turn = take_turn();
    let mut devices = (0..Cuda::count()?).map(Cuda::new).collect::<Result<Vec<_>>>()?;
    let context = driver(CudaContext::new_non_primary(0, 0))?;
    devices.push(Cuda::from_stream(driver(context.new_stream())?)?);
    for extents in EXTENTS {
        // Each step goes round all the devices, so each call finds another's context current.
        let layers = Vec::from_iter(devices.iter().map(|_| Layer::<bf16>::random(extents)));
        let operands = devices.iter().zip(&layers).map(|(device, layer)| layer.upload(device));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let each = || devices.iter().zip(&operands);
        let packed = each().map(|(device, [_, w])| device.prune24(w).run());
        let packed = packed.collect::<Result<Vec<_>>>()?;
        let dense = each().map(|(device, [x, w])| device.matmul(x, w.t()).run());
        let dense = dense.collect::<Result<Vec<_>>>()?;
        let sparse = std::thread::scope(|scope| {
            let threads = each().zip(&packed).map(|((device, [x, _]), w24)| {
                scope.spawn(move || device.matmul(x, w24.t()).run())
            });
            let join = |thread: ScopedJoinHandle<'_, _>| thread.join().expect("no call panics");
            Vec::from_iter(threads).into_iter().map(join).collect::<Result<Vec<_>>>()
        })?;
        for ((layer, dense), sparse) in layers.iter().zip(dense).zip(sparse) {
            layer.check(report, "a product among devices", &dense.to_vec()?);
            layer.pruned()?.check(report, "a 2:4 product among devices", &sparse.to_vec()?);
        }
        let [x, _] = &operands[0];
        for weights in [operands[1][1].t().into(), packed[1].t()] {
            let error = devices[0].matmul(x, weights).run().err();
            let is_refused =
                error.as_ref().is_some_and(|e| e.to_string().contains("another context"));
            report.expect(is_refused, format_args!("another device's weights: {error:?}"));
        }
    }
    let shear =
        |above: f64| CsrMatrix::new([2, 2], vec![0, 2, 3], vec![0, 1, 1], vec![1.0, above, 1.0]);
    let matrices = devices.iter().map(|device| device.upload_csr(&shear(3.0)?));
    let matrices = matrices.collect::<Result<Vec<_>>>()?;
    for (device, a) in devices.iter().zip(&matrices) {
        report.expect(device.spgemm(a, a).run()?.to_host()? == shear(6.0)?, "a square is right");
    }
    report.expect(devices[0].spgemm(&matrices[0], &matrices[1]).run().is_err(), "a foreign CSR");
    // Closing one device leaves the others working.
    drop((matrices, devices.pop(), context));
    let layer = Layer::<f32>::random(EXTENTS[0]);
    let [x, w] = layer.upload(&devices[0])?;
    layer.check(report, "a later product", &devices[0].matmul(&x, w.t()).run()?.to_vec()?);
    Ok(())
}
