"""Elementwise maths that GDN uses, safe at 0 and at overflow."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.numerics import one_if_zero
from lrnjax._core.op import Constant


def times_power(v: jax.Array, scale: jax.Array, beta: Constant) -> jax.Array:
    """`v * scale**-beta`, and 0 where the scale is 0."""
    if isinstance(beta, float) and abs(beta) <= 1:
        return v * _power(scale, beta)
    # In two halves, since the whole power can leave the range when the product does not.
    half = _power(scale, beta / 2)
    half = jnp.where(half == jnp.inf, jnp.finfo(half.dtype).max, half)
    return v * half * half


def _power(scale: jax.Array, beta: Constant) -> jax.Array:
    s = one_if_zero(scale)
    match beta:  # the usual powers are several times faster as roots
        case float(0.75):
            power = lax.rsqrt(lax.sqrt(s)) ** 3
        case float(0.5):
            power = lax.rsqrt(s)
        case float(1.0):
            power = 1 / s
        case _:
            power = s**-beta
    return jnp.where(scale == 0, 0.0, power)


def ratio_of(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`, and 0 where the scale is 0."""
    # With `scale == 0` here, a GPU would store that mask to share it with `_power`.
    return x / jnp.where(scale != 0, scale, jnp.inf)


def zero_if_infinite(v: jax.Array) -> jax.Array:
    """For a factor that multiplies the 0 of an overflowed scale."""
    return jnp.where(jnp.isinf(v), 0.0, v)
