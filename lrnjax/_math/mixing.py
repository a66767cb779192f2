"""A matrix product along one axis."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax


def mix_axis(
    v: jax.Array, matrix: jax.Array, axis: int, precision: lax.Precision | None = None
) -> jax.Array:
    """`Σ_j matrix[j, i] * v[j]` along the negative `axis`."""
    axis += v.ndim
    positions = math.prod(v.shape[axis + 1 :])
    if isinstance(positions, int) and positions >= len(matrix):
        return _product_for_each_image(v, matrix, axis, precision)
    return jnp.moveaxis(
        lax.dot_general(v, matrix, (((axis,), (0,)), ((), ())), precision), -1, axis
    )


def _product_for_each_image(
    v: jax.Array, matrix: jax.Array, axis: int, precision: lax.Precision | None
) -> jax.Array:
    """For channels first, where the matrix's copies are smaller than `v`. It transposes nothing."""
    batch = tuple(range(axis))
    copies, flat = lax.broadcast(matrix, v.shape[:axis]), lax.collapse(v, axis + 1)
    dimensions = ((axis,), (axis,)), (batch, batch)
    return lax.dot_general(copies, flat, dimensions, precision).reshape(v.shape)
