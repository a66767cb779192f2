"""What lrnjax is measured against within JAX, and the passes that are timed."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
from jax import lax

Norm = Callable[[jax.Array], jax.Array]


def floor_forward(x: jax.Array) -> jax.Array:
    """Two arrays cross the memory bus."""
    return x * 2


def floor_recomputing(x: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
    """Five: x and y forward; x, g and dx backward."""
    y, x, g = lax.optimization_barrier((x * 2, x, g))
    return y, x * g


def floor_cached(x: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
    """Seven: three are written and four read, as with a saved scale."""
    y, scale = lax.optimization_barrier((x * 2, g * 2))
    return y, y * scale, scale


def hand_written(
    x: jax.Array, size: int, *, alpha: float, beta: float, k: float, axis: int | tuple[int, ...]
) -> jax.Array:
    """What users write: `reduce_window` and `**`, with the gradient left to autodiff."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    window = [size if i in axes else 1 for i in range(x.ndim)]
    total = lax.reduce_window(x * x, 0.0, lax.add, window, [1] * x.ndim, "SAME")
    return x / (k + alpha / math.prod(window) * total) ** beta


def both_ways(norm: Norm) -> Callable[[jax.Array, jax.Array], tuple[jax.Array, ...]]:
    """`(x, g) -> (y, dx)`."""

    def passes(x: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(norm, x)
        return y, *pullback(g)

    return passes
