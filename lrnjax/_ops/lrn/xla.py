"""LRN in ordinary JAX, which runs anywhere and which XLA partitions.

With `W` for the window sum, and `Wᵀ` for its transpose:

    scale  = k + a * W(x²)
    y      = x * scale**-beta
    direct = g * scale**-beta
    dx     = direct - 2 * a * beta * x * Wᵀ(direct * x / scale)

These give NaN where the scale is too large or too small for floats, and `whole_range` then redoes
the call. An accelerator cannot afford that branch for a small window. There the forward pass is
always that of `whole_range`, and the backward pass keeps its NaNs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.numerics import one_if_zero
from lrnjax._core.op import Constant, Gradients, Residuals, Target
from lrnjax._math import ranges
from lrnjax._math.stencil import Stencil, Window
from lrnjax._math.wide import inverse_power
from lrnjax._math.window_sum import MOST_SLICES, window_sum
from lrnjax._ops.lrn import padding, whole_range
from lrnjax._ops.lrn.op import LRN

WindowSum = Callable[[jax.Array, Stencil, Target], jax.Array]

_MOST_FUSED_TAPS = 16  # of a box: a larger one takes fewer instructions an axis at a time
_HEADROOM = 2.0**32  # keeps the terms of `Wᵀ` from underflowing before they meet `x`


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(
    op: LRN, x: jax.Array, *, save: bool, target: Target, sum_over: WindowSum = window_sum
) -> tuple[jax.Array, Residuals]:
    """`sum_over` is `W`."""
    branches = _can_branch(op, target, sum_over)
    if not branches and not ranges.is_differentiated(target):
        if op.padding != "zeros":
            return padding.forward(forward, op, x, save, target)
        y, scale = whole_range.forward(op, x, unroll=True)
        return y, (scale,)

    scale = op.k + op.a * sum_over(x * x, op.stencil, target)
    valid = _is_valid(op, scale, _is_empty(op, x, target, sum_over))
    checked = ranges.nan_unless(valid, scale, target)
    if not branches:
        holds = (scale <= _highest_scale(op, x)) & _keeps_squares(op, x, scale)
        checked = ranges.nan_derivatives_unless(holds, checked)
        return _times_power(x, checked, op.beta), (scale,)
    results = _times_power(x, checked, op.beta), checked
    count = 2 if save else 1
    y, *residuals = ranges.redone_unless_finite(
        results[:count], lambda x: whole_range.forward(op, x, unroll=False)[:count], x
    )
    return y, tuple(residuals)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
    sum_over: WindowSum = window_sum,
) -> tuple[Gradients, jax.Array]:
    branches = _can_branch(op, target, sum_over)
    redo = functools.partial(whole_range.backward, op, g=g, wrt=wrt, unroll=not branches)
    if not branches and target.platform == "cpu":  # on several devices
        return redo(x)
    if not branches and not ranges.is_differentiated(target) and _fits_one_fusion(op):
        return _backward_in_one_fusion(op, x, residuals, g, wrt, target)

    scale = residuals[0] if residuals else op.k + op.a * sum_over(x * x, op.stencil, target)
    valid = _is_valid(op, scale, _is_empty(op, x, target, sum_over), _highest_scale(op, x))
    if not wrt.isdisjoint(["a", "weights"]):
        valid &= _keeps_squares(op, x, scale)
    scale = ranges.nan_unless(valid, scale, target)
    ordinary = functools.partial(_backward, op, x, scale, g, wrt, target, sum_over)
    if not branches:
        return ordinary()
    if target.transposed:  # JAX cannot transpose a branch on the results, which depend on g
        return lax.cond(valid.all(), ordinary, lambda: redo(x))
    return ranges.redone_unless_finite(ordinary(), redo, x)


def _backward(
    op: LRN,
    x: jax.Array,
    scale: jax.Array,
    g: jax.Array,
    wrt: frozenset[str],
    target: Target,
    sum_over: WindowSum,
) -> tuple[Gradients, jax.Array]:
    # A transpose would divide by the headroom first, and so lose small tangents.
    headroom = 1.0 if target.transposed or ranges.is_differentiated(target) else _HEADROOM
    direct, slope = _times_power(g, scale, op.beta), -op.a * op.beta
    terms = direct * (_ratio(x, scale) * headroom)

    def energy_of(squares: jax.Array, weights: jax.Array | None) -> jax.Array:
        return sum_over(squares, dataclasses.replace(op.stencil, weights=weights), target)

    energy, transposed = jax.vjp(energy_of, x * x, op.weights)
    sums, dweights = transposed(terms)
    if op.padding == "zeros":  # the same, in a form that XLA runs faster
        sums = sum_over(terms, op.stencil.mirrored(), target)
    dop = _constant_grads(op, _times_power(x, scale, op.beta), scale, g, energy, wrt)
    if "weights" in wrt:
        dop["weights"] = slope * dweights / headroom
    return dop, direct + 2 * slope * x * sums / headroom


def _backward_in_one_fusion(
    op: LRN, x: jax.Array, residuals: Residuals, g: jax.Array, wrt: frozenset[str], target: Target
) -> tuple[Gradients, jax.Array]:
    """For an accelerator: each element repeats its neighbours' work, so that none is stored."""
    if op.padding != "zeros":
        (scale,) = residuals or forward(op, x, save=True, target=target)[1]
        return padding.backward(backward, op, x, scale, g, wrt, target)
    mirrored, inputs = op.stencil.mirrored(), op.stencil.shifts(x)
    scales = mirrored.shifts(residuals[0]) if residuals else _neighbours_scales(op, x)
    slope, shares = -2 * op.a * op.beta * x, []
    for x_j, scale_j, g_j in zip(mirrored.shifts(x), scales, mirrored.shifts(g), strict=True):
        fits = scale_j < jnp.inf if _has_floor(op) else _is_valid(op, scale_j, x_j == 0)
        scale_j = ranges.nan_unless(fits, scale_j, target)
        direct, ratio = _times_power(g_j, scale_j, op.beta), _ratio(x_j, scale_j)
        share = direct * (ratio * slope)
        if not _has_floor(op):  # `direct` may be large enough to make up for an underflow
            share = jnp.where(ratio * slope == 0, direct * ratio * slope, share)
        shares.append(share)

    scale, empty = scales[mirrored.centre], op.stencil.add(abs(jnp.sign(v)) for v in inputs) == 0
    valid = _is_valid(op, scale, empty)
    dx = ranges.nan_unless(valid, _times_power(g, scale, op.beta), target) + mirrored.add(shares)
    y = ranges.nan_unless(valid, _times_power(x, scale, op.beta), target)
    energy = op.stencil.add(map(jnp.square, inputs))
    energy = ranges.nan_unless(_keeps_squares(op, x, scale), energy, target)
    dop = _constant_grads(op, y, scale, g, energy, wrt)
    if "weights" in wrt:
        sums = jnp.stack([jnp.sum(share * x) for share in reversed(shares)])
        dop["weights"] = sums.reshape(mirrored.shape) / 2
    return dop, dx


