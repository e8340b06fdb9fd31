"""CSR times dense, beside cuSPARSE and MKL.

All sides compute the bare product of row-major operands into a given output, again and again, as
a solver does. The peers get 32-bit offsets, their analysis step off the clock, and the best of
their algorithms.
"""

import argparse
import ctypes
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import Csr, Run
from report import Target, Timing, attempt

Array = NDArray[Any]
Tensor = Any
Case = tuple[str, int]
Peer = Callable[[Csr, Sequence[Case]], list[Timing]]

REALS: dict[str, Any] = {"f32": c_float, "f64": c_double}


def add_options(arguments: argparse.ArgumentParser) -> None:
    arguments.add_argument("--widths", nargs="+", type=int, default=[1, 4, 16, 64])
    arguments.add_argument("--spmm-dtypes", nargs="+", choices=list(REALS), default=list(REALS))


def compare(run: Run, devices: Iterable[str], peer_name: str, peer: Peer) -> None:
    cases = [(dtype, n) for dtype in run.options.spmm_dtypes for n in run.options.widths]
    for name, source, untuned in run.matrices():
        theirs = peer(run.ours["cpu"].operands(source)[0], cases)
        for device in devices:
            try:
                reply = run.ours[device].ask("spmm", source=source, cases=cases)
                ours = [Timing(us) for us in reply["us"]]
            except (OSError, RuntimeError) as error:
                ours = [Timing(None, str(error))] * len(cases)
            for (dtype, n), our, their in zip(cases, ours, theirs, strict=True):
                mean = None if device == "wgpu" else 1.0
                target = Target(f"{device} CSR x dense, {dtype}, width {n:>3} / {peer_name}", mean)
                case = f"{device} spmm {dtype} {name} x {n}"
                run.report.compare([target], case, our, {peer_name: their}, untuned)


def check_last_column(a: Csr, x: Array, out: Array) -> None:
    """Takes the last columns, on the host."""
    if not (abs(out - a @ x) <= 1e-3 * (abs(a) @ abs(x))).all():
        raise RuntimeError("wrong result")


def fastest(timings: Iterable[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing.us or float("inf"))


class Cusparse:
    """Through ctypes, since CuPy refuses graph captures and PyTorch has no choice of algorithm."""

    # From cusparse.h and library_types.h.
    NOT_TRANSPOSED, BASE_ZERO, INDEX_32, ROW_ORDER = 0, 0, 2, 2
    VECTOR_ALGORITHMS = (("CSR_ALG1", 2), ("CSR_ALG2", 3))
    MATRIX_ALGORITHMS = (("CSR_ALG1", 4), ("CSR_ALG2", 6), ("CSR_ALG3", 12))

    def __init__(self) -> None:
        import torch

        import gpu_libraries

        # PyTorch has loaded its copy.
        torch.zeros(1, device="cuda")
        self.library = ctypes.CDLL("libcusparse.so.12")
        self.handle = self.create("")
        stream: Any = gpu_libraries.capture_stream()
        self.call("SetStream", self.handle, c_void_p(stream.cuda_stream))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"cusparse{name}")(*arguments):
            raise RuntimeError(f"cusparse{name} has status {status}")

    def create(self, kind: str, *arguments: object) -> c_void_p:
        created = c_void_p()
        self.call(f"Create{kind}", byref(created), *arguments)
        return created

    def __call__(self, a: Csr, cases: Sequence[Case]) -> list[Timing]:
        import torch

        arrays = [torch.from_numpy(array).cuda() for array in (a.indptr, a.indices, a.data)]
        return [attempt(self.best, a, arrays, *case) for case in cases]

    def best(self, a: Csr, arrays: list[Tensor], dtype: str, n: int) -> Timing:
        import torch

        import gpu_libraries

        (m, k), kind = a.shape, ["f32", "f64"].index(dtype)
        x, out = gpu_libraries.normal(dtype, k, n), gpu_libraries.normal(dtype, m, n)
        arrays = [*arrays[:2], arrays[2].to(x.dtype)]
        one, zero, routine = REALS[dtype](1), REALS[dtype](0), "SpMV" if n == 1 else "SpMM"

        def dense(tensor: Tensor) -> c_void_p:
            rows, address = c_int64(len(tensor)), c_void_p(tensor.data_ptr())
            if n == 1:
                return self.create("DnVec", rows, address, kind)
            return self.create("DnMat", rows, c_int64(n), c_int64(n), address, kind, self.ROW_ORDER)

        def with_algorithm(name: str, algorithm: int) -> Timing:
            extents, addresses = map(c_int64, (m, k, a.nnz)), (it.data_ptr() for it in arrays)
            formats = self.INDEX_32, self.INDEX_32, self.BASE_ZERO, kind
            matrix = self.create("Csr", *extents, *map(c_void_p, addresses), *formats)
            call = [self.handle, *[self.NOT_TRANSPOSED] * min(n, 2), byref(one), matrix, dense(x)]
            call += [byref(zero), dense(out), kind, algorithm]
            size = c_size_t()
            self.call(f"{routine}_bufferSize", *call, byref(size))
            scratch = torch.empty(size.value + 1, dtype=torch.uint8, device="cuda")
            call.append(c_void_p(scratch.data_ptr()))
            with gpu_libraries.capturing_stream():
                self.call(f"{routine}_preprocess", *call)
            return Timing(gpu_libraries.median_us(lambda _: self.call(routine, *call), [x]), name)

        algorithms = self.VECTOR_ALGORITHMS if n == 1 else self.MATRIX_ALGORITHMS
        timing = fastest(attempt(with_algorithm, *algorithm) for algorithm in algorithms)
        if timing.us is not None:
            check_last_column(a, x[:, -1].cpu().numpy(), out[:, -1].cpu().numpy())
        return timing


