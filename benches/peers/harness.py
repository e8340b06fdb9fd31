"""What cpu.py and gpu.py share: options, our side of each case, and the sparse inputs."""

import argparse
import functools
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from report import Report, Target, Timing, attempt, duration

Shape = tuple[int, int, int]
Source = dict[str, object]
Case = TypeVar("Case")
# A SciPy CSR matrix. SciPy is imported only by the sections that need it.
Csr = Any

BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
MAX_COPIES = 256
REPLY_TIMEOUT_S = 60

FAMILIES: dict[str, Source] = {
    "stencil5-1000": {"family": "stencil", "side": 1000, "axes": 2, "diagonals": False},
    "stencil27-64": {"family": "stencil", "side": 64, "axes": 3, "diagonals": True},
    "uniform-1M-8": {"family": "uniform", "rows": 1 << 20, "per_row": 8},
    "rmat-16-8": {"family": "rmat", "scale": 16, "per_row": 8},
}


def hubs(rows: int, columns: int, count: int, density: float) -> Source:
    shape = (rows, columns)
    return {"family": "hubs", "shape": shape, "per_row": 3, "hubs": count, "density": density}


# A few nearly dense rows among short ones: circuits, and wide linear programs.
FAMILIES |= {
    "hubs-200K-8": hubs(200_000, 200_000, 8, 0.25),
    "hubs-1M-1": hubs(1_000_000, 1_000_000, 1, 0.9),
    "hubs-lp-50K-4": hubs(50_000, 500_000, 4, 0.5),
}
# Each has about ten times the products of the family whose name it has.
TENFOLD: dict[str, Source] = {
    "stencil5-1000": FAMILIES["stencil5-1000"] | {"side": 3163},
    "stencil27-64": FAMILIES["stencil27-64"] | {"side": 138},
    "uniform-1M-8": FAMILIES["uniform-1M-8"] | {"rows": 10 << 20},
    "rmat-16-8": FAMILIES["rmat-16-8"] | {"scale": 18, "per_row": 10},
    "hubs-200K-8": hubs(2_000_000, 2_000_000, 8, 0.25),
    "hubs-1M-1": hubs(10_000_000, 10_000_000, 1, 0.9),
}
UNTUNED_FAMILIES: dict[str, Source] = {
    "stencil7-70": {"family": "stencil", "side": 70, "axes": 3, "diagonals": False},
    "uniform-30K-24": {"family": "uniform", "rows": 30_000, "per_row": 24},
    "uniform-500K-3": {"family": "uniform", "rows": 500_000, "per_row": 3},
    "rmat-13-20": {"family": "rmat", "scale": 13, "per_row": 20},
    "hubs-30K-40": hubs(30_000, 30_000, 40, 0.3),
}


def parser(about: str | None, sections: Iterable[str], rotate_mib: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=about)
    add = options.add_argument
    add("--sections", nargs="+", choices=list(sections), default=list(sections))
    add("--quick", action="store_true", help="every fourth case of each table")
    add("--only", nargs="+", default=[], metavar="TEXT", help="cases whose name has one of these")
    add("--matrices", type=Path, metavar="FOLDER", help="default: $SPARSEFUSE_DATA/matrices")
    add("--binary", type=Path, help="a built time-cases; by default cargo builds it")
    add("--command", type=Path, help="a built sparsefuse, for the section `commands`")
    add("--save", type=Path, metavar="FILE", help="adds a line of JSON for each result")
    add("--rotate-mib", type=int, default=rotate_mib, help="copies of the weights fill this much")
    return options


