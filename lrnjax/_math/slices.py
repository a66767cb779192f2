"""Weighted window sums from shifted slices.

Unlike a banded matrix or a grouped convolution, slices keep a NaN inside its window.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

_MOST_UNROLLED = 64  # taps in one expression, which bounds the time to compile and the temporaries


def centred_reach(size: int) -> tuple[int, int]:
    """How many of a window's taps lie before its centre, and how many after."""
    return (size - 1) // 2, size // 2


def slice_from(v: jax.Array, start: jax.Array, size: int, axis: int) -> jax.Array:
    """A slice with a traced start."""
    if v.dtype == jnp.float64:  # JAX cannot transpose `dynamic_slice` after `enable_x64` has ended
        return jnp.take(v, start + jnp.arange(size, dtype=start.dtype), axis, mode="clip")
    return lax.dynamic_slice_in_dim(v, start, size, axis)


def sliced_sum(
    weights: jax.Array,
    axes: Sequence[int],
    *padded: jax.Array,
    term: Callable[..., jax.Array] = lambda v: v,
) -> jax.Array:
    """`Σ weights[tap] * term(*slices)`, with a slice of each padded array for each tap.

    The leading axes of `weights` are the window's, one for each of the negative `axes`. Any others
    broadcast against the arrays.
    """
    if not axes:
        return weights * term(*padded)
    axis, size = axes[0], len(weights)
    length = padded[0].shape[axis] - size + 1

    def unrolled(weights: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
        def one_tap(tap: int) -> jax.Array:
            slices = [lax.slice_in_dim(v, tap, tap + length, axis=axis) for v in arrays]
            weight = lax.index_in_dim(weights, tap, keepdims=False)
            return sliced_sum(weight, axes[1:], *slices, term=term)

        return functools.reduce(jnp.add, map(one_tap, range(len(weights))))

    group = max(_MOST_UNROLLED // math.prod(weights.shape[1 : len(axes)]), 1)
    if size <= group:
        return unrolled(weights, padded)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # so that no step's slices are saved
    def one_group(start: jax.Array) -> jax.Array:
        arrays = [slice_from(v, start, length + group - 1, axis) for v in padded]
        return unrolled(lax.dynamic_slice_in_dim(weights, start, group), arrays)

    groups = (size - 1) // group  # the last one, which may be short, starts the sum
    last = [lax.slice_in_dim(v, groups * group, None, axis=axis) for v in padded]
    total = unrolled(weights[groups * group :], last)
    return lax.fori_loop(0, groups, lambda i, total: total + one_group(i * group), total)
