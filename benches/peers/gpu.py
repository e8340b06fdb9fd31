"""Times sparsefuse's CUDA and wgpu devices beside cuBLASLt, cuSPARSELt and cuSPARSE."""

import math
import tempfile
from pathlib import Path

import numpy as np

import gpu_libraries as libraries
import spmm
import surroundings
from harness import (
    BYTES,
    TENFOLD,
    Run,
    Shape,
    build,
    fused_bytes,
    parser,
    peak_scratch,
    planned_repeats,
    run_sections,
    tenfold_growth,
)
from report import Target, Timing, attempt

DENSE = [(m, 4096, 4096) for m in (1, 64, 256, 1024, 4096, 8192)]
DENSE += [(m, 14336, 4096) for m in (1, 1024, 8192)]
DENSE += [(16, 4096, 14336), (16384, 3072, 768), (65536, 256, 256)]
UNTUNED_DENSE = [(4, 3584, 18944), (40, 12288, 4096), (448, 5632, 2048), (1970, 3072, 1024)]
UNTUNED_DENSE += [(2500, 8192, 8192), (10240, 640, 2560), (3, 22016, 8192), (20, 49152, 3072)]
UNTUNED_DENSE += [(144, 6656, 6656), (640, 4608, 12288), (5000, 7168, 5120), (30000, 768, 640)]
ODD = [(4095, 4097, 4099), (2048, 50257, 768)]
UNTUNED_ODD = [(2999, 6001, 1537), (5, 4501, 3501), (120, 7001, 3001), (1100, 3073, 1279)]
BATCHED = [(512, (64, 64, 64)), (96, (512, 512, 64)), (96, (512, 64, 512)), (4096, (16, 16, 128))]

WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]
SPARSE24 = [(m, n, k) for n, k in WEIGHTS for m in (1, 16, 64, 256, 1024, 8192)]
TOKEN_SWEEP = [(m, 14336, 4096) for m in (2, 24, 65, 96, 129, 192, 320, 384, 512, 777, 2048)]
UNTUNED_SPARSE24 = [(m, 18944, 3584) for m in (3, 48, 720)] + [(m, 3072, 8192) for m in (12, 2500)]

WGPU_LARGE, UNTUNED_WGPU_LARGE = [(4096, 4096, 4096)], [(3000, 5120, 2048)]
WGPU_FEW_TOKENS = [(m, n, k) for n, k in WEIGHTS[:2] for m in (1, 4, 8, 16)]
UNTUNED_WGPU_FEW_TOKENS = [(4, 11008, 4096)]
# Two are only sevenfold, so that their results' values fit a buffer of 4 GiB.
WGPU_TENFOLD = TENFOLD | {
    "uniform-1M-8": TENFOLD["uniform-1M-8"] | {"rows": 7 << 20},
    "rmat-16-8": TENFOLD["rmat-16-8"] | {"per_row": 8},
}


def cublas(run: Run, dtype: str, shape: Shape) -> dict[str, Timing]:
    copies = run.copies(shape[1] * shape[2] * BYTES[dtype])
    return {"cuBLAS": attempt(libraries.cublas, dtype, shape, copies)}


def sparse24_bytes(n: int, k: int) -> int:
    """Of 16-bit weights: half of the values, and one bit for each."""
    return n * k + n * k // 8


