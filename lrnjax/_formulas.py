"""The elementwise maths that the pure-JAX code shares, safe at 0 and at overflow.

Each guard replaces a bad input as well as its result, so that derivatives stay finite too.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._operations import L2, LRN, Constant, statistic_dtype


def widen(x: jax.Array) -> jax.Array:
    return x.astype(statistic_dtype(x.dtype))


def against(c: Constant, x: jax.Array) -> Constant:
    """A constant, lined up with the leading axes of `x`."""
    return c if isinstance(c, float) else lax.expand_dims(c, range(c.ndim, x.ndim))


def nonzero(v: jax.Array) -> jax.Array:
    """`v` with 1 for 0: a safe divisor where the result is then discarded, or is 0 anyway."""
    return jnp.where(v == 0, 1, v)


def scale_of(energy: jax.Array, a: Constant, k: Constant) -> jax.Array:
    """`k + a * energy`, which is `k` at `a = 0` even if the energy overflowed."""
    a, k = against(a, energy), against(k, energy)
    if not isinstance(a, float) or a < jnp.finfo(energy.dtype).tiny:
        energy = jnp.where((jnp.asarray(a, energy.dtype) == 0) & jnp.isinf(energy), 0, energy)
    return k + a * energy


def gain(scale: jax.Array, beta: Constant) -> jax.Array:
    """`scale**-beta`, and 0 where the scale is 0."""
    s = nonzero(scale)
    match beta:  # the usual powers are several times faster as roots
        case float(0.75):
            power = lax.rsqrt(lax.sqrt(s)) ** 3
        case float(0.5):
            power = lax.rsqrt(s)
        case float(1.0):
            power = 1 / s
        case _:
            power = s ** -against(beta, s)
    return jnp.where(scale == 0, 0, power)


def scale_cotangent(x: jax.Array, g: jax.Array, scale: jax.Array, beta: Constant) -> jax.Array:
    """`-beta * g * x * scale**(-beta - 1)`, in an order that gives 0 at an infinite scale."""
    return widen(g) * gain(scale, beta) * (widen(x) / nonzero(scale) * -against(beta, x))


def input_cotangent(
    op: LRN, x: jax.Array, g: jax.Array, scale: jax.Array, spread: jax.Array
) -> jax.Array:
    """`dx`, given the scale's cotangent `spread` over the mirrored window."""
    dx = widen(g) * gain(scale, op.beta) + 2 * against(op.a, x) * widen(x) * spread
    return dx.astype(x.dtype)


def rescaled_norm(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """`(‖factor * x‖, factor)`, for a power of two that keeps the squares within range."""
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 16)
    peak = jnp.max(jnp.abs(lax.stop_gradient(x)), tuple(axes), keepdims=True, initial=0)
    factor = jnp.where(peak < 1 / limit, limit**2, jnp.ones_like(peak))
    factor = jnp.where(peak > limit, limit**-2, factor)
    energy = jnp.sum(jnp.square(x * factor), tuple(axes), keepdims=True)
    return jnp.where(energy == 0, 0, lax.sqrt(nonzero(energy))), factor


def l2_forward(op: L2, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x / max(‖x‖, epsilon)` and `‖x‖`."""
    norm, factor = rescaled_norm(widen(x), op.axes)
    divisor = nonzero(jnp.maximum(norm, op.epsilon * factor))
    return (widen(x) * factor / divisor).astype(x.dtype), norm / factor


def l2_backward(op: L2, x: jax.Array, g: jax.Array, norm: jax.Array | None) -> jax.Array:
    """`(g - y * Σ g y) / ‖x‖`, or `g / epsilon` where the norm is clamped."""
    norm = l2_forward(op, x)[1] if norm is None else norm
    inverse = 1 / nonzero(jnp.maximum(norm, op.epsilon))
    y = widen(x) * inverse
    along = jnp.where(norm < op.epsilon, 0, jnp.sum(widen(g) * y, op.axes, keepdims=True))
    slope = jnp.where(norm == 0, op.slope_at_zero(x.dtype), inverse)
    return ((widen(g) - y * along) * slope).astype(x.dtype)
