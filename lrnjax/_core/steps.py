"""Running one step of a call on a back end.

    "value"     y
    "forward"   y and the residuals
    "backward"  a gradient for each name in `wrt`; `linear` holds the cotangent of y
    "tangent"   dy, the transpose of "backward"; `linear` holds a tangent for each name in `wrt`

The operands are the leaves of `(op, x, residuals, linear)`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from lrnjax._core import jax_compat, redo
from lrnjax._core.dispatch import Request
from lrnjax._core.dtypes import widen
from lrnjax._core.op import Backend, FastFormula, Kernel, Op, Residuals, Target

Step = Literal["value", "forward", "backward", "tangent"]
Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Call:
    """What is static in a step."""

    step: Step
    request: Request
    wrt: tuple[str, ...]  # names of parameters, and "x"
    tree: Any  # of (op, x, residuals)
    mapped_axes: int = 0  # leading axes that `vmap` has given every operand, parameters included

    def unflatten(self, operands: Sequence[Any]) -> tuple[Op, Any, Residuals, Sequence[Any]]:
        count = self.tree.num_leaves
        op, x, residuals = self.tree.unflatten(operands[:count])
        return op, x, residuals, operands[count:]


def result_types(*operands: Any, call: Call) -> list[Any]:
    """From the operands' types."""
    op, x, _, _ = call.unflatten(operands)
    if call.step == "backward":
        return [(op.parameters | {"x": x})[name] for name in call.wrt]
    types = [jax_compat.retyped(x, t.shape, t.dtype) for t in op.result_types(x)]
    return types if call.step == "forward" else types[:1]


def run(call: Call, backend: Backend, target: Target, *operands: jax.Array) -> Arrays:
    """Runs the step, and the fallback if that is needed. Inlined code has no fallback."""
    op, x, _, _ = call.unflatten(operands)
    if 0 in x.shape:
        return [jax_compat.zeros(t) for t in result_types(*map(jax.typeof, operands), call=call)]
    if target.inlined or not isinstance(backend, FastFormula):
        return _run_once(call, backend, target, *operands)

    guard = backend.range_guard(op, target)
    fast = functools.partial(_run_once, call, backend, target, headroom=guard.headroom)
    fallback = functools.partial(_run_once, call, guard.fallback, target)
    if guard.can_redo:
        results = fast(*operands)
        floats = [v for v in results if jnp.issubdtype(v.dtype, jnp.floating)]
        return redo.redo_if(fallback, redo.is_not_finite(floats), results, *operands)
    if call.step in ("value", "forward") or target.platform == "cpu":
        return fallback(*operands)
    return fast(*operands)  # with its NaNs: the fallback's derivative would slow an accelerator


def _run_once(
    call: Call, backend: Backend, target: Target, *operands: jax.Array, headroom: float = 1.0
) -> Arrays:
    op, x, residuals, linear = call.unflatten(operands)
    types = result_types(*map(jax.typeof, operands), call=call)
    if not isinstance(backend, Kernel):
        # JAX code gets 16-bit arrays widened once, so that its derivatives too are rounded once.
        x, linear = widen(x), [widen(v) for v in linear]

    def backward(g: jax.Array) -> Arrays:
        wrt = frozenset(call.wrt) - {"x"}
        dop, dx = backend.backward(op, x, residuals, g, wrt=wrt, target=target)
        return [(dop | {"x": dx})[name] for name in call.wrt]

    def tangent(*tangents: jax.Array) -> Arrays:
        y = jax_compat.zeros(types[0]).astype(x.dtype)
        return jax.linear_transpose(backward, y)(list(tangents))

    if call.step in ("value", "forward"):
        y, residuals = backend.forward(op, x, save=call.step == "forward", target=target)
        results: Arrays = [y, *residuals][: len(types)]
    else:
        results = _with_headroom(backward if call.step == "backward" else tangent, linear, headroom)
    return [v.astype(t.dtype) for v, t in zip(results, types, strict=True)]


def _with_headroom(derivative: Callable[..., Arrays], inputs: Arrays, headroom: float) -> Arrays:
    """Scales the inputs up and the results down. In a back end, a transpose would reverse that."""
    if headroom == 1:
        return derivative(*inputs)
    return [v / headroom for v in derivative(*(v * headroom for v in inputs))]
