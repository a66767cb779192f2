"""What a window finds beyond the ends of an axis."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

Padding = Literal["zeros", "wrap", "reflect", "symmetric", "edge"]


def pad(v: jax.Array, reach: Mapping[int, tuple[int, int]], mode: Padding = "zeros") -> jax.Array:
    """`v` with `(before, after)` elements added along each negative axis in `reach`.

    `jnp.pad` emits a slice for each repetition of the axis, so `fold` a wide window first.
    """
    if not reach:
        return v
    if mode == "edge":  # `jnp.pad` slices every axis, which makes a split batch exchange images
        for axis, (before, after) in reach.items():
            first, last = (lax.index_in_dim(v, i, axis % v.ndim) for i in (0, v.shape[axis] - 1))
            parts = [*_copies(first, before, axis), v, *_copies(last, after, axis)]
            v = lax.concatenate(parts, axis % v.ndim)
        return v
    widths = [reach.get(axis, (0, 0)) for axis in range(-v.ndim, 0)]
    return jnp.pad(v, widths, "constant" if mode == "zeros" else mode)


def _copies(edge: jax.Array, count: int, axis: int) -> list[jax.Array]:
    """As `jnp.repeat`, which jax2onnx exports wrongly here."""
    shape = list(edge.shape)
    shape[axis] = count
    return [jnp.broadcast_to(edge, shape)] if count else []


def fold(weights: jax.Array, axis: int, length: int, mode: Padding) -> jax.Array:
    """The same window with at most `2 * length` taps along `axis`, for an input of that length.

    Taps that always read the same element are added up, and those that read only zeros are
    dropped. The centre of `n` taps is at `(n - 1) // 2`, before and after.
    """
    if jax.export.is_symbolic_dim(length) or length == 0:
        return weights
    periods = {"wrap": length, "reflect": max(2 * length - 2, 1), "symmetric": 2 * length}
    size, kept = weights.shape[axis], periods.get(mode, 2 * length - 1)
    if size <= kept:
        return weights
    taps = jnp.moveaxis(weights, axis, -1)
    first = (size - 1) // 2 - (kept - 1) // 2  # the first tap that keeps its place
    if mode in periods:
        before = -first % kept
        taps = pad(taps, {-1: (before, -(before + size) % kept)})
        folded = taps.reshape(*taps.shape[:-1], -1, kept).sum(-2)
    else:
        ends = itertools.pairwise([0, first, first + kept, size])
        low, folded, high = (lax.slice_in_dim(taps, start, end, axis=-1) for start, end in ends)
        if mode == "edge":
            folded += pad(low.sum(-1, keepdims=True), {-1: (0, kept - 1)})
            folded += pad(high.sum(-1, keepdims=True), {-1: (kept - 1, 0)})
    return jnp.moveaxis(folded, -1, axis)
