"""One clock for each kind of device, and the turns that calls take on it."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_ROUND = 0.02  # seconds: a quick call is repeated for this long
_SLOW = 0.1


class Call(NamedTuple):
    start: Callable[[], Sequence[Any]]  # returns the results, which may not be ready
    wait: Callable[[Any], Any] = lambda results: None
    fetch: Callable[[Any], np.ndarray] = np.asarray  # brings one result to the host


def _seconds(call: Call, count: int) -> float:
    """For each of `count` calls, with one wait at the end."""
    start = time.perf_counter()
    for _ in range(count - 1):
        call.start()
    call.wait(call.start())
    return (time.perf_counter() - start) / count


def cpu_round(call: Call) -> float:
    """The median of calls that each wait for their results."""
    time.sleep(0.003)  # the last contender's threads stop spinning
    times = [_seconds(call, 1)]
    while sum(times) < _ROUND:
        times.append(_seconds(call, 1))
    return statistics.median_low(times)


def gpu_round(call: Call) -> float:
    """The mean of calls queued back to back, so that each is launched while another runs.

    The host's clock is the only one that JAX, PyTorch and cuDNN share.
    """
    return _seconds(call, max(round(_ROUND / _seconds(call, 1)), 2))


def take_turns(
    turns: Sequence[Callable[[], float]], rounds: int, slow_rounds: int
) -> list[list[float]]:
    """Each turn's seconds in each round. One that takes over 0.1 s gets only `slow_rounds`.

    Turns let a slow spell of the machine fall on all the calls. Each round has its own order,
    since a call is slower after one that has freed a lot of memory.
    """
    found: list[list[float]] = [[] for _ in turns]
    rng = random.Random(0)
    for done in range(rounds):
        for i in rng.sample(range(len(turns)), len(turns)):
            if done < slow_rounds or min(found[i]) < _SLOW:
                found[i].append(turns[i]())
    return found
