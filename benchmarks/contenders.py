"""The JAX contenders: each operator through lrnjax's public API and by hand, for each pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

import lrnjax
from benchmarks import baselines, nets
from benchmarks.cases import FORWARD, RECOMPUTING, Case

Function = Callable[..., jax.Array]
Program = Callable[..., tuple[jax.Array, ...]]  # (x, g, *parameters) -> y, dx, *gradients

# Each operator's public function.
OPERATORS = {
    "lrn": "local_response_norm",
    "pool": "local_response_norm_pool",
    "divisive": "divisive_norm",
    "l2": "l2_normalize",
    "grn": "global_response_norm",
    "gdn": "generalized_divisive_norm",
    "lcn": "local_contrast_norm",
}
WITH_ONE_IMPLEMENTATION = ("gdn", "lcn")

# The `implementation` that each of lrnjax's own contenders names.
OURS = {
    "lrnjax": None,
    "recycled": None,  # into the donated buffers of its last results
    "eager": None,  # without jit
    "pallas": "pallas",
    "xla": "xla",
    "conv": "conv",
}

# The contenders that use no lrnjax, each with its form of the operators that it has.
BY_HAND: dict[str, dict[str, Function]] = {
    "hand-written": {
        "lrn": baselines.lrn,
        "pool": baselines.lrn_pool,
        "divisive": baselines.divisive,
        "l2": baselines.l2,
        "grn": baselines.grn,
        "gdn": baselines.gdn,
        "lcn": baselines.lcn,
    },
    "banded product": {
        "divisive": baselines.divisive_by_banded_product,
        "lcn": functools.partial(baselines.lcn, blur=baselines.blur_by_banded_product),
    },
    "reduce_window": {
        "lcn": functools.partial(baselines.lcn, blur=baselines.blur_by_reduce_window)
    },
    "dense convolution": {"divisive": baselines.divisive_by_convolution},
    "shifted slices": {"gdn": baselines.gdn_by_slices},
}


def batch_mesh(devices: int) -> jax.sharding.Mesh:
    """An automatic mesh of CPU devices, with one axis."""
    return jax.sharding.Mesh(jax.devices("cpu")[:devices], ("batch",))


def _drop_in(x: jax.Array, *, bias: jax.Array, axis: int, **kwargs: Any) -> jax.Array:
    """The convolution keeps its bias, and the fused LRN-pool replaces the calls after it."""
    return lrnjax.local_response_norm_pool(x + baselines.along(bias, x, axis), axis=axis, **kwargs)


def _in_shard_map(devices: int, x: jax.Array, *, bias: jax.Array, **kwargs: Any) -> jax.Array:
    return jax.shard_map(
        lambda x, bias: lrnjax.local_response_norm_pool(x, bias=bias, **kwargs),
        mesh=batch_mesh(devices),
        in_specs=(jax.P("batch"), jax.P()),
        out_specs=jax.P("batch"),
    )(x, bias)


def _in_float32(f: Function, x: jax.Array, **kwargs: Any) -> jax.Array:
    return f(x.astype("float32"), **kwargs).astype(x.dtype)


def _form(operator: str, contender: str, devices: int) -> Function:
    """A function with the arguments of the operator's public one."""
    other_forms_of_the_pool = {
        "separate": functools.partial(baselines.lrn_pool, norm=lrnjax.local_response_norm),
        "no LRN": functools.partial(baselines.lrn_pool, norm=lambda x, **_: x),
        "drop-in": _drop_in,
        "shard_map": functools.partial(_in_shard_map, devices),
    }
    if contender in other_forms_of_the_pool:
        return other_forms_of_the_pool[contender]
    if contender in BY_HAND:
        return BY_HAND[contender][operator]
    public = getattr(lrnjax, OPERATORS[operator])
    if operator in WITH_ONE_IMPLEMENTATION:
        return public
    return functools.partial(public, implementation=OURS[contender])


def function(case: Case, contender: str) -> Function:
    """`(x, *parameters) -> y`."""
    if net := nets.NETS.get(case.operator):
        return functools.partial(net.apply, _form(net.operator, contender, case.devices))
    f = _form(case.operator, contender, case.devices)
    if contender in BY_HAND and case.by_hand_in_float32:
        f = functools.partial(_in_float32, f)
    return lambda x, *values: f(x, **case.kwargs, **dict(zip(case.parameters, values, strict=True)))


def program(case: Case, contender: str, passes: str) -> Program:
    if contender == "copy":
        return lambda x, g, *parameters: (x * 2,)
    if passes == RECOMPUTING:
        case = case.with_kwargs(cache_scale=False)
    f = function(case, contender)

    def run(x: jax.Array, g: jax.Array, *parameters: jax.Array) -> tuple[jax.Array, ...]:
        if passes == FORWARD:
            return (f(x, *parameters),)
        if net := nets.NETS.get(case.operator):
            return nets.training_step(f, net.loss, x, *parameters)
        y, pullback = jax.vjp(f, x, *parameters)
        return y, *pullback(g)

    return run


def arguments(case: Case) -> list[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of an operator's `x`, `g` and parameters."""
    x = jax.ShapeDtypeStruct(case.shape, case.dtype)
    parameters = [jax.ShapeDtypeStruct(v.shape, "float32") for v in case.parameters.values()]
    return [x, jax.eval_shape(function(case, "hand-written"), x, *parameters), *parameters]
