"""Checks contenders' values, times them side by side, and records each result as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, TextIO

import jax
import numpy as np

from benchmarks import checking, contenders, nets, timing
from benchmarks.cases import Case
from benchmarks.peers import PEERS
from benchmarks.timing import Call

_UNCHECKED = ("copy", "no LRN")  # yardsticks, which do other work than the case describes


class OutOfTime(Exception):
    pass


@dataclasses.dataclass
class Result:
    table: str
    case: Case
    contender: str
    passes: str
    rounds: Sequence[float] = ()  # the seconds of each; none if it was absent or failed
    failure: str | None = None

    @property
    def best(self) -> float:
        """With no rounds it is NaN, and so is every figure made from it."""
        return min(self.rounds, default=math.nan)

    def to_json(self) -> str:
        case = vars(self.case) | {"parameters": list(self.case.parameters)}
        return json.dumps(vars(self) | {"case": case}, default=np.shape)


@contextlib.contextmanager
def _guarded(result: Result) -> Iterator[None]:
    """A fault costs only this result."""
    try:
        yield
    except Exception as error:
        traceback.print_exception(error)
        result.failure = f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _jax_call(case: Case, contender: str, passes: str, args: Sequence[jax.Array]) -> Call:
    program = contenders.program(case, contender, passes)
    if contender not in ("copy", "donated"):
        jitted = jax.jit(program)
        return Call(lambda: jitted(*args), jax.block_until_ready)

    # These write into the buffers of their last results, and so pay for no page faults.
    jitted = jax.jit(lambda _, *args: program(*args), donate_argnums=0, keep_unused=True)
    results = jax.jit(program)(*args)

    def start() -> Any:
        nonlocal results
        results = jitted(results, *args)
        return results

    return Call(start, jax.block_until_ready)


def _tiny(case: Case) -> Case:
    """Two small images. The parameters fix the channels, and a net's sides too."""
    channels = len(case.shape) - 1 if case.last else 1
    fixed = range(len(case.shape)) if case.operator in nets.NETS else [channels]
    shape = [n if axis in fixed else min(n, 9) for axis, n in enumerate(case.shape)]
    return case.but(shape=(2, *shape[1:]))


@dataclasses.dataclass
class Bench:
    clock: Callable[[Call], float]
    record: TextIO
    without: Collection[str] = ()
    tiny: bool = False
    deadline: float = math.inf  # by `time.monotonic`
    table: str = ""  # the one being measured
    results: list[Result] = dataclasses.field(default_factory=list)

    def compare(
        self, case: Case, names: Sequence[str], passes: str, **rounds: int
    ) -> dict[str, Result]:
        """These contenders on one case."""
        found = self.side_by_side([(case, name) for name in names], passes, **rounds)
        return dict(zip(names, found, strict=True))

    def side_by_side(
        self,
        entries: Sequence[tuple[Case, str]],
        passes: str,
        *,
        rounds: int = 5,
        slow_rounds: int = 2,
    ) -> list[Result]:
        """Each contender on its own case."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        cases = {case: _tiny(case) if self.tiny else case for case, _ in entries}
        found = [Result(self.table, cases[case], name, passes) for case, name in entries]
        print(f"{self.table}: {found[0].case.name}, {passes}", file=sys.stderr)
        # In buffers of XLA's own, as a previous layer's results would be.
        args = {
            case: jax.device_put(
                tuple(checking.inputs(case)), contenders.shardings(case), may_alias=False
            )
            for case in cases.values()
        }
        ready = [(r, call) for r in found if (call := self._checked_call(r, args[r.case]))]
        turns = [partial(self._turn, *entry) for entry in ready]
        times = timing.take_turns(turns, 1 if self.tiny else rounds, slow_rounds)
        for (result, _), seconds in zip(ready, times, strict=True):
            result.rounds = () if result.failure else seconds
        for result in found:
            if result.rounds or result.failure:
                self.results.append(result)
                print(result.to_json(), file=self.record, flush=True)
        return found

    def _checked_call(self, result: Result, args: Sequence[jax.Array]) -> Call | None:
        """A call that has run once and was right."""
        case, name, passes = result.case, result.contender, result.passes
        if name in self.without:
            return None
        with _guarded(result):
            peer = PEERS.get(name)
            call = peer.call(case, passes) if peer else _jax_call(case, name, passes, args)
            if call:
                call.wait(values := call.start())
                if name not in _UNCHECKED:
                    checking.check(case, passes, values, call.fetch)
            return call
        return None

    def _turn(self, result: Result, call: Call) -> float:
        with _guarded(result):
            return self.clock(call)
        return math.nan
