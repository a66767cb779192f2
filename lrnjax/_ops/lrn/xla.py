"""LRN in ordinary JAX, which runs anywhere and which XLA partitions.

With `W` for the window sum, and `Wᵀ` for its transpose:

    scale  = k + a * W(x²)
    y      = x * scale**-beta
    direct = g * scale**-beta
    dx     = direct - 2 * a * beta * x * Wᵀ(direct * x / scale)

A scale that may have overflowed or underflowed becomes NaN, as `validity` decides. `steps.run` in
the core then redoes the call with the fallback, where it can.

On a GPU, what XLA stores depends on which expressions are shared: count the bytes after a change.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.op import Constant, Gradients, RangeGuard, Residuals, Target
from lrnjax._math.elementwise import inverse_power, one_if_zero
from lrnjax._math.ranges import nan_unless
from lrnjax._math.stencil import NO_SHIFT, Shift
from lrnjax._math.window_sum import WindowSum
from lrnjax._ops.lrn import validity, whole_range
from lrnjax._ops.lrn.op import LRN

_HEADROOM = 2.0**32  # the terms of `Wᵀ` could underflow before their product with x


def range_guard(op: LRN, target: Target, sum_type: type[WindowSum] = WindowSum) -> RangeGuard:
    W = sum_type(op.stencil, target)
    headroom = 1.0 if W.tap_by_tap else _HEADROOM
    return RangeGuard(fallback=whole_range, can_redo=not W.branch_free, headroom=headroom)


def forward(
    op: LRN, x: jax.Array, *, save: bool, target: Target, sum_type: type[WindowSum] = WindowSum
) -> tuple[jax.Array, Residuals]:
    W = sum_type(op.stencil, target)
    scale = op.k + op.a * _energy(W, x)
    checked = validity.scale_or_nan(op, W, x, scale)
    return _times_power(x, checked, op.beta), (scale if target.inlined else checked,)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
    sum_type: type[WindowSum] = WindowSum,
) -> tuple[Gradients, jax.Array]:
    W = sum_type(op.stencil, target)

    def scale_at(shift: Shift) -> jax.Array:
        return shift(residuals[0]) if residuals else op.k + op.a * _energy(W, x, shift)

    def checked_scale_at(shift: Shift) -> jax.Array:
        scale = scale_at(shift)
        return nan_unless(validity.term_is_valid(op, W, shift(x), scale), scale, target)

    def term(shift: Shift, factor: jax.Array | float) -> jax.Array:
        """A neighbour's `direct * x / scale`, times a factor."""
        scale = checked_scale_at(shift)
        direct, ratio = _times_power(shift(g), scale, op.beta), _ratio(shift(x), scale)
        if validity.has_positive_k(op):
            return direct * (ratio * factor)
        # `direct` may be large enough to make up for an underflow.
        return jnp.where(ratio * factor == 0, direct * ratio * factor, direct * (ratio * factor))

    # With the terms' own scale, XLA computes the power once. But tap by tap, it would store that.
    scale = scale_at(NO_SHIFT) if W.tap_by_tap else checked_scale_at(NO_SHIFT)
    valid = validity.gradients_are_valid(op, W, x, scale, wrt)
    # A factor keeps its NaN when JAX transposes this into a tangent, and a `where` would not.
    direct = _times_power(g, scale, op.beta) * nan_unless(valid, jnp.ones_like(x), target)
    factor = -2 * op.a * op.beta * x
    dx = direct + W.transposed(term, factor)

    y = nan_unless(valid, _times_power(x, scale, op.beta), target)
    slopes = {
        "a": -op.beta * y * _ratio(_energy(W, x), scale),
        "beta": -y * jnp.log(one_if_zero(scale)),
        "k": -op.beta * _ratio(y, scale),
    }
    dop = {name: jnp.sum(g * slope) for name, slope in slopes.items() if name in wrt}
    if "weights" in wrt:  # `factor` holds 2x, where this gradient needs x²
        valid = validity.weights_gradient_is_valid(op, W, x, scale)
        half = nan_unless(valid, jnp.array(0.5, x.dtype), target)
        dop["weights"] = half * W.weights_gradient(term, factor, x)
    return dop, dx


def _energy(W: WindowSum, x: jax.Array, shift: Shift = NO_SHIFT) -> jax.Array:
    """`W(x²)`, shifted."""
    return W(lambda tap: jnp.square((shift + tap)(x)))


def _times_power(v: jax.Array, scale: jax.Array, beta: Constant) -> jax.Array:
    """`v * scale**-beta`, and 0 where the scale is 0."""

    def power(beta: Constant) -> jax.Array:
        return jnp.where(scale == 0, 0.0, inverse_power(one_if_zero(scale), beta))

    if isinstance(beta, float) and abs(beta) <= 1:
        return v * power(beta)
    root = power(beta / 2)  # the whole power can underflow when the product does not
    return v * root * root


def _ratio(v: jax.Array, scale: jax.Array) -> jax.Array:
    """`v / scale`, and `v` where the scale is 0."""
    # Written as `scale == 0`, the mask would be shared with the power's, so a GPU would store it.
    return v / jnp.where(scale != 0, scale, 1.0)
