"""The hand-derived gradients that no kernel computes.

They are those of the constants and weights, and the part of `dx` that comes through a returned
scale or norm. With `ds` the scale's whole cotangent, and `W` the weighted window sum:

    dk = Σ ds      da = Σ ds * W(x²)      dweights = x² ⋆ ds      dbeta = -Σ g * y * log(scale)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lrnjax._formulas import gain, nonzero, scale_cotangent, widen
from lrnjax._implementations import conv, xla
from lrnjax._operations import L2, LRN, Operation, Window
from lrnjax._sharding import partitioned_by_xla


def beyond_the_kernel(
    op: Operation, x: jax.Array, statistic: jax.Array, g: jax.Array, h: jax.Array | None = None
) -> tuple[Operation, jax.Array | None]:
    """The cotangent of `op`, and what `h`, the statistic's cotangent, adds to `dx`."""
    if isinstance(op, L2):
        return op, None if h is None else (h * (widen(x) / nonzero(statistic))).astype(x.dtype)
    dop = _constants_cotangent(op, widen(x), statistic, widen(g), h)
    if h is None:
        return dop, None
    return dop, (2 * op.a * widen(x) * _box_sum(h, op.mirrored_windows)).astype(x.dtype)


def _constants_cotangent(
    op: LRN, x: jax.Array, scale: jax.Array, g: jax.Array, h: jax.Array | None
) -> LRN:
    ds = scale_cotangent(x, g, scale, op.beta)
    ds = ds if h is None else ds + h
    a, beta, k, weights = op.a, op.beta, op.k, op.weights
    if not isinstance(a, float):
        a = jnp.sum(ds * _zero_if_infinite(_box_sum(x * x, op.windows)))
    if not isinstance(beta, float):
        beta = -jnp.sum(g * (x * gain(scale, op.beta) * _zero_if_infinite(jnp.log(nonzero(scale)))))
    if not isinstance(k, float):
        k = jnp.sum(ds)
    if weights is not None:
        weights = partitioned_by_xla(_weights_cotangent, jax.typeof(weights))(op, x, ds)
    return LRN(op.windows, a, beta, k, weights)


def _weights_cotangent(op: LRN, x: jax.Array, ds: jax.Array) -> Any:
    def energy(weights: jax.Array) -> jax.Array:
        return conv.correlate(_zero_if_infinite(x * x), weights, op.windows, "any")

    return jax.linear_transpose(energy, op.weights)(ds)[0]


def _box_sum(v: jax.Array, windows: Sequence[Window]) -> jax.Array:
    return partitioned_by_xla(lambda v: xla.window_sum(lambda u: u, [v], windows), jax.typeof(v))(v)


def _zero_if_infinite(v: jax.Array) -> jax.Array:
    """For a factor that multiplies the 0 of an overflowed scale."""
    return jnp.where(jnp.isinf(v), 0, v)
