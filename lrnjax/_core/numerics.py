"""Arithmetic that several operators share, safe at 0 and at overflow.

Each guard replaces a bad input as well as its result, so that derivatives stay finite too.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def statistic_dtype(dtype: np.dtype) -> np.dtype:
    """The type that sums are computed and cached in: at least float32."""
    return np.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(statistic_dtype(x.dtype))


def one_if_zero(v: jax.Array) -> jax.Array:
    """A safe divisor, where the result at 0 is then discarded or is 0 anyway."""
    return jnp.where(v == 0, 1.0, v)  # with an int, jax2onnx makes this float64


def along_axis(vector: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """`vector`, with axes of length 1 added so that it lies along the negative `axis` of `x`."""
    return lax.expand_dims(vector, [a for a in range(-x.ndim, 0) if a != axis])
