"""An L2 norm that survives squares beyond the dtype's range."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.numerics import one_if_zero
from lrnjax._core.op import Target


def scaled_norm(x: jax.Array, axes: tuple[int, ...], target: Target) -> tuple[jax.Array, jax.Array]:
    """`(‖factor * x‖, factor)`, for a power of two that keeps the squares within range.

    The negative `axes` are kept, with length 1. The derivative at 0 is 0.
    """
    # Devices that share a sum can only add in the usual way.
    if target.platform in ("cuda", "rocm") and not target.partitioned:
        total, factor = _sum_once(x, axes)
    else:
        total, factor = _sum_twice(x, axes, target)
    return jnp.where(total == 0, 0.0, lax.sqrt(one_if_zero(total))), factor


def _sum_twice(x: jax.Array, axes: tuple[int, ...], target: Target) -> tuple[jax.Array, jax.Array]:
    """A first sum of the squares chooses the factor."""

    def sum_squares(v: jax.Array) -> jax.Array:
        return jnp.sum(v * v, axes, keepdims=True)

    huge = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 8)
    first = sum_squares(x)
    factor = jnp.where(first > huge, 1 / huge, jnp.ones_like(first))
    factor = jnp.where(first < 1 / huge, huge, factor)
    if not _can_branch(target):
        return sum_squares(x * factor), factor
    return lax.cond(jnp.any(factor != 1), lambda: sum_squares(x * factor), lambda: first), factor


def _can_branch(target: Target) -> bool:
    """A branch would stall an accelerator, and several devices would have to agree on it."""
    return target.platform == "cpu" and not target.partitioned


def _sum_once(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """For a GPU: one sum, which XLA can fuse with others that read `x`.

    Squares span twice the dtype's exponents, so a partial sum's sign serves as one more bit of
    exponent: a positive one sums `(x * up)²`, and a negative one `-(x * down)²`. Both factors are
    powers of two, so this rounds as a plain sum does. In float32, `x` below 4e-34 may count as 0.
    """
    half = jnp.finfo(x.dtype).maxexp // 2
    up, down, limit = 2.0 ** (half * 3 // 4), 2.0**-half, 2.0 ** (half - 2)

    def as_negative(v: jax.Array) -> jax.Array:
        # In two steps, since the square of this ratio underflows.
        ratio = jnp.where(v < 0, jnp.ones_like(v), down / up)
        return jnp.where(v < 0, v, -v * ratio) * ratio

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        large = (a < 0) | (b < 0) | (a + b > limit**2)
        return jnp.where(large, as_negative(a) + as_negative(b), a + b)

    large = jnp.abs(x) > limit / up
    scaled = jnp.where(large, x * down, x * up)
    terms = jnp.where(large, -scaled, scaled) * scaled
    total = lax.reduce(terms, np.zeros((), x.dtype), add, [axis % x.ndim for axis in axes])
    total = lax.expand_dims(total, axes)
    return jnp.abs(total), jnp.where(total < 0, down, jnp.full_like(total, up))
