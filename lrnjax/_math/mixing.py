"""Mixing all the elements of one axis: by a matrix, or by a window of matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._math.padding import Padding, pad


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


def mix_window(
    v: jax.Array,
    matrices: jax.Array,
    axis: int,
    reach: Mapping[int, tuple[int, int]],
    padding: Padding,
    precision: Any,
) -> jax.Array:
    """`Σ_j matrices[..., j, i] ⋆ v[j]`: a convolution over the axes in `reach`, in their order."""
    rank, zeros = len(reach), list(reach.values())
    if padding != "zeros":  # the convolution adds zeros itself, without a padded copy
        v, zeros = pad(v, reach, padding), [(0, 0)] * rank
    inner, last = [*reach, axis], range(-rank - 1, 0)
    v = jnp.moveaxis(v, inner, last)
    batch, image = v.shape[: last[0]], v.shape[last[0] :]
    channels_last = (0, rank + 1, *range(1, rank + 1))
    layouts = lax.ConvDimensionNumbers(channels_last, (rank + 1, rank, *range(rank)), channels_last)
    y = lax.conv_general_dilated(
        v.reshape(-1, *image),
        matrices,
        [1] * rank,
        zeros,
        dimension_numbers=layouts,
        precision=precision,
    )
    return jnp.moveaxis(y.reshape(*batch, *y.shape[1:]), last, inner)
