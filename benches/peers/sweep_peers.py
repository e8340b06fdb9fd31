"""The peers of the random sweep, on the same views of a pool of values as ours.

A peer does what its users would: the library's product, with the terms that it can fuse, and one
pass over the output for each other term. The peer of a 2:4 or prepacked product is the dense one.
"""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cpu_libraries
import gpu_libraries
from cpu_libraries import NO_TRANSPOSE, ROW_MAJOR, TRANSPOSE, Array, Call, Gemm, address
from gpu_libraries import Tensor
from harness import BYTES, Csr
from problems import Operands, Place
from report import Timing

DEVIATION = 0.25


@functools.cache
def cuda_pools(dtype: str, pool_bytes: int) -> tuple[Tensor, Tensor]:
    """For the inputs, and for the output and a gated product's second one."""
    inputs = gpu_libraries.normal(dtype, pool_bytes // BYTES[dtype]).mul_(DEVIATION)
    return inputs, inputs.new_empty(2, len(inputs))


def cublas(case: Operands, dtype: str, rounds: int, pool_bytes: int, samples: int) -> Timing:
    import torch

    inputs, outputs = cuda_pools(dtype, pool_bytes)

    def view(place: Place, pool: Tensor = inputs) -> Tensor:
        return pool.as_strided(place.shape, place.strides, pool.storage_offset() + place.offset)

    x, out, second = view(case.x), view(case.out, outputs[0]), view(case.out, outputs[1])
    bias, c, residual = (place and view(place) for place in (case.bias, case.c, case.residual))
    activations: dict[str, Callable[[Tensor], object]] = {
        "relu": torch.relu_,
        "gelu": torch._C._nn.gelu_,
        "gelu-tanh": functools.partial(torch._C._nn.gelu_, approximate="tanh"),
        "silu": torch._C._nn.silu_,
        "sigmoid": torch.sigmoid_,
        "tanh": torch.tanh_,
    }

    def multiply(w: Tensor, out: Tensor, bias: Tensor) -> None:
        (batches, _, k), n = x.shape, w.shape[1]
        if batches == 1 or (len(w) == 1 and x.is_contiguous() and out.is_contiguous()):
            left, out = (x[0], out[0]) if batches == 1 else (x.view(-1, k), out.view(-1, n))
            if bias is None:
                torch.mm(left, w[0].T, out=out)
            else:
                torch.addmm(bias[0, 0], left, w[0].T, out=out)
        else:
            torch.bmm(x, w.mT.expand(batches, k, n), out=out)
            if bias is not None:
                out += bias

    def layer(copy: int) -> None:
        multiply(view(case.weights[copy]), out, bias)
        if c is not None:
            out.add_(c)
        if case.activation in activations:
            activations[case.activation](out)
        if case.gating:
            multiply(view(case.gating[copy]), second, None)
            out.mul_(second)
        if residual is not None:
            out.add_(residual)

    copies = list(range(len(case.weights))) * rounds
    with gpu_libraries.capturing_stream():
        layer(0)
        return Timing(gpu_libraries.replay_us(layer, copies, samples))


@functools.cache
def host_pools(real: type[np.floating[Any]], length: int) -> tuple[Array, Array]:
    period = np.random.default_rng(1).normal(0, DEVIATION, 262_139).astype(real)
    inputs = cpu_libraries.aligned(np.resize(period, length))
    return inputs, cpu_libraries.aligned(np.zeros((2, length), real))


def openblas_batches(x: Array, w: Array, out: Array) -> Call:
    return functools.partial(np.matmul, x, w.swapaxes(1, 2), out)


def mkl_batches(x: Array, w: Array, out: Array) -> Call:
    def by_rows(array: Array) -> bool:
        return array.strides[2] == array.itemsize <= array.strides[1] // array.shape[2]

    def operand(array: Array) -> list[object]:
        batch, row, column = (stride // array.itemsize for stride in array.strides)
        return [address(array), row if by_rows(array) else column, batch * (len(array) > 1)]

    if not by_rows(out):
        return mkl_batches(w, x, out.swapaxes(1, 2))
    (batches, m, n), k = out.shape, x.shape[2]
    letter, real = ("s", ctypes.c_float) if x.dtype == np.float32 else ("d", ctypes.c_double)
    orders = [NO_TRANSPOSE, TRANSPOSE][not by_rows(x)], [NO_TRANSPOSE, TRANSPOSE][by_rows(w)]
    a, b, c = (operand(array)[: 2 + (batches > 1)] for array in (x, w, out))
    gemm = getattr(cpu_libraries.mkl(), f"cblas_{letter}gemm" + "_batch_strided" * (batches > 1))
    arguments = ROW_MAJOR, *orders, m, n, k, real(1), *a, *b, real(0), *c
    return functools.partial(gemm, *arguments, *[batches] * (batches > 1))


def blas(
    gemm: Gemm, case: Operands, dtype: str, rounds: int, pool_bytes: int, samples: int
) -> Timing:
    """16-bit types are multiplied as f32, and every activation is as cheap as a ReLU."""
    real = np.float64 if dtype == "f64" else np.float32
    inputs, outputs = host_pools(real, pool_bytes // (8 if dtype == "f64" else 2))

    def view(place: Place, pool: Array = inputs) -> Array:
        strides = [stride * pool.itemsize for stride in place.strides]
        return np.lib.stride_tricks.as_strided(pool[place.offset :], place.shape, strides)

    x, out, second = view(case.x), view(case.out, outputs[0]), view(case.out, outputs[1])

    def steps(copy: int) -> Iterator[Call]:
        yield gemm(x, view(case.weights[copy]), out)
        for term in filter(None, (case.bias, case.c, case.residual)):
            yield functools.partial(np.add, out, view(term), out)
        if case.activation != "none":
            yield functools.partial(np.maximum, out, real(0), out=out)
        if case.gating:
            yield gemm(x, view(case.gating[copy]), second)
            yield functools.partial(np.multiply, out, second, out)

    calls = [call for copy in range(len(case.weights)) for call in steps(copy)] * rounds

    def sample_us() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6 / (rounds * len(case.weights))

    times = [sample_us() for _ in range(1 + samples)]
    time.sleep(cpu_libraries.SPIN_S)
    return Timing(statistics.median(times[1:]))


PRODUCTS: dict[str, dict[str, Callable[..., Timing]]] = {
    "cuda": {"cuBLAS": cublas},
    "cpu": {
        "OpenBLAS": functools.partial(blas, openblas_batches),
        "MKL": functools.partial(blas, mkl_batches),
    },
}
SPGEMM: dict[str, dict[str, Callable[[Csr, Csr], Timing]]] = {
    "cuda": {"cuSPARSE": gpu_libraries.cusparse},
    "cpu": {
        "MKL": cpu_libraries.mkl_spgemm,
        "GraphBLAS": cpu_libraries.graphblas_spgemm,
        "SciPy": cpu_libraries.scipy_spgemm,
    },
}
