"""Timing calls side by side."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Call = Callable[[], Any]  # does the work once, waits for it, and returns the results
Key = TypeVar("Key")

_ROUND = 0.02  # seconds: a quick call is repeated for this long
_SLOW = 0.1


def side_by_side(
    calls: Mapping[Key, Call], *, rounds: int, slow_rounds: int
) -> dict[Key, list[float]]:
    """For each call, which has run before, its median seconds in each round.

    The calls take turns, so that a slow spell of the machine falls on all of them. Each round has
    its own order, since a call is slower after one that has freed a lot of memory. One that takes
    over 0.1 s gets only `slow_rounds`.
    """
    found: dict[Key, list[float]] = {name: [] for name in calls}
    rng = random.Random(0)
    for done in range(rounds):
        for name, call in rng.sample(list(calls.items()), len(calls)):
            if done >= slow_rounds and min(found[name]) > _SLOW:
                continue
            time.sleep(0.003)  # the last contender's threads stop spinning
            times: list[float] = []
            deadline = time.perf_counter() + _ROUND
            while not times or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            found[name].append(statistics.median_low(times))
    return found
