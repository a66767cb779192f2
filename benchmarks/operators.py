"""The JAX contenders: each operator through lrnjax's public API and by hand, for each pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

import lrnjax
from benchmarks import baselines, nets
from benchmarks.cases import FORWARD, RECOMPUTING, Case

Function = Callable[..., jax.Array]  # (x, *parameters, **kwargs) -> y
Program = Callable[..., tuple[jax.Array, ...]]  # (x, g, *parameters) -> y, dx, *gradients

# The `implementation` that each of lrnjax's own contenders names.
OURS = {
    "lrnjax": None,
    "recycled": None,  # into the donated buffers of its last results
    "eager": None,  # without jit
    "pallas": "pallas",
    "xla": "xla",
    "conv": "conv",
}


def _with_bias(block: Function) -> Function:
    return lambda x, bias, **kwargs: block(x, bias=bias, **kwargs)


def _with_constants(norm: Function) -> Function:
    return lambda x, c, **kwargs: norm(x, **kwargs | {"alpha": c[0], "beta": c[1], "k": c[2]})


def _ours(operator: str) -> Function:
    if operator == "pool":
        return _with_bias(lrnjax.local_response_norm_pool)
    if operator == "learned constants":
        return _with_constants(lrnjax.local_response_norm)
    name = {
        "lrn": "local_response_norm",
        "weights": "divisive_norm",
        "l2": "l2_normalize",
        "grn": "global_response_norm",
        "gdn": "generalized_divisive_norm",
    }[operator]
    return getattr(lrnjax, name)


_BY_HAND: dict[str, Function] = {
    "lrn": baselines.hand_written,
    "pool": _with_bias(functools.partial(baselines.block, baselines.hand_written)),
    "learned constants": _with_constants(baselines.hand_written),
    "weights": baselines.divisive,
    "l2": baselines.l2,
    "grn": baselines.grn,
    "gdn": baselines.gdn,
}


def function(operator: str, contender: str) -> Function:
    if operator in nets.NETS:
        return functools.partial(nets.NETS[operator].logits, function("pool", contender))
    if contender == "hand-written":
        return _BY_HAND[operator]
    if contender == "separate":  # the block from JAX's own calls around lrnjax's LRN
        return _with_bias(functools.partial(baselines.block, lrnjax.local_response_norm))
    if (implementation := OURS[contender]) and operator != "gdn":  # which has only one form
        return functools.partial(_ours(operator), implementation=implementation)
    return _ours(operator)


def program(case: Case, contender: str, passes: str) -> Program:
    if contender == "copy":
        return lambda x, g, *parameters: (x * 2,)
    options: dict[str, Any] = {"cache_scale": False} if passes == RECOMPUTING else {}
    f = functools.partial(function(case.operator, contender), **case.kwargs, **options)

    def run(x: jax.Array, g: jax.Array, *parameters: jax.Array) -> tuple[jax.Array, ...]:
        if passes == FORWARD:
            return (f(x, *parameters),)
        if case.operator in nets.NETS:
            return nets.training_step(f, x, *parameters)
        y, pullback = jax.vjp(f, x, *parameters)
        return y, *pullback(g)

    return run
