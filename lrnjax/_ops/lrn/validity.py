"""Where LRN's ordinary formulas can be trusted, judged from the scale that they computed."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from lrnjax._core.op import Constant
from lrnjax._math.ranges import nan_derivatives_unless, nan_unless
from lrnjax._math.window_sum import WindowSum
from lrnjax._ops.lrn.op import LRN

_NEGLIGIBLE_K = 1e-20


def scale_or_nan(op: LRN, W: WindowSum, x: jax.Array, scale: jax.Array) -> jax.Array:
    """The scale, with NaN where `y` may be wrong. Its derivatives are NaN where they may be."""
    valid = jnp.isfinite(scale) & _is_large_enough(op, scale, _is_empty(op, W, x))
    result = nan_unless(valid, scale, W.target)
    if not W.target.inlined:
        return result
    valid = _is_small_enough(op, W, scale) & _square_is_valid(op, x, scale)
    return nan_derivatives_unless(valid, result)


def gradients_are_valid(
    op: LRN, W: WindowSum, x: jax.Array, scale: jax.Array, wrt: frozenset[str]
) -> jax.Array:
    """Where an element's own window gives the right gradients."""
    valid = _is_small_enough(op, W, scale) & _is_large_enough(op, scale, _is_empty(op, W, x))
    return valid & _square_is_valid(op, x, scale) if "a" in wrt else valid


def term_is_valid(op: LRN, W: WindowSum, x: jax.Array, scale: jax.Array) -> jax.Array:
    """A cheaper test, of what a window adds to its neighbours' gradients. That is 0 if `x` is."""
    if has_positive_k(op):  # the other tests cover k, which is the same for every window
        return _is_small_enough(op, W, scale)
    return _is_small_enough(op, W, scale) & _is_large_enough(op, scale, x == 0)


def weights_gradient_is_valid(op: LRN, W: WindowSum, x: jax.Array, scale: jax.Array) -> jax.Array:
    """What `term_is_valid` leaves out, as one flag for the whole call."""
    valid = _is_large_enough(op, scale, False) if has_positive_k(op) else jnp.array(True)
    # Tap by tap, x is never squared by itself.
    return valid if W.tap_by_tap else valid & _square_is_valid(op, x, scale).all()


def has_positive_k(op: LRN) -> bool:
    """Whether `k` is known to keep every scale far from 0, as it usually does."""
    return isinstance(op.k, float) and op.k > _NEGLIGIBLE_K


def _is_large_enough(op: LRN, scale: jax.Array, may_be_zero: jax.Array | bool) -> jax.Array:
    """Whether the squares that underflowed are negligible."""
    info = jnp.finfo(scale.dtype)
    gain = jnp.maximum(op.a if op.weights is None else jnp.max(op.weights), 1.0)
    lowest = gain * float(op.taps * info.tiny / info.eps)
    if has_positive_k(op):
        return op.k >= lowest
    return (scale >= lowest) | (may_be_zero & (scale == 0))


def _is_small_enough(op: LRN, W: WindowSum, scale: jax.Array) -> jax.Array:
    """Whether the scale's cotangent, a multiple of `scale**-(beta + 1)`, is safe to compute."""
    info = jnp.finfo(scale.dtype)
    if W.tap_by_tap:  # then x is multiplied in first, so any finite scale is safe
        return scale <= float(info.max)
    return scale <= 2.0 ** ((-info.minexp - info.nmant) / _order(op))


def _is_empty(op: LRN, W: WindowSum, x: jax.Array) -> jax.Array | bool:
    """Where a window holds only zeros. A scale of 0 anywhere else has underflowed."""
    # A traced k is seldom 0, so skip this sum if the fallback can redo the call when it is.
    can_redo = not (W.branch_free or W.target.inlined)
    if has_positive_k(op) or (can_redo and not isinstance(op.k, float)):
        return False
    # With `x == 0`, a GPU would store the masks, to share them with `term_is_valid`.
    return W(lambda shift: abs(jnp.sign(shift(x)))) == 0


def _square_is_valid(op: LRN, x: jax.Array, scale: jax.Array) -> jax.Array:
    """False where `x²` underflows, and a small scale would magnify that in a weight's gradient."""
    smallest_x = float(jnp.finfo(x.dtype).tiny) ** 0.5
    return (x == 0) | (abs(x) >= smallest_x) | (scale >= smallest_x ** (1 / _order(op)))


def _order(op: LRN) -> Constant:
    """The highest power of the scale in a first derivative."""
    return (abs(op.beta) if isinstance(op.beta, float) else jnp.abs(op.beta)) + 1
