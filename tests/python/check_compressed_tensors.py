"""Checks `sparsefuse prune` against compressed-tensors 0.10.2, in both directions.

The model is a folder that transformers loads as a causal language model.
"""

import argparse
import importlib
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from check_prune import require

# Imported by name, so that checking this file's types does not need them installed.
torch = importlib.import_module("torch")
transformers = importlib.import_module("transformers")
compressed_tensors = importlib.import_module("compressed_tensors")
quantization = importlib.import_module("compressed_tensors.quantization")

SHARD_SIZE = "20MB"


def load(folder: Path) -> Any:
    """Loads dense or packed weights as any user of transformers would."""
    options = {}
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        options["quantization_config"] = transformers.CompressedTensorsConfig(run_compressed=False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto", **options)


def compare(found: Any, expected: Any, what: str) -> None:
    ours, theirs = found.state_dict(), expected.state_dict()
    require(ours.keys() == theirs.keys(), f"{what}: names differ")
    for name, tensor in theirs.items():
        is_same = ours[name].dtype == tensor.dtype and torch.equal(ours[name], tensor)
        require(is_same, f"{what}: {name} differs")
    print(f"ok {what}: {len(theirs)} tensors")


def save_packed(model: Any, folder: Path) -> None:
    """Saves shards in which compressed-tensors has pruned and packed every layer but the head."""
    sparsity = compressed_tensors.Sparse24BitMaskConfig(targets=["Linear"], ignore=["lm_head"])
    compressor = compressed_tensors.ModelCompressor(sparsity_config=sparsity)
    model.save_pretrained(folder, state_dict=compressor.compress(model), max_shard_size=SHARD_SIZE)
    compressor.update_config(folder)


def save_quantised(model: Any, folder: Path, preset: str, layout: str) -> None:
    scheme = {"config_groups": {preset: ["Linear"]}, "ignore": ["lm_head"], "format": layout}
    config = quantization.QuantizationConfig(**scheme)
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(0.01)
    compressor = compressed_tensors.ModelCompressor(quantization_config=config)
    model.save_pretrained(folder, state_dict=compressor.compress(model))
    compressor.update_config(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the sparsefuse command")
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    require(compressed_tensors.__version__ == "0.10.2", "compressed-tensors is another version")

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)

        def prune(source: str, output: str, *options: str) -> Path:
            command = [args.binary.resolve(), "prune", source, "-o", output, *options]
            command += ["--device", args.device]
            subprocess.run(command, cwd=work, check=True, capture_output=True, text=True)
            return work / output

        load(args.model).save_pretrained(work / "sharded", max_shard_size=SHARD_SIZE)
        zeros = load(prune("sharded", "zeros"))
        compare(load(prune("sharded", "packed", "--packed")), zeros, "they read what we pack")

        save_packed(load(args.model), work / "theirs")
        theirs = load(work / "theirs")
        compare(load(prune("theirs", "unpacked")), theirs, "we read what they pack")
        compare(load(prune("theirs", "repacked", "--packed")), theirs, "we pack it again")

        for preset, layout in [
            ("W8A8", "int-quantized"),
            ("FP8", "float-quantized"),
            ("W8A16", "pack-quantized"),
        ]:
            save_quantised(load(args.model), work / preset, preset, layout)
            for source in [preset, f"{preset}/model.safetensors"]:
                try:
                    prune(source, "refused")
                    require(False, f"{source} was accepted")
                except subprocess.CalledProcessError as refusal:
                    require(layout in refusal.stderr, f"{layout} is not named: {refusal.stderr}")
            print(f"ok {layout} is refused by name")


if __name__ == "__main__":
    main()
