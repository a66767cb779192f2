"""Timing calls side by side."""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Call = Callable[[], Any]  # does the work once, waits for it, and returns the results


def plain(f: Callable[..., Any], *args: Any) -> Call:
    """`f(*args)` under `jit`, into fresh buffers, as a user would call it."""
    jitted = jax.jit(f)
    return lambda: jax.block_until_ready(jitted(*args))


def recycling(f: Callable[..., Any], *args: Any) -> Call:
    """`f(*args)` under `jit`, into the buffers of its last results.

    Above about 32 MB, the page faults of a fresh buffer cost more than a kernel does.
    """
    jitted = jax.jit(lambda _, *args: f(*args), donate_argnums=0, keep_unused=True)
    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, *args))

    def call() -> Any:
        nonlocal results
        results = jax.block_until_ready(jitted(results, *args))
        return results

    return call


def configure_malloc(*, keep_freed: bool) -> None:
    """Makes glibc reuse large blocks, which recycles the buffers that cannot be donated.

    Call it with False before any thread starts, and with True when the plain calls are done.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        mallopt(arena_max, 1)  # other arenas map each large block afresh
        if keep_freed:
            mallopt(mmap_max, 0)
            mallopt(trim_threshold, -1)


def side_by_side(
    calls: Mapping[Any, Call], *, rounds: int = 5, slow_rounds: int = 2, seconds: float = 0.04
) -> dict[Any, float]:
    """Seconds for each call: its median within a round, in its best round.

    The calls take turns, so that a slow spell of the machine falls on all of them. One that takes
    over 0.2 s gets only `slow_rounds`.
    """
    best = dict.fromkeys(calls, float("inf"))
    for call in calls.values():
        call()
    for done in range(rounds):
        for name, call in calls.items():
            if done >= slow_rounds and best[name] > 0.2:
                continue
            time.sleep(0.005)  # the last contender's threads stop spinning
            times: list[float] = []
            deadline = time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median_low(times))
    return best
