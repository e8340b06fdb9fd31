"""The sections of cpu.py that time dense and 2:4 products."""

import functools
import math
import random
from collections.abc import Mapping

import cpu_libraries as libraries
import rounds
from harness import BYTES, Run, Shape, fused_bytes
from report import Target, Timing

DENSE = [(s, s, s) for s in (64, 256, 1024, 2048)]
DENSE += [(512, 3072, 768), (8192, 256, 64), (1, 4096, 4096), (16, 4096, 4096), (512, 4096, 4096)]
PREPACKED = [(m, 4096, 4096) for m in (2, 4, 8, 16, 32)]
SPARSE24 = [(m, 4096, 4096) for m in (1, 16, 64, 512)]
LARGE = [(s, s, s) for s in (1024, 2048, 4096)] + [(512, 3072, 768), (512, 4096, 4096)]
MOST_MULTIPLIES = 512 * 4096 * 4096

Case = dict[str, object]
Range = tuple[int, int]


def fresh(run: Run, count: int, tokens: Range, widths: Range, most: float = 1) -> list[Shape]:
    """Shapes with log-uniform extents from --seed. Their tokens are spread over the whole range."""
    draw = random.Random(f"{run.options.seed} {tokens} {widths}")

    def extent(limits: Range, place: float) -> int:
        return round(limits[0] * math.pow(limits[1] / limits[0], place))

    shapes: list[Shape] = []
    while len(shapes) < count:
        m = extent(tokens, (len(shapes) + draw.random()) / count)
        shape = m, extent(widths, draw.random()), extent(widths, draw.random())
        shapes += [shape] * (math.prod(shape) <= most * MOST_MULTIPLIES)
    return shapes


def matmul(dtype: str, shape: Shape, weights: str = "dense", fused: bool = True) -> Case:
    return {"kind": "matmul", "dtype": dtype, "extents": shape, "weights": weights, "fused": fused}


def race(
    run: Run, cases: Mapping[str, Case], bare: tuple[str, Shape] | None = None
) -> tuple[dict[str, Timing], dict[str, Timing]]:
    """The timings of our `cases`, and of the peers' `bare` product in the same rounds."""
    contenders, every_case = {}, dict(cases)
    if bare:
        dtype, shape = bare
        gemms = {"OpenBLAS": libraries.openblas_gemm, "MKL": libraries.mkl_gemm}
        copies = run.copies(shape[1] * shape[2] * BYTES[dtype])
        operands = functools.cache(lambda: libraries.dense_operands(dtype, shape, copies))
        contenders = {name: libraries.dense(gemm, operands) for name, gemm in gemms.items()}
        if run.options.gemm_crate:
            every_case["gemm crate"] = {"kind": "gemm_crate", "dtype": dtype, "extents": shape}
    for index, (name, case) in enumerate(every_case.items()):
        process = run.ours["cpu"].sibling(index)
        contenders[name] = rounds.ours(process, case)
    timings = rounds.race(contenders, run.options.race_seconds)
    return {name: timings.pop(name) for name in cases}, timings


def fused_against_bare(run: Run, target: Target, dtype: str, case: tuple[str, Shape, bool]) -> None:
    name, shape, untuned = case
    cases = {"ours": matmul(dtype, shape)}
    if moved := fused_bytes(dtype, shape):
        cases["floor"] = {"kind": "host_copy", "bytes": moved}
    ours, peers = race(run, cases, (dtype, shape))
    run.report.compare([target], name, ours["ours"], peers, untuned, ours.get("floor"))


def dense(run: Run) -> None:
    others = fresh(run, len(DENSE), (1, 8192), (64, 4096))
    for dtype in ("f32", "f64"):
        target = Target(f"dense {dtype}, full epilogue / best bare peer", mean=1.0, each=0.85)
        for case in run.products("dense", dtype, DENSE, others):
            fused_against_bare(run, target, dtype, case)


