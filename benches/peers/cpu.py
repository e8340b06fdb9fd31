"""Times sparsefuse on the CPU beside OpenBLAS, MKL, GraphBLAS and SciPy."""

import functools
import os
import tempfile
from pathlib import Path

# OpenBLAS reads these when NumPy loads it, and they can pin it to a slow kernel.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import cpu_libraries as libraries
import surroundings
from harness import (
    BYTES,
    Run,
    Shape,
    Source,
    build,
    fused_bytes,
    parser,
    peak_scratch,
    planned_repeats,
    run_sections,
    tenfold_growth,
)
from report import Target, Timing, attempt

DENSE = [(s, s, s) for s in (64, 256, 1024, 2048)]
DENSE += [(512, 3072, 768), (8192, 256, 64), (1, 4096, 4096), (16, 4096, 4096), (512, 4096, 4096)]
UNTUNED_DENSE = [
    (197, 2304, 768),
    (1000, 1000, 1000),
    (37, 1536, 384),
    (3001, 130, 515),
    (5, 11008, 2048),
]
PREPACKED = [(m, 4096, 4096) for m in (2, 4, 8, 16, 32)]
UNTUNED_PREPACKED = [(3, 5632, 2048), (12, 2048, 5632), (24, 3072, 768)]
SPARSE24 = [(m, 4096, 4096) for m in (1, 4, 16, 64, 256, 512)]
UNTUNED_SPARSE24 = [
    (1, 5632, 2048),
    (7, 2048, 5632),
    (48, 3072, 768),
    (197, 1536, 384),
    (400, 2050, 1002),
]


def blas(run: Run, dtype: str, shape: Shape) -> dict[str, Timing]:
    copies = run.copies(shape[1] * shape[2] * BYTES[dtype])
    gemms = {"OpenBLAS": libraries.openblas_gemm, "MKL": libraries.mkl_gemm}
    return {
        name: attempt(libraries.dense, gemm, dtype, shape, copies) for name, gemm in gemms.items()
    }


def dense(run: Run) -> None:
    cpu = run.ours["cpu"]
    for dtype in ("f32", "f64"):
        target = Target(f"dense {dtype}, full epilogue / best bare BLAS", mean=1.0)
        for name, shape, untuned in run.products("dense", dtype, DENSE, UNTUNED_DENSE):
            ours, moved = cpu.matmul(dtype, shape, "dense", fused=True), fused_bytes(dtype, shape)
            floor = cpu.time("host_copy", bytes=moved) if moved else None
            run.report.compare([target], name, ours, blas(run, dtype, shape), untuned, floor)
            if run.options.gemm_crate:
                peer = {"gemm crate": cpu.time("gemm_crate", dtype=dtype, extents=shape)}
                target_free = Target(f"dense {dtype}, full epilogue / bare gemm crate")
                run.report.compare([target_free], name, Timing(ours.us), peer, untuned)


def prepacked(run: Run) -> None:
    time = functools.cache(lambda shape: run.ours["cpu"].matmul("f32", shape, "prepacked", True))
    for name, shape, untuned in run.products("prepacked", "f32", PREPACKED, UNTUNED_PREPACKED):
        target = Target("prepacked, 2-32 tokens / best bare BLAS", mean=2.0)
        run.report.compare([target], name, time(shape), blas(run, "f32", shape), untuned)
        if shape[0] <= 8:
            target = Target("prepacked, 2-8 tokens / our one token", each=1 / 1.3)
            one_token = {"one token": Timing(time((1, *shape[1:])).us)}
            run.report.compare([target], name, Timing(time(shape).us), one_token, untuned)


def sparse24(run: Run) -> None:
    cpu = run.ours["cpu"]
    for name, shape, untuned in run.products("2:4", "f32", SPARSE24, UNTUNED_SPARSE24):
        ours = cpu.matmul("f32", shape, "sparse24", fused=False)
        targets = [Target("2:4, 1-512 tokens / best BLAS", mean=1.5)]
        targets += [Target("2:4, one token / best BLAS", each=1.75)] * (shape[0] == 1)
        run.report.compare(targets, name, ours, blas(run, "f32", shape), untuned)
        own = {
            f"our {form}": Timing(cpu.matmul("f32", shape, form, False).us)
            for form in ("dense", "prepacked")
        }
        target = Target("2:4 / our own dense", each=1.0)
        run.report.compare([target], name, Timing(ours.us), own, untuned)


def prune(run: Run) -> None:
    cpu = run.ours["cpu"]
    for name, dtype, _ in run.select(lambda dtype: f"prune {dtype} 4096x4096", ["f32", "bf16"]):
        ours = cpu.time("prune", dtype=dtype, shape=(4096, 4096))
        copy = {"copy": cpu.time("host_copy", bytes=ours.bytes)}
        run.report.compare([Target("prune / a copy of its bytes")], name, ours, copy)


