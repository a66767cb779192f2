"""Where LRN's ordinary formulas can be trusted, judged from the scale that they computed."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.op import Constant
from lrnjax._ops.lrn.op import LRN

_NEGLIGIBLE_K = 1e-20


def is_valid(
    op: LRN, scale: jax.Array, empty: jax.Array | bool, highest: Constant | None = None
) -> jax.Array:
    """False if squares may have overflowed or underflowed. `empty` marks windows of only zeros."""
    info = jnp.finfo(scale.dtype)
    highest = float(info.max) if highest is None else highest
    gain = jnp.maximum(op.a if op.weights is None else jnp.max(op.weights), 1.0)
    # In a scale above this, the squares that underflowed are negligible.
    lowest = gain * float(op.taps * info.tiny / info.eps)
    if has_positive_k(op):
        return scale <= jnp.where(op.k >= lowest, highest, -1.0)
    return ((scale >= lowest) & (scale <= highest)) | (empty & (scale == 0))


def has_positive_k(op: LRN) -> bool:
    """Whether `k` is known to keep every scale far from 0, as it usually does."""
    return isinstance(op.k, float) and op.k > _NEGLIGIBLE_K


def highest_scale(op: LRN, x: jax.Array) -> Constant:
    """The largest scale whose cotangent, a multiple of `scale**-(beta + 1)`, is safe to compute."""
    info = jnp.finfo(x.dtype)
    return 2.0 ** ((-info.minexp - info.nmant) / _order(op))


def a_gradient_is_valid(op: LRN, x: jax.Array, scale: jax.Array) -> jax.Array:
    """False where `x²` underflows, and a small scale would magnify it in the gradient of `a`."""
    smallest_x = float(jnp.finfo(x.dtype).tiny) ** 0.5
    return (x == 0) | (abs(x) >= smallest_x) | (scale >= smallest_x ** (1 / _order(op)))


def _order(op: LRN) -> Constant:
    """The highest power of the scale in a first derivative."""
    return (abs(op.beta) if isinstance(op.beta, float) else jnp.abs(op.beta)) + 1
