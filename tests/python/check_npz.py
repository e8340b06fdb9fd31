"""Checks that `sparsefuse spgemm` reads what SciPy's save_npz writes, and the other way round."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse  # type: ignore[import-untyped]

VALUES = ["f8", "f4", "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
INDICES = ["indices", "indptr", "offsets"]
Case = tuple[str, Any, bool, list[str]]


def with_indices(matrix: Any, dtype: str) -> Any:
    for name in filter(lambda name: hasattr(matrix, name), INDICES):
        setattr(matrix, name, getattr(matrix, name).astype(dtype))
    if matrix.format == "coo":
        matrix.coords = tuple(axis.astype(dtype) for axis in matrix.coords)
    return matrix


def cases() -> Iterator[Case]:
    """A name, a matrix, whether both sides compress, and the command's options."""
    random = np.random.default_rng(1)
    dense = random.integers(-3, 4, (12, 18)) * (random.random((12, 18)) < 0.3)
    formats = ["csr", "csc", "coo", "bsr", "dia"]
    for form, values, indices, packed in itertools.product(
        formats, VALUES, ["i4", "i8"], [0, 1]
    ):
        typed = (abs(dense) if values[0] == "u" else dense).astype(values)
        make = getattr(sparse, f"{form}_{'array' if packed else 'matrix'}")
        matrix = make(typed, blocksize=(3, 2)) if form == "bsr" else make(typed)
        yield (
            f"{form} {values} {indices} {packed}",
            with_indices(matrix, indices),
            bool(packed),
            [],
        )
    repeats = sparse.coo_array(([1.0, 2, 4], ([1, 0, 1], [2, 0, 2])), shape=(2, 3))
    yield "repeats", repeats, True, []
    yield "no entries", sparse.csr_array((5, 4)), False, []
    yield "no rows", sparse.csr_array((0, 4)), True, []
    for dtype in ["f16", "bf16", "f32"]:
        yield dtype, sparse.csr_array(dense), False, ["--dtype", dtype]
    tall = sparse.csr_array(random.integers(0, 2, (600, 6)))
    yield "blocks", tall, False, ["--memory", "1MB"]
    yield "compressed blocks", tall, True, ["--memory", "1MB"]


def multiply(
    binary: list[str], a: Any, b: Any, packed: bool, options: list[str]
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.npz") for name in "abc"]
        for path, matrix in zip(paths, [a, b], strict=False):
            sparse.save_npz(path, matrix, compressed=packed)
        options = [*options, *["--compress"] * packed, "-o", str(paths[2])]
        subprocess.run(
            [*binary, *paths[:2], *options], check=True, stdout=subprocess.DEVNULL
        )
        product = sparse.load_npz(paths[2])
    product.check_format(full_check=True)
    return product


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the sparsefuse command")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    binary = [str(args.binary.resolve()), "spgemm", "--device", args.device]
    passed = {}
    for name, a, packed, options in cases():
        product, dense = (
            multiply(binary, a, a.T, packed, options),
            a.toarray().astype("f8"),
        )
        is_typed = product.dtype == ("f4" if "--dtype" in options else "f8")
        is_equal = np.array_equal(product.toarray(), dense @ dense.T)
        passed[name] = is_typed and is_equal and product.has_canonical_format
    wide = sparse.csr_array(([5.0], ([0], [2**32 - 2])), shape=(1, 2**32 - 1))
    product = multiply(binary, sparse.csr_array([[2.0]]), wide, False, [])
    passed["64-bit columns"] = (list(product.indices), list(product.data)) == (
        [2**32 - 2],
        [10],
    )
    for name in filter(lambda name: not passed[name], passed):
        print(f"FAILED {name}")
    print(f"{sum(passed.values())} of {len(passed)} products match SciPy")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
