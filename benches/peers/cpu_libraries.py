"""Times OpenBLAS, MKL, GraphBLAS, SciPy and sparse_dot_topn on all cores."""

import ctypes
import functools
import importlib.metadata
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import Csr, Shape
from report import Timing
from rounds import Contender

Array = NDArray[Any]
Call = Callable[[], object]
Gemm = Callable[[Array, Array, Array], Call]

SAMPLES = 15
PATIENCE_S = 0.4
SHORTEST_SAMPLE_S = 0.003
ROUND_SAMPLES = 3
# A call this long is a round by itself, and needs no warm-up.
LONG_CALL_S = 0.02
# OpenMP and OpenBLAS threads spin this long after a call, and would slow the next library.
SPIN_S = 0.25
# Around a hub, GraphBLAS counts triangles by rows in minutes, and by dots in under a second.
MOST_PRODUCTS_BY_ROWS = 2e9

ROW_MAJOR, NO_TRANSPOSE, TRANSPOSE = 101, 111, 112
SPARSE_NO_TRANSPOSE, SPARSE_BASE_ZERO = 10, 0


def hurry(samples: int) -> None:
    """Takes fewer samples from here on. The libraries must have been told to spin only briefly."""
    global SAMPLES, SPIN_S
    SAMPLES, SPIN_S = samples, 0.006


def median_us(calls: Sequence[Call]) -> float:
    """The time of one of `calls`, which take turns. A result is freed off the clock."""
    turns = itertools.cycle(calls)

    def sample(count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(turns, count):
            _result = call()
        return (time.perf_counter() - start) / count

    warm_up = sample(1)
    if warm_up < PATIENCE_S:
        warm_up = sample(1)
    count = max(1, int(SHORTEST_SAMPLE_S / warm_up))
    samples = min(max(int(PATIENCE_S / (warm_up * count)), 3), SAMPLES)
    return statistics.median(sample(count) for _ in range(samples)) * 1e6


@functools.cache
def mkl() -> ctypes.CDLL:
    if path := os.environ.get("MKL_RT"):
        return ctypes.CDLL(path)
    files = importlib.metadata.files("mkl") or []
    return ctypes.CDLL(str(next(file for file in files if "mkl_rt." in file.name).locate()))


def address(array: Array) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)


def openblas_gemm(x: Array, w: Array, out: Array) -> Call:
    return functools.partial(np.matmul, x, w.T, out)


def mkl_gemm(x: Array, w: Array, out: Array) -> Call:
    (m, k), n = x.shape, len(w)
    gemm = mkl().cblas_sgemm if x.dtype == np.float32 else mkl().cblas_dgemm
    real = ctypes.c_float if x.dtype == np.float32 else ctypes.c_double
    operands = real(1), address(x), k, address(w), k, real(0), address(out), n
    return functools.partial(gemm, ROW_MAJOR, NO_TRANSPOSE, TRANSPOSE, m, n, k, *operands)


@functools.cache
def call_overhead_us(gemm: Gemm) -> float:
    """What Python adds to a call, taken as all of the time of a 1 x 1 x 1 product."""
    return median_us([gemm(np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1)))])


