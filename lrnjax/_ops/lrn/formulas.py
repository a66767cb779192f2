"""LRN's elementwise maths, safe at 0 and at overflow.

With `direct = g * scale**-beta` and `ratio = x / scale`, and `j` over the mirrored window of `i`:

    dx[i] = direct[i] - 2 * a * beta * Σ weight * direct[j] * ratio[j] * x[i]

`direct[j] * ratio[j]` underflows for `x = 1e16`, long before `dx` does. So either multiply `ratio`
by `x` first, or scale the terms by a power of two.

Each guard replaces a bad input as well as its result, so that derivatives stay finite too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.numerics import one_if_zero
from lrnjax._core.op import Constant, Gradients
from lrnjax._ops.lrn.op import LRN, Window

# Correlates an array with weights over zero-padded windows. No weights stand for all 1.
WindowSum = Callable[[jax.Array, jax.Array | None, Sequence[Window]], jax.Array]


def scale_of(energy: jax.Array, a: Constant, k: Constant) -> jax.Array:
    """`k + a * energy`, which is `k` at `a = 0` even if the energy overflowed."""
    if not isinstance(a, float):  # an overflowed energy adds nothing to the gradient of `a`
        a = jnp.where(jnp.isinf(energy), lax.stop_gradient(a), a)
    if not isinstance(a, float) or a < jnp.finfo(energy.dtype).tiny:
        energy = jnp.where((jnp.asarray(a, energy.dtype) == 0) & jnp.isinf(energy), 0.0, energy)
    return k + a * energy


def times_power(v: jax.Array, scale: jax.Array, beta: Constant) -> jax.Array:
    """`v * scale**-beta`, and 0 where the scale is 0."""
    if isinstance(beta, float) and abs(beta) <= 1:
        return v * _power(scale, beta)
    # In two halves, since the whole power can leave the range when the product does not.
    half = _power(scale, beta / 2)
    half = jnp.where(half == jnp.inf, jnp.finfo(half.dtype).max, half)
    return v * half * half


def _power(scale: jax.Array, beta: Constant) -> jax.Array:
    s = one_if_zero(scale)
    match beta:  # the usual powers are several times faster as roots
        case float(0.75):
            power = lax.rsqrt(lax.sqrt(s)) ** 3
        case float(0.5):
            power = lax.rsqrt(s)
        case float(1.0):
            power = 1 / s
        case _:
            power = s**-beta
    return jnp.where(scale == 0, 0.0, power)


def ratio_of(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`, and 0 where the scale is 0."""
    # With `scale == 0` here, a GPU would store that mask to share it with `_power`.
    return x / jnp.where(scale != 0, scale, jnp.inf)


def gradients(
    op: LRN,
    x: jax.Array,
    g: jax.Array,
    scale: jax.Array,
    wrt: frozenset[str],
    window_sum: WindowSum,
) -> tuple[Gradients, jax.Array]:
    """Those of the constants in `wrt`, and `dx`."""
    # x reaches every scale whose window holds it: the same window sum, mirrored.
    flipped = None if op.weights is None else jnp.flip(op.weights)
    dx = times_power(g, scale, op.beta)
    for terms, factor in terms_in_range(op, x, g, scale):
        dx += x * window_sum(terms, flipped, op.mirrored_windows) / factor
    energy = window_sum(x * x, None, op.windows) if "a" in wrt else None
    return constant_grads(op, x, g, scale, wrt, energy), dx


def lift(dtype: np.dtype) -> float:
    """The power of two that keeps small terms from underflowing."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2)


def lifted_terms(op: LRN, x: jax.Array, g: jax.Array, scale: jax.Array) -> jax.Array:
    """`-2 * a * beta * direct * ratio`, times `lift`."""
    slope = -2 * op.a * op.beta * lift(x.dtype)
    return times_power(g, scale, op.beta) * (ratio_of(x, scale) * slope)


def terms_in_range(
    op: LRN, x: jax.Array, g: jax.Array, scale: jax.Array
) -> list[tuple[jax.Array, float]]:
    """Pairs of terms and the factor that they carry. Terms that are large are lowered instead."""
    up = lift(x.dtype)
    if not _may_have_large_terms(op):
        return [(lifted_terms(op, x, g, scale), up)]
    ratio = ratio_of(x, scale) * (-2 * op.a * op.beta)
    large = jnp.abs(times_power(ratio, scale, op.beta)) > 1
    factor = jnp.where(large, 1 / up, jnp.full_like(ratio, up))
    terms = times_power(g, scale, op.beta) * (ratio * factor)
    return [(jnp.where(large, 0.0, terms), up), (jnp.where(large, terms, 0.0), 1 / up)]


def _may_have_large_terms(op: LRN) -> bool:
    """For `g = 1`, a term is about `sqrt(a) * k**-(beta + 0.5)` at most."""
    a, beta, k = op.constants
    if not (isinstance(a, float) and isinstance(beta, float) and isinstance(k, float)):
        return True
    return beta < 0 or k == 0 or math.log2(1 + a) / 2 - (beta + 0.5) * math.log2(k) > 16


def constant_grads(
    op: LRN,
    x: jax.Array,
    g: jax.Array,
    scale: jax.Array,
    wrt: frozenset[str],
    energy: jax.Array | None,
) -> Gradients:
    """Those of `a`, `beta` and `k` that are in `wrt`. Only `a` needs `energy`, the window sums."""
    direct, grads = times_power(g, scale, op.beta), {}
    if "a" in wrt and energy is not None:
        grads["a"] = -op.beta * jnp.sum(direct * (ratio_of(x, scale) * zero_if_infinite(energy)))
    if "beta" in wrt:
        grads["beta"] = -jnp.sum(direct * x * zero_if_infinite(jnp.log(one_if_zero(scale))))
    if "k" in wrt:
        grads["k"] = -op.beta * jnp.sum(direct * ratio_of(x, scale))
    return grads


def zero_if_infinite(v: jax.Array) -> jax.Array:
    """For a factor that multiplies the 0 of an overflowed scale."""
    return jnp.where(jnp.isinf(v), 0.0, v)