def dense(run: Run) -> None:
    if not (cuda := run.ours.get("cuda")):
        return
    fused = Target("cuda dense 16-bit, full epilogue / bare cuBLAS", mean=1.0, each=0.9)
    for dtype, listed, others in [("bf16", DENSE, UNTUNED_DENSE), ("f16", DENSE[1::3], [])]:
        for name, shape, untuned in run.products("cuda dense", dtype, listed, others):
            ours, moved = cuda.matmul(dtype, shape, "dense", fused=True), fused_bytes(dtype, shape)
            floor = attempt(libraries.at_bandwidth, moved) if moved else None
            run.report.compare([fused], name, ours, cublas(run, dtype, shape), untuned, floor)

    for name, shape, untuned in run.products("cuda odd", "bf16", ODD, UNTUNED_ODD):
        ours = cuda.matmul("bf16", shape, "dense", fused=True)
        target = Target(
            "cuda odd sizes, full epilogue / bare cuBLAS", each=None if untuned else 3.0
        )
        run.report.compare([target], name, ours, cublas(run, "bf16", shape), untuned)
        m, n, k = (extent + -extent % 8 for extent in shape)
        aligned = {"aligned": Timing(cuda.matmul("bf16", (m, n, k), "dense", fused=True).us)}
        target = Target("cuda odd sizes / our next aligned shape", each=1 / 1.4)
        run.report.compare([target], name, Timing(ours.us), aligned, untuned)

    for dtype in ("f32", "f64"):
        cubes = [(4096, 4096, 4096), (1024, 1024, 1024)]
        for name, shape, untuned in run.products("cuda dense", dtype, cubes, [(1500, 3072, 2000)]):
            targets = [
                Target(f"cuda dense {dtype} / cuBLAS", mean=0.95 if dtype == "f64" else None)
            ]
            if dtype == "f32" and shape == cubes[0]:
                targets.append(Target("cuda dense f32 4096^3 / cuBLAS", each=2.0))
            ours = cuda.matmul(dtype, shape, "dense", fused=False)
            run.report.compare(targets, name, ours, cublas(run, dtype, shape), untuned)


def gated(run: Run) -> None:
    if not (cuda := run.ours.get("cuda")):
        return
    target = Target("cuda SwiGLU / cuBLAS and one element-wise kernel", each=1.1)
    for name, shape, _ in run.products("cuda gated", "bf16", [(1024, 14336, 4096)]):
        ours = cuda.time("gated", dtype="bf16", extents=shape)
        peer = attempt(libraries.cublas_gated, shape, run.copies(4 * shape[1] * shape[2]))
        run.report.compare([target], name, ours, {"cuBLAS": peer})


def batched(run: Run) -> None:
    if not (cuda := run.ours.get("cuda")):
        return
    cases = run.select(lambda c: f"cuda batched bf16 {c[0]} of {'x'.join(map(str, c[1]))}", BATCHED)
    for name, (batches, shape), _ in cases:
        ours = cuda.time("batched", dtype="bf16", batches=batches, extents=shape)
        copies = run.copies(2 * batches * shape[1] * shape[2])
        peer = {"cuBLAS": attempt(libraries.cublas_batched, batches, shape, copies)}
        run.report.compare([Target("cuda batched / cuBLAS")], name, ours, peer)


def accuracy(run: Run) -> None:
    """The errors of f32 products against f64, on the very same operands."""
    if not (cuda := run.ours.get("cuda")):
        return
    target = Target("cuda f32, cuBLAS's error / ours", each=1.0)
    for name, kind, _ in run.select(lambda kind: f"cuda f32 error, {kind}", libraries.DATA_KINDS):
        x, w = libraries.f32_operands(kind)
        with tempfile.TemporaryDirectory() as folder:
            x.cpu().numpy().tofile(Path(folder, "x"))
            w.cpu().numpy().tofile(Path(folder, "w"))
            reply = cuda.ask("multiply_files", folder=folder, extents=(len(x), *w.shape))
            ours, theirs = libraries.f32_errors(x, w, np.fromfile(Path(folder, "y"), np.float32))
        details = f"ours {ours:.1e}, cuBLAS {theirs:.1e} [ours: {reply['kernel']}]"
        run.report.record([target], name, theirs / ours, details, False)


