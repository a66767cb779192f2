"""The hand-derived derivative rules.

The backward rule is a `custom_vjp`. On its own that forbids forward mode, so a `custom_jvp`
around it gives the rule's transpose. `grad` transposes that back, and so runs the rule itself.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from lrnjax import _sharding
from lrnjax._compat import SymbolicZero
from lrnjax._cotangents import beyond_the_kernel
from lrnjax._operations import Operation
from lrnjax._primitive import Step, bind


class Options(NamedTuple):
    implementation: str | None
    cache: bool = True  # the backward rule reads the scale or norm that the forward saved
    with_statistic: bool = False  # the caller gets the scale or norm as well


@functools.partial(jax.jit, static_argnums=0)
def normalize(options: Options, op: Operation, x: jax.Array) -> Any:
    """`y`, or `y` and its statistic, differentiable in `x` and in the arrays in `op`."""
    results = _any_mode(options, *_sharding.varying_alike((_sharding.whole(op), x)))
    return tuple(results) if options.with_statistic else results[0]


@functools.partial(jax.jit, static_argnums=0)
def gradient(
    implementation: str | None, op: Operation, x: jax.Array, saved: jax.Array | None, g: jax.Array
) -> jax.Array:
    """The backward pass alone."""
    operands = _sharding.whole(op), *_sharding.sharded_alike((x, saved, g))
    return bind("backward", implementation, *_sharding.varying_alike(operands))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _reverse_mode(options: Options, op: Operation, x: jax.Array) -> list[jax.Array]:
    return list(
        bind("forward" if options.with_statistic else "value", options.implementation, op, x)
    )


def _forward(options: Options, op: Operation, x: jax.Array) -> tuple[list[jax.Array], Any]:
    step: Step = "forward" if options.cache or options.with_statistic else "value"
    y, *statistic = bind(step, options.implementation, op, x)
    results = [y, *statistic] if options.with_statistic else [y]
    return results, (op, x, statistic[0] if options.cache else None)


def _backward(options: Options, residuals: Any, cotangents: Sequence[jax.Array]) -> Any:
    op, x, saved = residuals
    (dx,) = bind("backward", options.implementation, op, x, saved, cotangents[0])
    if not options.with_statistic and not jax.tree.leaves(op):
        return op, dx

    # Without the checkpoint, autodiff would keep this part's intermediate arrays as residuals.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def rest(op: Operation, x: jax.Array, saved: jax.Array | None, *cotangents: jax.Array) -> Any:
        statistic = bind("forward", options.implementation, op, x)[1] if saved is None else saved
        return beyond_the_kernel(op, x, statistic, *cotangents)

    dop, more = rest(op, x, saved, *cotangents)
    return dop, dx if more is None else dx + more


_reverse_mode.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _any_mode(options: Options, op: Operation, x: jax.Array) -> list[jax.Array]:
    return _reverse_mode(options, op, x)


def _jvp(options: Options, primals: Any, tangents: Any) -> Any:
    leaves, tree = jax.tree.flatten(primals)
    moving = {
        i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)
    }

    def of_moving(values: dict[int, jax.Array]) -> list[jax.Array]:
        op, x = jax.tree.unflatten(tree, [values.get(i, v) for i, v in enumerate(leaves)])
        return _reverse_mode(options, op, x)

    results, pullback = jax.vjp(of_moving, {i: leaves[i] for i in moving})
    return results, jax.linear_transpose(pullback, results)((moving,))[0]


_any_mode.defjvp(_jvp, symbolic_zeros=True)
