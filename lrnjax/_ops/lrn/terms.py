"""The elementwise terms of LRN's formulas, which stay finite where the scale is 0."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.op import Constant, Gradients
from lrnjax._math.elementwise import inverse_power, one_if_zero
from lrnjax._ops.lrn.op import LRN


def times_power(v: jax.Array, scale: jax.Array, beta: Constant) -> jax.Array:
    """`v * scale**-beta`, and 0 where the scale is 0."""

    def power(beta: Constant) -> jax.Array:
        return jnp.where(scale == 0, 0.0, inverse_power(one_if_zero(scale), beta))

    if isinstance(beta, float) and abs(beta) <= 1:
        return v * power(beta)
    half = power(beta / 2)  # the whole power can underflow when the product does not
    return v * half * half


def ratio_of(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`, and `x` where the scale is 0."""
    # Written as `scale == 0`, the mask would be shared with `times_power`, so a GPU would store it.
    return x / jnp.where(scale != 0, scale, 1.0)


def constant_grads(
    op: LRN, y: jax.Array, scale: jax.Array, g: jax.Array, energy: jax.Array, wrt: frozenset[str]
) -> Gradients:
    """The gradients of those of `a`, `beta` and `k` in `wrt`. `energy` is the window sum of x²."""
    slopes = {
        "a": -op.beta * y * ratio_of(energy, scale),
        "beta": -y * jnp.log(one_if_zero(scale)),
        "k": -op.beta * ratio_of(y, scale),
    }
    return {name: jnp.sum(g * slope) for name, slope in slopes.items() if name in wrt}
