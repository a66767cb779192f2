"""Window sums from shifted slices, which XLA fuses, and partitions by exchanging edges."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._ops.lrn.op import Window
from lrnjax._ops.lrn.padding import extend

MOST_SHIFTS = 16  # up to here an unweighted sum is one fusion on a GPU


def shifts(v: jax.Array, windows: Sequence[Window]) -> list[jax.Array]:
    """`v` as seen from each tap of the zero-padded window, in row-major order."""
    padded, shifted = extend(v, windows), []
    for offsets in itertools.product(*(range(w.size) for w in windows)):
        start = [0] * v.ndim
        for window, offset in zip(windows, offsets, strict=True):
            start[window.axis] = offset
        shifted.append(lax.slice(padded, start, list(map(operator.add, start, v.shape))))
    return shifted


def weighted_sum(taps: Iterable[jax.Array], weights: jax.Array | None = None) -> jax.Array:
    if weights is not None:
        taps = map(operator.mul, jnp.unstack(weights.ravel()), taps)
    return functools.reduce(operator.add, taps)


def window_sum(v: jax.Array, weights: jax.Array | None, windows: Sequence[Window]) -> jax.Array:
    """A slice for each weight. Without weights, the box is summed one axis at a time."""
    if weights is not None:
        return weighted_sum(shifts(v, windows), weights)
    for window in windows:
        if window.size <= MOST_SHIFTS:
            v = weighted_sum(shifts(v, [window]))
        else:
            v = _sum_by_doubling(v, window)
    return v


def _sum_by_doubling(v: jax.Array, window: Window) -> jax.Array:
    """Adds one run for each power of two in the size, so it takes `log2(size)` passes."""
    part = functools.partial(lax.slice_in_dim, axis=window.axis)
    runs, length, parts = extend(v, [window]), v.shape[window.axis], []
    for width in (2**bit for bit in range(window.size.bit_length())):
        if half := width // 2:  # runs[i] becomes the sum of `width` elements from i on
            runs = part(runs, 0, -half) + part(runs, half, None)
        if window.size & width:
            start = window.size % width
            parts.append(part(runs, start, start + length))
    return weighted_sum(parts)
