"""An L2 norm over the whole range of its floats, as a scaled norm and the factor that scaled it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core import redo
from lrnjax._core.op import Target
from lrnjax._math import packed, ranges
from lrnjax._math.elementwise import one_if_zero
from lrnjax._math.wide import Wide


class Norm(NamedTuple):
    """`scaled` is `‖factor * x‖`. Both keep the axes of the norm, with length 1."""

    scaled: jax.Array
    factor: jax.Array

    def rounded(self) -> jax.Array:
        """`‖x‖`, which may be infinite."""
        return self.scaled / self.factor


def is_single_gpu(target: Target) -> bool:
    """There XLA fuses independent sums, so that they read their array only once."""
    return target.platform in ("cuda", "rocm") and not target.partitioned


def factor_for(magnitude: jax.Array) -> jax.Array:
    """The factor that brings an extreme magnitude near 1. It is 1 for any other, and for 0."""
    info, magnitude = jnp.finfo(magnitude.dtype), lax.stop_gradient(magnitude)
    limit, tiny = 2.0 ** (info.maxexp * 3 // 16), float(info.tiny)
    extreme = (magnitude > limit) | ((magnitude < 1 / limit) & (magnitude > 0))
    return jnp.where(extreme, 1 / jnp.clip(magnitude, tiny, 1 / tiny), 1.0)


def norm_of(x: jax.Array, axes: tuple[int, ...], target: Target) -> Norm:
    """The norm over the negative `axes`. Its derivative at 0 is 0."""

    def rescaled(x: jax.Array) -> Norm:
        factor = factor_for(jnp.max(jnp.abs(lax.stop_gradient(x)), axes, keepdims=True))
        return Norm(_root(_sum_of_squares(x * factor, axes)), factor)

    if is_single_gpu(target):
        return _from_wide(packed.sum_of_squares(x, axes).sqrt())
    if not target.branches_are_cheap:
        return rescaled(x)
    total = _sum_of_squares(x, axes)
    norm = ranges.nan_unless(total >= _lowest_sum(x), lax.sqrt(total), target)
    return redo.redo_if(rescaled, redo.is_not_finite([norm]), Norm(norm, jnp.ones_like(norm)), x)


def from_cached(rounded: jax.Array, x: jax.Array, axes: tuple[int, ...], target: Target) -> Norm:
    """A cached norm as a `Norm`. If it overflowed it is summed again, or on one GPU is NaN."""
    if is_single_gpu(target):
        return Norm(ranges.nan_unless(rounded < jnp.inf, rounded, target), jnp.ones_like(rounded))
    factor = factor_for(rounded)

    def summed_again(x: jax.Array) -> jax.Array:
        again = _root(_sum_of_squares(x * factor, axes))
        return jnp.where(jnp.isinf(rounded), again, rounded * factor)

    if not target.branches_are_cheap:
        return Norm(summed_again(x), factor)
    failed = redo.is_not_finite([rounded * factor])
    return Norm(redo.redo_if(summed_again, failed, rounded * factor, x), factor)


def _from_wide(norm: Wide) -> Norm:
    factor = factor_for(norm.times(1.0))
    return Norm(norm.times(factor), factor)


def _lowest_sum(x: jax.Array) -> float:
    """In a sum above this, even millions of squares that underflowed are negligible."""
    info = jnp.finfo(x.dtype)
    return float(info.tiny) / float(info.eps) ** 2


def _sum_of_squares(v: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.sum(v * v, axes, keepdims=True)


def _root(total: jax.Array) -> jax.Array:
    return jnp.where(total == 0, 0.0, lax.sqrt(one_if_zero(total)))
