"""One contender's process: compiles its cases, waits for its turn, then checks and times them.

It prints one JSON row for each pass of each case. A case that raises is a row too.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax

from benchmarks import checking, nets, rows
from benchmarks.cases import Case
from benchmarks.gpu import sections, timing
from benchmarks.gpu.frameworks import OnJax, OnTorch
from benchmarks.gpu.schedule import READY
from benchmarks.rows import Row

_BEYOND_L2 = 2**28  # bytes of x that a round works through, so that no input waits in the cache
_ROUND = 0.002  # seconds, at least


def _with_tile(operator: str, index: int) -> contextlib.AbstractContextManager[Any]:
    """The public function takes no tile, so the sweep changes which candidate comes first."""
    from lrnjax._ops.l2 import pallas as l2
    from lrnjax._ops.lrn.pallas import tiles as lrn
    from lrnjax._ops.pool.pallas import tiles as pool

    jax.clear_caches()
    module = {"lrn": lrn, "pool": pool, "l2": l2}[operator]
    usual = module.candidates
    return mock.patch.object(module, "candidates", lambda *a: usual(*a)[index:] or usual(*a)[-1:])


def prepare(section: str, case: Case, contender: str) -> OnJax | OnTorch:
    sample = checking.sample(case, contender)
    if contender in sections.ON_TORCH:
        return OnTorch(case, contender, sample)
    if section == "sweep":
        with _with_tile(case.operator, sections.TILES.index(case.variant)):
            return OnJax(case, contender, sample, sliced=False)
    return OnJax(case, contender, sample, sliced=section == "values")


def _time(runner: OnJax | OnTorch, f: Any, inputs: list[list[Any]], clock: str) -> dict[str, Any]:
    repeats = 1

    def work() -> None:
        for _ in range(repeats):
            results = [f(*args) for args in inputs]
        runner.wait(results)

    work()  # grows the memory pool
    repeats = min(int(_ROUND / timing.on_host(work)) + 1, 8)
    calls = repeats * len(inputs)
    host = min(timing.on_host(work) for _ in range(2)) / calls
    timer = timing.on_device if clock == "device" else timing.on_host
    rounds = [timer(work) / calls for _ in range(3)]
    return {"seconds": statistics.median(rounds), "rounds": rounds, "host_seconds": host}


def measure(
    section: str, case: Case, contender: str, runner: OnJax | OnTorch, clock: str | None
) -> Iterator[Row]:
    """With no clock it only checks."""
    rotate = clock and case.operator not in nets.NETS
    inputs = runner.inputs(min(-(-_BEYOND_L2 // case.bytes), 16) if rotate else 1)
    for passes, f in runner.programs.items():
        try:
            results = runner.fetch(f(*inputs[0])[: len(runner.sample.expected)])
            found = {"error": checking.error(case, passes, runner.sample, results)}
            found |= _time(runner, f, inputs, clock) if clock else {}
        except Exception as error:
            traceback.print_exception(error)
            found = {"failure": rows.describe(error)}
        yield Row.of(section, case, contender, passes, **found)


def main(
    names: Sequence[str],
    contender: str,
    part: int,
    parts: int,
    size: sections.Size,
    clock: str | None,
    deadline: float,
) -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print goes to the log

    @contextlib.contextmanager
    def guarded(section: str, case: Case) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exception(error)
            row = Row.of(section, case, contender, failure=rows.describe(error))
            print(row.to_json(), file=channel)

    def report(section: str, case: Case, runner: OnJax | OnTorch) -> None:
        with guarded(section, case):
            for row in measure(section, case, contender, runner, clock):
                print(row.to_json(), file=channel)

    prepared = []
    for section, case in sections.chosen(names, contender, size)[part::parts]:
        with guarded(section, case):
            if time.time() > deadline:
                raise TimeoutError("no time was left to compile it")
            prepared.append((section, case, prepare(section, case, contender)))
            if not clock:  # nothing to wait for
                report(*prepared.pop())
    if prepared:
        print(READY, file=channel)
        if sys.stdin.readline():
            for entry in prepared:
                report(*entry)
        os._exit(0)  # or CUPTI would call back into an interpreter that has shut down


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
