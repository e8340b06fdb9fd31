"""Checks `sparsefuse spgemm` against SciPy on every Matrix Market file in a folder.

Each matrix is multiplied by itself, or by its transpose if it is not square.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy.io import mmread  # type: ignore[import-untyped]
from scipy.sparse import coo_array, csr_array  # type: ignore[import-untyped]


def ones_like(matrix: csr_array) -> csr_array:
    return csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), shape=matrix.shape)


def find_fault(ours: coo_array, a: csr_array, b: csr_array) -> str | None:
    # SciPy drops sums that cancel, so the structure comes from a product of ones.
    terms = ones_like(a) @ ones_like(b)
    terms.sort_indices()
    places = terms.tocoo()
    if ours.shape != terms.shape or ours.nnz != terms.nnz:
        return f"{ours.shape} with {ours.nnz} entries, not {terms.shape} with {terms.nnz}"
    if not (np.array_equal(ours.row, places.row) and np.array_equal(ours.col, places.col)):
        return "the entries are in other places, or out of order"
    # Each side's sum is within (terms · ε/2 · Σ|products|) of the exact one.
    tolerance = terms.multiply(abs(a) @ abs(b)) * np.finfo(np.float64).eps
    excess = abs(csr_array(ours) - a @ b) - tolerance
    wrong = np.count_nonzero(~(excess.data <= 0))
    return f"{wrong} values differ" if wrong else None


def check(binary: Path, device: str, path: Path) -> bool:
    a = csr_array(mmread(path), dtype=np.float64)
    is_square = a.shape[0] == a.shape[1]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "product.mtx"
        command = [str(binary), "spgemm", str(path), "-o", str(output), "--device", device]
        command += [] if is_square else ["--transpose-b"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode == 0:
            fault = find_fault(mmread(output), a, a if is_square else csr_array(a.T))
        else:
            fault = f"exit status {run.returncode}: {run.stderr.strip()}"
    summary = run.stdout.strip().removeprefix(f"{output}: ")
    print(f"FAILED {path.name}: {fault}" if fault else f"ok {path.name}: {summary}", flush=True)
    return fault is None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the sparsefuse command")
    parser.add_argument("folder", type=Path, help="holds *.mtx or *.mtx.gz")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    paths = sorted([*args.folder.glob("*.mtx"), *args.folder.glob("*.mtx.gz")])
    if not paths:
        parser.error(f"{args.folder} holds no Matrix Market file")
    with ProcessPoolExecutor() as pool:
        passed = list(pool.map(partial(check, args.binary.resolve(), args.device), paths))
    print(f"{sum(passed)} of {len(passed)} products match SciPy")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