def aligned(values: Array) -> Array:
    """A copy that starts on a cache line, as our tensors do."""
    raw = np.empty(values.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[:] = values
    return copy


def dense_operands(dtype: str, shape: Shape, copies: int) -> tuple[Array, list[Array]]:
    """x, and copies of w."""
    m, n, k = shape
    real = {"f32": np.float32, "f64": np.float64}[dtype]
    # Drawing every value would take longer than the products do.
    period = np.random.default_rng(1).standard_normal(262_139).astype(real)
    x, w = np.resize(period[::-1], (m, k)), np.resize(period, (n, k))
    return aligned(x), [aligned(w) for _ in range(copies)]


def dense(gemm: Gemm, operands: Callable[[], tuple[Array, list[Array]]]) -> Contender:
    """The bare x @ w.T into a given output."""
    x, weights = operands()
    out = aligned(np.zeros((len(x), len(weights[0])), x.dtype))
    calls = itertools.cycle([gemm(x, copy, out) for copy in weights])
    overhead_us = call_overhead_us(gemm)

    def sample(count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(calls, count):
            call()
        return (time.perf_counter() - start) / count

    def one_round() -> float:
        first = sample(1)
        if first > LONG_CALL_S:
            return first
        count = max(1, int(SHORTEST_SAMPLE_S / sample(1)))
        return statistics.median(sample(count) for _ in range(ROUND_SAMPLES))

    while (yield one_round() * 1e6 - overhead_us):
        pass
    expected = np.einsum("nk,k->n", weights[0], x[-1])
    np.testing.assert_allclose(out[-1], expected, atol=1e-3 * x.shape[1] ** 0.5)
    return Timing(None)


def succeed(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"MKL's sparse status is {status}")


class MklMatrix:
    def __init__(self, borrowed: Csr = None) -> None:
        self.handle = ctypes.c_void_p()
        if borrowed is not None:
            arrays = borrowed.indptr, borrowed.indptr[1:], borrowed.indices, borrowed.data
            letter = "s" if borrowed.dtype == np.float32 else "d"
            create = getattr(mkl(), f"mkl_sparse_{letter}_create_csr")
            out = ctypes.byref(self.handle)
            succeed(create(out, SPARSE_BASE_ZERO, *borrowed.shape, *map(address, arrays)))

    def __del__(self) -> None:
        if self.handle:
            mkl().mkl_sparse_destroy(self.handle)

    def __matmul__(self, right: "MklMatrix") -> "MklMatrix":
        product = MklMatrix()
        out = ctypes.byref(product.handle)
        succeed(mkl().mkl_sparse_spmm(SPARSE_NO_TRANSPOSE, self.handle, right.handle, out))
        succeed(mkl().mkl_sparse_order(product.handle))
        return product

    def nnz(self) -> int:
        base, rows, width = (ctypes.c_int() for _ in range(3))
        starts, ends, columns, values = (ctypes.POINTER(ctypes.c_int)() for _ in range(4))
        outputs = map(ctypes.byref, [base, rows, width, starts, ends, columns, values])
        succeed(mkl().mkl_sparse_d_export_csr(self.handle, *outputs))
        return int(ends[rows.value - 1])


def sparse_timing(multiply: Call, **facts: Callable[[Any], Any]) -> Timing:
    """Times `multiply`. Each of `facts` reads one field of the timing from a result."""
    found: dict[str, Any] = {}

    def call() -> object:
        product = multiply()
        # The first call is the warm-up, so this is never timed.
        if not found:
            found.update({name: read(product) for name, read in facts.items()})
        return product

    us = median_us([call])
    time.sleep(SPIN_S)
    return Timing(us, **found)


def mkl_spgemm(a: Csr, b: Csr) -> Timing:
    left, right = MklMatrix(a), MklMatrix(b)
    return sparse_timing(lambda: left @ right, nnz=MklMatrix.nnz)


def graphblas_spgemm(a: Csr, b: Csr) -> Timing:
    import graphblas

    left, right = map(graphblas.io.from_scipy_sparse, [a, b])

    def multiply() -> object:
        product = left.mxm(right).new()
        product.wait()  # Sorts the columns.
        return product

    return sparse_timing(multiply, nnz=lambda product: product.nvals)


def scipy_spgemm(a: Csr, b: Csr) -> Timing:
    def multiply() -> object:
        product = a @ b
        product.sort_indices()
        return product

    return sparse_timing(multiply, nnz=lambda product: product.nnz)


def scipy_mmread(path: Path) -> Timing:
    from scipy.io import mmread

    return sparse_timing(lambda: mmread(path), nnz=lambda a: a.nnz, total=lambda a: a.data.sum())


def scipy_mmwrite(a: Csr, path: Path) -> Timing:
    from scipy.io import mmwrite

    def write() -> None:
        mmwrite(path, a, symmetry="general")
        with path.open("rb+") as file:
            os.fsync(file)

    return Timing(median_us([write]))


def sparse_dot_topn(k: int, keep_above: float | None, a: Csr, b: Csr) -> Timing:
    from sparse_dot_topn import sp_matmul_topn

    operands = a.astype(np.float32), b.astype(np.float32)
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    multiply = functools.partial(sp_matmul_topn, *operands, k, keep_above, n_threads=threads)
    return sparse_timing(multiply, total=lambda product: product.data.sum(dtype=np.float64))


def graphblas_triangles(by_dots: bool, lower: Csr, _: Csr) -> Timing:
    """With the semiring that reads no values. L @ L and L @ L.T count the same triangles."""
    import graphblas

    products = np.diff(lower.indptr)[lower.indices].sum(dtype=np.int64)
    if not by_dots and products > MOST_PRODUCTS_BY_ROWS:
        return Timing(None, f"skipped, with {products:.0e} products")
    edges = graphblas.io.from_scipy_sparse(lower)

    def multiply() -> object:
        right = edges.T if by_dots else edges
        product = edges.mxm(right, graphblas.semiring.plus_pair).new(mask=edges.S)
        product.wait()
        return product

    return sparse_timing(multiply, total=lambda counts: counts.reduce_scalar().new().value or 0)
