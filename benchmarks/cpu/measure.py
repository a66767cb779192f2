"""Checks every contender on a group of cases, then times them all side by side."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import checking, contenders, rows
from benchmarks.cases import BOTH, Case
from benchmarks.cpu import timing
from benchmarks.cpu.peers import PEERS
from benchmarks.cpu.timing import Call
from benchmarks.rows import Row


def _jax_call(case: Case, contender: str, passes: str, args: Any) -> tuple[Call, dict[str, Any]]:
    """The call, and what the compiler says of it."""
    f = contenders.program(case, contender, passes)
    if contender == "eager":
        return lambda: jax.block_until_ready(f(*args)), {}
    if contender in ("copy", "recycled"):
        return _recycling(f, args), {}
    start = time.perf_counter()
    compiled = jax.jit(f).lower(*args).compile()
    memory = compiled.memory_analysis()
    found = {
        "compile_seconds": time.perf_counter() - start,
        "temporaries": memory.temp_size_in_bytes,
        "results": memory.output_size_in_bytes,
    }
    if case.operator == "gdn" and passes == BOTH:
        g = contenders.function(case, contender)
        pullback = jax.eval_shape(lambda *primals: jax.vjp(g, *primals)[1], args[0], *args[2:])
        found["kept"] = sum(v.size * v.dtype.itemsize for v in jax.tree.leaves(pullback))
    return lambda: jax.block_until_ready(compiled(*args)), found


def _recycling(f: contenders.Program, args: Any) -> Call:
    """Writes into the buffers of its last results, and so pays for no page faults."""
    jitted = jax.jit(lambda _, *args: f(*args), donate_argnums=0, keep_unused=True)
    results = _to_jax([np.zeros(v.shape, v.dtype) for v in jax.eval_shape(f, *args)])

    def call() -> Any:
        nonlocal results
        results = list(jax.block_until_ready(jitted(results, *args)))
        return results

    return call


def _to_jax(arrays: list[np.ndarray]) -> list[jax.Array]:
    """In buffers of XLA's own, as a previous layer's results would be."""
    return jax.device_put(arrays, may_alias=False)


def _split_batch(arrays: list[jax.Array], devices: int) -> list[jax.Array]:
    """x and g split over an automatic mesh, and the parameters on each of its devices."""
    specs = [jax.P("batch")] * 2 + [jax.P()] * (len(arrays) - 2)
    mesh = contenders.batch_mesh(devices)
    return jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs])


def _checked_calls(section: str, case: Case) -> Iterator[tuple[Row, Call | None]]:
    def inputs(sample: checking.Sample) -> list[np.ndarray]:
        images = (v.astype(case.dtype) for v in (sample.x, sample.g))
        return [*(checking.repeat(v, case.shape[0]) for v in images), *sample.parameters]

    usual = checking.sample(case)
    usual_arrays = inputs(usual)
    on_jax = _to_jax(usual_arrays)
    if case.devices > 1:
        on_jax = _split_batch(on_jax, case.devices)
    for contender in case.contenders:
        sample, arrays = usual, usual_arrays
        if checking.leans_back(case, contender):
            arrays = inputs(sample := checking.sample(case, contender))
        for passes in case.passes_of(contender):
            try:
                if contender in PEERS:
                    call, found = PEERS[contender].call(case, passes, *arrays), {}
                else:
                    call, found = _jax_call(case, contender, passes, on_jax)
                if call is None:
                    continue
                results = [np.asarray(v) for v in call()]
                if contender not in checking.UNCHECKED:
                    results[:2] = map(checking.ends, results[:2])
                    found["error"] = checking.error(case, passes, sample, results)
                del results  # a buffer with a view on it cannot be donated
                yield Row.of(section, case, contender, passes, **found), call
            except Exception as error:  # one fault must not lose the others' results
                yield Row.of(section, case, contender, passes, failure=rows.describe(error)), None


def measure(
    section: str, cases: Sequence[Case], *, rounds: int = 5, slow_rounds: int = 2
) -> list[Row]:
    """A row for each case, contender and pass, with its best round's `seconds` or its `failure`."""
    entries = [entry for case in cases for entry in _checked_calls(section, case)]
    calls = {i: call for i, (_, call) in enumerate(entries) if call}
    times = timing.side_by_side(calls, rounds=rounds, slow_rounds=slow_rounds)
    return [
        dataclasses.replace(row, seconds=min(times[i]), rounds=times[i]) if call else row
        for i, (row, call) in enumerate(entries)
    ]
