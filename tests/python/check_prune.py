"""Checks `sparsefuse prune`, dense and packed, with Python's safetensors and NumPy.

The model is BERT-like or T5-like, or with --in-out GPT-2-like, in f16, f32 or f64.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file

Tensors = dict[str, NDArray[Any]]

EMBEDDING_OR_HEAD = re.compile("embeddings|wte|wpe|shared|relative_attention_bias|lm_head")


def kept_places(weights: NDArray[Any]) -> NDArray[np.bool_]:
    """Marks the two largest magnitudes of every four along a row; the lower index wins a tie."""
    groups = np.abs(weights).reshape(-1, 4)
    largest = np.argsort(-groups, axis=1, kind="stable")[:, :2]
    kept = np.zeros(groups.shape, dtype=np.bool_)
    np.put_along_axis(kept, largest, True, axis=1)
    return kept.reshape(weights.shape)


def expected_files(model: Tensors, in_out: bool) -> tuple[Tensors, Tensors]:
    dense, packed = dict(model), dict(model)
    for name, stored in model.items():
        if stored.ndim != 2 or not name.endswith(".weight") or EMBEDDING_OR_HEAD.search(name):
            continue
        weights = stored.T if in_out else stored
        kept = kept_places(weights)
        pruned = np.where(kept, weights, 0)
        dense[name] = pruned.T if in_out else pruned
        layer = name.removesuffix(".weight")
        del packed[name]
        packed[f"{layer}.shape"] = np.array(weights.shape, dtype=np.int64).reshape(2, 1)
        packed[f"{layer}.compressed"] = weights[kept].reshape(len(weights), -1)
        packed[f"{layer}.bitmask"] = np.packbits(kept, axis=1, bitorder="little")
    return dense, packed


def metadata(path: Path) -> dict[str, str]:
    with safe_open(path, framework="numpy") as file:
        return file.metadata() or {}


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {fault}")


def compare(found: Tensors, expected: Tensors) -> None:
    require(found.keys() == expected.keys(), f"names differ: {found.keys() ^ expected.keys()}")
    for name, tensor in expected.items():
        same_kind = (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        require(same_kind and found[name].tobytes() == tensor.tobytes(), f"{name} differs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the sparsefuse command")
    parser.add_argument("model", type=Path, help="a safetensors file")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--in-out", action="store_true", help="layers are stored [in, out]")
    args = parser.parse_args()
    dense, packed = expected_files(load_file(args.model), args.in_out)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "pruned.safetensors"
        command = [
            args.binary.resolve(),
            "prune",
            args.model,
            "-o",
            output,
            "--device",
            args.device,
        ]
        for form, options, expected in [("dense", [], dense), ("packed", ["--packed"], packed)]:
            report = subprocess.check_output([*command, *options], text=True)
            compare(load_file(output), expected)
            found = metadata(output)
            if form == "packed":
                require(found.pop("sparsefuse.sparse24.version", None) == "1", "no version 1")
                is_marked = found.pop("sparsefuse.sparse24.transposed", None) is not None
                require(is_marked == args.in_out, "transposed layers are marked wrongly")
            require(found == metadata(args.model), "the metadata differs")
            print(f"ok {form}: {report.splitlines()[-1].removeprefix(f'{output}: ')}")


if __name__ == "__main__":
    main()
