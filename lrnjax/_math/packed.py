"""A sum of squares that cannot overflow, in one reduction that a GPU can fuse with others.

Squares span twice the exponents of their floats. So each partial sum is packed into an unsigned
integer: a float's bits, shifted right by one, which leaves two more bits for the exponent.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._math.wide import Wide, exponent_of, power_of_two


def sum_of_squares(x: jax.Array, axes: tuple[int, ...]) -> Wide:
    """Over the negative `axes`, which are kept with length 1."""
    info, exponent = jnp.finfo(x.dtype), exponent_of(x)
    word, shift = np.dtype(f"uint{info.bits}").type, info.nmant - 1
    mantissa = x * power_of_two(-exponent, x.dtype)
    terms = _pack(mantissa * mantissa) + ((2 * (exponent - info.minexp)).astype(word) << shift)
    # In multiples of `maxexp`, a finite square packs to an exponent of about 5 at most, and an
    # infinity to 6. A NaN is put at 7.
    infinite, nan = (word(int(n * info.maxexp) << shift) for n in (5.5, 7))
    terms = jnp.where(jnp.isnan(x), nan, terms)

    add = functools.partial(_add, dtype=x.dtype)
    total = lax.expand_dims(lax.reduce(terms, word(0), add, [a % x.ndim for a in axes]), axes)
    base = _base(total, x.dtype)
    mantissa = jnp.where(total >= infinite, jnp.inf, _unpack(total - base, x.dtype))
    exponent = (base >> shift).astype(np.int32) + 2 * info.minexp
    return Wide(jnp.where(total >= nan, jnp.nan, mantissa), exponent)


def _add(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    """Adds them as floats, in units that bring the larger one near 1."""
    base = _base(jnp.maximum(a, b), dtype)
    left, right = (_unpack(jnp.maximum(v, base) - base, dtype) for v in (a, b))
    return _pack(left + right) + base


def _base(packed: jax.Array, dtype: np.dtype) -> jax.Array:
    """By how much its exponent exceeds that of 1, in the exponent's own place."""
    info = jnp.finfo(dtype)
    shift, one = info.nmant - 1, info.maxexp - 1
    return (jnp.maximum(packed >> shift, one) - one) << shift


def _pack(v: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(v, f"uint{jnp.finfo(v.dtype).bits}")
    return (bits + ((bits >> 1) & 1)) >> 1  # a tie rounds to even, or long sums would drift


def _unpack(packed: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(packed << 1, dtype)
