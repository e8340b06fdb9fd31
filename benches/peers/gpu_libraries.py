"""Times cuBLASLt and cuSPARSELt through PyTorch, and cuSPARSE through CuPy.

Each library is imported by the first case that needs it, so a missing one fails those cases only.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness import Csr, Shape
from report import Timing

Tensor = Any

SAMPLES = 7
PATIENCE_S = 0.05
SHORTEST_SAMPLE_US = 1000
MAX_CALLS = 64
DATA_KINDS = ["normal", "positive, long K", "exponents from -60 to 56"]
DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def hurry(samples: int) -> None:
    """Takes fewer samples from here on."""
    global SAMPLES
    SAMPLES = samples


def replay_us(call: Callable[[Any], object], operands: Sequence[object], samples: int) -> float:
    """The median time of one call in a CUDA graph that goes through the operands once."""
    import torch

    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would also collect garbage, which takes longer than most cases.
    graph.capture_begin()
    try:
        for operand in operands:
            call(operand)
    finally:
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    millis = (start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return float(statistics.median(millis)) * 1e3 / len(operands)


def median_us(call: Callable[[Tensor], object], operands: Sequence[Tensor]) -> float:
    """The time of one call in a CUDA graph that goes through the operands in turn."""
    import torch

    with capturing_stream():
        call(operands[0])
        rotation_us = replay_us(call, operands, 1) * len(operands)
        rotations = max(1, min(int(SHORTEST_SAMPLE_US / rotation_us), MAX_CALLS // len(operands)))
        samples = min(max(int(PATIENCE_S * 1e6 / (rotation_us * rotations)), 3), SAMPLES)
        us = replay_us(call, list(operands) * rotations, samples)
    torch.cuda.empty_cache()
    return us


@contextlib.contextmanager
def capturing_stream() -> Iterator[None]:
    """Moves to a stream that graphs can capture, with the device idle before and after."""
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        yield
    torch.cuda.synchronize()


@functools.cache
def capture_stream() -> object:
    import torch

    return torch.cuda.Stream()


def normal(dtype: str, *size: int) -> Tensor:
    import torch

    return torch.randn(size, device="cuda", dtype=getattr(torch, DTYPES[dtype]))


def check(last_row: Tensor, x: Tensor, w: Tensor) -> None:
    expected = (w[-64:].double() * x[-1].double()).sum(1)
    if not (last_row[-64:] - expected).abs().max() < 0.05 * x.shape[1] ** 0.5:
        raise RuntimeError("wrong result")


@functools.cache
def cublas(dtype: str, shape: Shape, copies: int) -> Timing:
    """The bare x @ w.T into a given output. PyTorch leaves TF32 off."""
    import torch

    m, n, k = shape
    x, w, out = normal(dtype, m, k), normal(dtype, n, k), normal(dtype, m, n)
    us = median_us(lambda w: torch.mm(x, w.t(), out=out), [w.clone() for _ in range(copies)])
    check(out[-1], x, w)
    return Timing(us)


def cublas_gated(shape: Shape, copies: int) -> Timing:
    """Both sets of bf16 weights in one product, then a kernel that moves the bytes of the gating."""
    import torch

    m, n, k = shape
    x, w = normal("bf16", m, k), normal("bf16", 2 * n, k)
    both, out = normal("bf16", m, 2 * n), normal("bf16", m * n)

    def layer(w: Tensor) -> None:
        torch.mm(x, w.t(), out=both)
        torch.mul(*both.view(2, -1), out=out)

    return Timing(median_us(layer, [w.clone() for _ in range(copies)]))


def cublas_batched(batches: int, shape: Shape, copies: int) -> Timing:
    import torch

    m, n, k = shape
    x, w, out = (normal("bf16", batches, *size) for size in [(m, k), (n, k), (m, n)])
    us = median_us(lambda w: torch.bmm(x, w.mT, out=out), [w.clone() for _ in range(copies)])
    check(out[-1, -1], x[-1], w[-1])
    return Timing(us)


def f32_operands(kind: str) -> tuple[Tensor, Tensor]:
    import torch

    def one() -> Tensor:
        if kind == DATA_KINDS[1]:
            return normal("f32", 1024, 16384).abs()
        values = normal("f32", 2048, 4096)
        if kind == DATA_KINDS[2]:
            return values * torch.empty_like(values[:, :1]).uniform_(-60, 56).exp2()
        return values

    return one(), one()


def f32_errors(x: Tensor, w: Tensor, ours: Tensor) -> tuple[float, float]:
    """The RMS errors of our product and of cuBLAS's, each relative to the sum of its terms' sizes."""
    import torch

    exact, scale = x.double() @ w.double().t(), x.double().abs() @ w.double().abs().t()

    def error(y: Tensor) -> float:
        return float(((y - exact) / scale).square().mean().sqrt())

    return error(torch.from_numpy(ours).cuda().view_as(exact)), error(x @ w.t())


@functools.lru_cache(maxsize=1)
def pruned(dtype: str, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Weights with the smaller of each pair zeroed, and cuSPARSELt's form of them."""
    import torch

    pairs = normal(dtype, n, k // 2, 2)
    first = pairs[..., 0].abs() >= pairs[..., 1].abs()
    w = (pairs * torch.stack([first, ~first], dim=-1)).view(n, k)
    return w, torch._cslt_compress(w)


class CusparseLt:
    """Searches for the best algorithm until the time allowed for searches is spent."""

    def __init__(self, search_s: float) -> None:
        self.search_s = search_s

    def product(self, dtype: str, shape: Shape, copies: int) -> Timing:
        import torch

        m, n, k = shape
        w, packed = pruned(dtype, n, k)
        # cuSPARSELt needs a multiple of 8 tokens.
        x = normal(dtype, m + -m % 8, k)
        choice: dict[str, int] = {}
        if self.search_s > 0:
            start = time.perf_counter()
            found = torch._C._cusparselt.mm_search(packed, x.t(), None, None, None, False)
            self.search_s -= time.perf_counter() - start
            choice = dict(zip(["alg_id", "split_k", "split_k_mode"], found, strict=False))
        multiply = functools.partial(torch._cslt_sparse_mm, dense_B=x.t(), **choice)
        us = median_us(multiply, [packed.clone() for _ in range(copies)])
        check(multiply(packed)[:, -1], x, w)
        return Timing(us, "" if choice else "default algorithm, no time left to search")


def cusparselt_compress(n: int, k: int) -> Timing:
    import torch

    return Timing(median_us(torch._cslt_compress, [pruned("bf16", n, k)[0]]))


@functools.cache
def bytes_per_us() -> float:
    """The faster of a large copy and a large read. Both are kernels: a graph's copy node is slower."""
    import torch

    source = normal("f32", 1 << 28)
    copy = functools.partial(torch.neg, out=torch.empty_like(source))
    times = median_us(copy, [source]) / 2, median_us(torch.sum, [source])
    return float(source.nbytes / min(times))


def at_bandwidth(moved_bytes: int) -> Timing:
    return Timing(moved_bytes / bytes_per_us(), f"{bytes_per_us() / 1e6:.2f} TB/s")


def cusparse(a: Csr, b: Csr) -> Timing:
    """Wall time, with allocation from CuPy's warm pool."""
    import cupy
    import cupyx.cusparse
    import cupyx.scipy.sparse

    left, right = map(cupyx.scipy.sparse.csr_matrix, [a, b])
    # SciPy's arrays are sorted and unique, which spares CuPy compiling a kernel to find that out.
    left.has_canonical_format = right.has_canonical_format = True
    times = []
    for _ in range(1 + SAMPLES):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        nnz = cupyx.cusparse.spgemm(left, right).nnz
        cupy.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - start)
    cupy.get_default_memory_pool().free_all_blocks()
    return Timing(statistics.median(times[1:]) * 1e6, nnz=nnz)