def build(features: Iterable[str]) -> Path:
    """Builds time-cases and returns its path."""
    command = ["cargo", "build", "--release", "--package=sparsefuse-benches", "--bin=time-cases"]
    command += [f"--features={','.join(features)}", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    paths = (json.loads(line).get("executable") for line in built.stdout.splitlines())
    return Path(next(filter(None, paths)))


class Ours:
    """A time-cases process on one device. After an error, the next case gets a fresh one."""

    def __init__(self, binary: Path, device: str, method: Mapping[str, float]) -> None:
        self.command, self.method = [str(binary.resolve()), device], method
        self.process: subprocess.Popen[str] | None = None
        self.facts: dict[str, Any] = {}
        self.unavailable: Exception | None = None
        self.siblings: dict[int, Ours] = {}

    def sibling(self, index: int) -> "Ours":
        """One of several processes on the same device, for cases that take turns."""
        other = Ours(Path(self.command[0]), self.command[1], self.method)
        return self.siblings.setdefault(index, other) if index else self

    def ask(self, kind: str, **case: object) -> dict[str, Any]:
        if self.unavailable:
            raise self.unavailable
        try:
            if self.process is None:
                self.start()
            return self.exchange(json.dumps({"kind": kind, **case, **self.method}) + "\n")
        except Exception:
            self.close()
            raise

    def start(self) -> None:
        try:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, text=True)
            self.facts = self.exchange("")
            print(f"{self.command[1]}: {self.facts['name']}", flush=True)
        except Exception as error:
            self.unavailable = error
            raise

    def exchange(self, request: str) -> dict[str, Any]:
        assert self.process and self.process.stdin and self.process.stdout
        print(request, end="", file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], REPLY_TIMEOUT_S)[0]:
            raise TimeoutError(f"no answer in {REPLY_TIMEOUT_S} s")
        line = self.process.stdout.readline()
        reply: dict[str, Any] = json.loads(line) if line else {"error": "time-cases has ended"}
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    def time(self, kind: str, **case: object) -> Timing:
        return attempt(lambda: Timing(**self.ask(kind, **case)))

    def matmul(self, dtype: str, shape: Shape, weights: str, fused: bool) -> Timing:
        return self.time("matmul", dtype=dtype, extents=shape, weights=weights, fused=fused)

    def operands(self, source: Source) -> tuple[Csr, Csr]:
        """A and B as we multiply them: B is A, or its transpose if A is not square."""
        import scipy.sparse

        with tempfile.TemporaryDirectory() as folder:
            shape = tuple(self.ask("export", source=source, folder=folder)["shape"])
            values = np.fromfile(Path(folder, "values"), np.float64)
            columns = np.fromfile(Path(folder, "columns"), np.int32)
            offsets = np.fromfile(Path(folder, "offsets"), np.uint64).astype(np.int32)
        a = scipy.sparse.csr_matrix((values, columns, offsets), shape=shape)
        return a, a if shape[0] == shape[1] else a.T.tocsr()

    def spgemm_peers(
        self, source: Source, peers: Mapping[str, Callable[[Csr, Csr], Timing]]
    ) -> dict[str, Timing]:
        """Times each peer on the very arrays that we multiply."""
        operands = functools.cache(lambda: self.operands(source))
        return {name: attempt(lambda peer: peer(*operands()), peer) for name, peer in peers.items()}

    def close(self) -> None:
        """Ends this process only: a sibling may be in the middle of a case."""
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None


