"""The contenders in JAX: each operator through lrnjax's public functions, and by hand."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import lrnjax
from benchmarks import baselines, nets
from benchmarks.cases import FORWARD, Case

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

# The arguments that each of lrnjax's own contenders adds.
OURS = {
    "lrnjax": {},
    "donated": {},  # it writes into the buffers of its last results
    "pallas": {"implementation": "pallas"},
    "xla": {"implementation": "xla"},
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
        "lcn": partial(baselines.lcn, blur=baselines.blur_by_banded_product),
    },
    "reduce_window": {"lcn": partial(baselines.lcn, blur=baselines.blur_by_reduce_window)},
    "dense convolution": {"divisive": baselines.divisive_by_convolution},
    "shifted slices": {"gdn": baselines.gdn_by_slices},
}


def by_hand(case: Case) -> list[str]:
    """The forms by hand that could be the fastest on this case."""
    given, names = case.kwargs | case.parameters, ["hand-written"]
    if case.operator == "divisive" and isinstance(given["axis"], int):
        return ["banded product", *(names if given["weights"].size <= 15 else [])]
    if case.operator == "divisive" and given["weights"].ndim == len(case.shape) - 1:
        return ["dense convolution"]
    if case.operator == "gdn" and given["gamma"].ndim > 2:
        names.append("shifted slices")
    if case.operator == "lcn" and case.shape[given["axis"][0]] <= 256:
        names.append("banded product")
    if case.operator == "lcn" and not given.get("sigma"):
        names.append("reduce_window")
    return names


def _mesh(devices: int) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(jax.devices()[:devices], ("batch",))


def shardings(case: Case) -> tuple[jax.NamedSharding, ...] | None:
    """On several devices, x and g are split and each parameter is whole."""
    if case.devices == 1:
        return None
    specs = [jax.P("batch")] * 2 + [jax.P()] * len(case.parameters)
    return tuple(jax.NamedSharding(_mesh(case.devices), spec) for spec in specs)


def _in_shard_map(devices: int, x: jax.Array, *, bias: jax.Array, **kwargs: Any) -> jax.Array:
    return jax.shard_map(
        lambda x, bias: lrnjax.local_response_norm_pool(x, bias=bias, **kwargs),
        mesh=_mesh(devices),
        in_specs=(jax.P("batch"), jax.P()),
        out_specs=jax.P("batch"),
    )(x, bias)


def _bias_outside(x: jax.Array, *, bias: jax.Array, axis: int, **kwargs: Any) -> jax.Array:
    return lrnjax.local_response_norm_pool(x + baselines.along(bias, x, axis), axis=axis, **kwargs)


def _form(operator: str, contender: str, devices: int) -> Function:
    """A function with the arguments of the operator's public one."""
    if contender in OURS:
        return partial(getattr(lrnjax, OPERATORS[operator]), **OURS[contender])
    if contender in BY_HAND:
        return BY_HAND[contender][operator]
    other_forms_of_the_pool = {
        "separate calls": partial(baselines.lrn_pool, norm=lrnjax.local_response_norm),
        "no LRN": partial(baselines.lrn_pool, norm=lambda x, **_: x),
        "bias outside": _bias_outside,
        "shard_map": partial(_in_shard_map, devices),
    }
    return other_forms_of_the_pool[contender]


def function(case: Case, contender: str) -> Function:
    """`(x, *parameters) -> y`."""
    if net := nets.NETS.get(case.operator):
        return partial(net.apply, _form(net.operator, contender, case.devices))
    form = _form(case.operator, contender, case.devices)
    dtype = "float32" if contender in BY_HAND and case.by_hand_in_float32 else case.dtype

    def f(x: jax.Array, *values: jax.Array) -> jax.Array:
        parameters = dict(zip(case.parameters, values, strict=True))
        return form(x.astype(dtype), **case.kwargs, **parameters).astype(x.dtype)

    return f


def program(case: Case, contender: str, passes: str) -> Program:
    """For a net, the two passes are a training step."""
    if contender == "copy":
        return lambda x, g, *parameters: (x * 2,)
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
    """The shapes and dtypes of a program's `x`, `g` and parameters."""
    x = jax.ShapeDtypeStruct(case.shape, case.dtype)
    parameters = [jax.ShapeDtypeStruct(v.shape, "float32") for v in case.parameters.values()]
    return [x, jax.eval_shape(function(case, "lrnjax"), x, *parameters), *parameters]


def kept_bytes(case: Case, contender: str) -> int:
    """What the forward pass keeps for the backward pass."""
    f, (x, _, *parameters) = function(case, contender), arguments(case)
    pullback = jax.eval_shape(lambda *primals: jax.vjp(f, *primals)[1], x, *parameters)
    return sum(v.size * v.dtype.itemsize for v in jax.tree.leaves(pullback))
