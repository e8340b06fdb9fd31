"""Times cuBLASLt and cuSPARSELt through PyTorch, and cuSPARSE through CuPy.

Each library is imported by the first case that needs it, so a missing one fails those cases only.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from harness import Csr, Shape
from report import Timing

Tensor = Any

SAMPLES = 7
PATIENCE_S = 0.05
SHORTEST_SAMPLE_US = 1000
MAX_CALLS = 64
DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def median_us(call: Callable[[Tensor], object], operands: Sequence[Tensor]) -> float:
    """The time of one call in a CUDA graph that goes through the operands in turn."""
    import torch

    def replay_us(rotations: int, samples: int) -> float:
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also collect garbage, which takes longer than most cases.
        graph.capture_begin()
        try:
            for operand in list(operands) * rotations:
                call(operand)
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        millis = (start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return float(statistics.median(millis)) * 1e3 / (rotations * len(operands))

    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        call(operands[0])
        rotation_us = replay_us(1, 1) * len(operands)
        rotations = max(1, min(int(SHORTEST_SAMPLE_US / rotation_us), MAX_CALLS // len(operands)))
        samples = min(max(int(PATIENCE_S * 1e6 / (rotation_us * rotations)), 3), SAMPLES)
        us = replay_us(rotations, samples)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return us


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


@functools.lru_cache(maxsize=1)
def pruned(n: int, k: int) -> tuple[Tensor, Tensor]:
    """bf16 weights with the smaller of each pair zeroed, and cuSPARSELt's form of them."""
    import torch

    pairs = normal("bf16", n, k // 2, 2)
    first = pairs[..., 0].abs() >= pairs[..., 1].abs()
    w = (pairs * torch.stack([first, ~first], dim=-1)).view(n, k)
    return w, torch._cslt_compress(w)


class CusparseLt:
    """Searches for the best algorithm until the time allowed for searches is spent."""

    def __init__(self, search_s: float) -> None:
        self.search_s = search_s

    def product(self, shape: Shape, copies: int) -> Timing:
        import torch

        m, n, k = shape
        w, packed = pruned(n, k)
        # cuSPARSELt needs a multiple of 8 tokens.
        x = normal("bf16", m + -m % 8, k)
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

    return Timing(median_us(torch._cslt_compress, [pruned(n, k)[0]]))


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