def _neighbours_scales(op: LRN, x: jax.Array) -> Sequence[jax.Array]:
    """Along one axis they come from `x` itself, since shifting a computed scale would store it."""
    stencil = op.stencil
    if len(op.windows) > 1:
        scale = op.k + op.a * stencil.add(map(jnp.square, stencil.shifts(x)))
        return stencil.mirrored().shifts(scale)
    (axis,), size = op.axes, op.taps
    squares = [v * v for v in Stencil((Window(axis, size - 1, size - 1),)).shifts(x)]
    return [op.k + op.a * stencil.add(squares[i : i + size]) for i in range(size)]


def _constant_grads(
    op: LRN, y: jax.Array, scale: jax.Array, g: jax.Array, energy: jax.Array, wrt: frozenset[str]
) -> Gradients:
    slopes = {
        "a": -op.beta * y * _ratio(energy, scale),
        "beta": -y * jnp.log(one_if_zero(scale)),
        "k": -op.beta * _ratio(y, scale),
    }
    return {name: jnp.sum(g * slope) for name, slope in slopes.items() if name in wrt}


def _times_power(v: jax.Array, scale: jax.Array, beta: Constant) -> jax.Array:
    """`v * scale**-beta`, and 0 where the scale is 0."""

    def power(beta: Constant) -> jax.Array:
        return jnp.where(scale == 0, 0.0, inverse_power(one_if_zero(scale), beta))

    if isinstance(beta, float) and abs(beta) <= 1:
        return v * power(beta)
    half = power(beta / 2)  # the whole power can underflow when the product does not
    return v * half * half


def _ratio(x: jax.Array, scale: jax.Array) -> jax.Array:
    # With `scale == 0` here, a GPU would store that mask to share it with `_times_power`.
    return x / jnp.where(scale != 0, scale, 1.0)


def _is_valid(
    op: LRN, scale: jax.Array, empty: jax.Array | bool, highest: Constant | None = None
) -> jax.Array:
    """False if squares may have left the range. The scale of an `empty` window may be 0."""
    info = jnp.finfo(scale.dtype)
    highest = float(info.max) if highest is None else highest
    gain = jnp.maximum(op.a if op.weights is None else jnp.max(op.weights), 1.0)
    lowest = gain * float(op.taps * info.tiny / info.eps)  # above it, lost squares do not show
    if _has_floor(op):
        return scale <= jnp.where(op.k >= lowest, highest, -1.0)
    return ((scale >= lowest) & (scale <= highest)) | (empty & (scale == 0))


def _has_floor(op: LRN) -> bool:
    """Whether `k` is known to keep every scale far from 0, as it usually does."""
    return isinstance(op.k, float) and op.k > 1e-20


def _highest_scale(op: LRN, x: jax.Array) -> Constant:
    """Up to here the cotangents of the scale, which hold `scale**-(beta + 1)`, cannot underflow."""
    info = jnp.finfo(x.dtype)
    return 2.0 ** ((-info.minexp - info.nmant) / (abs(op.beta) + 1))


def _keeps_squares(op: LRN, x: jax.Array, scale: jax.Array) -> jax.Array:
    """False where `x²` underflows, and a small scale would magnify it in the gradient of `a`."""
    faint = float(jnp.finfo(x.dtype).tiny) ** 0.5
    return (x == 0) | (abs(x) >= faint) | (scale >= faint ** (1 / (abs(op.beta) + 1)))


def _is_empty(op: LRN, x: jax.Array, target: Target, sum_over: WindowSum) -> jax.Array | bool:
    """Where a window holds only zeros. A scale of 0 anywhere else has underflowed."""
    # A traced k is seldom 0, so save the sum if that case can be left to the redo.
    if _has_floor(op) or (not isinstance(op.k, float) and _can_branch(op, target, sum_over)):
        return False
    return sum_over(jnp.where(x == 0, 0.0, jnp.ones_like(x)), op.stencil, target) == 0


def _can_branch(op: LRN, target: Target, sum_over: WindowSum) -> bool:
    """Beside a large window or a convolution, even an accelerator's branch costs little."""
    if ranges.is_differentiated(target):
        return False
    convolves = sum_over is not window_sum and not target.partitioned
    return ranges.branches_are_cheap(target) or op.taps > MOST_SLICES or convolves


def _fits_one_fusion(op: LRN) -> bool:
    return op.weights is not None or op.taps <= _MOST_FUSED_TAPS
