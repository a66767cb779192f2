"""`xla` for a small window on an accelerator: each pass is a single fusion, with no branch.

Every element repeats its neighbours' arithmetic, so that no temporary array goes through memory.
What XLA stores depends on which expressions are shared, so count the bytes after any change.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math import ranges
from lrnjax._math.elementwise import inverse_power
from lrnjax._math.stencil import Stencil, Window
from lrnjax._ops.lrn import validity, whole_range
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.lrn.terms import constant_grads, ratio_of, times_power

_MOST_TAPS = 16  # a larger unweighted window takes fewer instructions if summed axis by axis
_LARGEST_SCALE = 2.0**120  # so that its inverse is a normal number
_SHRINK = 2.0**-72  # with the usual constants, the scale of `x * _SHRINK` cannot overflow float32
# The usual constants, as (least, most).
_USUAL_ALPHA = 1e-9, 1e4  # `a` times the taps
_USUAL_K = 1e-9, 1e9


def forward(op: LRN, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`y` and the scale, over the whole range.

    With the usual constants the scale can overflow, but not underflow. So it is enough to compute a
    second scale from `x * _SHRINK`, which takes half of the instructions of `whole_range`.
    """
    if not _has_usual_constants(op, x):
        return whole_range.forward(op, x, unroll=True)
    taps = op.stencil.shifts(x)
    scale = op.k + op.a * op.stencil.add(v * v for v in taps)
    shrunken = op.a * op.stencil.add(jnp.square(v * _SHRINK) for v in taps)  # k is negligible
    fits = scale < _LARGEST_SCALE
    scale = jnp.where(fits, scale, shrunken)
    # Undo the shrinking. Each factor is applied twice, since its square may not fit in float32.
    unit, half = (jnp.where(fits, 1.0, jnp.full_like(x, _SHRINK**p)) for p in (-1, op.beta))
    return x * inverse_power(scale, op.beta) * half * half, scale * unit * unit


def _has_usual_constants(op: LRN, x: jax.Array) -> bool:
    if op.parameters or x.dtype != jnp.float32:
        return False
    a, beta, k = map(float, op.constants)
    usual_alpha = _USUAL_ALPHA[0] <= a * op.taps <= _USUAL_ALPHA[1]
    return usual_alpha and 0 <= beta <= 1 and _USUAL_K[0] <= k <= _USUAL_K[1]


def suits_backward(op: LRN) -> bool:
    return op.weights is not None or op.taps <= _MOST_TAPS


def backward(
    op: LRN, x: jax.Array, residuals: Residuals, g: jax.Array, wrt: frozenset[str], target: Target
) -> tuple[Gradients, jax.Array]:
    """Needs zero padding. A name ending in `_j` is of a neighbour whose window holds this `x`."""
    mirrored, inputs = op.stencil.mirrored(), op.stencil.shifts(x)
    scales = mirrored.shifts(residuals[0]) if residuals else _neighbours_scales(op, x)
    slope, shares = -2 * op.a * op.beta * x, []
    for x_j, scale_j, g_j in zip(mirrored.shifts(x), scales, mirrored.shifts(g), strict=True):
        fits = (
            scale_j < jnp.inf
            if validity.has_positive_k(op)
            else validity.is_valid(op, scale_j, x_j == 0)
        )
        scale_j = ranges.nan_unless(fits, scale_j, target)
        direct, ratio = times_power(g_j, scale_j, op.beta), ratio_of(x_j, scale_j)
        share = direct * (ratio * slope)
        if not validity.has_positive_k(op):
            # `direct` may be large enough to make up for an underflow.
            share = jnp.where(ratio * slope == 0, direct * ratio * slope, share)
        shares.append(share)

    scale, empty = scales[mirrored.centre], op.stencil.add(abs(jnp.sign(v)) for v in inputs) == 0
    valid = validity.is_valid(op, scale, empty)
    dx = ranges.nan_unless(valid, times_power(g, scale, op.beta), target) + mirrored.add(shares)
    y = ranges.nan_unless(valid, times_power(x, scale, op.beta), target)
    energy = op.stencil.add(map(jnp.square, inputs))
    energy = ranges.nan_unless(validity.a_gradient_is_valid(op, x, scale), energy, target)
    dop = constant_grads(op, y, scale, g, energy, wrt)
    if "weights" in wrt:
        sums = jnp.stack([jnp.sum(share * x) for share in reversed(shares)])
        dop["weights"] = sums.reshape(mirrored.shape) / 2
    return dop, dx


def _neighbours_scales(op: LRN, x: jax.Array) -> Sequence[jax.Array]:
    """With one axis, each is computed from `x`, since XLA would store a scale that is shifted."""
    stencil = op.stencil
    if len(op.windows) > 1:
        scale = op.k + op.a * stencil.add(map(jnp.square, stencil.shifts(x)))
        return stencil.mirrored().shifts(scale)
    (axis,), size = op.axes, op.taps
    squares = [v * v for v in Stencil((Window(axis, size - 1, size - 1),)).shifts(x)]
    return [op.k + op.a * stencil.add(squares[i : i + size]) for i in range(size)]
