"""The JAX primitive that every implementation runs behind.

Being a primitive puts off the choice of implementation until lowering, when the platform and
the sharding are known, and gives opaque kernels the rules that JAX's transformations need.
Its operands are the leaves of `(op, x, saved, v)`, and it does one of four steps:

    "value"     y
    "forward"   y and the scale or norm
    "backward"  dx for the cotangent v; linear in v
    "tangent"   dy for the tangent v: the transpose of "backward"
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from lrnjax import _compat, _sharding
from lrnjax._dispatch import choose
from lrnjax._implementations import IMPLEMENTATIONS, PLAIN
from lrnjax._operations import Operation, Target, statistic_dtype, statistic_shape

Step = Literal["value", "forward", "backward", "tangent"]

_primitive = _compat.Primitive("response_norm")
_primitive.multiple_results = True


def bind(
    step: Step,
    implementation: str | None,
    op: Operation,
    x: jax.Array,
    saved: jax.Array | None = None,
    v: jax.Array | None = None,
) -> Sequence[jax.Array]:
    operands, tree = jax.tree.flatten((op, x, saved, v))
    return _primitive.bind(*operands, step=step, implementation=implementation, tree=tree)


@_primitive.def_abstract_eval
def _result_types(*operands: Any, step: Step, tree: Any, **_: Any) -> list[Any]:
    op, x, *_others = tree.unflatten(operands)
    if step != "forward":
        return [x]
    return [x, _compat.retyped(x, statistic_shape(op, x.shape), statistic_dtype(x.dtype))]


def _run(name: str, step: Step, platform: str, tree: Any, *operands: jax.Array) -> list[Any]:
    op, x, saved, v = tree.unflatten(operands)
    implementation = IMPLEMENTATIONS[name]
    if 0 in x.shape:
        types = _result_types(*map(jax.typeof, operands), step=step, tree=tree)
        return [jnp.zeros_like(x, t.dtype, t.shape) for t in types]
    if step in ("value", "forward"):
        y, statistic = implementation.forward(op, x, save=step == "forward", platform=platform)
        return [y, statistic] if step == "forward" else [y]
    backward = functools.partial(implementation.backward, op, x, saved=saved, platform=platform)
    return [backward(v)] if step == "backward" else list(jax.linear_transpose(backward, v)(v))


def _plain(name: str | None) -> str:
    """What runs the steps that no kernel has: forward-mode and higher derivatives."""
    return name if name in PLAIN else "xla"


def _lower(
    target: Target, *operands: jax.Array, step: Step, implementation: str | None, tree: Any
) -> Sequence[jax.Array]:
    op, x, *_ = tree.unflatten(operands)
    results = _result_types(*map(jax.typeof, operands), step=step, tree=tree)
    # Pallas refuses an array whose type is sharded, even if that is over a single device.
    sharded = target.partitioned or _sharding.is_split(x)
    by_shard = sharded and _sharding.shards_are_independent(x, op.axes)

    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        x = jax.ShapeDtypeStruct(operands[-1].shape, operands[-1].dtype)
        local = dataclasses.replace(target, partitioned=target.partitioned and not by_shard)
        name = choose(op, x, local, implementation).name
        return _run(
            _plain(name) if step == "tangent" else name, step, target.platform, tree, *operands
        )

    if by_shard:
        return _sharding.on_each_shard(run, operands, results)
    return (_sharding.partitioned_by_xla(run, results) if target.partitioned else run)(*operands)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array | None], **params: Any
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    """Differentiates the plain form. First derivatives come from `_rules`, and never get here."""
    results = _primitive.bind(*operands, **params)
    name, step, tree = _plain(params["implementation"]), params["step"], params["tree"]
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    plain = _sharding.partitioned_by_xla(
        functools.partial(_run, name, step, "any", tree), [jax.typeof(r) for r in results]
    )

    def of_moving(*values: jax.Array) -> Sequence[jax.Array]:
        return plain(*(dict(enumerate(operands)) | dict(zip(moving, values, strict=True))).values())

    primals = [operands[i] for i in moving]
    return results, jax.jvp(of_moving, primals, [tangents[i] for i in moving])[1]


def _transpose(cotangent: jax.Array, *others: jax.Array, step: Step, **params: Any) -> jax.Array:
    transposed = {"backward": "tangent", "tangent": "backward"}[step]
    return _primitive.bind(*others, cotangent, step=transposed, **params)[0]


def _may_share(operands: Sequence[jax.Array], *, tree: Any, **_: Any) -> list[bool]:
    """A constant serves a whole batch as it is, unless an inner `vmap` has given it axes."""
    op, *_arrays = tree.unflatten(operands)
    constants = jax.tree.leaves(op)
    plain_ranks = [len(op.axes) if c is op.weights else 0 for c in constants]
    shared = [c.ndim == rank for c, rank in zip(constants, plain_ranks, strict=True)]
    return shared + [False] * (len(operands) - len(shared))


@functools.partial(jax.jit, static_argnames=["step", "implementation", "tree"])
def _compiled(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
    return _primitive.bind(*operands, **params)


@_primitive.def_impl
def _eager(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


_compat.define_lowering(_primitive, _lower)
_compat.define_jvp(_primitive, _jvp)
_compat.define_transpose(_primitive, _transpose)
_compat.define_batching(_primitive, _may_share)