def sparse24(run: Run) -> None:
    if not (cuda := run.ours.get("cuda")):
        return
    cusparselt = libraries.CusparseLt(run.options.search_seconds)
    every = Target("cuda 2:4, any token count / the faster peer", each=1.0)

    def layer(dtype: str, shape: Shape) -> tuple[Timing, Timing]:
        """Ours with bias and GELU, and cuSPARSELt's bare product."""
        options = {"weights": "sparse24", "fused": True, "no_residual": True}
        ours = cuda.time("matmul", dtype=dtype, extents=shape, **options)
        copies = run.copies(sparse24_bytes(*shape[1:]))
        return ours, attempt(cusparselt.product, dtype, shape, copies)

    tables = [("bf16", SPARSE24, UNTUNED_SPARSE24), ("f16", SPARSE24[:18], [])]
    cases = [(table[0], *case) for table in tables for case in run.products("cuda 2:4", *table)]
    for dtype, name, shape, untuned in cases:
        m, (ours, peer) = shape[0], layer(dtype, shape)
        if m <= 64:
            targets = [Target("cuda 2:4, 1-64 tokens / cuBLAS dense", mean=1.7)]
            targets += [Target("cuda 2:4, 1-16 tokens / cuBLAS dense", mean=1.8)] * (m <= 16)
            run.report.compare(targets, name, Timing(ours.us), cublas(run, dtype, shape), untuned)
            targets = [Target("cuda 2:4, 1-64 tokens / cuSPARSELt", mean=2.0)]
        else:
            targets = [Target("cuda 2:4, 256 tokens and up / cuSPARSELt", mean=1.2)]
            if shape == max(SPARSE24, key=math.prod):
                targets.append(Target("cuda 2:4, the largest / cuSPARSELt", each=1.2))
        run.report.compare(targets, name, ours, {"cuSPARSELt": peer}, untuned)
    for name, shape, _ in run.products("cuda 2:4 sweep", "bf16", TOKEN_SWEEP):
        ours, peer = layer("bf16", shape)
        run.report.compare([every], name, ours, {"cuSPARSELt": peer, **cublas(run, "bf16", shape)})

    for dtype in ("f32", "f64"):
        shapes = [(m, 4096, 4096) for m in (1, 4, 32, 256, 4096)]
        for name, shape, _ in run.products("cuda 2:4", dtype, shapes):
            target = Target(f"cuda 2:4 {dtype} / our dense", each=0.9)
            ours, own = (cuda.matmul(dtype, shape, form, False) for form in ("sparse24", "dense"))
            run.report.compare([target], name, ours, {"dense": Timing(own.us)})


def prune(run: Run) -> None:
    if not (cuda := run.ours.get("cuda")):
        return
    cases = run.select(lambda w: f"cuda prune bf16 {w[0]}x{w[1]}", WEIGHTS[:2], [(5120, 13824)])
    for name, (n, k), untuned in cases:
        ours = cuda.time("prune", dtype="bf16", shape=(n, k))
        bandwidth = {"bandwidth": attempt(libraries.at_bandwidth, ours.bytes)}
        run.report.compare(
            [Target("cuda prune / bandwidth", each=0.7)], name, ours, bandwidth, untuned
        )
        peer = {"cuSPARSELt compress": attempt(libraries.cusparselt_compress, n, k)}
        run.report.compare(
            [Target("cuda prune / cuSPARSELt's compress alone")], name, ours, peer, untuned
        )


def latency(run: Run) -> None:
    if not (cuda := run.ours.get("cuda")):
        return
    for name, dtype, _ in run.select(lambda dtype: f"cuda latency {dtype} 8x8x8", ["bf16", "f32"]):
        target, ours = (
            Target("cuda small call, host time / 5 us", each=1.0),
            cuda.time("latency", dtype=dtype),
        )
        run.report.compare([target], name, ours, {"limit": Timing(5.0)})


