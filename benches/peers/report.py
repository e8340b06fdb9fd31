"""Prints each comparison as it is made, and at the end the geometric means beside their targets."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """Least ratios of the reference's time to ours: for the geometric mean, and for every case."""

    name: str
    mean: float | None = None
    each: float | None = None


@dataclass(frozen=True)
class Timing:
    """A median in microseconds, or None where `note` says what went wrong."""

    us: float | None
    note: str = ""
    nnz: int | None = None
    bytes: int = 0
    # The sum of a filtered result's values.
    total: float | None = None


def attempt(measure: Callable[..., Timing], *arguments: object) -> Timing:
    """Turns a missing or failing library into a timing that says so."""
    try:
        return measure(*arguments)
    except Exception as error:  # noqa: BLE001
        return Timing(None, f"{type(error).__name__}: {error}".splitlines()[0][:160])


def duration(us: float | None) -> str:
    if us is None:
        return "failed"
    if us < 1:
        return f"{us * 1e3:.0f} ns"
    return f"{us:.1f} us" if us < 1e3 else f"{us / 1e3:.2f} ms"


class Report:
    def __init__(self, saved: Path | None = None) -> None:
        self.saved = saved
        self.ratios: dict[tuple[Target, bool], list[float | None]] = defaultdict(list)
        self.failures = 0
        self.last_line = ""

    def compare(
        self,
        targets: Iterable[Target],
        case: str,
        ours: Timing,
        peers: Mapping[str, Timing],
        untuned: bool = False,
        floor: Timing | None = None,
    ) -> float | None:
        """Records our time against the fastest peer, which counts as no less than `floor`."""
        for name, peer in peers.items():
            if None not in (ours.nnz, peer.nnz) and ours.nnz != peer.nnz:
                ours = Timing(None, f"{ours.nnz} entries, but {name} has {peer.nnz}")
            elif (
                ours.total is not None
                and peer.total is not None
                and not math.isclose(ours.total, peer.total, rel_tol=1e-4)
            ):
                ours = Timing(None, f"values sum to {ours.total}, but {name}'s to {peer.total}")
        best = min((peer.us for peer in peers.values() if peer.us is not None), default=None)
        shown = {"ours": ours, **peers}
        if best is not None and floor is not None and floor.us is not None and floor.us > best:
            best, shown["copy floor"] = floor.us, floor
        ratio = best / ours.us if best is not None and ours.us is not None else None
        self.failures += ours.us is None
        times = ", ".join(f"{name} {duration(timing.us)}" for name, timing in shown.items())
        notes = "".join(
            f" [{name}: {timing.note}]" for name, timing in shown.items() if timing.note
        )
        self.record(targets, case, ratio, times + notes, untuned)
        return ratio

    def record(
        self, targets: Iterable[Target], case: str, ratio: float | None, details: str, untuned: bool
    ) -> None:
        names = []
        for target in targets:
            self.ratios[target, untuned].append(ratio)
            names.append(target.name)
        if self.saved:
            result = {"targets": names, "case": case + "*" * untuned, "ratio": ratio}
            with self.saved.open("a") as file:
                print(json.dumps(result | {"details": details}), file=file)
        factor = "-" if ratio is None else f"{ratio:.2f}x"
        self.last_line = f"{case + '*' * untuned:<42}{factor:>7}  {details}"
        print(self.last_line, flush=True)

    def summarize(self) -> None:
        print(f"\n{'* = untuned set':<58}cases    mean (target)   least (target)")
        for (target, untuned), all_ratios in sorted(
            self.ratios.items(), key=lambda e: (e[0][0].name, e[0][1])
        ):
            ratios = [ratio for ratio in all_ratios if ratio is not None]
            line = f"{target.name + '*' * untuned:<58}{len(ratios):>2}/{len(all_ratios):<2}"
            verdicts = []
            if ratios:
                for value, goal in [
                    (statistics.geometric_mean(ratios), target.mean),
                    (min(ratios), target.each),
                ]:
                    line += f"{value:>7.2f}x " + ("" if goal is None else f"({goal:.2f}x)").ljust(7)
                    verdicts += [] if goal is None else [value >= goal]
            if not all(verdicts):
                line += " MISSED"
            elif len(ratios) < len(all_ratios):
                line += " incomplete"
            elif verdicts:
                line += " met"
            print(line.rstrip(), flush=True)