@dataclass
class Run:
    """One run of a script: what was asked for, our devices, and the results so far."""

    options: argparse.Namespace
    ours: dict[str, Ours]
    report: Report

    def copies(self, weight_bytes: int) -> int:
        """As many as time-cases rotates through."""
        return int(min(max(-(-(self.options.rotate_mib << 20) // weight_bytes), 1), MAX_COPIES))

    def select(
        self, name: Callable[[Case], str], listed: Sequence[Case], untuned: Sequence[Case] = ()
    ) -> Iterator[tuple[str, Case, bool]]:
        """The cases to run, each with its name and whether it is of the untuned set."""
        for is_untuned, cases in [(False, listed), (True, untuned)]:
            for case in cases[:: 4 if self.options.quick else 1]:
                if any(text in name(case) for text in self.options.only or [""]):
                    yield name(case), case, is_untuned

    def products(
        self, label: str, dtype: str, listed: Sequence[Shape], untuned: Sequence[Shape] = ()
    ) -> Iterator[tuple[str, Shape, bool]]:
        return self.select(lambda s: f"{label} {dtype} {'x'.join(map(str, s))}", listed, untuned)

    def matrices(self) -> Iterator[tuple[str, Source, bool]]:
        folder, data = self.options.matrices, os.environ.get("SPARSEFUSE_DATA")
        folder = folder or (data and Path(data, "matrices"))
        paths = sorted(folder.glob("*.mtx*")) if folder else []
        if not paths:
            print("skipping the matrix files: none under --matrices or SPARSEFUSE_DATA")
        files: dict[str, Source] = {
            path.name.split(".mtx")[0]: {"family": "file", "path": str(path)} for path in paths
        }
        listed, untuned = list((FAMILIES | files).items()), list(UNTUNED_FAMILIES.items())
        for name, (_, source), is_untuned in self.select(lambda case: case[0], listed, untuned):
            yield name, source, is_untuned


def planned_repeats(run: Run, devices: Iterable[str]) -> None:
    for device in devices:
        target, ours = Target(f"{device} planned SpGEMM / fresh", mean=1.5), run.ours[device]
        for name, source, untuned in run.matrices():
            planned, fresh = (ours.time(kind, source=source) for kind in ("planned", "spgemm"))
            run.report.compare(
                [target], f"{device} planned {name}", planned, {"fresh": fresh}, untuned
            )


def scratch_margin(reply: Mapping[str, Any]) -> tuple[float, str]:
    used, result = reply["scratch_bytes"] / 1e6, reply["result_bytes"] / 1e6
    return max(result, 256) / max(used, 1), f"scratch {used:.0f} MB, result {result:.0f} MB"


def peak_scratch(run: Run, device: str) -> None:
    target = Target(f"{device} scratch allowed / used", each=1.0)
    for name, source, untuned in run.matrices():
        ratio: float | None
        try:
            ratio, details = scratch_margin(run.ours[device].ask("scratch", source=source))
        except (OSError, RuntimeError) as error:
            ratio, details = None, str(error)
            run.report.failures += 1
        run.report.record([target], f"{device} scratch {name}", ratio, details, untuned)


def tenfold_growth(run: Run, device: str, tenfold: Mapping[str, Source] = TENFOLD) -> None:
    """Work is products plus entries. A cost of rows x columns would make the ratio 0.1."""
    speed = Target(f"{device} work per second, tenfold / listed size", each=0.5)
    memory = Target(f"{device} scratch allowed / used, tenfold", each=1.0)
    for name, family, _ in run.select(lambda family: f"{device} tenfold {family}", list(tenfold)):
        try:
            sources = FAMILIES[family], tenfold[family]
            small, large = (run.ours[device].ask("growth", source=source) for source in sources)
        except (OSError, RuntimeError) as error:
            run.report.failures += 1
            run.report.record([speed, memory], name, None, str(error), False)
            continue
        work, time = (large[key] / small[key] for key in ("work", "us"))
        details = f"{work:.1f} times the work, {duration(small['us'])} to {duration(large['us'])}"
        run.report.record([speed], name, work / time, details, False)
        run.report.record([memory], name, *scratch_margin(large), False)


def fused_bytes(dtype: str, shape: Shape) -> int | None:
    """All that a fused call moves, if its residual adds a tenth or more to the bare product's bytes."""
    m, n, k = shape
    bare = m * k + n * k + m * n
    return (bare + m * n + n) * BYTES[dtype] if 10 * m * n >= bare else None


def run_sections(
    options: argparse.Namespace,
    sections: Mapping[str, Callable[[Run], None]],
    binary: Path,
    devices: Iterable[str],
    samples: int,
    patience_s: float,
) -> None:
    """Runs the chosen sections and exits, with status 1 if any case of ours failed."""
    method = {
        "rotation_bytes": options.rotate_mib << 20,
        "samples": samples,
        "patience_s": patience_s,
    }
    run = Run(
        options, {device: Ours(binary, device, method) for device in devices}, Report(options.save)
    )
    try:
        for section in options.sections:
            print(f"\n== {section}", flush=True)
            sections[section](run)
    finally:
        for ours in run.ours.values():
            for process in [ours, *ours.siblings.values()]:
                process.close()
        run.report.summarize()
    sys.exit(1 if run.report.failures else 0)