def wgpu(run: Run) -> None:
    if not (device := run.ours.get("wgpu")):
        return
    for dtype in ("f32", "f16"):
        large = run.products("wgpu dense", dtype, WGPU_LARGE, UNTUNED_WGPU_LARGE)
        for name, shape, untuned in large:
            bare, fused = (device.matmul(dtype, shape, "dense", fused) for fused in (False, True))
            if dtype == "f32":
                target, peer = Target("wgpu f32 / cuBLAS", each=0.7), cublas(run, dtype, shape)
            else:
                target = Target("wgpu f16 / 200 TFLOP/s", each=1.0)
                peer = {"200 TFLOP/s": Timing(2 * math.prod(shape) / 200e6)}
            run.report.compare([target], name, bare, peer, untuned)
            target = Target(f"wgpu {dtype}, full epilogue / our bare product", each=1 / 1.05)
            run.report.compare([target], f"{name} fused", fused, {"bare": Timing(bare.us)}, untuned)

    few = run.products("wgpu few tokens", "f16", WGPU_FEW_TOKENS, UNTUNED_WGPU_FEW_TOKENS)
    for name, (m, n, k), untuned in few:
        weight_bytes = {"dense": 2 * n * k, "sparse24": sparse24_bytes(n, k)}
        ours = {form: device.matmul("f16", (m, n, k), form, False) for form in weight_bytes}
        for form, stored in weight_bytes.items():
            target = Target(f"wgpu f16 {form}, 1-16 tokens / bandwidth", each=0.7)
            bandwidth = {"bandwidth": attempt(libraries.at_bandwidth, 2 * m * (n + k) + stored)}
            run.report.compare([target], f"{name} {form}", ours[form], bandwidth, untuned)
        target = Target("wgpu f16 2:4, 1-16 tokens / our dense", each=1.5)
        own = {"dense": Timing(ours["dense"].us)}
        run.report.compare([target], f"{name} sparse24", ours["sparse24"], own, untuned)


def spgemm(run: Run) -> None:
    targets = {
        "cuda": Target("cuda SpGEMM / cuSPARSE", mean=5.0, each=2.0),
        "wgpu": Target("wgpu SpGEMM / cuSPARSE", mean=1.0),
    }
    for name, source, untuned in run.matrices():
        peers = run.ours["cpu"].spgemm_peers(source, {"cuSPARSE": libraries.cusparse})
        for device in run.options.devices:
            ours = run.ours[device].time("spgemm", source=source)
            run.report.compare([targets[device]], f"{device} {name}", ours, peers, untuned)


def planned(run: Run) -> None:
    planned_repeats(run, run.options.devices)


def scratch(run: Run) -> None:
    for device in run.options.devices:
        peak_scratch(run, device)


def growth(run: Run) -> None:
    for device in run.options.devices:
        tenfold_growth(run, device, WGPU_TENFOLD if device == "wgpu" else TENFOLD)


def top_k(run: Run) -> None:
    """No GPU peer has it. A k that no row reaches gives the same product with nothing to select."""
    for device in run.options.devices:
        target = Target(f"{device} top_k(10) / our whole product")
        for name, source, untuned in run.matrices():
            best, whole = (
                Timing(run.ours[device].time("top_k", source=source, k=k).us)
                for k in (10, 2**32 - 1)
            )
            run.report.compare([target], f"{device} top_k {name}", best, {"whole": whole}, untuned)


if __name__ == "__main__":
    layers = (dense, gated, batched, accuracy, sparse24, prune, latency, wgpu)
    sections = {f.__name__: f for f in (*layers, spgemm, planned, scratch, growth, top_k)}
    sections |= {"spmm": spmm.on_gpus} | surroundings.SECTIONS
    arguments = parser(__doc__, sections, rotate_mib=256)
    arguments.add_argument(
        "--devices", nargs="+", choices=["cuda", "wgpu"], default=["cuda", "wgpu"]
    )
    arguments.add_argument(
        "--search-seconds", type=float, default=25, help="for all cuSPARSELt searches"
    )
    spmm.add_options(arguments)
    options = arguments.parse_args()
    binary = options.binary or build(options.devices)
    # The CPU device only hands the matrices to cuSPARSE.
    run_sections(
        options,
        sections,
        binary,
        [*options.devices, "cpu"],
        libraries.SAMPLES,
        libraries.PATIENCE_S,
    )
