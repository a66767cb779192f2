"""L2 normalization in ordinary JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math.norm import Norm, from_cached, norm_of
from lrnjax._ops.l2.op import L2


def forward(op: L2, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    norm = norm_of(x, op.axes, target)
    return _divided(op, x, norm), (norm.rounded(),)


def backward(
    op: L2,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    """`(g - y * Σ g y) / ‖x‖`, or `g / epsilon` where the norm is clamped."""
    norm = from_cached(residuals[0], x, op.axes, target)
    y = _divided(op, x, norm)
    along = jnp.where(residuals[0] < op.epsilon, 0.0, jnp.sum(g * y, op.axes, keepdims=True))
    return {}, _divided(op, g - y * along, norm)


def _divided(op: L2, v: jax.Array, norm: Norm) -> jax.Array:
    """`v / max(‖x‖, epsilon)`, and `v * slope_at_zero` where the norm is 0."""
    clamped, zero = norm.rounded() < op.epsilon, norm.scaled == 0
    divisor = jnp.where(zero, 1.0, jnp.where(clamped, op.epsilon, norm.scaled))
    factor = jnp.where(zero, op.slope_at_zero, jnp.where(clamped, 1.0, norm.factor))
    return v * factor / divisor