def large(run: Run) -> None:
    """For hosts with many cores."""
    others = fresh(run, len(LARGE), (512, 8192), (768, 4096), most=4)
    for dtype in ("f32", "f64"):
        target = Target(f"large {dtype}, full epilogue / best bare peer", each=0.9)
        for case in run.products("large", dtype, LARGE, others):
            fused_against_bare(run, target, dtype, case)


def prepacked(run: Run) -> None:
    others = fresh(run, len(PREPACKED), (2, 32), (3000, 6000))
    for dtype in ("f32", "f64"):
        for name, shape, untuned in run.products("prepacked", dtype, PREPACKED, others):
            cases = {"ours": matmul(dtype, shape, "prepacked")}
            if shape[0] <= 8:
                cases["one token"] = matmul(dtype, (1, *shape[1:]), "prepacked")
            ours, peers = race(run, cases, (dtype, shape))
            target = Target(f"prepacked {dtype}, 2-32 tokens / best bare peer", mean=2.0, each=2.0)
            timing = ours.pop("ours")
            run.report.compare([target], name, timing, peers, untuned)
            if ours:
                target = Target(f"prepacked {dtype}, 2-8 tokens / our one token", each=1 / 1.3)
                run.report.compare([target], name, timing, ours, untuned)


def sparse24(run: Run) -> None:
    others = fresh(run, 1, (1, 1), (3000, 6000)) + fresh(run, 7, (2, 512), (384, 6000))
    for name, shape, untuned in run.products("2:4", "f32", SPARSE24, others):
        forms = ("sparse24", "prepacked")
        cases = {form: matmul("f32", shape, form, fused=False) for form in forms}
        ours, peers = race(run, cases, ("f32", shape))
        targets = [Target("2:4, 1-512 tokens / best peer", mean=1.5, each=1.1)]
        targets += [Target("2:4, one token / best peer", each=1.75)] * (shape[0] == 1)
        timing = ours.pop("sparse24")
        run.report.compare(targets, name, timing, peers, untuned)
        run.report.compare([Target("2:4 / our prepacked", each=1.0)], name, timing, ours, untuned)


def halves(run: Run) -> None:
    others = fresh(run, 1, (1, 1), (3000, 6000)) + fresh(run, 8, (2, 8192), (64, 4096))
    for name, shape, untuned in run.products("halves", "of f32", DENSE, others):
        ours, _ = race(run, {dtype: matmul(dtype, shape) for dtype in ("f32", "f16", "bf16")})
        for dtype in ("f16", "bf16"):
            targets = [Target(f"{dtype} / our f32", each=0.95)]
            targets += [Target(f"{dtype}, one token / our f32", each=1.7)] * (shape[0] == 1)
            label = name.replace("of f32", dtype)
            run.report.compare(targets, label, ours[dtype], {"f32": ours["f32"]}, untuned)


def prune(run: Run) -> None:
    others = fresh(run, 1, (3000, 6000), (3000, 6000), most=math.inf)
    target = Target("prune f32 / copying it", each=1 / 1.5)
    cases = run.select(lambda s: f"prune f32 {s[1]}x{s[2]}", [(1, 4096, 4096)], others)
    for name, (_, n, k), untuned in cases:
        pruning: Case = {"kind": "prune", "dtype": "f32", "shape": (n, k)}
        ours, _ = race(run, {"ours": pruning, "copy": {"kind": "host_copy", "bytes": 8 * n * k}})
        run.report.compare([target], name, ours.pop("ours"), ours, untuned)


def latency(run: Run) -> None:
    limit = {"limit": Timing(0.2)}
    for name, dtype, _ in run.select(lambda dtype: f"latency {dtype} 8x8x8", ["f32", "f64"]):
        kinds = {"Cpu": "cpu_latency", "AnyDevice": "latency"}
        ours, _ = race(run, {on: {"kind": kind, "dtype": dtype} for on, kind in kinds.items()})
        for device, timing in ours.items():
            target = Target(f"small call on {device} / 200 ns", each=1.0)
            run.report.compare([target], f"{name} on {device}", timing, limit)


SECTIONS = (dense, large, prepacked, sparse24, halves, prune, latency)
