"""A matrix product along one axis."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def mix_axis(
    v: jax.Array, matrix: jax.Array, axis: int, precision: Any, *, barriers: bool = False
) -> jax.Array:
    """`Σ_j matrix[j, i] * v[j]` along the negative `axis`.

    `barriers` keep XLA from fusing arithmetic with a reshape, which a CPU runs at half the speed.
    """
    axis += v.ndim
    positions = math.prod(v.shape[axis + 1 :])
    if not isinstance(positions, int) or positions < len(matrix):
        mixed = lax.dot_general(v, matrix, (((axis,), (0,)), ((), ())), precision)
        return jnp.moveaxis(mixed, -1, axis)

    # With channels first, a copy of the matrix for each image is cheaper than transposing `v`.
    barrier = lax.optimization_barrier if barriers else lambda v: v
    batch = tuple(range(axis))
    copies, flat = lax.broadcast(matrix, v.shape[:axis]), lax.collapse(barrier(v), axis + 1)
    dimensions = ((axis,), (axis,)), (batch, batch)
    return barrier(lax.dot_general(copies, flat, dimensions, precision).reshape(v.shape))
