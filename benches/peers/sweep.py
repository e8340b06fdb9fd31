"""Times seeded random problems beside a peer that does the same work, and lists the worst ratios."""

import argparse
import functools
import itertools
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

# The peers' idle threads spin for these times, a few milliseconds, and would slow the next library.
os.environ.update(KMP_BLOCKTIME="3", OPENBLAS_THREAD_TIMEOUT="23")
os.environ.pop("OPENBLAS_CORETYPE", None)

import cpu_libraries
import gpu_libraries
import problems
import sweep_peers
from harness import BYTES, Ours, build
from problems import Product, Sparse
from report import Report, Target, Timing, attempt

SAMPLES = 3
CORES = os.cpu_count() or 1
Timings = tuple[Timing, dict[str, Timing]]


@dataclass(frozen=True)
class Scale:
    """A rough model of a device, from which come the calls in a sample and the largest problems."""

    flops_per_us: float
    bytes_per_us: float
    call_us: float
    sample_us: float
    longest_us: float
    pool_bytes: int
    most_products: float
    least_ratio: float

    def estimate_us(self, product: Product) -> float:
        (m, n, k), size = product.extents, BYTES[product.dtype]
        moved = product.batches * (m * k + n * k + m * n) * size
        return self.call_us + product.flops() * size / self.flops_per_us + moved / self.bytes_per_us


SCALES = {
    "cpu": Scale(2e5 * CORES, 5e3 * CORES, 1, 1e3, 3e4, 128 << 20, 1e7 * CORES**0.5, 0.8),
    "cuda": Scale(5e8, 2e6, 25, 300, 3e3, 2 << 30, 2e7, 0.8),
    "wgpu": Scale(2e8, 2e6, 25, 1e3, 2e3, 1 << 30, 1e7, 0.5),
}


@dataclass
class Sweep:
    device: str
    work: float
    ours: Ours

    def product(self, product: Product, with_peers: bool = True) -> Timings | None:
        scale = SCALES[self.device]
        calls = max(int(scale.sample_us / scale.estimate_us(product)), 1)
        operands = product.operands(calls, scale.pool_bytes)
        if not operands or (
            with_peers and scale.estimate_us(product) > self.work * scale.longest_us
        ):
            return None
        rounds = calls // len(operands.weights)
        case = {"dtype": product.dtype, "rounds": rounds, "pool_bytes": scale.pool_bytes}
        ours = self.ours.time("strided", form=product.form, **case, **asdict(operands))
        peers = {}
        if with_peers and self.device == "wgpu":
            for name, other, factor in product.neighbours():
                if (timed := self.product(other, with_peers=False)) and timed[0].us:
                    peers[name] = Timing(timed[0].us * factor)
        elif with_peers:
            for name, peer in sweep_peers.PRODUCTS[self.device].items():
                peers[name] = attempt(functools.partial(peer, operands, samples=SAMPLES, **case))
        return ours, peers

    def sparse(self, problem: Sparse) -> Timings | None:
        source, products = problem.sized(problem.rows)
        if products > self.work * SCALES[self.device].most_products:
            return None
        ours = self.ours.time("spgemm", source=source)
        if self.device != "wgpu":
            return ours, self.ours.spgemm_peers(source, sweep_peers.SPGEMM[self.device])
        peers = {}
        for name, rows in [("half the rows", problem.rows // 2), ("twice", 2 * problem.rows)]:
            other, other_products = problem.sized(rows)
            us = self.ours.time("spgemm", source=other).us
            peers[name] = Timing(us and us * max(products / other_products, 1))
        return ours, peers

    def confirmed(self, problem: Product | Sparse, retries: int) -> Timings | None:
        """Times a problem again while it looks slow, since other work on a machine only adds time."""

        def once() -> Timings | None:
            return self.sparse(problem) if isinstance(problem, Sparse) else self.product(problem)

        timed = once()
        for _ in range(retries):
            if not (timed and looks_slow(timed, SCALES[self.device]) and (again := once())):
                break
            peers = {name: faster(it, again[1].get(name, it)) for name, it in timed[1].items()}
            timed = faster(timed[0], again[0]) if again[0].us else again[0], peers
        return timed


def looks_slow(timings: Timings, scale: Scale) -> bool:
    ours, peers = timings[0].us, timings[1].values()
    return any(ours and peer.us and peer.us < scale.least_ratio * ours for peer in peers)


def faster(first: Timing, second: Timing) -> Timing:
    return min(first, second, key=lambda timing: timing.us or math.inf)


def main(options: argparse.Namespace) -> None:
    cpu_libraries.hurry(SAMPLES)
    gpu_libraries.hurry(SAMPLES)
    device, report = options.device, Report()
    binary = options.binary or build([device] * (device != "cpu"))
    method = {"rotation_bytes": 0, "samples": SAMPLES, "patience_s": 0}
    sweep = Sweep(device, options.work, Ours(binary, device, method))
    sweep.ours.start()
    deadline = time.monotonic() + options.seconds
    ranked: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
    for seed in options.only or itertools.count(options.seed * 1_000_000):
        if time.monotonic() > deadline:
            break
        kind, problem = problems.draw(seed)
        if kind not in options.kinds:
            continue
        if timed := sweep.confirmed(problem, options.retries):
            target = Target(f"{device} {kind}", each=SCALES[device].least_ratio)
            ratio = report.compare([target], f"{seed} {problem}  ", *timed)
            if ratio or timed[0].us is None:
                ranked[kind].append((ratio or 0, seed, report.last_line))
    sweep.ours.close()

    for kind, results in sorted(ranked.items()):
        median = statistics.median(ratio for ratio, _, _ in results)
        print(f"\n== The worst of {len(results)} {kind} problems, whose median is {median:.2f}x")
        worst = sorted(results)[: options.worst]
        print("\n".join(line for _, _, line in worst))
        seeds = " ".join(str(seed) for _, seed, _ in worst)
        print(f"again: python {sys.argv[0]} {device} --work {options.work:g} --only {seeds}")
    report.summarize()
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    add = arguments.add_argument
    add("device", choices=list(SCALES))
    add("--seed", type=int, default=1, help="problems are numbered from a million times this")
    add("--seconds", type=float, default=60, help="no problem starts after this long")
    add("--kinds", nargs="+", choices=list(problems.KINDS), default=list(problems.KINDS))
    add("--only", nargs="+", type=int, metavar="NUMBER", help="run these problems")
    add("--work", type=float, default=1, help="scales the cap on one problem's work")
    add("--retries", type=int, default=3, help="for a problem that is below its target")
    add("--worst", type=int, default=10, help="how many of each kind to list")
    add("--binary", type=Path, help="a built time-cases; by default cargo builds it")
    main(arguments.parse_args())
