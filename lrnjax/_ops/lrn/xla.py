"""LRN in ordinary JAX, which runs anywhere and which XLA partitions.

With `W` for the window sum, and `Wᵀ` for its transpose:

    scale  = k + a * W(x²)
    y      = x * scale**-beta
    direct = g * scale**-beta
    dx     = direct - 2 * a * beta * x * Wᵀ(direct * x / scale)

Where the scale overflows or underflows, `validity` turns it into NaN. What follows depends on
whether a branch is affordable:

- On one CPU device, or with a large window or a convolution, `whole_range` redoes such a call.
- Otherwise `one_fusion` runs the forward pass, which is right for any input. The backward pass is
  `whole_range`'s on several CPU devices. On an accelerator it keeps the NaNs.
- Code that JAX differentiates has no branch, and keeps the NaNs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math import ranges
from lrnjax._math.stencil import Stencil
from lrnjax._math.window_sum import MOST_SLICES, window_sum
from lrnjax._ops.lrn import one_fusion, validity, whole_range
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.lrn.terms import constant_grads, ratio_of, times_power

WindowSum = Callable[[jax.Array, Stencil, Target], jax.Array]

# The terms of `Wᵀ` are scaled up by this, or they could underflow before the product with `x`.
_HEADROOM = 2.0**32


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(
    op: LRN, x: jax.Array, *, save: bool, target: Target, sum_over: WindowSum = window_sum
) -> tuple[jax.Array, Residuals]:
    """`sum_over` computes the window sum `W`. The `conv` back end passes its own."""
    can_branch = _can_branch(op, target, sum_over)
    if not can_branch and not ranges.is_differentiated(target):
        y, scale = one_fusion.forward(op, x)
        return y, (scale,)

    scale = op.k + op.a * sum_over(x * x, op.stencil, target)
    valid = validity.is_valid(op, scale, _is_empty(op, x, target, sum_over))
    checked = ranges.nan_unless(valid, scale, target)
    if not can_branch:
        derivatives_valid = scale <= validity.highest_scale(op, x)
        derivatives_valid &= validity.a_gradient_is_valid(op, x, scale)
        checked = ranges.nan_derivatives_unless(derivatives_valid, checked)
        return times_power(x, checked, op.beta), (scale,)
    results = times_power(x, checked, op.beta), checked
    count = 2 if save else 1
    y, *residuals = ranges.redone_unless_finite(
        results[:count], lambda x: whole_range.forward(op, x, unroll=False)[:count], x
    )
    return y, tuple(residuals)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
    sum_over: WindowSum = window_sum,
) -> tuple[Gradients, jax.Array]:
    can_branch = _can_branch(op, target, sum_over)
    redo = functools.partial(whole_range.backward, op, g=g, wrt=wrt, unroll=not can_branch)
    if not can_branch and target.platform == "cpu":  # on several devices
        return redo(x)
    if not can_branch and not ranges.is_differentiated(target) and one_fusion.suits_backward(op):
        return one_fusion.backward(op, x, residuals, g, wrt, target)

    scale = residuals[0] if residuals else op.k + op.a * sum_over(x * x, op.stencil, target)
    valid = validity.is_valid(
        op, scale, _is_empty(op, x, target, sum_over), validity.highest_scale(op, x)
    )
    if not wrt.isdisjoint(["a", "weights"]):
        valid &= validity.a_gradient_is_valid(op, x, scale)
    scale = ranges.nan_unless(valid, scale, target)
    ordinary = functools.partial(_backward, op, x, scale, g, wrt, target, sum_over)
    if not can_branch:
        return ordinary()
    if target.transposed:  # JAX cannot transpose a branch on the results, which depend on g
        return lax.cond(valid.all(), ordinary, lambda: redo(x))
    return ranges.redone_unless_finite(ordinary(), redo, x)


def _backward(
    op: LRN,
    x: jax.Array,
    scale: jax.Array,
    g: jax.Array,
    wrt: frozenset[str],
    target: Target,
    sum_over: WindowSum,
) -> tuple[Gradients, jax.Array]:
    # A transpose would divide by the headroom first, and so lose small tangents.
    headroom = 1.0 if target.transposed or ranges.is_differentiated(target) else _HEADROOM
    direct, slope = times_power(g, scale, op.beta), -op.a * op.beta
    terms = direct * (ratio_of(x, scale) * headroom)

    def energy_of(squares: jax.Array, weights: jax.Array | None) -> jax.Array:
        return sum_over(squares, dataclasses.replace(op.stencil, weights=weights), target)

    energy, transposed = jax.vjp(energy_of, x * x, op.weights)
    sums, dweights = transposed(terms)
    if op.padding == "zeros":  # the same sums, in a form that XLA runs faster
        sums = sum_over(terms, op.stencil.mirrored(), target)
    dop = constant_grads(op, times_power(x, scale, op.beta), scale, g, energy, wrt)
    if "weights" in wrt:
        dop["weights"] = slope * dweights / headroom
    return dop, direct + 2 * slope * x * sums / headroom


def _is_empty(op: LRN, x: jax.Array, target: Target, sum_over: WindowSum) -> jax.Array | bool:
    """Where a window holds only zeros. A scale of 0 anywhere else has underflowed."""
    # A traced k is seldom 0, so skip this sum if `whole_range` can redo the call when it is.
    if validity.has_positive_k(op) or (
        not isinstance(op.k, float) and _can_branch(op, target, sum_over)
    ):
        return False
    return sum_over(jnp.where(x == 0, 0.0, jnp.ones_like(x)), op.stencil, target) == 0


def _can_branch(op: LRN, target: Target, sum_over: WindowSum) -> bool:
    """Even on an accelerator, a branch is cheap compared with a large window or a convolution."""
    if ranges.is_differentiated(target):
        return False
    convolves = sum_over is not window_sum and not target.partitioned
    return ranges.branches_are_cheap(target) or op.taps > MOST_SLICES or convolves
