"""Times sparsefuse on the CPU beside OpenBLAS, MKL, the gemm crate, GraphBLAS and SciPy."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

# OpenBLAS reads these when NumPy loads it, and they can pin it to a slow kernel.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
# The peers' idle threads spin for these times, about 3 ms, and would slow the next library.
os.environ.update(KMP_BLOCKTIME="3", GOMP_SPINCOUNT="50000", OPENBLAS_THREAD_TIMEOUT="23")

import cpu_dense
import cpu_libraries as libraries
import spmm
import surroundings
from harness import (
    Run,
    Source,
    build,
    parser,
    peak_scratch,
    planned_repeats,
    run_sections,
    tenfold_growth,
)
from report import Target, Timing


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
            *cpu_dense.SECTIONS,
            spgemm,
            planned,
            scratch,
            growth,
            files,
            top_k,
            triangles,
        )
    }
    sections |= {"spmm": spmm.on_cpu} | surroundings.SECTIONS
    arguments = parser(__doc__, sections, rotate_mib=0)
    arguments.add_argument("--gemm-crate", action=argparse.BooleanOptionalAction, default=True)
    arguments.add_argument("--seed", type=int, default=1, help="of the products' untuned shapes")
    arguments.add_argument("--race-seconds", type=float, default=1, help="for each product")
    peers = ["MKL", "GraphBLAS", "SciPy"]
    arguments.add_argument("--spgemm-peers", nargs="+", choices=peers, default=peers)
    arguments.set_defaults(devices=["cpu"])
    spmm.add_options(arguments)
    options = arguments.parse_args()
    binary = options.binary or build(["gemm-peer"] * options.gemm_crate)
    run_sections(
        options, sections, binary, ["cpu", "cpu-unpooled"], libraries.SAMPLES, libraries.PATIENCE_S
    )
