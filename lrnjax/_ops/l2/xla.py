"""L2 normalization in ordinary JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.norm import scaled_norm
from lrnjax._core.numerics import one_if_zero
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.l2.op import L2


def refusal(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(op: L2, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    scaled, factor = scaled_norm(x, op.axes, target)
    norm = scaled / factor  # which may overflow, so `y` comes from the scaled one
    clamped = norm < op.epsilon
    divisor = jnp.where(clamped, op.epsilon, scaled)
    factor = jnp.where(clamped, 1.0, factor)
    # At 0 any factor gives 0. This one gives the slope, for when JAX differentiates this code.
    divisor = jnp.where(scaled == 0, 1.0, divisor)
    factor = jnp.where(scaled == 0, op.slope_at_zero, factor)
    return x * factor / divisor, (norm,)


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
    (norm,) = residuals
    divisor = one_if_zero(jnp.maximum(norm, op.epsilon))
    y = x / divisor
    along = jnp.where(norm < op.epsilon, 0.0, jnp.sum(g * y, op.axes, keepdims=True))
    slope = jnp.where(norm == 0, op.slope_at_zero, 1 / divisor)
    return {}, (g - y * along) * slope
