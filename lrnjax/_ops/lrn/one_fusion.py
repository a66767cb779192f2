"""`xla`'s backward pass for a small window on an accelerator, as a single fusion.

Every element repeats its neighbours' arithmetic, so that no temporary array goes through memory.
What XLA stores depends on which expressions are shared, so count the bytes after any change.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math import ranges
from lrnjax._math.stencil import Stencil, Window
from lrnjax._ops.lrn import validity
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.lrn.terms import constant_grads, ratio_of, times_power

_MOST_TAPS = 16  # of a box: a larger one takes fewer instructions an axis at a time


def suits(op: LRN) -> bool:
    return op.weights is not None or op.taps <= _MOST_TAPS


def backward(
    op: LRN, x: jax.Array, residuals: Residuals, g: jax.Array, wrt: frozenset[str], target: Target
) -> tuple[Gradients, jax.Array]:
    """For zero padding. Each `_j` is a neighbour whose window holds the element."""
    mirrored, inputs = op.stencil.mirrored(), op.stencil.shifts(x)
    scales = mirrored.shifts(residuals[0]) if residuals else _neighbours_scales(op, x)
    slope, shares = -2 * op.a * op.beta * x, []
    for x_j, scale_j, g_j in zip(mirrored.shifts(x), scales, mirrored.shifts(g), strict=True):
        fits = (
            scale_j < jnp.inf
            if validity.has_floor(op)
            else validity.is_valid(op, scale_j, x_j == 0)
        )
        scale_j = ranges.nan_unless(fits, scale_j, target)
        direct, ratio = times_power(g_j, scale_j, op.beta), ratio_of(x_j, scale_j)
        share = direct * (ratio * slope)
        if not validity.has_floor(op):  # `direct` may be large enough to make up for an underflow
            share = jnp.where(ratio * slope == 0, direct * ratio * slope, share)
        shares.append(share)

    scale, empty = scales[mirrored.centre], op.stencil.add(abs(jnp.sign(v)) for v in inputs) == 0
    valid = validity.is_valid(op, scale, empty)
    dx = ranges.nan_unless(valid, times_power(g, scale, op.beta), target) + mirrored.add(shares)
    y = ranges.nan_unless(valid, times_power(x, scale, op.beta), target)
    energy = op.stencil.add(map(jnp.square, inputs))
    energy = ranges.nan_unless(validity.keeps_squares(op, x, scale), energy, target)
    dop = constant_grads(op, y, scale, g, energy, wrt)
    if "weights" in wrt:
        sums = jnp.stack([jnp.sum(share * x) for share in reversed(shares)])
        dop["weights"] = sums.reshape(mirrored.shape) / 2
    return dop, dx


def _neighbours_scales(op: LRN, x: jax.Array) -> Sequence[jax.Array]:
    """Along one axis they come from `x` itself, since shifting a computed scale would store it."""
    stencil = op.stencil
    if len(op.windows) > 1:
        scale = op.k + op.a * stencil.add(map(jnp.square, stencil.shifts(x)))
        return stencil.mirrored().shifts(scale)
    (axis,), size = op.axes, op.taps
    squares = [v * v for v in Stencil((Window(axis, size - 1, size - 1),)).shifts(x)]
    return [op.k + op.a * stencil.add(squares[i : i + size]) for i in range(size)]
