"""Arithmetic that is safe at 0.

Each guard replaces a bad input as well as its result, so that derivatives stay finite too.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Constant


def one_if_zero(v: jax.Array) -> jax.Array:
    """A safe divisor, where the result at 0 is then discarded or is 0 anyway."""
    return jnp.where(v == 0, 1.0, v)  # with an int, jax2onnx makes this float64


def along_axis(vector: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """`vector`, with axes of length 1 added so that it lies along the negative `axis` of `x`."""
    return lax.expand_dims(vector, [a for a in range(-x.ndim, 0) if a != axis])


def inverse_power(v: jax.Array, beta: Constant) -> jax.Array:
    """`v**-beta`."""
    match beta:  # the usual powers are several times faster as roots
        case float(0.75):
            return lax.rsqrt(lax.sqrt(v)) ** 3
        case float(0.5):
            return lax.rsqrt(v)
        case float(-0.5):
            return lax.sqrt(v)
        case float(1.0):
            return 1 / v
        case float(-1.0):
            return v
    return v**-beta
