"""Times several contenders in many short turns, so that each meets the same noise.

Other work on the machine only ever adds time, so a contender's figure is that of its best
round. Each round is a median, after a call that warms the caches and wakes the threads.
"""

import json
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from harness import Ours
from report import Timing, attempt

# Yields the microseconds of each round. Once it is sent False, it checks its result and returns.
Contender = Generator[float, bool, Timing]

FEWEST_ROUNDS = 4
# Longer than the libraries' threads spin after a call. cpu.py sets those times.
REST_S = 0.005


def ours(process: Ours, case: Mapping[str, Any]) -> Contender:
    """A case in a time-cases process, which holds its operands between rounds."""
    reply = process.ask(**case, takes_turns=True)
    try:
        while "round" in reply:
            reply = process.exchange(json.dumps((yield reply["round"])) + "\n")
    except BaseException:
        process.close()
        raise
    return Timing(**reply)


def race(contenders: Mapping[str, Contender], seconds: float) -> dict[str, Timing]:
    """Lets them take turns for about `seconds`. One that fails gets a timing that says so."""
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    ended: dict[str, Timing] = {}

    def turn(step: Callable[[Contender], float]) -> None:
        def take(name: str) -> Timing:
            try:
                rounds[name].append(step(contenders[name]))
            except StopIteration as end:
                ended[name] = replace(end.value, us=min(rounds[name]))
            return Timing(0)

        for name in [name for name in contenders if name not in ended]:
            if (outcome := attempt(take, name)).us is None:
                ended[name] = outcome
            time.sleep(REST_S)

    turn(next)
    done, deadline = 1, time.monotonic() + seconds
    while len(ended) < len(contenders):
        again = done < FEWEST_ROUNDS or time.monotonic() < deadline
        turn(lambda contender, again=again: contender.send(again))  # type: ignore[misc]
        done += 1
    return {name: ended[name] for name in contenders}
