"""Where LRN's ordinary formulas can be trusted, judged from the scale that they computed."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.op import Constant
from lrnjax._ops.lrn.op import LRN


def is_valid(
    op: LRN, scale: jax.Array, empty: jax.Array | bool, highest: Constant | None = None
) -> jax.Array:
    """False if squares may have left the range. The scale of an `empty` window may be 0."""
    info = jnp.finfo(scale.dtype)
    highest = float(info.max) if highest is None else highest
    gain = jnp.maximum(op.a if op.weights is None else jnp.max(op.weights), 1.0)
    lowest = gain * float(op.taps * info.tiny / info.eps)  # above it, lost squares do not show
    if has_floor(op):
        return scale <= jnp.where(op.k >= lowest, highest, -1.0)
    return ((scale >= lowest) & (scale <= highest)) | (empty & (scale == 0))


def has_floor(op: LRN) -> bool:
    """Whether `k` is known to keep every scale far from 0, as it usually does."""
    return isinstance(op.k, float) and op.k > 1e-20


def highest_scale(op: LRN, x: jax.Array) -> Constant:
    """Up to here the cotangents of the scale, which hold `scale**-(beta + 1)`, cannot underflow."""
    info = jnp.finfo(x.dtype)
    return 2.0 ** ((-info.minexp - info.nmant) / _order(op))


def keeps_squares(op: LRN, x: jax.Array, scale: jax.Array) -> jax.Array:
    """False where `x²` underflows, and a small scale would magnify it in the gradient of `a`."""
    faint = float(jnp.finfo(x.dtype).tiny) ** 0.5
    return (x == 0) | (abs(x) >= faint) | (scale >= faint ** (1 / _order(op)))


def _order(op: LRN) -> Constant:
    """The highest power of the scale in a first derivative."""
    return (abs(op.beta) if isinstance(op.beta, float) else jnp.abs(op.beta)) + 1
