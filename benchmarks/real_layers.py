"""Every contender on one real layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

import lrnjax
from benchmarks import baselines, checking, timing
from benchmarks.checking import oracle
from benchmarks.layers import Layer
from benchmarks.peers import PEERS
from benchmarks.timing import Call

OURS = {"lrnjax": None, "xla": "xla", "conv": "conv"}  # each one's `implementation`
CONTENDERS = (*OURS, "hand-written", *PEERS)

# "backward" is forward plus backward as the contender does by default: for lrnjax, cached.
PASSES = ("forward", "backward", "recomputing")


def _jax_calls(
    name: str, kwargs: dict[str, Any], x: jax.Array, g: jax.Array, prepare: Callable[..., Call]
) -> dict[str, Call]:
    if name == "floor":
        return {
            "forward": prepare(baselines.floor_forward, x),
            "backward": prepare(baselines.floor_cached, x, g),
            "recomputing": prepare(baselines.floor_recomputing, x, g),
        }
    if name in OURS:
        norm = functools.partial(lrnjax.local_response_norm, **kwargs, implementation=OURS[name])
    else:
        norm = functools.partial(baselines.hand_written, **kwargs)
    calls = {
        "forward": prepare(lambda x: [norm(x)], x),
        "backward": prepare(baselines.both_ways(norm), x, g),
    }
    if name in ("lrnjax", "xla"):
        recomputing = baselines.both_ways(functools.partial(norm, cache_scale=False))
        calls["recomputing"] = prepare(recomputing, x, g)
    return calls


def measure(
    layer: Layer, batch: int, last: bool, contenders: Collection[str], *, recycled: bool
) -> list[dict[str, Any]]:
    """A row for each contender and pass, with its `seconds` and `error`, or its `failure`."""
    x, g = checking.inputs(layer.shape(batch, last))
    on_jax, kwargs = jax.device_put((x, g), may_alias=False), layer.kwargs(last)
    prepare = timing.recycling if recycled else timing.plain

    @functools.cache
    def expected(leans_back: bool) -> Any:
        before = layer.size // 2 if leans_back else None
        return oracle.lrn_all(checking.ends(x), checking.ends(g), **kwargs, before=before)[::2]

    calls, errors, rows = {}, {}, []
    for name in ("floor", *contenders):
        try:
            if peer := PEERS.get(name):
                own = peer.calls(layer, last, x, g)
            else:
                own = _jax_calls(name, kwargs, *on_jax, prepare)
            for step, call in own.items():
                if name != "floor":
                    results = [checking.ends(v) for v in call()]
                    wanted = expected(bool(peer and peer.leans_back))
                    errors[name, step] = checking.error(results, wanted)
                calls[name, step] = call
        except Exception as failure:  # a peer's fault must not lose the others' results
            if name not in PEERS:
                raise
            rows.append({"contender": name, "failure": f"{type(failure).__name__}: {failure}"})
    rows += [
        {"contender": name, "pass": step, "seconds": seconds, "error": errors.get((name, step))}
        for (name, step), seconds in timing.side_by_side(calls).items()
    ]
    case = {"layer": layer.name, "within": layer.within, "batch": batch, "last": last}
    return [case | {"recycled": recycled} | row for row in rows]