def latency(run: Run) -> None:
    for name, dtype, _ in run.select(lambda dtype: f"latency {dtype} 8x8x8", ["f32", "f64"]):
        ours = run.ours["cpu"].time("latency", dtype=dtype)
        run.report.compare(
            [Target("small call / 200 ns", each=1.0)], name, ours, {"limit": Timing(0.2)}
        )


def spgemm(run: Run) -> None:
    multipliers = {
        "MKL": libraries.mkl_spgemm,
        "GraphBLAS": libraries.graphblas_spgemm,
        "SciPy": libraries.scipy_spgemm,
    }
    multipliers = {name: multipliers[name] for name in run.options.spgemm_peers}
    targets = {
        "cpu": Target(f"SpGEMM / best of {', '.join(multipliers)}", mean=2.0, each=1.0),
        "cpu-unpooled": Target("SpGEMM into fresh pages / the same"),
    }
    for name, source, untuned in run.matrices():
        peers = run.ours["cpu"].spgemm_peers(source, multipliers)
        for device, target in targets.items():
            ours = run.ours[device].time("spgemm", source=source)
            run.report.compare([target], f"{device} {name}", ours, peers, untuned)


def planned(run: Run) -> None:
    planned_repeats(run, ["cpu"])


def scratch(run: Run) -> None:
    peak_scratch(run, "cpu-unpooled")


def growth(run: Run) -> None:
    tenfold_growth(run, "cpu-unpooled")


def files(run: Run) -> None:
    """We read into checked CSR, where SciPy stops at triplets. Both flush what they write."""
    cpu = run.ours["cpu"]
    reads = Target("Matrix Market read to CSR / SciPy's mmread", mean=1.0)
    writes = Target("Matrix Market write / SciPy's mmwrite", mean=1.0)
    for name, source, untuned in run.matrices():
        with tempfile.TemporaryDirectory() as folder:
            path, copy = Path(folder, "a.mtx"), Path(folder, "copy.mtx")
            write = libraries.scipy_mmwrite(cpu.operands(source)[0], path)
            read = libraries.scipy_mmread(path)
            ours = cpu.ask("matrix_market", path=str(path), copy=str(copy))
        timing = Timing(ours["read_us"], nnz=ours["nnz"], total=ours["total"])
        run.report.compare([reads], f"read {name}", timing, {"SciPy": read}, untuned)
        timing = Timing(ours["write_us"])
        run.report.compare([writes], f"write {name}", timing, {"SciPy": write}, untuned)


def top_k(run: Run) -> None:
    cpu, target = run.ours["cpu"], Target("top_k / sparse_dot_topn", each=2.0)
    listed = [(40_000, 10, None), (40_000, 10, 0.8)]
    cases = run.select(
        lambda case: "top_k {} names, k={}, above {}".format(*case), listed, [(15_000, 100, 0.1)]
    )
    for name, (count, k, keep_above), untuned in cases:
        source: Source = {"family": "names", "count": count}
        peer = functools.partial(libraries.sparse_dot_topn, k, keep_above)
        peers = cpu.spgemm_peers(source, {"sparse_dot_topn": peer})
        ours = cpu.time("top_k", source=source, k=k, keep_above=keep_above)
        run.report.compare([target], name, ours, peers, untuned)


def triangles(run: Run) -> None:
    cpu, target = run.ours["cpu"], Target("masked triangle count / GraphBLAS", mean=1.0)
    methods = {
        "GraphBLAS by rows": functools.partial(libraries.graphblas_triangles, False),
        "by dots": functools.partial(libraries.graphblas_triangles, True),
    }
    for name, graph, untuned in run.matrices():
        source: Source = {"family": "lower_triangle", "of": graph}
        peers, ours = cpu.spgemm_peers(source, methods), cpu.time("triangles", source=source)
        run.report.compare([target], f"triangles {name}", ours, peers, untuned)


if __name__ == "__main__":
    sections = {
        f.__name__: f
        for f in (
            dense,
            prepacked,
            sparse24,
            prune,
            latency,
            spgemm,
            planned,
            scratch,
            growth,
            files,
            top_k,
            triangles,
        )
    }
    sections |= surroundings.SECTIONS
    arguments = parser(__doc__, sections, rotate_mib=0)
    arguments.add_argument("--gemm-crate", action="store_true", help="time the gemm crate too")
    peers = ["MKL", "GraphBLAS", "SciPy"]
    arguments.add_argument("--spgemm-peers", nargs="+", choices=peers, default=peers)
    arguments.set_defaults(devices=["cpu"])
    options = arguments.parse_args()
    binary = options.binary or build(["gemm-peer"] * options.gemm_crate)
    run_sections(
        options, sections, binary, ["cpu", "cpu-unpooled"], libraries.SAMPLES, libraries.PATIENCE_S
    )