class MklDescription(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


def mkl_best(a: Csr, dtype: str, n: int) -> Timing:
    """The faster of the product before `mkl_sparse_optimize` and after it."""
    import cpu_libraries as cpu

    (m, k), real, letter = a.shape, REALS[dtype], {"f32": "s", "f64": "d"}[dtype]
    x = cpu.aligned(np.resize(np.random.default_rng(1).standard_normal(4099).astype(real), (k, n)))
    out, typed = cpu.aligned(np.empty((m, n), real)), a.astype(real)
    matrix, library, general = cpu.MklMatrix(typed), cpu.mkl(), MklDescription(20, 0, 0)
    head = cpu.SPARSE_NO_TRANSPOSE, real(1), matrix.handle, general
    hint = matrix.handle, cpu.SPARSE_NO_TRANSPOSE, general
    if n == 1:
        operands: tuple[object, ...] = cpu.address(x), real(0), cpu.address(out)
        cpu.succeed(library.mkl_sparse_set_mv_hint(*hint, 100_000))
    else:
        operands = cpu.ROW_MAJOR, cpu.address(x), n, n, real(0), cpu.address(out), n
        cpu.succeed(library.mkl_sparse_set_mm_hint(*hint, cpu.ROW_MAJOR, n, 100_000))
    routine = getattr(library, f"mkl_sparse_{letter}_{'mv' if n == 1 else 'mm'}")

    def timed(note: str) -> Timing:
        us = cpu.median_us([functools.partial(routine, *head, *operands)])
        return Timing(us - cpu.call_overhead_us(cpu.mkl_gemm), note)

    plain = timed("")
    cpu.succeed(library.mkl_sparse_optimize(matrix.handle))
    timing = fastest([plain, timed("optimized")])
    check_last_column(a, x[:, -1], out[:, -1])
    return timing


def mkl(a: Csr, cases: Sequence[Case]) -> list[Timing]:
    import cpu_libraries

    timings = [attempt(mkl_best, a, *case) for case in cases]
    time.sleep(cpu_libraries.SPIN_S)
    return timings


def on_gpus(run: Run) -> None:
    compare(run, run.options.devices, "cuSPARSE", Cusparse())


def on_cpu(run: Run) -> None:
    compare(run, ["cpu"], "MKL", mkl)
