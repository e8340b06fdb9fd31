"""The sections that time what surrounds the kernels, on any device."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import FAMILIES, Ours, Run
from report import Target, Timing, attempt, duration

START_LIMIT = Timing(50e3)
FIRST_CALLS = [("dense", "bf16"), ("dense", "f32"), ("sparse24", "bf16"), ("spgemm", "f64")]


def devices(run: Run) -> Iterator[tuple[str, Ours]]:
    return ((name, run.ours[name]) for name in run.options.devices)


def start(run: Run) -> None:
    """Opening a device and one small product from host to host, each in a new process."""

    def first_call(ours: Ours, work: str, dtype: str) -> Timing:
        ours.close()
        first, second = (ours.ask("round_trip", work=work, dtype=dtype)["us"] for _ in range(2))
        parts = {"driver": ours.facts["driver_us"], "open": ours.facts["open_us"]}
        parts |= {"first call": first, "second": second}
        note = ", ".join(f"{name} {duration(us)}" for name, us in parts.items())
        return Timing(parts["open"] + first, note)

    for device, ours in devices(run):
        target = Target(
            f"{device} open and first call / 50 ms", each=1 if device == "cuda" else None
        )
        for case in FIRST_CALLS:
            name, timing = f"{device} start {' '.join(case)}", attempt(first_call, ours, *case)
            run.report.compare([target], name, timing, {"limit": START_LIMIT})


def transfers(run: Run) -> None:
    for device, ours in devices(run):
        for mib in (1, 8, 64, 512):
            for way, (us, peers) in ours.ask("transfers", bytes=mib << 20).items():
                timing = Timing(us, f"{(mib << 20) / us / 1e3:.1f} GB/s")
                for peer, peer_us in peers.items():
                    target, name = Target(f"{device} {way} / {peer}"), f"{device} {way} {mib} MiB"
                    run.report.compare([target], name, timing, {peer: Timing(peer_us)})


def validation(run: Run) -> None:
    for device, ours in devices(run):
        for call, (us, size) in ours.ask("validation", source=FAMILIES["stencil5-1000"]).items():
            copy = {"host copy": ours.time("host_copy", bytes=2 * size)}
            target = Target(f"{device} validation / a copy on all cores")
            timing = Timing(us, f"{size / us / 1e3:.1f} GB/s")
            run.report.compare([target], f"{device} {call}", timing, copy)


def commands(run: Run) -> None:
    """Each subcommand on a tiny input, beside a process that only opens the device."""
    if not run.options.command:
        return print("skipping the subcommands: no --command")

    def wall(*words: object) -> Timing:
        began = time.perf_counter()
        subprocess.run([*map(str, words)], check=True, capture_output=True, input=b"")
        return Timing((time.perf_counter() - began) * 1e6)

    with tempfile.TemporaryDirectory() as folder:
        matrix, model, out = (Path(folder, name) for name in ("a.mtx", "a.safetensors", "out"))
        matrix.write_text("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 2.0\n")
        tensor = {"dtype": "F32", "shape": [8, 16], "data_offsets": [0, 512]}
        header = json.dumps({"mlp.up_proj.weight": tensor}).encode()
        model.write_bytes(len(header).to_bytes(8, "little") + header + bytes(512))
        lines: list[list[object]] = [["devices"], ["bench", "matmul", 64, 64, 64]]
        lines += [["spgemm", matrix, "-o", out], ["prune", model, "-o", out]]
        for device, ours in devices(run):
            opening = {"opening": attempt(wall, *ours.command)}
            for line in lines:
                timing = attempt(wall, run.options.command.resolve(), *line, "--device", device)
                target = Target(f"{device} subcommand / opening the device")
                run.report.compare([target], f"{device} sparsefuse {line[0]}", timing, opening)


SECTIONS = {section.__name__: section for section in (start, transfers, validation, commands)}
